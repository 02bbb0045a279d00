"""Masked arrays. pandas' NA and polars' null are also converted to masked elements."""

from functools import reduce
from typing import Any

import numpy as np

from fastact._containers.call import OUTPUT_NAMES, Call, Results
from fastact._containers.masked_norms import normalize_unmasked_elements
from fastact._specs import Role


class NullableArray(np.ma.MaskedArray):  # type: ignore[type-arg, unused-ignore]
    """Data from a library whose missing elements have no value under the mask. In an output that
    cannot be masked, they must be NaN."""


def _fill_masked_elements(call: Call, name: str, value: Any) -> Any:
    role = "out" if name in OUTPUT_NAMES else call.operands[name].role
    if role == "out" or (role == "data" and call.spec.result_shape == "broadcast"):
        return value.data
    if role == "mask":
        return _merge_into_mask(np.ma.getmaskarray(value), value.data)
    if role == "parameter":
        return value.astype(float).filled(call.operands[name].fill_value)
    return value.filled(0)


def _merge_into_mask(excluded: Any, mask: Any) -> Any:
    mask = np.asarray(mask)
    return np.where(excluded, False if mask.dtype.kind in "biu" else -np.inf, mask)


def _propagate_masks(call: Call, arrays: dict[str, Any], element_masks: dict[str, Any]) -> Any:
    """The mask of the results that depend on a masked element, found by propagating NaNs."""
    inputs = {name: value for name, value in arrays.items() if name not in OUTPUT_NAMES}
    data_names = [argument.name for argument in call.spec.get_arguments("data")]
    finite_data = {
        name: np.nan_to_num(np.asarray(inputs[name], float), posinf=1, neginf=-1)
        for name in data_names
    }
    data_with_nans = {
        name: np.where(element_masks.get(name, False), np.nan, finite_data[name])
        for name in data_names
    }
    return np.isnan(call.redispatch(inputs | data_with_nans)[0])


def _exclude_from_rows(call: Call, arrays: dict[str, Any], excluded: Any, mask_name: str) -> Any:
    """Merges x's masked elements into the function's mask argument. Returns the result's mask."""
    arrays[mask_name] = (
        _merge_into_mask(excluded, arrays[mask_name]) if mask_name in arrays else ~excluded
    )
    for argument in call.spec.get_arguments("data")[1:]:
        if argument.shape == "full" and arrays[mask_name].dtype.kind not in "biu":
            # The kernels skip this operand's elements under a boolean mask, not an additive one.
            value = arrays[argument.name]
            arrays[argument.name] = np.where(
                excluded, np.zeros((), np.result_type(call.x, value)), value
            )
    if call.spec.result_shape == "reduced":
        axes, keepdims = call.get_operation_axes(excluded.ndim), bool(call.get_option("keepdims"))
        return excluded.all(axes, keepdims=keepdims) & excluded.any(axes, keepdims=keepdims)
    return excluded


def _combine_masks(call: Call, element_masks: dict[str, Any], *roles: Role) -> Any:
    """True where an operand with one of `roles` has a masked element that masks the result."""
    names = [arg.name for arg in call.spec.get_arguments(*roles) if not arg.is_excludable]
    return reduce(
        np.logical_or, [element_masks[name] for name in names if name in element_masks], np.False_
    )


def _run_softmax(
    call: Call, arrays: dict[str, Any], element_masks: dict[str, Any]
) -> tuple[Results, Any]:
    call.validate_arrays(arrays)  # reports an invalid operand before the masks are merged
    shape = np.broadcast_shapes(*call.get_broadcast_operand_shapes())
    excluded = np.broadcast_to(element_masks.get("x", False), shape)
    result_mask = _exclude_from_rows(
        call, arrays, excluded, call.spec.get_arguments("mask")[0].name
    )
    parameter_mask: Any = np.broadcast_to(_combine_masks(call, element_masks, "parameter"), shape)
    if call.spec.result_shape == "reduced":
        parameter_mask = parameter_mask.any(
            call.get_operation_axes(len(shape)), keepdims=bool(call.get_option("keepdims"))
        )
    result_mask = result_mask | parameter_mask
    return call.redispatch(arrays), [result_mask, result_mask]


def _run_norm(
    call: Call, arrays: dict[str, Any], element_masks: dict[str, Any]
) -> tuple[Results, Any]:
    dtype = call.validate_arrays(arrays).dtype
    excluded = element_masks.get("x", False) | _combine_masks(call, element_masks, "extra_data")
    excluded = np.array(np.broadcast_to(excluded, np.shape(call.x)))
    result_mask = (
        excluded if "dy" in arrays else excluded | _combine_masks(call, element_masks, "parameter")
    )
    results = (
        normalize_unmasked_elements(call, arrays, excluded, dtype)
        if excluded.any()
        else call.redispatch(arrays)
    )
    return results, [False if call.spec.result_shape == "weight" else result_mask, excluded]


def _run_elementwise_or_gated(
    call: Call, arrays: dict[str, Any], element_masks: dict[str, Any]
) -> tuple[Results, Any]:
    result_mask: Any = False
    if call.spec.result_shape == "broadcast":
        result_mask = reduce(np.logical_or, element_masks.values() or [False])
    elif call.spec.result_shape != "weight":
        result_mask = _propagate_masks(call, arrays, element_masks)
    result_mask = np.array(result_mask)  # a copy, since this may be the mask of `out`
    return call.redispatch(arrays), [result_mask, result_mask]


def handle_call(call: Call) -> Results:
    containers = call.get_containers()
    arrays = call.arrays | {
        name: _fill_masked_elements(call, name, value) for name, value in containers.items()
    }
    element_masks = {
        k: np.asarray(np.ma.getmaskarray(v))
        for k, v in containers.items()
        if k not in (*OUTPUT_NAMES, "where")
    }
    compute_results = (
        _run_softmax
        if call.spec.get_arguments("mask")
        else _run_norm
        if call.spec.get_arguments("axes")
        else _run_elementwise_or_gated
    )
    results, result_masks = compute_results(call, arrays, element_masks)
    if call.spec.result_shape == "reduced":  # an np.matrix keeps its axis
        result_masks = [np.reshape(mask, np.shape(results[0])) for mask in result_masks]
    result_mask, is_written = np.asarray(result_masks[0]), arrays.get("where", True)
    for name, mask in zip(OUTPUT_NAMES, result_masks, strict=True):
        if name in containers:
            containers[name].mask = np.where(is_written, mask, np.ma.getmaskarray(containers[name]))
        elif name in arrays and NullableArray in call.container_types:
            np.copyto(arrays[name], np.nan, "unsafe", mask & is_written)
    if call.spec.result_shape == "weight" or not call.options.get("subok", True):
        return results

    def wrap_result(result: Any) -> Any:
        wrapped: Any = next(iter(containers.values())).__array_wrap__(np.asanyarray(result))
        if wrapped.__class__ is NullableArray:
            wrapped = wrapped.view(np.ma.MaskedArray)
        # Assigning to .mask would loop over the elements, and take ten times as long as the call.
        wrapped._mask = np.empty_like(wrapped.data, bool, subok=False)
        wrapped._mask[...] = result_mask
        is_scalar = not wrapped.ndim and (call.spec.result_shape == "reduced" or result_mask)
        return wrapped[()] if is_scalar else wrapped

    return call.wrap_results(results, wrap_result)
