"""The benchmark cases as LiteRT models, which its XNNPACK delegate runs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from bench.cases import SOFTMAX_AXES, SOFTMAX_SCALE, BenchmarkCase
from tools.ulp import Array


class Graph:
    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype = dtype
        self.subgraph = schema.SubGraphT(tensors=[], operators=[])
        self.model = schema.ModelT(
            version=3, operatorCodes=[], subgraphs=[self.subgraph], buffers=[schema.BufferT()]
        )

    def add_tensor(self, shape: tuple[int, ...], dtype: Any = None, buffer: int = 0) -> Node:
        tensor_type = getattr(schema.TensorType, np.dtype(dtype or self.dtype).name.upper())
        self.subgraph.tensors.append(
            schema.TensorT(shape=list(shape), type=tensor_type, buffer=buffer)
        )
        return Node(self, len(self.subgraph.tensors) - 1, shape)

    def add_constant(self, value: Any) -> Node:
        """A list `value` holds int32 indices, and a scalar is converted to the graph's dtype."""
        array = np.array(value, np.int32 if isinstance(value, list) else self.dtype)
        self.model.buffers.append(schema.BufferT(data=array.reshape(-1).view(np.uint8)))
        return self.add_tensor(array.shape, array.dtype, len(self.model.buffers) - 1)

    def serialize_model(self, inputs: list[Node], output: Node) -> bytes:
        self.subgraph.inputs, self.subgraph.outputs = (
            [node.index for node in inputs],
            [output.index],
        )
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())


OPTIONS_CLASS_PREFIXES = {
    **{name.upper(): name for name in ("Add", "Sub", "Mul", "Div", "Gelu", "Softmax")},
    **dict.fromkeys(["SUM", "REDUCE_MAX"], "Reducer"),
    "LEAKY_RELU": "LeakyRelu",
    "STRIDED_SLICE": "StridedSlice",
}


@dataclass
class Node:
    graph: Graph
    index: int
    shape: tuple[int, ...]

    def apply_op(
        self, name: str, *operands: Any, shape: tuple[int, ...] = (), **options: Any
    ) -> Node:
        graph, opcode = self.graph, getattr(schema.BuiltinOperator, name)
        inputs = [
            self,
            *(
                operand if isinstance(operand, Node) else graph.add_constant(operand)
                for operand in operands
            ),
        ]
        result = graph.add_tensor(shape or self.shape)
        operator = schema.OperatorT(
            len(graph.model.operatorCodes), [node.index for node in inputs], [result.index]
        )
        if prefix := OPTIONS_CLASS_PREFIXES.get(name):
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{prefix}Options")
            operator.builtinOptions = getattr(schema, f"{prefix}OptionsT")(**options)
        graph.model.operatorCodes.append(schema.OperatorCodeT(min(opcode, 127), builtinCode=opcode))
        graph.subgraph.operators.append(operator)
        return result

    def __add__(self, other: Node | float) -> Node:
        return self.apply_op("ADD", other)

    def __sub__(self, other: Node | float) -> Node:
        return self.apply_op("SUB", other)

    def __mul__(self, other: Node | float) -> Node:
        return self.apply_op("MUL", other)

    def __truediv__(self, other: Node | float) -> Node:
        return self.apply_op("DIV", other)

    def slice_columns(self, start: int, stop: int, step: int = 1) -> Node:
        shape = self.shape[0], len(range(start, stop, step))
        return self.apply_op("STRIDED_SLICE", [0, start], [shape[0], stop], [1, step], shape=shape)

    def swap_with_last_axis(self, axis: int) -> Node:
        permutation = list(range(len(self.shape)))
        permutation[axis], permutation[-1] = permutation[-1], permutation[axis]
        return self.apply_op(
            "TRANSPOSE", permutation, shape=tuple(self.shape[d] for d in permutation)
        )

    def reduce_last_axis(self, name: str) -> Node:
        return self.apply_op(
            name, [len(self.shape) - 1], shape=(*self.shape[:-1], 1), keepDims=True
        )


def sigmoid(x: Node) -> Node:
    return x.apply_op("LOGISTIC")


def silu(x: Node) -> Node:
    return x * sigmoid(x)


def softplus(x: Node) -> Node:
    return (x.apply_op("EXP") + 1).apply_op("LOG")


def softmax(x: Node) -> Node:
    return x.apply_op("SOFTMAX", beta=1.0)


