import numpy as np
import pytest

import fastact
from tests.support import assert_bitwise_equal, make_normal_array
from tools.cython_client import build_extension

SOURCE = """
from cython cimport floating
cimport fastact

def silu(const floating[:] x, floating[:] out):
    with nogil:
        fastact.silu(x, out)

def gelu_grad(float[::1] x, float[::1] out):
    with nogil:
        fastact.gelu_grad[float](x, out)

def delu_backward(const floating[:] x, const floating[:] dy, floating[:] out, double b):
    with nogil:
        fastact.delu_backward(x, dy, out, 0.5, b, 1.0)

def softmax(const floating[:, :, :] x, floating[:, :, :] out):
    with nogil:
        fastact.softmax(x, out, 0.5)

def logsumexp(const floating[:, :, :] x, floating[:, :, :] y, floating[:, :, :] dx):
    cdef const floating[:, :, :] dy = y
    with nogil:
        fastact.logsumexp(x, y, 1.0)
        fastact.logsumexp_backward(x, dy, dx, 1.0)

def logaddexp(const floating[:] x1, const floating[:] x2, floating[:] out):
    with nogil:
        fastact.logaddexp(x1, x2, out)

def layer_norm(
    const floating[:, :, :] x, floating[:, :, :] out, const floating[:] w, const floating[:] b
):
    with nogil:
        fastact.layer_norm(x, out, w, b, 0.5)

def rms_norm_backward(const floating[:, :, :] x, const floating[:, :, :] dy, floating[:, :, :] out):
    with nogil:
        fastact.rms_norm_backward[floating](x, dy, out, None, 0.5)
"""


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    return build_extension("client", SOURCE, tmp_path_factory.mktemp("client"))


def test_cimported_functions_match_python_api(client):
    for dtype in (np.float32, np.float64):
        x, out = make_normal_array(600, dtype), np.empty(300, dtype)
        client.silu(x[::2], out)
        assert_bitwise_equal(out, fastact.silu(x[::2]))
        client.delu_backward(x[:300], x[300:], out, 3.0)
        assert_bitwise_equal(out, fastact.delu.backward(x[:300], x[300:], 0.5, 3.0, 1.0))
        expected = fastact.silu(x[:-1])
        client.silu(x[:-1], x[1:])
        assert_bitwise_equal(x[1:], expected)

        rows = make_normal_array((3, 40, 5), dtype)
        y, dx = np.empty((3, 1, 5), dtype), np.empty_like(rows)
        client.logsumexp(rows, y, dx)
        assert_bitwise_equal(y, fastact.logsumexp(rows, 1, keepdims=True))
        assert_bitwise_equal(dx, fastact.logsumexp.backward(rows, y, 1, keepdims=True))
        expected = fastact.softmax(rows[::-1], 1, scale=0.5)
        client.softmax(rows[::-1], rows)
        assert_bitwise_equal(rows, expected)

    x, out = make_normal_array(9), np.ones(9, np.float32)
    with pytest.raises(ValueError, match=r"out must have shape \(9,\)"):
        client.silu(x, out[1:])
    with pytest.raises(ValueError, match="b must be"):
        client.delu_backward(x, x, out, 0.0)
    assert (out == 1).all()
    client.gelu_grad(x, out)
    assert_bitwise_equal(out, fastact.gelu.grad(x))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_cimported_norms_and_logaddexp_match_python_api(client, dtype):
    x, dy = make_normal_array((2, 3, 40, 5), dtype)
    out, (weight, bias) = np.empty_like(x), make_normal_array((2, 40), dtype, seed=1)
    client.rms_norm_backward(x, dy, out)
    assert_bitwise_equal(out, fastact.rms_norm.backward(x, dy, axis=1, eps=0.5))
    client.logaddexp(weight, bias, out[0, :, 0])
    assert_bitwise_equal(out[0, :, 0], fastact.logaddexp(weight, bias))
    out[0, :, 0] = weight  # weight aliases out, so the call overwrites it
    client.layer_norm(x, out, out[0, :, 0], bias)
    assert_bitwise_equal(
        out, fastact.layer_norm(x, weight[:, None], bias[:, None], axis=1, eps=0.5)
    )
    with pytest.raises(ValueError, match=r"bias must have shape \(40,\)"):
        client.layer_norm(x, out, weight, bias[1:])
