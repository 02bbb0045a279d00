"""Tests every activation and derivative against mpmath, on every backend."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from mpmath import mp, mpf

import fastact
from tests import reference
from tests.reference import EXTRA_PARAMETERS
from tests.support import (
    ACTIVATION_NAMES,
    BFLOAT16,
    ISAS,
    ROOT,
    assert_bitwise_equal,
    cast,
    make_normal_array,
)
from tools.ulp import (
    MACHINE,
    compute_derivative_scale,
    compute_fingerprint,
    compute_ulp_error,
    compute_value_error,
    get_default_parameters,
    get_error_bound,
    get_float64_reference,
    is_approximately_equal,
    use_backend,
)

WORST_INPUTS = json.loads((ROOT / "tests" / "worst_inputs.json").read_text())
BOUNDARY_VALUES = [
    # Non-differentiable points, and where tanhshrink and softplus_approx switch series.
    *(0, 0.5, 1, 1.25643, 1.5, 3, 6),
    *(8, 9.6, 12, 20.9, 24, 40, 48, 80, 345, 690, 2.0**-60, 2.0**60),  # fast-path range bounds
    *(10.1006, 10.102, 10.235, 10.238),  # float32 gelu_tanh and its derivative become subnormal
    *(13.1463, 13.147, 13.342),  # likewise gelu
    *(21.177, 21.224, 37.616, 37.713),  # both, in float64
    # The float32 limits on the next line, for e^(kx) with k = 2, 1.702 and 1/ln 2.
    *(43.668, 44.361, 47.004, 53.97, 63.67),
    *(87.33654, 88.0297, 88.7228, 91.8568, 91.86),  # e^x and x e^x leave float32's range
    *(173.3, 174.673, 1415.4, 1416.79),  # sqrtsoftplus and its derivative become subnormal
    5.9044,  # upper bound of gelu's in-register tables
    5.25,  # upper bound of gelu_poly's polynomial
    # Boundaries between the first cubics, where a result differs most from the coefficient c0.
    *(2.0**-9 * np.arange(1, 7)),
    *(354.198, 354.891, 405.4, 420.07, 495.58),  # the float64 limits below, for the same k
    *(708.3964185322641, 709.7827, 714.9686, 714.97),  # e^x and x e^x leave float64's range
    *(3 / 16 * (np.arange(32) + 0.5)),  # boundaries between gelu's polynomial pieces
    *(19 / 64 * (np.arange(32) + 0.5)),  # likewise tanh
    *(np.log(2) / 2 * np.arange(1, 8)),  # where exp's argument reduction changes the exponent
]


def make_inputs(dtype, count, parameters=()):
    """Sample all exponents, the typical range and the tails, also scaled by each parameter."""
    rng, limits = np.random.default_rng(len(parameters)), np.finfo(dtype)
    random_bits = rng.integers(0, 2**limits.bits, count // 4, f"u{limits.bits // 8}").view(dtype)
    tail_bound = -1.05 * np.log(float(limits.tiny))
    typical = np.concatenate(
        [
            rng.normal(0, 2, count // 2),
            rng.normal(0, 12, count // 8),
            rng.uniform(0, tail_bound, count // 8),
        ]
    )
    magnitudes = [abs(p) for p in parameters if 0 < abs(p) < np.inf and p != 1]
    with np.errstate(all="ignore"):
        scaled = [typical[::4] * 2 * factor for p in magnitudes for factor in (p, 1 / p, p**0.5)]
        centers = cast(
            [*BOUNDARY_VALUES, *parameters, limits.tiny, 2 * limits.tiny, limits.max], dtype
        )
        neighbors = [
            centers * dtype(1 + ulp_offset * limits.eps)
            for ulp_offset in (-64, -2, -1, 0, 1, 2, 64)
        ]
        special = [np.inf, np.nan, limits.smallest_subnormal, limits.tiny / 3]
        x = cast(np.concatenate([random_bits, typical, *scaled, *neighbors, special]), dtype)
    return np.concatenate([x, -x])


@pytest.fixture
def check_against_mpmath(request):
    """Caches the references on disk, because mpmath is slow, especially under emulation."""
    cache_directory = request.config.cache.mkdir("references")
    source = Path(reference.__file__).read_bytes()

    def check_errors(name, x, parameters):
        key = hashlib.sha256(source + repr((name, parameters)).encode() + x.tobytes())
        path = cache_directory / f"{key.hexdigest()}-{x.dtype}.npy"
        x_float64 = cast(x, np.float64)
        if not path.exists():
            np.save(
                path.with_suffix(".part.npy"),
                reference.evaluate_reference(name, x_float64, parameters),
            )
            path.with_suffix(".part.npy").replace(path)
        value, value_remainder, grad, grad_remainder = np.load(path)
        function = fastact.activations[name]
        for isa in ISAS:
            with use_backend(isa):
                y, dy = function(x, *parameters), function.grad(x, *parameters)
            scale = compute_derivative_scale(name, x_float64, value, grad, parameters)
            value_and_grad_errors = (
                compute_value_error(name, x_float64, y, value, value_remainder, parameters),
                compute_ulp_error(dy, grad, grad_remainder, scale),
            )
            for is_derivative, errors in enumerate(value_and_grad_errors):
                assert errors.max() <= get_error_bound(name, is_derivative, x.dtype), (
                    f"{isa}, derivative={is_derivative}, {parameters}, "
                    f"x={x_float64[errors.argmax()]!r}"
                )

    return check_errors


def check_against_float64(name, x):
    function, x_float64 = fastact.activations[name], cast(x, np.float64)
    parameters = get_default_parameters(name, x.dtype)
    value = get_float64_reference(name)(x_float64, *parameters)
    grad = get_float64_reference(name).grad(x_float64, *parameters)
    scale = compute_derivative_scale(name, x_float64, value, grad)
    for isa in ISAS:
        with use_backend(isa):
            errors = compute_value_error(name, x_float64, function(x, *parameters), value)
            assert errors.max() <= get_error_bound(name, False, x.dtype)
            errors = compute_ulp_error(function.grad(x, *parameters), grad, scale=scale)
            assert errors.max() <= get_error_bound(name, True, x.dtype)


@pytest.mark.parametrize("name", ACTIVATION_NAMES)
@pytest.mark.parametrize("dtype", [np.dtype(np.float16), BFLOAT16], ids=str)
def test_all_16_bit_inputs_meet_error_bound(check_against_mpmath, name, dtype):
    """mpmath would take minutes for all inputs, so it checks a sample and float64 checks all."""
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    check_against_float64(name, x)
    check_against_mpmath(name, x[::23], get_default_parameters(name, dtype))


@pytest.mark.parametrize("name", ACTIVATION_NAMES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_default_parameters_meet_error_bound(check_against_mpmath, name, dtype):
    check_against_mpmath(name, make_inputs(dtype, 4000), get_default_parameters(name, dtype))


@pytest.mark.parametrize("name", EXTRA_PARAMETERS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_extra_parameters_meet_error_bound(check_against_mpmath, name, dtype):
    for parameter_set in EXTRA_PARAMETERS[name]:
        parameters = cast(parameter_set, dtype).tolist()
        check_against_mpmath(name, make_inputs(dtype, 800, parameters), parameters)


@pytest.mark.parametrize(
    "name", ["swish", "softplus", "squareplus", "elu", "celu", "delu", "softcap", "xielu"]
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_extreme_parameters_meet_error_bound(check_against_mpmath, name, dtype):
    limits = np.finfo(dtype)
    magnitudes = [
        0.9 * limits.max,
        1.3 * limits.max**0.5,
        1.3 * limits.tiny**0.5,
        1.7 * limits.tiny,
    ]
    magnitudes = cast([*magnitudes, limits.tiny / 1000], dtype).tolist()
    if name == "delu":
        parameter_sets = [
            [a, b, magnitudes[0]]
            for a in magnitudes[::2]
            for b in (magnitudes[0], -magnitudes[2], magnitudes[4])
        ]
    elif name == "xielu":
        parameter_sets = [
            [-a, a, b] for a in magnitudes[::2] for b in (0.0, float(dtype(a / 2)), -a)
        ]
    else:
        parameter_sets = [
            [sign * magnitude]
            for magnitude in magnitudes
            for sign in (1, -1)[: 1 + (name != "squareplus")]
        ]
    for parameters in parameter_sets:
        check_against_mpmath(name, make_inputs(dtype, 240, parameters), parameters)


@pytest.mark.parametrize("name", ACTIVATION_NAMES)
def test_worst_inputs_of_sweep_meet_error_bound(check_against_mpmath, name):
    worst_inputs = [
        float.fromhex(x) for key in (name, f"{name}.grad") for _, x, _ in WORST_INPUTS[key].values()
    ]
    check_against_mpmath(name, np.float32(worst_inputs), get_default_parameters(name, np.float32))


@pytest.mark.skipif(MACHINE != "x86_64", reason="only the x86-64 backends are swept")
@pytest.mark.parametrize("name", ACTIVATION_NAMES)
def test_fingerprints_match_swept_kernels(name):
    for key in (name, f"{name}.grad"):
        for isa in ISAS:
            _, _, recorded = WORST_INPUTS[key][isa]
            assert compute_fingerprint(key, isa) == recorded, f"run python -m tools.sweep {name}"


@pytest.mark.skipif("neon" not in ISAS, reason="needs NEON")
def test_neon_kernels_match_their_recorded_fingerprints():
    """NEON has no sweep, so this only detects a change of its results."""
    path = ROOT / "tests" / "neon_fingerprints.json"
    actual = {
        key: compute_fingerprint(key, "neon")
        for name in ACTIVATION_NAMES
        for key in (name, f"{name}.grad")
    }
    assert actual == json.loads(path.read_text()), (
        f"if the change is intended, replace {path.name} with:\n{json.dumps(actual, indent=1)}"
    )


@pytest.mark.parametrize("name", ACTIVATION_NAMES)
def test_dense_float32_sample_meets_error_bound(name):
    """Covers backends that have no sweep. The tests above check float64 against mpmath."""
    typical = np.arange(0x3C000000, 0x43000000, 1021, dtype=np.uint32)
    x = np.concatenate([np.arange(0, 2**32, 65521, dtype=np.uint32), typical, typical + 2**31])
    check_against_float64(name, x.view(np.float32))


@pytest.mark.parametrize("name", ACTIVATION_NAMES)
def test_reference_derivative_matches_numerical_derivative(name):
    value, derivative = reference.DEFINITIONS[name]
    with mp.workprec(reference.PRECISION):
        parameters = [mpf(p) for p in EXTRA_PARAMETERS.get(name, [get_default_parameters(name)])[0]]
        for x in map(mpf, (-7.3, -2.2, -0.4, 0.05, 0.9, 2.6, 8.1)):
            if mp.isnan(value(x, *parameters)):
                assert mp.isnan(derivative(x, *parameters))
                continue
            numerical_derivative = mp.diff(lambda t: value(t, *parameters), x, h=mpf(2) ** -40)
            assert abs(numerical_derivative - derivative(x, *parameters)) < 1e-18


def test_ulp_error_detects_each_class_of_error():
    actual = np.float32([1 + 2**-21, np.nan, 1, np.inf, 1e-40, 0, 0, np.inf])
    expected = np.array([1, 1, np.nan, 3e38, -1e-41, 2e-38, 1e-39, 1e39])
    errors = compute_ulp_error(actual, expected)
    assert errors[0] == 4
    assert (errors[1:6] > 1e6).all()
    assert not errors[6:].any()


def test_absolute_error_detects_each_class_of_error():
    x = np.array([-4.0, -4, -8, -8, 2, np.inf])
    expected = np.array([-1e-4, -1e-4, -5e-15, -5e-15, 1.95, np.inf])
    actual = np.float32([-1e-4 + 8e-7, -1e-4 - 2e-6, 0, 1e-20, np.nan, np.inf])
    errors = compute_value_error("gelu_poly", x, actual, expected)
    np.testing.assert_allclose(errors, [2, 5, 0, np.inf, np.inf, 0], atol=1e-3)


def test_gelu_poly_is_exact_for_large_magnitudes(isa, dtype):
    x = cast([5.5, 8, 100, 6e4, np.inf], dtype)
    assert_bitwise_equal(fastact.gelu_poly(x), x)
    assert not fastact.gelu_poly(-x).any()


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "gelu_poly"])
def test_table_lookup_returns_nan_for_nan_payloads(isa, name):
    payloads = np.arange(1, 2**23, 61, dtype=np.uint32)
    x = np.concatenate([payloads | 0x7F800000, payloads | 0xFF800000]).view(np.float32)
    assert np.isnan(fastact.activations[name](x)).all()
    assert np.isnan(fastact.activations[name].grad(x)).all()


def test_approximate_comparison_rejects_incorrect_results():
    x = make_normal_array((4, 512))
    p, y = fastact.softmax(x), fastact.gelu(x)
    assert is_approximately_equal(p.astype(BFLOAT16), p)
    assert is_approximately_equal(fastact.gelu_tanh(x), y)
    for actual, expected in [
        (0 * p, p),
        (0 * p + 1 / 512, p),
        (p * np.nan, p),
        (fastact.silu(x), y),
    ]:
        assert not is_approximately_equal(actual, expected)
