"""The operators' batching rule for vmap."""

from typing import Any

import torch

from fastact._specs import FunctionSpec


def _move_batch_dims_first(values: tuple[Any, ...], dims: tuple[int | None, ...]) -> list[Any]:
    """Moves each batch dimension in front of all dimensions that the operands broadcast over."""
    pairs = list(zip(values, dims, strict=True))
    sample_ndim = max(v.ndim - (dim is not None) for v, dim in pairs if isinstance(v, torch.Tensor))
    return [
        v if dim is None else v.movedim(dim, 0)[:, *[None] * (sample_ndim + 1 - v.ndim)]
        for v, dim in pairs
    ]


def _select_sample(value: Any, dim: Any, index: int) -> Any:
    """Returns zeros for an empty batch, so that the result's shape can still be inferred."""
    if not isinstance(dim, int):
        return value
    return value.select(dim, index) if value.shape[dim] else value.sum(dim, dtype=value.dtype)


def call_batched(
    operator: Any, spec: FunctionSpec, info: Any, dims: tuple[Any, ...], *values: Any
) -> Any:
    """Calls an elementwise operator once for the batch, and any other once per sample."""
    if spec.result_shape == "broadcast":
        result = operator(*_move_batch_dims_first(values, dims))
    else:
        sample_results = [
            operator(
                *(_select_sample(value, dim, i) for value, dim in zip(values, dims, strict=True))
            )
            for i in range(info.batch_size or 1)
        ]
        is_pair = isinstance(sample_results[0], tuple)
        stacked_results = [
            torch.stack(tensors)[: info.batch_size]
            for tensors in (zip(*sample_results, strict=True) if is_pair else [sample_results])
        ]
        result = tuple(stacked_results) if is_pair else stacked_results[0]
    return result, (0, 0) if isinstance(result, tuple) else 0
