"""Stores operand values in random memory layouts and representations."""

from typing import NamedTuple

import numpy as np

from tests.support import BFLOAT16


class Layout(NamedTuple):
    shape: tuple
    dtype: np.dtype
    strides: tuple
    offset: int
    nbytes: int  # the last byte belongs to an element, so that ASan detects any overrun

    def make_view(self, buffer):
        return np.ndarray(self.shape, self.dtype, buffer, self.offset, self.strides)


def draw_layout(rng, shape, dtype):
    """Draw an axis order, steps, reversals, padding, misalignment and a byte order."""
    is_contiguous = rng.random() < 0.4
    if not is_contiguous and dtype != BFLOAT16 and rng.random() < 0.15:
        dtype = dtype.newbyteorder()
    order = list(range(len(shape)))[::-1]
    if not is_contiguous and rng.random() < 0.6:
        rng.shuffle(order)
    offset = 0 if is_contiguous else rng.choice([0, 0, 1, dtype.itemsize, 5 * dtype.itemsize])
    strides, inner_nbytes, end = [0] * len(shape), dtype.itemsize, offset + dtype.itemsize
    for axis in order:
        step = (
            1 if is_contiguous or inner_nbytes > 2**22 else rng.choice([1] * 8 + [2, 3, 4, -1, -2])
        )
        strides[axis] = step * inner_nbytes
        axis_nbytes = abs(strides[axis]) * max(shape[axis] - 1, 0)
        offset, end = offset + axis_nbytes * (step < 0), end + axis_nbytes
        inner_nbytes = abs(strides[axis]) * max(shape[axis], 1)
        inner_nbytes += 0 if is_contiguous else rng.choice([0, 0, 0, 0, 1, dtype.itemsize, 64])
    return Layout(shape, dtype, tuple(strides), offset, 0 if 0 in shape and is_contiguous else end)


class Memory:
    """Owns the buffers of one call. Padding bytes are 0xFF, which reads as NaN or -1."""

    def __init__(self, rng):
        self.rng, self.buffers = rng, []

    def allocate(self, *layouts):
        """Return one array for each layout, all views of a single new buffer."""
        self.buffers.append(np.full(max(layout.nbytes for layout in layouts), 0xFF, np.uint8))
        return [layout.make_view(self.buffers[-1]) for layout in layouts]

    def allocate_array(self, shape, dtype):
        return self.allocate(draw_layout(self.rng, shape, dtype))[0]

    def copy_array(self, values):
        array = self.allocate_array(values.shape, values.dtype)
        array[...] = values
        return array

    def allocate_overlapping(self, values, shape, dtype):
        """Return a copy of `values`, and an array of `shape` and `dtype` in the same buffer."""
        values_layout = draw_layout(self.rng, values.shape, values.dtype)
        other_layout = draw_layout(self.rng, shape, dtype)
        if (shape, dtype) == (values.shape, values.dtype) and self.rng.random() < 0.6:
            shift = self.rng.choice([1, 2, 17, 64]) * dtype.itemsize
            other_layout = values_layout._replace(
                offset=values_layout.offset + shift, nbytes=values_layout.nbytes + shift
            )
            values_layout, other_layout = self.rng.sample([values_layout, other_layout], 2)
        array, other_array = self.allocate(values_layout, other_layout)
        array[...] = values
        return array, other_array

    def draw_representation(self, values):
        """Return `values` losslessly as an array, a broadcast view, a NumPy scalar or a list."""
        if not isinstance(values, np.ndarray):
            return values
        if not values.ndim and self.rng.random() < 0.5:
            return values[()]
        if values.ndim and 0 < values.size < 300 and self.rng.random() < 0.25:
            is_list_lossless = values.dtype in (np.float64, np.int64, bool)
            return values.tolist() if is_list_lossless else list(values)
        compact = values
        for axis in range(values.ndim if values.size else 0):
            first_slice = compact.take([0], axis)
            compact = (
                first_slice
                if np.broadcast_to(first_slice, compact.shape).tobytes() == compact.tobytes()
                else compact
            )
        if compact.shape != values.shape and self.rng.random() < 0.5:
            return np.broadcast_to(self.copy_array(compact), values.shape)
        return self.copy_array(values)
