"""The dtype, shape and strides of an operator's result, for real and fake tensors alike."""

from typing import Any

import torch

from fastact import _core
from fastact._specs import FunctionSpec
from fastact._tensors import get_operator_dtype


def _get_broadcast_shape(spec: FunctionSpec, arguments: dict[str, Any]) -> list[Any]:
    x, *others = (
        arguments[argument.name].shape
        for argument in spec.arguments
        if (argument is spec.arguments[0] or argument.shape == "broadcast")
        and isinstance(arguments.get(argument.name), torch.Tensor)
    )
    try:
        return list(torch.broadcast_shapes(x, *others) if others else x)
    except RuntimeError as error:
        raise ValueError(
            f"the operands of {spec.qualified_name} could not be broadcast: {error}"
        ) from None


def _get_result_shape(spec: FunctionSpec, arguments: dict[str, Any]) -> list[Any]:
    shape = _get_broadcast_shape(spec, arguments)
    if spec.result_shape in ("broadcast", "full"):
        return shape
    (axis_argument,) = spec.get_arguments("axis", "axes")
    axis = arguments.get("axis", axis_argument.default)
    for d in _core.normalize_axes(axis, len(shape), axis_argument.role == "axes"):
        is_dropped = spec.result_shape == "reduced" and not arguments.get("keepdims")
        shape[d] = None if is_dropped else _core.get_axis_extent(spec.result_shape, shape[d])
    return [extent for extent in shape if extent is not None]


def _get_dimension_order(template: Any, shape: list[Any]) -> list[int]:
    """Outermost first, by the rule of compute_strides_like in the binding."""
    order = list(range(len(shape)))
    if template.ndim != len(shape) or template.is_contiguous():
        return order
    sortable_dims = [
        d for d in order if template.stride(d) != 0 and (template.shape[d] != 1 or shape[d] <= 1)
    ]
    sorted_dims = sorted(sortable_dims, key=lambda d: (-template.stride(d), -template.shape[d]))
    for index, d in zip(sortable_dims, sorted_dims, strict=True):
        order[index] = d
    return order


def allocate_result(
    spec: FunctionSpec, arguments: dict[str, Any], keeps_memory_format: bool
) -> Any:
    """With keeps_memory_format, uses the same memory order as the binding's eager result.
    Otherwise, the result is contiguous unless it has the shape of x, or of the weight."""
    if spec.result_shape == "weight":
        template, shape = arguments["weight"], list(arguments["weight"].shape)
    else:
        template, shape = arguments[spec.arguments[0].name], _get_result_shape(spec, arguments)
    if not keeps_memory_format and list(template.shape) != shape:
        return template.new_empty(shape, dtype=get_operator_dtype(spec, arguments))
    if spec.result_shape == "broadcast":
        tensors = (value for value in arguments.values() if isinstance(value, torch.Tensor))
        template = next((tensor for tensor in tensors if list(tensor.shape) == shape), template)
    order, dtype = _get_dimension_order(template, shape), get_operator_dtype(spec, arguments)
    return torch.empty_permuted(shape, order, dtype=dtype, device=template.device)
