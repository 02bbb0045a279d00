"""The modules that fastact speeds up, and the call that replaces the forward of each.

A replacement reads exactly the attributes that the original forward reads. Under autograd, it saves
the input, the output or the weight only if the original does, and no more bytes in total.
"""

import functools
import math
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch.nn import functional

import fastact
from fastact._tensors import has_saved_tensor_hooks
from fastact.torch._inplace import apply_inplace
from fastact.torch._monkeypatches import is_library_function

# Takes the module, its input x, and whether autograd records operations on x.
# Returns None to fall back to the original forward.
Compute = Callable[[Any, Any, bool], Any]


class Replacement(NamedTuple):
    compute: Compute
    min_numel: float  # below which the original forward is faster
    min_numel_with_grad: float  # the same threshold when autograd records the call
    callees: tuple[str, ...]  # the functions that the original forward calls by name


class Thresholds(NamedTuple):
    min_numel: float
    min_numel_with_grad: float


# The sizes from which fastact is faster, by the cost of the original forward: the slower that is,
# the sooner it repays fastact's call overhead. The "modules" benchmark checks them. Some originals
# save their output instead of their input, which a finite min_numel_with_grad must handle.
_MULTIPLE_PASSES = Thresholds(0, 2**18)
_SLOW_KERNEL = Thresholds(2**11, 2**19)
_VERY_SLOW_KERNEL = Thresholds(2**11, 2**16)
_FAST_KERNEL = Thresholds(2**17, math.inf)
_HIGH_OVERHEAD = Thresholds(0, math.inf)

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def can_replace_with_grad(x: Any, min_numel: float) -> bool:
    """Whether a call that autograd records may use fastact.

    A checkpoint installs saved-tensor hooks and matches the tensors that two runs save by index, so
    both runs must execute the same code, even if only one is under a dispatch or function mode.
    """
    return (
        x.numel() >= min_numel
        and not has_saved_tensor_hooks()
        and not (x.is_inference() or torch.is_inference_mode_enabled())
    )


def _is_in_range(value: Any, minimum: float, maximum: float = 1e30) -> bool:
    """False for a tensor, which the original may broadcast or differentiate. The default maximum
    excludes values that overflow float32."""
    return isinstance(value, (float, int)) and minimum <= value <= maximum


def _make_stateless(function: Any) -> Compute:
    """For an original that reads no attribute, not even `inplace`."""
    return lambda module, x, is_grad_required: function(x)


def _make_inplace_capable(function: Any) -> Compute:
    """For an original that reads `inplace`, and then saves a copy of x."""

    def compute(module: Any, x: Any, is_grad_required: bool) -> Any:
        if not module.inplace:
            return function(x)
        if is_grad_required:
            return apply_inplace(function, x, backward=function.backward, saved=x.clone())
        return function(x, out=x)

    return compute


_compute_hardmish_saving_input = _make_inplace_capable(fastact.hardmish)


def _compute_hardmish(module: Any, x: Any, is_grad_required: bool) -> Any:
    """timm saves only intermediate results, so the model may overwrite x."""
    needs_copy = is_grad_required and not module.inplace
    return _compute_hardmish_saving_input(module, x.clone() if needs_copy else x, is_grad_required)


def _apply_elu_variant(
    function: Any,
    parameters: tuple[float, ...],
    coefficients: tuple[float, float, float],
    module: Any,
    x: Any,
    is_grad_required: bool,
) -> Any:
    """`coefficients` are the alpha, scale and input_scale of aten.elu_backward, which computes the
    gradient from the output. In place, PyTorch saves only the output."""
    if not module.inplace:
        return function(x, *parameters)
    if not is_grad_required:
        return function(x, *parameters, out=x)

    def compute_gradient(y: Any, dy: Any) -> Any:
        return torch.ops.aten.elu_backward(dy, *coefficients, True, y)

    return apply_inplace(function, x, *parameters, backward=compute_gradient, saved=x)


