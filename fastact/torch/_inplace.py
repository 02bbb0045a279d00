"""In-place activations under autograd, with no more memory than PyTorch's implementations.

Under autograd, a call with `out=x` allocates both a copy of x and a temporary result.
"""

from collections.abc import Callable
from typing import Any

import torch

# Takes the saved tensor and dy, and returns dx.
Backward = Callable[[Any, Any], Any]


class FastactInplace(torch.autograd.Function):  # type: ignore[misc]
    """Records an in-place operation on x without performing it."""

    @staticmethod
    def forward(ctx: Any, x: Any, backward: Backward, saved: tuple[Any]) -> Any:
        # In a tuple, the saved tensor keeps its history without becoming an input of this node.
        ctx.compute_gradient = backward
        ctx.mark_dirty(x)
        ctx.save_for_backward(*saved)
        return x

    @staticmethod
    def backward(ctx: Any, dy: Any) -> tuple[Any, None, None]:
        return ctx.compute_gradient(*ctx.saved_tensors, dy.to_dense()), None, None


def apply_inplace(function: Any, x: Any, *parameters: float, backward: Backward, saved: Any) -> Any:
    """Overwrites x with `function(x, *parameters)`. `saved` is a copy of x if `backward` needs the
    input, or x itself if it needs the output."""
    # Recording comes first, so that an x that autograd rejects, such as a leaf, is not modified.
    y = FastactInplace.apply(x, backward, (saved,))
    data = x.data  # has its own version counter; mark_dirty has already incremented that of x
    function(data, *parameters, out=data)
    return y
