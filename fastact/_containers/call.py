"""The description of one function call that every adapter receives."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from fastact import _core
from fastact._specs import Argument, FunctionSpec, Role, ShapeKind

Results = tuple[Any, ...]
OUTPUT_NAMES = ("out", "out2")


@cache
def _get_validator(function: _core.Function) -> _core.Function:
    return type(function)(function._spec, _reject_containers, validate_only=True)


def _reject_containers(*arguments: Any) -> None:
    raise TypeError("validate_only accepts only ndarrays and scalars as operands")


def get_shape(value: Any) -> tuple[Any, ...]:
    """np.shape raises for a dask array under `array.query-planning`. An unknown extent is NaN."""
    return tuple(value.shape) if hasattr(value, "shape") else np.shape(value)


def returns_pair(spec: FunctionSpec, options: dict[str, Any]) -> bool:
    return spec.result_count == 2 or bool(options.get("return_sign"))


def _call_function(
    function: _core.Function, arrays: dict[str, Any], options: dict[str, Any]
) -> Results:
    """A sum_out counts as a second result, although the function does not return it."""
    is_pair = returns_pair(function._spec, options)
    if not is_pair and "out2" not in arrays:
        return (function(**arrays, **options),)
    inputs = {name: value for name, value in arrays.items() if name not in OUTPUT_NAMES}
    out, out2 = map(arrays.get, OUTPUT_NAMES)
    if is_pair:
        return tuple(function(**inputs, **options, out=(out, out2)))
    return function(**inputs, **options, out=out, sum_out=out2), out2


class Call:
    """`arrays` holds the operands that were passed, x first, and then `out` and `out2`.

    `out2` is the second element of an `out` pair, or `sum_out`. Axes are negative, since
    broadcasting aligns trailing dimensions.
    """

    __slots__ = ("arrays", "container_types", "function", "operands", "options", "spec")

    def __init__(
        self,
        function: _core.Function,
        operands: dict[str, Argument],
        arrays: dict[str, Any],
        options: dict[str, Any],
        container_types: tuple[type, ...],
    ) -> None:
        self.function, self.spec, self.operands = function, function._spec, operands
        self.arrays, self.options, self.container_types = arrays, options, container_types

    def get_containers(self) -> dict[str, Any]:
        """The arrays that the current adapter must unwrap."""
        return {
            name: value
            for name, value in self.arrays.items()
            if type(value) in self.container_types
        }

    def get_inputs(self) -> dict[str, Any]:
        return {name: value for name, value in self.arrays.items() if name not in OUTPUT_NAMES}

    def redispatch(self, arrays: dict[str, Any]) -> Results:
        """Calls the function with `arrays` in place of self.arrays."""
        return _call_function(self.function, arrays, self.options)

    def validate_arrays(self, arrays: dict[str, Any]) -> Any:
        """Raises what a call on `arrays` would, without computing. Returns a placeholder result."""
        ndarrays = {k: np.asarray(v) if isinstance(v, np.ndarray) else v for k, v in arrays.items()}
        ndarrays.pop("where", None)
        if not self.spec.ufunc_keywords:
            return _call_function(_get_validator(self.function), ndarrays, self.options)[0]
        if self.options.get("dtype") is not None:
            for argument in self.spec.get_arguments("data"):
                ndarrays[argument.name] = make_placeholder(
                    np.shape(ndarrays[argument.name]), self.options["dtype"]
                )
        if "casting" in self.options:  # NumPy validates the cast to `out`
            ndarrays.pop("out", None)
        options = {k: v for k, v in self.options.items() if k not in _core.UFUNC_KEYWORDS}
        return _call_function(_get_validator(self.function), ndarrays, options)[0]

    def wrap_results(self, results: Results, wrap_result: Callable[[Any], Any]) -> Results:
        """Skips results that were written to an output argument."""
        return tuple(
            [
                r if name in self.arrays else wrap_result(r)
                for name, r in zip(OUTPUT_NAMES, results, strict=False)
            ]
        )

    def get_option(self, *roles: Role) -> Any:
        """The value of the first argument with one of `roles`, or None if the spec has none."""
        for argument in self.spec.get_arguments(*roles):
            return self.options.get(argument.name, argument.default)
        return None

    @property
    def x(self) -> Any:
        return next(iter(self.arrays.values()))

    def get_parameter_name(self, name: str) -> str:
        """The public name of the output `name`, for error messages."""
        return "sum_out" if name == "out2" and self.spec.get_arguments("sum_out") else "out"

    def get_shape_kind(self, name: str) -> ShapeKind:
        return self.spec.result_shape if name in OUTPUT_NAMES else self.operands[name].shape

    def get_broadcast_operand_shapes(self) -> list[tuple[Any, ...]]:
        """The shapes of x and of the operands that broadcast against it."""
        broadcast_operands = [
            value for name, value in self.arrays.items() if self.get_shape_kind(name) == "broadcast"
        ]
        return [get_shape(value) for value in [self.x, *broadcast_operands]]

    def get_ndim(self) -> int:
        return max(map(len, self.get_broadcast_operand_shapes()))

    def get_operation_axes(self, ndim: int) -> tuple[int, ...]:
        for argument in self.spec.get_arguments("axis", "axes"):
            return _core.normalize_axes(
                self.get_option(argument.role), ndim, argument.role == "axes"
            )
        return ()


def make_placeholder(shape: tuple[int, ...], dtype: Any, value: float = 0) -> Any:
    """A writable array with zero strides, so that it allocates one element for any `shape`."""
    return np.ndarray(shape, dtype, np.full((), value, dtype), strides=(0,) * len(shape))
