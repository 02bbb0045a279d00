"""`ufuncs.logaddexp.reduce`, as one logsumexp.

numpy.ufunc.reduce passes the loop one slice or buffer at a time, and rounds the accumulator to
the output's dtype after each.
"""

from typing import Any

import numpy as np

from fastact import _core
from fastact._protocols import has_ufunc_override, wrap_like
from fastact._specs import SPECS

_logsumexp = _core.RowFunction(SPECS["logsumexp"], None)  # without a dispatcher: ndarrays only
_PARAMETER_NAMES = ("array", "axis", "dtype", "out", "keepdims", "initial", "where")


def reduce_logaddexp(ufunc: np.ufunc, /, *args: Any, **kwargs: Any) -> Any:
    """logaddexp.reduce(array, axis=0, dtype=None, out=None, keepdims=False, initial=-inf,
    where=True), as numpy.ufunc.reduce."""
    options = dict(zip(_PARAMETER_NAMES, args, strict=False)) | kwargs
    original: Any = options.get("array")
    out, where = options.get("out"), options.get("where", True)
    out = out[0] if type(out) is tuple and len(out) == 1 else out
    # An override calls this again on the unwrapped arrays. NumPy also reports a malformed call.
    if (
        any(has_ufunc_override(type(value)) for value in (original, out, where))
        or len(options) != len(args) + len(kwargs)
        or (array := np.asarray(original)).size <= 1
    ):
        return np.ufunc.reduce(ufunc, *args, **kwargs)

    # A reduction of one element validates `dtype`, `initial` and `where`, and casts `initial`.
    probe_options = {name: options[name] for name in ("dtype", "initial") if name in options}
    mask = None if where is True else np.asarray(where, getattr(where, "dtype", bool))
    probe_where = True if mask is None else np.ones(1, mask.dtype)
    probe = np.ufunc.reduce(ufunc, np.zeros(1, array.dtype), where=probe_where, **probe_options)
    dtype, initial = probe.dtype, options.pop("initial", None)
    if options.get("dtype") is None and isinstance(out, np.ndarray) and out.dtype.kind == "f":
        dtype = _core.result_type(dtype, out.dtype)
    has_initial = initial is not None and initial is not np._NoValue
    sink = np.asarray(initial, dtype) if has_initial else None
    axis = options.get("axis", 0)
    reduced = _logsumexp(array, axis, keepdims=True, mask=mask, sink=sink, dtype=dtype)

    # Along axes of extent 1, NumPy's method only applies `keepdims` and `out`.
    del options["array"]
    options.pop("where", None)
    result = np.ufunc.reduce(ufunc, reduced, **options)
    if isinstance(out, np.ndarray) or not hasattr(original, "__array_wrap__"):
        return result
    return wrap_like(original, result, isinstance(result, np.generic))
