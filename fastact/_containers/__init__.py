"""Dispatches the calls that the binding cannot handle itself to container adapters.

An adapter unwraps the outermost container type from the operands, calls the function again, and
wraps the results. The function's spec gives each operand's role and shape. A library's adapter is
imported on the first call with one of that library's objects.
"""

import sys
from collections.abc import Callable
from functools import lru_cache
from importlib import import_module
from typing import Any

import numpy as np

from fastact._containers import ndarray
from fastact._containers.call import Call, Results, returns_pair
from fastact._core import Function
from fastact._protocols import has_ufunc_override
from fastact._specs import Argument

Adapter = Callable[[Call], Results]

# By adapter module, the types that it handles, as module:name.
_LIBRARY_TYPES = {
    "torch": ["torch:Tensor"],
    "expression": ["pandas.api.typing:Expression", "polars:Expr"],
    "xarray": ["xarray:DataArray", "xarray:Variable"],
    "pandas": [
        "pandas:DataFrame",
        "pandas:Series",
        "pandas:Index",
        "pandas.api.extensions:ExtensionArray",
    ],
    "polars": ["polars:DataFrame", "polars:Series"],
    "dask": ["dask.array:Array"],
    "masked": ["numpy.ma:MaskedArray"],
}
_LABELED_LAYERS = {"xarray", "pandas", "polars"}
# Outermost first: a DataArray may hold a dask array, whose chunks may be masked.
_LAYERS = [
    "torch",
    "expression",
    "array_like",
    "ufunc_override",
    "xarray",
    "pandas",
    "polars",
    "dask",
    "masked",
    "subclass",
    "ndarray",
]


@lru_cache(256)
def _get_layer(cls: type) -> str:
    for library, type_paths in _LIBRARY_TYPES.items():
        for module, name in (path.split(":") for path in type_paths):
            if issubclass(cls, getattr(sys.modules.get(module), name, ())):
                return library
    if cls in (np.ndarray, int, float) or issubclass(cls, np.generic):
        return "ndarray"
    if has_ufunc_override(cls):
        return "ufunc_override"
    return "subclass" if hasattr(cls, "__array_wrap__") else "array_like"


@lru_cache(256)
def _get_adapter(*types: type) -> tuple[Adapter, tuple[type, ...]]:
    """The adapter of the outermost layer, and those of `types` that it handles."""
    layers = set(map(_get_layer, types))
    if len(labeled_layers := layers & _LABELED_LAYERS) > 1:
        raise TypeError(
            f"cannot align the labels of {' and '.join(sorted(labeled_layers))} operands"
        )
    layer = min(layers, key=_LAYERS.index)
    adapter: Adapter = (
        import_module(f"{__name__}.{layer}").handle_call
        if layer in _LIBRARY_TYPES
        else getattr(ndarray, f"handle_{layer}")
    )
    return adapter, tuple(cls for cls in types if _get_layer(cls) == layer)


def dispatch_call(
    function: Function,
    operands: dict[str, Argument],
    arrays: dict[str, Any],
    options: dict[str, Any],
) -> Any:
    adapter, container_types = _get_adapter(*map(type, arrays.values()))
    is_pair = returns_pair(function._spec, options)
    results = adapter(Call(function, operands, arrays, options, container_types))
    first_result = arrays.get("out", results[0])
    return (first_result, arrays.get("out2", results[1])) if is_pair else first_result
