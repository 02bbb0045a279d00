"""The activations as NumPy expressions and ONNX graphs.

The NumPy implementations take two preallocated buffers, y for the result and t for temporaries, and
minimize the number of passes.
"""

import math
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from numpy import add, divide, exp, multiply, negative, subtract, tanh

from bench.cases import EPS, SOFTMAX_AXES, SOFTMAX_SCALE, BenchmarkCase
from tools.ulp import Array

SQRT_2_OVER_PI, GELU_CUBIC_COEFFICIENT = math.sqrt(2 / math.pi), 0.044715


@cache
def import_scipy_special() -> Any:
    return import_module("scipy.special")


def one_plus_exp_neg(x: Array, y: Array) -> Any:
    return add(exp(negative(x, y), y), 1, y)


def gelu_tanh_gate(x: Array, y: Array) -> Any:
    inner = multiply(
        add(
            multiply(multiply(x, x, y), SQRT_2_OVER_PI * GELU_CUBIC_COEFFICIENT, y),
            SQRT_2_OVER_PI,
            y,
        ),
        x,
        y,
    )
    return multiply(add(tanh(inner, y), 1, y), 0.5, y)


def softmax(x: Array, y: Array, t: Array) -> Any:
    exp(subtract(x, np.maximum.reduce(x, -1, keepdims=True), y), y)
    return divide(y, add.reduce(y, -1, keepdims=True), y)


def elu(x: Array, y: Array, t: Array) -> Any:
    return np.maximum(np.expm1(np.minimum(x, 0, out=y), y), x, out=y)


def hardswish(x: Array, y: Array, t: Array) -> Any:
    return multiply(add(multiply(x, 1 / 6, y), 0.5, y).clip(0, 1, y), x, y)


def silu_backward(x: Array, dy: Array, y: Array, t: Array) -> Any:
    s = np.reciprocal(one_plus_exp_neg(x, t), t)
    return multiply(multiply(add(multiply(subtract(1, s, y), x, y), 1, y), s, y), dy, y)


def gelu_tanh_backward(x: Array, dy: Array, y: Array, t: Array) -> Any:
    s = gelu_tanh_gate(x, t)
    return (
        dy
        * s
        * (
            1
            + x
            * (1 - s)
            * (2 * SQRT_2_OVER_PI + 6 * SQRT_2_OVER_PI * GELU_CUBIC_COEFFICIENT * x * x)
        )
    )


def mish_backward(x: Array, dy: Array, y: Array, t: Array) -> Any:
    e = exp(x, t)
    w = tanh(np.log1p(e, y), y)
    return dy * (w + x * (1 - w * w) * e / (1 + e))


def sparsemax(x: Array, y: Array, t: Array) -> Any:
    cumulative_sums = np.cumsum(np.sort(x)[..., ::-1], -1, out=t)
    thresholds = divide(
        subtract(cumulative_sums, 1, t), np.arange(1, x.shape[-1] + 1, dtype=x.dtype), t
    )
    return np.maximum(subtract(x, thresholds.max(-1, keepdims=True), y), 0, out=y)


ImplementationTable = dict[str, list[Callable[..., Any]]]
NUMPY_FORWARD: ImplementationTable = {
    "silu": [lambda x, y, t: divide(x, one_plus_exp_neg(x, y), y)],
    "sigmoid": [
        lambda x, y, t: np.reciprocal(one_plus_exp_neg(x, y), y),
        lambda x, y, t: import_scipy_special().expit(x, y),
    ],
    "tanh": [lambda x, y, t: tanh(x, y)],
    "gelu": [lambda x, y, t: multiply(import_scipy_special().ndtr(x, y), x, y)],
    "gelu_tanh": [lambda x, y, t: multiply(gelu_tanh_gate(x, y), x, y)],
    "softplus": [lambda x, y, t: np.log1p(exp(x, y), y)],
    "mish": [lambda x, y, t: multiply(tanh(np.log1p(exp(x, y), y), y), x, y)],
    "elu": [elu],
    "softmax": [softmax],
    "relu": [lambda x, y, t: np.maximum(x, 0, out=y)],
    "hardswish": [hardswish],
    "identity": [lambda x, y, t: np.positive(x, y)],
    "exp": [lambda x, y, t: exp(x, y)],
    "logit": [
        lambda x, y, t: import_scipy_special().logit(x, y),
        lambda x, y, t: np.log(divide(x, subtract(1, x, y), y), y),
    ],
    "logaddexp": [lambda x, other, y, t: np.logaddexp(x, other, y)],
    "logsumexp_b": [lambda x, b, y, t: import_scipy_special().logsumexp(x, -1, b)],
    "sparsemax": [sparsemax],
}
NUMPY_BACKWARD: ImplementationTable = {
    "silu": [silu_backward],
    "gelu_tanh": [gelu_tanh_backward],
    "softplus": [lambda x, dy, y, t: divide(dy, one_plus_exp_neg(x, y), y)],
    "mish": [mish_backward],
}

