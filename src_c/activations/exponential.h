/* e^x, and the ELU family: x for positive x, and a multiple of e^z - 1 for negative x. */
#pragma once

#include "math/exp.h"
#include "elementwise/backward.h"
#include "elementwise/shortcut.h"

#define SELU_SCALE ((real)1.0507009873554804934)
#define SELU_NEGATIVE_SCALE ((real)(1.0507009873554804934 * 1.6732632423543772848))
/* For |z| below this bound, e^z - 1 rounds to z, and z itself may have underflowed. */
#define EXPM1_LINEAR_BOUND ((real)0x1p-60)

/* 2^k can overflow where e^x does not, so the result is prescaled for x > 0. */
INLINE vec natural_exp(vec x) {
    mask in_range = v_nlt(x, v_splat(LOG_REAL_MIN)), positive = v_gt_n(x, 0);
    x = v_select_or_zero(in_range, v_min(x, v_splat(EXP_UNDERFLOW_BOUND)));
    exp_product e = exp_factors(EXP_NATURAL, dw_from_vec(x),
                                v_select_or_zero(positive, v_splat(-PRESCALE_EXPONENT)));
    return v_select_or_zero(in_range, evaluate_exp_product(e) *
                                          v_select(positive, v_splat(PRESCALE_UP), v_splat(1)));
}
INLINE vec natural_exp_grad(vec x) { return natural_exp(x); }
WITHIN(natural_exp, EXP_FAST_BOUND, exp_fast(x));
WITHIN(natural_exp_grad, EXP_FAST_BOUND, exp_fast(x));
GRAD_OVERFLOW_PATH(natural_exp_grad, sf_exp(dw_from_vec(x)));

/* e^x for x <= 2. The result is unspecified for a larger x. */
INLINE vec exp_negative(vec x) {
    return exp_negative_ftz(EXP_NEGATED, dw_from_vec(-v_min(x, v_splat(2))), v_splat(0));
}

INLINE vec elu(vec x, vec alpha) {
    return v_select(v_le(x, v_splat(0)), alpha * expm1_negative(x), x);
}
/* If |alpha| > 1, alpha e^x can be normal although e^x is subnormal. */
INLINE vec elu_grad(vec x, vec alpha) {
    scaled_float e = sf_exp(dw_from_vec(x));
    return v_select(v_gt_n(x, 0), v_splat(1),
                    sf_to_vec((scaled_float){alpha * e.value, e.exponent}));
}
SHORTCUT(elu_grad, v_le(v_abs(param0), v_splat(1)),
         v_select(v_gt_n(x, 0), v_splat(1), param0 *exp_negative(x)));
ZERO_GRAD_REGION(elu_grad, v_mask_and(v_eq_n(param0, 0), v_eq_n(grad, 0)));

INLINE vec selu(vec x) {
    return v_select(v_gt_n(x, 0), x * SELU_SCALE, SELU_NEGATIVE_SCALE * expm1_negative(x));
}
INLINE vec selu_grad(vec x) {
    vec two_exp = exp_negative_ftz(EXP_NEGATED, dw_from_vec(v_abs(x)), v_splat(1));
    return v_select(v_gt_n(x, 0), v_splat(SELU_SCALE), SELU_NEGATIVE_SCALE / 2 * two_exp);
}

INLINE vec celu(vec x, vec alpha) {
    double_word z = dw_quotient(x, alpha);
    scaled_float m = sf_expm1(z);
    mask is_linear = v_mask_or(v_gt_n(x, 0), v_lt_n(v_abs(z.hi), EXPM1_LINEAR_BOUND));
    return v_select(is_linear, x, v_ldexp(alpha * m.value, m.exponent));
}
INLINE vec celu_grad(vec x, vec alpha) {
    return v_select(v_gt_n(x, 0), v_splat(1), sf_to_vec(sf_exp(dw_quotient(x, alpha))));
}
GRAD_OVERFLOW_PATH(celu_grad, sf_exp(dw_quotient(x, param0)));
SHORTCUT(celu, v_eq_n(param0, 1), elu(x, v_splat(1)));
SHORTCUT(celu_grad, v_eq_n(param0, 1), v_select(v_gt_n(x, 0), v_splat(1), exp_negative(x)));

/* For z < 0, e^z - 1 does not amplify the relative error of z. So z is a product with the
 * double-word reciprocal of alpha, which is as accurate as a division and faster. */
