/* Odd saturating functions, and tanhshrink(x) = x - tanh(x). */
#pragma once

#include "math/tanh.h"
#include "elementwise/shortcut.h"

INLINE vec hyperbolic_tangent(vec x) { return v_mul_sign(tanh_positive(v_abs(x)), x); }
INLINE vec hyperbolic_tangent_grad(vec x) { return sech_squared(dw_from_vec(v_abs(x))); }

/* With d = tanhshrink_denominator(a): a^3 / d for a < 1, else (a - 1) + 2 / d. Neither cancels. */
INLINE vec tanhshrink(vec x) {
    vec a = v_abs(x);
    vec fraction = v_select(v_lt_n(a, 1), a * a * a, v_splat(2)) / tanhshrink_denominator(a);
    return v_mul_sign(fraction + v_max(a - 1, v_splat(0)), x);
}
INLINE vec tanhshrink_grad(vec x) {
    vec y = hyperbolic_tangent(x);
    return y * y;
}

/* sign(x) min(|x|, |cap|) (1 - correction). The correction is at most 1/4, which attenuates the
 * rounding error of a = |x / cap|. */
INLINE vec apply_softcap_correction(vec x, vec min_abs, vec correction) {
    return v_mul_sign(v_mul_add(-min_abs, correction, min_abs), x);
}
INLINE vec softcap(vec x, vec cap) {
    vec a = v_abs(x / cap), min_abs = v_min(v_abs(x), v_abs(cap));
    return apply_softcap_correction(
        x, min_abs, v_select(v_lt_n(a, 1), a * a, v_splat(2)) / tanhshrink_denominator(a));
}
INLINE vec softcap_fast(vec x, vec cap) {
    vec a = x / cap;
    return apply_softcap_correction(x, v_abs(x), a * a / tanhshrink_denominator_small(a));
}
SHORTCUT(softcap, v_lt(v_abs(x), v_abs(param0)), softcap_fast(x, param0));
INLINE vec softcap_grad(vec x, vec cap) { return sech_squared(dw_abs(dw_quotient(x, cap))); }

INLINE vec softsign(vec x) {
    x = v_clamp(x, (real)-0x1p60, (real)0x1p60); /* inf / inf is NaN */
    return x / (1 + v_abs(x));
}
INLINE vec softsign_grad(vec x) {
    vec root = 1 / (1 + v_abs(x));
    return root * root;
}
