"""Tests that the lookup tables of long 16-bit calls return the same bits as the kernels."""

import numpy as np
import pytest

import fastact
from tests.support import (
    ACTIVATION_NAMES,
    BFLOAT16,
    assert_bitwise_equal,
    make_normal_array,
    run_python,
)
from tools.ulp import get_default_parameters

pytestmark = pytest.mark.parametrize("half_dtype", [np.dtype(np.float16), BFLOAT16], ids=str)


def call_in_chunks(function, x, *parameters, **options):
    return np.concatenate(
        [function(chunk, *parameters, **options) for chunk in np.array_split(x, 32)]
    )


def count_lookups(function, *operands, **options):
    """The counter is thread-local, so the thread count must be 1."""
    initial_count = fastact._core.get_lookup_count()
    function(*operands, **options)
    return fastact._core.get_lookup_count() - initial_count


def has_table(isa, half_dtype, name):
    """Vector backends compute piecewise float16 functions, and AVX-512 computes every function."""
    if name in ("relu", "leaky_relu") and half_dtype == np.float16:
        return isa == "scalar"
    return isa != "avx512"


@pytest.mark.parametrize("name", ["relu", "leaky_relu", "silu", "tanh", "gelu", "softplus", "elu"])
def test_only_long_calls_with_default_parameters_use_a_table(isa, half_dtype, name, set_threads):
    set_threads(1)
    x, defaults = make_normal_array(8193, half_dtype), get_default_parameters(name)
    expected = x.size if has_table(isa, half_dtype, name) else 0
    for function in (fastact.activations[name], fastact.activations[name].grad):
        assert count_lookups(function, x, *defaults) == expected
        assert count_lookups(function, x[:-1], *defaults) == 0
        if any(defaults):
            assert count_lookups(function, x, *(0.7 * value for value in defaults)) == 0


def test_in_place_and_row_strided_calls_use_a_table(isa, half_dtype, set_threads):
    set_threads(1)
    x = make_normal_array((64, 1031), half_dtype)
    for view, out in [(x, x), (x[:, 3:], None)]:
        expected = view.size if has_table(isa, half_dtype, "elu") else 0
        assert count_lookups(fastact.elu, view, out=out) == expected


@pytest.mark.parametrize("name", ACTIVATION_NAMES)
def test_long_call_is_bitwise_equal_to_short_calls(isa, half_dtype, name):
    x = np.arange(2**16 + 5).astype(np.uint16).view(half_dtype)
    for function in (fastact.activations[name], fastact.activations[name].grad):
        for factor in (0.7, 1, 1.3):
            parameters = [factor * value for value in get_default_parameters(name)]
            assert_bitwise_equal(function(x, *parameters), call_in_chunks(function, x, *parameters))


def test_long_call_matches_short_calls_for_other_operands_and_layouts(isa, half_dtype):
    x = make_normal_array((64, 1031), half_dtype)
    expected = call_in_chunks(fastact.elu, x)
    in_place = x.copy()
    assert_bitwise_equal(fastact.elu(in_place, out=in_place), expected)
    assert_bitwise_equal(fastact.elu(x[:, 3:]), expected[:, 3:])
    assert_bitwise_equal(
        fastact.elu(x, out=np.empty(x.shape, np.float32)).astype(half_dtype), expected
    )
    assert_bitwise_equal(fastact.elu(x, bias=x[0]), call_in_chunks(fastact.elu, x, bias=x[0]))
    shifted = x.ravel().copy()
    assert_bitwise_equal(fastact.elu(shifted[1:], out=shifted[:-1]), expected.ravel()[1:])
    alpha = np.ones((64, 1), half_dtype)
    alpha[1:] = 2
    assert_bitwise_equal(fastact.elu(x, alpha)[1:], call_in_chunks(fastact.elu, x, 2.0)[1:])


def test_concurrent_table_initialization_returns_correct_results(half_dtype):
    run_python(f"""
        import ml_dtypes, numpy as np, fastact
        from concurrent.futures import ThreadPoolExecutor
        x = np.linspace(-9, 9, 20_000).astype("{half_dtype}")
        with ThreadPoolExecutor(4) as pool:
            for f in (fastact.silu, fastact.mish, fastact.gelu, fastact.tanh.grad):
                expected = b"".join(f(chunk).tobytes() for chunk in np.split(x, 4))
                assert all(y.tobytes() == expected for y in pool.map(f, [x] * 4))
    """)
