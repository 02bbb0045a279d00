/* GELU and its approximations. The errors of the tanh and sigmoid variants are relative to their
 * own definitions. */
#pragma once

#include "math/gelu_tanh.h"
#include "math/gaussian.h"
#include "elementwise/shortcut.h"
#include "activations/rectifier.h"

/* Whether the result is 0, as for -inf, in every lane outside the piecewise fast path's range. */
INLINE bool is_zero_outside_table(vec x UNUSED) {
#if HAS_LOOKUP32
    return !v_any(
        v_mask_and(v_lt_n(x, -PIECEWISE_BOUND), v_nlt(x, v_splat(-X_CCDF_GRAD_UNDERFLOW_BOUND))));
#else
    return false;
#endif
}

/* x Phi(x) = max(x, 0) - |x| Q(|x|). */
INLINE vec gelu(vec x) {
    return is_zero_outside_table(x) ? v_splat(0) : subtract_x_ccdf(relu(x), v_abs(x));
}
INLINE vec reflect_grad(vec x, vec grad) { return v_select(v_gt_n(x, 0), 1 - grad, grad); }
INLINE vec gelu_grad_general(vec x) { return reflect_grad(x, x_ccdf_grad(v_abs(x))); }
INLINE vec gelu_grad(vec x) { return is_zero_outside_table(x) ? v_splat(0) : gelu_grad_general(x); }

INLINE vec gelu_poly(vec x) { return subtract_x_ccdf_approx(relu(x), v_abs(x)); }
INLINE vec gelu_poly_grad(vec x) { return gelu_grad_general(x); }

#if HAS_LOOKUP32
/* The in-register tables cover |x| <= 5.9. For a larger x, Q(x) is below the rounding error, and a
 * smaller x is rare in most models. */
INLINE vec clamp_to_table(vec x) { return v_min(v_abs(x), v_splat(PIECEWISE_BOUND)); }
INLINE vec x_ccdf_grad_piecewise(vec x) {
    return v_select_or_zero(v_nlt(v_splat(PIECEWISE_BOUND), x),
                            EVALUATE_PIECEWISE(X_CCDF_GRAD_PIECES, v_abs(x)));
}
SHORTCUT(gelu, v_nlt(x, v_splat(-PIECEWISE_BOUND)),
         v_mul_add(-clamp_to_table(x), EVALUATE_PIECEWISE(CCDF_PIECES, clamp_to_table(x)),
                   relu(x)));
SHORTCUT(gelu_grad, v_nlt(x, v_splat(-PIECEWISE_BOUND)), reflect_grad(x, x_ccdf_grad_piecewise(x)));
#endif

INLINE vec gelu_tanh(vec x) { return gelu_tanh_general(x); }
#if !GELU_TANH_USES_TABLE
WITHIN(gelu_tanh, GELU_TANH_FAST_BOUND, mul_sigmoid_fast(x, EXP_GELU_TANH, gelu_tanh_cubic(x)));
#endif

INLINE vec gelu_tanh_grad_core(vec x) {
    return mul_sigmoid_grad(x * POLYNOMIAL(GELU_TANH_CUBIC_GRAD_POLY, x * x),
                            exp_neg_prescaled(EXP_GELU_TANH, gelu_tanh_cubic(x)));
}
INLINE vec gelu_tanh_grad(vec x) {
    return extend_as_step(gelu_tanh_grad_core, x, GELU_TANH_GRAD_UNDERFLOW_BOUND,
                          GELU_TANH_SATURATION_BOUND);
}
WITHIN(gelu_tanh_grad, GELU_TANH_FAST_BOUND, gelu_tanh_grad_core(x));

#define GELU_SIGMOID_BETA ((real)1.702)

INLINE vec gelu_sigmoid_core(vec x) { return mul_sigmoid(x, EXP_GELU_SIGMOID, dw_from_vec(x)); }
INLINE vec gelu_sigmoid_grad_core(vec x) {
    return mul_sigmoid_grad(x * GELU_SIGMOID_BETA,
                            exp_neg_prescaled(EXP_GELU_SIGMOID, dw_from_vec(x)));
}
INLINE vec gelu_sigmoid(vec x) {
    return extend_as_relu(gelu_sigmoid_core, x, -EXP_UNDERFLOW_BOUND / GELU_SIGMOID_BETA,
                          EXP_SATURATION_BOUND);
}
INLINE vec gelu_sigmoid_grad(vec x) {
    return extend_as_step(gelu_sigmoid_grad_core, x, -EXP_UNDERFLOW_BOUND / GELU_SIGMOID_BETA,
                          EXP_SATURATION_BOUND);
}
WITHIN(gelu_sigmoid, EXP_FAST_BOUND / GELU_SIGMOID_BETA,
       mul_sigmoid_fast(x, EXP_GELU_SIGMOID, dw_from_vec(x)));
WITHIN(gelu_sigmoid_grad, EXP_FAST_BOUND / GELU_SIGMOID_BETA, gelu_sigmoid_grad_core(x));
