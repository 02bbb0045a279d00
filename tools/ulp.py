"""The error metrics and bounds of docs/accuracy.md, for the tests, the sweep and the benchmarks."""

import platform
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

import fastact
from fastact import _core
from fastact._specs import ACTIVATIONS

Array = NDArray[Any]
MACHINE = {"AMD64": "x86_64", "arm64": "aarch64"}.get(platform.machine(), platform.machine())

HALF_PRECISION_ULP = 0.51
ROW_ULP = 8  # plus d, the row maximum minus the element
ROW_BACKWARD_ULP = 16  # plus d
WEIGHT_GRAD_ULP = 4  # prelu.weight_grad
RMS_NORM_ULP, LAYER_NORM_ULP, NORM_GRADIENT_ULP = 4, 6, 16
NORM_GRADIENT_FLOOR = 2.0**-100  # relative to a row's largest term
SPARSEMAX_ULP = 8  # in ULP of 1.0
ABSOLUTE_UNIT = 1e-7  # times |x|: replaces the ULP as the error unit of an absolute bound
# Values for parameters that have no default. Those not listed get 0.25.
REQUIRED_PARAMETER_VALUES = {"cap": 30.0, "threshold": 0.5, "value": -1.0}


def get_compute_dtype(dtype: DTypeLike) -> type[np.floating[Any]]:
    return np.float64 if np.dtype(dtype) == np.float64 else np.float32


def get_default_parameters(name: str, dtype: DTypeLike = np.float64) -> list[float]:
    """Returns the parameter values rounded to the compute dtype, as the kernels receive them."""
    parameters = ACTIVATIONS[name]["parameters"].items()
    values = [
        REQUIRED_PARAMETER_VALUES.get(key, 0.25) if value is None else value
        for key, value in parameters
    ]
    return [float(get_compute_dtype(dtype)(value)) for value in values]


def get_error_bound(name: str, derivative: bool, dtype: DTypeLike) -> float:
    if not derivative and ACTIVATIONS[name]["value_tolerance"]:
        return float(ACTIVATIONS[name]["value_tolerance"] / ABSOLUTE_UNIT)
    ulp_bound: float = ACTIVATIONS[name]["grad_ulp" if derivative else "value_ulp"]
    return HALF_PRECISION_ULP if np.dtype(dtype).itemsize == 2 else ulp_bound


def get_float64_reference(name: str) -> Any:
    """Returns the activation whose float64 kernels are the reference for `name` in float32."""
    activation = ACTIVATIONS[name]
    return fastact.activations[activation["variant_of"] if activation["value_tolerance"] else name]


def get_linear_term(name: str, parameters: Sequence[Any]) -> Any:
    """Returns |c| for a term c * x that the function's other terms may cancel, or 0 if none."""
    activation = ACTIVATIONS[name]
    parameter_values = dict(
        zip(activation["parameters"], parameters or get_default_parameters(name), strict=True)
    )
    return np.abs(parameter_values.get(activation["linear_term"], 0))


def compute_derivative_scale(
    name: str, x: Array, value: Array, derivative: Array, parameters: Sequence[float] = ()
) -> Array:
    """Returns the value whose ULP is the unit of the derivative's error."""
    if ACTIVATIONS[name]["linear_term"]:
        return np.asarray(np.maximum(np.abs(derivative), get_linear_term(name, parameters)))
    if not ACTIVATIONS[name]["grad_crosses_zero"]:
        return derivative
    with np.errstate(all="ignore"):
        ratio = np.where(np.isfinite(x) & (x != 0), value / x, 0)
    return np.maximum(np.abs(derivative), np.abs(ratio))


