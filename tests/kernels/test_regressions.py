"""Inputs on which other libraries fail: cancellation, overflow, tail underflow and dropped NaN."""

from math import inf, nan
from operator import attrgetter

import numpy as np
import pytest

import fastact
from tests.support import cast

CASES = [
    ("gelu", np.float32, -5.25, -3.9926041e-07),
    ("gelu", np.float32, -9.5, -9.969789e-21),
    ("gelu_tanh", np.float32, -6.5, -6.2782586e-13),
    ("sigmoid", np.float32, -19.0, 5.6027964e-09),
    ("silu", np.float32, -89.5, -1.2091131e-37),
    ("mish", np.float32, -89.5, -1.2091131e-37),
    ("elu", np.float32, -3e-08, -3e-08),
    ("tanh.grad", np.float32, -11.0, 1.1157872e-09),
    ("sigmoid.grad", np.float32, 22.0, 2.789468e-10),
    ("squareplus", np.float32, -20000.0, 5e-05),
    ("squareplus", np.float32, 4e20, 4e20),
    ("squareplus", np.float16, 400.0, 400.0),
    ("gelu_tanh", np.float32, 12.0, 12.0),
    ("gelu_tanh.grad", np.float32, 2e20, 1.0),
    ("gelu", np.float32, 2.5e38, 2.5e38),
    ("hardswish", np.float32, 2e38, 2e38),
    ("softplus", np.float32, 120.0, 120.0),
    ("softplus.grad", np.float32, 120.0, 1.0),
    ("softplus", np.float32, -3e07, 0.0),
    ("softplus", np.float64, 22.0, 22.00000000027895),
    ("gelu", np.float32, inf, inf),
    ("gelu", np.float32, -inf, 0),
    ("silu", np.float32, -inf, 0),
    ("hardswish", np.float32, -inf, 0),
    ("softsign", np.float32, inf, 1),
    ("mish.grad", np.float32, inf, 1),
    ("relu", np.float32, nan, nan),
    ("relu.grad", np.float32, nan, nan),
    ("hardshrink", np.float32, nan, nan),
]


@pytest.mark.parametrize(("qualified_name", "dtype", "x", "expected"), CASES)
def test_numerically_difficult_input_matches_known_value(isa, qualified_name, dtype, x, expected):
    actual = attrgetter(qualified_name)(fastact)(dtype(x))
    assert type(actual) is dtype
    is_exact = expected in (0, 1, x)
    np.testing.assert_allclose(
        actual, dtype(expected), rtol=0 if is_exact else 4 * np.finfo(dtype).eps
    )


def test_silu_and_relu_match_textbook_values(isa):
    x = np.array([-4, -1.28, 0, 1, 4])
    np.testing.assert_allclose(fastact.silu(x), [-0.0719, -0.2785, 0, 0.7311, 3.9281], atol=5e-5)
    derivatives = [-0.0527, -0.0003, 0.5, 0.9277, 1.0527]
    np.testing.assert_allclose(fastact.silu.grad(x), derivatives, atol=5e-5)
    assert fastact.relu.grad(x).tolist() == [0, 0, 0, 1, 1]


def test_relu2_backward_overflows_only_if_the_product_does(isa):
    x, dy = np.float32([3e38, 3e38]), np.float32([0, 0.25])
    assert fastact.relu2.backward(x, dy).tolist() == [0, x[0] / 2]


def test_results_at_zero_are_exact(isa, dtype):
    zero = np.zeros(1, dtype)
    for function in (fastact.sigmoid, fastact.silu.grad, fastact.gelu.grad, fastact.gelu_tanh.grad):
        assert function(zero) == 0.5
    assert fastact.sigmoid.grad(zero) == 0.25


@pytest.mark.parametrize("function", [fastact.sigmoid, fastact.tanh])
def test_function_is_monotonic_at_input_spacing_of_1_over_1024(isa, dtype, function):
    x = cast(np.arange(-(40 << 15), 40 << 15) / 2**15 + 1e-7 * np.pi, dtype)
    y = cast(function(x), float)
    assert (y[32:] >= np.maximum.accumulate(y)[:-32]).all()
    assert function(np.float32(10.95)) >= function(np.float32(10.948))
    assert function(19.0) >= function(18.8)