ONNX_INPUT_NAMES = ["x", "other", "third", "fourth"]
SWIGLU_GRAPH = "s = Sigmoid(g) a = Mul(g, s) y = Mul(a, u)"
RMS_NORM_GRAPH = f"""a = Constant<value=int64[1]{{-1}}>() two = Constant<value=float{{2}}>()
    e = Constant<value=float{{{EPS:f}}}>() q = Pow(z, two) m = ReduceMean(q, a) v = Add(m, e)
    r = Sqrt(v) n = Div(z, r) y = Mul(n, other)"""
STANDARD_GRAPHS = {
    "layer_norm": f"y = LayerNormalization<epsilon={EPS:f}>(x, other, third)",
    "layer_norm_residual": f"""z = Add(x, fourth)
        y = LayerNormalization<epsilon={EPS:f}>(z, other, third)""",
    "rms_norm": f"z = Identity(x) {RMS_NORM_GRAPH}",
    "rms_norm_residual": f"z = Add(x, third) {RMS_NORM_GRAPH}",
    "exp": "y = Exp(x)",
    "silu": "s = Sigmoid(x) y = Mul(x, s)",
    "swish": "s = Sigmoid(x) y = Mul(x, s)",
    "sigmoid": "y = Sigmoid(x)",
    "tanh": "y = Tanh(x)",
    "gelu": "y = Gelu(x)",
    "gelu_tanh": 'y = Gelu<approximate="tanh">(x)',
    "gelu_sigmoid": "c = Constant<value=float{1.702}>() z = Mul(x, c) s = Sigmoid(z) y = Mul(x, s)",
    "softplus": "y = Softplus(x)",
    "logsigmoid": "n = Neg(x) s = Softplus(n) y = Neg(s)",
    "mish": "y = Mish(x)",
    "elu": "y = Elu(x)",
    "celu": "y = Celu(x)",
    "selu": "y = Selu(x)",
    "softsign": "y = Softsign(x)",
    "tanhshrink": "t = Tanh(x) y = Sub(x, t)",
    "relu": "y = Relu(x)",
    "leaky_relu": "y = LeakyRelu(x)",
    "hardsigmoid": "y = HardSigmoid<alpha=0.16666667>(x)",
    "hardswish": "y = HardSwish(x)",
    "relu6": "l = Constant<value=float{0}>() h = Constant<value=float{6}>() y = Clip(x, l, h)",
    "hardtanh": "l = Constant<value=float{-1}>() h = Constant<value=float{1}>() y = Clip(x, l, h)",
    "softmax": "y = Softmax(x)",
    **{name: f"y = Softmax<axis={axis}>(x)" for name, axis in SOFTMAX_AXES.items()},
    "log_softmax": "y = LogSoftmax(x)",
    "logsumexp": "a = Constant<value=int64[1]{-1}>() y = ReduceLogSumExp<keepdims=0>(x, a)",
    "masked_softmax": f"""c = Constant<value=float{{{SOFTMAX_SCALE}}}>() s = Mul(x, c)
        z = Add(s, other) y = Softmax(z)""",
    "gelu_bias": "z = Add(x, other) y = Gelu(z)",
    "swiglu_views": f"g, u = Split<axis=1, num_outputs=2>(x) {SWIGLU_GRAPH}",
    "swiglu_interleaved": f"""zero = Constant<value=int64[1]{{0}}>()
        one = Constant<value=int64[1]{{1}}>() two = Constant<value=int64[1]{{2}}>()
        end = Constant<value=int64[1]{{{2**31}}}>()
        g = Slice(x, zero, end, one, two) u = Slice(x, one, end, one, two) {SWIGLU_GRAPH}""",
}
ONNX_RUNTIME_GRAPHS = {
    "rms_norm": f"y = SimplifiedLayerNormalization<epsilon={EPS:f}>(x, other)",
    "layer_norm_residual": f"""y = com.microsoft.SkipLayerNormalization<epsilon={EPS:f}>(
        x, fourth, other, third)""",
    "rms_norm_residual": f"""y = com.microsoft.SkipSimplifiedLayerNormalization<epsilon={EPS:f}>(
        x, third, other)""",
}


def build_onnx_model(
    case: BenchmarkCase, inputs: list[Array], graphs: dict[str, str]
) -> bytes | None:
    import onnx.parser

    if case.backward or case.baseline_function not in graphs:
        return None
    element_type = {"float32": "float", "float64": "double"}.get(case.dtype, case.dtype)
    arguments = ", ".join(
        f"{element_type}{list(array.shape)} {name}"
        for name, array in zip(ONNX_INPUT_NAMES, inputs, strict=False)
    )
    result = f"{element_type}{list(case.get_result_shape())} y"
    text = f"""<ir_version: 10, opset_import: ["": 22, "com.microsoft": 1]>
        graph ({arguments}) => ({result}) {{ {graphs[case.baseline_function]} }}"""
    model: bytes = onnx.parser.parse_model(text).SerializeToString()
    return model
