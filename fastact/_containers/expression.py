"""pandas' and polars' expressions: the call is validated eagerly, and runs on evaluated columns."""

import sys
from functools import partial
from typing import Any

import numpy as np

from fastact._containers.call import OUTPUT_NAMES, Call, Results, get_shape


class _DeferredCall:
    """Takes the evaluated expressions. Unlike an np.ufunc, it returns the Series adapter's
    result, with the same dtype, alignment and missing values."""

    def __init__(self, call: Call) -> None:
        self.__name__, self.function = call.spec.qualified_name, call.function
        self.names = list(call.get_containers())
        self.constants = {k: v for k, v in call.arrays.items() if k not in self.names}
        self.constants |= call.options

    def __call__(self, *columns: Any) -> Any:
        return self.function(**dict(zip(self.names, columns, strict=True)), **self.constants)


def _validate_constants(call: Call) -> None:
    """Raises for an invalid option or scalar parameter, regardless of the columns' values."""
    parameters = [k for k in call.arrays if call.operands[k].role == "parameter"]
    if all(isinstance(call.arrays[name], int | float | np.generic) for name in parameters):
        call.validate_arrays({k: v if k in parameters else 0.0 for k, v in call.arrays.items()})


def _map_polars_batches(call: Call) -> Any:
    import polars as pl

    # polars may split the columns into batches, so it has to split an array operand too.
    for name, value in call.arrays.items():
        if not isinstance(value, pl.Expr) and (ndim := len(get_shape(value))):
            if ndim > 1:
                raise TypeError(
                    f"{name} has {ndim} dimensions, but a call with an expression allows at most 1"
                )
            call.arrays[name] = pl.lit(pl.Series(value))
    expressions, deferred_call = call.get_containers(), _DeferredCall(call)
    # polars infers the dtype from columns of ones, which a parameter's domain may exclude.
    parameters = [
        a for a in call.spec.get_arguments("parameter") if a.name != "bias" and a.fill_value != 1
    ]
    needs_dtype = any(parameter.name in expressions for parameter in parameters)
    if len(expressions) == 1 and not needs_dtype:
        return next(iter(expressions.values())).map_batches(deferred_call, is_elementwise=True)
    for name, expression in expressions.items():
        if expression.meta.has_multiple_outputs():
            raise TypeError(
                f"{call.spec.qualified_name}: expression {name!r} must select exactly one column, "
                f"got {expression}"
            )
    map_batches = partial(pl.map_batches, list(expressions.values()), is_elementwise=True)
    result_on_nulls = map_batches(
        lambda columns: deferred_call(*(c.clear(len(c)) for c in columns))
    )
    dtype = pl.dtype_of(result_on_nulls) if needs_dtype else None
    return map_batches(lambda columns: deferred_call(*columns), dtype)


def handle_call(call: Call) -> Results:
    expressions = call.get_containers()
    name, first_expression = next(iter(expressions.items()))
    if not call.arrays.keys().isdisjoint(OUTPUT_NAMES):
        raise TypeError(
            f"{call.spec.qualified_name}: a call with an expression takes no output argument, "
            "but out or sum_out was passed"
        )
    if not call.spec.ufunc_pattern:
        raise TypeError(
            f"{call.spec.qualified_name}: argument {name!r} is an expression "
            f"({type(first_expression).__name__}), which only elementwise functions with one "
            "result accept; pass the evaluated Series"
        )
    polars_type = getattr(sys.modules.get("polars"), "Expr", ())
    is_polars = {isinstance(value, polars_type) for value in expressions.values()}
    if len(is_polars) > 1:
        raise TypeError(f"{call.spec.qualified_name}: cannot combine pandas and polars expressions")
    _validate_constants(call)
    if is_polars.pop():
        return (_map_polars_batches(call),)
    return (
        first_expression.__array_ufunc__(_DeferredCall(call), "__call__", *expressions.values()),
    )
