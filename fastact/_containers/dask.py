"""dask arrays: the arguments are validated eagerly, and the function runs lazily on each chunk."""

import math
import operator
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from fastact import _core
from fastact._containers.call import (
    OUTPUT_NAMES,
    Call,
    Results,
    get_shape,
    make_placeholder,
    returns_pair,
)


def _make_operand_placeholder(call: Call, name: str, value: Any) -> Any:
    """An ndarray that passes or fails validation exactly as `value` will once computed."""
    if not isinstance(value, da.Array):
        return value
    operation_axes = call.get_operation_axes(call.get_ndim())
    shape_kind = call.get_shape_kind(name)
    # Replaces an unknown extent, as if x had extent 2 along the operation's axes.
    default_extent = 1 if shape_kind == "broadcast" else _core.get_axis_extent(shape_kind, 2)
    shape = tuple(
        (default_extent if axis in operation_axes else 1) if math.isnan(extent) else extent
        for axis, extent in enumerate(value.shape, -value.ndim)
    )
    if name not in OUTPUT_NAMES and call.operands[name].role == "parameter":
        return make_placeholder(shape, float, call.operands[name].fill_value)
    return make_placeholder(shape, value.dtype)


def _replace_masked_constant(value: Any) -> Any:
    """dask sets attributes on an operand, which np.ma.masked does not allow."""
    return np.ma.MaskedArray(0.0, True) if value is np.ma.masked else value


def _expand_to_ndim(value: Any, ndim: int) -> Any:
    value = _replace_masked_constant(value)
    array = value if isinstance(value, da.Array) else da.asanyarray(np.asanyarray(value))
    return array[(None,) * (ndim - array.ndim)]


def _call_on_chunks(
    function: Any, names: list[str], constants: dict[str, Any], *chunks: Any
) -> Any:
    arguments = dict(zip(names, chunks, strict=True)) | constants
    if "out" in arguments:  # it only supplies the elements where `where` is False
        arguments["out"] = np.asanyarray(arguments["out"]).copy()
    return function(**arguments)


def _map_chunks(
    call: Call, arrays: dict[str, Any], core_extents: dict[int, float], dtype: Any, **options: Any
) -> Any:
    """`core_extents` maps each axis that must not be chunked to the result's extent along it."""
    ndim = call.get_ndim()
    chunked_arrays = {k: v for k, v in arrays.items() if isinstance(v, da.Array) or np.ndim(v)}
    arrays = {name: _replace_masked_constant(value) for name, value in arrays.items()}
    constants = {
        name: value for name, value in arrays.items() if name not in chunked_arrays
    } | call.options
    blockwise_arguments: list[Any] = []
    for name, value in chunked_arrays.items():
        array = _expand_to_ndim(value, ndim)
        if not math.isnan(array.size) and any(array.numblocks[axis] > 1 for axis in core_extents):
            array = array.rechunk(
                {axis: -1 if axis in core_extents else "auto" for axis in range(-ndim, 0)}
            )
        # An index that the result lacks makes dask concatenate the chunks along that axis.
        blockwise_arguments += (
            array,
            tuple(
                f"{name}{axis}" if axis in core_extents else str(axis) for axis in range(-ndim, 0)
            ),
        )
    template = next(value for value in call.arrays.values() if isinstance(value, da.Array))
    return da.blockwise(
        partial(_call_on_chunks, call.function, list(chunked_arrays), constants),
        tuple(map(str, range(-ndim, 0))),
        *blockwise_arguments,
        new_axes={str(axis): extent for axis, extent in core_extents.items()},
        concatenate=True,
        meta=da.utils.meta_from_array(template, ndim, dtype),
        token=call.spec.qualified_name,
        **options,
    )


def _compute_weight_gradient(call: Call, dtype: Any) -> Any:
    """Each chunk's partial sum is float64, so that the final reduction loses no precision."""
    arrays, ndim = call.get_inputs(), call.get_ndim()
    weight = call.spec.get_arguments("weight")[0].name
    first_name, weight_ndim = next(iter(arrays)), len(get_shape(arrays[weight]))
    if call.options.pop("dtype", None) is not None:  # it must not round the partial sums
        for argument in call.spec.get_arguments("data"):
            arrays[argument.name] = _expand_to_ndim(arrays[argument.name], ndim).astype(dtype)
    arrays[first_name] = _expand_to_ndim(arrays[first_name], ndim).astype(float)
    arrays[weight] = _expand_to_ndim(np.ones(()) if not weight_ndim else arrays[weight], ndim)
    summed_axes = tuple(axis for axis in range(-ndim, 0) if arrays[weight].shape[axis] == 1)
    core_extents = {axis: arrays[weight].shape[axis] for axis in call.get_operation_axes(ndim)}
    chunk_extents = {str(axis): 1 for axis in summed_axes if axis not in core_extents}
    partial_sums = _map_chunks(call, arrays, core_extents, float, adjust_chunks=chunk_extents)
    return partial_sums.sum(summed_axes, keepdims=True).astype(dtype)[(0,) * (ndim - weight_ndim)]


