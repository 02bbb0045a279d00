"""Registers torch.ops.fastact.NAME for every spec: silu, silu_grad, silu_backward and so on."""

from functools import partial
from operator import attrgetter
from typing import Any

import torch

import fastact
from fastact._specs import SPECS, FunctionSpec
from fastact._tensors import call_on_views, get_operator_dtype
from fastact.torch._autograd import call_with_autograd
from fastact.torch._batching import call_batched
from fastact.torch._results import allocate_result
from fastact.torch._schemas import OPERATOR_ARGUMENTS, format_schema, get_operator_name

_LIBRARY = torch.library.Library("fastact", "DEF")


def _register_operator(spec: FunctionSpec, with_sign: bool) -> None:
    name, function = get_operator_name(spec, with_sign), attrgetter(spec.qualified_name)(fastact)
    declared_arguments = list(OPERATOR_ARGUMENTS[spec.qualified_name].values())
    options = {argument.name: True for argument in spec.get_arguments("sign") if with_sign}
    is_pair = spec.result_count == 2 or with_sign

    def name_arguments(values: tuple[Any, ...]) -> dict[str, Any]:
        """The dispatcher omits trailing arguments that equal their defaults."""
        return {
            argument.name: value
            for argument, value in zip(declared_arguments, values, strict=False)
            if value is not None or argument.role == "axes"
        }

    def allocate_results(*values: Any) -> Any:
        keeps_memory_format = len(values) > len(declared_arguments) and values[-1]
        first_result = allocate_result(spec, name_arguments(values), keeps_memory_format)
        return (first_result, torch.empty_like(first_result)) if is_pair else first_result

    def run_kernel(*values: Any) -> Any:
        arguments = name_arguments(values)
        if spec.result_shape == "weight":  # else a wider weight would widen the result
            arguments["weight"] = arguments["weight"].to(get_operator_dtype(spec, arguments))
        # The strides must match the fake kernel's. For contiguous operands they do, and fastact's
        # allocator is faster.
        is_contiguous = all(v.is_contiguous() for v in values if isinstance(v, torch.Tensor))
        return call_on_views(
            function, arguments | options, None if is_contiguous else allocate_results(*values)
        )

    _LIBRARY.define(format_schema(spec, with_sign), tags=[torch.Tag.pt2_compliant_tag])
    operator = getattr(torch.ops.fastact, name).default
    _LIBRARY.impl(name, run_kernel, "CPU")
    _LIBRARY.impl(name, partial(call_with_autograd, operator, spec, name_arguments), "Autograd")
    torch.library.register_vmap(operator, partial(call_batched, operator, spec), lib=_LIBRARY)
    torch.library.register_fake(operator, allocate_results, lib=_LIBRARY)


def register_operators() -> None:
    for spec in SPECS.values():
        _register_operator(spec, with_sign=False)
        if spec.get_arguments("sign"):
            _register_operator(spec, with_sign=True)
