"""Tests softmax, log_softmax, logsumexp and prelu.weight_grad."""

from math import inf, nan

import numpy as np
import pytest
from mpmath import mp, mpf

import fastact
from fastact import log_softmax, logsumexp, softmax
from tests.reference import PRECISION, round_with_remainder
from tests.support import ROW_FUNCTIONS, assert_bitwise_equal, cast, make_normal_array
from tools.ulp import HALF_PRECISION_ULP, ROW_ULP, compute_ulp_error, get_compute_dtype


def assert_row_is_within_bounds(row):
    """Evaluates mpmath once for each unique value, so a long row with few of them is cheap."""
    values, inverse_indices, counts = np.unique(
        cast(row, float), return_inverse=True, return_counts=True
    )
    with mp.workprec(PRECISION):
        row_max = mpf(values[-1])
        exponentials = [mp.exp(max(mpf(value) - row_max, -5000)) for value in values.tolist()]
        sum_without_max = mp.fdot(exponentials[:-1], counts[:-1].tolist()) + (int(counts[-1]) - 1)
        references = {
            softmax: [exponential / (1 + sum_without_max) for exponential in exponentials],
            log_softmax: [
                mpf(value) - row_max - mp.log1p(sum_without_max) for value in values.tolist()
            ],
            logsumexp: [row_max + mp.log1p(sum_without_max)],
        }
        references = {
            f: np.array([round_with_remainder(value) for value in exact_values]).T
            for f, exact_values in references.items()
        }
    with np.errstate(over="ignore"):
        distance = values[-1] - values
    second_max_distance = distance[-2] if counts[-1] == 1 and values.size > 1 else 0
    extra_ulp = {
        softmax: distance[inverse_indices],
        log_softmax: np.append(distance[:-1], second_max_distance)[inverse_indices],
        logsumexp: min(second_max_distance, 100),
    }
    for function, (expected, remainder) in references.items():
        if function is logsumexp:
            scale = np.maximum(np.abs(expected), abs(values[-1]))
            errors = compute_ulp_error(np.atleast_1d(function(row)), expected, remainder, scale)
        else:
            errors = compute_ulp_error(
                function(row), expected[inverse_indices], remainder[inverse_indices]
            )
        bound = ROW_ULP + np.minimum(extra_ulp[function], 1000)
        assert (errors <= (HALF_PRECISION_ULP if row.itemsize == 2 else bound)).all(), function


@pytest.mark.parametrize("length", [1, 2, 3, 10, 17, 64, 65, 257])
def test_random_rows_meet_error_bound(isa, dtype, length):
    for seed, (center, std) in enumerate(
        [(0, 0.01), (0, 1), (0, 5), (0, 40), (0, 300), (255, 4), (-265, 20), (1580, 9), (3e4, 30)]
    ):
        assert_row_is_within_bounds(
            cast(center + make_normal_array(length, float, seed, std), dtype)
        )


@pytest.mark.parametrize("fill_value", [0.333, -1, -12.7, -16.6, -36.7, -95, -712, -inf])
def test_long_row_of_equal_elements_meets_error_bound(isa, dtype, fill_value):
    row = np.full(100_003, fill_value, dtype)
    row[77] = 1 / 3
    assert_row_is_within_bounds(row)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_logits_at_dtype_limits_meet_error_bound(isa, dtype):
    largest = np.finfo(dtype).max
    for row in ([largest, -largest, largest], [-largest] * 2, [1e20, 1e20, 0], [1e-40, 0]):
        assert_row_is_within_bounds(np.array(row, dtype))


