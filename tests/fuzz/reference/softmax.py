"""References for the softmax family and sparsemax."""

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
from tools.ulp import ROW_BACKWARD_ULP, ROW_ULP, SPARSEMAX_ULP


def compute_logits(x, scale, additive_mask):
    """scale * x + additive_mask, each step rounded to x's precision with an unbounded exponent."""
    (x_mantissa, x_exponent), (scale_mantissa, scale_exponent) = np.frexp(x), np.frexp(scale)
    terms = (
        np.ldexp((x_mantissa * scale_mantissa).astype(LONG_DOUBLE), x_exponent + scale_exponent),
        additive_mask,
    )
    exponent = np.frexp(np.maximum(*map(np.abs, terms)))[1]
    first, second = (np.ldexp(LONG_DOUBLE(term), -exponent).astype(x.dtype) for term in terms)
    return np.where(
        np.isfinite(terms[0] + additive_mask),
        np.ldexp(LONG_DOUBLE(first + second), exponent),
        sum(terms),
    )


class SoftmaxRows:
    """Rows of logits, with the sink as the last column."""

    def __init__(self, logits, has_mask, compute_dtype):
        self.compute_dtype, self.has_mask = compute_dtype, has_mask
        self.row_max = logits.max(1, keepdims=True)
        self.is_argmax = np.arange(logits.shape[1]) == logits.argmax(1)[:, None]
        self.is_all_neg_inf = self.row_max == -np.inf
        self.is_empty = (logits[:, :-1] == -np.inf).all(1, keepdims=True) & (self.row_max < np.inf)
        self.shifted = logits - self.row_max
        exponentials = np.exp(self.shifted)
        self.sum_without_max = self.sum_except_argmax(exponentials)
        self.p = exponentials / (1 + self.sum_without_max) + self.shifted[self.is_argmax][:, None]
        self.distance = np.minimum(-self.shifted, 1000)
        self.second_max_distance = np.where(self.is_argmax, 1000, self.distance).min(
            1, keepdims=True
        )

    def sum_except_argmax(self, terms):
        return np.where(self.is_argmax, 0, terms).sum(1, keepdims=True)

    def make_result(self, value, max_ulp, error_scale):
        return make_expected(
            value, max_ulp * ulp(error_scale, self.compute_dtype), self.compute_dtype
        )

    def softmax(self):
        p = np.where(self.is_all_neg_inf & self.has_mask, 0, self.p)
        return self.make_result(p, ROW_ULP + np.nan_to_num(self.distance), p)

    def log_softmax(self):
        value = self.shifted - np.log1p(self.sum_without_max) + 0 * self.p
        value = np.where(self.is_all_neg_inf & self.has_mask, -np.inf, value)
        distance = np.where(self.is_argmax, self.second_max_distance, self.distance)
        return self.make_result(value, ROW_ULP + distance, value)

    def logsumexp(self):
        value = np.where(
            np.isinf(self.row_max), self.row_max, self.row_max + np.log1p(self.sum_without_max)
        )
        error_scale = np.maximum(np.abs(value), np.abs(self.row_max))
        return self.make_result(
            value, ROW_ULP + np.minimum(self.second_max_distance, 100), error_scale
        )

    def backward(self, name, dy, scale):
        p, complement = self.p, self.sum_without_max / (1 + self.sum_without_max)
        if name == "logsumexp":
            value = error_scale = p * dy
        else:
            terms = p * dy if name == "softmax" else dy
            sum_factor, outer_factor = (1, p) if name == "softmax" else (p, 1)
            value_at_argmax = dy * complement - sum_factor * self.sum_except_argmax(terms)
            value = outer_factor * np.where(
                self.is_argmax, value_at_argmax, dy - sum_factor * terms.sum(1, keepdims=True)
            )
            error_scale = outer_factor * (
                np.abs(dy) + sum_factor * np.abs(terms).sum(1, keepdims=True)
            )
            error_scale = np.where(np.count_nonzero(dy, 1, keepdims=True) == 1, value, error_scale)
        limits = np.finfo(self.compute_dtype)
        error = (ROW_BACKWARD_ULP + self.distance) * ulp(scale * error_scale, self.compute_dtype)
        absolute_tolerance = np.abs(scale * dy).max(1, keepdims=True) * limits.smallest_subnormal
        value = scale * value
        error = error + absolute_tolerance + limits.tiny * (np.abs(value) < limits.tiny + error)
        tolerance = np.where(np.isnan(p), 0, error)
        tolerance = np.where(np.isfinite(dy).all(1, keepdims=True), tolerance, UNSPECIFIED)
        is_zero = self.is_empty & (self.has_mask or name == "logsumexp")
        return Expected(np.where(is_zero, 0, value), np.where(is_zero, 0, tolerance))


