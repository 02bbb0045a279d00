"""Tests backward passes on inputs where a naive product or difference is inaccurate."""

from math import inf, nan

import numpy as np
import pytest
from mpmath import mp, mpf

import fastact
from fastact import log_softmax, logsumexp, softmax
from tests.reference import PRECISION, round_with_remainder
from tests.support import ROW_FUNCTIONS, cast, make_normal_array
from tools.ulp import ROW_BACKWARD_ULP, compute_ulp_error

ZERO_GRAD_POINTS = [
    ("relu", -1, ()),
    ("relu", 0, ()),
    ("relu2", -1, ()),
    ("relu6", 7, ()),
    ("leaky_relu", -1, (0.0,)),
    ("prelu", -1, (np.zeros(70),)),
    ("shifted_relu", -2, ()),
    ("threshold", 0, (0.5, 3.0)),
    ("hardtanh", -inf, ()),
    ("hardsigmoid", 4, ()),
    ("hardswish", -4, ()),
    ("hardshrink", 0.25, ()),
    ("softshrink", 0.25, ()),
    ("squareplus", -1, (0.0,)),
    ("elu", -1, (0.0,)),
    ("delu", -1, (0.0,)),
]


@pytest.mark.parametrize(("name", "point", "parameters"), ZERO_GRAD_POINTS, ids=str)
@pytest.mark.parametrize("dy", [inf, -inf, nan])
def test_backward_ignores_nonfinite_dy_in_zero_grad_region(isa, dtype, name, point, parameters, dy):
    x = np.full(70, point, dtype)
    x[3] = nan
    result = cast(fastact.activations[name].backward(x, dy, *parameters), float)
    np.testing.assert_array_equal(result, np.where(np.arange(70) == 3, nan, 0))


def test_backward_propagates_nan_dy_when_derivative_underflows(isa):
    for function in (fastact.sigmoid, fastact.elu, fastact.gelu, fastact.leaky_relu):
        assert np.isnan(function.backward(np.float32(-500), nan))


@pytest.mark.parametrize("nonfinite", [inf, nan])
def test_gated_and_weight_gradients_ignore_dy_in_zero_grad_region(isa, dtype, nonfinite):
    x, dy = cast([-2, 0, 3], dtype), cast([nonfinite, nonfinite, 1], dtype)
    assert fastact.reglu.backward(x, dy, dy)[0].tolist() == [0, 0, 1]
    assert fastact.crelu.backward(
        x, cast([nonfinite, nonfinite, 1, 2, nonfinite, nonfinite], dtype)
    ).tolist() == [-2, 0, 1]
    assert fastact.prelu.weight_grad(x, dy[::-1], 0.25) == -2


def test_backward_product_has_no_intermediate_overflow_or_underflow(isa):
    f32 = np.float32
    for gated_unit, activation in ((fastact.swiglu, fastact.silu), (fastact.geglu, fastact.gelu)):
        for gate, up, dy in f32([(2.4, 3.3e38, 1e-3), (1.4, 3.4e38, 1e-45), (-9, 1e-37, 1e30)]):
            expected = activation.grad(float(gate)) * float(up) * float(dy)
            assert gated_unit.backward(gate, up, dy)[0] == pytest.approx(expected, rel=1e-6, abs=0)
    gradient = fastact.glu.backward(f32([1e-30, 40]), f32(1e30))
    np.testing.assert_allclose(gradient, [1e30, 4.2483542e-18], 1e-6)
    dy = f32([0, 1e-30, 1])
    expected = [0, 2.6881171e13, inf]
    np.testing.assert_allclose(fastact.celu.backward(f32(-100), dy, -1.0), expected, 1e-6)
    np.testing.assert_allclose(fastact.delu.backward(f32(-100), dy, -1.0, -1.0), expected, 1e-6)


def test_backward_sum_has_no_intermediate_overflow(isa):
    dy = np.float32([3e38, 3e38, -3e38])
    assert fastact.prelu.weight_grad(-np.ones(3, np.float32), dy, 0.25) == -dy[0]
    assert fastact.prelu.weight_grad(np.float32([-1e30, -1e30]), dy[1:], 0.25) == 0
    assert log_softmax.backward(np.zeros(2, np.float32), dy[:2]).tolist() == [0, 0]


