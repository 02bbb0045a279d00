"""The arguments that all row functions share: `dtype`, extreme shapes and broadcast operands."""

import tracemalloc
from operator import attrgetter

import numpy as np
import pytest

import fastact
from fastact._specs import SPECS
from tests.operands import make_operands
from tests.support import (
    BFLOAT16,
    FLOAT_DTYPES,
    assert_bitwise_equal,
    cast,
    make_normal_array,
    run_python,
)

ROW_FUNCTION_NAMES = [name for name, spec in SPECS.items() if spec.result_shape != "broadcast"]
NORMS = [fastact.layer_norm, fastact.rms_norm]


def test_dtype_widens_the_result(isa):
    result = fastact.softmax(np.float16([0, -20, 1]), dtype=np.float32)
    assert result.dtype == np.float32
    np.testing.assert_allclose(result[1], 5.5432958e-10, rtol=4e-6)


@pytest.mark.parametrize("qualified_name", ROW_FUNCTION_NAMES)
@pytest.mark.parametrize("input_dtype", [*FLOAT_DTYPES, np.dtype(np.int64)], ids=str)
@pytest.mark.parametrize("masked", [False, True])
def test_dtype_equals_casting_the_data_first(qualified_name, input_dtype, dtype, masked):
    spec, function = SPECS[qualified_name], attrgetter(qualified_name)(fastact)
    original = {argument.name: values for argument, values in make_operands(spec)}
    original |= {argument.name: -1 for argument in spec.get_arguments("axes")}
    converted = dict(original)
    for argument in spec.get_arguments("data", "extra_data"):
        original[argument.name] = cast(original[argument.name] * 1001 / 1000, input_dtype)
        converted[argument.name] = cast(original[argument.name], dtype)
    for argument in spec.get_arguments("weight"):  # a wider weight would promote the result
        original[argument.name] = converted[argument.name] = cast(original[argument.name], dtype)
    for arguments in (original, converted) if masked else ():
        arguments["x"] = np.ma.MaskedArray(arguments["x"], np.eye(*arguments["x"].shape))
    actual, expected = function(**original, dtype=dtype), function(**converted)
    assert_bitwise_equal(np.ma.filled(actual, 0), np.ma.filled(expected, 0))


@pytest.mark.parametrize("invalid", [np.int32, bool, complex, np.longdouble, "text"])
def test_invalid_dtype_raises_type_error_without_writing_out(invalid):
    out = np.zeros(3)
    with pytest.raises(TypeError, match="type"):
        fastact.softmax(np.ones(3), dtype=invalid, out=out)
    assert not out.any()


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("shape", [(8,), [8], (8, 8)], ids=str)
@pytest.mark.parametrize("container", [np.asarray, np.ma.asarray, np.ndarray.tolist])
def test_normalized_shape_as_weight_raises_type_error(norm, shape, container):
    x = container(make_normal_array((3, 8, 8)))
    for function, data in [(norm, [x]), (norm.backward, [x, x]), (norm.weight_grad, [x, x])]:
        with pytest.raises(TypeError, match=r"axis=.* normalized_shape"):
            function(*data, shape)
        with pytest.raises(TypeError, match=r"axis=.* normalized_shape"):
            function(*data, weight=shape)


@pytest.mark.parametrize("weight", [(2,), [8.0], np.array([8]), [1, 2, 3, 4, 5, 6, 7, 8]], ids=str)
def test_other_integer_sequences_are_weights(weight):
    x = make_normal_array((3, 8))
    assert_bitwise_equal(fastact.layer_norm(x, weight), fastact.layer_norm(x, np.float32(weight)))
    assert fastact.prelu.weight_grad(x, x, [8]).shape == (1,)


@pytest.mark.parametrize("function", [*NORMS, fastact.prelu])
@pytest.mark.parametrize("half_dtype", [np.dtype(np.float16), BFLOAT16], ids=str)
def test_weight_grad_of_a_wider_weight_is_float32(isa, function, half_dtype):
    x = np.tile(cast([-1, 1], half_dtype), (70_000, 1))
    for weight in (np.ones(2, np.float32), np.ones(2), [1.0, 1.0]):
        result = function.weight_grad(x, np.ones_like(x), weight)
        assert result.dtype == np.float32
        np.testing.assert_allclose(result[0], -70_000, rtol=1e-5)
    for weight in (np.ones(2, half_dtype), 0.25):
        assert function.weight_grad(x[:9], x[:9], weight).dtype == half_dtype
    out = np.zeros(2, half_dtype)
    assert function.weight_grad(x[:8], 1.0, np.ones(2, np.float32), out=out)[0] == -8


COLUMN, ROW = np.broadcast_to(1.0, (2**32, 1)), np.broadcast_to(1.0, (1, 2**32))


@pytest.mark.parametrize(
    "call",
    [
        lambda: fastact.logsumexp(COLUMN, b=ROW),
        lambda: fastact.logsumexp(COLUMN[:-1], b=ROW),
        lambda: fastact.logsumexp(COLUMN[None][:0], b=ROW),
        lambda: fastact.logsumexp.backward(COLUMN, 1.0, b=ROW),
        lambda: fastact.prelu.weight_grad(COLUMN, ROW, 0.25),
        lambda: fastact.swiglu(COLUMN, ROW),
        lambda: fastact.crelu(np.broadcast_to(True, 2**62)),
    ],
)
def test_element_count_overflow_raises_value_error(call):
    with pytest.raises(ValueError, match="too many elements"):
        call()


def test_empty_array_with_a_huge_extent_returns_immediately():
    """In a subprocess, since a loop over 2^56 empty rows could not be interrupted."""
    run_python("""
        import numpy as np, fastact as f
        for shape in [(0, 2**56), (2**56, 0), (2**28, 0, 2**28)]:
            x, axis = np.empty(shape, np.float32), shape.index(0)
            for function in (f.softmax, f.log_softmax, f.sparsemax, f.layer_norm, f.rms_norm):
                assert function(x, axis=axis).shape == shape
                assert function.backward(x, x, axis=axis).shape == shape
                assert function(x, axis=axis - 1).shape == shape
            assert f.logsumexp.backward(x, 1.0, axis).shape == shape
            assert f.logsumexp(x) == -np.inf
            assert f.layer_norm.weight_grad(x, x, 1.0, axis=axis) == 0
            assert f.prelu.weight_grad(x, x, 1.0) == 0
            assert f.glu(x, axis).shape == f.crelu(x, axis).shape == f.elu(x, x).shape == shape
    """)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, row, column: fastact.silu(x, bias=row, out=x),
        lambda x, row, column: fastact.silu(x, bias=row, out=x, casting="unsafe"),
        lambda x, row, column: fastact.prelu(x, column, out=x),
        lambda x, row, column: fastact.swiglu(row, column, out=x),
        lambda x, row, column: fastact.softmax(x, mask=row, out=x),
        lambda x, row, column: fastact.softmax(row, dtype=np.float32, out=x),
        lambda x, row, column: fastact.layer_norm(x, row, row, residual=column, out=x),
        lambda x, row, column: fastact.crelu(row[:, :256], out=x),
    ],
)
def test_broadcast_operand_is_not_expanded_when_it_is_copied(call):
    x = make_normal_array((512, 512))
    row, column = np.broadcast_to(x[0], x.shape), np.broadcast_to(x[:, :1], x.shape)
    expected = call(x.copy(), row.copy(), column.copy())
    tracemalloc.start()
    try:
        actual = call(x, row, column)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_bitwise_equal(actual, expected)
    assert peak_bytes < x.nbytes / 8
