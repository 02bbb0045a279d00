"""PyTorch's rules for operands and outputs, and ndarray views of tensors.

The adapter and the operators share this module, which imports neither. It is the only Python
module that uses PyTorch's private modules; the binding also reads the forward-mode level and looks
for Dynamo. torch.compile traces the checks and the conversions.
"""

import contextlib
import ctypes
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from fastact import _core
from fastact._specs import OPERAND_ROLES, FunctionSpec

MAX_NDIM = 64  # NumPy's limit
FLOATING_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_DTYPE_NAMES = "float64 float32 float16 bool int8 int16 int32 int64 uint8 uint16 uint32 uint64"
_NUMPY_DTYPES = {getattr(torch, name): np.dtype(name) for name in _DTYPE_NAMES.split()}
_NUMPY_DTYPES[torch.bfloat16] = _core.RAW_BFLOAT16
_TORCH_DTYPES = {numpy_dtype: dtype for dtype, numpy_dtype in _NUMPY_DTYPES.items()}
_OUTPUT_NAMES = ("out", "out2", "sum_out")

# Part of TorchScript. If PyTorch removes it, there is no JIT tracer, and bool() returns False.
_is_jit_tracing = getattr(torch._C, "_is_tracing", bool)
_TRACER_PREDICATES = (
    _is_jit_tracing,
    torch._C._len_torch_dispatch_stack,
    torch._C._are_functorch_transforms_active,
)


def _is_forked() -> bool:
    """Linux's PF_FORKNOEXEC flag."""
    return bool(int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]) & 0x40)


@cache
def register_torch() -> None:
    """Registers PyTorch's types and thread pool with the binding. Must precede any tensor call."""
    predicates = (*_TRACER_PREDICATES, torch._C._is_torch_function_mode_enabled)
    _core.register_torch_types(torch, torch._C._from_dlpack, predicates)
    with contextlib.suppress(AttributeError, OSError):  # not Linux
        if not _is_forked():  # in a forked child, libgomp would wait for its parent's threads
            library = ctypes.CDLL(torch._C.__file__)
            entry_points = library.torch_parallel_for, library.torch_get_num_threads
            _core.register_torch_thread_pool(
                *(ctypes.cast(f, ctypes.c_void_p).value or 0 for f in entry_points)
            )


def is_traced() -> bool:
    """Narrower than is_tracing_or_mode_active, which is true even under a default device."""
    return any(predicate() for predicate in _TRACER_PREDICATES) or bool(
        torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    )


def is_forward_mode_active() -> bool:
    return bool(forward_ad._current_level >= 0)


def is_transform_active() -> bool:
    """Whether a torch.func transform, such as vmap, is running."""
    return bool(torch._C._are_functorch_transforms_active())


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def has_storage(tensor: Any) -> bool:
    return bool(torch._C._has_storage(tensor))


def call_below_autograd(operator: Any, values: tuple[Any, ...]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*values)


