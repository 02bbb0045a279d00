"""The fastest implementations of each benchmark case, in fastact and in each baseline library.

An implementation is a callable that takes no arguments and returns the result.
"""

import contextlib
import importlib.util
import math
import os
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

import fastact
from bench.cases import EPS, NORMS, SOFTMAX_AXES, SOFTMAX_SCALE, BenchmarkCase, make_causal_mask
from bench.formulas import (
    NUMPY_BACKWARD,
    NUMPY_FORWARD,
    ONNX_INPUT_NAMES,
    ONNX_RUNTIME_GRAPHS,
    STANDARD_GRAPHS,
    build_onnx_model,
)
from fastact._specs import ACTIVATIONS
from tools.ulp import Array, get_default_parameters

Implementation = Callable[[], Any]
ImplementationGenerator = Callable[[BenchmarkCase, list[Array]], Iterator[Implementation]]
THREAD_COUNT = int(os.environ.get("FASTACT_NUM_THREADS", "1"))


def allocate_buffer(x: Array, shape: tuple[int, ...]) -> Array:
    """Returns a 64-byte-aligned array offset by half a page from `x`, like fastact's results."""
    memory = np.empty(math.prod(shape) * x.itemsize + 4096, np.uint8)
    byte_offset = (x.ctypes.data // 64 * 64 + 2048 - memory.ctypes.data) % 4096
    return np.ndarray(shape, x.dtype, memory, byte_offset)


def generate_fastact_calls(case: BenchmarkCase, operands: list[Array]) -> Iterator[Implementation]:
    """Calls without `out`, so the time includes allocating the result."""
    name, x, last_operand, half_length = (
        case.function,
        operands[0],
        operands[-1],
        case.shape[-1] // 2,
    )
    if name in NORMS:
        norm = fastact.get(name.removesuffix("_residual"))
        if name.endswith("residual"):
            yield partial(norm, *operands[:-1], eps=EPS, residual=last_operand)
        else:
            yield partial(norm.backward if case.backward else norm, *operands, eps=EPS)
    elif case.backward:
        yield partial(fastact.get(name).backward, x, last_operand)
    elif name.startswith("masked_softmax"):
        yield lambda: fastact.softmax(x, scale=SOFTMAX_SCALE, mask=last_operand)
    elif name in SOFTMAX_AXES:
        yield partial(fastact.softmax, x, SOFTMAX_AXES[name])
    else:
        fused_calls: dict[str, Implementation] = {
            "swiglu_views": partial(fastact.swiglu, x[:, :half_length], x[:, half_length:]),
            "swiglu_interleaved": partial(fastact.swiglu, x[:, ::2], x[:, 1::2]),
            "gelu_bias": lambda: fastact.gelu(x, bias=last_operand),
            "causal_softmax": lambda: fastact.softmax(x, scale=SOFTMAX_SCALE, causal=True),
            "logsumexp": partial(fastact.logsumexp, x, -1),
            "logsumexp_b": partial(fastact.logsumexp, x, -1, b=last_operand),
            "logaddexp": partial(fastact.logaddexp, x, last_operand),
        }
        needs_parameters = name in ACTIVATIONS and None in ACTIVATIONS[name]["parameters"].values()
        required_parameters = get_default_parameters(name) if needs_parameters else []
        yield fused_calls.get(name) or partial(fastact.get(name), x, *required_parameters)


def generate_numpy_calls(case: BenchmarkCase, operands: list[Array]) -> Iterator[Implementation]:
    table = NUMPY_BACKWARD if case.backward else NUMPY_FORWARD
    if (case.function, case.dtype) == ("softmax", "bfloat16"):
        return  # NumPy's bfloat16 sum has a 7% error
    buffers = [allocate_buffer(operands[0], case.shape) for _ in range(2)]
    for formula in table.get(case.baseline_function, []):
        yield partial(formula, *operands, *buffers)


def generate_torch_norm_calls(case: BenchmarkCase, tensors: list[Any]) -> Iterator[Implementation]:
    import torch

    x, *other_operands = tensors
    normalized_shape, out = case.shape[-1:], torch.empty_like(x)
    norm = getattr(torch, case.function.removesuffix("_residual"))
    if case.backward:  # PyTorch reuses the forward pass's moments; fastact recomputes them
        dy, weight = other_operands
        moments = torch.native_layer_norm(x, normalized_shape, weight, None, EPS)[1:]
        backward = torch.ops.aten.native_layer_norm_backward.default
        yield lambda: backward(
            dy, x, normalized_shape, *moments, weight, None, [True, False, False]
        )[0]
    elif case.function.endswith("residual"):
        *parameters, residual = other_operands
        yield lambda: norm(torch.add(x, residual, out=out), normalized_shape, *parameters, EPS)
    else:
        yield partial(norm, x, normalized_shape, *other_operands, EPS)


def generate_torch_calls(case: BenchmarkCase, operands: list[Array]) -> Iterator[Implementation]:
    import torch

    torch.set_num_threads(THREAD_COUNT)
    nn, functional, name = torch._C._nn, torch.nn.functional, case.baseline_function
    dtype = getattr(torch, case.dtype)
    tensors = [torch.tensor(a.astype(float)).to(dtype) for a in case.make_graph_inputs(operands)]
    x, last_operand, half_length = tensors[0], tensors[-1], case.shape[-1] // 2
    out = torch.empty_like(x)
    if name in NORMS:
        yield from generate_torch_norm_calls(case, tensors)
        return
    if case.backward:
        operator = getattr(torch.ops.aten, f"{name.removesuffix('_tanh')}_backward")
        options_by_name: dict[str, dict[str, Any]] = {
            "gelu_tanh": {"approximate": "tanh"},
            "softplus": {"beta": 1, "threshold": 20},
        }
        options = options_by_name.get(name, {})
        yield partial(operator.default, last_operand, x, **options)
        if "grad_input" in operator.overloads():
            yield partial(operator.grad_input, last_operand, x, **options, grad_input=out)
        return
    if name.startswith("swiglu"):
        gate, up = (
            (x[:, :half_length], x[:, half_length:])
            if name == "swiglu_views"
            else (x[:, ::2], x[:, 1::2])
        )
        gated_out = torch.empty(gate.shape)
        yield lambda: nn.silu(gate, out=gated_out).mul_(up)
        return
    if name == "masked_softmax":
        yield lambda: torch.softmax(
            torch.add(last_operand, x, alpha=SOFTMAX_SCALE, out=out), -1, out=out
        )
        return
    functions_with_out: dict[str, Any] = {
        "silu": nn.silu,
        "swish": nn.silu,
        "sigmoid": torch.sigmoid,
        "tanh": torch.tanh,
        "exp": torch.exp,
        "logit": torch.logit,
        "logaddexp": partial(torch.logaddexp, other=last_operand),
        "gelu": nn.gelu,
        "gelu_tanh": partial(nn.gelu, approximate="tanh"),
        "softplus": nn.softplus,
        "mish": nn.mish,
        "elu": nn.elu,
        "relu": partial(torch.clamp_min, min=0),
        "relu6": partial(nn.hardtanh, min_val=0, max_val=6),
        "shifted_relu": partial(torch.clamp_min, min=-1),
        "leaky_relu": nn.leaky_relu,
        "threshold": partial(torch.threshold, threshold=0.5, value=-1),
        "hardtanh": nn.hardtanh,
        "hardsigmoid": nn.hardsigmoid,
        "hardswish": nn.hardswish,
        "hardshrink": torch.hardshrink,
        "softshrink": nn.softshrink,
        "logsigmoid": nn.log_sigmoid,
        "softmax": partial(torch.softmax, dim=-1),
        "log_softmax": partial(torch.log_softmax, dim=-1),
        **{key: partial(torch.softmax, dim=axis) for key, axis in SOFTMAX_AXES.items()},
    }
    composite_calls: dict[str, Implementation] = {
        "relu2": lambda: torch.clamp_min(x, 0, out=out).square_(),
        "prelu": partial(torch.prelu, x, torch.tensor([0.25], dtype=dtype)),
        "gelu_sigmoid": lambda: torch.mul(x, 1.702, out=out).sigmoid_().mul_(x),
        "gelu_bias": lambda: nn.gelu_(torch.add(x, last_operand, out=out)),
        "logsumexp": partial(torch.logsumexp, x, -1),
        "logsumexp_b": lambda: torch.logsumexp(torch.log(last_operand, out=out).add_(x), -1),
        "identity": partial(out.copy_, x),
        "softcap": lambda: torch.mul(x, 1 / 30, out=out).tanh_().mul_(30),
        "hardmish": lambda: torch.add(x, 2, out=out).clamp_(0, 2).mul_(x).mul_(0.5),
        "sqrtsoftplus": lambda: nn.softplus(x, out=out).sqrt_(),
    }
    if name in functions_with_out:
        yield partial(functions_with_out[name], x)
        yield partial(functions_with_out[name], x, out=out)
    elif name in composite_calls:
        yield composite_calls[name]
    elif hasattr(functional, name):
        yield partial(getattr(functional, name), x)


def generate_jax_calls(case: BenchmarkCase, operands: list[Array]) -> Iterator[Implementation]:
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_cpu_enable_async_dispatch", False)
    nn, name, half_length = jax.nn, case.function, case.shape[-1] // 2

    def rms_norm(x: Any, weight: Any) -> Any:
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + EPS) * weight

    def layer_norm(x: Any, weight: Any, bias: Any = 0) -> Any:
        return nn.standardize(x, epsilon=EPS) * weight + bias

    functions: dict[str, Any] = {
        "layer_norm": layer_norm,
        "rms_norm": rms_norm,
        "layer_norm_residual": lambda x, weight, bias, residual: layer_norm(
            x + residual, weight, bias
        ),
        "rms_norm_residual": lambda x, weight, residual: rms_norm(x + residual, weight),
        "exp": jnp.exp,
        "logit": jax.scipy.special.logit,
        "logaddexp": jnp.logaddexp,
        "logsumexp_b": lambda x, b: nn.logsumexp(x, -1, b),
        "softcap": lambda x: 30 * jnp.tanh(x / 30),
        "hardmish": lambda x: x / 2 * jnp.clip(x + 2, 0, 2),
        "sqrtsoftplus": lambda x: jnp.sqrt(nn.softplus(x)),
        "xielu": lambda x: x / 2 + 0.8 * jnp.where(x > 0, x * x, jnp.expm1(x) - x),
        "gelu": partial(nn.gelu, approximate=False),
        "gelu_poly": partial(nn.gelu, approximate=False),
        "gelu_tanh": nn.gelu,
        "gelu_sigmoid": lambda x: x * nn.sigmoid(1.702 * x),
        "hardswish": nn.hard_swish,
        "hardsigmoid": nn.hard_sigmoid,
        "hardtanh": nn.hard_tanh,
        "logsigmoid": nn.log_sigmoid,
        "softsign": nn.soft_sign,
        "tanhshrink": lambda x: x - jnp.tanh(x),
        "softplus_approx": lambda x: x / (1 - jnp.exp(x * (-1 / math.log(2)))),
        "delu": lambda x: jnp.where(x > 1.25643, x, jnp.expm1(x) / 2),
        "swiglu_views": lambda x: nn.silu(x[:, :half_length]) * x[:, half_length:],
        "swiglu_interleaved": lambda x: nn.silu(x[:, ::2]) * x[:, 1::2],
        "gelu_bias": lambda x, bias: nn.gelu(x + bias, approximate=False),
        "masked_softmax": lambda x, mask: nn.softmax(jnp.where(mask, x * SOFTMAX_SCALE, -jnp.inf)),
        "masked_softmax_additive": lambda x, mask: nn.softmax(x * SOFTMAX_SCALE + mask),
        "causal_softmax": lambda x: nn.softmax(
            jnp.where(make_causal_mask(case.shape), x * SOFTMAX_SCALE, -jnp.inf)
        ),
        "logsumexp": partial(nn.logsumexp, axis=-1),
        **{key: partial(nn.softmax, axis=axis) for key, axis in SOFTMAX_AXES.items()},
    }
    forward = functions.get(name.removesuffix("_int64")) or getattr(nn, name, None)
    if forward is None:
        return
    jax.config.update("jax_enable_x64", case.dtype == "float64")

    def backward(x: Any, dy: Any, *parameters: Any) -> Any:
        return jax.vjp(lambda x: forward(x, *parameters), x)[1](dy)[0]

    function = backward if case.backward else forward
    compiled, arrays = jax.jit(function), [jnp.array(a) for a in operands]
    yield lambda: compiled(*arrays).block_until_ready()
    if case.baseline_function == "masked_softmax":
        compiled_additive = jax.jit(functions["masked_softmax_additive"])
        inputs = [jnp.array(a) for a in case.make_graph_inputs(operands)]
        yield lambda: compiled_additive(*inputs).block_until_ready()