def _compute_elu(module: Any, x: Any, is_grad_required: bool) -> Any:
    if not _is_in_range(alpha := module.alpha, 0):
        return None
    return _apply_elu_variant(fastact.elu, (alpha,), (alpha, 1, 1), module, x, is_grad_required)


def _compute_celu(module: Any, x: Any, is_grad_required: bool) -> Any:
    if not _is_in_range(alpha := module.alpha, 1e-30):
        return None
    return _apply_elu_variant(
        fastact.celu, (alpha,), (alpha, 1, 1 / alpha), module, x, is_grad_required
    )


def _compute_selu(module: Any, x: Any, is_grad_required: bool) -> Any:
    coefficients = _SELU_ALPHA, _SELU_SCALE, 1
    return _apply_elu_variant(fastact.selu, (), coefficients, module, x, is_grad_required)


def _compute_gelu(module: Any, x: Any, is_grad_required: bool) -> Any:
    return fastact.gelu(x, module.approximate) if module.approximate in ("none", "tanh") else None


def _compute_softplus(module: Any, x: Any, is_grad_required: bool) -> Any:
    """With threshold >= 20, the term that PyTorch drops is below float32's rounding error."""
    is_supported = _is_in_range(module.threshold, 20, math.inf) and _is_in_range(module.beta, 1e-30)
    return fastact.softplus(x, module.beta) if is_supported else None


def _compute_logsigmoid(module: Any, x: Any, is_grad_required: bool) -> Any:
    """PyTorch's result is contiguous for any input layout."""
    return fastact.logsigmoid(x) if x.is_contiguous() else None


def _make_softmax(function: Any) -> Compute:
    def compute(module: Any, x: Any, is_grad_required: bool) -> Any:
        dim = module.dim
        is_supported = type(dim) is int and -x.ndim <= dim < x.ndim and x.is_contiguous()
        return function(x, dim) if is_supported else None

    return compute


def _compute_accurate_gelu(module: Any, x: Any, is_grad_required: bool) -> Any:
    constant = module.precomputed_constant
    is_default = type(constant) is float and constant == math.sqrt(2 / math.pi)
    return fastact.gelu_tanh(x) if is_default else None


def _make_delegating(function: Any, is_default: Callable[[Any], bool], method_name: str) -> Compute:
    """For an original that calls its `act` attribute. That must be PyTorch's function, which
    `is_default` tests, or the class's equivalent method `method_name`."""

    def is_equivalent_method(module: Any, act: Any) -> bool:
        return type(act) is MethodType and any(
            is_library_function(act.__func__, cls, method_name)
            for cls in type(module).__mro__
            if cls.__module__ == "transformers.activations"
        )

    def compute(module: Any, x: Any, is_grad_required: bool) -> Any:
        act = module.act
        return function(x) if is_default(act) or is_equivalent_method(module, act) else None

    return compute


def _is_gelu_tanh(act: Any) -> bool:
    return (
        type(act) is functools.partial
        and act.func is functional.gelu
        and not act.args
        and act.keywords == {"approximate": "tanh"}
    )


def _apply_rms_norm(x: Any, shape: Any, weight: Any, eps: Any, is_grad_required: bool) -> Any:
    """Returns None where PyTorch would raise, broadcast, promote or choose another layout."""
    if not shape or x.shape[-len(shape) :] != shape or not x.is_contiguous():
        return None
    if not _is_in_range(eps, 0) or not (weight is None or _is_supported_weight(weight, x, shape)):
        return None
    axis = tuple(range(-len(shape), 0))
    is_weight_grad_required = (
        weight is not None and torch.is_grad_enabled() and weight.requires_grad
    )
    if is_weight_grad_required and not is_grad_required:
        if not can_replace_with_grad(x, _MULTIPLE_PASSES.min_numel_with_grad):
            return None
        return fastact.rms_norm(x, axis=axis, eps=eps) * weight  # saves only the normalized x
    # The originals compute the weight's gradient from the normalized x, and that of a 16-bit x from
    # a float32 copy. Both stay valid if the model overwrites x. One copy of x is no larger.
    if is_grad_required and (is_weight_grad_required or x.itemsize == 2):
        x = x.clone()
    return fastact.rms_norm(x, weight, axis=axis, eps=eps)


