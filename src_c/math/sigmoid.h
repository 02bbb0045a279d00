/* The logistic function, and products x * sigmoid(z).
 *
 * An activation built on these has a `_core` function that is valid for z in [-EXP_UNDERFLOW_BOUND,
 * EXP_FAST_BOUND]. extend_as_relu or extend_as_step extends it to all inputs.
 */
#pragma once

#include "math/exp.h"

typedef vec core_function(vec x);

/* f(x) on [low, high], 0 below it and x above it. Requires f(0) = 0. */
INLINE vec extend_as_relu(core_function f, vec x, real low, real high) {
    vec clamped = v_select_or_zero(v_nlt(x, v_splat(low)), v_min(x, v_splat(high)));
    return v_select(v_lt_n(x, high), f(clamped), x);
}

/* f(x) on [low, high], 0 below it and f(high) above it. */
INLINE vec extend_as_step(core_function f, vec x, real low, real high) {
    mask in_range = v_nlt(x, v_splat(low));
    return v_select_or_zero(in_range, f(v_select_or_zero(in_range, v_min(x, v_splat(high)))));
}

/* 2^-PRESCALE_EXPONENT e^-z for z = rate * v. The scaling is needed because silu(-90) is a normal
 * number although e^90 overflows float32. */
INLINE exp_product exp_neg_prescaled(exp_constants constants, double_word v) {
    return exp_factors(scale_exp_rate(constants, -1), v, v_splat(-PRESCALE_EXPONENT));
}

/* x * sigmoid(z) = x / (1 + e^-z). */
INLINE vec mul_sigmoid(vec x, exp_constants constants, double_word v) {
    return x / exp_product_add(exp_neg_prescaled(constants, v), PRESCALE_DOWN) * PRESCALE_DOWN;
}

/* Bitwise equal to mul_sigmoid for |z| < EXP_FAST_BOUND, where no prescaling is needed. */
INLINE vec mul_sigmoid_fast(vec x, exp_constants constants, double_word v) {
    return x / exp_product_add(exp_factors(scale_exp_rate(constants, -1), v, v_splat(0)), 1);
}

/* The derivative of x * sigmoid(z): s (1 + x z' (1 - s)), with s = sigmoid(z) and x_dz = x z'. For
 * z > 0, 1 - s would cancel, so it is computed as e^-z s. */
INLINE vec mul_sigmoid_grad(vec x_dz, exp_product exp_neg_z) {
    vec prescaled = 1 / exp_product_add(exp_neg_z, PRESCALE_DOWN);
    vec complement =
        v_select(v_lt_n(x_dz, 0), v_mul_add(prescaled, v_splat(-PRESCALE_DOWN), v_splat(1)),
                 evaluate_exp_product(exp_neg_z) * prescaled);
    return prescaled * v_fma(x_dz, complement, v_splat(1)) * PRESCALE_DOWN;
}

/* sigmoid(z) for |z| < EXP_FAST_BOUND. The denominator is rounded once near 1, so the result stays
 * monotonic as it saturates. */
INLINE vec logistic_fast(double_word z) { return mul_sigmoid_fast(v_splat(1), EXP_NATURAL, z); }

INLINE vec logistic_general(double_word z) {
    vec y = logistic_fast(dw_clamp(z, LOG_REAL_MIN, EXP_SATURATION_BOUND));
    return v_select_or_zero(v_nlt(z.hi, v_splat(LOG_REAL_MIN)), y);
}
