"""Tests layer_norm and rms_norm against mpmath."""

from math import inf, nan

import numpy as np
import pytest
from mpmath import mp, mpf

from fastact import layer_norm, rms_norm
from tests.reference import round_with_remainder
from tests.support import BFLOAT16, assert_bitwise_equal, cast, make_normal_array
from tools.ulp import (
    HALF_PRECISION_ULP,
    LAYER_NORM_ULP,
    NORM_GRADIENT_ULP,
    RMS_NORM_ULP,
    compute_ulp_error,
    get_compute_dtype,
)

both_norms = pytest.mark.parametrize("norm", [layer_norm, rms_norm], ids=["layer", "rms"])
float32_and_float64 = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def assert_within_ulp(actual, expected, error_scale, max_ulp):
    value, remainder = np.array([round_with_remainder(number) for number in expected]).T
    error_scale = np.array([round_with_remainder(number)[0] for number in error_scale])
    # A value that has canceled to almost zero has no meaningful sign to check.
    value[np.abs(value) < 1e-25 * np.minimum(error_scale, 1)] = 0
    assert compute_ulp_error(actual, value, remainder, error_scale).max() <= max_ulp


def check_row(norm, x, weight, bias, dy, eps, repeat_count=1):
    """Each element is repeated repeat_count times, which does not change the expected values."""
    is_centered, length = norm is layer_norm, len(x)
    eps, bias = float(get_compute_dtype(x.dtype)(eps)), bias * is_centered
    repeated_x, repeated_weight, repeated_bias, repeated_dy = (
        np.repeat(a, repeat_count) for a in (x, weight, bias, dy)
    )
    affine_parameters = [repeated_weight, repeated_bias][: 1 + is_centered]
    y = norm(repeated_x, *affine_parameters, eps=eps)[::repeat_count]
    with mp.workprec(2300):  # enough to add any float64s exactly
        x, w, b, dy = (np.array([mpf(v) for v in cast(a, float)]) for a in (x, weight, bias, dy))
        deviation = (x * length - x.sum() * is_centered) / length
    with mp.workprec(160):
        variance = (deviation * deviation).sum() / length
        rstd = 1 / mp.sqrt(variance + eps) if variance + eps else 0
        x_hat, dx_hat = deviation * rstd, dy * w
        x_hat_scale = abs(x_hat) + mp.sqrt(variance) * rstd * is_centered
        error_scale = np.maximum(abs(b), abs(w) * x_hat_scale)
        if y.itemsize == 2:
            assert_within_ulp(y, x_hat * w + b, error_scale, HALF_PRECISION_ULP * (1 + is_centered))
            return
        assert_within_ulp(
            y, x_hat * w + b, error_scale, LAYER_NORM_ULP if is_centered else RMS_NORM_ULP
        )
        dx = (
            dx_hat - is_centered * dx_hat.sum() / length - x_hat * (dx_hat * x_hat).sum() / length
        ) * rstd
        error_scale = (
            abs(dx_hat)
            + is_centered * abs(dx_hat).sum() / length
            + x_hat_scale * (abs(dx_hat) * x_hat_scale).sum() / length
        )
        actual = norm.backward(repeated_x, repeated_dy, repeated_weight, eps=eps)[::repeat_count]
        assert_within_ulp(actual, dx, error_scale * rstd, NORM_GRADIENT_ULP)
        actual = norm.weight_grad(repeated_x, repeated_dy, repeated_weight, eps=eps)[::repeat_count]
        x_hat_scale = np.maximum(x_hat_scale, float(np.finfo(y.dtype).tiny))
        assert_within_ulp(actual, x_hat * dy, x_hat_scale * abs(dy), NORM_GRADIENT_ULP)


@both_norms
@pytest.mark.parametrize("length", [1, 2, 7, 33, 200])
def test_typical_rows_meet_error_bound(isa, dtype, norm, length):
    x, weight, bias, dy = make_normal_array((4, length), dtype)
    for row in (x, np.abs(x), cast(x + 900.0, dtype)):
        check_row(norm, row, weight, bias, dy, 1e-5)


