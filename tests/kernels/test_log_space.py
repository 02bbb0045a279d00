"""Tests logit, logaddexp, logsumexp with b, sparsemax, and per-row scales."""

from functools import partial
from math import inf, nan

import numpy as np
import pytest
import scipy.special
from mpmath import mp, mpf

import fastact
from fastact import logaddexp, logsumexp, sparsemax
from fastact._specs import ELEMENTWISE
from tests.reference import PRECISION, round_with_remainder, sigmoid, softplus
from tests.support import ROW_FUNCTIONS, assert_bitwise_equal, cast, make_normal_array
from tools.ulp import HALF_PRECISION_ULP, ROW_ULP, SPARSEMAX_ULP, compute_ulp_error

float32_and_float64 = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def compute_reference_logsumexp(rows, add_terms):
    """Return the float64 values and their relative remainders, stacked along a new first axis."""
    with mp.workprec(1200):  # for 1 + exp(-700)
        sums = add_terms(np.vectorize(mp.exp)(cast(rows, float)))
        return np.array(np.vectorize(lambda total: round_with_remainder(mp.log(total)))(sums))


def assert_within_logsumexp_bound(actual, expected, rows):
    second_max, row_max = np.sort(cast(rows, float))[:, -2:].T
    error = compute_ulp_error(actual, *expected, np.maximum(np.abs(expected[0]), np.abs(row_max)))
    bound = HALF_PRECISION_ULP if actual.itemsize == 2 else ROW_ULP + row_max - second_max
    assert (error <= bound).all()


def test_numerically_difficult_inputs_match_known_values(isa):
    f32, assert_allclose = np.float32, np.testing.assert_allclose
    assert_allclose(fastact.logit(f32(0.5 - 2**-25)), -1.1920929e-7, 2e-7)
    assert_allclose(logaddexp(f32(0), f32(-50)), 1.9287498e-22, 2e-7)
    assert_allclose(logsumexp([1, 2], b=[4, -1]), 1.24820149933977, 3e-15)
    assert_allclose(logsumexp([-900, 5], b=[2, 0]), -899.3068528194401, 2e-16)
    assert sparsemax(f32([3e8, 3e8, 1e8])).tolist() == [0.5, 0.5, 0]
    assert sparsemax(f32([0.5, 0, -inf])).tolist() == [0.75, 0.25, 0]
    assert_allclose(fastact.sqrtsoftplus(f32(-174)), 1.6458114e-38, 3e-7)


def test_logit_and_log1mexp_are_infinite_at_domain_boundary_and_nan_outside(isa, dtype):
    assert_bitwise_equal(
        fastact.logit(cast([-0.1, 0, 1, 1.1], dtype)), cast([nan, -inf, inf, nan], dtype)
    )
    np.testing.assert_array_equal(
        cast(fastact.log1mexp(cast([-1, 0, inf], dtype)), float), [nan, -inf, 0]
    )


@float32_and_float64
def test_logaddexp_meets_error_bound(isa, dtype):
    rng = np.random.default_rng(0)
    tiny = np.finfo(dtype).tiny
    registry_entry = ELEMENTWISE["logaddexp"]
    # If `larger` is negative, the sum cancels. If it is small, the difference is rounded. If it is
    # near the smallest normal number, a subnormal term is significant.
    larger = cast([*rng.uniform(-0.7, 0, 300), *rng.normal(0, 1e-6, 100), *[2 * tiny] * 100], dtype)
    gaps = [
        *rng.exponential(1, 300),
        *rng.uniform(0, 30, 100),
        *rng.uniform(0, 9, 100) - np.log(tiny),
    ]
    smaller = cast(larger - gaps, dtype)
    with mp.workprec(PRECISION):
        differences = [
            mpf(b) - mpf(a) for a, b in zip(larger.tolist(), smaller.tolist(), strict=True)
        ]
        value = np.array(
            [
                round_with_remainder(a + softplus(d))
                for a, d in zip(larger.tolist(), differences, strict=True)
            ]
        ).T
        derivatives = [
            np.array([round_with_remainder(sigmoid(sign * d)) for d in differences]).T
            for sign in (-1, 1)
        ]
    error_scale = np.maximum(np.abs(value[0]), np.abs(larger))
    assert (
        compute_ulp_error(logaddexp(larger, smaller), *value, error_scale).max()
        <= registry_entry["value_ulp"]
    )
    assert_bitwise_equal(logaddexp(smaller, larger), logaddexp(larger, smaller))
    for result, derivative in zip(
        logaddexp.backward(larger, smaller, 1.0), derivatives, strict=True
    ):
        assert compute_ulp_error(result, *derivative).max() <= registry_entry["grad_ulp"]


