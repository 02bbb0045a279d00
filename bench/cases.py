"""The benchmark cases for the comparison with the baselines. Each is one function on one input."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

import fastact
from bench import model_activations
from tools.ulp import Array

GEOMEAN_FUNCTIONS = [
    "silu",
    "sigmoid",
    "tanh",
    "gelu",
    "gelu_tanh",
    "softplus",
    "mish",
    "elu",
    "softmax",
]
NON_GEOMEAN_FUNCTIONS = ["gelu_poly", "relu", "hardswish"]
BACKWARD_FUNCTIONS = ["silu", "gelu", "gelu_tanh", "softplus", "mish", "hardswish"]
# Elementwise functions get the same shapes; softmax runs along the last axis.
SHAPES_BY_SIZE = {
    "200": (1, 200),
    "5K": (10, 500),
    "64K": (128, 512),
    "1M": (2048, 512),
    "16M": (32768, 512),
}
SIGMAS = {"σ = 1": 1, "σ = 2": 2, "σ = 4": 4}
SOFTMAX_SCALE = 0.125  # for the masked and causal softmax
SOFTMAX_AXES = {"softmax_axis0": 0, "softmax_axis1": 1}
# The shape of x for one decoding step, for 64K elements and for 2M elements.
FUSED_SHAPES: dict[str, list[tuple[int, ...]]] = {
    "swiglu_views": [(1, 3072), (42, 3072), (1366, 3072)],
    "gelu_bias": [(1, 1536), (42, 1536), (1366, 1536)],
    "masked_softmax": [(1, 12, 1, 128), (1, 4, 128, 128), (10, 12, 128, 128)],
    "causal_softmax": [(9, 1, 257), (1, 256, 256), (2, 1024, 1024)],
    "softmax_axis0": [(257, 9), (256, 256), (1024, 2048)],
    "log_softmax": [(9, 257), (128, 512), (4096, 512)],
    "logsumexp": [(9, 257), (128, 512), (4096, 512)],
}
INFERENCE_SHAPES = [
    ("swiglu_views", (256, 3072)),
    ("swiglu_interleaved", (256, 3072)),
    ("masked_softmax", (8, 12, 128, 128)),
    ("masked_softmax_int64", (8, 12, 128, 128)),
    ("masked_softmax_additive", (8, 12, 128, 128)),
    ("causal_softmax", (9, 1024, 1024)),
    ("softmax", (9, 1, 257)),
    ("softmax", (1, 50257)),
    ("softmax", (1, 151936)),
    ("softmax", (100_000, 2)),
    ("softmax", (100_000, 3)),
    ("softmax", (100_000, 5)),
    ("softmax", (100_000, 10)),
    ("softmax_axis0", (500_000, 2)),
    ("softmax_axis1", (8, 21, 4096)),
]
NORMS = ["layer_norm", "rms_norm", "layer_norm_residual", "rms_norm_residual"]
NORM_SHAPES = [(1, 576), (128, 384), (1024, 768)]
EPS = 1e-5
LOG_SPACE_FUNCTIONS = ["logit", "logaddexp", "logsumexp_b"]


@dataclass(frozen=True)
class BenchmarkCase:
    group: str
    function: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    backward: bool = False
    distribution: str = "σ = 2"  # a key of SIGMAS, or a model name

    def __str__(self) -> str:
        return f"{self.group}: {self.label} {'x'.join(map(str, self.shape))}"

    @property
    def label(self) -> str:
        return self.function + ".backward" * (self.backward and "backward" not in self.group)

    @property
    def baseline_function(self) -> str:
        """The function that the baselines run. Their `gelu` has the accuracy of `gelu_poly`."""
        if self.function.startswith(("masked", "causal")):
            return "masked_softmax"
        return self.function.removesuffix("_poly")

    def make_operands(self) -> list[Array]:
        rng = np.random.default_rng(0)
        dtype: Any = ml_dtypes.bfloat16 if self.dtype == "bfloat16" else self.dtype
        if self.distribution in SIGMAS:
            x = (SIGMAS[self.distribution] * rng.standard_normal(self.shape, np.float64)).astype(
                dtype
            )
        else:
            x = np.resize(model_activations.load_sample(self.distribution), self.shape).astype(
                dtype
            )
        if self.function in NORMS:
            weight, bias = rng.normal(1, 0.2, (2, self.shape[-1])).astype(dtype)
            dy_or_residual = rng.standard_normal(self.shape).astype(dtype)
            if self.backward:
                return [x, dy_or_residual, weight]
            parameters = [weight, bias - 1] if self.function.startswith("layer") else [weight]
            return [x, *parameters] + [dy_or_residual] * self.function.endswith("residual")
        if self.function in ("logit", "log1mexp"):
            return [fastact.sigmoid(x) if self.function == "logit" else np.abs(x)]
        if self.function == "logsumexp_b":
            return [x, rng.random(self.shape).astype(dtype)]
        if self.backward or self.function == "logaddexp":
            return [x, rng.standard_normal(self.shape).astype(dtype)]
        if self.function == "gelu_bias":
            return [x, (0.1 * rng.standard_normal(self.shape[-1])).astype(dtype)]
        if self.function.startswith("masked_softmax"):
            lengths = rng.integers(64, 128, (self.shape[0], 1, 1, 1))
            mask = np.arange(self.shape[-1]) < lengths
            if self.function.endswith("additive"):
                return [x, np.where(mask, 0, -np.inf)]
            return [x, mask.astype(np.int64) if self.function.endswith("int64") else mask]
        return [x]

    def make_graph_inputs(self, operands: list[Array]) -> list[Array]:
        """Converts a mask to an additive one, so that a baseline scales and masks in one pass."""
        if self.baseline_function != "masked_softmax":
            return operands
        mask = make_causal_mask(self.shape) if self.function == "causal_softmax" else operands[1]
        additive_mask = mask if mask.dtype.kind == "f" else np.where(mask, 0, -np.inf)
        return [operands[0], additive_mask.astype(operands[0].dtype)]

    def get_result_shape(self) -> tuple[int, ...]:
        if self.function.startswith("swiglu"):
            return self.shape[0], self.shape[1] // 2
        return self.shape[:-1] if self.function.startswith("logsumexp") else self.shape


def make_causal_mask(shape: tuple[int, ...]) -> Array:
    return np.tri(shape[-2], shape[-1], shape[-1] - shape[-2], bool)


def _make_cases(group: str, functions: list[str], size: str, **options: Any) -> list[BenchmarkCase]:
    return [
        BenchmarkCase(group, function, SHAPES_BY_SIZE[size], **options) for function in functions
    ]


def get_cases(suite: str) -> list[BenchmarkCase]:
    core_functions = GEOMEAN_FUNCTIONS + NON_GEOMEAN_FUNCTIONS
    if suite == "threads":
        return _make_cases("two threads, 1M", core_functions, "1M")
    if suite == "avx2":
        return [
            case
            for size in ("5K", "1M")
            for case in _make_cases(f"AVX2, {size}", core_functions, size)
        ]
    cases = [case for size in SHAPES_BY_SIZE for case in _make_cases(size, core_functions, size)]
    for distribution in ("σ = 1", "σ = 4", *model_activations.get_available_models()):
        cases += _make_cases(
            f"{distribution}, 64K", core_functions, "64K", distribution=distribution
        )
    for size in ("5K", "1M"):
        cases += _make_cases(f"backward, {size}", BACKWARD_FUNCTIONS, size, backward=True)
    for dtype in ("float64", "float16", "bfloat16"):
        cases += [
            BenchmarkCase(f"{dtype}, 512K", function, (1024, 512), dtype)
            for function in core_functions
        ]
    for i, size in enumerate(("decode", "64K", "2M")):
        cases += [
            BenchmarkCase(f"fused, {size}", name, shapes[i])
            for name, shapes in FUSED_SHAPES.items()
        ]
    cases += [BenchmarkCase("inference shapes", name, shape) for name, shape in INFERENCE_SHAPES]
    for shape in NORM_SHAPES:
        group = f"norms, {shape[0]} × {shape[1]}"
        cases += [BenchmarkCase(group, name, shape) for name in NORMS]
        cases.append(BenchmarkCase(group, "layer_norm", shape, backward=True))
    cases += [
        BenchmarkCase("log space, float64, 50K", name, (100, 500), "float64")
        for name in LOG_SPACE_FUNCTIONS
    ]
    cases += _make_cases("other functions, 64K", ["logaddexp", "logsumexp_b", "sparsemax"], "64K")
    other_activations = [name for name in fastact.activations if name not in core_functions]
    return cases + _make_cases("other activations, 64K", other_activations, "64K")
