/* tanh a for a >= 0. Near saturation, every intermediate that is rounded near 1 is monotonic in a,
 * so the result is monotonic too. */
#pragma once

#include "math/exp.h"

#if HAS_LOOKUP32
/* The addition formula at the nearest of 32 points: T + (1 - T^2) r / (C + T r), where T is from
 * the table, r = a - atanh T and C = r coth r. r is relative to the rounded T, so adjacent pieces
 * are continuous. */
INLINE vec tanh_positive(vec a) {
    a = v_min(a, v_splat(31 * TANH_STEP));
    bits index = v_as_bits(v_mul_add(a, v_splat(1 / TANH_STEP), v_splat(MAGIC_BIAS)));
    vec t = v_lookup(TANH_TABLE, index), r = a - v_lookup(TANH_POINTS, index);
    return v_mul_add(r / v_mul_add(t, r, POLYNOMIAL(COTH_POLY, r * r)),
                     v_mul_add(-t, t, v_splat(1)), t);
}
#else
/* h / (1 - h) with h = (1 - e^(-2a)) / 2. As in expm1_scaled, with the factor 2 folded into the
 * constants. */
INLINE vec tanh_positive(vec a) {
    a = v_min(a, v_splat(EXP_SATURATION_BOUND / 2));
    reduced_argument z =
        reduce_argument(scale_exp_rate(EXP_SINGLE_STEP, -2), dw_from_vec(a), v_splat(0), 0);
    vec r = z.remainder, power = v_from_bits(z.exponent);
    vec poly = v_mul_add(r * r, horner(EXP_POLY, ARRAY_SIZE(EXP_POLY), r, -2, -2), r);
    vec h = v_mul_add(power, poly, v_mul_add(power, v_splat(-0.5), v_splat(0.5)));
    return h / (1 - h);
}
#endif

/* The derivative of tanh, as 4t / (1 + t)^2 with t = e^(-2a), because 1 - tanh^2 would cancel. */
INLINE vec sech_squared(double_word a) {
    vec four_t = exp_negative_ftz(scale_exp_rate(EXP_NATURAL, -2), a, v_splat(2));
    return four_t / v_mul_add(four_t, v_mul_add(four_t, v_splat(0.0625), v_splat(0.5)), v_splat(1));
}

/* The denominator d in tanh a = a - a^3 / d for a < 1, and in tanh a = 1 - 2 / d for a >= 1. */
INLINE vec tanhshrink_denominator_small(vec a) {
    return v_mul_add(a * a, POLYNOMIAL(TANHSHRINK_POLY, a * a), v_splat(3));
}
INLINE vec tanhshrink_denominator(vec a) {
    vec clamped = v_min(a, v_splat(EXP_SATURATION_BOUND / 2));
    return v_select(
        v_lt_n(a, 1), tanhshrink_denominator_small(a),
        exp_terms_add(exp_parts(scale_exp_rate(EXP_NATURAL, 2), dw_from_vec(clamped), v_splat(0)),
                      1));
}
