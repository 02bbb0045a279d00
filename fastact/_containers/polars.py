"""Series and DataFrame. Columns align by name, and rows by position."""

from typing import Any

import numpy as np
import polars as pl

from fastact._containers.dataframes import Columns, DataFrameAdapter
from fastact._containers.labeled import AlignmentContext, Labels
from fastact._containers.masked import NullableArray


class ColumnNames(tuple[str, ...]):
    """Column names, with the methods of a pandas Index that alignment needs."""

    is_unique = True

    def equals(self, other: ColumnNames) -> bool:
        return self == other

    def get_indexer(self, target: ColumnNames) -> Any:
        index_by_name = {name: i for i, name in enumerate(self)}
        return np.array([index_by_name.get(name, -1) for name in target])

    def take(self, indices: Any) -> ColumnNames:
        """polars requires unique column names, so a duplicate gets a suffix."""
        selected_names: dict[str, None] = {}
        for index in indices:
            name = self[index]
            while name in selected_names:
                name += "_2"
            selected_names[name] = None
        return ColumnNames(selected_names)


def _convert_column(series: Any) -> Any:
    dtype = series.dtype
    is_numeric = dtype.is_float() or dtype.is_integer() or dtype == pl.Boolean
    if not is_numeric or isinstance(dtype, pl.Int128 | pl.UInt128):
        raise TypeError(f"column {series.name!r} has unsupported polars dtype {dtype}")
    if not series.null_count():
        return series.to_numpy()
    return NullableArray(series.fill_null(strategy="zero").to_numpy(), series.is_null().to_numpy())


def _convert_to_series(name: str, array: Any) -> Any:
    series = pl.Series(name, np.asarray(array))
    return series.set(pl.Series(array.mask), None) if np.ma.is_masked(array) else series


class PolarsAdapter(DataFrameAdapter):
    series_axis = -2  # a Series is a column, as in frame + series

    def get_labels(self, value: Any) -> list[Labels | None]:
        return [None, ColumnNames(value.columns)] if isinstance(value, pl.DataFrame) else [None]

    def take_indices(self, value: Any, dim: int, indices: Any) -> Any:
        return value[:, indices.tolist()]

    def get_data(self, value: Any) -> Any:
        if isinstance(value, pl.Series):
            return _convert_column(value)
        columns = Columns(map(_convert_column, value.get_columns()))
        return columns or np.empty(value.shape)

    def make_series(self, template: Any, array: Any, labels: Labels | None) -> Any:
        return _convert_to_series(template.name if isinstance(template, pl.Series) else "", array)

    def make_dataframe(
        self, template: Any, data: Any, index: Labels | None, columns: Labels | None
    ) -> Any:
        arrays = data if isinstance(data, Columns) else data.T
        names = columns or [f"column_{j}" for j in range(len(arrays))]
        return pl.DataFrame(
            [_convert_to_series(*column) for column in zip(names, arrays, strict=True)]
        )

    def wrap_result(
        self, context: AlignmentContext, containers: dict[str, Any], result: Any
    ) -> Any:
        return None if result is np.ma.masked else super().wrap_result(context, containers, result)


handle_call = PolarsAdapter().handle_call
