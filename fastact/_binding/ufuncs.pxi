# The numpy.ufunc objects. One loop serves every signature; the promoter registers it on first use.

cimport cython
cimport numpy as cnp
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_New
from cpython.ref cimport Py_INCREF
from libc.string cimport memcpy, memset

cimport fastact._binding.library as lib
cimport fastact._binding.numpy_api as npy

import numpy as np

from fastact._probes import is_dask_inferring_dtype

cdef dict registered_signatures = {}  # by ufunc
cdef cython.pymutex loop_registration_mutex
cdef list ufunc_keep_alive = []  # NumPy borrows a ufunc's name, doc, types and data


cdef int LOGADDEXP_INDEX = find_activation(b"logaddexp")


cdef inline bint is_logaddexp(const ElementwiseOperandMap *operand_map) noexcept nogil:
    """The only ufunc with an identity, and with kernels for its reductions."""
    return operand_map.activation == LOGADDEXP_INDEX


cdef int reduce_with_logsumexp(const lib.fa_layout *layout) except -1 nogil:
    """logaddexp's reduction is logsumexp, with the accumulator as its sink."""
    cdef:
        lib.fa_row_job job
        Shape shape
        int function_index = find_row_function(b"logsumexp")
    shape.ndim, shape.extent[0] = 1, layout.dim[0].extent
    init_row_job(&job, function_index, &shape, 1)
    job.layout.operand[lib.FA_X] = layout.operand[lib.FA_PARAMETER]
    job.layout.dim[0].stride[lib.FA_X] = layout.dim[0].stride[lib.FA_PARAMETER]
    job.layout.operand[lib.FA_OUT] = layout.operand[lib.FA_OUT]
    job.layout.operand[lib.FA_SINK] = layout.operand[lib.FA_OUT]
    return check_allocation(lib.fa_run_rows(&job))


cdef inline bint is_scan(char **data, const cnp.npy_intp *strides) noexcept nogil:
    """In `accumulate`, the first operand is the previous result."""
    return strides[0] == strides[2] and data[0] + strides[0] == data[2]


cdef int ufunc_loop(
    npy.PyArrayMethod_Context *context,
    char **data,
    const cnp.npy_intp *dimensions,
    const cnp.npy_intp *strides,
    void *unused,
) except -1 nogil:
    cdef:
        npy.UFunc *ufunc = <npy.UFunc *>context.caller
        const ElementwiseOperandMap *operand_map = <const ElementwiseOperandMap *>ufunc.data
        lib.fa_elementwise_job job
        Shape shape
        Py_ssize_t count = dimensions[0], out_stride = strides[ufunc.nin]
        int i, slot
        bint has_loop_dependency = out_stride == 0 and count > 1
    shape.ndim, shape.extent[0], shape.layout_index[0] = 1, count, 0
    init_layout(&job.layout, &shape)
    for i in range(ufunc.nin + 1):
        slot = operand_map.slot[i] if i < ufunc.nin else lib.FA_OUT
        job.layout.operand[slot] = lib.fa_operand(
            data[i], get_loop_type_code(context.descriptors[i]), False
        )
        job.layout.dim[0].stride[slot] = strides[i]
    job.activation, job.derivative = operand_map.activation, operand_map.derivative
    job.is_sequential = False
    if count == 1 and find_invalid_parameter(&job) >= 0:
        with gil:
            if is_dask_inferring_dtype():
                return 0
    check_parameters(&job)
    if has_loop_dependency and is_logaddexp(operand_map) and strides[0] == 0 and data[0] == data[2]:
        return reduce_with_logsumexp(&job.layout)

    if is_logaddexp(operand_map) and count > 1 and out_stride and is_scan(data, strides):
        lib.fa_accumulate_logaddexp(&job.layout)
        return 0

    # NumPy passes some overlapping operands uncopied and expects forward iteration. Blocks
    # preserve that if the input is ahead of the output; reduce and accumulate need one element at
    # a time.
    for slot in range(lib.FA_X, lib.FA_SLOT_COUNT):
        if may_clobber(&job.layout, lib.FA_OUT, slot):
            job.is_sequential = True
            if job.layout.dim[0].stride[slot] != out_stride or (
                (job.layout.operand[slot].data < data[ufunc.nin]) == (out_stride > 0)
            ):
                has_loop_dependency = True
    if not has_loop_dependency:
        check_allocation(lib.fa_run_elementwise(&job))
        return 0
    job.layout.dim[0].extent = 1
    while count:
        check_allocation(lib.fa_run_elementwise(&job))
        for slot in range(lib.FA_SLOT_COUNT):
            if job.layout.operand[slot].data:
                job.layout.operand[slot].data += job.layout.dim[0].stride[slot]
        count -= 1
    return 0


cdef inline lib.fa_type get_loop_type_code(npy.Descriptor *descriptor) noexcept nogil:
    """The promoter accepts only floating-point dtypes."""
    return (
        lib.FA_F32 if descriptor.type_num == cnp.NPY_FLOAT
        else lib.FA_F64 if descriptor.type_num == cnp.NPY_DOUBLE
        else lib.FA_F16 if descriptor.type_num == cnp.NPY_FLOAT16
        else lib.FA_BF16
    )


cdef cnp.dtype get_dtype_instance(npy.DTypeClass *dtype_class):
    """None for a Python number, or for a dtype that a reduction leaves unspecified."""
    if dtype_class in (NULL, &npy.PyArray_PyLongDType, &npy.PyArray_PyFloatDType):
        return None
    if not dtype_class.singleton:
        raise make_dtype_error((<object><PyObject *>dtype_class).__name__)
    return <cnp.dtype>dtype_class.singleton