def is_grad_required(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled()


def get_base(tensor: Any) -> Any:
    return tensor if tensor._base is None else tensor._base


def check_readable(name: str, tensor: Any) -> None:
    if not tensor.is_cpu:
        raise ValueError(f"fastact runs on the CPU, but {name} is on {tensor.device}")
    if tensor.is_nested or tensor.layout is not torch.strided:
        layout = "nested" if tensor.is_nested else tensor.layout
        raise TypeError(f"fastact needs a dense tensor, but {name} is {layout}")
    if tensor.dtype not in _NUMPY_DTYPES:
        raise TypeError(f"{name} has unsupported dtype {tensor.dtype}")
    if tensor.ndim > MAX_NDIM:
        raise ValueError(f"{name} has {tensor.ndim} dimensions, but at most {MAX_NDIM} are allowed")


def check_writable(name: str, tensor: Any) -> None:
    """Raises where a PyTorch in-place operation would. Some of those raise only after writing."""
    check_readable(name, tensor)
    if is_compiling():  # nothing is written until the entire graph has been traced
        return
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    if tensor.numel() and any(stride == 0 and extent > 1 for extent, stride in dimensions):
        cause = "more than one of its elements refers to a single memory location"
    elif tensor.is_inference() and not torch.is_inference_mode_enabled():
        cause = "it is an inference tensor, and inference mode is off"
    elif tensor._is_zerotensor():
        cause = "it is an immutable ZeroTensor"
    elif any(
        is_grad_required(candidate) and candidate.is_leaf
        for candidate in (tensor, get_base(tensor))
    ):
        cause = "it is a leaf that requires grad, or a view of one"
    else:
        return
    raise RuntimeError(f"cannot write to {name} in place, because {cause}")


def _contains_tensor(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return any(_contains_tensor(item) for item in value)
    return isinstance(value, torch.Tensor)


def check_constants(spec: FunctionSpec, arguments: dict[str, Any]) -> None:
    """PyTorch cannot track a tensor that is inside a list or passed as an option."""
    operand_names = [a.name for a in spec.arguments if a.role in OPERAND_ROLES]
    for name, value in arguments.items():
        is_operand = name in operand_names or name == "where"
        if name in _OUTPUT_NAMES or (is_operand and isinstance(value, torch.Tensor)):
            continue
        if _contains_tensor(value):
            expected = (
                "one tensor, not a list of them" if is_operand else "a constant, not a tensor"
            )
            raise TypeError(f"{name} must be {expected}, while PyTorch records or traces the call")


def convert_to_tensor(value: Any) -> Any:
    """Copies an ndarray, a NumPy scalar or a list. Returns any other value unchanged."""
    if not (isinstance(value, (list, tuple, bool, np.generic)) or type(value) is np.ndarray):
        return value
    array = np.array(value)
    if is_compiling():
        return torch.from_numpy(array)
    dtype = _core.result_type(array.dtype)  # raises for an unsupported dtype
    if dtype.name == "bfloat16":
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))


def parse_dtype(value: Any) -> Any:
    """The torch.dtype that a `dtype` argument names, as a PyTorch or a NumPy dtype."""
    dtype = value if isinstance(value, torch.dtype) else getattr(torch, np.dtype(value).name, None)
    if dtype not in FLOATING_DTYPES:
        raise TypeError(f"dtype must be float16, bfloat16, float32 or float64, got {value}")
    return dtype


def get_result_dtype(spec: FunctionSpec, operands: dict[str, Any]) -> Any:
    """As torch.result_type: floating tensors with ndim > 0 take priority over 0-d ones."""
    data = [operands.get(argument.name) for argument in spec.get_arguments("data", "extra_data")]
    tensors = [value for value in data if isinstance(value, torch.Tensor)]
    floating_tensors = [tensor for tensor in tensors if tensor.dtype.is_floating_point]
    promotion_operands = [tensor for tensor in floating_tensors if tensor.ndim] or floating_tensors
    if not promotion_operands:
        return torch.get_default_dtype()
    dtype = promotion_operands[0].dtype
    for tensor in promotion_operands[1:]:
        dtype = torch.promote_types(dtype, tensor.dtype)
    for argument in spec.get_arguments("weight"):
        weight = operands.get(argument.name)
        if isinstance(weight, torch.Tensor) and weight.dtype in (torch.float32, torch.float64):
            dtype = torch.promote_types(dtype, torch.float32)
    return dtype


def get_operator_dtype(spec: FunctionSpec, arguments: dict[str, Any]) -> Any:
    """The operators follow NumPy's type promotion, which exported graphs rely on."""
    data = [arguments.get(argument.name) for argument in spec.get_arguments("data", "extra_data")]
    return _promote_as_numpy(*[value.dtype for value in data if isinstance(value, torch.Tensor)])


def _promote_as_numpy(*dtypes: Any) -> Any:
    return _TORCH_DTYPES[_core.result_type(*(_NUMPY_DTYPES[dtype] for dtype in dtypes))]


# Equivalent to torch.compiler.assume_constant_result, whose imports take seconds.
vars(_promote_as_numpy)["_dynamo_marked_constant"] = True


