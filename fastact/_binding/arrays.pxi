# Converts ndarrays and scalars to the operands of a layout.

cimport numpy as cnp
from libc.string cimport memset

cimport fastact._binding.library as lib

import numpy as np


cdef extern from *:
    bint multiply_with_overflow "__builtin_mul_overflow"(
        cnp.npy_intp, cnp.npy_intp, cnp.npy_intp *
    ) nogil

cdef enum:
    MIN_GIL_RELEASE_SIZE = 2048  # below this, releasing the GIL takes longer than the kernel
    MAX_OVERLAP_WORK = 1000  # NumPy's max_work: enough for slices, and microseconds at worst


cdef struct Shape:
    int ndim
    cnp.npy_intp extent[64]
    int layout_index[64]  # of each dimension in fa_layout.dim


cdef inline int check_allocation(bint succeeded) except -1 nogil:
    if succeeded:
        return 0
    with gil:
        raise MemoryError("fastact could not allocate this thread's scratch memory")


cdef inline bint is_numpy_operand(value) noexcept:
    """Whether `value` is an exact ndarray, a scalar or None. Other types are containers."""
    return (
        cnp.PyArray_CheckExact(value)
        or value is None
        or is_python_number(value)
        or isinstance(value, cnp.generic)
    )


cdef inline cnp.dtype get_dtype(cnp.ndarray array):
    return <cnp.dtype>cnp.PyArray_DESCR(array)


cdef inline cnp.ndarray box_number(double number):
    cdef cnp.ndarray array = cnp.PyArray_EMPTY(0, NULL, cnp.NPY_DOUBLE, 0)
    (<double *>array.data)[0] = number
    return array


cdef inline cnp.ndarray as_array(value, cnp.dtype dtype):
    """Converts a NumPy operand to an array. A Python number is cast to `dtype`, as in NumPy."""
    if cnp.PyArray_CheckExact(value):
        return <cnp.ndarray>value
    if value is None:
        raise TypeError("expected an array or a number, got None")
    if not is_python_number(value):
        return np.asarray(value)
    if dtype.type_num == cnp.NPY_DOUBLE:
        return box_number(value)
    with np.errstate(all="ignore"):
        if dtype is not raw_bfloat16:
            return np.asarray(float(value), dtype)
        bits = int(np.float32(value).view(np.uint32))
        return np.asarray((bits + 0x7fff + (bits >> 16 & 1)) >> 16, np.uint16).view(dtype)


cdef inline cnp.ndarray as_parameter(value):
    """A Python int of any size becomes a float64, which the kernels round to the compute dtype."""
    if cnp.PyArray_CheckExact(value):
        return <cnp.ndarray>value
    return box_number(value) if is_python_number(value) else np.asarray(value)


cpdef cnp.ndarray copy_operand(cnp.ndarray array, dtype=None):
    """A copy that stores one element along each broadcast dimension, and is broadcast again."""
    index = [slice(None if array.strides[d] else 1) for d in range(array.ndim)]
    with np.errstate(all="ignore"):
        copy = array[(*index, ...)].astype(array.dtype if dtype is None else dtype, "K")
    shape = (<object>array).shape
    return copy if copy.shape == shape else np.broadcast_to(copy, shape)


cdef inline cnp.ndarray cast_operand(cnp.ndarray array, cnp.dtype dtype):
    if get_type_code(get_dtype(array)) == get_type_code(dtype):
        return array
    return copy_operand(array, dtype)


cdef bint is_narrowing(cnp.ndarray array, cnp.dtype dtype) except -1:
    """Whether a cast to the floating dtype may round some element."""
    return result_type(get_dtype(array), dtype) is not dtype


cdef tuple get_shape_tuple(const Shape *shape):
    return tuple([shape.extent[d] for d in range(shape.ndim)])


cdef inline bint has_shape(cnp.ndarray array, const Shape *shape) noexcept:
    cdef int d
    if array.ndim != shape.ndim:
        return False
    for d in range(shape.ndim):
        if array.shape[d] != shape.extent[d]:
            return False
    return True


cdef inline void copy_shape(Shape *shape, cnp.ndarray array) noexcept:
    cdef int d
    shape.ndim = array.ndim
    for d in range(shape.ndim):
        shape.extent[d] = array.shape[d]
        shape.layout_index[d] = d


cdef inline int check_element_count(const Shape *shape) except -1:
    """As in NumPy, the nonzero extents' product must fit, so every partial product does."""
    cdef:
        cnp.npy_intp count = 1
        int d
    for d in range(shape.ndim):
        if multiply_with_overflow(count, max(shape.extent[d], 1), &count):
            raise ValueError(f"the broadcast shape {get_shape_tuple(shape)} has too many elements")
    return 0


