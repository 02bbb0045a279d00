"""The base of the adapters with labeled axes: aligns the operands and labels the results."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from fastact._containers.call import OUTPUT_NAMES, Call, Results, get_shape
from fastact._specs import ShapeKind

Labels = Any  # a pandas Index, or an object with the Index methods that this module calls
_LENGTH_PRESERVING_SHAPES = ("full", "broadcast", "weight")


class AlignmentContext(NamedTuple):
    """The (negative) axes of one call, with the labels of x or else of another operand."""

    call: Call
    ndim: int
    operation_axes: tuple[int, ...]
    labels: dict[int, Labels]

    def get_aligned_axes(self, shape_kind: ShapeKind) -> list[int]:
        """The axes that an array of `shape_kind` has after alignment."""
        axes = list(range(-self.ndim, 0))
        if shape_kind == "weight":
            weight = self.call.arrays[self.call.spec.get_arguments("weight")[0].name]
            is_labeled = type(weight) in self.call.container_types
            return axes if is_labeled else axes[self.ndim - len(get_shape(weight)) :]
        return (
            self.get_batch_axes()
            if shape_kind == "reduced" and not self.call.get_option("keepdims")
            else axes
        )

    def get_batch_axes(self) -> list[int]:
        return [axis for axis in range(-self.ndim, 0) if axis not in self.operation_axes]

    def get_label_indices(self, shape_kind: ShapeKind, length: int) -> Any:
        """For each element along the axis, the index of its label in x. None if unlabeled."""
        if shape_kind == "halved":
            return np.arange(length // 2)
        return np.tile(np.arange(length), 2) if shape_kind == "doubled" else None

    def get_axis_labels(self, shape_kind: ShapeKind, axis: int) -> Labels | None:
        labels = self.labels.get(axis)
        if (
            labels is None
            or axis not in self.operation_axes
            or shape_kind in _LENGTH_PRESERVING_SHAPES
        ):
            return labels
        indices = self.get_label_indices(shape_kind, len(labels))
        return None if indices is None else labels.take(indices)


class OperandAlignment(NamedTuple):
    """Maps the dimensions of one labeled array to the axes of an AlignmentContext."""

    dim_to_axis: list[int]  # the context's axis for each of the array's dimensions
    aligned_axes: list[int]  # the axes that the array has after alignment
    indexers: dict[int, Any]  # by dimension, the permutation of labels that are out of order
    is_output: bool

    def align_axes(self, array: Any) -> Any:
        """An output is copied, and assigned back only after the call has succeeded."""
        array = array.copy() if self.is_output else array
        if self.dim_to_axis == self.aligned_axes:
            return array
        array = array.transpose(np.argsort(self.dim_to_axis).tolist())
        index = (slice(None) if axis in self.dim_to_axis else None for axis in self.aligned_axes)
        return array[*index, ...]

    def restore_layout(self, array: Any) -> Any:
        """The inverse of applying `indexers` and then align_axes."""
        index = (slice(None) if axis in self.dim_to_axis else 0 for axis in self.aligned_axes)
        array = array[*index, ...]
        array = array.transpose(np.argsort(np.argsort(self.dim_to_axis)).tolist())
        for dim, indexer in self.indexers.items():
            array = array[(*(slice(None),) * dim, np.argsort(indexer))]
        return array


class LabeledAdapter(ABC):
    @abstractmethod
    def get_axis_index(self, call: Call, name: str) -> int: ...

    @abstractmethod
    def get_labels(self, value: Any) -> list[Labels | None]:
        """The labels of each dimension of `value`."""

    @abstractmethod
    def map_dims_to_axes(
        self, context: AlignmentContext, containers: dict[str, Any]
    ) -> dict[str, list[int]]:
        """For each container, the context's axis for each of its dimensions."""

    @abstractmethod
    def take_indices(self, value: Any, dim: int, indices: Any) -> Any: ...

    @abstractmethod
    def compute_results(
        self,
        context: AlignmentContext,
        containers: dict[str, Any],
        alignments: dict[str, OperandAlignment],
    ) -> Results:
        """Redispatches on the unlabeled arrays, which may be masked or lazy."""

    @abstractmethod
    def wrap_result(
        self, context: AlignmentContext, containers: dict[str, Any], result: Any
    ) -> Any:
        """Labels a result. The inputs in `containers` are already in the context's label order."""

    def get_output_buffer(self, value: Any) -> Any:
        """The array that backs the output `value`, if there is one."""
        return np.asarray(value)

    def check_writable(self, name: str, out: Any) -> None:
        raise TypeError(f"{name} must be writable, got immutable type {type(out).__name__}")

    def assign_output(self, out: Any, array: Any) -> None:
        """Cannot fail if `out` has passed check_writable."""
        raise NotImplementedError

    def join_operands(
        self, context: AlignmentContext, containers: dict[str, Any]
    ) -> dict[str, Any]:
        """Joins elementwise operands that have different labels, as the library's operators do."""
        return containers

    def handle_call(self, call: Call) -> Results:
        containers = call.get_containers()
        for name in containers.keys() & OUTPUT_NAMES:
            self.check_writable(call.get_parameter_name(name), containers[name])
        if all(name in call.arrays for name in OUTPUT_NAMES):  # the kernels will only see copies
            outputs = [
                self.get_output_buffer(containers[k]) if k in containers else call.arrays[k]
                for k in OUTPUT_NAMES
            ]
            if all(isinstance(out, np.ndarray) for out in outputs) and np.shares_memory(*outputs):
                raise ValueError(
                    "out and sum_out overlap in memory"
                    if call.spec.get_arguments("sum_out")
                    else "out[0] and out[1] overlap in memory"
                )
        self._resolve_axis_names(call)
        context = self._create_context(call, containers)
        if call.spec.result_shape == "broadcast" and len(containers) > 1:
            containers |= self.join_operands(
                context, {k: v for k, v in containers.items() if k not in OUTPUT_NAMES}
            )
        alignments = self._align_operands(context, containers)
        for weight in call.spec.get_arguments("weight"):
            if weight.name in containers and "out" not in containers:
                return self._compute_in_weight_layout(
                    context, containers, alignments, alignments[weight.name]
                )
        results = self.compute_results(context, containers, alignments)
        for name, result in zip(OUTPUT_NAMES, results, strict=False):
            if name in containers:
                self.assign_output(call.arrays[name], alignments[name].restore_layout(result))
        if call.spec.result_shape == "weight":
            return results
        inputs = {name: value for name, value in containers.items() if name not in OUTPUT_NAMES}
        if not inputs or (
            call.spec.result_shape != "broadcast" and type(call.x) not in call.container_types
        ):
            return results
        return call.wrap_results(results, lambda result: self.wrap_result(context, inputs, result))

    def _compute_in_weight_layout(
        self,
        context: AlignmentContext,
        containers: dict[str, Any],
        alignments: dict[str, OperandAlignment],
        weight_alignment: OperandAlignment,
    ) -> Results:
        """An unlabeled result or `out` has the weight's original dimension and label order."""
        call, out = context.call, context.call.arrays.get("out")
        if out is not None:
            call.arrays = call.arrays | {"out": weight_alignment.align_axes(np.copy(out))}
        result = weight_alignment.restore_layout(
            self.compute_results(context, containers, alignments)[0]
        )
        if out is not None:
            out[...] = result
        return (result,)

    def get_aligned_ndim(self, call: Call, containers: dict[str, Any]) -> int:
        return call.get_ndim()

    def _create_context(self, call: Call, containers: dict[str, Any]) -> AlignmentContext:
        ndim = self.get_aligned_ndim(call, containers)
        return AlignmentContext(
            call,
            ndim,
            () if call.spec.result_shape == "broadcast" else call.get_operation_axes(ndim),
            {},
        )

    def _resolve_axis_names(self, call: Call) -> None:
        def resolve_axis(axis: Any) -> Any:
            is_named = isinstance(axis, str) and type(call.x) in call.container_types
            return self.get_axis_index(call, axis) if is_named else axis

        if (axis := call.options.get("axis")) is not None:
            is_sequence = isinstance(axis, tuple | list)
            call.options["axis"] = (
                tuple(map(resolve_axis, axis)) if is_sequence else resolve_axis(axis)
            )

    def _align_operands(
        self, context: AlignmentContext, containers: dict[str, Any]
    ) -> dict[str, OperandAlignment]:
        """Fills context.labels, and reorders `containers` in place to match those labels."""
        alignments = {}
        for name, dim_to_axis in self.map_dims_to_axes(context, containers).items():
            shape_kind, indexers = context.call.get_shape_kind(name), {}
            aligned_axes = context.get_aligned_axes(shape_kind)
            if not set(dim_to_axis) <= set(aligned_axes):
                raise ValueError(
                    f"{name} has axes {dim_to_axis}, but can only broadcast to axes {aligned_axes}"
                )
            for dim, (axis, labels) in enumerate(
                zip(dim_to_axis, self.get_labels(containers[name]), strict=True)
            ):
                expected = context.get_axis_labels(shape_kind, axis)
                if labels is None:
                    continue
                if expected is None:
                    if (
                        axis not in context.operation_axes
                        or shape_kind in _LENGTH_PRESERVING_SHAPES
                    ):
                        context.labels[axis] = labels
                elif (indexer := _get_indexer(name, labels, expected)) is not None:
                    indexers[dim] = indexer
                    containers[name] = self.take_indices(containers[name], dim, indexer)
            alignments[name] = OperandAlignment(
                dim_to_axis, aligned_axes, indexers, name in OUTPUT_NAMES
            )
        return alignments


def _get_indexer(name: str, labels: Labels, expected: Labels) -> Any:
    """The indices that reorder `labels` to `expected`, or None if they are already equal."""
    levels = getattr(expected, "names", ())
    if len(set(levels)) == len(levels) > 1 and set(levels) == set(labels.names):
        labels = labels.reorder_levels(levels)
    if labels.equals(expected):
        return None
    if len(labels) == len(expected) and labels.is_unique and expected.is_unique:
        indices = labels.get_indexer(expected)
        if (indices >= 0).all():
            return indices
    raise ValueError(
        f"the labels of {name} do not match those of x: expected {expected}, got {labels}"
    )
