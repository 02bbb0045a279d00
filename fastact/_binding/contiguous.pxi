# Fast paths for small elementwise calls, where building a layout takes longer than the kernel.

cimport numpy as cnp
from cpython.object cimport Py_TYPE, PyObject
from libc.string cimport memcmp

cimport fastact._binding.library as lib
cimport fastact._binding.numpy_api as npy

cdef enum:
    MAX_FAST_PATH_SIZE = 8192  # too few elements to benefit from threads or aligned allocation


cdef inline bint init_contiguous_job(
    lib.fa_contiguous_job *job, const ElementwiseOperandMap *operand_map, PyObject **inputs
) except -1:
    """Returns whether the parameters are all Python numbers."""
    cdef int i
    job.activation, job.derivative, job.count = operand_map.activation, operand_map.derivative, 1
    for i in range(lib.FA_PARAMETER + 1):
        job.data[i] = NULL
    for i in range(lib.FA_MAX_PARAMETERS):
        job.parameter[i] = 0
    for i in range(operand_map.data_count, operand_map.input_count):
        if not is_python_number(<object>inputs[i]):
            return False
        job.parameter[i - operand_map.data_count] = <double><object>inputs[i]
    return True


cdef inline bint is_contiguous_like(PyObject *value, const npy.RawArray *x) noexcept:
    cdef const npy.RawArray *array = <const npy.RawArray *>value
    return (
        cnp.PyArray_CheckExact(<object>value)
        and array.flags & cnp.NPY_ARRAY_C_CONTIGUOUS
        and array.descr.byteorder == b"="
        and (
            array == x
            or array.descr == x.descr
            and array.nd == x.nd
            and x.nd  # `dimensions` is NULL at rank 0
            and not memcmp(array.dimensions, x.dimensions, x.nd * sizeof(cnp.npy_intp))
        )
    )


cdef inline object run_contiguous_fast(const ElementwiseOperandMap *operand_map, PyObject **inputs):
    """For contiguous arrays of one shape and floating-point dtype. Returns None otherwise."""
    cdef:
        lib.fa_contiguous_job job
        int i
        bint is_valid
        npy.RawArray *x = <npy.RawArray *>inputs[0]
    if not init_contiguous_job(&job, operand_map, inputs):
        return None
    for i in range(operand_map.data_count):
        if not is_contiguous_like(inputs[i], x):
            return None
        job.data[operand_map.slot[i]] = (<npy.RawArray *>inputs[i]).data
    for i in range(x.nd):
        job.count *= x.dimensions[i]
    job.type = <lib.fa_type>get_type_code(<cnp.dtype>x.descr)
    if job.type >= lib.FA_BOOL or not x.nd or not 0 < job.count <= MAX_FAST_PATH_SIZE:
        return None
    result = create_array(<cnp.dtype>x.descr, x.nd, x.dimensions, NULL)
    job.data[lib.FA_OUT] = result.data
    if job.count < MIN_GIL_RELEASE_SIZE:
        is_valid = lib.fa_run_contiguous(&job)
    else:
        with nogil:
            is_valid = lib.fa_run_contiguous(&job)
    return result if is_valid else None


cdef inline object run_scalar_fast(const ElementwiseOperandMap *operand_map, PyObject **inputs):
    """For float32 scalars, or float64 scalars and Python numbers. Returns None otherwise."""
    cdef:
        lib.fa_contiguous_job job
        double scalars[lib.FA_MAX_ARGUMENTS]
        bint is_float32 = Py_TYPE(<object>inputs[0]) == &npy.PyFloatArrType_Type
        int i
    if not init_contiguous_job(&job, operand_map, inputs):
        return None
    for i in range(operand_map.data_count):
        value = <object>inputs[i]
        if is_float32 and Py_TYPE(value) == &npy.PyFloatArrType_Type:
            job.data[operand_map.slot[i]] = <char *>&(<npy.Float32 *>inputs[i]).obval
        elif not is_float32 and (
            is_python_number(value) or Py_TYPE(value) == &npy.PyDoubleArrType_Type
        ):
            scalars[i] = value
            job.data[operand_map.slot[i]] = <char *>&scalars[i]
        else:
            return None
    if is_float32:
        result = npy.new_scalar(&npy.PyFloatArrType_Type, 0)
        job.type, job.data[lib.FA_OUT] = lib.FA_F32, <char *>&(<npy.Float32 *>result).obval
    else:
        result = npy.new_scalar(&npy.PyDoubleArrType_Type, 0)
        job.type, job.data[lib.FA_OUT] = lib.FA_F64, <char *>&(<npy.Float64 *>result).obval
    return result if lib.fa_run_contiguous(&job) else None
