# The entry points for `cimport fastact`: typed memoryviews, and the GIL only for errors or
# overlapping operands.

from cython cimport floating

cimport fastact._binding.library as lib

import numpy as np

cdef enum:
    MIDDLE_AXIS_MASK = 0b010


cdef int set_view_operand(
    lib.fa_layout *layout,
    int slot,
    const floating *data,
    const Py_ssize_t *extent,
    const Py_ssize_t *strides,
    const Shape *shape,
    const char *name,
) except -1 nogil:
    cdef int d
    layout.operand[slot] = lib.fa_operand(
        <char *>data, lib.FA_F32 if floating is float else lib.FA_F64, False
    )
    for d in range(shape.ndim):
        if extent[d] != shape.extent[d]:
            with gil:
                raise ValueError(
                    f"{<str>name} must have shape {get_shape_tuple(shape)}, "
                    f"got length {extent[d]} along axis {d}"
                )
        layout.dim[shape.layout_index[d]].stride[slot] = strides[d] if extent[d] != 1 else 0
    return 0


cdef object copy_view(view):
    return copy_operand(np.asarray(view))


cdef inline bint may_clobber_input(const lib.fa_layout *layout) noexcept nogil:
    cdef int slot
    for slot in range(lib.FA_X, lib.FA_SLOT_COUNT):
        if may_clobber(layout, lib.FA_OUT, slot):
            return lib.fa_size(layout.dim, layout.ndim) > 0
    return False


cdef int map_views(
    const char *activation,
    bint derivative,
    bint times_dy,
    const floating[:] x,
    const floating[:] dy,
    floating[:] out,
    double param0,
    double param1,
    double param2,
) except -1 nogil:
    cdef:
        lib.fa_elementwise_job job
        Shape shape
        double scalars[lib.FA_MAX_PARAMETERS]
        int k
    scalars[:] = [param0, param1, param2]
    shape.ndim, shape.extent[0], shape.layout_index[0] = 1, x.shape[0], 0
    init_layout(&job.layout, &shape)
    job.activation, job.derivative = find_activation(activation), derivative
    job.is_sequential = False
    set_view_operand(&job.layout, lib.FA_X, &x[0], x.shape, x.strides, &shape, b"x")
    set_view_operand(&job.layout, lib.FA_OUT, &out[0], out.shape, out.strides, &shape, b"out")
    if lib.fa_activations[job.activation].is_commutative:  # its second operand is passed as dy
        set_view_operand(&job.layout, lib.FA_PARAMETER, &dy[0], dy.shape, dy.strides, &shape, b"x2")
    else:
        if times_dy:
            set_view_operand(
                &job.layout, lib.FA_FACTOR, &dy[0], dy.shape, dy.strides, &shape, b"dy"
            )
        for k in range(lib.fa_activations[job.activation].parameter_count):
            set_scalar_operand(&job.layout, lib.FA_PARAMETER + k, &scalars[k])
    check_parameters(&job)
    if may_clobber_input(&job.layout):
        with gil:
            return map_views[floating](
                activation, derivative, times_dy, copy_view(x), copy_view(dy), out,
                param0, param1, param2,
            )
    check_allocation(lib.fa_run_elementwise(&job))
    return 0


cdef int set_axis_operand(
    lib.fa_layout *layout, int slot, const floating[:] view, const Shape *shape, const char *name
) except -1 nogil:
    """Sets an optional operand that has one element for each index along the axis."""
    cdef Shape axis_shape
    if view is None:
        return 0
    axis_shape.ndim, axis_shape.extent[0] = 1, shape.extent[1]
    axis_shape.layout_index[0] = shape.layout_index[1]
    return set_view_operand(layout, slot, &view[0], view.shape, view.strides, &axis_shape, name)


cdef int init_row_job_from_views(
    lib.fa_row_job *job,
    Shape *shape,
    Real *scale_storage,
    const char *function,
    bint backward,
    const floating[:, :, :] x,
    const floating[:, :, :] dy,
    floating[:, :, :] out,
    double number,
) except -1 nogil:
    """`number` is the function's scale or eps. Its other options keep their defaults."""
    cdef:
        Shape shape_storage
        const Shape *operand_shape
        # The registry lists each backward pass directly after its forward function.
        int i, function_index = find_row_function(function) + backward
        const lib.fa_row_function *definition = &lib.fa_row_functions[function_index]
        bint is_float64 = floating is double
    shape.ndim = 3
    for i in range(3):
        shape.extent[i] = x.shape[i]
    init_row_job(job, function_index, shape, MIDDLE_AXIS_MASK)
    for i in range(lib.FA_MAX_ARGUMENTS):
        if definition.arguments[i].role == lib.FA_ROLE_NUMBER:
            job.option[definition.arguments[i].slot] = check_nonnegative(
                number, is_float64, definition.arguments[i].name
            )
        elif definition.arguments[i].must_be_finite and (
            number != definition.arguments[i].default_value
        ):
            set_finite_operand(
                &job.layout, definition.arguments[i].slot, scale_storage, number, is_float64,
                definition.arguments[i].name,
            )
    set_view_operand(&job.layout, lib.FA_X, &x[0, 0, 0], x.shape, x.strides, shape, b"x")
    operand_shape = derive_shape(
        definition.result_shape, shape, MIDDLE_AXIS_MASK, True, &shape_storage
    )
    set_view_operand(
        &job.layout, lib.FA_OUT, &out[0, 0, 0], out.shape, out.strides, operand_shape, b"out"
    )
    if backward:
        operand_shape = derive_shape(
            definition.arguments[1].shape, shape, MIDDLE_AXIS_MASK, True, &shape_storage
        )
        set_view_operand(
            &job.layout, lib.FA_DY, &dy[0, 0, 0], dy.shape, dy.strides, operand_shape, b"dy"
        )
    return 0


cdef int reduce_views(
    const char *function,
    bint backward,
    const floating[:, :, :] x,
    const floating[:, :, :] dy,
    floating[:, :, :] out,
    double number,
) except -1 nogil:
    cdef:
        lib.fa_row_job job
        Shape shape
        Real scale_storage
    init_row_job_from_views[floating](
        &job, &shape, &scale_storage, function, backward, x, dy, out, number
    )
    if may_clobber_input(&job.layout):
        with gil:
            return reduce_views[floating](
                function, backward, copy_view(x), copy_view(dy), out, number
            )
    check_allocation(lib.fa_run_rows(&job))
    return 0


cdef int norm_views(
    const char *function,
    bint backward,
    const floating[:, :, :] x,
    const floating[:, :, :] dy,
    const floating[:] weight,
    const floating[:] bias,
    floating[:, :, :] out,
    double eps,
) except -1 nogil:
    cdef:
        lib.fa_row_job job
        Shape shape
    init_row_job_from_views[floating](&job, &shape, NULL, function, backward, x, dy, out, eps)
    set_axis_operand[floating](&job.layout, lib.FA_WEIGHT, weight, &shape, b"weight")
    set_axis_operand[floating](&job.layout, lib.FA_NORM_BIAS, bias, &shape, b"bias")
    job.tiled_input_count += bias is not None
    if may_clobber_input(&job.layout):
        with gil:
            return norm_views[floating](
                function, backward, copy_view(x), copy_view(dy),
                None if weight is None else copy_view(weight),
                None if bias is None else copy_view(bias),
                out, eps,
            )
    check_allocation(lib.fa_run_rows(&job))
    return 0