@both_norms
@float32_and_float64
def test_rows_of_any_offset_and_magnitude_meet_error_bound(isa, dtype, norm):
    limits, (x, weight, bias, dy) = np.finfo(dtype), make_normal_array((4, 9), dtype, scale=1)
    magnitudes = [
        limits.max / 4,
        limits.max**0.5,
        1,
        limits.tiny**0.5,
        limits.tiny,
        limits.tiny / 999,
    ]
    for magnitude in magnitudes:
        for row in (x, 1 + np.round(x) * limits.eps, 1 + 0 * x):
            for eps in (0, 1e-5, limits.tiny / 8, limits.max):
                check_row(norm, cast(row * magnitude, dtype), weight, 0 * bias, dy, eps)


@both_norms
@float32_and_float64
def test_weight_and_dy_of_any_magnitude_meet_error_bound(isa, dtype, norm):
    limits, (x, weight, bias, dy) = np.finfo(dtype), make_normal_array((4, 9), dtype, scale=1)
    huge, tiny = limits.max / 4, limits.tiny * 4
    for x_scale, weight_scale, dy_scale in [
        (1, huge, tiny),
        (huge, huge, 99),
        (tiny, tiny, 0.01),
        (1, tiny, huge),
    ]:
        check_row(
            norm, x * dtype(x_scale), weight * dtype(weight_scale), bias, dy * dtype(dy_scale), 0
        )
    # The normalized value underflows, but its product with the weight does not.
    for row_max, large_weight in [(1, 99), (2**30, 2**40), (huge, huge)]:
        check_row(norm, *cast([[row_max, tiny / 77], [1, large_weight], [0, 0], [1, 1]], dtype), 0)


@both_norms
@float32_and_float64
def test_long_rows_meet_error_bound(isa, dtype, norm):
    x, weight, bias, dy = make_normal_array((4, 5), dtype)
    check_row(norm, x + dtype(3000), weight, bias, dy, 0, repeat_count=2**17 + 1)


@float32_and_float64
def test_layer_norm_of_constant_row_with_one_outlier_meets_error_bound(isa, dtype):
    x = np.full(2**22, 3000000.25, dtype)
    x[77] = np.nextafter(x[0], inf)
    normalized_outlier = np.sqrt(len(x) - 1)
    assert (
        compute_ulp_error(
            layer_norm(x, eps=0)[76:78],
            np.array([-1 / normalized_outlier, normalized_outlier]),
            scale=np.array([1, normalized_outlier]),
        ).max()
        <= LAYER_NORM_ULP
    )


def test_numerically_difficult_inputs_match_known_values(isa):
    def assert_close(actual, expected):
        np.testing.assert_allclose(actual, expected, 3e-7)

    f32 = np.float32
    assert_close(layer_norm(f32([30001, 30002, 30006])), [-0.92581911, -0.46290955, 1.3887287])
    assert_close(rms_norm(f32([3e20, -4e20])), [0.84852814, -1.1313708])
    assert_close(layer_norm(f32([3e20, -4e20])), [1, -1])
    assert_close(rms_norm(f32([3e-4, -4e-4])), [0.28284273, -0.37712361])
    assert_close(rms_norm(f32([2000, 0, 0, 0]), eps=1e-2), [2, 0, 0, 0])
    assert rms_norm(cast([1, 2, 3], BFLOAT16), 1.5).tolist() == [0.6953125, 1.390625, 2.078125]
    constant = np.full(7, 3000000.25, f32)
    assert (layer_norm(constant, None, 0.5) == 0.5).all()
    assert not layer_norm.weight_grad(constant, 1.0, np.ones(7)).any()
    rows = np.tile(f32([1, -1]), (2**22, 1))
    assert_close(layer_norm.weight_grad(rows, f32(0.1), np.ones(2)), [419428.31, -419428.31])


def test_product_that_overflows_cancels_against_bias(isa):
    actual = layer_norm(np.float32([0, 0, 0, 0, 1]), 3e38, -3e38, eps=0)
    np.testing.assert_allclose(actual, [-inf] * 4 + [3e38], 1e-6)


@both_norms
@pytest.mark.parametrize("length", [3, 100, 40_000])
@pytest.mark.parametrize("order", "CF")
def test_batched_row_is_bitwise_equal_to_single_row(isa, dtype, norm, length, order):
    x, dy = make_normal_array((2, 20, length), dtype)
    limits, weight = np.finfo(get_compute_dtype(dtype)), make_normal_array(length, seed=1)
    with np.errstate(all="ignore"):
        x[1], x[2], x[3], x[4], dy[5] = (
            x[1] + 500.0,
            0,
            x[3] * limits.max**0.6,
            x[4] * limits.tiny,
            0,
        )
        x[6:9, -1], dy[9] = [inf, -inf, nan], dy[9] * limits.tiny
    x = np.asarray(x, order=order)
    y, dx = norm(x, weight), norm.backward(x, dy, weight)
    assert np.isnan(cast([y[6:9], dx[6:9]], float)).all()
    for i in range(12):
        assert_bitwise_equal(y[i], norm(x[i].copy(), weight))
        assert_bitwise_equal(dx[i], norm.backward(x[i].copy(), dy[i], weight))


