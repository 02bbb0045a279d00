"""Builds the public callables from their specs."""

import sys
from types import MappingProxyType
from typing import Any

from fastact import _core
from fastact._containers import dispatch_call
from fastact._specs import ACTIVATIONS, SPECS

FUNCTIONS: dict[str, Any] = {}
for _qualified_name, _spec in SPECS.items():
    _function_class = (
        _core.ElementwiseFunction if _spec.result_shape == "broadcast" else _core.RowFunction
    )
    _name, _, _method = _qualified_name.partition(".")
    if _method:
        setattr(FUNCTIONS[_name], _method, _function_class(_spec, dispatch_call))
    else:
        # An interned name lets attribute lookups compare by identity.
        FUNCTIONS[sys.intern(_name)] = _function_class(_spec, dispatch_call)

SYNONYMS = {"expit": "sigmoid", "log_expit": "logsigmoid"}
FUNCTIONS |= {synonym: FUNCTIONS[name] for synonym, name in SYNONYMS.items()}

activations = MappingProxyType({name: FUNCTIONS[name] for name in ACTIVATIONS})
