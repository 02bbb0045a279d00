"""Validates `out` for both the binding and the PyTorch operators. torch.compile traces it."""

from typing import Any


def check_output(
    name: str, out: Any, result_shape: tuple[Any, ...], result_dtype: Any, can_cast: bool
) -> None:
    """Raises unless the array or tensor `out` can receive the result. `can_cast` is the result of
    its library's `same_kind` rule."""
    if tuple(out.shape) != result_shape:
        raise ValueError(
            f"{name} has shape {tuple(out.shape)}, but the result has shape {result_shape}"
        )
    if not can_cast:
        raise TypeError(
            f"cannot cast the {result_dtype} result to {name}, whose dtype is {out.dtype}"
        )