def test_gradient_is_accurate_when_max_probability_is_near_one(isa):
    for function in (softmax, log_softmax):
        gradient = function.backward(np.float32([16, 0]), np.float32([-1, 0]))
        np.testing.assert_allclose(gradient, [-1.1253516e-7, 1.1253516e-7], 5e-7)


@pytest.mark.parametrize("mask", [None, True, 0.0])
def test_logsumexp_gradient_is_zero_for_all_neg_inf_row(isa, dtype, mask):
    for dy in (0.0, 1.0, inf, nan):
        assert logsumexp.backward(np.full(2, -inf, dtype), dy, mask=mask).tolist() == [0, 0]


def assert_gradient_is_within_bounds(function, x, dy, sink=-inf):
    """Evaluates mpmath once for each unique (x, dy) pair."""
    pairs = np.stack(np.broadcast_arrays(x, dy), 1).astype(float)
    pairs, inverse_indices, counts = np.unique(
        pairs, axis=0, return_inverse=True, return_counts=True
    )
    row_max = max(pairs[:, 0].max(), sink)
    with mp.workprec(PRECISION + 1200):  # 1 - p cancels
        exponentials = [mp.exp(mpf(value) - row_max) for value in pairs[:, 0].tolist()]
        total = mp.fdot(exponentials, counts.tolist()) + mp.exp(mpf(sink) - row_max)
        p = np.array(exponentials) / total
        dy_values = np.array(list(map(mpf, pairs[:, 1].tolist())))
        direct_terms = dy_values if function is log_softmax else p * dy_values
        summed_terms = 0 * direct_terms if function is logsumexp else direct_terms * counts.tolist()
        expected, remainder = np.array(
            list(map(round_with_remainder, direct_terms - p * summed_terms.sum()))
        ).T
        error_scale = (abs(direct_terms) + p * abs(summed_terms).sum()).astype(float)
    error_scale = expected if np.count_nonzero(dy) == 1 else error_scale
    actual = function.backward(x, dy, sink=sink)
    errors = compute_ulp_error(
        actual, expected[inverse_indices], remainder[inverse_indices], error_scale[inverse_indices]
    )
    absolute_tolerance = float(np.abs(dy).max()) * float(np.finfo(x.dtype).smallest_subnormal)
    assert (
        (errors <= ROW_BACKWARD_ULP + row_max - x)
        | (abs(actual - expected[inverse_indices]) <= absolute_tolerance)
    ).all()


@pytest.mark.parametrize("function", ROW_FUNCTIONS)
@pytest.mark.parametrize("length", [2, 3, 17, 130])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_row_gradient_meets_error_bound(isa, function, length, dtype):
    for seed, (center, std) in enumerate([(0, 0.1), (0, 3), (0, 20), (0, 200), (3e4, 9)]):
        x = cast(center + make_normal_array(length, float, seed, std), dtype)
        dy = make_normal_array(length, dtype, 9)
        dy_cases = [dy[0]]
        if function is not logsumexp:
            one_hots = [np.arange(length) == index for index in np.argsort(x)[[0, -2, -1]]]
            dy_cases = [dy, dy * 1e30, dy * 1e-30, *(dy * one_hot for one_hot in one_hots)]
        for dy_case in dy_cases:
            assert_gradient_is_within_bounds(function, x, dy_case)
            assert_gradient_is_within_bounds(function, x, dy_case, float(x.max() - 12))


@pytest.mark.parametrize("function", [softmax, log_softmax])
@pytest.mark.parametrize("gap", [0, 5, 11.5, 12, 30, 90])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_cross_entropy_gradient_of_long_row_meets_error_bound(isa, function, gap, dtype):
    x = np.full(100_003, 1 / 3 - gap, dtype)
    x[70_000] = 1 / 3
    for label in (70_000, 5):
        assert_gradient_is_within_bounds(function, x, -(np.arange(x.size) == label).astype(dtype))


@pytest.mark.parametrize("options", [{}, {"mask": True}, {"mask": 0.0}, {"causal": True}])
def test_subnormal_dy_is_not_flushed_to_zero(isa, options):
    dy = np.float32([1e-39, 0])
    gradient = softmax.backward(np.zeros(2, np.float32), dy, scale=1e30, **options)
    np.testing.assert_allclose(gradient, [2.5e-10, -2.5e-10], 1e-5)
