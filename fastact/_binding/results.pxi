# Allocates results, validates `out`, and builds the return value.

cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_New
from cpython.ref cimport Py_INCREF
from libc.stdint cimport uint64_t
from libc.string cimport strcpy

cimport fastact._binding.library as lib
cimport fastact._binding.numpy_api as npy

import numpy as np

from fastact._outputs import check_output

cdef enum:
    MIN_ALIGNED_RESULT_BYTES = 65536  # below this, switching allocators takes longer than it saves

cdef npy.PyDataMem_Handler result_handler
strcpy(result_handler.name, b"fastact")
result_handler.version = 1
result_handler.allocator = npy.PyDataMemAllocator(
    NULL,
    <void *>lib.fa_result_malloc,
    <void *>lib.fa_result_calloc,
    <void *>lib.fa_result_realloc,
    <void *>lib.fa_result_free,
)
cdef object result_allocator = PyCapsule_New(&result_handler, b"mem_handler", NULL)


cdef inline bint is_inner_dimension(cnp.ndarray array, int d, int other) noexcept:
    """At equal strides, a dimension of extent 1 is the inner one."""
    if abs(array.strides[d]) != abs(array.strides[other]):
        return abs(array.strides[d]) < abs(array.strides[other])
    return array.shape[d] < array.shape[other] or array.shape[d] == array.shape[other] and d > other


cdef void compute_strides_like(
    cnp.ndarray prototype, const Shape *shape, size_t item_size, cnp.npy_intp *strides
) noexcept:
    """A broadcast dimension keeps its position, and the others are sorted by the strides of
    `prototype`. fastact/torch/_results.py applies the same rule to symbolic strides."""
    cdef:
        int order[64]
        int d, position, previous
        uint64_t broadcast_mask = 0
        size_t stride = item_size  # unsigned, so that an overflow wraps and NumPy reports it
    for d in range(shape.ndim):
        order[d] = position = d
        if not prototype.strides[d] or prototype.shape[d] == 1 and shape.extent[d] > 1:
            broadcast_mask |= <uint64_t>1 << d
            continue
        for previous in reversed(range(d)):
            if not broadcast_mask >> previous & 1 and (
                is_inner_dimension(prototype, order[previous], d)
            ):
                order[position], order[previous] = order[previous], d
                position = previous
    for position in reversed(range(shape.ndim)):
        strides[order[position]] = stride
        stride *= max(shape.extent[order[position]], 1)


cdef cnp.ndarray allocate_result(cnp.dtype dtype, const Shape *shape, cnp.ndarray prototype):
    """The result has the memory order of `prototype`, if their ranks are equal."""
    cdef cnp.npy_intp strides[64]
    cdef double byte_count = dtype.itemsize
    cdef int d
    cdef bint is_reordered = (
        prototype.ndim == shape.ndim and not cnp.PyArray_IS_C_CONTIGUOUS(prototype)
    )
    for d in range(shape.ndim):
        byte_count *= shape.extent[d]
    if is_reordered:
        compute_strides_like(prototype, shape, dtype.itemsize, strides)
    cdef cnp.npy_intp *result_strides = &strides[0] if is_reordered else NULL
    # A custom allocator that the program has installed takes precedence.
    if byte_count < MIN_ALIGNED_RESULT_BYTES or (
        npy.PyDataMem_GetHandler() is not <object>npy.PyDataMem_DefaultHandler
    ):
        return create_array(dtype, shape.ndim, shape.extent, result_strides)
    if byte_count >= lib.FA_HUGE_PAGE_THRESHOLD:
        # NumPy's setting: NUMPY_MADVISE_HUGEPAGE, unless the program has changed it since.
        lib.fa_use_huge_pages(np._core.multiarray._get_madvise_hugepage())
    lib.fa_set_alias_avoidance_hint(prototype.data)
    previous_allocator = npy.PyDataMem_SetHandler(result_allocator)
    try:
        return create_array(dtype, shape.ndim, shape.extent, result_strides)
    finally:
        npy.PyDataMem_SetHandler(previous_allocator)


