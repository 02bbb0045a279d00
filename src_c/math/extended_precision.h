/* Extended precision (double_word, dw_*) and extended exponent range (scaled_float, sf_*), which
 * keep results accurate for very large or very small inputs and parameters. */
#pragma once

#include "math/polynomial.h"

/* If a computed value is below ROUNDING_MARGIN * limit, the exact value is below limit. */
#define ROUNDING_MARGIN (1 - 16 * REAL_EPSILON)

/* The unevaluated sum hi + lo, where lo is on the order of the rounding error of hi. */
typedef struct {
    vec hi, lo;
} double_word;

/* lo is -0, the identity of addition, so the compiler removes additions of it. */
INLINE double_word dw_from_vec(vec x) { return (double_word){x, v_splat((real)-0.0)}; }

INLINE double_word two_product(vec a, vec b) {
    vec hi = a * b;
    return (double_word){hi, v_fma(a, b, -hi)};
}

/* The result's lo is NaN if the sum is not finite. */
INLINE double_word two_sum(vec a, vec b) {
    vec hi = a + b, b_virtual = hi - a;
    return (double_word){hi, (a - (hi - b_virtual)) + (b - b_virtual)};
}

/* x / divisor. For a tiny divisor, both operands are scaled up so that the remainder does not
 * underflow. */
INLINE double_word dw_quotient(vec x, vec divisor) {
    vec scale = v_select(v_lt_n(v_abs(divisor), (real)0x1p-60), v_splat((real)0x1p80), v_splat(1));
    vec hi = x / divisor;
    return (double_word){hi, v_fma(-hi, divisor * scale, x * scale) * (1 / (divisor * scale))};
}

INLINE double_word dw_abs(double_word x) {
    return (double_word){v_abs(x.hi), v_mul_sign(x.lo, x.hi)};
}

/* x, clamped to the finite range where factor is 0. Then factor * x is 0, its limit, for an
 * infinite x. */
INLINE vec clamp_inf_if_zero_factor(vec factor, vec x) {
    vec limit = v_select(v_eq_n(factor, 0), v_splat(REAL_MAX), v_splat(REAL_INFINITY));
    return v_min(v_max(x, -limit), limit);
}

INLINE double_word two_product_zero_safe(vec parameter, vec x) {
    return two_product(parameter, clamp_inf_if_zero_factor(parameter, x));
}

INLINE double_word dw_clamp(double_word x, real low, real high) {
    vec clamped = v_clamp(x.hi, low, high);
    return (double_word){clamped, v_select(v_eq(clamped, x.hi), x.lo, v_splat(0))};
}

INLINE vec v_round(vec x) { return (x + MAGIC_BIAS) - MAGIC_BIAS; }

/* 2^n, for an integer-valued n whose result is a normal number. */
INLINE vec v_pow2(vec n) {
    return v_from_bits(v_as_bits(n + (MAGIC_BIAS + EXPONENT_BIAS)) << MANTISSA_BITS);
}

/* x * 2^n for any integer-valued n. */
INLINE vec v_ldexp(vec x, vec n) {
#if HAS_SCALEF
    return v_scalef(x, n);
#else
    /* Three factors cover the ratio of the largest number to the smallest subnormal. */
    n = v_clamp(n, -3 * (EXPONENT_BIAS - 3), 3 * (EXPONENT_BIAS - 3));
    vec third = v_round(n * (real)(1.0 / 3));
    vec factor = v_pow2(third);
    return x * factor * factor * v_pow2(n - (third + third));
#endif
}

/* value * 2^exponent: an intermediate result that may overflow or underflow a real although the
 * final result does not. */
typedef struct {
    vec value, exponent;
} scaled_float;

/* value * 2^exponent, flushed to zero if it is subnormal even allowing for rounding errors. */
INLINE vec sf_to_vec(scaled_float x) {
    vec min_value = v_pow2(v_clamp(-x.exponent - EXPONENT_BIAS, 1 - EXPONENT_BIAS, EXPONENT_BIAS)) *
                    (2 * ROUNDING_MARGIN);
    mask underflows = v_mask_and(v_lt_n(x.exponent, 0), v_lt(v_abs(x.value), min_value));
    return v_ldexp(v_zero_if(underflows, x.value), x.exponent);
}

INLINE scaled_float sf_mul(scaled_float a, scaled_float b) {
    return (scaled_float){a.value * b.value, a.exponent + b.exponent};
}
INLINE scaled_float sf_div(scaled_float a, scaled_float b) {
    return (scaled_float){a.value / b.value, a.exponent - b.exponent};
}

#define EXPONENT_MASK ((real_bits)(2 * EXPONENT_BIAS + 1) << MANTISSA_BITS)

/* The exponent field of raw minus bias. The sign bit of raw must be 0. */
INLINE vec extract_exponent(bits raw, real bias) {
    return v_from_bits(raw >> MANTISSA_BITS | v_as_bits(v_splat(MAGIC_BIAS))) - (MAGIC_BIAS + bias);
}

/* x with a normal `value`, unless x is 0, infinite or NaN. */
INLINE scaled_float sf_normalize_subnormal(vec x) {
    mask subnormal = v_lt_n(v_abs(x), REAL_MIN);
    return (scaled_float){x * v_select(subnormal, v_splat((real)0x1p64), v_splat(1)),
                          v_select_or_zero(subnormal, v_splat(-64))};
}

/* x with |value| in [1, 2), like frexp. For 0, infinity and NaN, `value` is x. */
INLINE scaled_float sf_from_vec(vec x) {
    scaled_float normalized = sf_normalize_subnormal(x);
    bits exponent_bits = v_as_bits(normalized.value) & EXPONENT_MASK;
    vec value = v_from_bits((v_as_bits(normalized.value) ^ exponent_bits) | v_as_bits(v_splat(1)));
    mask is_finite_nonzero = v_mask_and(v_gt_n(v_from_bits(exponent_bits), 0),
                                        v_lt_n(v_from_bits(exponent_bits), REAL_INFINITY));
    return (scaled_float){v_select(is_finite_nonzero, value, x),
                          extract_exponent(exponent_bits, EXPONENT_BIAS) + normalized.exponent};
}

INLINE scaled_float sf_reciprocal(vec x) {
    return sf_div((scaled_float){v_splat(1), v_splat(0)}, sf_from_vec(x));
}
