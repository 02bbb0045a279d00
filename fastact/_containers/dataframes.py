"""The base of the pandas and polars adapters: 1 or 2 axes, per-column dtypes and missing values."""

from abc import abstractmethod
from typing import Any

import numpy as np

from fastact._containers.call import OUTPUT_NAMES, Call, Results, get_shape
from fastact._containers.labeled import AlignmentContext, LabeledAdapter, Labels, OperandAlignment
from fastact._containers.masked import NullableArray


class Columns(list[Any]):
    """A DataFrame's values as one array per column, where one 2-D array would lose their dtypes."""


def _stack_columns(name: str, columns: Columns) -> Any:
    dtype_kinds = {column.dtype.kind for column in columns}
    if name in OUTPUT_NAMES and dtype_kinds != {"f"}:
        raise TypeError(
            "cannot cast the result to out, whose columns must all be floating-point, got dtypes "
            f"{[str(column.dtype) for column in columns]}"
        )
    if name == "mask" and "f" not in dtype_kinds:  # uint64 with int64 would promote to float64
        columns = Columns(c != 0 if c.dtype.kind == "u" else c for c in columns)
    elif name == "mask" and dtype_kinds != {"f"}:
        raise TypeError(
            "mask has both floating columns, which are additive, and boolean or integer columns, "
            f"got dtypes {[str(column.dtype) for column in columns]}"
        )
    if any(map(np.ma.isMaskedArray, columns)):
        return np.ma.stack(columns).T.view(NullableArray)
    return np.stack(columns).T  # each column stays contiguous, as do the result's columns


def _materialize_result(result: Any) -> Any:
    """Computes a lazy result and casts bfloat16 to float32, since a DataFrame holds neither."""
    if isinstance(result, Columns):
        return Columns(map(_materialize_result, result))
    result = result.compute()[()] if hasattr(result, "__dask_graph__") else result
    return result.astype(np.float32) if result.dtype.kind == "V" else result


def _get_column(value: Any, column_index: int) -> Any:
    if isinstance(value, Columns):
        return value[column_index % len(value)]
    return value[..., column_index % value.shape[-1]] if get_shape(value) else value


def is_default_axis(axis: Any) -> bool:
    return isinstance(axis, int | np.integer) and int(axis) == -1


