/* Smooth, positive approximations of ReLU. */
#pragma once

#include "math/log1p.h"
#include "activations/logistic.h"
#include "activations/rectifier.h"

/* max(x, 0) + ln(1 + e^-|x|). */
INLINE vec softplus_unit_beta(vec x) { return relu(x) + log1p_scaled(exp_neg_abs(x), v_splat(1)); }
INLINE vec softplus_core(vec x) { return relu(x) + log1p_fast(exp_neg_abs_fast(x)); }

/* Division by |beta| < 1 can make a subnormal logarithm normal, so that case is prescaled. */
INLINE vec softplus(vec x, vec beta) {
    double_word z = two_product(beta, x);
    vec shift = v_select(v_lt_n(v_abs(beta), 1), v_splat(EXPONENT_BIAS - 2), v_splat(0));
    vec scale = v_pow2(shift);
    vec t = exp_negative_ftz(EXP_NEGATED, dw_abs(z), shift);
    /* Flushes a subnormal quotient, unless beta is so large that x is nearly subnormal too. */
    vec min_term = v_min(v_abs(beta), v_splat((real)0x1p60)) * scale * ROUNDING_MARGIN * REAL_MIN;
    vec log_term = log1p_scaled(v_zero_if(v_lt(t, min_term), t), scale) / (beta * scale);
    return v_select(v_gt_n(z.hi, 0), x, v_splat(0)) + log_term;
}
INLINE vec softplus_grad(vec x, vec beta) { return logistic_general(two_product(beta, x)); }
/* Requires beta > 0. Uses exp_parts, because the division would amplify the larger error of
 * exp_factors. */
INLINE vec softplus_fast(vec x, vec beta) {
    vec t = evaluate_exp_terms(exp_parts(EXP_NEGATED, two_product(beta, v_abs(x)), v_splat(0)));
    return relu(x) + log1p_fast(t) / beta;
}
SHORTCUT(softplus, v_eq_n(param0, 1), softplus_unit_beta(x));
SHORTCUT(softplus_grad, v_eq_n(param0, 1), sigmoid(x));
NEXT_SHORTCUT(softplus,
              v_mask_and(is_in_parameter_fast_range(param0),
                         v_lt_n(param0 *v_abs(x), EXP_FAST_BOUND / 2)),
              softplus_fast(x, param0));
NEXT_SHORTCUT(softplus_grad, is_in_exp_fast_range(param0 *x),
              logistic_fast(two_product(param0, x)));
WITHIN(softplus, EXP_FAST_BOUND / 2, softplus_core(x));
WITHIN(softplus_grad, EXP_FAST_BOUND, sigmoid_core(x));

INLINE vec logsigmoid(vec x) { return -softplus_unit_beta(-x); }
INLINE vec logsigmoid_grad(vec x) { return sigmoid(-x); }
WITHIN(logsigmoid, EXP_FAST_BOUND / 2, -softplus_core(-x));

/* In the negative tail, softplus(x) is e^x, which underflows long before its square root e^(x/2)
 * does. */
INLINE mask is_in_negative_tail(vec x) { return v_lt_n(x, -EXP_FAST_BOUND / 2); }
INLINE vec sqrtsoftplus_exp(vec x) {
    return exp_neg_abs(v_select(is_in_negative_tail(x), x * (real)0.5, x));
}
INLINE vec sqrtsoftplus_core(vec x) {
    return v_sqrt(relu(x) + log1p_scaled(sqrtsoftplus_exp(x), v_splat(1)));
}

INLINE vec sqrtsoftplus(vec x) {
    return v_select(is_in_negative_tail(x), sqrtsoftplus_exp(x), sqrtsoftplus_core(x));
}
/* sigmoid(x) / (2 sqrt(softplus(x))). */
INLINE vec sqrtsoftplus_grad(vec x) {
    vec t = sqrtsoftplus_exp(x),
        divisor = v_select(is_in_negative_tail(x), v_splat(1), (1 + t) * sqrtsoftplus_core(x));
    return v_select(v_gt_n(x, 0), v_splat(1), t) / (divisor + divisor);
}
WITHIN(sqrtsoftplus, EXP_FAST_BOUND / 2, v_sqrt(softplus_core(x)));

/* max(x, 0) + a / (e^z - 1) with a = |x| and z = a / ln 2. Near 0, that is 0/0 and its derivative
 * cancels, so it is computed as x/2 plus an even polynomial. */
#define APPROX_SERIES_BOUND ((real)1.5)
#define APPROX_UNDERFLOW_BOUND (EXP_UNDERFLOW_BOUND / EXP_INVERSE_LN2.rate)