cdef inline cnp.ndarray create_array(
    cnp.dtype dtype, int ndim, const cnp.npy_intp *extent, const cnp.npy_intp *strides
):
    Py_INCREF(dtype)  # NumPy steals this reference
    return <cnp.ndarray>npy.new_array(
        &npy.PyArray_Type, <void *>dtype, ndim, extent, strides, NULL, 0, NULL
    )


cdef bint has_internal_overlap(cnp.ndarray array) noexcept:
    """May report false positives: each stride must exceed the range that the smaller ones cover."""
    cdef int d, other
    cdef cnp.npy_intp covered_bytes
    if cnp.PyArray_ISONESEGMENT(array):
        return False
    for d in range(array.ndim):
        covered_bytes = cnp.PyArray_ITEMSIZE(array)
        for other in range(array.ndim):
            if other != d and abs(array.strides[other]) <= abs(array.strides[d]):
                covered_bytes += abs(array.strides[other]) * (array.shape[other] - 1)
        if array.shape[d] > 1 and abs(array.strides[d]) < covered_bytes:
            return True
    return False


cdef int can_write_directly(out, cnp.dtype dtype, const Shape *shape, str name="out") except -1:
    """Whether the kernels can write `out` without a temporary. Raises if it cannot hold the result.

    This also validates a container's `out`, after its adapter has unwrapped it."""
    if not cnp.PyArray_Check(out):
        raise TypeError(f"{name} must be an array, got {type(out).__name__}")
    cdef cnp.ndarray array = <cnp.ndarray>out
    if not cnp.PyArray_ISWRITEABLE(array):
        raise ValueError(f"{name} is read-only")
    cdef cnp.dtype out_dtype = get_dtype(array)
    cdef bint is_same_type = (
        out_dtype.type_num == dtype.type_num and get_type_code(out_dtype) == get_type_code(dtype)
    )
    if is_same_type and has_shape(array, shape):
        return not has_internal_overlap(array)
    can_cast = raw_bfloat16 not in (out_dtype, dtype) and np.can_cast(dtype, out_dtype, "same_kind")
    check_output(name, out, get_shape_tuple(shape), dtype, can_cast)
    return False


cdef inline object unpack_single_out(out):
    """As for a ufunc, `out` may be a tuple of length 1."""
    return (<tuple>out)[0] if type(out) is tuple and len(<tuple>out) == 1 else out


cdef tuple unpack_out_pair(out, name):
    if type(out) is not tuple or len(<tuple>out) != 2:
        actual = f"a tuple of length {len(out)}" if type(out) is tuple else type(out).__name__
        raise TypeError(f"out must be a pair of arrays for {name}, got {actual}")
    check_no_overlap((<tuple>out)[0], (<tuple>out)[1], "the two arrays in out")
    return <tuple>out


cdef int check_no_overlap(first, second, str names) except -1:
    """Compares the ranges first, since np.shares_memory takes longer than a small call."""
    if first is second is not None or (
        cnp.PyArray_Check(first) and cnp.PyArray_Check(second)
        and do_ranges_overlap(get_array_range(first), get_array_range(second))
        and np.shares_memory(first, second)
    ):
        raise ValueError(f"{names} overlap")
    return 0


cdef inline cnp.ndarray resolve_output(
    out,
    cnp.dtype dtype,
    const Shape *shape,
    cnp.ndarray prototype,
    bint validate_only,
    str name="out",
):
    """The array that the kernels write: `out` if possible, else a new array."""
    if out is not None and can_write_directly(out, dtype, shape, name) and not validate_only:
        return <cnp.ndarray>out
    if validate_only:
        return np.ndarray(get_shape_tuple(shape), dtype, np.empty((), dtype), 0, (0,) * shape.ndim)
    return allocate_result(dtype, shape, prototype)


cdef inline object finalize_output(cnp.ndarray result, out):
    """Copies `result` to `out` if it is a temporary, and returns the call's return value."""
    if out is None:
        return unbox_scalar(result)
    if out is not result:
        with np.errstate(all="ignore"):
            np.copyto(out, result)
    return out


cdef inline object unbox_scalar(cnp.ndarray result):
    """A newly allocated result of rank 0 is returned as a NumPy scalar."""
    return result if result.ndim or get_dtype(result) is raw_bfloat16 else result[()]