def test_logaddexp_of_infinities_returns_limits(isa, dtype):
    x1, x2 = cast([[-inf, inf, inf, -inf, nan], [-inf, inf, -inf, 2, inf]], dtype)
    assert_bitwise_equal(logaddexp(x1, x2), cast([-inf, inf, inf, 2, nan], dtype))
    actual = logaddexp.backward(x1, x2, cast([nan, 1, 1, 1, 1], dtype))
    assert_bitwise_equal(actual, cast([[0, 0.5, 1, 0, nan], [0, 0.5, 0, 1, nan]], dtype))


def test_logaddexp_reduce_and_accumulate_match_numpy(dtype):
    ufunc, x = fastact.ufuncs.logaddexp, make_normal_array((4, 5), dtype)
    for method, axis in [("reduce", 0), ("reduce", 1), ("reduce", None), ("accumulate", 1)]:
        result = getattr(ufunc, method)(x, axis)
        expected = getattr(np.logaddexp, method)(cast(x, float), axis)
        assert result.dtype == dtype
        np.testing.assert_allclose(
            cast(result, float), expected, atol=0.1 if x.itemsize == 2 else 1e-5
        )
    assert ufunc.reduce(cast([inf, 1, -inf], dtype)) == inf
    np.testing.assert_allclose(
        float(ufunc.reduce(np.zeros(50_000, dtype), initial=9)), np.log(50_000 + np.exp(9)), 1e-2
    )
    assert ufunc.reduce(x[:0, 0]) == ufunc.identity == -inf


@pytest.mark.parametrize("order", "CF")
def test_logaddexp_methods_meet_the_bound_of_logsumexp_at_any_length(dtype, order):
    ufunc, x = fastact.ufuncs.logaddexp, np.zeros((100_000, 2), dtype, order)
    tolerance = HALF_PRECISION_ULP if x.itemsize == 2 else ROW_ULP
    counts = np.array([1, 2, 3, 5000, 100_000])
    for actual, count in [
        (ufunc.reduce(x, 0), 100_000),
        (ufunc.reduce(x.astype(x.dtype.newbyteorder()) if x.itemsize > 2 else x, 0), 100_000),
        (ufunc.reduce(x[:99_999:3], None), 66_666),
        (ufunc.reduce(x, 0, where=np.arange(100_000)[:, None] % 2 == 0), 50_000),
        (ufunc.reduce(np.zeros_like(x, np.int8), 0, dtype), 100_000),
        (ufunc.reduceat(x, [0, 30_000], 0), [[30_000], [70_000]]),
        (ufunc.accumulate(x, 0)[counts - 1], counts[:, None]),
    ]:
        assert actual.dtype == dtype
        with mp.workprec(PRECISION):
            expected = np.vectorize(lambda n: round_with_remainder(mp.log(int(n))))(count)
        assert (
            compute_ulp_error(*np.broadcast_arrays(np.atleast_1d(actual), *expected)).max()
            <= tolerance
        )


def test_logaddexp_accumulate_meets_the_bound_for_each_prefix(dtype):
    ramp, noise = np.linspace(0, 1, 400), make_normal_array(400, float)
    rows = [ramp, 900 * ramp - 800, noise, noise - 700, -20 * (ramp > 0), 127.9 + ramp]
    x = cast([*rows, [-700, *[0] * 399], [-80, 0, *[-90] * 398]], dtype)
    actual = fastact.ufuncs.logaddexp.accumulate(x, 1)
    expected = compute_reference_logsumexp(x, partial(np.cumsum, axis=1))
    for end in range(2, 401):
        assert_within_logsumexp_bound(actual[:, end - 1], expected[..., end - 1], x[:, :end])
    assert_bitwise_equal(fastact.ufuncs.logaddexp.accumulate(x.T.copy(), 0).T, actual)


