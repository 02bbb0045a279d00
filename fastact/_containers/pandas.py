"""Series and DataFrame, which align by label, and Index and extension arrays, which do not."""

from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from fastact._containers.call import Call, Results
from fastact._containers.dataframes import Columns, DataFrameAdapter, is_default_axis
from fastact._containers.labeled import AlignmentContext, Labels
from fastact._containers.masked import NullableArray
from fastact._probes import is_groupby_transform_probing


def _convert_column(value: Any) -> Any:
    dtype = value.dtype
    if isinstance(dtype, np.dtype):
        return value.to_numpy()
    if isinstance(dtype, pd.CategoricalDtype):
        raise TypeError("dtype category is not supported; convert it with astype(float)")
    if isinstance(dtype, pd.SparseDtype) and dtype.kind == "f":  # the fill value would widen it
        return value.to_numpy(dtype.subtype)
    numpy_dtype = getattr(dtype, "numpy_dtype", None)
    if (
        numpy_dtype is None
        or numpy_dtype.kind not in "biuf"
        or isinstance(value, pd.arrays.NumpyExtensionArray)
    ):
        return value.to_numpy()
    return NullableArray(
        value.to_numpy(numpy_dtype, na_value=numpy_dtype.type(0)), np.asarray(value.isna())
    )


def _convert_to_nullable(array: Any) -> Any:
    """pandas has no nullable type narrower than Float32."""
    if not isinstance(array, np.ma.MaskedArray):
        return array
    data: Any = array.data.astype(np.float64 if array.itemsize == 8 else np.float32, copy=False)
    is_na = False if pd.get_option("future.distinguish_nan_and_na") else np.isnan(data)
    return pd.arrays.FloatingArray(data, np.ma.getmaskarray(array) | is_na)


def _restore_sparse_dtypes(call: Call, result: Any) -> Any:
    """As in a unary ufunc, a sparse column stays sparse, with the function of its fill value."""
    (name, x), *other_arrays = call.arrays.items()
    if not call.spec.ufunc_pattern or not all(np.isscalar(value) for _, value in other_arrays):
        return result

    def make_sparse(column: Any, dtype: Any) -> Any:
        dense = np.asarray(column)
        arrays = call.arrays | {name: np.array(dtype.fill_value, dense.dtype)}
        fill_value = call.redispatch(arrays)[0]
        return pd.arrays.SparseArray(dense, dtype=pd.SparseDtype(dense.dtype, float(fill_value)))

    if isinstance(x, pd.DataFrame):
        for j, dtype in enumerate(x.dtypes):
            if isinstance(dtype, pd.SparseDtype):
                result.isetitem(j, make_sparse(result.iloc[:, j], dtype))
    elif isinstance(getattr(x, "dtype", None), pd.SparseDtype):
        sparse = make_sparse(result, x.dtype)
        return sparse if isinstance(x, pd.arrays.SparseArray) else result.astype(sparse.dtype)
    return result


def _join_indexes(indexes: dict[str, Any]) -> Any:
    """For each label of the outer join, its position in each index, or -1 if it is absent."""
    (first_name, labels), *others = indexes.items()
    indexers = pd.DataFrame({first_name: np.arange(len(labels))}, labels)
    for name, labels in others:
        indexers, other_indexer = indexers.align(
            pd.DataFrame({name: np.arange(len(labels))}, labels), axis=0
        )
        indexers[name] = other_indexer[name].to_numpy()
    is_permutation = indexers.notna().all(axis=None) and indexers[first_name].is_unique
    return (indexers.sort_values(first_name) if is_permutation else indexers).fillna(-1).astype(int)


