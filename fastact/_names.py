"""Finds a function by the name that another library or a model's config gives it."""

from typing import Any

from fastact._functions import FUNCTIONS

# Case and underscores are ignored, which already covers hard_swish, LeakyReLU and log_sigmoid.
_ALIASES = {
    "linear": "identity",
    "exponential": "exp",
    "reduce_log_sum_exp": "logsumexp",
    "standardize": "layer_norm",
    "layer_normalization": "layer_norm",
    "rms_normalization": "rms_norm",
    "hard_silu": "hardswish",
    "relu_squared": "relu2",
    "squared_relu": "relu2",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_approximate": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "quick_gelu": "gelu_sigmoid",
}


def _normalize_name(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


_FUNCTIONS_BY_NORMALIZED_NAME = {
    _normalize_name(name): FUNCTIONS[_ALIASES.get(name, name)] for name in (*FUNCTIONS, *_ALIASES)
}


def get(name: str) -> Any:
    """An activation by its name here or in PyTorch, JAX, Keras, SciPy or a Hugging Face config.

    Case is ignored. The function has fastact's defaults, which may differ from that library's.
    """
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, got {type(name).__name__}")
    if _normalize_name(name) in _FUNCTIONS_BY_NORMALIZED_NAME:
        return _FUNCTIONS_BY_NORMALIZED_NAME[_normalize_name(name)]
    from difflib import get_close_matches

    close_matches = get_close_matches(name.lower(), [*FUNCTIONS, *_ALIASES], cutoff=0)
    raise ValueError(
        f"unknown activation {name!r}; the closest names are {', '.join(close_matches)}"
    )