@pytest.mark.parametrize("x", [[-inf, -inf, 1, inf, 2, nan, inf], [nan, inf, 0], [inf, inf, -inf]])
def test_logaddexp_accumulate_of_nonfinite_elements_matches_numpy(dtype, x):
    with np.errstate(invalid="ignore"):
        expected = cast(np.logaddexp.accumulate(x), dtype)
    assert_bitwise_equal(fastact.ufuncs.logaddexp.accumulate(cast(x, dtype)), expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda reduce, x: reduce(x),
        lambda reduce, x: reduce(x.tolist(), -1),
        lambda reduce, x: reduce(x, (0, 1), np.float64, None, True, 2.0),
        lambda reduce, x: reduce(x, axis=()),
        lambda reduce, x: reduce(x, None, out=...),
        lambda reduce, x: reduce(x, 1, initial=None),
        lambda reduce, x: reduce(x, 1, initial=np._NoValue),
        lambda reduce, x: reduce(x, 1, where=[1, 0, 0, 1], initial=-1),
        lambda reduce, x: reduce(x, 1, where=False),
        lambda reduce, x: reduce(x, 0, out=(np.empty(4),)),
        lambda reduce, x: reduce(x, 0, out=x[0]),
        lambda reduce, x: reduce(x[:0], 0),
        lambda reduce, x: reduce(np.ma.asarray(x), 0),
        lambda reduce, x: reduce(x.view(np.recarray), None),
        lambda reduce, x: reduce(x, 2),
        lambda reduce, x: reduce(x, 0, axis=0),
        lambda reduce, x: reduce(x, dim=0),
        lambda reduce, x: reduce(x, 0, np.int32),
        lambda reduce, x: reduce(x, 0, where=np.ones(4, int)),
        lambda reduce, x: reduce(x, 0, where=np.ones(3, bool)),
        lambda reduce, x: reduce(x, 0, where=x > 0, initial=None),
        lambda reduce, x: reduce(x, 0, out=np.empty(3)),
    ],
)
def test_logaddexp_reduce_handles_arguments_like_numpy(call):
    def call_reduce(ufunc):
        return call(ufunc.reduce, make_normal_array((3, 4)))

    try:
        expected = call_reduce(np.logaddexp)
    except (TypeError, ValueError) as error:
        with pytest.raises(TypeError if isinstance(error, TypeError) else type(error)):
            call_reduce(fastact.ufuncs.logaddexp)
    else:
        actual = call_reduce(fastact.ufuncs.logaddexp)
        assert type(actual) is type(expected)
        np.testing.assert_allclose(actual, expected, 1e-6, strict=True)


@float32_and_float64
def test_logsumexp_meets_error_bound_for_b_of_any_magnitude(isa, dtype):
    rng, max_log10 = np.random.default_rng(0), np.log10(np.finfo(dtype).max)
    for range_fraction in (0, 0.2, 1):
        b = cast(
            rng.normal(0, 0.2, (20, 9))
            * 10 ** rng.uniform(-range_fraction * max_log10, range_fraction * max_log10, (20, 9)),
            dtype,
        )
        x = cast(
            make_normal_array(b.shape) - np.log(np.abs(b)) * rng.integers(0, 2, (20, 1)), dtype
        )
        with mp.workprec(PRECISION):
            terms = b.astype(float) * np.vectorize(mp.exp)(x.astype(float))
            sums = terms.sum(1)
            expected = np.array([round_with_remainder(mp.log(abs(total))) for total in sums]).T
            cancellation = (abs(terms).sum(1) / abs(sums)).astype(float)
        result, sign = logsumexp(x, 1, b=b, return_sign=True)
        error_scale = np.max([np.abs(expected[0]), np.abs(x.max(1)), cancellation], 0)
        assert compute_ulp_error(result, *expected, error_scale).max() <= ROW_ULP
        assert (sign == np.sign(sums)).all()
        assert_bitwise_equal(logsumexp(x, 1, b=b), np.where(sign < 0, nan, result))


@pytest.mark.parametrize(
    ("x", "b", "expected"),
    [
        ([nan, inf, 3], [0, 0, -1], (3, -1)),
        ([1, 1], [1, -1], (-inf, 0)),
        ([1, 2], [0, 0], (-inf, 0)),
        ([inf, 2], [-1, 1], (inf, -1)),
        ([inf, inf], [-1, 1], (nan, nan)),
        ([1, -2000], [1, inf], (inf, 1)),
        ([], [], (-inf, 0)),
        ([-inf, -inf], None, (-inf, 0)),
        ([2], None, (2, 1)),
        ([nan], None, (nan, nan)),
    ],
)
def test_return_sign_handles_special_cases(isa, x, b, expected):
    np.testing.assert_allclose(logsumexp(x, b=b, return_sign=True), expected, 3e-16)