class PandasAdapter(DataFrameAdapter):
    series_axis = -1  # as in frame + series

    def validate_axis(self, call: Call, axis: Any) -> None:
        super().validate_axis(call, axis)
        if (axis is None or is_default_axis(axis)) and is_groupby_transform_probing():
            raise ValueError(
                f"{call.spec.qualified_name}: groupby.transform must pass one column at a time"
            )

    def _try_fast_path(self, call: Call) -> Results | None:
        """A sparse Series needs wrap_result. So does a sparse DataFrame, whose data are Columns."""
        x = call.x
        if type(x) in call.container_types and x.ndim == 1 and isinstance(x.dtype, pd.SparseDtype):
            return None
        return super()._try_fast_path(call)

    def get_labels(self, value: Any) -> list[Labels | None]:
        return getattr(value, "axes", [None])

    def join_operands(
        self, context: AlignmentContext, containers: dict[str, Any]
    ) -> dict[str, Any]:
        """Reindexes to the outer join of the labels, in x's order if the label sets are equal."""
        dim_to_axis_by_name = self.map_dims_to_axes(context, containers)
        for axis in (-2, -1):
            dims = {
                k: dim_to_axis_by_name[k].index(axis)
                for k, v in containers.items()
                if axis in dim_to_axis_by_name[k] and hasattr(v, "axes")
            }
            indexes = {name: containers[name].axes[dim] for name, dim in dims.items()}
            if all(a.identical(b) for a, b in pairwise(indexes.values())):
                continue
            indexers = _join_indexes(indexes)
            for name, dim in dims.items():
                range_indexed = containers[name].set_axis(range(len(indexes[name])), axis=dim)
                containers[name] = range_indexed.reindex(
                    indexers[name].to_numpy(), axis=dim
                ).set_axis(indexers.index, axis=dim)
        return containers

    def take_indices(self, value: Any, dim: int, indices: Any) -> Any:
        return value.take(indices, axis=dim)

    def get_data(self, value: Any) -> Any:
        if value.ndim == 1:
            return _convert_column(value)
        # Only a view of a single block is read-only, and listing the dtypes is slow.
        array = value.to_numpy()
        if (not array.flags.writeable and array.shape[1] > 1) or all(
            isinstance(dtype, np.dtype) and dtype == array.dtype for dtype in value.dtypes
        ):
            return array
        return Columns(_convert_column(column) for _, column in value.items())

    def make_series(self, template: Any, array: Any, labels: Labels | None) -> Any:
        if isinstance(template, pd.Series):
            return template._constructor(
                _convert_to_nullable(array), labels, name=template.name, copy=False
            ).__finalize__(template)
        if isinstance(template, pd.Index):
            # An Index cannot have dtype float16.
            array = array.astype(np.float32) if array.dtype == np.float16 else array
            return pd.Index(_convert_to_nullable(array), name=template.name)
        if isinstance(template, pd.DataFrame):
            series = template._constructor_sliced(_convert_to_nullable(array), labels, copy=False)
            return series.__finalize__(template)
        return pd.Series(_convert_to_nullable(array), labels, copy=False).array

    def make_dataframe(
        self, template: Any, data: Any, index: Labels | None, columns: Labels | None
    ) -> Any:
        is_dataframe = isinstance(template, pd.DataFrame)
        constructor = template._constructor if is_dataframe else pd.DataFrame
        if isinstance(data, np.ma.MaskedArray):
            data = Columns(data.T)
        if isinstance(data, Columns):
            dataframe = constructor(
                dict(enumerate(map(_convert_to_nullable, data))), index, copy=False
            )
            dataframe = dataframe if columns is None else dataframe.set_axis(columns, axis=1)
        else:
            dataframe = constructor(data, index, columns, copy=False)
        return dataframe.__finalize__(template) if is_dataframe else dataframe

    def wrap_result(
        self, context: AlignmentContext, containers: dict[str, Any], result: Any
    ) -> Any:
        if result is np.ma.masked:
            return pd.NA
        result = super().wrap_result(context, containers, result)
        if isinstance(result, np.generic):
            return result.item() if pd.get_option("future.python_scalars") else result
        return _restore_sparse_dtypes(context.call, result)

    def check_writable(self, name: str, out: Any) -> None:
        if isinstance(out, pd.Index):
            super().check_writable(name, out)

    def assign_output(self, out: Any, array: Any) -> None:
        data = self.get_data(out)
        if not isinstance(data, Columns):
            getattr(out, "iloc", out)[:] = _convert_to_nullable(array)
            return
        for j, old_column in enumerate(data):
            with np.errstate(all="ignore"):
                new_column = array[:, j].astype(old_column.dtype)
            out.iloc[:, j] = (
                _convert_to_nullable(new_column)
                if isinstance(old_column, NullableArray)
                else np.ma.filled(new_column, np.nan)
            )


handle_call = PandasAdapter().handle_call
