"""numpy.ufunc objects: silu, silu_grad, silu_backward and so on for every activation.

Parameters are trailing operands and have no defaults: leaky_relu_backward(x, dy, 0.01).
"""

from functools import partial

import numpy as np

from fastact import _core
from fastact._reduction import reduce_logaddexp
from fastact._specs import SPECS

_UFUNC_SPECS = {
    spec.ufunc_pattern.format(kernel): spec._replace(kernel=kernel)
    for spec in SPECS.values()
    if spec.ufunc_pattern
    for kernel in (spec.kernel, *spec.get_variants().values())
    if kernel == spec.kernel or not spec.ufunc_keywords  # else the variant has a separate spec
}
__all__ = [name for name in _UFUNC_SPECS if not name.startswith("_")]


def __getattr__(name: str) -> np.ufunc:
    """Creates a ufunc on first access. A name that ends in _biased adds a last operand, bias."""
    spec = _UFUNC_SPECS.get(name.removesuffix("_biased"))
    if spec is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    ufunc = _core.make_ufunc(spec, name, name.endswith("_biased"))
    ufunc.__module__ = __name__
    if name == "logaddexp":
        ufunc.reduce = partial(reduce_logaddexp, ufunc)  # type: ignore[method-assign]
    cached_ufunc: np.ufunc = globals().setdefault(name, ufunc)
    return cached_ufunc


def __dir__() -> list[str]:
    return __all__
