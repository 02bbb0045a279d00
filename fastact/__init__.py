"""Fast, accurate activation functions and their derivatives for NumPy.

>>> fastact.silu(x)                  # f(x)
>>> fastact.silu.grad(x)             # f'(x)
>>> fastact.silu.backward(x, dy)     # dy * f'(x)
"""

import importlib as _importlib
import pkgutil as _pkgutil

# In a checkout this directory shadows the installed package, which has the compiled module.
__path__ = _pkgutil.extend_path(__path__, __name__)

from fastact import ufuncs
from fastact._functions import FUNCTIONS as _FUNCTIONS
from fastact._functions import activations
from fastact._names import get
from fastact._runtime import get_num_threads, info, set_num_threads
from fastact._runtime import initialize_runtime as _initialize_runtime
from fastact._version import __version__

_initialize_runtime()
globals().update(_FUNCTIONS)

__all__ = [
    "__version__",
    "activations",
    "get",
    "get_num_threads",
    "info",
    "set_num_threads",
    "ufuncs",
]
__all__ += _FUNCTIONS


def __getattr__(name: str) -> object:
    """fastact.torch imports PyTorch, so it is imported on first access."""
    if name == "torch":
        return _importlib.import_module("fastact.torch")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