class WeightedRows:
    """Rows of the terms b * exp(logit), with the sink as the last column."""

    def __init__(self, logits, b, compute_dtype):
        logits = np.where(b == 0, -np.inf, logits)
        self.compute_dtype, self.is_excluded = compute_dtype, logits == -np.inf
        self.row_max = logits.max(1, keepdims=True)
        self.shift = np.where(np.isfinite(self.row_max), self.row_max, 0)
        self.distance = np.minimum(self.shift - logits, 2000)
        is_finite = (logits < np.inf) & np.isfinite(b)
        terms = np.where(self.row_max == np.inf, 0, b * np.exp(logits - self.shift))
        terms = np.where(is_finite, terms, b * np.maximum(logits, np.inf))
        self.terms = np.where(self.is_excluded, 0, terms)
        self.sum = self.terms.sum(1, keepdims=True)
        error_scale = np.abs(self.terms).sum(1, keepdims=True)
        self.cancellation = np.where(
            np.isfinite(error_scale) & (error_scale > 0), error_scale / np.abs(self.sum), 1
        )
        self.is_ill_conditioned = self.cancellation * np.finfo(compute_dtype).eps > 1 / 64
        # A logit this far below the maximum may be treated as -inf, which changes the result only
        # in combination with an infinity or a NaN.
        max_distance = np.finfo(compute_dtype).max / 4
        self.may_be_neg_inf = (self.shift - logits > max_distance) & ~self.is_excluded
        self.is_ill_conditioned |= (self.may_be_neg_inf & ~np.isfinite(b)).any(1, keepdims=True)

    def logsumexp(self, return_sign):
        value = self.shift + np.log(np.abs(self.sum) if return_sign else self.sum)
        error_scale = np.maximum(np.maximum(np.abs(value), np.abs(self.shift)), self.cancellation)
        value, tolerance = make_expected(
            value, ROW_ULP * ulp(error_scale, self.compute_dtype), self.compute_dtype
        )
        results = [(value, tolerance), (np.sign(self.sum), 0)][: 1 + return_sign]
        return [
            Expected(v, np.where(self.is_ill_conditioned, UNSPECIFIED, error))
            for v, error in results
        ]

    def backward(self, dy, scale):
        normalized_terms = self.terms / (self.sum + 0 * self.sum)
        limits = np.finfo(self.compute_dtype)
        value, amplification = scale * dy * normalized_terms, np.abs(scale * dy) * self.cancellation
        weighted_distances = np.abs(normalized_terms) * self.distance
        mean_distance = weighted_distances.sum(1, keepdims=True) / self.cancellation
        error_unit = ulp(value * self.cancellation, self.compute_dtype)
        error = (ROW_BACKWARD_ULP + self.distance + mean_distance) * error_unit
        error = error + amplification * limits.smallest_subnormal
        error = error + limits.tiny * (np.abs(value) < limits.tiny + error)
        is_unspecified = (
            self.is_ill_conditioned | ~np.isfinite(dy) | self.may_be_neg_inf & np.isnan(value)
        )
        tolerance = np.where(is_unspecified, UNSPECIFIED, np.nan_to_num(error))
        return Expected(
            np.where(self.is_excluded, 0, value), np.where(self.is_excluded, 0, tolerance)
        )


class Logits:
    """The logits of one call as 2-D rows, with conversions from and to the operands' shapes."""

    def __init__(self, x, axes, scale, mask=None, causal=False):
        self.keep_mask, additive_mask = np.ones(x.shape, bool), np.zeros((), x.dtype)
        if mask is not None and mask.dtype == bool:
            self.keep_mask &= mask
        elif mask is not None:
            additive_mask = mask
        if causal and x.ndim > 1:
            self.keep_mask &= np.tri(*x.shape[-2:], x.shape[-1] - x.shape[-2], dtype=bool)
        self.shape, self.axes, self.has_mask = x.shape, axes, mask is not None or causal
        self.keepdims_shape = tuple(
            1 if axis in axes else extent for axis, extent in enumerate(x.shape)
        )
        self.rows = self.to_masked_rows(compute_logits(x, scale, additive_mask), -np.inf)

    def to_masked_rows(self, values, fill_value):
        return to_rows(np.where(self.keep_mask, LONG_DOUBLE(values), fill_value), self.axes)

    def to_column(self, values):
        return to_rows(np.broadcast_to(LONG_DOUBLE(values), self.keepdims_shape), self.axes)

    def to_input_shape(self, expected):
        return [
            Expected(
                *(
                    from_rows(part[:, : self.rows.shape[1]], self.shape, self.axes)
                    for part in expected
                )
            )
        ]

    def to_reduced_shape(self, expected_results):
        return [
            Expected(*(from_rows(part, self.keepdims_shape, self.axes) for part in expected))
            for expected in expected_results
        ]


