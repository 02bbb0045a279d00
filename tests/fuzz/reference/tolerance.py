"""Expected values with tolerances, and conversions between arrays and 2-D rows."""

from typing import NamedTuple

import numpy as np

LONG_DOUBLE = np.longdouble
UNSPECIFIED = LONG_DOUBLE(
    np.inf
)  # the tolerance of a result that the accuracy contract does not cover


class Expected(NamedTuple):
    value: np.ndarray
    tolerance: np.ndarray


def ulp(magnitude, compute_dtype):
    limits = np.finfo(compute_dtype)
    exponent = np.frexp(np.maximum(np.abs(magnitude), limits.tiny))[1]
    return np.ldexp(LONG_DOUBLE(1), exponent - 1 - limits.nmant)


def make_expected(value, error, compute_dtype):
    """The tolerance of a subnormal value also includes the smallest normal number."""
    tiny = np.finfo(compute_dtype).tiny
    return Expected(value, np.where(np.isfinite(value), error + tiny * (np.abs(value) < tiny), 0))


def to_rows(array, axes):
    """The result is contiguous, so that NumPy uses pairwise summation."""
    moved = np.moveaxis(array, axes, range(-len(axes), 0))
    outer_ndim = array.ndim - len(axes)
    extents = [int(np.prod(part)) for part in (moved.shape[:outer_ndim], moved.shape[outer_ndim:])]
    return np.ascontiguousarray(moved.reshape(extents))


def from_rows(rows, shape, axes):
    order = [axis for axis in range(len(shape)) if axis not in axes] + list(axes)
    return rows.reshape([shape[axis] for axis in order]).transpose(np.argsort(order).astype(int))
