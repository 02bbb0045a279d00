# Parses `axis`, and derives the shapes of operands and results from it.

cimport numpy as cnp
from cpython.object cimport PyObject
from cpython.pyport cimport PY_SSIZE_T_MAX
from libc.stdint cimport uint64_t

cimport fastact._binding.library as lib

import numpy as np


cdef extern from *:
    Py_ssize_t PyNumber_AsSsize_t(object, PyObject *) except? -1


cdef inline int normalize_axis(axis, int ndim) except -1:
    if type(axis) is not int and (isinstance(axis, bool) or not hasattr(axis, "__index__")):
        raise TypeError(f"axis must be an integer, got {axis!r}")
    cdef Py_ssize_t index = PyNumber_AsSsize_t(axis, NULL)  # clamps on overflow
    if not -ndim <= index < ndim:
        raise np.exceptions.AxisError(axis, ndim)
    return index + ndim if index < 0 else index


cdef uint64_t get_axis_mask(axis, int ndim, bint allow_multiple) except? 0:
    """Bit d is set if `axis` selects dimension d. With `allow_multiple`, an array of rank 0 is a
    row of length 1."""
    cdef uint64_t bit, axis_mask = 0
    if not allow_multiple:
        return <uint64_t>1 << normalize_axis(axis, ndim)
    if axis is None:
        return ~(<uint64_t>0) >> (64 - ndim) if ndim else 0
    if not isinstance(axis, (tuple, list)):
        return <uint64_t>(ndim > 0) << normalize_axis(axis, max(ndim, 1))
    for element in axis:
        bit = <uint64_t>1 << normalize_axis(element, max(ndim, 1))
        if axis_mask & bit:
            raise ValueError(f"axis must not contain duplicates, got {axis}")
        axis_mask |= bit
    return axis_mask if ndim else 0


def normalize_axes(axis, int ndim, bint allow_multiple):
    """The dimensions that `axis` selects, as negative indices."""
    cdef uint64_t axis_mask = get_axis_mask(axis, ndim, allow_multiple)
    return tuple([d - ndim for d in range(ndim) if axis_mask >> d & 1])


cdef uint64_t get_broadcast_axis_mask(cnp.ndarray weight, int ndim) noexcept:
    cdef:
        uint64_t axis_mask = 0
        int d, dim_offset = ndim - weight.ndim
    for d in range(ndim):
        axis_mask |= <uint64_t>(d < dim_offset or weight.shape[d - dim_offset] == 1) << d
    return axis_mask


cdef struct ExtentRule:
    int multiplier, divisor, addend


cdef inline ExtentRule get_extent_rule(lib.fa_shape shape_kind) noexcept nogil:
    """Where x has extent n along the axis, this shape has n * multiplier // divisor + addend."""
    if shape_kind in (lib.FA_SHAPE_PER_ROW, lib.FA_SHAPE_REDUCED):
        return ExtentRule(0, 1, 1)
    return ExtentRule(
        1 + (shape_kind == lib.FA_SHAPE_DOUBLED), 1 + (shape_kind == lib.FA_SHAPE_HALVED), 0
    )


def get_axis_extent(str shape_kind, x_extent):
    """Applies get_extent_rule to `x_extent`, which may be symbolic, or NaN if unknown to dask."""
    cdef ExtentRule rule = get_extent_rule(<lib.fa_shape><int>SHAPE_KINDS.index(shape_kind))
    if not rule.multiplier:
        return rule.addend
    return x_extent * rule.multiplier // rule.divisor + rule.addend


cdef inline const Shape *derive_shape(
    lib.fa_shape shape_kind,
    const Shape *full_shape,
    uint64_t axis_mask,
    bint keepdims,
    Shape *storage,
) except NULL nogil:
    """Returns `full_shape` itself, or writes the derived shape to `storage` and returns that."""
    cdef int d
    cdef cnp.npy_intp extent
    cdef ExtentRule rule
    if shape_kind in (lib.FA_SHAPE_FULL, lib.FA_SHAPE_BROADCAST):
        return full_shape
    storage.ndim = 0
    for d in range(full_shape.ndim):
        extent = full_shape.extent[d]
        if axis_mask >> d & 1:
            if shape_kind == lib.FA_SHAPE_REDUCED and not keepdims:
                continue
            if shape_kind == lib.FA_SHAPE_HALVED and extent % 2:
                with gil:
                    raise ValueError(f"x must have an even length along axis {d}, got {extent}")
            if shape_kind == lib.FA_SHAPE_DOUBLED and extent > PY_SSIZE_T_MAX // 2:
                with gil:
                    raise ValueError(
                        f"x has length {extent} along axis {d}; doubling it gives too many elements"
                    )
            rule = get_extent_rule(shape_kind)
            extent = extent * rule.multiplier // rule.divisor + rule.addend
        storage.extent[storage.ndim] = extent
        storage.layout_index[storage.ndim] = full_shape.layout_index[d]
        storage.ndim += 1
    return storage


cdef const Shape *derive_weight_shape(
    cnp.ndarray weight, const Shape *full_shape, Shape *storage
) noexcept:
    cdef int d
    copy_shape(storage, weight)
    for d in range(storage.ndim):
        storage.layout_index[d] = full_shape.layout_index[d + full_shape.ndim - storage.ndim]
    return storage


cdef int set_row_indices(
    lib.fa_row_job *job, const Shape *shape, uint64_t axis_mask, const char *name
) except -1:
    if shape.ndim and axis_mask != <uint64_t>1 << (shape.ndim - 1):
        axes = tuple([d for d in range(shape.ndim) if axis_mask >> d & 1])
        raise ValueError(
            f"{<str>name}=True requires axis to be only the last axis, got axis={axes} "
            f"for x with shape {get_shape_tuple(shape)}"
        )
    job.first_row_index = -1
    if shape.ndim > 1:
        job.first_row_index = -shape.extent[shape.ndim - 2]
        job.layout.dim[shape.ndim - 2].stride[lib.FA_ROW_INDEX] = 1
    return 0
