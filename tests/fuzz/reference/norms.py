"""References for the norms and the weight gradients."""

from functools import partial

import numpy as np

from tests.fuzz.reference.tolerance import (
    LONG_DOUBLE,
    UNSPECIFIED,
    Expected,
    from_rows,
    make_expected,
    to_rows,
    ulp,
)
from tools.ulp import (
    LAYER_NORM_ULP,
    NORM_GRADIENT_FLOOR,
    NORM_GRADIENT_ULP,
    RMS_NORM_ULP,
    WEIGHT_GRAD_ULP,
)


def sum_to_shape(weight_shape, terms, error_scales, max_ulp, compute_dtype):
    padded_shape = (1,) * (terms.ndim - len(weight_shape)) + weight_shape
    axes = tuple(axis for axis, extent in enumerate(padded_shape) if extent == 1)
    error_scales = np.where(
        error_scales == 0, 0, np.maximum(error_scales, np.finfo(compute_dtype).tiny)
    )
    total, error_scale = (
        to_rows(a, axes).sum(1).reshape(weight_shape) for a in (terms, error_scales)
    )
    return make_expected(total, max_ulp * ulp(error_scale, compute_dtype), compute_dtype)


def prelu_weight_grad(x, dy, weight, axes):
    shape = np.broadcast_shapes(x.shape, dy.shape, weight.shape)
    terms = np.broadcast_to(np.where(x >= 0, 0, x.astype(LONG_DOUBLE) * dy), shape)
    return [sum_to_shape(weight.shape, terms, np.abs(terms), WEIGHT_GRAD_ULP, x.dtype)]


class NormalizedRows:
    """The error of x_hat is relative to x_hat_scale: |x_hat|, plus std * rstd if is_centered."""

    def __init__(self, is_centered, x, axes, eps):
        self.shape, self.axes = x.shape, axes
        deviation = np.asarray(x, LONG_DOUBLE)
        for _ in range(2 * is_centered):  # the second pass removes the rounding error of the first
            deviation = deviation - self.compute_mean(deviation)
        # The second term makes the variance NaN if the row has an infinity.
        variance = self.compute_mean(deviation * deviation) + 0 * self.compute_mean(deviation)
        self.rstd = np.where(variance + eps == 0, 0, 1 / np.sqrt(variance + eps))
        self.x_hat = deviation * self.rstd
        self.x_hat_scale = np.abs(self.x_hat) + is_centered * np.sqrt(variance) * self.rstd

    def compute_mean(self, values):
        rows = to_rows(np.broadcast_to(values, self.shape), self.axes)
        keepdims_shape = [
            1 if axis in self.axes else extent for axis, extent in enumerate(self.shape)
        ]
        return from_rows(rows.sum(1) / rows.shape[1], keepdims_shape, self.axes)


def norm(is_centered, x, axes, eps, weight=1, bias=0):
    rows = NormalizedRows(is_centered, x, axes, eps)
    error_scale = np.maximum(np.abs(bias), np.abs(weight) * rows.x_hat_scale)
    error = (
        (LAYER_NORM_ULP if is_centered else RMS_NORM_ULP)
        * ulp(error_scale, x.dtype)
        * (rows.x_hat_scale != 0)
    )
    value, tolerance = make_expected(rows.x_hat * weight + bias, error, x.dtype)
    return [Expected(value, np.where(np.isinf(weight), UNSPECIFIED, tolerance))]


def norm_backward(is_centered, x, dy, axes, eps, weight=1):
    rows = NormalizedRows(is_centered, x, axes, eps)
    dx_hat = np.broadcast_to(LONG_DOUBLE(dy) * weight, x.shape)
    value = (
        dx_hat
        - is_centered * rows.compute_mean(dx_hat)
        - rows.x_hat * rows.compute_mean(dx_hat * rows.x_hat)
    )
    error_scale = (
        np.abs(dx_hat)
        + is_centered * rows.compute_mean(np.abs(dx_hat))
        + rows.x_hat_scale * rows.compute_mean(np.abs(dx_hat) * rows.x_hat_scale)
    )
    max_abs_dx_hat = np.abs(dx_hat).max(axes, keepdims=True, initial=0)
    error = NORM_GRADIENT_ULP * ulp(error_scale * rows.rstd, x.dtype)
    error = error + NORM_GRADIENT_FLOOR * max_abs_dx_hat * rows.rstd
    value, tolerance = make_expected(value * rows.rstd, error, x.dtype)
    return [Expected(value, np.where(np.isfinite(max_abs_dx_hat), tolerance, UNSPECIFIED))]


def norm_weight_grad(is_centered, x, dy, weight, axes, eps):
    rows = NormalizedRows(is_centered, x, axes, eps)
    x_hat_scale = np.where(
        rows.x_hat_scale == 0, 0, np.maximum(rows.x_hat_scale, np.finfo(x.dtype).tiny)
    )
    expected = sum_to_shape(
        weight.shape, rows.x_hat * dy, x_hat_scale * np.abs(dy), NORM_GRADIENT_ULP, x.dtype
    )
    # An infinite dy exposes the sign of x_hat, which rounding error may change.
    is_unspecified = (
        sum_to_shape(weight.shape, np.isinf(dy) & (x_hat_scale >= 0), x_hat_scale, 0, x.dtype).value
        > 0
    )
    return [Expected(expected.value, np.where(is_unspecified, UNSPECIFIED, expected.tolerance))]


layer_norm, rms_norm = partial(norm, True), partial(norm, False)
layer_norm_backward, rms_norm_backward = partial(norm_backward, True), partial(norm_backward, False)
layer_norm_weight_grad = partial(norm_weight_grad, True)
rms_norm_weight_grad = partial(norm_weight_grad, False)