cdef int broadcast_shape(Shape *shape, cnp.ndarray array, name) except -1:
    """Broadcasts `shape` with the shape of `array`, in place."""
    cdef int d, added_dim_count = max(array.ndim - shape.ndim, 0)
    cdef int dim_offset = max(shape.ndim - array.ndim, 0)
    cdef cnp.npy_intp extent
    for d in range(added_dim_count, array.ndim):
        extent = shape.extent[d - added_dim_count + dim_offset]
        if array.shape[d] != extent and array.shape[d] != 1 and extent != 1:
            raise ValueError(
                f"{name} with shape {(<object>array).shape} could not be broadcast together "
                f"with shape {get_shape_tuple(shape)}"
            )
    if added_dim_count:
        shape.ndim = array.ndim
        for d in reversed(range(shape.ndim)):
            shape.extent[d] = shape.extent[d - added_dim_count] if d >= added_dim_count else 1
            shape.layout_index[d] = d
    for d in range(array.ndim):
        if array.shape[d] != 1:
            shape.extent[d + dim_offset] = array.shape[d]
    return check_element_count(shape)


cdef inline void init_layout(lib.fa_layout *layout, const Shape *shape) noexcept nogil:
    cdef int d, slot
    for slot in range(lib.FA_SLOT_COUNT):
        layout.operand[slot].data = NULL
    layout.ndim = shape.ndim
    for d in range(shape.ndim):
        memset(&layout.dim[shape.layout_index[d]], 0, sizeof(lib.fa_dim))
        layout.dim[shape.layout_index[d]].extent = shape.extent[d]


cdef int set_operand(
    lib.fa_layout *layout, int slot, cnp.ndarray array, const Shape *shape, name
) except -1:
    """Makes `array` the operand in `slot`, broadcast to `shape`."""
    cdef int d, dim_offset = shape.ndim - array.ndim
    layout.operand[slot] = lib.fa_operand(
        array.data, <lib.fa_type>get_type_code(get_dtype(array)), cnp.PyArray_ISBYTESWAPPED(array)
    )
    for d in range(array.ndim):
        if dim_offset < 0 or array.shape[d] != 1 and array.shape[d] != shape.extent[d + dim_offset]:
            raise ValueError(
                f"{name} with shape {(<object>array).shape} does not broadcast to "
                f"shape {get_shape_tuple(shape)}"
            )
        # A stride of 0 permits reading one element, so an empty dimension gets a stride of 1.
        layout.dim[shape.layout_index[d + dim_offset]].stride[slot] = (
            array.strides[d] if array.shape[d] > 1 else array.shape[d] == 0
        )
    return 0


cdef inline void set_scalar_operand(lib.fa_layout *layout, int slot, double *number) noexcept nogil:
    layout.operand[slot] = lib.fa_operand(<char *>number, lib.FA_F64, False)


cdef struct MemoryRange:
    char *start
    char *end


cdef inline void extend_range(
    MemoryRange *memory, Py_ssize_t stride, Py_ssize_t extent
) noexcept nogil:
    """Extends the range to cover one more dimension."""
    memory.start += min(stride * (extent - 1), 0)
    memory.end += max(stride * (extent - 1), 0)


cdef inline bint do_ranges_overlap(MemoryRange first, MemoryRange second) noexcept nogil:
    return first.start < second.end and second.start < first.end


cdef MemoryRange get_operand_range(const lib.fa_layout *layout, int slot) noexcept nogil:
    cdef:
        char *data = layout.operand[slot].data
        MemoryRange memory = MemoryRange(data, data + lib.fa_item_size(layout.operand[slot].type))
        int d
    for d in range(layout.ndim):
        extend_range(&memory, layout.dim[d].stride[slot], layout.dim[d].extent)
    return memory


cdef MemoryRange get_array_range(cnp.ndarray array) noexcept:
    cdef:
        MemoryRange memory = MemoryRange(array.data, array.data + cnp.PyArray_ITEMSIZE(array))
        int d
    for d in range(array.ndim):
        extend_range(&memory, array.strides[d], array.shape[d])
    return memory


cdef bint may_clobber(const lib.fa_layout *layout, int out_slot, int slot) noexcept nogil:
    """Whether writing an element of `out_slot` might change a different element of `slot`."""
    cdef int d
    if not layout.operand[slot].data or not layout.operand[out_slot].data:
        return False
    cdef bint is_same_view = layout.operand[slot].data == layout.operand[out_slot].data and (
        lib.fa_item_size(layout.operand[slot].type)
        == lib.fa_item_size(layout.operand[out_slot].type)
    )
    for d in range(layout.ndim):
        if layout.dim[d].extent > 1 and (
            layout.dim[d].stride[slot] != layout.dim[d].stride[out_slot]
        ):
            is_same_view = False
    if is_same_view:
        return False
    return do_ranges_overlap(get_operand_range(layout, slot), get_operand_range(layout, out_slot))


cdef inline bint may_overlap(first, second) except -1:
    """May report false positives, but not for the interleaved halves of a fused projection."""
    return np.may_share_memory(first, second, MAX_OVERLAP_WORK)


cdef cnp.ndarray set_input_operand(
    lib.fa_layout *layout, int slot, cnp.ndarray array, const Shape *shape, name, out, out2=None
):
    """Sets the operand to `array`, or to a copy if `out` or `out2` overlaps it. Returns that array,
    which the caller must keep alive."""
    set_operand(layout, slot, array, shape, name)
    if (
        out is not None and may_clobber(layout, lib.FA_OUT, slot) and may_overlap(array, out)
        or out2 is not None and may_clobber(layout, lib.FA_OUT2, slot)
        and may_overlap(array, out2)
    ):
        array = copy_operand(array)
        set_operand(layout, slot, array, shape, name)
    return array