def _is_supported_weight(weight: Any, x: Any, shape: Any) -> bool:
    return bool(
        (type(weight) is torch.nn.Parameter or type(weight) is torch.Tensor)
        and weight.dtype is x.dtype
        and weight.is_cpu
        and weight.layout is torch.strided
        and weight.shape == shape
    )


def _has_computed_weight(module: Any) -> bool:
    """A parametrization is a property. It may have side effects, so only the original reads it."""
    return hasattr(type(module), "weight")


def _compute_rms_norm(module: Any, x: Any, is_grad_required: bool) -> Any:
    if _has_computed_weight(module):
        return None
    eps = module.eps
    if eps is None:
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    return _apply_rms_norm(x, module.normalized_shape, module.weight, eps, is_grad_required)


def _compute_llama_norm(module: Any, x: Any, is_grad_required: bool) -> Any:
    if is_grad_required and x.itemsize == 8:
        return None  # the original saves a float32 copy, which is smaller than x
    if _has_computed_weight(module) or (weight := module.weight) is None:
        return None
    return _apply_rms_norm(x, x.shape[-1:], weight, module.variance_epsilon, is_grad_required)


def _make_replacement(compute: Compute, thresholds: Thresholds, *callees: str) -> Replacement:
    return Replacement(compute, *thresholds, callees)


_compute_gelu_tanh = _make_stateless(fastact.gelu_tanh)
_compute_gelu_sigmoid = _make_stateless(fastact.gelu_sigmoid)
_compute_silu = _make_inplace_capable(fastact.silu)

_F = "torch.nn.functional."
_NN = "torch.nn.modules.activation."
_TRANSFORMERS = "transformers.activations."
_TIMM = "timm.layers.activations."
_LLAMA_NORMS = {
    "llama": "LlamaRMSNorm",
    "mistral": "MistralRMSNorm",
    "mixtral": "MixtralRMSNorm",
    "phi3": "Phi3RMSNorm",
    "qwen2": "Qwen2RMSNorm",
    "qwen3": "Qwen3RMSNorm",
    "smollm3": "SmolLM3RMSNorm",
    "t5": "T5LayerNorm",
}

