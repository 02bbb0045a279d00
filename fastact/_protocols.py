"""NumPy's protocols for array types other than ndarray."""

from typing import Any

import numpy as np


def has_ufunc_override(cls: type) -> bool:
    default = np.ndarray.__array_ufunc__
    return getattr(cls, "__array_ufunc__", default) is not default


def wrap_like(template: Any, result: Any, return_scalar: bool) -> Any:
    array = np.asarray(result)
    try:
        return template.__array_wrap__(array, None, return_scalar)
    except TypeError:  # before NumPy 2, it had no third argument
        return template.__array_wrap__(array, None)
