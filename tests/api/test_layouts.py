"""Results are bitwise independent of memory layout, element index and neighboring elements."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import fastact
from tests.support import (
    ACTIVATION_NAMES,
    FLOAT_DTYPES,
    ISAS,
    ROW_FUNCTIONS,
    assert_bitwise_equal,
    cast,
    make_normal_array,
)
from tools.ulp import get_compute_dtype, get_default_parameters, use_backend

SPECIAL_VALUES = [
    0.0, -0.0, np.inf, -np.inf, np.nan, 1e-40, -1e-40, 5e-324, 6e-8, -7.0, -90.0, 30.0, 1e30,
]  # fmt: skip
ALL_DTYPES = [*FLOAT_DTYPES, *map(np.dtype, "?bBhHiIqQ")]


@pytest.mark.parametrize("name", ACTIVATION_NAMES)
def test_special_value_in_any_lane_does_not_affect_other_lanes(isa, dtype, name):
    """A special value sends its block down the general path, which must not affect other lanes."""
    activation, parameters = fastact.activations[name], get_default_parameters(name)
    row = cast(np.concatenate([make_normal_array(47, scale=1.5), np.linspace(-5.5, 39, 20)]), dtype)
    special = cast(SPECIAL_VALUES, dtype)[:, None, None]
    is_special = np.eye(row.size, dtype=bool)
    for function in (activation, activation.grad):
        scalars = cast([function(value, *parameters) for value in (*row, *special.ravel())], dtype)
        expected = np.where(is_special, scalars[row.size :, None, None], scalars[: row.size])
        assert_bitwise_equal(function(np.where(is_special, special, row), *parameters), expected)


@pytest.mark.parametrize(
    "name", [name for name in ACTIVATION_NAMES if get_default_parameters(name)]
)
def test_array_parameters_match_scalars(isa, dtype, name):
    activation, defaults = fastact.activations[name], get_default_parameters(name)
    x = cast(np.concatenate([make_normal_array(150, scale=10), SPECIAL_VALUES]), dtype)[:, None]
    factors = np.array([1, 0.3, 1, 2.5, 1])
    for function in (activation, activation.grad):
        columns = [function(x, *(p * factor for p in defaults)) for factor in factors]
        assert_bitwise_equal(function(x, *(p * factors for p in defaults)), np.hstack(columns))


@pytest.mark.parametrize("name", ACTIVATION_NAMES)
def test_fused_bias_and_backward_match_unfused_operations(isa, dtype, name):
    function, parameters = fastact.activations[name], get_default_parameters(name)
    x, dy = make_normal_array((9, 70), dtype), make_normal_array((9, 70), dtype, seed=1)
    compute_dtype = get_compute_dtype(dtype)
    bias = make_normal_array(70, np.float64, seed=2)
    biased_x = x.astype(compute_dtype) + bias.astype(compute_dtype)
    assert_bitwise_equal(
        function(x, *parameters, bias=bias), cast(function(biased_x, *parameters), dtype)
    )
    product = function.grad(biased_x, *parameters) * dy.astype(compute_dtype)
    assert_bitwise_equal(function.backward(x, dy, *parameters, bias=bias), cast(product, dtype))


@st.composite
def strided_copies(draw, values):
    """A copy of `values` with arbitrary strides, alignment and byte order."""
    dtype, ndim = values.dtype, values.ndim
    if dtype.kind != "V" and draw(st.integers(0, 3)) == 0:
        dtype = dtype.newbyteorder()
    axis_order = draw(st.permutations(range(ndim)))
    steps = [draw(st.sampled_from([1, 1, 1, 2, 3, -1, -2])) for _ in range(ndim)]
    paddings = [draw(st.sampled_from([0, 0, 1])) for _ in range(ndim)]
    base_shape = [values.shape[axis] * abs(steps[axis]) + paddings[axis] for axis in axis_order]
    offset = draw(st.sampled_from([0, 0, 1, dtype.itemsize]))
    memory = np.zeros(int(np.prod(base_shape)) * dtype.itemsize + offset, np.uint8)[offset:]
    view = memory.view(dtype).reshape(base_shape).transpose(np.argsort(axis_order).astype(int))
    view = view[(*(slice(None, None, step) for step in steps), ...)]
    view = view[(*map(slice, values.shape), ...)]
    view[...] = values
    return view


@st.composite
def broadcastable_arrays(draw, shape, dtypes=ALL_DTYPES, expand=False):
    """An array broadcastable to `shape`; if `expand`, broadcast to it, possibly with stride 0."""
    operand_shape = tuple(n if draw(st.integers(0, 4)) else 1 for n in shape)
    dtype = draw(st.sampled_from(dtypes))
    values = make_normal_array(operand_shape, np.float64, draw(st.integers(0, 9)))
    view = draw(strided_copies(cast(np.abs(values) if dtype.kind == "u" else values, dtype)))
    return np.broadcast_to(view, shape) if expand else view


def copy_contiguous(array):
    """A C-contiguous copy in native byte order."""
    return array.astype(
        array.dtype.newbyteorder("=") if array.dtype.kind != "V" else array.dtype, "C"
    )


shapes = st.one_of(
    hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=6),
    st.tuples(st.integers(1, 40), st.sampled_from([2, 3, 7, 13, 16, 65, 256, 515])),
    st.tuples(st.sampled_from([70, 300, 1100]), st.integers(1, 20)),
    st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(1, 40)),
    st.tuples(st.integers(1, 9000)),
)


@given(st.data(), shapes, st.sampled_from(ACTIVATION_NAMES), st.sampled_from(ISAS))
def test_elementwise_result_is_independent_of_layout(data, shape, name, isa):
    method_name = data.draw(st.sampled_from(["", "grad", "backward"]))
    function = getattr(fastact.activations[name], method_name or "__call__")
    operands = [data.draw(broadcastable_arrays(shape, expand=True))]
    operands += [data.draw(broadcastable_arrays(shape))] * (method_name == "backward")
    if name in ("prelu", "swish", "elu"):
        operands.append(data.draw(broadcastable_arrays(shape)))
    else:
        operands += map(np.asarray, get_default_parameters(name))
    bias = data.draw(st.none() | broadcastable_arrays(shape))
    with use_backend(isa):
        expected = function(
            *map(copy_contiguous, operands),
            bias=None if bias is None else copy_contiguous(bias),
        )
        assert_bitwise_equal(function(*operands, bias=bias), expected)
        out = data.draw(strided_copies(np.ones_like(expected)))
        where = data.draw(broadcastable_arrays(shape, [np.dtype(bool)]))
        where = where & (make_normal_array(shape) > 0)
        assert function(*operands, bias=bias, out=out, where=where) is out
        assert_bitwise_equal(out, np.where(where, expected, np.ones_like(expected)))
        assert function(*operands, bias=bias, out=out) is out
        assert_bitwise_equal(out, expected)
        if bias is None:
            ufunc = getattr(fastact.ufuncs, name + (method_name and f"_{method_name}"))
            assert_bitwise_equal(ufunc(*operands), expected)


@given(st.data(), shapes.filter(len), st.sampled_from(ROW_FUNCTIONS), st.sampled_from(ISAS))
def test_row_result_is_independent_of_layout(data, shape, function, isa):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    reduced_shape = np.zeros(shape).sum(axis, keepdims=True).shape
    arrays = {"x": data.draw(broadcastable_arrays(shape, expand=True))}
    options = {"axis": axis, "scale": data.draw(st.sampled_from([1.0, -0.3]))}
    options["causal"] = axis == -1 and data.draw(st.booleans())
    if function is fastact.logsumexp:
        options["keepdims"] = True
    if data.draw(st.booleans()):
        arrays["dy"] = data.draw(
            broadcastable_arrays(reduced_shape if function is fastact.logsumexp else shape)
        )
        function = function.backward
    for name, operand_shape in (("mask", shape), ("sink", reduced_shape)):
        if data.draw(st.booleans()):
            arrays[name] = data.draw(broadcastable_arrays(operand_shape))
    if "mask" in arrays and arrays["mask"].dtype.kind == "i":
        np.abs(arrays["mask"], out=arrays["mask"])
    with use_backend(isa):
        expected = function(**{name: copy_contiguous(a) for name, a in arrays.items()}, **options)
        assert_bitwise_equal(function(**arrays, **options), expected)
        out = data.draw(strided_copies(np.ones_like(expected)))
        assert function(**arrays, **options, out=out) is out
        assert_bitwise_equal(out, expected)


@st.composite
def overlapping_slices(draw, size, count):
    """`count` pairs of (slice, direction). The slices have equal length and may overlap."""
    length = draw(st.sampled_from([1, 2, 5, 63, 64, 200, size // 3 - 3]))
    slices = []
    for _ in range(count):
        step, start = draw(st.sampled_from([1, 1, 1, 2, 3])), draw(st.integers(0, 3))
        direction = draw(st.sampled_from([1, 1, -1]))
        slices.append((slice(start, start + length * step, step), direction))
    return slices


@given(st.data(), st.sampled_from([900, 300_000]), st.sampled_from(FLOAT_DTYPES))
def test_overlapping_operands_match_copied_operands(data, size, dtype):
    calls = [
        lambda x, dy, out: fastact.silu(x, out),
        lambda x, dy, out: fastact.gelu(x, out=out, bias=dy),
        lambda x, dy, out: fastact.prelu(x, dy, out),
        lambda x, dy, out: fastact.ufuncs.tanh(x, out),
        lambda x, dy, out: fastact.ufuncs.mish_backward(x, dy, out),
        lambda x, dy, out: fastact.softmax(x, mask=dy, out=out),
        lambda x, dy, out: fastact.softmax.backward(x, dy, out=out),
        lambda x, dy, out: fastact.log_softmax.backward(x, dy, out=out),
    ]
    call, memory = data.draw(st.sampled_from(calls)), make_normal_array(size, dtype)
    slices = data.draw(overlapping_slices(size, 3))
    x, dy, out = (memory[window][::direction] for window, direction in slices)
    expected = call(x.copy(), dy.copy(), None)
    assert_bitwise_equal(call(x, dy, out), expected)


def test_self_overlapping_out_applies_the_function_once():
    x = np.lib.stride_tricks.as_strided(np.float32([1.5]), (200_000,), (0,))
    fastact.silu(x, out=x)
    assert x[0] == fastact.silu(np.float32(1.5))


def test_nontemporal_stores_match_regular_stores(isa):
    x = np.tile(make_normal_array((1, 1008)), (6400, 1))
    causal = fastact.softmax(x.reshape(8, 800, 1008), causal=True)
    assert (causal == fastact.softmax(x[:800], causal=True)).all()
    assert (fastact.log_softmax(x, 0) == fastact.log_softmax(x[:, 0])[0]).all()
    for function in (fastact.hardswish, fastact.softmax):
        expected = np.broadcast_to(function(x[0]), x.shape)
        assert np.array_equal(function(x), expected)
        misaligned_out = np.empty(x.size + 1, np.float32)[1:].reshape(x.shape)
        assert np.array_equal(function(x, out=misaligned_out), expected)


@pytest.mark.parametrize("function", [fastact.silu, fastact.softmax, fastact.log_softmax])
def test_result_keeps_the_memory_order(function):
    x = make_normal_array((4, 5, 6)).transpose(1, 2, 0)
    assert function(x).strides == x.strides
    assert function(np.broadcast_to(make_normal_array(6), (5, 6))).flags.c_contiguous


@pytest.mark.parametrize("dtype", FLOAT_DTYPES[2:], ids=str)
def test_rounding_to_16_bits_matches_cast(isa, dtype):
    """Every tie and its neighbors, and NaNs whose payload would carry into the sign."""
    step = 2 ** (13 if dtype == np.float16 else 16)
    starts = np.arange(0, 2**32, step, dtype=np.uint32)[:, None]
    values = (starts + np.uint32([1, step // 2 - 1, step // 2, step // 2 + 1, step - 1])).view("f4")
    zero, expected = np.array(-0.0, dtype), cast(values, dtype)
    assert_bitwise_equal(fastact.hardtanh(zero, -np.inf, np.inf, bias=values), expected)
    strided = np.empty((len(values), 10), dtype)[:, ::2]
    assert_bitwise_equal(fastact.hardtanh(zero, -np.inf, np.inf, strided, bias=values), expected)
