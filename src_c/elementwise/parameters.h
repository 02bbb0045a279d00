/* Domain checks for parameters, applied after rounding to the compute dtype. */
#pragma once

#include "backend.h"

INLINE mask is_in_domain(fa_domain domain, vec value, vec previous) {
    mask is_finite = v_lt_n(v_abs(value), REAL_INFINITY);
    switch (domain) {
    case FA_FINITE: return is_finite;
    case FA_NONZERO: return v_mask_and(is_finite, v_mask_not(v_eq_n(value, 0)));
    case FA_NONNEGATIVE: return v_mask_and(is_finite, v_le(v_splat(0), value));
    case FA_NOT_NAN: return v_eq(value, value);
    default: return v_le(previous, value);
    }
}

/* The index of the first value outside its domain, or -1. */
INLINE int find_invalid_scalar(const real *values, const fa_parameter *specs, int spec_count) {
    for (int k = 0; k < spec_count; k++) {
        vec previous = v_splat(values[k ? k - 1 : 0]);
        if (!v_all(is_in_domain(specs[k].domain, v_splat(values[k]), previous))) return k;
    }
    return -1;
}