def compute_ulp_error(
    actual: Array, expected: Array, remainder: Array | float = 0.0, scale: Array | None = None
) -> Array:
    """Returns |actual - expected * (1 + remainder)| in ULP of `scale` (default: `expected`).

    The error is infinite for a NaN mismatch or a spurious overflow. Where |expected| is below the
    compute dtype's smallest normal number, the error is 0 if `actual` differs by at most that
    number and does not have the opposite sign.
    """
    finfo = ml_dtypes.finfo(actual.dtype)
    smallest_normal = np.finfo(get_compute_dtype(actual.dtype)).smallest_normal
    with np.errstate(all="ignore"):
        actual64 = actual.astype(np.float64)
        magnitude = np.clip(
            np.abs(expected if scale is None else scale), smallest_normal, float(finfo.max)
        )
        exponent = np.maximum(np.frexp(magnitude)[1] - 1, finfo.minexp) - finfo.nmant
        error = np.abs(
            np.ldexp(actual64 - expected, -exponent) - np.ldexp(expected, -exponent) * remainder
        )
        underflows = np.abs(expected) < smallest_normal
        is_exact = (
            underflows
            & (np.abs(actual64 - expected) <= smallest_normal)
            & (np.sign(actual64) * np.sign(expected) >= 0)
        )
        is_exact |= np.isnan(expected) & np.isnan(actual64)
        is_exact |= np.isinf(actual64) & (expected * np.sign(actual64) > float(finfo.max))
        has_wrong_sign = underflows & (np.sign(actual64) * np.sign(expected) < 0)
    errors: Array = np.where(is_exact, 0, np.where(np.isnan(error) | has_wrong_sign, np.inf, error))
    return errors


def compute_value_error(
    name: str,
    x: Array,
    actual: Array,
    expected: Array,
    remainder: Array | float = 0.0,
    parameters: Sequence[float] = (),
) -> Array:
    """Returns the error in the unit of `get_error_bound`.

    For an absolute bound, the error excludes the rounding to a 16-bit dtype.
    """
    if ACTIVATIONS[name]["linear_term"]:
        with np.errstate(all="ignore"):
            scale = np.fmax(np.abs(expected), get_linear_term(name, parameters) * np.abs(x))
        return compute_ulp_error(actual, expected, remainder, scale)
    errors = compute_ulp_error(actual, expected, remainder)
    if not ACTIVATIONS[name]["value_tolerance"]:
        return errors
    with np.errstate(all="ignore"):
        actual64 = actual.astype(np.float64)
        rounding_error = np.spacing(np.abs(actual)).astype(np.float64) / 2 * (actual.itemsize == 2)
        absolute_error = np.where(
            np.sign(actual64) * np.sign(expected) < 0,
            np.inf,
            np.abs(actual64 - expected) - rounding_error,
        )
        scaled_errors = np.maximum(absolute_error, 0) / np.abs(x) / ABSOLUTE_UNIT
    return np.where((errors == 0) | np.isinf(errors), errors, scaled_errors)


def is_approximately_equal(actual: Array, expected: Array) -> bool:
    """Tolerates any library's rounding and approximation error, but not a different function."""
    tolerance = 0.03 if actual.itemsize == 2 else 0.001
    actual64, expected64 = (np.ravel(array).astype(np.float64) for array in (actual, expected))
    return actual64.size == expected64.size and bool(
        (np.abs(actual64 - expected64) <= tolerance * np.abs(expected64).max()).all()
    )


@contextmanager
def use_backend(isa: str) -> Iterator[None]:
    """Temporarily selects `isa`, so that all backends can be checked against one reference."""
    available_isas = _core.get_available_isas()
    _core.select_isa(available_isas.index(isa))
    try:
        yield
    finally:
        _core.select_isa(available_isas.index(fastact.info()["isa"]))


def compute_fingerprint(qualified_name: str, isa: str) -> str:
    """Returns the CPU architecture and a CRC-32 of the results on every 1,021st float32."""
    x = np.arange(0, 2**32, 1021, dtype=np.uint32).view(np.float32)
    with use_backend(isa):
        results = attrgetter(qualified_name)(fastact)(
            x, *get_default_parameters(qualified_name.partition(".")[0])
        )
    results[np.isnan(results)] = np.nan  # compilers differ in which NaN they propagate
    return f"{MACHINE} {zlib.crc32(results):08x}"
