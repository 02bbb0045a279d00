"""DataArray and Variable. Dimensions align by name, and coordinates by label."""

from contextlib import suppress
from itertools import combinations
from typing import Any

import numpy as np
import xarray as xr

from fastact._containers.call import Call, Results, make_placeholder
from fastact._containers.labeled import AlignmentContext, LabeledAdapter, Labels, OperandAlignment
from fastact._specs import ShapeKind


def _get_dim_names(call: Call, containers: dict[str, Any]) -> list[Any]:
    """The names of the context's trailing axes: those of x, and any that other operands add."""
    if (
        call.spec.result_shape not in ("broadcast", "weight")
        and type(call.x) in call.container_types
    ):
        operand_dims = (
            d
            for k, v in containers.items()
            if call.get_shape_kind(k) == "broadcast"
            for d in v.dims
        )
        return [*dict.fromkeys(dim for dim in operand_dims if dim not in call.x.dims), *call.x.dims]
    return list(dict.fromkeys(dim for value in containers.values() for dim in value.dims))


def _get_pandas_index(value: Any, dim: Any) -> Labels | None:
    index = value.xindexes.get(dim) if isinstance(value, xr.DataArray) else None
    try:
        return None if index is None else index.to_pandas_index()
    except TypeError:  # the documented response of an index that has no pandas equivalent
        return None


def _have_equal_coordinate(first: Any, second: Any, name: Any) -> bool:
    """Prefers Index.equals, since an index may have a custom tolerance or metadata."""
    index, other = first.xindexes.get(name), second.xindexes.get(name)
    if index is not None and type(index) is type(other):
        with suppress(NotImplementedError):
            return index is other or bool(index.equals(other))
    return bool(first.variables[name].broadcast_equals(second.variables[name]))


def _get_unaligned_coordinates(first: Any, second: Any) -> list[Any]:
    """The shared indexed coordinates that aligning by each dimension's labels does not cover."""
    aligned = {
        name
        for dim in first.dims
        if _get_pandas_index(first, dim) is not None and _get_pandas_index(second, dim) is not None
        for name in first.xindexes.get_all_coords(dim)
    }
    indexed = {*first.xindexes, *second.xindexes} - aligned
    # Selecting one label, as in x[0], leaves a scalar coordinate that constrains nothing.
    return [
        name
        for name, variable in first.coords.variables.items()
        if name in indexed and name in second.coords and second[name].ndim == variable.ndim
    ]


def _select_coordinates(
    context: AlignmentContext, dims: dict[int, Any], shape_kind: ShapeKind, coords: Any
) -> Any:
    """The coordinates of an array of `shape_kind`, given those of x."""
    for axis in context.operation_axes if shape_kind in ("reduced", "halved", "doubled") else ():
        dim = dims.get(axis)
        if dim not in coords.sizes:
            continue
        indices = context.get_label_indices(shape_kind, coords.sizes[dim])
        if indices is not None:
            coords = coords.to_dataset().isel({dim: indices}, missing_dims="ignore").coords
            continue
        # xarray's reduce determines what remains of an index that spans several dimensions.
        sizes = dict(coords.sizes)
        placeholder = xr.DataArray(
            make_placeholder(tuple(sizes.values()), bool), coords, list(sizes)
        )
        coords = placeholder.reduce(
            lambda data, axis: make_placeholder(tuple(np.delete(data.shape, axis)), bool), dim
        ).coords
    return coords