cdef int get_reduction_initial(
    npy.PyArrayMethod_Context *context, unsigned char is_empty, void *initial
) except -1:
    """Writes -inf, the identity of logaddexp."""
    value = np.full((), -np.inf, <object><PyObject *>context.descriptors[0])
    memcpy(initial, (<cnp.ndarray>value).data, value.itemsize)
    return 1


cdef int add_loop(ufunc, tuple signature) except -1:
    cdef:
        npy.DTypeClass *dtype_classes[lib.FA_MAX_ARGUMENTS]
        npy.PyType_Slot slots[4]
        npy.PyArrayMethod_Spec spec
    for i, dtype_class in enumerate(signature):
        dtype_classes[i] = <npy.DTypeClass *><PyObject *>dtype_class
    slots[0] = npy.PyType_Slot(npy.NPY_METH_strided_loop, <void *>ufunc_loop)
    slots[1] = npy.PyType_Slot(npy.NPY_METH_unaligned_strided_loop, <void *>ufunc_loop)
    slots[2] = slots[3] = npy.PyType_Slot(0, NULL)
    memset(&spec, 0, sizeof(spec))
    spec.name, spec.nin, spec.nout = b"fastact", len(signature) - 1, 1
    spec.flags = npy.NPY_METH_NO_FLOATINGPOINT_ERRORS | npy.NPY_METH_SUPPORTS_UNALIGNED
    if is_logaddexp(<const ElementwiseOperandMap *>(<npy.UFunc *>ufunc).data):
        slots[2] = npy.PyType_Slot(
            npy.NPY_METH_get_reduction_initial, <void *>get_reduction_initial
        )
        spec.flags |= npy.NPY_METH_IS_REORDERABLE
    spec.dtypes, spec.slots = dtype_classes, slots
    return npy.PyUFunc_AddLoopFromSpec(ufunc, &spec)


cdef int promote_operands(
    ufunc,
    npy.DTypeClass **operand_dtypes,
    npy.DTypeClass **fixed_dtypes,
    npy.DTypeClass **promoted_dtypes,
) except -1:
    cdef:
        int i, input_count = (<npy.UFunc *>ufunc).nin
        int data_count = (<const ElementwiseOperandMap *>(<npy.UFunc *>ufunc).data).data_count
        Promotion promotion = Promotion(0, False)
    dtypes = [get_dtype_instance(operand_dtypes[i]) for i in range(input_count)]
    for i in range(data_count):
        if dtypes[i] is not None:
            add_to_promotion(&promotion, dtypes[i])
    result_dtype = (
        get_dtype_instance(fixed_dtypes[input_count]) if fixed_dtypes[input_count]
        else get_promoted_dtype(&promotion)
    )
    for i in range(input_count):
        if i < data_count:
            # Once registered, such a loop would also match calls that should promote.
            if fixed_dtypes[i] and type(dtypes[i]) is not type(result_dtype):
                raise TypeError(f"{ufunc.__name__} has no loop from {dtypes[i]} to {result_dtype}")
            dtypes[i] = result_dtype
        elif dtypes[i] is None or get_type_code(dtypes[i]) >= lib.FA_BOOL and not fixed_dtypes[i]:
            dtypes[i] = np.dtype(np.float64)  # the kernels round it to the compute dtype
    for dtype in (*dtypes, result_dtype):
        if get_type_code(dtype) >= lib.FA_BOOL:
            raise TypeError(f"{ufunc.__name__} cannot compute in dtype {dtype}")

    signature = tuple([type(dtype) for dtype in (*dtypes, result_dtype)])
    cdef bint is_unchanged = True
    for i in range(input_count + 1):
        is_unchanged = is_unchanged and <PyObject *>signature[i] == <PyObject *>operand_dtypes[i]
    with loop_registration_mutex:
        if signature not in registered_signatures[ufunc]:
            add_loop(ufunc, signature)
            registered_signatures[ufunc].add(signature)
    # NumPy repeats the lookup only if a dtype changed, so if none did, the output's is set to NULL.
    promoted_dtypes[input_count] = NULL
    for i in range(input_count + (not is_unchanged)):
        Py_INCREF(signature[i])
        promoted_dtypes[i] = <npy.DTypeClass *><PyObject *>signature[i]
    return 0


def make_ufunc(spec, str name, bint has_bias):
    cdef:
        ElementwiseFunction function = ElementwiseFunction(spec, None)
        int input_count = function.operand_map.input_count + has_bias
        bytes c_name = name.encode(), c_doc = spec.doc.partition("\n")[0].encode()
        bytes types = b"".join([bytes([np.dtype(code).num]) * (input_count + 1) for code in "efd"])
    ufunc_keep_alive.append((function, c_name, c_doc, types))
    ufunc = npy.new_ufunc(
        NULL, <void **>&function.operand_map, NULL, 0, input_count, 1, cnp.PyUFunc_None,
        c_name, c_doc, 0,
    )
    # For `ufunc.types`, which polars reads. Passing them at creation requires legacy loops.
    (<npy.UFunc *>ufunc).ntypes, (<npy.UFunc *>ufunc).types = 3, types
    if is_logaddexp(&function.operand_map):
        identity = -np.inf
        Py_INCREF(identity)
        (<npy.UFunc *>ufunc).identity = npy.PyUFunc_IdentityValue
        (<npy.UFunc *>ufunc).identity_value = <PyObject *>identity
    registered_signatures[ufunc] = set()
    promoter = PyCapsule_New(<void *>promote_operands, b"numpy._ufunc_promoter", NULL)
    npy.PyUFunc_AddPromoter(ufunc, (None,) * (input_count + 1), promoter)
    return ufunc
