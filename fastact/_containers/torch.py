"""Views CPU tensors as ndarrays, and results as tensors, without copying.

A call that PyTorch records or traces is dispatched to its operator in fastact.torch instead.
"""

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.overrides import handle_torch_function, has_torch_function

from fastact import _core, _tensors
from fastact._containers.call import OUTPUT_NAMES, Call, Results, returns_pair
from fastact._specs import REQUIRED

_tensors.register_torch()


def _needs_operator(name: str, tensor: Any) -> bool:
    return bool(
        _tensors.is_grad_required(tensor)
        or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        or not _tensors.has_storage(tensor)  # such as a batch of a vectorized jacobian
        or (name in OUTPUT_NAMES and tensor.is_neg())
        or (
            _tensors.is_forward_mode_active() and forward_ad.unpack_dual(tensor).tangent is not None
        )
    )


def _get_arguments(call: Call) -> dict[str, Any]:
    """The call's arguments, keyed by the function's public parameter names."""
    arguments, (out, out2) = call.get_inputs() | call.options, map(call.arrays.get, OUTPUT_NAMES)
    if returns_pair(call.spec, call.options):
        out, out2 = None if out is out2 is None else (out, out2), None
    outputs = {"out": out, "sum_out": out2}
    return arguments | {name: value for name, value in outputs.items() if value is not None}


def _convert_to_results(call: Call, returned: Any) -> Results:
    if returns_pair(call.spec, call.options):
        return tuple(returned)
    return returned, call.arrays.get("out2")


@cache
def _import_operators() -> Any:
    """Imports the package, not a submodule, which would acquire the two import locks in the
    opposite order to a concurrent `import fastact.torch`."""
    return import_module("fastact.torch")


def _call_torch_function(call: Call, tensors: tuple[Any, ...]) -> Any:
    """As in torch.nn.functional, the required operands are passed by position."""
    keywords = _get_arguments(call)
    positional_arguments = [
        keywords.pop(a.name) for a in call.spec.arguments if a.default is REQUIRED
    ]
    return handle_torch_function(call.function, tensors, *positional_arguments, **keywords)


def _has_other_containers(call: Call) -> bool:
    supported_types = (torch.Tensor, int, float, list, tuple, np.generic)
    return any(
        type(v) is not np.ndarray and not isinstance(v, supported_types)
        for v in call.arrays.values()
    )


def _needs_ml_dtypes(call: Call) -> bool:
    """NumPy and other containers need ml_dtypes.bfloat16, whereas the kernels accept raw bits."""
    has_ufunc_keywords = any(
        name in call.arrays or name in call.options for name in _core.UFUNC_KEYWORDS
    )
    if has_ufunc_keywords or _has_other_containers(call):
        return True
    dtype_operand_names = [
        *OUTPUT_NAMES,
        *(a.name for a in call.spec.get_arguments("data", "extra_data", "weight")),
    ]
    dtypes = {
        getattr(call.arrays[name], "dtype", None)
        for name in dtype_operand_names
        if name in call.arrays
    }
    return len(dtypes) > 1 and any(name in call.arrays for name in OUTPUT_NAMES)


def _apply_promotion(call: Call) -> Any:
    """Returns the result's dtype, or None where NumPy's rules apply: if no data operand is a
    tensor, if another container is present, or for `dtype` with `casting`."""
    dtype = call.options.get("dtype")
    if (
        _tensors.has_tensor_data(call.spec, call.arrays)
        and not _has_other_containers(call)
        and (dtype is None or "casting" not in call.options)
    ):
        operands, dtype = _tensors.promote_data(
            call.spec, call.arrays, call.options.pop("dtype", None)
        )
        call.arrays |= operands
        return dtype
    if dtype is torch.bfloat16:
        call.options["dtype"] = import_module("ml_dtypes").bfloat16
    elif isinstance(dtype, torch.dtype):
        call.options["dtype"] = str(dtype).removeprefix("torch.")
    return None


def _view_operand(call: Call, name: str, tensor: Any) -> Any:
    view = _tensors.view_as_array(name, tensor.bool() if name == "where" else tensor)
    if name not in OUTPUT_NAMES and _has_other_containers(call):
        # A lazy container would keep the view, and the tensor may be resized later.
        view = _core.copy_operand(view)
    if view.dtype is _core.RAW_BFLOAT16 and _needs_ml_dtypes(call):
        return view.view(import_module("ml_dtypes").bfloat16)
    return view


def _convert_result(result: Any) -> Any:
    """A result in another container is not converted, since a tensor has no labels and no mask."""
    if not isinstance(result, np.ndarray | np.generic) or (
        hasattr(result, "mask") and result.mask.any()
    ):
        return result
    return _core.convert_result_to_tensor(result)


def _call_on_views(call: Call, tensors: dict[str, Any]) -> Results:
    if _tensors.is_forward_mode_active():
        _tensors.check_constants(call.spec, call.arrays | call.options)
    for name, tensor in tensors.items():
        if name in OUTPUT_NAMES:
            _tensors.check_writable(call.get_parameter_name(name), tensor)
        else:
            _tensors.view_as_array(name, tensor)  # raises before a cast could read the tensor
    dtype = _apply_promotion(call)
    views = {
        name: _view_operand(call, name, value)
        for name, value in call.arrays.items()
        if isinstance(value, torch.Tensor)
    }
    results = _core.call_on_torch_threads(lambda: call.redispatch(call.arrays | views))
    for name in tensors.keys() & OUTPUT_NAMES:
        torch.autograd.graph.increment_version(tensors[name])  # so that autograd sees the write
    if dtype is None:
        return call.wrap_results(results, _convert_result)
    return call.wrap_results(
        results, lambda result: _core.convert_result_to_tensor(result).to(dtype)
    )


def handle_call(call: Call) -> Results:
    tensors = call.get_containers()
    if has_torch_function(values := tuple(tensors.values())):
        return _convert_to_results(call, _call_torch_function(call, values))
    if _tensors.is_traced() or any(_needs_operator(*item) for item in tensors.items()):
        returned = _import_operators().call_operator(call.spec, _get_arguments(call))
        return _convert_to_results(call, returned)
    return _call_on_views(call, tensors)