INLINE vec softplus_approx(vec x) {
    vec a = v_min(v_abs(x), v_splat(APPROX_UNDERFLOW_BOUND));
    exp_terms e = exp_parts(EXP_INVERSE_LN2, dw_from_vec(a), v_splat(-PRESCALE_EXPONENT));
    vec prescaled =
        v_zero_if(v_eq_n(a, APPROX_UNDERFLOW_BOUND), a / exp_terms_add(e, -PRESCALE_DOWN));
    vec exp_value = v_mul_add(prescaled, v_splat(PRESCALE_DOWN), relu(x));
    vec square = x * x;
    vec even_terms =
        v_mul_add(square, POLYNOMIAL(SOFTPLUS_APPROX_POLY, square), v_splat(EXP_NATURAL.ln2_lo));
    vec series_value = v_mul_add(x, v_splat(0.5), v_splat(EXP_NATURAL.ln2_hi)) + even_terms;
    return v_select(v_lt_n(a, APPROX_SERIES_BOUND), series_value, exp_value);
}
/* The derivative at -a is t (z - 1 + t) / (1 - t)^2 with t = e^-z. At a, it is 1 minus that. */
INLINE vec softplus_approx_grad(vec x) {
    vec a = v_min(v_abs(x), v_splat(APPROX_UNDERFLOW_BOUND));
    vec prescaled = evaluate_exp_terms(
        exp_parts(scale_exp_rate(EXP_INVERSE_LN2, -1), dw_from_vec(a), v_splat(PRESCALE_EXPONENT)));
    vec t = v_max(prescaled, v_splat((real)0x1p-60)) * PRESCALE_DOWN;
    vec ratio = v_fma(a, v_splat(EXP_INVERSE_LN2.rate), t - 1) / v_mul_add(t, t - 2, v_splat(1));
    vec negative_grad = v_zero_if(v_eq_n(a, APPROX_UNDERFLOW_BOUND), prescaled * ratio);
    vec positive_grad = v_mul_add(negative_grad, v_splat(-PRESCALE_DOWN), v_splat(1));
    vec series_value = v_mul_add(x, POLYNOMIAL(SOFTPLUS_APPROX_GRAD_POLY, x * x), v_splat(0.5));
    return v_select(v_lt_n(a, APPROX_SERIES_BOUND), series_value,
                    v_select(v_gt_n(x, 0), positive_grad, negative_grad * PRESCALE_DOWN));
}

/* root = sqrt(x^2 + b) and sum = |x| + root, both multiplied by scale, a power of two that keeps
 * x^2 + b from overflowing or underflowing. For x < 0, x + root would cancel, so it is computed as
 * b / sum. */
typedef struct {
    vec scale, root, sum;
} hypot_terms;

#define MIN_UNSCALED_MAGNITUDE F32_OR_F64(0x1p-50f, 0x1p-450)
#define MAX_UNSCALED_MAGNITUDE F32_OR_F64(0x1p63f, 0x1p511)

INLINE hypot_terms hypot_scaled(vec x, vec b, vec scale) {
    vec a = v_abs(x) * scale;
    vec root = v_sqrt(v_mul_add(a, a, b * scale * scale));
    return (hypot_terms){scale, root, a + root};
}

INLINE hypot_terms hypot_general(vec x, vec b) {
    vec max_abs = v_max(v_abs(x), v_sqrt(b));
    mask is_large =
        v_mask_and(v_gt_n(max_abs, MAX_UNSCALED_MAGNITUDE), v_lt_n(max_abs, REAL_INFINITY));
    vec upscale = v_select(v_lt_n(max_abs, MIN_UNSCALED_MAGNITUDE),
                           v_splat(F32_OR_F64(0x1p100f, 0x1p600)), v_splat(1));
    return hypot_scaled(x, b, v_select(is_large, v_splat(F32_OR_F64(0x1p-65f, 0x1p-513)), upscale));
}

INLINE vec squareplus_from_hypot(vec x, vec b, hypot_terms h) {
    mask negative = v_lt_n(x, 0);
    return v_select(negative, b * h.scale, h.sum) / (v_select(negative, h.sum, h.scale) * 2);
}
INLINE vec squareplus(vec x, vec b) { return squareplus_from_hypot(x, b, hypot_general(x, b)); }
/* With b in this range, only a very large |x| needs scaling. */
SHORTCUT(squareplus,
         v_mask_and(v_gt_n(param0, MIN_UNSCALED_MAGNITUDE), v_lt_n(param0, MAX_UNSCALED_MAGNITUDE)),
         squareplus(x, param0));
WITHIN(squareplus, MAX_UNSCALED_MAGNITUDE,
       squareplus_from_hypot(x, param0, hypot_scaled(x, param0, v_splat(1))));
INLINE vec squareplus_grad(vec x, vec b) {
    hypot_terms h = hypot_general(x, b);
    vec negative_grad = b * h.scale * h.scale / (h.sum * h.root) * (real)0.5;
    return v_select(v_eq_n(x, 0), v_splat(0.5),
                    v_select(v_gt_n(x, 0), 1 - negative_grad, negative_grad));
}
ZERO_GRAD_REGION(squareplus_grad, v_mask_and(v_eq_n(param0, 0), v_lt_n(x, 0)));
