"""Times every function through every interface, on corner-case memory layouts and values."""

import importlib.util
import tracemalloc
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
import pytest

import fastact
from bench import model_activations
from bench.client import LIBM_FORMULAS, build_client
from bench.timing import time_interleaved
from tools.ulp import Array, get_default_parameters, use_backend

ROW_COUNT, COLUMN_COUNT = 128, 512
ROW_FUNCTIONS = ["softmax", "log_softmax", "logsumexp", "sparsemax"]
NORMS = ["layer_norm", "rms_norm"]
Call = Callable[[], object]


def make_normal_array(*shape: int, sigma: float = 1) -> Array:
    return sigma * np.random.default_rng(1).standard_normal(shape, np.float32)


@cache
def get_inputs() -> dict[str, Array]:
    size, x = ROW_COUNT * COLUMN_COUNT, make_normal_array(ROW_COUNT, COLUMN_COUNT)
    underflowing = np.linspace(-103, -88, size, dtype=np.float32).reshape(x.shape)
    underflowing[:, 0] = 0
    inputs = {
        "contiguous": x,
        "odd length": make_normal_array(129, 509),
        "misaligned": np.frombuffer(bytearray(1) + x.tobytes(), x.dtype, size, 1).reshape(x.shape),
        "row-strided": make_normal_array(ROW_COUNT, 2 * COLUMN_COUNT)[:, :COLUMN_COUNT],
        "transposed": make_normal_array(COLUMN_COUNT, ROW_COUNT).T,
        "stride 2": make_normal_array(ROW_COUNT, 2 * COLUMN_COUNT)[:, ::2],
        "row length 10, pitch 16": make_normal_array(size // 10, 16)[:, :10],
        "σ = 10": 10 * x,
        "50% -inf": np.where(x[::-1] > 0, x, -np.inf),
        "subnormal results": underflowing,
    }
    for model in model_activations.get_available_models():
        inputs[f"{model} activations"] = model_activations.load_sample(model).reshape(x.shape)
    return inputs


def copy_with_strides(x: Array) -> Array:
    """Returns a copy of `x` with the same strides and the same address modulo 4."""
    last_byte_offset = sum((n - 1) * stride for n, stride in zip(x.shape, x.strides, strict=True))
    copy = np.ndarray(
        x.shape, x.dtype, np.zeros(last_byte_offset + 64, np.uint8), x.ctypes.data % 4, x.strides
    )
    copy[...] = x
    return copy


def generate_container_calls(
    function: Callable[[Any], object], x: Array
) -> Iterator[tuple[str, Call]]:
    yield "DataFrame", partial(function, pd.DataFrame(x, copy=False))
    if importlib.util.find_spec("torch") and x.flags.aligned:
        import torch

        yield "tensor", partial(function, torch.from_numpy(x))


def generate_elementwise_calls(name: str, x: Array) -> Iterator[tuple[str, Call]]:
    function, defaults = fastact.activations[name], get_default_parameters(name)
    out, x_copy, dy = np.empty_like(x), copy_with_strides(x), np.ones_like(x)
    yield "default", partial(function, x, *defaults)
    yield "out=", partial(function, x, *defaults, out=out)
    # Repeating a call in place changes its input, so the time includes restoring it.
    yield "in place", lambda: function(np.positive(x, x_copy), *defaults, out=x_copy)
    yield "copy in place", lambda: np.positive(x, x_copy)
    yield ".grad", partial(function.grad, x, *defaults)
    yield ".backward", partial(function.backward, x, dy, *defaults)
    yield "bias=", partial(function, x, *defaults, bias=0.1 * make_normal_array(x.shape[1]))
    if defaults:
        yield "parameters", partial(function, x, *(1.3 * value for value in defaults))
    yield "ufuncs", partial(getattr(fastact.ufuncs, name), x, *defaults)
    if np.shares_memory(flat := x.reshape(-1), x):
        yield "Cython", partial(getattr(build_client(), name), flat, out.reshape(-1))
    yield from generate_container_calls(lambda container: function(container, *defaults), x)


def generate_row_calls(name: str, x: Array) -> Iterator[tuple[str, Call]]:
    function = partial(fastact.get(name), axis=-1)
    out = function(x)
    yield "default", partial(function, x)
    yield "out=", partial(function, x, out=out)
    yield ".backward", partial(fastact.get(name).backward, x, np.ones_like(out), -1)
    yield "parameters", partial(function, x, scale=1.3, mask=np.arange(x.shape[1]) % 5 < 4)
    yield "Cython", partial(getattr(build_client(), name), x[..., None], out.reshape(len(x), -1, 1))
    yield from generate_container_calls(function, x)


def generate_norm_calls(name: str, x: Array) -> Iterator[tuple[str, Call]]:
    function, weight = fastact.get(name), make_normal_array(x.shape[1])
    out, x_copy, sum_out = function(x), copy_with_strides(x), np.empty_like(x)
    yield "default", partial(function, x, weight)
    yield "out=", partial(function, x, weight, out=out)
    yield ".backward", partial(function.backward, x, x_copy, weight)
    yield "weight_grad", partial(function.weight_grad, x, x_copy, weight)
    yield "parameters", partial(function, x, weight, residual=x_copy, sum_out=sum_out)
    yield "Cython", partial(getattr(build_client(), name), x[..., None], out[..., None], weight)
    yield from generate_container_calls(lambda container: function(container, weight), x)


def generate_gated_calls(name: str, x: Array) -> Iterator[tuple[str, Call]]:
    function, even_columns = fastact.get(name), x[:, : x.shape[1] // 2 * 2]
    operands = [even_columns] if name in ("glu", "crelu") else [x, np.ones_like(x)]
    out = function(*operands)
    yield "default", partial(function, *operands)
    yield "out=", partial(function, *operands, out=out)
    yield ".backward", partial(function.backward, *operands, np.ones_like(out))
    if name == "logaddexp":
        yield "ufuncs", partial(fastact.ufuncs.logaddexp, *operands)
    yield from generate_container_calls(
        lambda container: function(container, *operands[1:]), operands[0]
    )


@pytest.mark.parametrize(
    "name",
    [
        *fastact.activations,
        *ROW_FUNCTIONS,
        *NORMS,
        "logaddexp",
        "swiglu",
        "geglu",
        "reglu",
        "glu",
        "crelu",
    ],
)
def test_corner_cases(benchmark: Any, name: str) -> None:
    generate_calls = (
        generate_row_calls
        if name in ROW_FUNCTIONS
        else generate_norm_calls
        if name in NORMS
        else generate_gated_calls
    )
    generate_calls = generate_elementwise_calls if name in fastact.activations else generate_calls
    calls: dict[tuple[str, str], Call] = {}
    for label, x in get_inputs().items():
        calls |= {(label, interface): call for interface, call in generate_calls(name, x)}
        calls[label, "copy"] = partial(x.copy, "K")
    seconds = time_interleaved(benchmark, calls, round_count=7, round_seconds=0.0004)
    nanoseconds: dict[str, dict[str, float]] = {label: {} for label in get_inputs()}
    for (label, interface), elapsed in seconds.items():
        elapsed -= seconds[label, "copy in place"] if interface == "in place" else 0
        nanoseconds[label][interface] = elapsed / get_inputs()[label].size * 1e9
    benchmark.extra_info.update(record_type="corners", function=name, nanoseconds=nanoseconds)


@pytest.mark.parametrize("name", LIBM_FORMULAS)
def test_scalar_backend(benchmark: Any, name: str) -> None:
    x = make_normal_array(ROW_COUNT * COLUMN_COUNT, sigma=2)
    calls = {
        "fastact": partial(fastact.activations[name], x),
        "libm": partial(getattr(build_client(), f"libm_{name}"), x, np.empty_like(x)),
    }
    with use_backend("scalar"):
        seconds = time_interleaved(benchmark, calls)
    nanoseconds = {key: elapsed / x.size * 1e9 for key, elapsed in seconds.items()}
    benchmark.extra_info.update(record_type="scalar", function=name, nanoseconds=nanoseconds)


@pytest.mark.parametrize("name", ["silu", "softmax"])
@pytest.mark.parametrize("millions", [10, 20, 40, 80, 160])
def test_large_array_scaling(benchmark: Any, name: str, millions: int) -> None:
    x = np.tile(make_normal_array(100, 500), (20 * millions, 1))
    call = partial(fastact.get(name), x)
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    seconds = time_interleaved(benchmark, {"fastact": call, "copy": x.copy}, round_count=3)
    benchmark.extra_info.update(
        record_type="growth",
        function=name,
        millions=millions,
        nanoseconds={key: elapsed / x.size * 1e9 for key, elapsed in seconds.items()},
        peak=peak / x.nbytes,
    )


def test_call_overhead(benchmark: Any) -> None:
    x = make_normal_array(64)
    calls: dict[str, Call] = {
        "fastact.silu": partial(fastact.silu, x),
        "fastact.gelu": partial(fastact.gelu, x),
        "fastact.silu with out=": partial(fastact.silu, x, np.empty_like(x)),
        "fastact.ufuncs.silu": partial(fastact.ufuncs.silu, x),
        "fastact.softmax": partial(fastact.softmax, x),
        "softmax through two typed memoryviews": partial(
            build_client().softmax, x[None, :, None], x.copy()[None, :, None]
        ),
        **{
            f"fastact.silu of a {container_name}": call
            for container_name, call in generate_container_calls(fastact.silu, x[None])
        },
        "np.tanh": partial(np.tanh, x),
    }
    benchmark.extra_info.update(record_type="overhead", seconds=time_interleaved(benchmark, calls))