def generate_onnxruntime_calls(
    case: BenchmarkCase, operands: list[Array]
) -> Iterator[Implementation]:
    import onnxruntime as ort
    from onnxruntime.capi import onnxruntime_pybind11_state as errors

    inputs = case.make_graph_inputs(operands)
    model = build_onnx_model(case, inputs, STANDARD_GRAPHS | ONNX_RUNTIME_GRAPHS)
    if model is None or case.dtype == "bfloat16":
        return
    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREAD_COUNT, 4
    with contextlib.suppress(errors.NotImplemented):  # an operator does not support this dtype
        session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        binding, out = session.io_binding(), allocate_buffer(inputs[0], case.get_result_shape())
        for name, array in zip(ONNX_INPUT_NAMES, inputs, strict=False):
            binding.bind_cpu_input(name, array)
        binding.bind_output("y", "cpu", 0, out.dtype, out.shape, out.ctypes.data)
        # The binding does not keep its inputs alive.
        yield lambda: (session.run_with_iobinding(binding), inputs, out)[2]


@cache
def get_openvino_core() -> Any:
    import openvino

    return openvino.Core()


def generate_openvino_calls(case: BenchmarkCase, operands: list[Array]) -> Iterator[Implementation]:
    import openvino

    inputs = case.make_graph_inputs(operands)
    # OpenVINO would compute float64 in float32.
    if (
        model := build_onnx_model(case, inputs, STANDARD_GRAPHS)
    ) is None or case.dtype == "float64":
        return
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": THREAD_COUNT}
    compiled = get_openvino_core().compile_model(
        get_openvino_core().read_model(model), "CPU", settings
    )
    request, out = (
        compiled.create_infer_request(),
        allocate_buffer(inputs[0], case.get_result_shape()),
    )
    for array, port in zip([*inputs, out], [*compiled.inputs, compiled.output()], strict=True):
        storage = array.view(np.float16) if array.itemsize == 2 else array
        request.set_tensor(port, openvino.Tensor(storage, port.shape, port.element_type))
    yield lambda: (request.infer(share_outputs=True), inputs, out)[2]


