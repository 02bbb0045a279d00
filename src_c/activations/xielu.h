/* xIELU: beta x plus a multiple of x^2 for x > 0, and of e^x - 1 - x otherwise. */
#pragma once

#include "math/exp.h"
#include "elementwise/backward.h"
#include "elementwise/shortcut.h"

INLINE vec select_alpha(vec x, vec alpha_p, vec alpha_n) {
    return v_select(v_gt_n(x, 0), alpha_p, alpha_n);
}

/* For x > -1, the result is x * slope, with e^x - 1 - x as a polynomial. For x <= -1, -1 - x is
 * exact and e^x is added to it. Below -EXP_SATURATION_BOUND, e^x is negligible and the result is
 * linear. */
INLINE vec xielu_fast(vec x, vec alpha, vec beta) {
    vec series_x = v_clamp(x, -1, 0), clamped_x = v_clamp(x, -EXP_SATURATION_BOUND, -1);
    vec leading = v_select(v_gt_n(x, 0), clamp_inf_if_zero_factor(alpha, x), x * (real)0.5);
    vec series = series_x * series_x * POLYNOMIAL(EXP_REMAINDER_POLY, series_x);
    mask is_linear = v_lt(x, clamped_x);
    vec slope =
        v_select(is_linear, beta - alpha, v_mul_add(alpha, series, v_fma(alpha, leading, beta)));
    vec intercept = v_select(is_linear, -alpha, v_splat((real)-0.0));
    vec exp_value = evaluate_exp_terms(exp_parts(EXP_NATURAL, dw_from_vec(clamped_x), v_splat(0)));
    return v_select(v_eq(x, clamped_x),
                    v_fma(alpha, exp_value, v_fma(alpha, -1 - clamped_x, beta * clamped_x)),
                    v_fma(slope, clamp_inf_if_zero_factor(slope, x), intercept));
}

#define XIELU_MIN_UNSCALED ((real)0x1p-60)
#define XIELU_MAX_UNSCALED ((real)0x1p60)

INLINE vec max_abs(vec a, vec b) { return v_max(v_abs(a), v_abs(b)); }

/* Scales very large or very small parameters, where a term could overflow or underflow although the
 * result does not. */
INLINE vec xielu(vec x, vec alpha_p, vec alpha_n, vec beta) {
    vec alpha = select_alpha(x, alpha_p, alpha_n), max_parameter = max_abs(alpha, beta);
    mask is_large =
        v_mask_and(v_gt_n(max_parameter, XIELU_MAX_UNSCALED), v_gt_n(v_abs(x), XIELU_MIN_UNSCALED));
    mask is_small =
        v_mask_and(v_lt_n(max_parameter, XIELU_MIN_UNSCALED), v_lt_n(v_abs(x), XIELU_MAX_UNSCALED));
    vec scale = v_select(is_large, v_splat(0x1p-8f),
                         v_select(is_small, v_splat(XIELU_MAX_UNSCALED), v_splat(1)));
    return xielu_fast(x, alpha * scale, beta * scale) / scale;
}
SHORTCUT(xielu,
         v_mask_and(v_gt_n(v_abs(param2), XIELU_MIN_UNSCALED),
                    v_lt_n(max_abs(max_abs(param0, param1), param2), XIELU_MAX_UNSCALED)),
         xielu_fast(x, select_alpha(x, param0, param1), param2));

/* The derivative times scale^2. For x > 0 it computes half and then doubles, because 2x may
 * overflow. */
INLINE vec xielu_grad_scaled(vec x, vec alpha, vec beta, real scale) {
    mask is_positive = v_gt_n(x, 0);
    vec factor =
        v_select(is_positive, clamp_inf_if_zero_factor(alpha, x), expm1_negative(x)) * scale;
    vec beta_factor = v_select(is_positive, v_splat(0.5), v_splat(1)),
        result_factor = v_select(is_positive, v_splat(2), v_splat(1));
    return v_fma(alpha * scale, factor, beta * scale * scale * beta_factor) * result_factor;
}
INLINE vec xielu_grad(vec x, vec alpha_p, vec alpha_n, vec beta) {
    return xielu_grad_scaled(x, select_alpha(x, alpha_p, alpha_n), beta, 1);
}
GRAD_OVERFLOW_PATH(xielu_grad,
                   ((scaled_float){xielu_grad_scaled(x, select_alpha(x, param0, param1), param2,
                                                     F32_OR_F64(0x1p-66f, 0x1p-514)),
                                   v_splat(F32_OR_F64(132, 1028))}));
ZERO_GRAD_REGION(xielu_grad,
                 v_mask_and(v_eq_n(param2, 0),
                            v_mask_or(v_mask_and(v_eq_n(param0, 0), v_le(v_splat(0), x)),
                                      v_mask_and(v_eq_n(param1, 0), v_le(x, v_splat(0))))));
