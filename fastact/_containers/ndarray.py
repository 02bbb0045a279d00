"""The adapters that need only NumPy."""

from typing import Any

import numpy as np

from fastact import _core, ufuncs
from fastact._containers.call import OUTPUT_NAMES, Call, Results
from fastact._protocols import wrap_like
from fastact._specs import ELEMENTWISE

# A subclass with one of these attributes has semantics beyond its values. __array_wrap__ would copy
# the attribute to the result without applying it.
_METADATA_ATTRIBUTES = ("mask", "unit", "units")


def _convert_to_array(call: Call, name: str, value: Any) -> Any:
    if name in OUTPUT_NAMES and not isinstance(value, np.ndarray):
        name = call.get_parameter_name(name)
        raise TypeError(f"{name} must be an array, not {type(value).__name__}")
    # As in NumPy, a `where` array must be boolean, and any other `where` is cast to bool.
    array = np.asarray(
        value, bool if name == "where" and not isinstance(value, np.ndarray) else None
    )
    if array.dtype == object and not isinstance(value, np.ndarray):
        raise TypeError(f"{name} has type {type(value).__name__}, which converts to dtype object")
    return array


def _call_on_ndarrays(call: Call) -> Results:
    return call.redispatch(
        call.arrays
        | {name: _convert_to_array(call, name, v) for name, v in call.get_containers().items()}
    )


def handle_array_like(call: Call) -> Results:
    """Lists, buffers and other array-likes. The result is an ndarray."""
    return _call_on_ndarrays(call)


def _call_ufunc(call: Call) -> Results:
    spec, arrays, keywords = call.spec, dict(call.arrays), dict(call.options)
    assert spec.ufunc_pattern
    kernel = spec.get_variants().get(keywords.pop("approximate", None), spec.kernel)
    ufunc = getattr(ufuncs, spec.ufunc_pattern.format(kernel) + "_biased" * ("bias" in arrays))
    out = arrays.pop("out", None)
    if "where" in arrays and isinstance(out, np.ndarray) and _can_lose_precision(call, out):
        # On overlap, NumPy would round the elements that `where` skips to the result's dtype.
        arrays = {name: _copy_if_overlapping(out, value) for name, value in arrays.items()}
    elif isinstance(out, np.ndarray):
        # NumPy would resolve the overlap with a full-size temporary.
        arrays |= {k: _copy_if_overlapping(out, v) for k, v in arrays.items() if _is_broadcast(v)}
    if out is not None or "where" in arrays:
        keywords["out"] = out
    if "where" in arrays:
        keywords["where"] = arrays.pop("where")
    operands = [
        arrays.get(name, argument.default)
        for name, argument in call.operands.items()
        if name in arrays or type(argument.default) is float
    ]
    with np.errstate(all="ignore"):  # NumPy's casts may warn
        return (ufunc(*operands, **keywords),)


def _can_lose_precision(call: Call, out: Any) -> bool:
    """Reads no attribute of a non-ndarray operand, whose __getattr__ may return anything."""
    data = (call.arrays[argument.name] for argument in call.spec.get_arguments("data"))
    return "dtype" in call.options or not all(
        isinstance(value, np.ndarray) and value.dtype == out.dtype for value in data
    )


def _is_broadcast(value: Any) -> bool:
    return type(value) is np.ndarray and 0 in value.strides


def _copy_if_overlapping(out: Any, value: Any) -> Any:
    if not (isinstance(value, np.ndarray) and np.may_share_memory(value, out)):
        return value
    return _core.copy_operand(value) if _is_broadcast(value) else value.copy()


def handle_ndarray(call: Call) -> Results:
    """ndarrays with ufunc keywords, or with an `out` that NumPy must cast to."""
    if ELEMENTWISE[call.spec.kernel]["parameters"]:
        # The ufunc would validate them one buffer at a time, after writing part of `out`.
        call.validate_arrays(call.get_inputs())
    return _call_ufunc(call)


def _make_unsupported_type_error(call: Call, name: str) -> TypeError:
    return TypeError(
        f"{call.spec.qualified_name}: argument {name!r} has unsupported type "
        f"{type(call.arrays[name]).__name__}; convert it with np.asarray({name})"
    )


def handle_ufunc_override(call: Call) -> Results:
    """A type that overrides __array_ufunc__ handles the call, so the function must have a ufunc."""
    if not call.spec.ufunc_pattern:
        raise _make_unsupported_type_error(call, next(iter(call.get_containers())))
    return _call_ufunc(call)


def handle_subclass(call: Call) -> Results:
    """Subclasses of ndarray, and other types that define only __array_wrap__."""
    containers = call.get_containers()
    if call.spec.ufunc_pattern and all(
        isinstance(value, np.ndarray) for value in containers.values()
    ):
        return handle_ndarray(call)
    for name, value in containers.items():
        if any(getattr(value, attribute, None) is not None for attribute in _METADATA_ATTRIBUTES):
            raise _make_unsupported_type_error(call, name)
    templates = [
        v
        for k, v in containers.items()
        if k not in OUTPUT_NAMES and (v is call.x or call.get_shape_kind(k) == "broadcast")
    ]
    if isinstance(call.x, np.matrix):
        _keep_two_dimensions(call)
    results = _call_on_ndarrays(call)
    if (
        not templates
        or call.spec.result_shape == "weight"
        or (isinstance(call.x, np.matrix) and not np.ndim(results[0]))
    ):
        return results
    return call.wrap_results(
        results, lambda result: wrap_like(templates[0], result, not np.ndim(result))
    )


def _keep_two_dimensions(call: Call) -> None:
    """Sets keepdims as np.matrix's reductions do, except for a scalar result or a 1-D array."""
    reduced_arrays = [
        value for name, value in call.arrays.items() if call.get_shape_kind(name) == "reduced"
    ]
    if len(call.get_operation_axes(2)) == 1 and all(
        np.ndim(value) != 1 for value in reduced_arrays
    ):
        call.options |= {argument.name: True for argument in call.spec.get_arguments("keepdims")}
