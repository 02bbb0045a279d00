"""fastact's functions as PyTorch operators, and `patch`, which makes a model use them.

>>> fastact.torch.silu(x)        # fastact.silu, but traceable by torch.compile and torch.export
>>> fastact.torch.patch(model)
"""

from collections.abc import Callable
from importlib import import_module
from operator import attrgetter
from typing import Any

from torch.compiler import is_compiling

import fastact
from fastact._functions import FUNCTIONS, SYNONYMS
from fastact._specs import SPECS, FunctionSpec
from fastact._tensors import register_torch
from fastact.torch._calls import bind_arguments, call_operator
from fastact.torch._operators import register_operators


def _make_traceable(spec: FunctionSpec) -> Callable[..., Any]:
    """torch.compile cannot trace an extension function, so the wrapper calls the operator."""
    eager_function = attrgetter(spec.qualified_name)(fastact)

    def function(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return call_operator(spec, bind_arguments(spec, args, kwargs))
        return eager_function(*args, **kwargs)

    # torch.compile counts its recompilations for each code object.
    function.__code__ = function.__code__.replace(co_name=eager_function.__name__)
    function.__name__, function.__qualname__, function.__doc__ = (
        eager_function.__name__,
        spec.qualified_name,
        spec.doc,
    )
    vars(function)["__signature__"] = spec.get_signature()
    return function


def __getattr__(name: str) -> Any:
    """A pickle imports `_patch` directly, and acquires its import lock before this package's. So an
    import of this package must not wait for that lock."""
    if name == "patch":
        return import_module("fastact.torch._patch").patch
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


register_torch()
register_operators()
for _qualified_name, _spec in SPECS.items():
    _name, _, _method = _qualified_name.partition(".")
    (vars(globals()[_name]) if _method else globals())[_method or _name] = _make_traceable(_spec)
globals().update({synonym: globals()[name] for synonym, name in SYNONYMS.items()})

__all__ = ["patch"]
__all__ += FUNCTIONS