def logsumexp(x: Node) -> Node:
    row_max = x.reduce_last_axis("REDUCE_MAX")
    return (x - row_max).apply_op("EXP").reduce_last_axis("SUM").apply_op("LOG") + row_max


def silu_backward(x: Node, dy: Node) -> Node:
    s = sigmoid(x)
    return (x - x * s + 1) * s * dy


def mish_backward(x: Node, dy: Node) -> Node:
    w = softplus(x).apply_op("TANH")
    return (w - silu(x) * (w * w - 1)) * dy


def masked_softmax(x: Node, additive_mask: Node) -> Node:
    return softmax(x * SOFTMAX_SCALE + additive_mask)


def make_softmax_for_axis(axis: int) -> Callable[[Node], Node]:
    return lambda x: softmax(x.swap_with_last_axis(axis)).swap_with_last_axis(axis)


FORWARD: dict[str, Callable[..., Node]] = {
    "sigmoid": sigmoid,
    "silu": silu,
    "swish": silu,
    "tanh": lambda x: x.apply_op("TANH"),
    "exp": lambda x: x.apply_op("EXP"),
    "gelu": lambda x: x.apply_op("GELU"),
    "gelu_tanh": lambda x: x.apply_op("GELU", approximate=True),
    "gelu_sigmoid": lambda x: x * sigmoid(x * 1.702),
    "softplus": softplus,
    "logsigmoid": lambda x: sigmoid(x).apply_op("LOG"),
    "mish": lambda x: x * softplus(x).apply_op("TANH"),
    "elu": lambda x: x.apply_op("ELU"),
    "celu": lambda x: x.apply_op("ELU"),
    "selu": lambda x: x.apply_op("ELU").apply_op("LEAKY_RELU", alpha=1.6732632) * 1.0507010,
    "relu": lambda x: x.apply_op("RELU"),
    "relu2": lambda x: x.apply_op("RELU").apply_op("SQUARE"),
    "relu6": lambda x: x.apply_op("RELU6"),
    "hardtanh": lambda x: x.apply_op("RELU_N1_TO_1"),
    "shifted_relu": lambda x: x.apply_op("MAXIMUM", -1),
    "leaky_relu": lambda x: x.apply_op("LEAKY_RELU", alpha=0.01),
    "prelu": lambda x: x.apply_op("LEAKY_RELU", alpha=0.25),
    "hardswish": lambda x: x.apply_op("HARD_SWISH"),
    "hardsigmoid": lambda x: (x + 3).apply_op("RELU6") * (1 / 6),
    "softshrink": lambda x: x - x.apply_op("MAXIMUM", -0.5).apply_op("MINIMUM", 0.5),
    "softsign": lambda x: x / (x.apply_op("ABS") + 1),
    "tanhshrink": lambda x: x - x.apply_op("TANH"),
    "squareplus": lambda x: ((x.apply_op("SQUARE") + 4).apply_op("SQRT") + x) * 0.5,
    "softplus_approx": lambda x: x / ((x * (-1 / math.log(2))).apply_op("EXP") - 1).apply_op("NEG"),
    "softmax": softmax,
    "log_softmax": lambda x: x - logsumexp(x),
    "logsumexp": logsumexp,
    **{name: make_softmax_for_axis(axis) for name, axis in SOFTMAX_AXES.items()},
    "masked_softmax": masked_softmax,
    "gelu_bias": lambda x, bias: (x + bias).apply_op("GELU"),
    "swiglu_views": lambda x: (
        silu(x.slice_columns(0, n := x.shape[1] // 2)) * x.slice_columns(n, 2 * n)
    ),
    "swiglu_interleaved": lambda x: (
        silu(x.slice_columns(0, n := x.shape[1], 2)) * x.slice_columns(1, n, 2)
    ),
}
BACKWARD: dict[str, Callable[..., Node]] = {
    "silu": silu_backward,
    "softplus": lambda x, dy: sigmoid(x) * dy,
    "mish": mish_backward,
}


def build_litert_model(case: BenchmarkCase, inputs: list[Array]) -> bytes | None:
    formula = (BACKWARD if case.backward else FORWARD).get(case.baseline_function)
    if formula is None:
        return None
    graph = Graph(inputs[0].dtype)
    nodes = [graph.add_tensor(array.shape) for array in inputs]
    return graph.serialize_model(nodes, formula(*nodes))
