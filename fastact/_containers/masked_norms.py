"""Excludes masked elements from the rows of a norm, since the norms have no mask parameter."""

from typing import Any

import numpy as np

from fastact._containers.call import OUTPUT_NAMES, Call, Results


def normalize_unmasked_elements(
    call: Call, arrays: dict[str, Any], excluded: Any, dtype: Any
) -> Results:
    """Makes one call for each group of rows with the same number of unmasked elements."""
    operation_axes = call.get_operation_axes(excluded.ndim)
    trailing_axes = tuple(range(-len(operation_axes), 0))

    def move_axes_last(array: Any) -> Any:
        return np.moveaxis(array, operation_axes, trailing_axes)

    inputs = {name: value for name, value in arrays.items() if name not in OUTPUT_NAMES}
    is_weight_gradient = call.spec.result_shape == "weight"
    options = call.options | {"axis": -1}
    if is_weight_gradient:  # compute it per element, and sum to the weight's shape below
        if options.pop("dtype", None) is not None:
            with np.errstate(all="ignore"):
                inputs |= {name: np.asarray(inputs[name], dtype) for name in ("x", "dy")}
        inputs |= {"x": np.asarray(inputs["x"], float), "weight": np.ones(excluded.shape, bool)}
    full_results = [
        np.zeros(excluded.shape, float if is_weight_gradient else dtype)
        for _ in {"out", *arrays} & {*OUTPUT_NAMES}
    ]
    is_included = move_axes_last(~excluded)
    row_lengths = is_included.sum(trailing_axes, keepdims=True)
    for row_length in np.unique(row_lengths[row_lengths > 0]):
        is_selected = is_included & (row_lengths == row_length)
        compacted = inputs | {
            name: move_axes_last(np.broadcast_to(value, excluded.shape))[is_selected].reshape(
                -1, row_length
            )
            for name, value in inputs.items()
            if type(value) not in (int, float)
        }
        if "out2" in arrays:
            compacted["out2"] = np.empty(compacted["x"].shape, dtype)
        results = Call(call.function, call.operands, compacted, options, ()).redispatch(compacted)
        for full_result, result in zip(full_results, results, strict=True):
            move_axes_last(full_result)[is_selected] = result.ravel()
    with np.errstate(all="ignore"):
        if is_weight_gradient:
            full_results = [
                _sum_to_shape(np.shape(arrays["weight"]), full_results[0]).astype(dtype)
            ]
        for name, full_result in zip(OUTPUT_NAMES, full_results, strict=False):
            if name in arrays:
                np.copyto(arrays[name], full_result, where=is_weight_gradient or ~excluded)
    return tuple(full_result[()] for full_result in full_results)


def _sum_to_shape(shape: tuple[int, ...], terms: Any) -> Any:
    padded_shape = (1,) * (terms.ndim - len(shape)) + shape
    return np.reshape(terms.sum(tuple(np.flatnonzero(np.equal(padded_shape, 1)))), shape)