def box_number(number: Any, dtype: Any) -> Any:
    """An int of any size is converted as the binding converts it, through float64."""
    number = float(number) if type(number) is int else number
    return torch.scalar_tensor(number, dtype=torch.float64, device="cpu").to(dtype)


def _cast_tensor(tensor: Any, dtype: Any) -> Any:
    """Keeps an expanded tensor compact, unless autograd or a tracer would see the extra views."""
    if (
        tensor.dtype is dtype
        or is_compiling()
        or _core.is_tracing_or_mode_active()
        or is_grad_required(tensor)
    ):
        return tensor.to(dtype)
    if 0 not in tensor.stride():
        return tensor.to(dtype)
    index = tuple(slice(None if stride else 1) for stride in tensor.stride())
    return tensor[index].to(dtype).expand(tensor.shape)


def has_tensor_data(spec: FunctionSpec, arguments: dict[str, Any]) -> bool:
    return any(
        torch.is_tensor(arguments.get(a.name)) for a in spec.get_arguments("data", "extra_data")
    )


def promote_data(
    spec: FunctionSpec, arguments: dict[str, Any], dtype: Any
) -> tuple[dict[str, Any], Any]:
    """Returns the operands that determine the result's dtype, as tensors, and that dtype:
    `dtype` if given, else PyTorch's. The caller casts the result, which may be float32."""
    names = [argument.name for argument in spec.get_arguments("data", "extra_data", "weight")]
    original_operands = {name: arguments[name] for name in names if arguments.get(name) is not None}
    operands = {name: convert_to_tensor(value) for name, value in original_operands.items()}
    data = [operands.get(argument.name) for argument in spec.get_arguments("data", "extra_data")]
    data_dtypes = [value.dtype for value in data if isinstance(value, torch.Tensor)]
    if dtype is not None:
        dtype = operand_dtype = parse_dtype(dtype)
    elif not has_tensor_data(spec, arguments):
        dtype = operand_dtype = get_operator_dtype(spec, operands)
    else:
        # PyTorch treats a NumPy scalar as a Python number, which does not affect promotion.
        promotion_operands = {
            k: v for k, v in operands.items() if not isinstance(original_operands[k], np.generic)
        }
        dtype = operand_dtype = get_result_dtype(spec, promotion_operands)
        # An integer or 0-d operand may be out of range in 16 bits even if the result is not.
        if any(data_dtype is not dtype for data_dtype in data_dtypes):
            operand_dtype = torch.promote_types(dtype, torch.float32)
    for name, value in operands.items():
        if not isinstance(value, torch.Tensor):
            operands[name] = box_number(value, operand_dtype)
        elif not (operand_dtype in data_dtypes and value.itemsize < operand_dtype.itemsize):
            operands[name] = _cast_tensor(value, operand_dtype)  # the kernels widen the others
    return operands, dtype


def view_as_array(name: str, tensor: Any) -> Any:
    view = _core.view_tensor(tensor)
    if view is None:
        check_readable(name, tensor)
        if tensor.is_neg() or tensor._is_zerotensor():  # a copy materializes the values
            view = _core.view_tensor(tensor.clone())
    if view is None:
        raise TypeError(f"fastact cannot access {name}, a tensor whose storage is not allocated")
    return view


def call_on_views(function: _core.Function, arguments: dict[str, Any], out: Any) -> Any:
    """For an operator's kernel. `out` is None, or newly allocated with the result's dtype."""
    views = {
        name: view_as_array(name, value) if isinstance(value, torch.Tensor) else value
        for name, value in arguments.items()
    }
    if out is not None:
        views["out"] = tuple(map(_core.view_tensor, out if isinstance(out, tuple) else [out]))
    result = _core.call_on_torch_threads(partial(function, **views))
    if out is not None:
        return out
    return (
        tuple(map(_core.convert_result_to_tensor, result))
        if type(result) is tuple
        else _core.convert_result_to_tensor(result)
    )