def generate_litert_calls(case: BenchmarkCase, operands: list[Array]) -> Iterator[Implementation]:
    from ai_edge_litert.interpreter import Interpreter

    from bench.litert import build_litert_model

    inputs = case.make_graph_inputs(operands)
    if (model := build_litert_model(case, inputs)) is None:
        return
    try:
        interpreter = Interpreter(model_content=model, num_threads=THREAD_COUNT)
        interpreter.allocate_tensors()
        for index, array in enumerate(inputs):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
    except RuntimeError, ValueError:
        if case.dtype == "float32":
            raise
        return  # an operator does not support this dtype
    # invoke() raises while a view of the interpreter's memory exists, so fetch the result later.
    get_result = interpreter.tensor(interpreter.get_output_details()[0]["index"])
    yield lambda: (interpreter.invoke(), get_result)[1]


def convert_to_array(result: Any, dtype: np.dtype[Any]) -> Array:
    if callable(result):
        result = result()
    if type(result).__module__ == "torch":
        result = result.double().numpy()
    return np.asarray(result).astype(dtype)


_BASELINES: dict[str, tuple[ImplementationGenerator, list[str]]] = {
    "NumPy": (generate_numpy_calls, ["scipy"]),
    "PyTorch": (generate_torch_calls, ["torch"]),
    "ONNX Runtime": (generate_onnxruntime_calls, ["onnx", "onnxruntime"]),
    "OpenVINO": (generate_openvino_calls, ["onnx", "openvino"]),
    "JAX": (generate_jax_calls, ["jax"]),
    "LiteRT": (generate_litert_calls, ["ai_edge_litert"]),
}
BASELINE_NAMES = list(_BASELINES)
SKIP_REASONS = {
    name: f"{module} is not installed"
    for name, (_, modules) in _BASELINES.items()
    for module in modules
    if not importlib.util.find_spec(module)
}
if importlib.util.find_spec("openvino_telemetry"):
    SKIP_REASONS["OpenVINO"] = "it would send telemetry; run pip uninstall openvino-telemetry"
if fastact.info()["isa"] == "avx2" and "avx512" in fastact.info()["available_isas"]:
    SKIP_REASONS |= dict.fromkeys(["ONNX Runtime", "LiteRT"], "it cannot be restricted to AVX2")
LIBRARIES: dict[str, ImplementationGenerator] = {
    "fastact": generate_fastact_calls,
    **{
        name: generate_calls
        for name, (generate_calls, _) in _BASELINES.items()
        if name not in SKIP_REASONS
    },
}
