# The dtype promotion rules, shared by direct calls and the ufuncs.

cimport numpy as cnp
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

cimport fastact._binding.library as lib

import numpy as np


cdef extern from *:
    int count_trailing_zeros "__builtin_ctzll"(uint64_t) nogil

# Represents bfloat16 in arrays that view a tensor, so that tensors do not need ml_dtypes.
RAW_BFLOAT16 = np.dtype([("bfloat16", np.uint16)])

cdef:
    tuple STANDARD_DTYPES = (np.dtype("f4"), np.dtype("f8"), np.dtype("f2"))
    object raw_bfloat16 = RAW_BFLOAT16
    cnp.dtype bfloat16 = None  # ml_dtypes' dtype, cached; racing threads store the same object


cdef inline int get_type_code(cnp.dtype dtype) except -1:
    return lib.FA_F32 if dtype.type_num == cnp.NPY_FLOAT else get_type_code_slow(dtype)


cdef int get_type_code_slow(cnp.dtype dtype) except -1:
    global bfloat16
    cdef int type_number = dtype.type_num
    if type_number == cnp.NPY_DOUBLE:
        return lib.FA_F64
    if type_number == cnp.NPY_FLOAT16:
        return lib.FA_F16
    if type_number == cnp.NPY_BOOL:
        return lib.FA_BOOL
    if cnp.PyTypeNum_ISINTEGER(type_number):
        return (
            lib.FA_I8 if dtype.itemsize == 1
            else lib.FA_I16 if dtype.itemsize == 2
            else lib.FA_I32 if dtype.itemsize == 4
            else lib.FA_I64
        ) + cnp.PyTypeNum_ISUNSIGNED(type_number)
    if dtype is raw_bfloat16 or bfloat16 is not None and dtype.typeobj == bfloat16.typeobj:
        return lib.FA_BF16
    if (<object>dtype.typeobj).__name__ == "bfloat16" and dtype.itemsize == 2:
        bfloat16 = np.dtype(<object>dtype.typeobj)
        return lib.FA_BF16
    raise make_dtype_error(dtype)


cdef object make_dtype_error(dtype):
    return TypeError(
        f"fastact does not support dtype {dtype}; supported dtypes are float16, bfloat16, "
        "float32, float64, integers and booleans"
    )


cdef int check_operand_dtype(str name, cnp.dtype dtype) except -1:
    try:
        return get_type_code(dtype)
    except TypeError as error:
        raise TypeError(f"{name}: {error}") from None


cdef struct Promotion:
    unsigned type_mask  # a bit for each fa_type
    bint has_raw_bfloat16  # whether some bfloat16 operand views a tensor


cdef inline int add_to_promotion(Promotion *promotion, cnp.dtype dtype) except -1:
    cdef int type_code = get_type_code(dtype)
    promotion.type_mask |= 1u << type_code
    promotion.has_raw_bfloat16 |= dtype is raw_bfloat16
    return 0


cdef cnp.dtype get_promoted_dtype(const Promotion *promotion):
    """NumPy's promotion, except that integers and booleans alone give float64."""
    cdef unsigned type_mask = promotion.type_mask
    cdef unsigned half_type_mask = type_mask & (1u << lib.FA_F16 | 1u << lib.FA_BF16)
    if (
        type_mask & (1u << lib.FA_F64) or type_mask >> lib.FA_I32
        or not type_mask & (1u << lib.FA_BOOL) - 1
    ):
        return <cnp.dtype>STANDARD_DTYPES[<int>lib.FA_F64]
    if (
        type_mask & (1u << lib.FA_F32) or type_mask >> lib.FA_I16
        or half_type_mask & (half_type_mask - 1)
    ):
        return <cnp.dtype>STANDARD_DTYPES[<int>lib.FA_F32]
    if type_mask & (1u << lib.FA_F16):
        return <cnp.dtype>STANDARD_DTYPES[<int>lib.FA_F16]
    return raw_bfloat16 if promotion.has_raw_bfloat16 else bfloat16


cdef inline bint is_python_number(value) noexcept:
    return type(value) is float or type(value) is int


cdef inline cnp.dtype get_result_dtype(PyObject **arguments, unsigned data_mask):
    """Promotes the arguments selected by `data_mask`. Python numbers are weak, as in NEP 50."""
    cdef Promotion promotion = Promotion(0, False)
    while data_mask:
        value = <object>arguments[count_trailing_zeros(data_mask)]
        data_mask &= data_mask - 1
        if cnp.PyArray_Check(value):
            add_to_promotion(&promotion, <cnp.dtype>cnp.PyArray_DESCR(<cnp.ndarray>value))
        elif not is_python_number(value):
            add_to_promotion(&promotion, cnp.PyArray_DescrFromScalar(value))
    return get_promoted_dtype(&promotion)


cdef cnp.dtype parse_result_dtype(value):
    """The floating dtype that a `dtype` argument names, in native byte order."""
    cdef:
        cnp.dtype dtype = np.dtype(value)
        Promotion promotion = Promotion(0, False)
    if get_type_code(dtype) >= lib.FA_BOOL:
        raise TypeError(f"dtype must be float16, bfloat16, float32 or float64, got {dtype}")
    add_to_promotion(&promotion, dtype)
    return get_promoted_dtype(&promotion)


cdef cnp.dtype widen_for_weight(cnp.dtype dtype, weight):
    """A sum over many rows overflows 16 bits, so a wider weight gets a float32 gradient."""
    if dtype.itemsize > 2 or is_python_number(weight):
        return dtype
    cdef bint is_wider = get_type_code(np.asarray(weight).dtype) in (lib.FA_F32, lib.FA_F64)
    return <cnp.dtype>STANDARD_DTYPES[<int>lib.FA_F32] if is_wider else dtype


def result_type(*dtypes):
    """The result dtype of a call whose data operands have these dtypes."""
    cdef Promotion promotion = Promotion(0, False)
    for dtype in dtypes:
        add_to_promotion(&promotion, dtype)
    return get_promoted_dtype(&promotion)
