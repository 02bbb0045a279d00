/* The sigmoid, and the self-gated activations SiLU, Swish and Mish. */
#pragma once

#include "math/sigmoid.h"
#include "elementwise/shortcut.h"

INLINE vec sigmoid_core(vec x) { return logistic_fast(dw_from_vec(x)); }
INLINE vec sigmoid(vec x) {
    return extend_as_step(sigmoid_core, x, LOG_REAL_MIN, EXP_SATURATION_BOUND);
}
/* t / (1 + t)^2 with t = e^-|x|, because y (1 - y) would cancel. */
INLINE vec sigmoid_grad(vec x) {
    vec t = exp_neg_abs(x);
    return t / v_mul_add(t, t + 2, v_splat(1));
}
WITHIN(sigmoid, EXP_FAST_BOUND, sigmoid_core(x));

INLINE vec silu_core(vec x) { return mul_sigmoid(x, EXP_NATURAL, dw_from_vec(x)); }
INLINE vec silu_fast(vec x) { return mul_sigmoid_fast(x, EXP_NATURAL, dw_from_vec(x)); }
INLINE vec silu_grad_core(vec x) {
    return mul_sigmoid_grad(x, exp_neg_prescaled(EXP_NATURAL, dw_from_vec(x)));
}
INLINE vec silu(vec x) {
    return extend_as_relu(silu_core, x, -EXP_UNDERFLOW_BOUND, EXP_SATURATION_BOUND);
}
INLINE vec silu_grad(vec x) {
    return extend_as_step(silu_grad_core, x, -EXP_UNDERFLOW_BOUND, EXP_SATURATION_BOUND);
}
WITHIN(silu, EXP_FAST_BOUND, silu_fast(x));
WITHIN(silu_grad, EXP_FAST_BOUND, silu_grad_core(x));

/* With a small beta, a large x can exceed any fixed prescaling, so the exponent is separate. */
INLINE vec swish(vec x, vec beta) {
    double_word z =
        dw_clamp(two_product_zero_safe(beta, x), -EXP_CLAMP_BOUND, EXP_SATURATION_BOUND);
    vec shift = v_min(v_round(z.hi * EXP_NATURAL.log2e) + 1, v_splat(0));
    exp_terms exp_neg_z = exp_parts(EXP_NEGATED, z, shift);
    vec scaled_one = v_pow2(v_max(shift, v_splat(-80)));
    x = v_zero_if(v_eq_n(z.hi, -EXP_CLAMP_BOUND), x);
    return sf_to_vec((scaled_float){
        x / (exp_neg_z.power + v_mul_add(exp_neg_z.power, exp_neg_z.poly, scaled_one)), shift});
}
INLINE vec swish_grad(vec x, vec beta) {
    double_word z = two_product_zero_safe(beta, x);
    mask in_range = v_nlt(z.hi, v_splat(-EXP_UNDERFLOW_BOUND));
    z = dw_clamp((double_word){v_select_or_zero(in_range, z.hi), v_select_or_zero(in_range, z.lo)},
                 -EXP_UNDERFLOW_BOUND, EXP_SATURATION_BOUND);
    return v_select_or_zero(in_range, mul_sigmoid_grad(z.hi, exp_neg_prescaled(EXP_NATURAL, z)));
}
SHORTCUT(swish, v_eq_n(param0, 1), silu(x));
SHORTCUT(swish_grad, v_eq_n(param0, 1), silu_grad(x));
NEXT_SHORTCUT(swish, is_in_exp_fast_range(param0 *x),
              mul_sigmoid_fast(x, EXP_NATURAL, two_product(param0, x)));
NEXT_SHORTCUT(swish_grad, is_in_exp_fast_range(param0 *x),
              mul_sigmoid_grad(param0 *x, exp_neg_prescaled(EXP_NATURAL, two_product(param0, x))));
WITHIN(swish, EXP_FAST_BOUND, silu_fast(x));
WITHIN(swish_grad, EXP_FAST_BOUND, silu_grad_core(x));

/* tanh(softplus x) = 1 / (h + q) with h = e^-x + 1/2 and q = 1/(4h). Both terms are positive, so
 * the sum cannot cancel. Both are scaled by 2^-PRESCALE_EXPONENT, and h is clamped so that q does
 * not underflow. */
typedef struct {
    vec q, sum;
} mish_terms;

INLINE mish_terms compute_mish_terms(vec x) {
    vec h = exp_product_add(exp_neg_prescaled(EXP_NATURAL, dw_from_vec(x)), PRESCALE_DOWN / 2);
    vec q = PRESCALE_DOWN * PRESCALE_DOWN / 4 / v_min(h, v_splat((real)0x1p40));
    return (mish_terms){q, h + q};
}

INLINE vec mish_core(vec x) { return x / compute_mish_terms(x).sum * PRESCALE_DOWN; }
/* w (1 + x (1 - 2q) (1 - 2qw)) with w = tanh(softplus x). */
INLINE vec mish_grad_core(vec x) {
    mish_terms terms = compute_mish_terms(x);
    vec prescaled = 1 / terms.sum;
    vec one_minus_2q = v_mul_add(terms.q, v_splat(-2 * PRESCALE_UP), v_splat(1));
    vec one_minus_2qw = v_mul_add(terms.q * -2, prescaled, v_splat(1));
    return prescaled * v_fma(x * one_minus_2q, one_minus_2qw, v_splat(1)) * PRESCALE_DOWN;
}
INLINE vec mish(vec x) {
    return extend_as_relu(mish_core, x, -EXP_UNDERFLOW_BOUND, EXP_SATURATION_BOUND);
}
INLINE vec mish_grad(vec x) {
    return extend_as_step(mish_grad_core, x, -EXP_UNDERFLOW_BOUND, EXP_SATURATION_BOUND);
}
WITHIN(mish, EXP_FAST_BOUND, mish_core(x));
WITHIN(mish_grad, EXP_FAST_BOUND, mish_grad_core(x));
