"""Detects that a program has replaced a function that a module's original forward runs."""

import pkgutil
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, FunctionType
from typing import Any


def is_library_function(function: Any, owner: Any, name: str) -> bool:
    """Whether `function` is the one that the source of `owner`, a class or a Python module,
    defines as `name`. It reads only what functools.wraps does not copy."""
    if type(function) is BuiltinFunctionType:  # functional.logsigmoid is named log_sigmoid
        return function.__name__.replace("_", "") == name.replace("_", "")
    if type(function) is not FunctionType:
        return False
    definition = function.__globals__.get("__name__"), function.__code__.co_qualname
    if isinstance(owner, type):
        return definition == (owner.__module__, f"{owner.__qualname__}.{name}")
    return definition == (owner.__name__, name)


def make_monkeypatch_detector(original: type, callees: Iterable[str]) -> Callable[[], bool]:
    """Returns a predicate: is `original.forward`, or a dotted path in `callees`, replaced now?"""
    bindings = [(original, "forward")]
    for path in callees:
        module_name, _, name = path.rpartition(".")
        bindings.append((pkgutil.resolve_name(module_name), name))
    verified_functions: list[Any] = []

    def is_monkeypatched() -> bool:
        nonlocal verified_functions
        functions = [getattr(owner, name) for owner, name in bindings]
        if functions == verified_functions:
            return False
        pairs = zip(functions, bindings, strict=True)
        if not all(is_library_function(function, *binding) for function, binding in pairs):
            return True
        verified_functions = functions
        return False

    return is_monkeypatched
