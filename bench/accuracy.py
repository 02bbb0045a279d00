"""Measures each library's maximum error in ULP."""

import math
from functools import lru_cache

import numpy as np

import fastact
from bench.baselines import LIBRARIES, convert_to_array
from bench.cases import (
    EPS,
    GEOMEAN_FUNCTIONS,
    NORMS,
    SOFTMAX_AXES,
    SOFTMAX_SCALE,
    BenchmarkCase,
    make_causal_mask,
)
from fastact._specs import ACTIVATIONS
from tests.fuzz import reference
from tests.reference import evaluate_reference
from tools.markdown import format_table
from tools.ulp import (
    Array,
    compute_derivative_scale,
    compute_ulp_error,
    compute_value_error,
    get_default_parameters,
    get_linear_term,
    is_approximately_equal,
)

SAMPLE_SIZE = 2000


def _compute_elementwise_reference(
    case: BenchmarkCase, name: str, x: Array, factor: Array | None
) -> tuple[Array, ...]:
    x = x.ravel()[:SAMPLE_SIZE].astype(np.float64)
    compute_dtype = np.float64 if case.dtype == "float64" else np.float32
    value, value_remainder, derivative, derivative_remainder = evaluate_reference(
        name, x, get_default_parameters(name, compute_dtype)
    )
    multiplier = 1 if factor is None else factor.ravel()[:SAMPLE_SIZE].astype(np.float64)
    if case.backward:
        return (
            derivative * multiplier,
            derivative_remainder,
            compute_derivative_scale(name, x, value, derivative) * multiplier,
        )
    scale = np.maximum(np.abs(value), get_linear_term(name, ()) * np.abs(x))
    return value * multiplier, value_remainder, scale * multiplier


def _compute_softmax_reference(case: BenchmarkCase, x: Array, mask: Array) -> tuple[Array, ...]:
    name, axis = case.function, SOFTMAX_AXES.get(case.function, -1)
    if name.startswith(("masked", "causal")):
        effective_mask = make_causal_mask(case.shape) if name == "causal_softmax" else mask
        x = (
            x * SOFTMAX_SCALE + effective_mask
            if effective_mask.dtype.kind == "f"
            else np.where(effective_mask, x * SOFTMAX_SCALE, -np.inf)
        )
    logits = (x[:SAMPLE_SIZE] if axis == -1 else x).astype(np.float64).astype(np.longdouble)
    exp_sum = np.exp(logits).sum(axis, keepdims=True)
    if name == "logsumexp":
        expected = np.log(exp_sum)
    else:
        expected = logits - np.log(exp_sum) if name == "log_softmax" else np.exp(logits) / exp_sum
    return _split_long_double(expected)


def _split_long_double(expected: Array) -> tuple[Array, ...]:
    expected = expected.ravel()[:SAMPLE_SIZE]
    rounded = expected.astype(np.float64)
    return rounded, (expected / np.where(expected == 0, 1, rounded) - 1).astype(np.float64), rounded


def _compute_norm_reference(case: BenchmarkCase, x: Array, *operands: Array) -> tuple[Array, ...]:
    """Where terms cancel, the error is in ULP of 1, their typical magnitude."""
    if case.function.endswith("residual"):
        x, operands = x + operands[-1], operands[:-1]
    kernel = case.function.removesuffix("_residual") + "_backward" * case.backward
    names = ["dy", "weight"] if case.backward else ["weight", "bias"]
    keyword_operands = dict(zip(names, operands, strict=False))
    (reference_result,) = getattr(reference, kernel)(
        x, axes=(1,), eps=np.float32(EPS), **keyword_operands
    )
    expected, remainder, scale = _split_long_double(reference_result.value)
    return expected, remainder, scale if kernel == "rms_norm" else np.maximum(np.abs(scale), 1)