@pytest.mark.parametrize(
    ("x", "b", "sink", "expected"),
    [
        ([0, -20], [1, 1], None, 2.0611536203143807e-09),
        ([0, -20], [1, -1], None, -2.0611536245627350e-09),
        ([0, 0, -20], [0.25, 0.75, 3], None, 6.1834608481980797e-09),
        ([-20], [1], 0, 2.0611536203143807e-09),
        ([0, 0, -50], [1, -1, 1], None, -50),
        ([0, -50], [-1, 1], 0, -50),
        ([0, 0], [1, -1], -50, -50),
        ([2e-38, 1.5e-38, -1], [-1, 1, 1], None, -1),
        ([0, -1e-40, -1], [1, -1, 1], None, -1),
        ([5e-324, 0, -1], [-1, 1, 1], None, -1),
        ([7, -1e30, 7], [2.0**100, 1, -(2.0**100)], None, -1e30),
        ([5, 5, -3000], [2.0**-140, -(2.0**-140), 2.0**-140], None, -3097.0406052783924),
    ],
)
@pytest.mark.parametrize("padding", [0, 100, 150_000])
@float32_and_float64
def test_terms_at_the_maximum_are_summed_separately(isa, dtype, padding, x, b, sink, expected):
    x, b = (cast([row[0], *[fill] * padding, *row[1:]], dtype) for row, fill in [(x, 0), (b, 0)])
    tolerance = ROW_ULP * np.finfo(dtype).eps
    np.testing.assert_allclose(logsumexp(x, b=b, sink=sink), dtype(expected), tolerance)
    if not padding:  # with enough rows to be traversed transposed
        result = logsumexp(np.tile(x, (40, 1)), 1, b=b, sink=sink)
        assert_bitwise_equal(result, np.full(40, logsumexp(x, b=b, sink=sink)))


@float32_and_float64
def test_gradient_is_accurate_when_terms_at_the_maximum_cancel(isa, dtype):
    dx = logsumexp.backward(cast([0, -50, 0], dtype), 1.0, b=cast([1, 1, -1], dtype))
    np.testing.assert_allclose(dx, [np.exp(50), 1, -np.exp(50)], 66 * np.finfo(dtype).eps)


@float32_and_float64
@pytest.mark.parametrize("length", [2, 5, 70])
def test_b_of_ones_meets_the_bound_without_b(isa, dtype, length):
    rng = np.random.default_rng(0)
    row_max = rng.choice([0, -0.3, -0.7, 1e-6, 3], (300, 1))
    gaps = rng.choice([0, 0.5, 20, 80], (300, 1)) + rng.exponential(1, (300, length)).round(1)
    gaps[:, 0] = 0
    x = cast(row_max - gaps, dtype)
    expected = compute_reference_logsumexp(x, partial(np.sum, axis=1))
    assert_within_logsumexp_bound(logsumexp(x, 1, b=np.ones(length, dtype)), expected, x)


@pytest.mark.parametrize(
    ("x", "options", "expected"),
    [
        ([-3, inf], {}, [0, 1]),
        ([inf, 0, inf, -inf], {}, [0.5, 0, 0.5, 0]),
        ([inf, nan], {}, [nan, nan]),
        ([inf, inf], {"mask": [False, True]}, [0, 1]),
        ([1, 2], {"mask": [inf, 0]}, [1, 0]),
        ([inf, 1], {"sink": inf}, [0.5, 0]),
        ([6e4, 1], {"sink": inf, "scale": 2.0**120}, [0, 0]),
        ([6e4, inf], {"scale": 2.0**120}, [0, 2.0**120]),
        ([-inf, inf], {"scale": -2}, [-2, 0]),
        ([inf, inf, 1, inf], {"b": np.int8([1, 3, 1, 0])}, [0.5, 0.5, 0, 0]),
    ],
)
def test_logsumexp_backward_divides_dy_among_infinite_logits(isa, dtype, x, options, expected):
    rows = np.tile(cast([x, np.ones(len(x))], dtype), (20, 1))
    for count in (1, 40):
        dx = logsumexp.backward(rows[:count], 1.0, -1, **options)
        np.testing.assert_array_equal(cast(dx[0], float), cast(cast(expected, dtype), float))
    assert_bitwise_equal(dx[1], logsumexp.backward(rows[1], 1.0, -1, **options))