@both_norms
def test_row_is_independent_of_adjacent_row_with_huge_eps(isa, norm):
    x = make_normal_array((2, 100), scale=2.0**39.8)
    x[1] = 0
    assert_bitwise_equal(norm(x, 1.7, eps=2.0**79.9)[0], norm(x[0], 1.7, eps=2.0**79.9))


@both_norms
@pytest.mark.parametrize("shape", [(30, 5), (9, 100), (2, 40_000)])
@pytest.mark.parametrize("offset", [0, 100.0])
def test_fused_residual_is_bitwise_equal_to_separate_addition(isa, dtype, norm, shape, offset):
    x, residual = cast(make_normal_array((2, *shape)) + offset, dtype)
    weight = make_normal_array(shape[1], seed=1)
    expected_sum, expected = x + residual, norm(x + residual, weight)
    assert_bitwise_equal(norm(x, weight, residual=residual), expected)
    for step in (1, -1):
        out, sum_out = (operands := [x.copy(), residual.copy()])[::step]
        assert norm(operands[0], weight, residual=operands[1], sum_out=sum_out, out=out) is out
        assert_bitwise_equal(out, expected)
        assert_bitwise_equal(sum_out, expected_sum)


@both_norms
def test_weight_grad_is_independent_of_thread_count(norm, set_threads):
    x, dy = make_normal_array((2, 700, 1100))
    gradients = []
    for thread_count in (1, 2, 7):
        set_threads(thread_count)
        gradients.append(norm.weight_grad(x, dy, x[0]))
        assert_bitwise_equal(gradients[-1], gradients[0])


@both_norms
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"eps": -1e-5}, ValueError, "eps must be >= 0"),
        ({"eps": 1e300}, ValueError, "eps must be finite"),
        ({"eps": None}, TypeError, "eps cannot be None"),
        ({"sum_out": [1]}, TypeError, "sum_out must be an array"),
        ({"eps": [1, 2]}, TypeError, "eps must be a scalar"),
        ({"weight": np.ones((2, 2, 3))}, ValueError, "weight with shape"),
        ({"residual": np.ones(2)}, ValueError, "residual with shape"),
        ({"sum_out": np.ones(3)}, ValueError, "sum_out has shape"),
        ({"sum_out": np.ones((2, 3), int)}, TypeError, "to sum_out"),
        ({"sum_out": "out"}, ValueError, "out and sum_out overlap"),
    ],
)
def test_invalid_argument_raises_without_writing_outputs(norm, options, error, message):
    out, sum_out = outputs = np.ones((2, 2, 3), np.float32)
    options = {key: out[::-1] if isinstance(v, str) else v for key, v in options.items()}
    with pytest.raises(error, match=message):
        norm(make_normal_array((2, 3)), **{"sum_out": sum_out} | options, out=out)
    assert (outputs == 1).all()


@pytest.mark.parametrize("norm", [layer_norm, rms_norm])
@pytest.mark.parametrize("shape", [(1, 2), (40, 3), (3, 100), (2, 70_000)], ids=str)
@pytest.mark.parametrize("order", "CF")
def test_row_whose_16_bit_sum_overflows_is_normalized_in_float32(isa, norm, shape, order):
    x, residual = (
        np.asarray(make_normal_array(shape, np.float16, seed), order=order) for seed in (0, 1)
    )
    x[0, -1] = residual[0, -1] = 4e4
    total = cast(np.float32(x) + residual, np.float16)
    expected = norm(total)
    expected[0] = norm(np.float32(x[0]) + residual[0])
    assert np.isfinite(expected).all()
    assert_bitwise_equal(norm(x, residual=residual, sum_out=residual, out=x), expected)
    assert_bitwise_equal(residual, total)


def test_rms_norm_of_overflowing_float16_sum_is_finite(isa):
    x = np.float16([4e4, 0])
    assert_bitwise_equal(rms_norm(x, residual=x), np.float16([2**0.5, 0]))
