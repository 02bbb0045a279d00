"""The operators' gradients, from the .backward and .weight_grad specs.

torch.library.register_autograd would silently drop a forward-mode tangent.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch

import fastact
from fastact._specs import SPECS, FunctionSpec
from fastact._tensors import (
    call_below_autograd,
    get_operator_dtype,
    is_forward_mode_active,
    is_grad_required,
    is_transform_active,
)
from fastact.torch._schemas import OPERATOR_ARGUMENTS

NameArguments = Callable[[tuple[Any, ...]], dict[str, Any]]


def _get_differentiable_operands(spec: FunctionSpec) -> set[str]:
    if f"{spec.qualified_name}.backward" not in SPECS:
        return set()
    weights = {"weight"} if f"{spec.qualified_name}.weight_grad" in SPECS else set()
    return (
        {argument.name for argument in spec.get_arguments("data")} | {"bias", "residual"} | weights
    )


# For each spec, the operands that have a derivative.
DIFFERENTIABLE = {
    qualified_name: _get_differentiable_operands(spec) for qualified_name, spec in SPECS.items()
}


def make_no_derivative_error(spec: FunctionSpec, name: str) -> Exception:
    if not DIFFERENTIABLE[spec.qualified_name]:
        return RuntimeError(
            f"fastact has no second derivatives, but {name} of {spec.qualified_name} "
            "requires a gradient"
        )
    return ValueError(
        f"{name} requires a gradient, but {spec.qualified_name} has no derivative with respect "
        f"to it; pass {name}.detach() if it is a constant"
    )


def add_residual(spec: FunctionSpec, arguments: dict[str, Any]) -> Any:
    """The sum x + residual, as a norm writes it to sum_out."""
    dtype = get_operator_dtype(spec, arguments)
    x = arguments["x"].to(dtype)
    return x + arguments["residual"].to(dtype).expand_as(x)


def _compute_norm_input(spec: FunctionSpec, arguments: dict[str, Any]) -> Any:
    """As in the kernels, a row in which a 16-bit sum overflows keeps its float32 sum."""
    rounded_sum = add_residual(spec, arguments)
    if rounded_sum.itemsize > 2:
        return rounded_sum
    has_overflow = rounded_sum.isinf().any(arguments.get("axis", -1), keepdim=True)
    return torch.where(
        has_overflow, arguments["x"].float() + arguments["residual"].float(), rounded_sum
    )


def _call_function(qualified_name: str, arguments: dict[str, Any], **overrides: Any) -> Any:
    """The public function dispatches to the operator if the backward pass is being traced."""
    merged, accepted = arguments | overrides, OPERATOR_ARGUMENTS[qualified_name]
    return attrgetter(qualified_name)(fastact)(**{k: v for k, v in merged.items() if k in accepted})


def _promote_like(operand: Any, gradient: Any) -> Any:
    """Prevents rounding a float32 parameter's gradient to the 16-bit dtype of x."""
    return gradient.to(torch.promote_types(gradient.dtype, operand.dtype))


def _compute_gradients(
    spec: FunctionSpec, arguments: dict[str, Any], dy: Any, required_names: set[str]
) -> dict[str, Any]:
    """Autograd reduces each gradient to its operand's shape and casts it to its dtype."""
    if "residual" in arguments:
        arguments = arguments | {"x": _compute_norm_input(spec, arguments)}
    gradients, is_bias_before_activation = {}, spec.result_shape == "broadcast"
    if required_names - ({"weight"} if is_bias_before_activation else {"weight", "bias"}):
        results = _call_function(f"{spec.qualified_name}.backward", arguments, dy=dy)
        data_names = [argument.name for argument in spec.get_arguments("data")]
        gradients = dict(
            zip(data_names, results if len(data_names) > 1 else [results], strict=True)
        )
    if "residual" in required_names:
        gradients["residual"] = _promote_like(arguments["residual"], gradients["x"])
    if "bias" in required_names:
        gradients["bias"] = _promote_like(
            arguments["bias"], gradients["x"] if is_bias_before_activation else dy
        )
    if "weight" in required_names:
        x = arguments["x"]
        if is_bias_before_activation and "bias" in arguments:
            compute_dtype = torch.promote_types(dy.dtype, torch.float32)
            x = x.to(compute_dtype) + arguments["bias"].to(compute_dtype)
        promoted_dy = _promote_like(arguments["weight"], dy)
        gradients["weight"] = _call_function(
            f"{spec.qualified_name}.weight_grad", arguments, x=x, dy=promoted_dy
        )
    return gradients


class Fastact(torch.autograd.Function):  # type: ignore[misc]
    """The class name appears in a result's grad_fn."""

    @staticmethod
    def forward(
        ctx: Any, operator: Any, spec: FunctionSpec, name_arguments: NameArguments, *values: Any
    ) -> Any:
        result = call_below_autograd(operator, values)
        ctx.spec, ctx.name_arguments = spec, name_arguments
        ctx.options = [None if isinstance(value, torch.Tensor) else value for value in values]
        ctx.save_for_backward(*(v if isinstance(v, torch.Tensor) else None for v in values))
        if isinstance(result, tuple) and spec.get_arguments("sign"):
            ctx.mark_non_differentiable(result[1])
        return result

    @staticmethod
    def backward(ctx: Any, dy: Any, *unused_gradients: Any) -> tuple[Any, ...]:
        pairs = zip(ctx.saved_tensors, ctx.options, strict=True)
        arguments = ctx.name_arguments(
            tuple(option if saved is None else saved for saved, option in pairs)
        )
        needs_input_grad = ctx.needs_input_grad[3:]
        names = list(OPERATOR_ARGUMENTS[ctx.spec.qualified_name])
        required_names = {
            name for name, needs_grad in zip(names, needs_input_grad, strict=False) if needs_grad
        }
        for name in required_names - DIFFERENTIABLE[ctx.spec.qualified_name]:
            raise make_no_derivative_error(ctx.spec, name)
        dense_dy = dy if dy.layout is torch.strided else dy.to_dense()
        gradient_by_name = _compute_gradients(ctx.spec, arguments, dense_dy, required_names)
        gradients = [
            gradient_by_name[name] if name in required_names else None for name in names
        ] + [None]
        return None, None, None, *gradients[: len(needs_input_grad)]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(
            f"fastact.{ctx.spec.qualified_name} does not support forward mode"
        )


def call_with_autograd(
    operator: Any, spec: FunctionSpec, name_arguments: NameArguments, *values: Any
) -> Any:
    """An operator's Autograd kernel."""
    if is_forward_mode_active() or any(map(is_grad_required, values)):
        if is_transform_active():
            raise NotImplementedError(
                f"torch.func cannot differentiate fastact.{spec.qualified_name}; "
                "use torch.autograd.grad"
            )
        return Fastact.apply(operator, spec, name_arguments, *values)
    return call_below_autograd(operator, values)