class DataFrameAdapter(LabeledAdapter):
    #: The axis that a 1-D operand aligns with when another operand is a DataFrame.
    series_axis: int

    @abstractmethod
    def get_data(self, value: Any) -> Any:
        """An ndarray, a NullableArray for a nullable dtype, or Columns of such arrays."""

    @abstractmethod
    def make_series(self, template: Any, array: Any, labels: Labels | None) -> Any: ...

    @abstractmethod
    def make_dataframe(
        self, template: Any, data: Any, index: Labels | None, columns: Labels | None
    ) -> Any: ...

    def handle_call(self, call: Call) -> Results:
        if (
            call.spec.result_shape != "broadcast"
            and type(call.x) in call.container_types
            and len(call.x.shape) == 2
        ):
            self.validate_axis(call, call.get_option("axis", "axes"))
        return self._try_fast_path(call) or super().handle_call(call)

    def validate_axis(self, call: Call, axis: Any) -> None:
        """For a DataFrame x. A default that normalizes each element alone is rarely intended."""
        if is_default_axis(axis) and call.x.shape[1] == 1:
            raise ValueError(
                f"{call.spec.qualified_name}: axis=-1 is ambiguous for a DataFrame of one column; "
                "pass axis=0 to compute down the column, or axis=1 to compute within each row"
            )

    def _try_fast_path(self, call: Call) -> Results | None:
        """If x is the only container, skipping alignment makes the call three times as fast."""
        name, x = next(iter(call.arrays.items()))
        if (
            len(call.container_types) > 1
            or type(x) not in call.container_types
            or call.spec.result_shape not in ("broadcast", "full")
        ):
            return None
        data = self.get_data(x)
        if (
            type(data) is not np.ndarray
            or type(call.options.get("axis", 0)) is not int
            or call.arrays.keys() & OUTPUT_NAMES
        ):
            return None
        results = call.redispatch(call.arrays | {name: data})
        if type(results[0]) is not np.ndarray or results[0].shape != data.shape:
            return None
        make_container: Any = self.make_dataframe if data.ndim == 2 else self.make_series
        return tuple(
            [
                make_container(x, _materialize_result(result), *self.get_labels(x))
                for result in results
            ]
        )

    def get_axis_index(self, call: Call, name: str) -> int:
        if name not in ("index", "columns"):
            raise ValueError(f"axis must be an integer, 'index' or 'columns', got {name!r}")
        return int(name == "columns")

    def map_dims_to_axes(
        self, context: AlignmentContext, containers: dict[str, Any]
    ) -> dict[str, list[int]]:
        batch_axes = context.get_batch_axes()
        has_dataframe = any(len(value.shape) == 2 for value in containers.values())

        def get_series_axis(name: str) -> int:
            if batch_axes and context.call.get_shape_kind(name) in ("per_row", "reduced"):
                return batch_axes[-1]
            return self.series_axis if has_dataframe else -1

        return {
            k: [-2, -1] if len(v.shape) == 2 else [get_series_axis(k)]
            for k, v in containers.items()
        }

    def compute_results(
        self,
        context: AlignmentContext,
        containers: dict[str, Any],
        alignments: dict[str, OperandAlignment],
    ) -> Results:
        call, arrays = context.call, dict(context.call.arrays)
        can_run_by_column = (
            call.spec.result_shape == "broadcast"
            and context.ndim == 2
            and arrays.keys().isdisjoint(OUTPUT_NAMES)
        )
        call.options.pop("subok", None)  # subok=False would drop the mask of missing values
        is_nullable = has_column_lists = False
        for name, value in containers.items():
            data = self.get_data(value)
            if isinstance(data, Columns) and can_run_by_column:
                arrays[name], has_column_lists = data, True
                continue
            array = _stack_columns(name, data) if isinstance(data, Columns) else data
            arrays[name] = alignments[name].align_axes(array)
            is_nullable |= np.ma.isMaskedArray(array) and (
                name in OUTPUT_NAMES or call.operands[name].role != "mask"
            )
        if has_column_lists:
            column_counts = [
                (len(v),) if isinstance(v, Columns) else get_shape(v)[-1:] for v in arrays.values()
            ]
            (column_count,) = np.broadcast_shapes(*column_counts)
            column_results = [
                call.redispatch({k: _get_column(v, column_index) for k, v in arrays.items()})
                for column_index in range(column_count)
            ]
            return tuple(map(Columns, zip(*column_results, strict=True)))
        results = call.redispatch(arrays)
        # A mask argument with a nullable dtype does not make the result nullable.
        return (
            results
            if is_nullable
            else tuple(
                r.data if np.ma.isMaskedArray(r) and not r.mask.any() else r for r in results
            )
        )

    def wrap_result(
        self, context: AlignmentContext, containers: dict[str, Any], result: Any
    ) -> Any:
        shape_kind = context.call.spec.result_shape
        labels = [
            context.get_axis_labels(shape_kind, axis)
            for axis in context.get_aligned_axes(shape_kind)
        ]
        templates = [value for value in containers.values() if len(value.shape) == context.ndim]
        template = templates[0] if templates else next(iter(containers.values()))
        result = _materialize_result(result)
        extents = (len(result[0]), len(result)) if isinstance(result, Columns) else result.shape
        if any(
            index is not None and len(index) != n for index, n in zip(labels, extents, strict=True)
        ):
            raise ValueError(f"a result of shape {extents} does not match the operands' labels")
        if len(labels) == 2:
            return self.make_dataframe(template, result, *labels)
        return self.make_series(template, result, *labels) if len(labels) == 1 else result