INLINE vec celu_fast(vec x, vec alpha) {
    vec inverse = 1 / alpha, inverse_lo = v_fma(-inverse, alpha, v_splat(1)) * inverse;
    vec clamped = v_max(x, -EXP_SATURATION_BOUND * alpha),
        z = v_fma(clamped, inverse, clamped * inverse_lo);
    return v_select(v_nlt(x, v_splat(-EXPM1_LINEAR_BOUND)), x,
                    alpha * expm1_scaled(EXP_SINGLE_STEP, dw_from_vec(z), v_splat(0)));
}
INLINE vec celu_grad_fast(vec x, vec alpha) {
    vec inverse = 1 / alpha, z = x * inverse;
    double_word quotient = {z, v_fma(-z, alpha, x) * inverse};
    return v_select(v_gt_n(x, 0), v_splat(1),
                    evaluate_exp_terms(exp_parts(EXP_NATURAL, quotient, v_splat(0))));
}
/* The compiler hoists the condition's division out of the loop, and the fast path reuses it. */
NEXT_SHORTCUT(celu, is_in_parameter_fast_range(1 / param0), celu_fast(x, param0));
NEXT_SHORTCUT(celu_grad,
              v_mask_and(is_in_parameter_fast_range(1 / param0),
                         v_lt(v_abs(x), param0 *EXP_FAST_BOUND)),
              celu_grad_fast(x, param0));

/* factor * a / b, where a / b alone may overflow or underflow. */
INLINE scaled_float sf_mul_ratio(scaled_float factor, vec a, vec b) {
    return sf_mul(factor, sf_div(sf_from_vec(a), sf_from_vec(b)));
}

INLINE vec delu(vec x, vec a, vec b, vec x_c) {
    double_word z = two_product_zero_safe(a, x);
    scaled_float m = sf_expm1(z);
    vec negative_branch = v_ldexp(m.value / b, m.exponent);
    mask underflowed = v_mask_and(v_lt_n(v_abs(z.hi), EXPM1_LINEAR_BOUND),
                                  v_mask_not(v_mask_or(v_eq_n(x, 0), v_eq_n(a, 0))));
    if (UNLIKELY(v_any(underflowed))) {
        negative_branch =
            v_select(underflowed, sf_to_vec(sf_mul_ratio(sf_from_vec(x), a, b)), negative_branch);
    }
    return v_select(v_lt(x_c, x), x, negative_branch);
}
INLINE scaled_float delu_negative_grad(vec x, vec a, vec b) {
    return sf_mul_ratio(sf_exp(two_product_zero_safe(a, x)), a, b);
}
INLINE vec delu_grad(vec x, vec a, vec b, vec x_c) {
    return v_select(v_lt(x_c, x), v_splat(1), sf_to_vec(delu_negative_grad(x, a, b)));
}
ZERO_GRAD_REGION(delu_grad, v_mask_and(v_eq_n(param0, 0), v_eq_n(grad, 0)));
GRAD_OVERFLOW_PATH(delu_grad, delu_negative_grad(x, param0, param1));

/* With a = 1, |b| >= 1 and x_c < 2, no intermediate overflows or underflows. */
INLINE mask has_delu_fast_parameters(vec a, vec b, vec x_c) {
    return v_mask_and(v_mask_and(v_eq_n(a, 1), v_lt_n(x_c, 2)), v_le(v_splat(1), v_abs(b)));
}
SHORTCUT(delu, has_delu_fast_parameters(param0, param1, param2),
         v_select(v_lt(param2, x), x, expm1_negative(x) / param1));
SHORTCUT(delu_grad, has_delu_fast_parameters(param0, param1, param2),
         v_select(v_lt(param2, x), v_splat(1), exp_negative(x) / param1));

/* If |b| < 1, a x / b can be normal although a x has underflowed. */
INLINE vec delu_fast(vec x, vec a, vec b, vec x_c) {
    vec negative_branch = expm1_scaled(EXP_NATURAL, two_product(a, x), v_splat(0)) / b;
    mask is_small_b = v_lt_n(v_abs(b), 1);
    if (UNLIKELY(v_any(is_small_b))) {
        negative_branch = v_select(v_mask_and(is_small_b, v_lt_n(v_abs(x), EXPM1_LINEAR_BOUND)),
                                   x * (a / b), negative_branch);
    }
    return v_select(v_lt(x_c, x), x, negative_branch);
}
/* delu_fast is valid where a x exceeds this bound. */
INLINE vec delu_fast_lower_bound(vec a, vec b, vec x_c) {
    mask in_range =
        v_mask_and(v_mask_and(is_in_parameter_fast_range(a), is_in_parameter_fast_range(v_abs(b))),
                   v_lt_n(a * x_c, EXP_FAST_BOUND));
    return v_select(in_range, v_splat(-EXP_FAST_BOUND), v_splat(REAL_INFINITY));
}
NEXT_SHORTCUT(delu, v_lt(delu_fast_lower_bound(param0, param1, param2), param0 *x),
              delu_fast(x, param0, param1, param2));
NEXT_SHORTCUT(
    delu_grad,
    v_mask_and(is_in_parameter_fast_range(v_abs(param0 / param1)), is_in_exp_fast_range(param0 *x)),
    v_select(v_lt(param2, x), v_splat(1),
             evaluate_exp_terms(exp_parts(EXP_NATURAL, two_product(param0, x), v_splat(0))) *
                 (param0 / param1)));
