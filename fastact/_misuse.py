"""Rejects valid-looking calls of row functions that follow another library's convention."""

from typing import Any

import numpy as np

from fastact._probes import is_series_transform_probing


def reject_normalized_shape(qualified_name: str, x: Any, weight: Any) -> None:
    """PyTorch's norms take a shape where these take `weight`, and it would broadcast."""
    if isinstance(weight, (tuple, list)) and weight and all(type(n) is int for n in weight):
        shape = x.shape if hasattr(x, "shape") else np.shape(x)
        if isinstance(shape, tuple) and tuple(shape[-len(weight) :]) == tuple(weight):
            raise TypeError(
                f"{qualified_name}: weight={weight} is the trailing shape of x, but fastact takes "
                f"axis={tuple(range(-len(weight), 0))} instead of PyTorch's normalized_shape; "
                "pass an array if these integers are weights"
            )


def reject_transform_of_scalars(qualified_name: str) -> None:
    if is_series_transform_probing():
        raise TypeError(f"{qualified_name}: x must be the entire Series, got a single element")