def take_limit_at_infinity(logits, b, compute_dtype):
    """Treat a row's +inf logits as ties with equal coefficients, far above its finite logits."""
    logits = logits if b is None else np.where(b == 0, -np.inf, logits)
    is_infinite_row = (logits == np.inf).any(1, keepdims=True)
    clamped_logits = np.where(np.isfinite(logits), -np.finfo(compute_dtype).max, logits)
    logits = np.where(is_infinite_row, np.where(logits == np.inf, 0, clamped_logits), logits)
    return logits, None if b is None else np.where(is_infinite_row & np.isfinite(b), 1, b)


def compute_softmax_family(
    name, x, axes, scale, sink=-np.inf, dy=None, b=None, return_sign=False, **masks
):
    call_logits = Logits(x, axes, scale, **masks)
    logits = np.hstack([call_logits.rows, call_logits.to_column(sink)])
    scale = call_logits.to_column(scale)
    b = (
        None
        if b is None
        else np.hstack([call_logits.to_masked_rows(b, 1), call_logits.to_column(1)])
    )
    if name == "logsumexp" and dy is not None:
        logits, b = take_limit_at_infinity(logits, b, x.dtype)
    if b is not None and not (dy is None and (b == 1).all()):  # else the bound without b holds
        terms = WeightedRows(logits, b, x.dtype)
        if dy is None:
            return call_logits.to_reduced_shape(terms.logsumexp(return_sign))
        return call_logits.to_input_shape(terms.backward(call_logits.to_column(dy), scale))
    rows = SoftmaxRows(logits, call_logits.has_mask, x.dtype)
    if name == "logsumexp" and dy is None:
        sign = np.where(np.isnan(rows.row_max), np.nan, ~rows.is_all_neg_inf)
        return call_logits.to_reduced_shape(
            [rows.logsumexp(), Expected(sign, np.zeros(sign.shape))][: 1 + return_sign]
        )
    if dy is None:
        return call_logits.to_input_shape(getattr(rows, name)())
    dy = (
        call_logits.to_column(dy)
        if name == "logsumexp"
        else np.hstack([call_logits.to_masked_rows(dy, 0), call_logits.to_column(0)])
    )
    return call_logits.to_input_shape(rows.backward(name, dy, scale))


def sparsemax(x, axes, scale, mask=None, dy=None):
    call_logits, eps = Logits(x, axes, scale, mask), np.finfo(x.dtype).eps
    row_max = call_logits.rows.max(1, keepdims=True, initial=-np.inf)
    is_empty, y = (row_max == -np.inf) & call_logits.has_mask, call_logits.rows - row_max
    tau_candidates = (np.cumsum(-np.sort(-y), 1) - 1) / np.arange(1, y.shape[1] + 1)
    excess = y - tau_candidates.max(1, keepdims=True, initial=-1)
    if dy is None:
        value, tolerance = np.maximum(excess, 0), np.where(excess > 0, SPARSEMAX_ULP * eps, 0)
    else:
        support, scale = excess > 0, call_logits.to_column(scale)
        dy = np.where(support, call_logits.to_masked_rows(dy, 0), 0)
        support_size = support.sum(1, keepdims=True)
        value = np.where(support, scale * (dy - dy.sum(1, keepdims=True) / support_size), 0)
        value = np.where(np.isnan(excess), np.nan, value)
        error_scale = np.abs(scale) * (np.abs(dy) + np.abs(dy).sum(1, keepdims=True) / support_size)
        tolerance = (
            support
            * make_expected(value, ROW_BACKWARD_ULP * ulp(error_scale, x.dtype), x.dtype).tolerance
        )
        # An element at the boundary of the support may be included or excluded.
        is_unspecified = support & (excess < SPARSEMAX_ULP * eps) | ~np.isfinite(dy)
        tolerance = np.where(is_unspecified.any(1, keepdims=True) & support, UNSPECIFIED, tolerance)
    return call_logits.to_input_shape(
        Expected(np.where(is_empty, 0, value), np.where(is_empty, 0, tolerance))
    )


sparsemax_backward = sparsemax
softmax = softmax_backward = partial(compute_softmax_family, "softmax")
log_softmax = log_softmax_backward = partial(compute_softmax_family, "log_softmax")
logsumexp = logsumexp_backward = partial(compute_softmax_family, "logsumexp")
