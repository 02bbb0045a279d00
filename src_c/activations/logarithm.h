/* Functions on log-probabilities. */
#pragma once

#include "math/sigmoid.h"
#include "math/log1p.h"
#include "elementwise/backward.h"
#include "elementwise/shortcut.h"

/* Returns value where distance > 0, at_pole where distance is 0, and NaN outside the domain. */
INLINE vec apply_domain(vec distance, real at_pole, vec value) {
    vec special_value = v_select(v_eq_n(distance, 0), v_splat(at_pole), v_splat(REAL_NAN));
    return v_select(v_gt_n(distance, 0), value, special_value);
}

INLINE double_word dw_one_minus(vec x) { return (double_word){1 - x, (1 - (1 - x)) - x}; }

INLINE vec logit(vec x) {
    vec value = log_ratio(sf_normalize_subnormal(x), dw_one_minus(x));
    return apply_domain(1 - x, REAL_INFINITY, apply_domain(x, -REAL_INFINITY, value));
}
SHORTCUT(logit, v_mask_and(v_gt_n(x, REAL_MIN), v_lt_n(x, 1)),
         log_ratio((scaled_float){x, v_splat((real)-0.0)}, dw_one_minus(x)));
INLINE vec logit_grad(vec x) {
    vec product = x * (1 - x);
    return apply_domain(product, REAL_INFINITY, 1 / product);
}
GRAD_OVERFLOW_PATH(logit_grad, sf_reciprocal(v_abs(x * (1 - x))));

/* 2^shift e^-a for a >= 0, with a subnormal result flushed to zero. Uses no table, because the
 * callers amplify the rounding error of a table entry. */
INLINE exp_terms exp_negative_accurate(double_word a, real shift) {
    mask in_range = v_nlt(v_splat(shift * (real)0.693147 - LOG_REAL_MIN), a.hi);
    a = (double_word){v_select_or_zero(in_range, a.hi), v_select_or_zero(in_range, a.lo)};
    exp_terms e = exp_without_table(EXP_NEGATED, a, v_splat(shift));
    return (exp_terms){v_select_or_zero(in_range, e.power), e.poly};
}

INLINE vec one_minus_exp(exp_terms e) { return v_mul_add(-e.power, e.poly, 1 - e.power); }

/* Writes 1 - e^-x as 2^k (1 - t) with t <= 1/2. Where k is 0, t is e^-x itself, so no precision is
 * lost. */
INLINE vec log1mexp(vec x) {
    exp_terms e = exp_negative_accurate(dw_from_vec(v_abs(x)), 0);
    scaled_float complement = sf_from_vec(one_minus_exp(e));
    mask is_small = v_lt_n(complement.exponent, -1);
    vec minus_t = v_select(is_small, v_mul_add(complement.value, v_splat(0.5), v_splat(-1)),
                           -evaluate_exp_terms(e));
    vec k = v_select_or_zero(is_small, complement.exponent + 1);
    return apply_domain(x, -REAL_INFINITY, add_ln2_multiple(log1p_scaled(minus_t, v_splat(1)), k));
}
INLINE vec log1mexp_grad(vec x) {
    exp_terms e = exp_negative_accurate(dw_from_vec(v_abs(x)), 0);
    return apply_domain(x, REAL_INFINITY, evaluate_exp_terms(e) / one_minus_exp(e));
}
GRAD_OVERFLOW_PATH(log1mexp_grad, sf_reciprocal(v_abs(x)));

/* x - other, and 0 for equal infinities. A double word, because the exponential would amplify the
 * rounding error. */
INLINE double_word dw_difference(vec x, vec other) {
    mask is_equal = v_eq(x, other);
    double_word difference = two_sum(x, -other);
    return (double_word){v_zero_if(is_equal, difference.hi), v_zero_if(is_equal, difference.lo)};
}

/* max + ln(1 + t) with t = e^-|x - other|. t is scaled by 2^90, because a subnormal t is
 * significant beside a tiny max. A negative max can cancel t, so t is added first and its rounding
 * error afterwards, multiplied by 1 / (1 + t), which is approximately 1 - 1.6 s. */
INLINE vec logaddexp(vec x, vec other) {
    const vec scale = v_splat((real)0x1p90), inverse_scale = v_splat((real)0x1p-90);
    exp_terms e = exp_negative_accurate(dw_abs(dw_difference(x, other)), 90);
    vec t = evaluate_exp_terms(e), s = log1p_ratio(t, scale);
    vec rounding_error =
        v_mul_add(e.power, e.poly, e.power - t) * v_mul_add(s, v_splat((real)-1.6), v_splat(1));
    vec correction = v_mul_add(s, log1p_correction(t, s, scale), rounding_error);
    return v_mul_add(correction, inverse_scale, v_mul_add(t, inverse_scale, v_max(x, other)));
}

INLINE mask are_both_neg_infinity(vec x, vec other) {
    return v_mask_and(v_eq_n(x, -REAL_INFINITY), v_eq_n(other, -REAL_INFINITY));
}
INLINE vec logaddexp_grad(vec x, vec other) {
    return v_zero_if(are_both_neg_infinity(x, other), logistic_general(dw_difference(x, other)));
}
ZERO_GRAD_REGION(logaddexp_grad, are_both_neg_infinity(x, param0));