def test_logsumexp_backward_of_a_long_infinite_row_in_place(isa):
    x = make_normal_array(300_000)
    x[[5, 299_000]] = inf
    expected = np.where(x == inf, np.float32(1.5), 0)
    np.testing.assert_array_equal(logsumexp.backward(x, 3.0, out=x), expected)


def test_b_broadcasts_and_promotes_as_in_scipy():
    x, b = make_normal_array((3, 1)), make_normal_array((2, 3, 4), float)
    for axis in (None, 1, (0, 2)):
        expected = scipy.special.logsumexp(x, axis, b, return_sign=True)
        np.testing.assert_allclose(
            logsumexp(x, axis, b=b, return_sign=True), expected, 1e-12, strict=True
        )


@float32_and_float64
@pytest.mark.parametrize("tie_count", [0, 1000, 1_000_000])
def test_sparsemax_is_accurate_with_many_ties_just_outside_support(isa, dtype, tie_count):
    x = cast([0, -0.25, *[-0.63] * tie_count], dtype)
    p = sparsemax(x)
    assert np.abs(p[:2] - [0.625, 0.375]).max() <= SPARSEMAX_ULP * np.finfo(dtype).eps
    assert not p[2:].any()
    dx = sparsemax.backward(x, cast([3, 1, *[nan] * tie_count], dtype))
    assert dx[:2].tolist() == [1, -1]
    assert not dx[2:].any()


@float32_and_float64
@pytest.mark.parametrize(("length", "margin"), [(32_000, 0.99), (128_256, 0.95), (1_000_000, 0.7)])
@pytest.mark.parametrize("offset", [0, -3, 1000])
def test_sparsemax_is_accurate_with_many_ties_just_inside_support(
    isa, dtype, length, margin, offset
):
    x = np.full(length, offset, dtype)
    x[0] += margin
    margin = float(x[0]) - offset
    p = sparsemax(x)
    np.testing.assert_allclose(p[:2], np.array([margin, 0]) + (1 - margin) / length, 1e-4)
    assert abs(p.sum(dtype=np.longdouble) - 1) <= SPARSEMAX_ULP * np.finfo(dtype).eps
    np.testing.assert_allclose(sparsemax.backward(x, x > offset)[0], 1 - 1 / length, 1e-6)


def test_sparsemax_handles_constant_and_nonfinite_rows(isa):
    assert (sparsemax(np.full(2**21, 1e30, np.float32)) == 2.0**-21).all()
    x = np.array([[-inf, -inf], [inf, 0], [nan, 0], [0, 0]])
    assert np.isnan([sparsemax(x)[:3], sparsemax.backward(x, 1.0)[:3]]).all()
    assert sparsemax(x, mask=[False, True]).tolist() == [[0, 0], [0, 1], [0, 1], [0, 1]]


def test_logsumexp_gradient_is_zero_for_excluded_elements(isa):
    x, b = np.full((40, 40), nan), np.arange(40) % 2
    dx = logsumexp.backward(x, -1.0, -1, b=b, causal=True)
    assert_bitwise_equal(dx, np.where(np.tri(40) * b, nan, 0))


@pytest.mark.parametrize("function", [*ROW_FUNCTIONS, sparsemax])
@pytest.mark.parametrize("order", "CF")
def test_per_row_scale_is_bitwise_equal_to_single_row_calls(isa, dtype, function, order):
    scales = np.array([1, 0.3, -2, 0, 1e38, 1e-40, 7] * 3)
    x = np.asarray(make_normal_array((len(scales), 40), dtype), order=order)
    y = function(x, -1, scale=scales[:, None])
    dx = function.backward(x, y, -1, scale=scales[:, None])
    for i, scale in enumerate(scales.tolist()):
        assert_bitwise_equal(y[i], function(x[i], -1, scale=scale))
        assert_bitwise_equal(dx[i], function.backward(x[i], y[i], -1, scale=scale))
    with pytest.raises(ValueError, match="scale must be finite"):
        function(x, -1, scale=np.append(scales[1:], nan)[:, None])
    with pytest.raises(ValueError, match="scale with shape"):
        function(x, -1, scale=np.ones(40))


def test_logaddexp_reduce_accepts_two_argument_array_wrap():
    class LegacySubclass(np.ndarray):
        def __array_wrap__(self, array, context=None):
            return array.view(LegacySubclass)

    result = fastact.ufuncs.logaddexp.reduce(np.zeros((4, 3)).view(LegacySubclass))
    assert type(result) is LegacySubclass
    np.testing.assert_allclose(result.tolist(), [np.log(4)] * 3)