@lru_cache(maxsize=1)
def _compute_reference(case: BenchmarkCase) -> tuple[Array, ...]:
    """Returns the arguments (expected, remainder, scale) of `compute_ulp_error`."""
    operands = case.make_operands()
    name, x, last_operand = case.function, operands[0], operands[-1]
    if name in fastact.activations:
        return _compute_elementwise_reference(
            case, name, x, last_operand if case.backward else None
        )
    if name in NORMS:
        return _compute_norm_reference(case, *operands)
    if name in ("logaddexp", "logsumexp_b", "sparsemax"):
        with np.errstate(all="ignore"):
            (reference_result,) = (
                reference.logaddexp(x, last_operand)
                if name == "logaddexp"
                else reference.logsumexp(x, (1,), 1, b=last_operand)
                if name == "logsumexp_b"
                else reference.sparsemax(x, (1,), 1)
            )
        expected, remainder, scale = _split_long_double(reference_result.value)
        # Terms of magnitude about 1 may cancel, as in the norms.
        return expected, remainder, np.maximum(np.abs(scale), 1)
    if name == "gelu_bias":
        return _compute_elementwise_reference(case, "gelu", x + last_operand, None)
    if name.startswith("swiglu"):
        gate, up = np.split(x, 2, -1) if name == "swiglu_views" else (x[:, ::2], x[:, 1::2])
        return _compute_elementwise_reference(case, "silu", gate, up)
    return _compute_softmax_reference(case, x, last_operand)


def matches_reference(case: BenchmarkCase, result: Array) -> bool:
    """Whether the first SAMPLE_SIZE elements of `result` approximate the reference."""
    expected = _compute_reference(case)[0]
    return is_approximately_equal(result.ravel()[: expected.size], expected)


def compute_max_error(case: BenchmarkCase, result: Array) -> float:
    """Returns the maximum error in ULP over the first SAMPLE_SIZE elements of `result`."""
    expected, remainder, scale = _compute_reference(case)
    return float(
        compute_ulp_error(result.ravel()[: expected.size], expected, remainder, scale).max()
    )


def compute_sampled_errors(name: str) -> dict[str, dict[str, float]]:
    """Returns the maximum errors of each library's most accurate implementation.

    "all" is over every 509th finite float32, and "central" over those in [-5, 5].
    """
    sampled = np.arange(0, 2**32, 509, dtype=np.uint32).view(np.float32)
    x = sampled[np.isfinite(sampled)][None]
    x64, parameters = x.astype(np.float64), get_default_parameters(name, np.float32)
    expected = fastact.activations[name](x64, *parameters)
    max_errors = {}
    for library, generate_implementations in LIBRARIES.items():
        with np.errstate(all="ignore"):
            results = [
                convert_to_array(implementation(), x.dtype)
                for implementation in generate_implementations(
                    BenchmarkCase("", name, x.shape), [x]
                )
            ]
        if results:
            candidate_errors = (
                compute_value_error(name, x64, y, expected, parameters=parameters) for y in results
            )
            errors = min(candidate_errors, key=np.max)
            max_errors[library] = {"all": errors.max(), "central": errors[np.abs(x) <= 5].max()}
    return max_errors


def format_baseline_error_table() -> str:
    """Formats each library's maximum errors, for docs/accuracy.md."""

    def format_error(error: float) -> str:
        return "∞" if math.isinf(error) else f"{error:.1f}" if error < 100 else f"{error:.0e}"

    rows = []
    for name in ACTIVATIONS:
        if (
            name in GEOMEAN_FUNCTIONS
            or "exp(" in ACTIVATIONS[name]["formula"]
            or name.startswith("log")
        ):
            errors = compute_sampled_errors(name)
            pairs = {
                library: f"{format_error(error['central'])} / {format_error(error['all'])}"
                for library, error in errors.items()
            }
            rows.append([f"`{name}`", *(pairs.get(library, "") for library in LIBRARIES)])
    return format_table(["Function", *LIBRARIES], rows)
