"""Replaces the class of each module that fastact speeds up with a subclass that calls fastact."""

import functools
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from fastact._core import is_tracing_or_mode_active
from fastact._tensors import FLOATING_DTYPES, MAX_NDIM
from fastact.torch._modules import REPLACEMENTS, can_replace_with_grad
from fastact.torch._monkeypatches import make_monkeypatch_detector

_PATCHED_CLASSES: dict[type, type] = {}  # by original class


class _ModuleName(str):
    """A `__module__` that differs between a class and its instances.

    pickle imports the class by this string, which `type.__module__` returns without calling
    `__get__`. torch.fx identifies a leaf by the instance's `__module__`, which is the original's.
    """

    def __get__(self, instance: Any, owner: type) -> str:
        return owner.__bases__[0].__module__

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)  # the unpickler accepts only an exact str as a module name


def _get_class_path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def get_exported_name(path: str) -> str:
    """The name in fastact.torch.patched for the original class at `path`. Pickles contain it."""
    return f"{path.partition('.')[0]}_{path.rpartition('.')[2]}"


def _should_use_fastact(x: Any, min_numel: float) -> bool:
    """False under a tracer or a transform, and for a tensor that the kernels cannot read. The size
    is tested early, because the later tests are a measurable part of a small call."""
    if type(x) is not torch.Tensor or is_dynamo_compiling() or is_tracing_or_mode_active():
        return False
    if x.numel() < min_numel:
        return False
    return (
        x.is_cpu
        and x.layout is torch.strided
        and not x.is_nested
        and x.dtype in FLOATING_DTYPES
        and x.ndim <= MAX_NDIM
    )


def _create_patched_class(original: Any) -> type:
    path = _get_class_path(original)
    compute, min_numel, min_numel_with_grad, callees = REPLACEMENTS[path]
    is_monkeypatched = make_monkeypatch_detector(original, callees)

    class Patched(original):  # type: ignore[misc]
        @functools.wraps(original.forward, assigned=["__doc__"])  # tracers read the signature
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            if len(args) == 1 and not kwargs and _should_use_fastact(x := args[0], min_numel):
                is_grad_required = torch.is_grad_enabled() and x.requires_grad
                is_eligible = not is_grad_required or can_replace_with_grad(x, min_numel_with_grad)
                if is_eligible and not is_monkeypatched():
                    y = compute(self, x, is_grad_required)
                    if y is not None:
                        return y
            return original.forward(self, *args, **kwargs)

        def _get_name(self) -> str:
            name = type(self).__name__
            return f"fastact.{name}" if type(self) is Patched else name

    Patched.__name__ = original.__name__  # transformers initializes and shards modules by it
    Patched.__qualname__ = get_exported_name(path)
    Patched.__module__ = _ModuleName("fastact.torch.patched")
    return Patched


def get_patched_class(original: type) -> type:
    """Returns `original` itself if it has no replacement. A subclass has none, since it may compute
    something else."""
    if _get_class_path(original) not in REPLACEMENTS:
        return original
    # setdefault gives concurrent callers the same class.
    return _PATCHED_CLASSES.get(original) or _PATCHED_CLASSES.setdefault(
        original, _create_patched_class(original)
    )


def _new_patched(original: type) -> Any:
    """Pickles from earlier releases call this function, so its name and module must not change."""
    return object.__new__(get_patched_class(original))


def patch[Model](model: Model) -> Model:
    """Makes the model's activation and norm modules call fastact, wherever that is faster.

    It modifies the model in place and returns it. Parameters, hooks and the state_dict are kept.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    for module in model.modules():
        if (patched_class := get_patched_class(type(module))) is not type(module):
            module.__class__ = patched_class
    return model
