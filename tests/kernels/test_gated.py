"""Tests that the gated units and crelu equal the composition of their elementwise operations."""

import numpy as np
import pytest

import fastact
from tests.support import assert_bitwise_equal, make_normal_array
from tools.ulp import get_compute_dtype

GATED_UNITS = [
    (fastact.swiglu, fastact.swish, ()),
    (fastact.swiglu, fastact.swish, (1.7,)),
    (fastact.geglu, fastact.gelu, ()),
    (fastact.geglu, fastact.gelu, ("tanh",)),
    (fastact.geglu, fastact.gelu, ("sigmoid",)),
    (fastact.geglu, fastact.gelu, ("poly",)),
    (fastact.reglu, fastact.relu, ()),
]


@pytest.mark.parametrize(("gated_unit", "activation", "parameters"), GATED_UNITS, ids=str)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("width", [5, 700])
def test_gated_unit_is_bitwise_equal_to_unfused_operations(
    isa, dtype, gated_unit, activation, parameters, interleaved, width
):
    projection = make_normal_array((7, 2 * width), dtype)
    dy = make_normal_array((7, width), dtype, 1)
    gate, up = (
        (projection[:, ::2], projection[:, 1::2]) if interleaved else np.split(projection, 2, 1)
    )
    upcast_gate, upcast_up, upcast_dy = (
        array.astype(get_compute_dtype(dtype)) for array in (gate, up, dy)
    )
    value = activation(upcast_gate, *parameters)
    derivative = activation.grad(upcast_gate, *parameters)
    assert_bitwise_equal(gated_unit(gate, up, *parameters), (value * upcast_up).astype(dtype))
    expected = np.array([derivative * upcast_up * upcast_dy, value * upcast_dy]).astype(dtype)
    assert_bitwise_equal(gated_unit.backward(gate, up, dy, *parameters), expected)
    gated_unit.backward(gate, up, dy, *parameters, out=(up, gate))
    assert_bitwise_equal([up, gate], expected)


def test_backward_casts_to_out_pair_and_rejects_invalid_pairs():
    x = make_normal_array(9)
    outs = np.empty(9), np.empty(9)
    assert fastact.swiglu.backward(x, x, x, out=outs)[1] is outs[1]
    assert_bitwise_equal(outs, np.float64(fastact.swiglu.backward(x, x, x)))
    with pytest.raises(TypeError, match="pair"):
        fastact.swiglu.backward(x, x, x, out=x)
    for shared_out in (x, outs[0]):
        with pytest.raises(ValueError, match="overlap"):
            fastact.swiglu.backward(x, x, x, out=(shared_out, shared_out))
    first_out = np.ones(9)
    with pytest.raises(ValueError, match="shape"):
        fastact.swiglu.backward(x, x, x, out=(first_out, np.ones(3)))
    assert (first_out == 1).all()


def test_interleaved_out_halves_are_not_rejected_as_overlapping():
    out = np.ndarray((4, 4, 1026), np.float32, np.zeros(400000, "u1"), 0, (12304, 98434, 12))
    x = np.ones(out.shape, np.float32)
    expected = fastact.glu.backward(x, 1.0)
    assert_bitwise_equal(fastact.glu.backward(x, 1.0, out=out), expected)
    fastact.reglu.backward(1.0, x[..., :513], 2.0, out=tuple(np.split(out, 2, -1)))
    assert (out == 2).all()


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_glu_is_bitwise_equal_to_unfused_operations(isa, dtype, axis):
    x = make_normal_array((4, 6, 140), dtype)
    a, b = np.split(x.astype(get_compute_dtype(dtype)), 2, axis)
    dy = make_normal_array(a.shape, dtype, 1)
    upcast_dy = dy.astype(a.dtype)
    assert_bitwise_equal(fastact.glu(x, axis), (a * fastact.sigmoid(b)).astype(dtype))
    expected = np.concatenate(
        [fastact.sigmoid(b) * upcast_dy, fastact.sigmoid.grad(b) * a * upcast_dy], axis
    )
    assert_bitwise_equal(fastact.glu.backward(x, dy, axis), expected.astype(dtype))
    assert fastact.glu.backward(x, dy, axis, out=x) is x
    assert_bitwise_equal(x, expected.astype(dtype))


@pytest.mark.parametrize("axis", [0, -1])
def test_crelu_equals_concatenated_relus(isa, dtype, axis):
    x = make_normal_array((5, 70), dtype)
    x[0, :2] = 0, np.nan
    x_float64 = x.astype(float)
    expected = np.maximum(np.concatenate([x_float64, -x_float64], axis), 0)
    np.testing.assert_array_equal(fastact.crelu(x, axis).astype(float), expected)
    dy = make_normal_array(expected.shape, dtype, 1)
    dy_positive, dy_negative = np.split(dy.astype(float), 2, axis)
    gradient = np.where(
        x_float64 > 0, dy_positive, np.where(x_float64 < 0, -dy_negative, x_float64)
    )
    np.testing.assert_array_equal(fastact.crelu.backward(x, dy, axis).astype(float), gradient)
    out = np.concatenate([x, x], axis)
    fastact.crelu(np.split(out, 2, axis)[0], axis, out)
    np.testing.assert_array_equal(out.astype(float), expected)


def test_invalid_arguments_raise():
    x = make_normal_array((2, 3))
    with pytest.raises(ValueError, match="even length along axis 1"):
        fastact.glu(x)
    with pytest.raises(np.exceptions.AxisError):
        fastact.crelu(x, 2)
    with pytest.raises(ValueError, match="dy with shape"):
        fastact.crelu.backward(x, x)
    with pytest.raises(ValueError, match="up with shape"):
        fastact.swiglu(x, x.T)
    with pytest.raises(ValueError, match="beta"):
        fastact.swiglu(x, x, np.nan)
    with pytest.raises(ValueError, match="approximate"):
        fastact.geglu(x, x, "erf")
