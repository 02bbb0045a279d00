/* The complementary CDF of the standard normal distribution, Q(a) = Phi(-a), for a >= 0. It is
 * approximated directly, because 1 + erf would cancel. "x_ccdf" is the product a Q(a). */
#pragma once

#include "math/exp.h"

/* base - a Q(a), with an absolute error in Q of at most 2e-7. Q is the fourth power of a
 * polynomial, so it cannot be negative. */
INLINE vec subtract_x_ccdf_approx(vec base, vec a) {
    a = v_zero_if(v_gt_n(a, CCDF_APPROX_BOUND), a);
    vec fourth_root = POLYNOMIAL(CCDF_FOURTH_ROOT_POLY, a), root = fourth_root * fourth_root;
    return v_mul_add(-a, root * root, base);
}

/* Above this bound, the derivative of a Q(a) is subnormal. */
#define X_CCDF_GRAD_UNDERFLOW_BOUND F32_OR_F64(13.342f, 37.713)

#if FA_BITS == 32
#include "generated/cubic_tables.h"

INLINE vec subtract_x_ccdf(vec base, vec a) {
    return v_mul_add(EVALUATE_CUBIC_TABLE(X_CCDF_TABLE, a), v_splat(-CUBIC_TABLE_SCALE), base);
}
INLINE vec x_ccdf_grad(vec a) {
    return v_propagate_nan(a, v_zero_if(v_gt_n(a, X_CCDF_GRAD_UNDERFLOW_BOUND),
                                        EVALUATE_CUBIC_TABLE(X_CCDF_GRAD_TABLE, a)) *
                                  CUBIC_TABLE_SCALE);
}

#else
#define X_CCDF_UNDERFLOW_BOUND 37.616 /* above this, a Q(a) is subnormal */

/* K(a) in Q(a) = e^(-a^2/2) / (sqrt(2 pi) a + K(a)), where K = 2 - a V(a) and V is rational. K is
 * the smaller term of the denominator and a V the smaller term of K, which attenuates V's rounding
 * errors. */
INLINE vec ccdf_correction(vec a) {
    vec v = POLYNOMIAL(GAUSSIAN_NUMERATOR, a) / POLYNOMIAL(GAUSSIAN_DENOMINATOR, a);
    return v_mul_add(-a, v, v_splat(2));
}

/* base - a Q(a). The exponential is in the denominator, where its polynomial is added to K and
 * needs no rounding of its own. */
INLINE vec subtract_x_ccdf(vec base, vec a) {
    a = v_zero_if(v_gt_n(a, X_CCDF_UNDERFLOW_BOUND), a);
    exp_terms e =
        exp_parts(scale_exp_rate(EXP_NATURAL, 0.5), two_product(a, a), v_splat(-PRESCALE_EXPONENT));
    vec correction = ccdf_correction(a);
    vec low_terms = v_mul_add(v_mul_add(a, v_splat(SQRT_2PI), correction), e.poly, correction);
    vec prescaled = a / (v_fma(a, v_splat(SQRT_2PI), low_terms) * e.power);
    return v_mul_add(prescaled, v_splat(-PRESCALE_DOWN), base);
}

/* The derivative of a Q(a), which is Q(a) - a phi(a). */
INLINE vec x_ccdf_grad(vec a) {
    mask underflows = v_gt_n(a, X_CCDF_GRAD_UNDERFLOW_BOUND);
    a = v_zero_if(underflows, a);
    exp_terms e =
        exp_parts(scale_exp_rate(EXP_NATURAL, -0.5), two_product(a, a), v_splat(PRESCALE_EXPONENT));
    vec ratio = 1 / v_mul_add(a, v_splat(SQRT_2PI), ccdf_correction(a));
    vec prescaled = evaluate_exp_terms(e) * v_mul_add(a, v_splat(-INVERSE_SQRT_2PI), ratio);
    return v_zero_if(underflows, prescaled * PRESCALE_DOWN);
}
#endif