class XarrayAdapter(LabeledAdapter):
    def get_axis_index(self, call: Call, name: str) -> int:
        dims = _get_dim_names(call, call.get_containers())
        if name not in dims:
            raise ValueError(f"axis {name!r} not found in array dimensions {tuple(dims)}")
        return dims.index(name) - len(dims)

    def get_aligned_ndim(self, call: Call, containers: dict[str, Any]) -> int:
        uses_dim_names = (
            call.spec.result_shape in ("broadcast", "weight")
            or type(call.x) in call.container_types
        )
        return max(call.get_ndim(), len(_get_dim_names(call, containers)) * uses_dim_names)

    def get_labels(self, value: Any) -> list[Labels | None]:
        return [_get_pandas_index(value, dim) for dim in value.dims]

    def _align_operands(
        self, context: AlignmentContext, containers: dict[str, Any]
    ) -> dict[str, OperandAlignment]:
        """Only a dimension's pandas index can reorder, so other shared indexes must be equal."""
        alignments = super()._align_operands(context, containers)
        arrays = {
            name: value for name, value in containers.items() if isinstance(value, xr.DataArray)
        }
        for (first_name, first), (name, second) in combinations(arrays.items(), 2):
            if not (coordinates := _get_unaligned_coordinates(first, second)):
                continue
            expected = first.coords
            if context.call.get_shape_kind(first_name) in ("full", "broadcast"):
                dims = dict(zip(alignments[first_name].dim_to_axis, first.dims, strict=True))
                expected = _select_coordinates(
                    context, dims, context.call.get_shape_kind(name), expected
                )
            elif context.call.get_shape_kind(first_name) != context.call.get_shape_kind(name):
                continue
            for coordinate in coordinates:
                if coordinate in expected and not _have_equal_coordinate(
                    expected, second.coords, coordinate
                ):
                    raise ValueError(
                        f"the labels of {name} do not match those of {first_name} "
                        f"in coordinate {coordinate!r}"
                    )
        return alignments

    def map_dims_to_axes(
        self, context: AlignmentContext, containers: dict[str, Any]
    ) -> dict[str, list[int]]:
        call = context.call
        if (
            call.spec.result_shape in ("broadcast", "weight")
            or type(call.x) in call.container_types
        ):
            dims = _get_dim_names(call, containers)
            axes = {dim: axis for axis, dim in enumerate(dims, -len(dims))}
        else:  # x has no dimension names, so each name gets the axis at which it first appears
            axes = {}
            for name, value in containers.items():
                shape_kind = call.get_shape_kind(name)
                lacks_axis = shape_kind in ("per_row", "reduced") and value.ndim < context.ndim
                candidate_axes = (
                    context.get_batch_axes() if lacks_axis else context.get_aligned_axes(shape_kind)
                )
                unassigned_axes = [axis for axis in candidate_axes if axis not in axes.values()]
                axes |= zip(
                    [dim for dim in value.dims if dim not in axes][::-1],
                    unassigned_axes[::-1],
                    strict=False,
                )
        for name, value in containers.items():
            if extra_dims := set(value.dims) - axes.keys():
                raise ValueError(
                    f"{name} cannot be broadcast to x, which lacks dimensions {extra_dims}"
                )
        return {name: [axes[dim] for dim in value.dims] for name, value in containers.items()}

    def join_operands(
        self, context: AlignmentContext, containers: dict[str, Any]
    ) -> dict[str, Any]:
        arrays = {
            name: value for name, value in containers.items() if isinstance(value, xr.DataArray)
        }
        aligned = xr.align(*arrays.values(), join=xr.get_options()["arithmetic_join"], copy=False)
        return dict(zip(arrays, aligned, strict=True))

    def take_indices(self, value: Any, dim: int, indices: Any) -> Any:
        return value.isel({value.dims[dim]: indices})

    def compute_results(
        self,
        context: AlignmentContext,
        containers: dict[str, Any],
        alignments: dict[str, OperandAlignment],
    ) -> Results:
        arrays = {
            name: alignments[name].align_axes(value.data) for name, value in containers.items()
        }
        return context.call.redispatch(context.call.arrays | arrays)

    def wrap_result(
        self, context: AlignmentContext, containers: dict[str, Any], result: Any
    ) -> Any:
        shape_kind = context.call.spec.result_shape
        dim_names = _get_dim_names(context.call, containers)
        if len(dim_names) < context.ndim:
            raise ValueError(
                f"an unlabeled operand has {context.ndim} dimensions, but the labeled operands "
                f"have only {tuple(dim_names)}"
            )
        dims = [dim_names[axis] for axis in context.get_aligned_axes(shape_kind)]
        sources = [
            v
            for i, (k, v) in enumerate(containers.items())
            if not i or context.call.get_shape_kind(k) == "broadcast"
        ]
        arrays = [value for value in sources if isinstance(value, xr.DataArray)]
        keep_attrs = xr.get_options()["keep_attrs"] is not False
        if not arrays:
            return xr.Variable(dims, result, sources[0].attrs if keep_attrs else None)
        coords = arrays[0].coords
        for other in arrays[1:]:
            coords = coords.merge(other.coords).coords
        coords = _select_coordinates(
            context, dict(enumerate(dim_names, -len(dim_names))), shape_kind, coords
        )
        if keep_attrs:
            return xr.DataArray(result, coords, dims, arrays[0].name, arrays[0].attrs)
        # Without attrs, a ufunc keeps only a name that all of its operands share.
        name = arrays[0].name if len({array.name for array in arrays}) == 1 else None
        labeled = xr.DataArray(result, coords, dims, name)
        for variable in labeled.coords.variables.values():  # the constructor's shallow copies
            variable.attrs = {}
        return labeled

    def get_output_buffer(self, value: Any) -> Any:
        return value.data

    def check_writable(self, name: str, out: Any) -> None:
        if isinstance(out.data, np.ndarray) and not out.data.flags.writeable:
            raise ValueError(f"{name} is read-only")
        if not hasattr(out.data, "__setitem__"):  # dask's, under array.query-planning
            raise NotImplementedError(f"{name} holds an immutable {type(out.data).__name__}")

    def assign_output(self, out: Any, array: Any) -> None:
        out.data[...] = array


handle_call = XarrayAdapter().handle_call
