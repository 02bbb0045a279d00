/* Piecewise linear and quadratic activations. */
#pragma once

#include "elementwise/backward.h"
#include "elementwise/shortcut.h"

/* The derivative of a function with one non-differentiable point: x <= edge ? low_value : 1. */
INLINE vec heaviside(vec x, vec edge, vec low_value) {
    return v_propagate_nan(x, v_select(v_lt(edge, x), v_splat(1), low_value));
}

INLINE vec identity(vec x) { return x; }
INLINE vec identity_grad(vec x) { return v_propagate_nan(x, v_splat(1)); }

INLINE vec relu(vec x) { return v_max(x, v_splat(0)); }
INLINE vec relu_grad(vec x) { return heaviside(x, v_splat(0), v_splat(0)); }
ZERO_GRAD_REGION(relu_grad, v_eq_n(grad, 0));

INLINE vec relu2(vec x) { return relu(x) * relu(x); }
INLINE vec relu2_grad(vec x) { return relu(x); } /* the registry's grad_factor supplies the 2 */
ZERO_GRAD_REGION(relu2_grad, v_eq_n(grad, 0));

INLINE vec hardtanh(vec x, vec min_val, vec max_val) { return v_min(v_max(x, min_val), max_val); }
INLINE vec hardtanh_grad(vec x, vec min_val, vec max_val) {
    vec finite = v_clamp(x, -REAL_MAX, REAL_MAX); /* x is strictly inside an infinite bound */
    mask in_range = v_mask_and(v_lt(min_val, finite), v_lt(finite, max_val));
    return v_propagate_nan(x, v_select(in_range, v_splat(1), v_splat(0)));
}
ZERO_GRAD_REGION(hardtanh_grad, v_eq_n(grad, 0));

INLINE vec relu6(vec x) { return v_clamp(x, 0, 6); }
INLINE vec relu6_grad(vec x) { return v_zero_if(v_le(v_splat(6), x), relu_grad(x)); }
ZERO_GRAD_REGION(relu6_grad, v_eq_n(grad, 0));

INLINE vec leaky_relu(vec x, vec negative_slope) {
    /* 0 * -inf is taken as its limit, which is 0. */
    vec lower_bound =
        v_select(v_eq_n(negative_slope, 0), v_splat(-REAL_MAX), v_splat(-REAL_INFINITY));
    return v_select(v_gt_n(x, 0), x, negative_slope * v_max(x, lower_bound));
}
/* For a slope in (0, 1), it is max(x, slope * x). prelu's weights vary too much to benefit. */
SHORTCUT(leaky_relu, v_mask_and(v_gt_n(param0, 0), v_lt_n(param0, 1)), v_max(x, (param0 * x)));
INLINE vec leaky_relu_grad(vec x, vec negative_slope) {
    return heaviside(x, v_splat(0), negative_slope);
}
ZERO_GRAD_REGION(leaky_relu_grad, v_eq_n(grad, 0));

INLINE vec prelu(vec x, vec weight) { return leaky_relu(x, weight); }
INLINE vec prelu_grad(vec x, vec weight) { return leaky_relu_grad(x, weight); }
ZERO_GRAD_REGION(prelu_grad, v_eq_n(grad, 0));

INLINE vec shifted_relu(vec x, vec alpha) { return v_max(x, -alpha); }
INLINE vec shifted_relu_grad(vec x, vec alpha) { return heaviside(x, -alpha, v_splat(0)); }
ZERO_GRAD_REGION(shifted_relu_grad, v_eq_n(grad, 0));

/* Every x, including -inf, counts as above a threshold of -inf. */
INLINE vec threshold(vec x, vec limit, vec value) {
    return v_select(v_le(v_max(x, v_splat(-REAL_MAX)), limit), value, x);
}
INLINE vec threshold_grad(vec x, vec limit, vec value UNUSED) {
    return heaviside(v_max(x, v_splat(-REAL_MAX)), limit, v_splat(0));
}
ZERO_GRAD_REGION(threshold_grad, v_eq_n(grad, 0));

/* 6 * (real)(1.0 / 6) rounds to exactly 1 in both precisions. */
INLINE vec hardsigmoid(vec x) { return relu6(x + 3) * (real)(1.0 / 6); }
INLINE vec hardsigmoid_grad(vec x) {
    return v_propagate_nan(x, v_select(v_lt_n(v_abs(x), 3), v_splat((real)(1.0 / 6)), v_splat(0)));
}
ZERO_GRAD_REGION(hardsigmoid_grad, v_eq_n(grad, 0));

INLINE vec hardswish(vec x) {
    x = v_max(x, v_splat(-3));
    return x * (v_min(x + 3, v_splat(6)) * (real)(1.0 / 6));
}
INLINE vec hardswish_grad(vec x) {
    vec linear_part = (x + (real)1.5) * (real)(1.0 / 3); /* the sum is exact where it cancels */
    return v_zero_if(v_le(x, v_splat(-3)), v_select(v_le(v_splat(3), x), v_splat(1), linear_part));
}
ZERO_GRAD_REGION(hardswish_grad, v_le(x, v_splat(-3)));

INLINE vec hardmish(vec x) {
    x = v_max(x, v_splat(-2));
    return x * v_min(v_mul_add(x, v_splat(0.5), v_splat(1)), v_splat(1));
}
INLINE vec hardmish_grad(vec x) {
    return v_zero_if(v_le(x, v_splat(-2)), v_min(x + 1, v_splat(1)));
}
ZERO_GRAD_REGION(hardmish_grad, v_le(x, v_splat(-2)));

INLINE vec sparse_sigmoid(vec x) { return v_clamp(v_mul_add(x, v_splat(0.5), v_splat(0.5)), 0, 1); }
INLINE vec sparse_sigmoid_grad(vec x) {
    return v_propagate_nan(x, v_select_or_zero(v_lt_n(v_abs(x), 1), v_splat(0.5)));
}
ZERO_GRAD_REGION(sparse_sigmoid_grad, v_eq_n(grad, 0));

/* For x <= 1 the parabola is at least x, and for x > 1 it is clamped to 1. */
INLINE vec sparse_plus(vec x) { return v_max(sparse_sigmoid(x) * sparse_sigmoid(x), x); }
INLINE vec sparse_plus_grad(vec x) { return sparse_sigmoid(x); }
ZERO_GRAD_REGION(sparse_plus_grad, v_eq_n(grad, 0));

INLINE vec hardshrink(vec x, vec lambd) { return v_zero_if(v_le(v_abs(x), lambd), x); }
INLINE vec hardshrink_grad(vec x, vec lambd) { return heaviside(v_abs(x), lambd, v_splat(0)); }
ZERO_GRAD_REGION(hardshrink_grad, v_eq_n(grad, 0));

INLINE vec softshrink(vec x, vec lambd) { return x - hardtanh(x, -lambd, lambd); }
INLINE vec softshrink_grad(vec x, vec lambd) { return hardshrink_grad(x, lambd); }
ZERO_GRAD_REGION(softshrink_grad, v_eq_n(grad, 0));

INLINE vec crelu_second_half(vec x) { return relu(0 - x); }
INLINE vec crelu_backward(vec x, vec dy_first, vec dy_second) {
    return v_propagate_nan(
        x, v_select(v_gt_n(x, 0), dy_first, v_select(v_lt_n(x, 0), -dy_second, v_splat(0))));
}
