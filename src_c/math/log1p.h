/* Logarithms, from ln(1 + t) = 2 atanh(s) with s = t / (2 + t). */
#pragma once

#include "math/extended_precision.h"

/* For t in [-scale/2, scale] and scale a power of two, scale * ln(1 + t/scale) = t + s (R - t),
 * where R = scale (2 atanh(s) - 2s) / s. This follows from 2s = t - s t, and confines the rounding
 * error of s to the smaller term. Returns R - t. */
INLINE vec log1p_correction(vec t, vec s, vec scale) {
    vec square = s * s;
    return v_mul_add(square * scale, POLYNOMIAL(ATANH_POLY, square), -t);
}
INLINE vec log1p_from_ratio(vec t, vec s, vec scale) {
    return v_mul_add(s, log1p_correction(t, s, scale), t);
}

/* ln(1 + t), for a t whose square does not underflow. */
INLINE vec log1p_fast(vec t) { return log1p_from_ratio(t, t / (t + 2), v_splat(1)); }

/* s = t / (t + 2 scale), or 0 where s cannot affect the result and its square might underflow. */
INLINE vec log1p_ratio(vec t, vec scale) {
    mask is_significant = v_nlt(v_abs(t), scale * F32_OR_F64(0x1p-30f, 0x1p-60));
    return v_select_or_zero(is_significant, t) / (t + (scale + scale));
}

INLINE vec log1p_scaled(vec t, vec scale) {
    return log1p_from_ratio(t, log1p_ratio(t, scale), scale);
}

/* addend + k ln 2, for an integer-valued k. */
INLINE vec add_ln2_multiple(vec addend, vec k) {
    return v_mul_add(k, v_splat(EXP_NATURAL.ln2_hi),
                     v_mul_add(k, v_splat(EXP_NATURAL.ln2_lo), addend));
}

/* ln(1 + t) for finite t >= 0. */
INLINE vec log1p_positive(vec t) {
    mask is_large = v_gt_n(t, 1);
    scaled_float sum = sf_from_vec(t + 1);
    vec log_mantissa = log1p_scaled(v_select(is_large, sum.value - 1, t), v_splat(1));
    return add_ln2_multiple(log_mantissa, v_select_or_zero(is_large, sum.exponent));
}

/* ln(a / b) with one division. a, b and a / b must be positive normal numbers. The difference of
 * the bit patterns gives the power of two that brings a within a factor of 1.5 of b, where a - b is
 * exact. */
INLINE vec log_ratio(scaled_float a, double_word b) {
    bits exponent_bits =
        (v_as_bits(a.value) - v_as_bits(b.hi) + v_as_bits(v_splat(1.5))) & EXPONENT_MASK;
    vec a_scaled = v_from_bits(v_as_bits(a.value) - exponent_bits + v_as_bits(v_splat(1)));
    vec s = ((a_scaled - b.hi) - b.lo) / (a_scaled + b.hi), square = s * s;
    vec log_mantissa = v_mul_add(s * square, POLYNOMIAL(ATANH_SMALL_POLY, square), s + s);
    return add_ln2_multiple(log_mantissa,
                            extract_exponent(exponent_bits, EXPONENT_BIAS) + a.exponent);
}
