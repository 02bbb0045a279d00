# Validates the scalar options, scales and masks of the row functions.

cimport numpy as cnp
from libc.float cimport DBL_MAX, FLT_MAX
from libc.math cimport fabs, isnan

cimport fastact._binding.library as lib

import numpy as np


cdef inline double check_finite(double number, bint is_float64, const char *name) except? -1 nogil:
    if not isnan(number) and fabs(number) <= (DBL_MAX if is_float64 else FLT_MAX):
        return number
    with gil:
        raise make_domain_error(name, "finite", is_float64, str(number))


cdef inline double check_nonnegative(
    double number, bint is_float64, const char *name
) except? -1 nogil:
    if check_finite(number, is_float64, name) >= 0:
        return number
    with gil:
        raise ValueError(f"{<str>name} must be >= 0, got {number}")


cdef inline double as_number(value, const char *name) except? -1:
    if value is None:
        raise TypeError(f"{<str>name} cannot be None")
    if not is_python_number(value):
        check_operand_dtype(<str>name, np.asarray(value).dtype)
        if np.ndim(value):
            raise TypeError(f"{<str>name} must be a scalar, got shape {np.shape(value)}")
    return value


cdef union Real:
    float float32
    double float64


cdef inline int set_finite_operand(
    lib.fa_layout *layout, int slot, Real *storage, double number, bint is_float64, const char *name
) except -1 nogil:
    """Stores `number` in the compute dtype, since a kernel in flush-to-zero mode would flush a
    subnormal during the conversion."""
    if is_float64:
        storage.float64 = check_finite(number, is_float64, name)
    else:
        storage.float32 = <float>check_finite(number, is_float64, name)
    layout.operand[slot] = lib.fa_operand(
        <char *>storage, lib.FA_F64 if is_float64 else lib.FA_F32, False
    )
    return 0


cdef str describe_invalid_value(cnp.ndarray array, lib.fa_domain domain, bint is_float64):
    """For an error message. Returns None if every element of `array` is in `domain`."""
    cdef:
        lib.fa_layout layout
        lib.fa_parameter parameter = lib.fa_parameter(NULL, 0, domain)
        Shape shape
    copy_shape(&shape, array)
    init_layout(&layout, &shape)
    set_operand(&layout, lib.FA_PARAMETER, array, &shape, None)
    layout.operand[lib.FA_OUT].type = lib.FA_F64 if is_float64 else lib.FA_F32
    if lib.fa_find_invalid_parameter(&layout, &parameter, 1) < 0:
        return None
    locate_invalid_element(&layout, &parameter, 1)
    return format_first_element(layout.operand[lib.FA_PARAMETER])


cdef cnp.ndarray as_finite_array(value, bint is_float64, const char *name):
    """The array counterpart of set_finite_operand."""
    if value is None:
        raise TypeError(f"{<str>name} cannot be None")
    cdef cnp.ndarray array = as_parameter(value)
    invalid_value = describe_invalid_value(array, lib.FA_FINITE, is_float64)
    if invalid_value is not None:
        raise make_domain_error(name, "finite", is_float64, invalid_value)
    if is_float64 or get_type_code(get_dtype(array)) != lib.FA_F64:
        return array
    return copy_operand(array, np.float32)


cdef cnp.ndarray as_mask(value):
    """Rejects negative integers: they suggest an additive mask, but would select the element."""
    cdef cnp.ndarray mask = (
        np.asarray(min(max(value, -1), 1)) if type(value) is int else as_parameter(value)
    )
    if cnp.PyArray_ISSIGNED(mask) and describe_invalid_value(mask, lib.FA_NONNEGATIVE, False):
        raise ValueError(
            f"an integer mask selects its nonzero elements and must be >= 0, but mask contains "
            f"{np.min(value)}; an additive mask must be floating-point"
        )
    return mask
