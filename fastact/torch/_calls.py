"""Converts a function call to an operator call. torch.compile traces this entire module."""

from typing import Any

import numpy as np
import torch

from fastact import _core, _tensors
from fastact._misuse import reject_normalized_shape
from fastact._outputs import check_output
from fastact._specs import OPERAND_ROLES, REQUIRED, Argument, FunctionSpec
from fastact.torch._autograd import DIFFERENTIABLE, add_residual, make_no_derivative_error
from fastact.torch._schemas import OPERATOR_ARGUMENTS, get_operator_name

_WHILE_TRACING = "while PyTorch records or traces the call"


def bind_arguments(
    spec: FunctionSpec, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    names = [argument.name for argument in spec.arguments if not argument.keyword_only]
    if len(args) > len(names) or any(name in kwargs for name in names[: len(args)]):
        raise TypeError(
            f"{spec.qualified_name}() got too many positional arguments, or one of them also as "
            f"a keyword: it takes {len(names)}, got {len(args)}"
        )
    return {**dict(zip(names, args, strict=False)), **kwargs}


def _convert_operand(argument: Argument, value: Any) -> Any:
    """Returns a tensor or a Python number."""
    is_numpy_or_list = isinstance(value, (list, tuple, np.generic)) or type(value) is np.ndarray
    if argument.role.endswith("data") and is_numpy_or_list:
        return value  # promote_data converts it
    value = _tensors.convert_to_tensor(value)
    if isinstance(value, torch.Tensor):
        _tensors.check_readable(argument.name, value)
    elif not isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        raise TypeError(f"{argument.name} cannot be a {type(value).__name__} {_WHILE_TRACING}")
    return value


def _convert_axis(value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, (int, np.integer, torch.SymInt)):
        raise TypeError(f"axis must be an integer, not {type(value).__name__}")
    return int(value) if isinstance(value, np.integer) else value


def _box_parameter(argument: Argument, number: Any) -> Any:
    """An integer mask is not additive, so only its sign matters."""
    if argument.role == "mask" and isinstance(number, int):
        return torch.scalar_tensor(min(max(number, -1), 1), dtype=torch.int64, device="cpu")
    return _tensors.box_number(number, torch.float64)


def _convert_option(argument: Argument, value: Any) -> Any:
    if argument.role == "number" and isinstance(value, (int, np.generic, np.ndarray)):
        return float(value)
    return bool(value) if isinstance(argument.default, bool) else value


def _prepare_operator_arguments(
    spec: FunctionSpec, call_arguments: dict[str, Any]
) -> tuple[dict[str, Any], Any]:
    """The operator's arguments, and the dtype to cast its results to."""
    arguments: dict[str, Any] = {}
    for name, argument in OPERATOR_ARGUMENTS[spec.qualified_name].items():
        value = call_arguments.get(name, argument.default)
        if argument.role == "axis":
            arguments[name] = _convert_axis(value)
        elif argument.role == "axes" and value is not None:  # as a list, which may be symbolic
            arguments[name] = [
                _convert_axis(d) for d in (value if type(value) in (tuple, list) else [value])
            ]
        elif argument.role not in OPERAND_ROLES:
            arguments[name] = _convert_option(argument, value)
        elif value is REQUIRED or (value is None and argument.default is not None):
            raise TypeError(
                f"{spec.qualified_name}() is missing argument {name!r}, which cannot be None"
            )
        elif name in call_arguments and value is not None:
            arguments[name] = _convert_operand(argument, value)
            if _tensors.is_grad_required(value) and name not in DIFFERENTIABLE[spec.qualified_name]:
                raise make_no_derivative_error(spec, name)
    operands, dtype = _tensors.promote_data(spec, arguments, call_arguments.get("dtype"))
    arguments.update(operands)
    for name, argument in OPERATOR_ARGUMENTS[spec.qualified_name].items():
        value = arguments.get(name)
        if argument.role in OPERAND_ROLES and not (value is None or torch.is_tensor(value)):
            arguments[name] = _box_parameter(argument, value)
    return arguments, dtype


def _check_output_tensor(spec: FunctionSpec, name: str, out: Any, result: Any) -> None:
    if not isinstance(out, torch.Tensor):
        raise TypeError(f"{name} must be a tensor {_WHILE_TRACING}, not {type(out).__name__}")
    _tensors.check_writable(name, out)
    shape = result.shape
    if spec.result_shape == "broadcast" and result.ndim <= out.ndim:  # it may broadcast to out
        padded_shape = [1] * (out.ndim - result.ndim) + list(shape)
        shape = tuple(
            out_extent if extent == 1 else extent
            for extent, out_extent in zip(padded_shape, out.shape, strict=True)
        )
    check_output(name, out, tuple(shape), result.dtype, out.dtype.is_floating_point)


def _write_outputs(spec: FunctionSpec, writes: list[tuple[str, Any, Any]]) -> None:
    """Each of `writes` is (name, output, result). Performs either all of them or none."""
    for name, out, result in writes:
        _check_output_tensor(spec, name, out, result)
    if len(writes) == 2 and not torch.compiler.is_compiling():
        # An empty copy runs autograd's and vmap's checks on the second output before any write.
        _, out, result = writes[1]
        out[None][:0].copy_(result[None][:0])
    for _, out, result in writes:
        out.copy_(result)


def _unpack_outputs(spec: FunctionSpec, out: Any, result_count: int) -> tuple[Any, ...]:
    if out is None or out is Ellipsis:
        return (None,) * result_count
    outputs = out if isinstance(out, tuple) else (out,)
    if len(outputs) != result_count:
        raise TypeError(
            f"out must be {'a pair of tensors' if result_count > 1 else 'one tensor'}, "
            f"got {len(outputs)}"
        )
    return outputs


def _is_overwritten(value: Any, outputs: list[Any]) -> bool:
    """A write to any view of a tensor counts as a write to all of its views."""
    bases = [_tensors.get_base(out) for out in outputs if isinstance(out, torch.Tensor)]
    return isinstance(value, torch.Tensor) and any(_tensors.get_base(value) is b for b in bases)


def _has_overlap(first: Any, second: Any) -> bool:
    """A tensor that is being traced may have no memory to compare."""
    if torch.compiler.is_compiling() or _core.is_tracing_or_mode_active():
        return first is second
    views = [_core.view_tensor(t) for t in (first, second) if type(t) is torch.Tensor]
    valid_views = [view for view in views if view is not None]
    return first is second or (
        len(valid_views) == 2 and np.shares_memory(valid_views[0], valid_views[1])
    )


def call_operator(spec: FunctionSpec, call_arguments: dict[str, Any]) -> Any:
    """Writes `out` with copy_, which autograd and the tracers support."""
    names = [argument.name for argument in spec.arguments]
    for name in call_arguments:
        if name not in names and name != "dtype":
            raise TypeError(f"{spec.qualified_name}() cannot take {name!r} {_WHILE_TRACING}")
    if spec.get_arguments("axes"):
        reject_normalized_shape(
            spec.qualified_name, call_arguments.get("x"), call_arguments.get("weight")
        )
    _tensors.check_constants(spec, call_arguments)
    with_sign = bool(call_arguments.get("return_sign"))
    outputs = _unpack_outputs(
        spec, call_arguments.get("out"), 2 if with_sign else spec.result_count
    )
    (arguments, dtype), sum_out = (
        _prepare_operator_arguments(spec, call_arguments),
        call_arguments.get("sum_out"),
    )
    output_tensors = [out for out in (*outputs, sum_out) if out is not None]
    if len(output_tensors) == 2 and _has_overlap(*output_tensors):
        raise ValueError(
            "out[0] and out[1] overlap in memory"
            if sum_out is None
            else "out and sum_out overlap in memory"
        )
    is_transformed = _tensors.is_transform_active()  # a transform hides requires_grad
    if output_tensors and (
        is_transformed or any(map(_tensors.is_grad_required, arguments.values()))
    ):
        # The backward pass needs the values that are about to be overwritten.
        arguments = {
            name: value.clone() if _is_overwritten(value, output_tensors) else value
            for name, value in arguments.items()
        }
    residual_sum: Any = arguments.get("x")
    if sum_out is not None and "residual" in arguments:
        residual_sum = add_residual(spec, arguments)
        if (
            residual_sum.itemsize > 2
        ):  # a 16-bit sum may have overflowed, so the kernel adds it again
            arguments["x"] = residual_sum
            del arguments["residual"]

    operator = getattr(torch.ops.fastact, get_operator_name(spec, with_sign)).default
    returned = operator(**arguments, keep_memory_format=True)
    results = [
        r if r.dtype is dtype else r.to(dtype)
        for r in (returned if len(outputs) > 1 else [returned])
    ]
    if not output_tensors:
        return tuple(results) if len(outputs) > 1 else results[0]
    writes = [("out", out, result) for out, result in zip(outputs, results, strict=True)]
    if sum_out is not None:
        writes.insert(0, ("sum_out", sum_out, residual_sum.to(dtype)))
    _write_outputs(spec, [write for write in writes if write[1] is not None])
    return_values = [
        result if out is None else out for out, result in zip(outputs, results, strict=True)
    ]
    return tuple(return_values) if len(outputs) > 1 else return_values[0]