def _get_broadcast_extent(call: Call, axis: int) -> Any:
    extents = [shape[axis] for shape in call.get_broadcast_operand_shapes() if len(shape) >= -axis]
    return next((extent for extent in extents if extent != 1), 1)


def _compute_results(call: Call, dtype: Any) -> Results:
    arrays, ndim = dict(call.arrays), call.get_ndim()
    operation_axes = call.get_operation_axes(ndim)
    dropped_axes = (
        operation_axes
        if call.spec.get_arguments("keepdims") and not call.get_option("keepdims")
        else ()
    )
    call.options |= {argument.name: True for argument in call.spec.get_arguments("keepdims")}
    for name, value in arrays.items():
        if call.get_shape_kind(name) == "reduced" and get_shape(value):
            keepdims_index = tuple(
                None if axis in dropped_axes else slice(None) for axis in range(-ndim, 0)
            )
            arrays[name] = _expand_to_ndim(value, ndim - len(dropped_axes))[keepdims_index]
    causal_axes = range(-ndim, 0)[-2:] if call.get_option("causal") else ()
    core_extents = {axis: _get_broadcast_extent(call, axis) for axis in causal_axes}
    for axis in operation_axes:
        core_extents[axis] = _core.get_axis_extent(
            call.spec.result_shape, _get_broadcast_extent(call, axis)
        )
    result = _map_chunks(call, arrays, core_extents, dtype)
    results = [result]
    if returns_pair(call.spec, call.options):  # each chunk is then a tuple of two arrays
        results = [result.map_blocks(operator.getitem, i, meta=result._meta) for i in (0, 1)]
    if call.spec.result_shape != "reduced":
        return tuple(results)
    index = tuple(0 if axis in dropped_axes else slice(None) for axis in range(-ndim, 0))
    return tuple(result[index] for result in results)


@np.errstate(all="ignore")
def _add_without_warnings(x: Any, residual: Any) -> Any:
    return x + residual


def _sum_with_residual(call: Call, dtype: Any) -> Any:
    ndim = call.get_ndim()
    x, residual = (
        _expand_to_ndim(value, ndim).astype(dtype)
        for value in (call.x, call.arrays.get("residual", -0.0))
    )
    index = tuple(range(ndim))
    return da.blockwise(_add_without_warnings, index, x, index, residual, index, meta=x._meta)


def _write_output(out: Any, result: Any) -> None:
    if isinstance(out, da.Array):
        out[...] = result.astype(out.dtype)
    else:
        with np.errstate(all="ignore"):
            out[...] = result.compute() if isinstance(result, da.Array) else result


def handle_call(call: Call) -> Results:
    placeholders = {
        name: _make_operand_placeholder(call, name, value) for name, value in call.arrays.items()
    }
    dtype = call.validate_arrays(placeholders).dtype
    if "where" in placeholders or "casting" in call.options:
        # NumPy validates these keywords, in a call on empty arrays.
        call.redispatch(
            {
                k: np.empty(0, v.dtype) if isinstance(v, np.ndarray) else v
                for k, v in placeholders.items()
            }
        )
    outputs = {name: call.arrays[name] for name in OUTPUT_NAMES if name in call.arrays}
    if da.array_expr_enabled() and any(isinstance(out, da.Array) for out in outputs.values()):
        raise NotImplementedError(
            f"{call.spec.qualified_name}: out and sum_out cannot be dask arrays under "
            "array.query-planning"
        )
    arrays = call.get_inputs()
    if "where" in arrays and outputs:
        arrays["out"], dtype = outputs["out"].copy(), outputs["out"].dtype
    call = Call(call.function, call.operands, arrays, dict(call.options), call.container_types)
    if not call.get_containers():
        results = call.redispatch(arrays)
    elif call.spec.result_shape == "weight":
        results = (_compute_weight_gradient(call, dtype),)
    else:
        results = _compute_results(call, dtype)
    if "out2" in outputs and call.spec.get_arguments("sum_out"):
        results = (results[0], _sum_with_residual(call, dtype))
    for name, result in zip(OUTPUT_NAMES, results, strict=False):
        if name in outputs:
            _write_output(outputs[name], result)
    return results