# By the dotted path of the original class.
REPLACEMENTS: dict[str, Replacement] = {
    _NN + "CELU": _make_replacement(_compute_celu, _SLOW_KERNEL, _F + "celu"),
    _NN + "ELU": _make_replacement(_compute_elu, _SLOW_KERNEL, _F + "elu"),
    _NN + "GELU": _make_replacement(_compute_gelu, _HIGH_OVERHEAD, _F + "gelu"),
    _NN + "LogSigmoid": _make_replacement(_compute_logsigmoid, _SLOW_KERNEL, _F + "logsigmoid"),
    _NN + "LogSoftmax": _make_replacement(
        _make_softmax(fastact.log_softmax), _FAST_KERNEL, _F + "log_softmax"
    ),
    _NN + "Mish": _make_replacement(
        _make_inplace_capable(fastact.mish), _VERY_SLOW_KERNEL, _F + "mish"
    ),
    _NN + "SELU": _make_replacement(_compute_selu, _SLOW_KERNEL, _F + "selu"),
    _NN + "SiLU": _make_replacement(_compute_silu, _FAST_KERNEL, _F + "silu"),
    _NN + "Sigmoid": _make_replacement(
        _make_stateless(fastact.sigmoid), _FAST_KERNEL, "torch.sigmoid"
    ),
    _NN + "Softmax": _make_replacement(
        _make_softmax(fastact.softmax), _FAST_KERNEL, _F + "softmax"
    ),
    _NN + "Softplus": _make_replacement(_compute_softplus, _SLOW_KERNEL, _F + "softplus"),
    _NN + "Softsign": _make_replacement(
        _make_stateless(fastact.softsign), _MULTIPLE_PASSES, _F + "softsign"
    ),
    "torch.nn.modules.normalization.RMSNorm": _make_replacement(
        _compute_rms_norm, _MULTIPLE_PASSES, _F + "rms_norm"
    ),
    _TRANSFORMERS + "AccurateGELUActivation": _make_replacement(
        _compute_accurate_gelu, _MULTIPLE_PASSES, "torch.tanh", "torch.pow"
    ),
    _TRANSFORMERS + "FastGELUActivation": _make_replacement(
        _compute_gelu_tanh, _MULTIPLE_PASSES, "torch.tanh"
    ),
    _TRANSFORMERS + "GELUActivation": _make_replacement(
        _make_delegating(fastact.gelu, lambda act: act is functional.gelu, "_gelu_python"),
        _HIGH_OVERHEAD,
        _F + "gelu",
        "torch.erf",
    ),
    _TRANSFORMERS + "GELUTanh": _make_replacement(
        _make_delegating(fastact.gelu_tanh, _is_gelu_tanh, "_gelu_tanh_python"),
        _SLOW_KERNEL,
        _F + "gelu",
        "torch.tanh",
        "torch.pow",
    ),
    _TRANSFORMERS + "MishActivation": _make_replacement(
        _make_delegating(fastact.mish, lambda act: act is functional.mish, "_mish_python"),
        _VERY_SLOW_KERNEL,
        _F + "mish",
        _F + "softplus",
        "torch.tanh",
    ),
    _TRANSFORMERS + "NewGELUActivation": _make_replacement(
        _compute_gelu_tanh, _MULTIPLE_PASSES, "torch.tanh", "torch.pow"
    ),
    _TRANSFORMERS + "QuickGELUActivation": _make_replacement(
        _compute_gelu_sigmoid, _MULTIPLE_PASSES, "torch.sigmoid"
    ),
    _TRANSFORMERS + "ReLUSquaredActivation": _make_replacement(
        _make_stateless(fastact.relu2), _FAST_KERNEL, _F + "relu", "torch.square"
    ),
    _TRANSFORMERS + "SiLUActivation": _make_replacement(
        _make_stateless(fastact.silu), _FAST_KERNEL, _F + "silu"
    ),
    _TRANSFORMERS + "SqrtSoftplusActivation": _make_replacement(
        _make_stateless(fastact.sqrtsoftplus), _SLOW_KERNEL, _F + "softplus"
    ),
    **{
        f"transformers.models.{model}.modeling_{model}.{name}": _make_replacement(
            _compute_llama_norm, _MULTIPLE_PASSES, "torch.rsqrt"
        )
        for model, name in _LLAMA_NORMS.items()
    },
    _TIMM + "GELU": _make_replacement(_make_stateless(fastact.gelu), _HIGH_OVERHEAD, _F + "gelu"),
    _TIMM + "GELUTanh": _make_replacement(_compute_gelu_tanh, _SLOW_KERNEL, _F + "gelu"),
    _TIMM + "HardMish": _make_replacement(_compute_hardmish, _MULTIPLE_PASSES, _TIMM + "hard_mish"),
    _TIMM + "Mish": _make_replacement(
        _make_stateless(fastact.mish), _MULTIPLE_PASSES, _TIMM + "mish", _F + "softplus"
    ),
    _TIMM + "QuickGELU": _make_replacement(
        _compute_gelu_sigmoid, _MULTIPLE_PASSES, _TIMM + "quick_gelu", "torch.sigmoid"
    ),
    _TIMM + "Sigmoid": _make_replacement(_make_inplace_capable(fastact.sigmoid), _FAST_KERNEL),
    _TIMM + "Swish": _make_replacement(_compute_silu, _FAST_KERNEL, _TIMM + "swish"),
}