def test_numerically_difficult_inputs_match_known_values(isa):
    assert log_softmax(np.float32([0, -21]))[0] == pytest.approx(-7.58256e-10, rel=1e-6, abs=0)
    assert logsumexp(np.zeros(80000, np.float16)) == np.float16(11.29)
    np.testing.assert_allclose(softmax(np.uint8([0, 1, 2])), [0.0900, 0.2447, 0.6652], atol=5e-5)
    assert softmax([-inf] * 64 + [0, 0]).tolist() == [0] * 64 + [0.5, 0.5]
    x = np.full((1_000_000, 2), -1, np.float32)
    x[0] = 0
    np.testing.assert_allclose(softmax(x, 0).sum(0, np.float64), 1, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_results_near_smallest_normal_meet_error_bound(isa, dtype):
    """Varying row_max near 0 moves the other probability across finfo.tiny in sub-ULP steps."""
    limits = np.finfo(dtype)
    log_tiny = np.log(limits.tiny)
    for step in range(-30, 30):
        row_max = log_tiny - np.log(np.longdouble(limits.tiny)) + step * limits.eps / 3
        assert_row_is_within_bounds(np.array([row_max, log_tiny], dtype))
    assert_row_is_within_bounds(np.array([2 * limits.tiny, log_tiny - 1], dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("repeat_count", [1, 20_000])
def test_overflowing_scaled_or_masked_logits_give_correct_results(isa, dtype, repeat_count):
    largest = float(np.finfo(dtype).max)
    x = np.array([1, 5, 2], dtype).repeat(repeat_count)
    is_max = x == 5
    for logits, options in [
        (x, {"scale": largest / 3.4}),
        (x - 9, {"scale": largest / 3.4, "mask": True}),
        (x * (largest / 8), {"mask": largest / 2}),
        ((x - 6) * (largest / 8), {"mask": -largest}),
        (np.where(is_max, 0, x), {"scale": largest, "mask": np.where(is_max, 0, -inf)}),
    ]:
        np.testing.assert_allclose(softmax(logits, **options), is_max / repeat_count, 1e-6)
        expected = -np.log(repeat_count)
        np.testing.assert_allclose(log_softmax(logits, **options)[is_max], expected, 1e-6)
        for function in ROW_FUNCTIONS:
            assert not np.isnan(function.backward(logits, 1.0, **options)).any()
    assert logsumexp(x, scale=largest) == -logsumexp(x, scale=-largest, mask=-largest) == inf
    assert logsumexp(x, scale=-largest, mask=-largest, sink=0.3) == pytest.approx(0.3)
    row = np.array([-0.75, -1.25], dtype)
    assert log_softmax(row, scale=largest)[1] == pytest.approx(-largest / 2)


@pytest.mark.parametrize("function", ROW_FUNCTIONS)
@pytest.mark.parametrize(("element", "scale"), [(1e-38, 1e38), (1e38, 1e-38), (-inf, 1e-45)])
def test_row_is_independent_of_adjacent_row_with_huge_mask(isa, function, element, scale):
    x, mask = np.float32([[element, 0], [5, 0]]), np.float32([[0, 0], [3e38, -inf]])
    for call, dy_args in ((function, ()), (function.backward, (1.0,))):
        single_row = call(x[0], *dy_args, -1, scale=scale, mask=mask[0])
        assert_bitwise_equal(call(x, *dy_args, -1, scale=scale, mask=mask)[0], single_row)
    assert softmax(x[0], scale=scale, mask=-3e38).sum() == pytest.approx(1)


@pytest.mark.parametrize("function", ROW_FUNCTIONS)
@pytest.mark.parametrize("mask_dtype", ["i1", ">i2", "i8"])
def test_negative_integer_mask_raises_value_error(function, mask_dtype):
    mask = np.zeros((4, 999), mask_dtype)[:, ::3]
    mask[-1, -1] = -100
    for mask_case in (mask, mask.tolist(), -1):
        with pytest.raises(ValueError, match="additive mask must be floating"):
            function(np.zeros(mask.shape), mask=mask_case)


@pytest.mark.parametrize("function", ROW_FUNCTIONS)
def test_causal_single_row_equals_batch_of_one(function):
    for row in (np.float32([-inf, -inf]), np.float32([1, 2]), np.float32(-inf)):
        for call, dy_args in ((function, ()), (function.backward, (1.0,))):
            expected = call(row.reshape(1, -1), *dy_args, -1, causal=True)
            assert_bitwise_equal(np.ravel(call(row, *dy_args, -1, causal=True)), expected.ravel())
    assert softmax(np.float32([-inf, -inf]), causal=True).tolist() == [0, 0]


def test_softmax_of_equal_elements_is_exactly_uniform(isa, dtype):
    x = np.repeat(make_normal_array((500, 1), dtype, scale=30), 4, 1)
    assert (softmax(x) == 0.25).all()
    assert (softmax(x[:, :1]) == 1).all()


def test_logsumexp_is_accurate_when_tie_count_exceeds_float32_precision():
    x = np.broadcast_to(np.float32(0), (2**25 + 2**24, 1))
    assert logsumexp(x) == pytest.approx(np.log(x.size), rel=2e-7)


def compute_reference(function, x, dy, axis, scale=1.0, mask=None, causal=False, sink=None):
    """Return the result and the gradient in float64. No row may be fully masked."""
    logits, keep_mask = x * scale, np.ones(x.shape, bool)
    if mask is not None and mask.dtype.kind == "f":
        logits = logits + mask
    elif mask is not None:
        keep_mask = keep_mask & (mask != 0)
    if causal:
        keep_mask = keep_mask & np.tri(*x.shape[-2:], x.shape[-1] - x.shape[-2], dtype=bool)
    logits = np.where(keep_mask, logits, -inf)
    total = np.exp(logits).sum(axis, keepdims=True) + (0 if sink is None else np.exp(sink))
    p = np.exp(logits) / total
    if function is logsumexp:
        return np.log(total), scale * p * dy
    dy = np.where(keep_mask, dy, 0)
    if function is softmax:
        return p, scale * p * (dy - (p * dy).sum(axis, keepdims=True))
    return logits - np.log(total), scale * (dy - p * dy.sum(axis, keepdims=True))


LAYOUTS = [
    ((2, 3, 5, 70), -1),
    ((2, 150, 200), -1),
    ((2, 40, 7), 2),
    ((40, 5, 3), 0),
    ((150, 600), 0),
    ((3, 30, 20), 1),
    ((4, 6, 9), (0, 2)),
    ((4, 6, 9), (1, 0)),
    ((4, 6, 9), None),
    ((2, 2, 40_000), -1),
]


@pytest.mark.parametrize("function", ROW_FUNCTIONS)
@pytest.mark.parametrize(("shape", "axis"), LAYOUTS, ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_options_match_reference_in_forward_and_backward(isa, dtype, function, shape, axis):
    x = make_normal_array(shape, dtype)
    keepdims_shape = x.sum(axis, keepdims=True).shape
    dy = make_normal_array(keepdims_shape if function is logsumexp else shape, dtype, 1, 1)
    keep_mask = make_normal_array(shape, seed=2) > -2
    keep_mask[tuple(map(slice, keepdims_shape))] = True
    option_sets = [
        {},
        {"scale": -0.5, "sink": make_normal_array(keepdims_shape, seed=3).astype(float)},
        {"mask": keep_mask, "scale": 0.125},
        {"mask": keep_mask.astype(np.int64), "sink": 0.0},
        {"mask": np.where(keep_mask, 0.25, -30.0)},
    ]
    if axis == -1:
        option_sets += [
            {"causal": True},
            {"causal": True, "mask": keep_mask[:1, ..., :1, :], "sink": 1},
        ]
    keepdims_option = {"keepdims": True} if function is logsumexp else {}
    epsilon = np.finfo(dtype).eps
    for options in option_sets:
        y, dx = compute_reference(function, x.astype(float), dy.astype(float), axis, **options)
        np.testing.assert_allclose(
            function(x, axis, **options, **keepdims_option),
            y,
            64 * epsilon,
            64 * epsilon * (function is not softmax),
        )
        actual = function.backward(x, dy, axis, **options, **keepdims_option)
        np.testing.assert_allclose(actual, dx, atol=64 * epsilon * max(1, np.abs(dx).max()), rtol=0)


@pytest.mark.parametrize("function", ROW_FUNCTIONS)
@pytest.mark.parametrize("length", [2, 5, 13, 16, 70, 300])
def test_row_is_bitwise_independent_of_batching_and_axis(isa, dtype, function, length):
    x = make_normal_array((37, length), dtype)
    dy = make_normal_array(37 if function is logsumexp else x.shape, dtype, 1)
    for call, operands in ((function, [x]), (function.backward, [x, dy])):
        single_row = np.array([call(*row, -1) for row in zip(*operands, strict=True)], dtype)
        assert_bitwise_equal(call(*operands, -1), single_row)
        assert_bitwise_equal(call(*(np.ascontiguousarray(a.T) for a in operands), 0).T, single_row)


@pytest.mark.parametrize("function", ROW_FUNCTIONS)
@pytest.mark.parametrize("shape", [(2, 100, 100), (1, 257), (50, 20), (40, 4), (3, 33_000)])
def test_causal_is_bitwise_equal_to_triangular_mask(isa, dtype, function, shape):
    x = make_normal_array(shape, dtype)
    x[..., -1, 0] = nan
    dy = make_normal_array(shape[:-1] if function is logsumexp else shape, dtype, 1)
    keep_mask = np.tri(*shape[-2:], shape[-1] - shape[-2], dtype=bool)
    for call, operands in ((function, [x]), (function.backward, [x, dy])):
        assert_bitwise_equal(call(*operands, -1, causal=True), call(*operands, -1, mask=keep_mask))


def test_logits_are_scaled_in_compute_dtype(isa, dtype):
    x, compute_dtype = make_normal_array((3, 50), dtype), get_compute_dtype(dtype)
    expected = softmax(x.astype(compute_dtype) * compute_dtype(0.3))
    assert_bitwise_equal(softmax(x, scale=0.3), expected.astype(dtype))


@pytest.mark.parametrize("additive", [False, True])
def test_left_padding_with_causal_gives_fully_masked_rows(isa, dtype, additive):
    x, keep_mask = make_normal_array((6, 6), dtype), np.arange(6) >= 2
    options = {
        "axis": -1,
        "causal": True,
        "mask": np.where(keep_mask, 0, -inf) if additive else keep_mask,
    }
    assert (softmax(x, **options)[:2] == 0).all()
    assert softmax(x, **options)[2].tolist() == [0, 0, 1, 0, 0, 0]
    assert (log_softmax(x, **options)[:2] == -inf).all()
    assert (logsumexp(x, **options)[:2] == -inf).all()
    assert (logsumexp(x, **options, sink=2)[:2] == 2).all()
    for function in ROW_FUNCTIONS:
        assert (function.backward(x, np.ones(6, dtype), **options)[:2] == 0).all()


def test_masked_nonfinite_elements_are_ignored(isa):
    x, keep_mask = np.float32([1, nan, 2, inf]), [1, 0, 2, 0]
    assert_bitwise_equal(softmax(x, mask=keep_mask)[::2], softmax(x[::2]))
    for function in (softmax, log_softmax):
        gradient = function.backward(x, x, mask=keep_mask)
        assert_bitwise_equal(gradient[::2], function.backward(x[::2], x[::2]))
        assert not gradient[1::2].any()


@pytest.mark.parametrize("length", [3, 70])
@pytest.mark.parametrize("order", "CF")
def test_nonfinite_rows_do_not_affect_finite_rows(isa, dtype, length, order):
    x = np.zeros((20, length), dtype, order)
    x[0], x[1, 1], x[2, -1], x[3, :2], x[4, 0], x[4, 1:] = -inf, inf, nan, (inf, nan), nan, -inf
    for function in (softmax, log_softmax):
        actual = cast(function(x), float)
        assert np.isnan(actual[:5]).all()
        assert np.isfinite(actual[5:]).all()
    np.testing.assert_array_equal(cast(logsumexp(x, 1)[:5], float), [-inf, inf, nan, nan, nan])
    assert np.isnan(cast(softmax(x, mask=True)[1:5], float)).all()
    assert np.isnan(cast(softmax(x[5], sink=nan), float)).all()


def test_empty_inputs_and_axis_options_give_expected_results():
    assert softmax(np.empty((3, 0))).shape == log_softmax(np.empty((3, 0)), 0).shape == (3, 0)
    assert logsumexp(np.empty((3, 0)), 1).tolist() == [-inf] * 3
    assert logsumexp([]) == -inf
    empty_view = np.ones((3, 4))[:, :0]
    for function in (softmax, log_softmax):
        assert (
            function(empty_view, None).shape
            == function.backward(empty_view, empty_view, (1, 0)).shape
            == (3, 0)
        )
    assert (logsumexp(empty_view), fastact.prelu.weight_grad(empty_view, empty_view, 0.25)) == (
        -inf,
        0,
    )
    assert logsumexp(np.array(1.0), (0,)) == logsumexp(np.array(1.0), 0) == 1
    x = make_normal_array((2, 3, 4))
    assert logsumexp(x, (0, 2)).shape == (3,)
    assert logsumexp(x, keepdims=True).shape == (1, 1, 1)
    assert (softmax(x, ()) == 1).all()
    assert_bitwise_equal(logsumexp.backward(x, 1.0, sink=0), softmax(x, None, sink=0))


@pytest.mark.parametrize("function", ROW_FUNCTIONS)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axis": 2}, "axis 2 is out of bounds"),
        ({"axis": (0, -2)}, "duplicate"),
        ({"mask": np.ones(2, bool)}, r"mask with shape \(2,\) does not broadcast"),
        ({"mask": np.ones((2, 2, 3), bool)}, "mask"),
        ({"sink": np.ones(3)}, "sink"),
        ({"axis": 0, "causal": True}, "last axis"),
        ({"scale": nan}, "scale"),
        ({"scale": 1e300}, "scale"),
    ],
)
def test_invalid_argument_raises_value_error_without_writing_out(function, options, message):
    out = np.ones(2 if function is logsumexp and "axis" not in options else (2, 3), np.float32)
    with pytest.raises(ValueError, match=message):
        function(make_normal_array((2, 3)), **{"axis": -1} | options, out=out)
    assert (out == 1).all()


@pytest.mark.parametrize("weight_shape", [(), (1,), (30,), (5, 1, 1), (1, 5, 7, 30), (4, 5, 7, 30)])
def test_prelu_weight_grad_meets_error_bound(isa, dtype, weight_shape):
    x, dy = make_normal_array((4, 5, 7, 30), dtype), make_normal_array((4, 5, 7, 30), dtype, 1)
    padded_shape = (1,) * (4 - len(weight_shape)) + weight_shape
    axes = tuple(axis for axis in range(4) if padded_shape[axis] == 1)
    terms = np.minimum(x.astype(float), 0) * dy.astype(float)
    actual = fastact.prelu.weight_grad(x, dy, np.full(weight_shape, 0.25, dtype))
    assert (actual.dtype, actual.shape) == (dtype, weight_shape)
    scale = np.abs(terms).sum(axes).reshape(-1)
    assert compute_ulp_error(np.ravel(actual), terms.sum(axes).reshape(-1), scale=scale).max() <= 4


def test_prelu_weight_grad_sums_many_terms_and_propagates_infinity(isa):
    x = np.full(3_000_000, -0.1, np.float32)
    assert fastact.prelu.weight_grad(x, 1.0, 0.25) == pytest.approx(-3e5, rel=2e-7)
    x[5] = -inf
    assert fastact.prelu.weight_grad(x, 1.0, 0.25) == -inf


def test_logsumexp_meets_error_bound_where_cancellation_amplifies_exp_error(isa):
    """The log of the sum is just below 1, and adding the row maximum cancels half of it."""
    rng = np.random.default_rng(0)
    for other_count in (2, 3, 5):
        row_max = rng.uniform(-0.5, -0.46, (100_000, 1))
        distance = -np.log(np.expm1(rng.uniform(-2 * row_max, 0.5 - row_max)) / other_count)
        x = np.float32(np.hstack([row_max, np.repeat(row_max - distance, other_count, 1)]))
        expected = np.log(np.exp(x.astype(np.float64)).sum(1))
        errors = compute_ulp_error(fastact.logsumexp(x, 1), expected)
        assert (errors <= ROW_ULP + distance[:, 0]).all()
    regression_row = np.float32([-0.4731217, -0.67880684, -0.67880684])
    expected = np.logaddexp.reduce(regression_row.astype(np.float64), keepdims=True)
    assert compute_ulp_error(fastact.logsumexp(regression_row, keepdims=True), expected) <= ROW_ULP


@pytest.mark.parametrize("name", ["softmax", "logsumexp", "sparsemax", "layer_norm"])
@pytest.mark.parametrize("shape", [(301, 2, 2), (70, 5, 3), (9, 3, 17, 4), (40, 33, 2), (2, 2, 50)])
def test_short_axis_is_bitwise_independent_of_axis_position(isa, dtype, name, shape):
    """Rows from several small groups are gathered into one panel, even if x is a slice."""
    function = fastact.get(name)
    x = make_normal_array(shape, dtype)
    dy = make_normal_array(shape, dtype, 1)
    extra_operands = {"weight": dy} if name == "layer_norm" else {"mask": dy}
    keepdims_option = {"keepdims": True} if name == "logsumexp" else {}
    x[1, 0], x[-1, -1] = -np.inf, np.nan
    sliced = np.pad(x, (0, 1))[(slice(-1),) * x.ndim]
    for axis in range(x.ndim):
        axis_last_operands = {
            k: np.moveaxis(v, axis, -1).copy() for k, v in (extra_operands | {"x": x}).items()
        }
        y = function(**axis_last_operands, axis=-1, **keepdims_option)
        dx = function.backward(**axis_last_operands, dy=y, axis=-1, **keepdims_option)
        y, dx = np.moveaxis(y, -1, axis), np.moveaxis(dx, -1, axis)
        for x_case in (x, sliced):
            assert_bitwise_equal(
                function(x_case, axis=axis, **extra_operands, **keepdims_option), y
            )
            assert_bitwise_equal(
                function.backward(x_case, y.copy(), axis=axis, **extra_operands, **keepdims_option),
                dx,
            )


@pytest.mark.parametrize("function", [fastact.softmax, fastact.sparsemax])
def test_probabilities_are_at_most_one_and_exactly_one_for_single_element(isa, dtype, function):
    x = make_normal_array((2000, 20), dtype, scale=30)
    assert (function(x) <= 1).all()
    assert (function(x, mask=np.arange(20) == 7)[:, 7] == 1).all()
    assert (function(x[:, :1], scale=0.3) == 1).all()


def test_softmax_of_zeros_is_the_correctly_rounded_reciprocal(isa, dtype):
    for count in [*range(1, 1100), 50_257, 100_003]:
        assert (fastact.softmax(np.zeros(count, dtype)) == cast(1 / count, dtype)).all(), count
