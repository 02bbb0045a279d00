# The callable for every row function (a function along an axis), driven by rows.def.

cimport cython
cimport numpy as cnp
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t
from libc.string cimport memset

cimport fastact._binding.library as lib

import numpy as np

from fastact._misuse import reject_normalized_shape, reject_transform_of_scalars


cdef struct RowOperandMap:
    unsigned operand_mask, data_mask, tiled_mask, option_mask  # bit i is argument i
    unsigned norm_weight_mask  # likewise
    # Argument indices; 0, the index of x, if the function has no such argument.
    int axis_index, keepdims_index, sum_out_index, sign_index, weight_index, dtype_index
    int first_function_index  # of the function that is applied to x first, or -1
    double default_options[lib.FA_MAX_OPTIONS]


cdef RowOperandMap make_row_operand_map(int function_index) except *:
    cdef:
        RowOperandMap operand_map
        const lib.fa_row_function *definition = &lib.fa_row_functions[function_index]
        const lib.fa_argument *argument = definition.arguments
        int i = 0
        lib.fa_role role
    memset(&operand_map, 0, sizeof(operand_map))
    operand_map.first_function_index = (
        find_row_function(definition.first_kernel) if definition.first_kernel else -1
    )
    while i < lib.FA_MAX_ARGUMENTS and argument[i].name:
        role = argument[i].role
        if role in (lib.FA_ROLE_NUMBER, lib.FA_ROLE_CAUSAL):
            operand_map.default_options[argument[i].slot] = argument[i].default_value
            operand_map.option_mask |= 1u << i
        elif role in (lib.FA_ROLE_AXIS, lib.FA_ROLE_AXES):
            operand_map.axis_index = i
        elif role == lib.FA_ROLE_KEEPDIMS:
            operand_map.keepdims_index = i
        elif role == lib.FA_ROLE_SUM_OUT:
            operand_map.sum_out_index = i
        elif role == lib.FA_ROLE_SIGN:
            operand_map.sign_index = i
        elif role == lib.FA_ROLE_DTYPE:
            operand_map.dtype_index = i
        if <str>argument[i].name == "weight" and argument[i].shape == lib.FA_SHAPE_FULL:
            operand_map.norm_weight_mask = 1u << i
        if role == lib.FA_ROLE_WEIGHT:
            operand_map.weight_index = i
        if role < lib.FA_ROLE_OUT:
            operand_map.operand_mask |= 1u << i
            operand_map.data_mask |= <unsigned>(role <= lib.FA_ROLE_EXTRA_DATA) << i
            if argument[i].shape not in (lib.FA_SHAPE_PER_ROW, lib.FA_SHAPE_REDUCED):
                operand_map.tiled_mask |= 1u << i
        i += 1
    return operand_map


cdef RowOperandMap row_operand_maps[lib.FA_ROW_FUNCTION_COUNT]
cdef int _function_index
for _function_index in range(lib.FA_ROW_FUNCTION_COUNT):
    row_operand_maps[_function_index] = make_row_operand_map(_function_index)


cdef void init_row_job(
    lib.fa_row_job *job, int function_index, Shape *shape, uint64_t axis_mask
) noexcept nogil:
    """Orders the layout so that the dimensions in `axis_mask` follow those that index the rows."""
    cdef int d, row_dim_count = 0, row_dim_index = 0
    for d in range(shape.ndim):
        row_dim_count += not axis_mask >> d & 1
    job.function, job.tiled_input_count = function_index, lib.FA_OTHER_INPUT - lib.FA_X + 1
    job.axis_count = job.first_row_index = 0
    for d in range(lib.FA_MAX_OPTIONS):
        job.option[d] = row_operand_maps[function_index].default_options[d]
    for d in range(shape.ndim):
        if axis_mask >> d & 1:
            shape.layout_index[d] = row_dim_count + job.axis_count
            job.axis_count += 1
        else:
            shape.layout_index[d] = row_dim_index
            row_dim_index += 1
    init_layout(&job.layout, shape)


@cython.final
cdef class RowFunction(Function):
    """A function along an axis. help() on an instance describes that function."""

    cdef:
        int function_index
        split_axis_kernel split_kernel

    def __cinit__(self, spec, dispatcher, bint validate_only=False):
        self.vectorcall = <void *>call_row_function
        self.function_index = find_row_function(spec.kernel)
        self.split_kernel = find_split_axis_kernel(spec.kernel)

    cdef object run(self, PyObject **bound_args, dict ufunc_kwargs):
        return run_row_function(self, bound_args, len(self.names))


cdef int set_options(
    lib.fa_row_job *job,
    PyObject **bound_args,
    unsigned passed_mask,
    const Shape *shape,
    uint64_t axis_mask,
    bint is_float64,
) except -1:
    cdef:
        const lib.fa_argument *argument
        int i
    while passed_mask:
        i, passed_mask = count_trailing_zeros(passed_mask), passed_mask & passed_mask - 1
        argument = &lib.fa_row_functions[job.function].arguments[i]
        if argument.role == lib.FA_ROLE_NUMBER:
            number = as_number(<object>bound_args[i], argument.name)
            job.option[argument.slot] = check_nonnegative(number, is_float64, argument.name)
        elif <object>bound_args[i]:
            job.option[argument.slot] = 1
            set_row_indices(job, shape, axis_mask, argument.name)
    return 0


cdef inline int run_rows(lib.fa_row_job *job) except -1:
    if lib.fa_size(job.layout.dim, job.layout.ndim) < MIN_GIL_RELEASE_SIZE:
        return check_allocation(lib.fa_run_rows(job))
    with nogil:
        check_allocation(lib.fa_run_rows(job))
    return 0


cdef struct RowCall:
    PyObject **bound_args
    unsigned passed_mask  # bit i is set if argument i was passed; loops visit only those
    PyObject *arrays[lib.FA_MAX_ARGUMENTS]  # each operand, or NULL for a number
    Real scalars[lib.FA_MAX_ARGUMENTS]
    Shape shape  # of x, broadcast with the FA_SHAPE_BROADCAST operands
    uint64_t axis_mask
    bint keepdims, is_float64


cdef inline cnp.dtype get_row_result_dtype(const RowOperandMap *operand_map, const RowCall *call):
    cdef cnp.dtype dtype = get_result_dtype(
        call.bound_args, call.passed_mask & operand_map.data_mask
    )
    if call.passed_mask >> operand_map.dtype_index & 1:
        return parse_result_dtype(<object>call.bound_args[operand_map.dtype_index])
    if operand_map.weight_index:
        return widen_for_weight(dtype, <object>call.bound_args[operand_map.weight_index])
    return dtype


cdef inline tuple convert_operands(RowFunction self, RowCall *call, cnp.dtype dtype):
    """Fills in `arrays` and `shape`. Returns a linked list that keeps the new arrays alive."""
    cdef:
        const RowOperandMap *operand_map = &row_operand_maps[self.function_index]
        const lib.fa_argument *argument
        tuple keep_alive = None
        cnp.ndarray array
        unsigned remaining_mask = call.passed_mask & operand_map.operand_mask
        unsigned cast_mask = (
            operand_map.data_mask if call.passed_mask >> operand_map.dtype_index & 1 else 0
        )
        int i
    while remaining_mask:
        i = count_trailing_zeros(remaining_mask)
        remaining_mask &= remaining_mask - 1
        argument = &lib.fa_row_functions[self.function_index].arguments[i]
        value = <object>call.bound_args[i]
        if argument.must_be_finite and is_python_number(value):
            call.arrays[i] = NULL
            continue
        array = (
            as_array(value, dtype) if argument.role <= lib.FA_ROLE_EXTRA_DATA
            else as_mask(value) if argument.role == lib.FA_ROLE_MASK
            else as_finite_array(value, call.is_float64, argument.name) if argument.must_be_finite
            else as_parameter(value)
        )
        # The row engine widens its inputs as it reads them; the elementwise engine promotes.
        if cast_mask >> i & 1 and (self.split_kernel or is_narrowing(array, dtype)):
            array = cast_operand(array, dtype)
        if array is not value:
            keep_alive = (array, keep_alive)
        call.arrays[i] = <PyObject *>array
        if i == 0:
            copy_shape(&call.shape, array)
        elif argument.shape == lib.FA_SHAPE_BROADCAST:
            broadcast_shape(&call.shape, array, self.names[i])
    return keep_alive


cdef cnp.ndarray run_first_kernel(RowFunction self, RowCall *call):
    """The result, in the compute dtype, that replaces x in a COMPOSED_FUNCTION."""
    cdef:
        const RowOperandMap *operand_map = &row_operand_maps[self.function_index]
        cnp.ndarray x = <cnp.ndarray>call.arrays[0]
        cnp.ndarray weight = <cnp.ndarray>call.arrays[operand_map.weight_index]
        lib.fa_row_job job
    init_row_job(&job, self.function_index, &call.shape, call.axis_mask)
    # Raises for a weight that does not broadcast, before its shape determines the summed axes.
    set_operand(&job.layout, lib.FA_DY, weight, &call.shape, "weight")
    set_options(
        &job, call.bound_args, call.passed_mask & operand_map.option_mask, &call.shape,
        call.axis_mask, call.is_float64,
    )
    job.function = operand_map.first_function_index
    dtype = <cnp.dtype>STANDARD_DTYPES[<int>(lib.FA_F64 if call.is_float64 else lib.FA_F32)]
    cdef cnp.ndarray result = resolve_output(None, dtype, &call.shape, x, self.validate_only)
    set_operand(&job.layout, lib.FA_X, x, &call.shape, "x")
    set_operand(&job.layout, lib.FA_OUT, result, &call.shape, "out")
    if not self.validate_only:
        run_rows(&job)
    return result


cdef inline tuple set_input_operands(
    RowFunction self, lib.fa_row_job *job, RowCall *call, out, out2
):
    """Adds the inputs to the job. Returns a linked list that keeps any copies alive."""
    cdef:
        const RowOperandMap *operand_map = &row_operand_maps[self.function_index]
        const lib.fa_argument *argument
        const Shape *operand_shape
        Shape shape_storage
        tuple keep_alive = None
        cnp.ndarray array
        unsigned remaining_mask = call.passed_mask & operand_map.operand_mask
        int i, slot
    while remaining_mask:
        i = count_trailing_zeros(remaining_mask)
        remaining_mask &= remaining_mask - 1
        argument = &lib.fa_row_functions[self.function_index].arguments[i]
        slot = argument.slot
        if not call.arrays[i]:
            if <double><object>call.bound_args[i] != argument.default_value:
                set_finite_operand(
                    &job.layout, slot, &call.scalars[i], <object>call.bound_args[i],
                    call.is_float64, argument.name,
                )
            continue
        if operand_map.tiled_mask >> i & 1:
            job.tiled_input_count = max(job.tiled_input_count, slot - lib.FA_X + 1)
        value = <object>call.arrays[i]
        operand_shape = derive_shape(
            argument.shape, &call.shape, call.axis_mask, call.keepdims, &shape_storage
        )
        # A split-axis kernel pairs the elements differently, so it checks for overlap itself.
        array = set_input_operand(
            &job.layout, slot, <cnp.ndarray>value, operand_shape, self.names[i],
            None if self.split_kernel else out, out2,
        )
        if self.split_kernel and not has_shape(array, operand_shape):
            array = np.broadcast_to(array, get_shape_tuple(operand_shape))
        if array is not value:
            keep_alive, call.arrays[i] = (array, keep_alive), <PyObject *>array
    return keep_alive


cdef inline object run_row_function_direct(
    RowFunction self, PyObject **bound_args, unsigned passed_mask, out, out2, bint returns_pair
):
    cdef:
        const lib.fa_row_function *definition = &lib.fa_row_functions[self.function_index]
        const RowOperandMap *operand_map = &row_operand_maps[self.function_index]
        const Shape *result_shape
        RowCall call
        lib.fa_row_job job
        Shape shape_storage
        cnp.ndarray prototype, result, result2 = None
    call.bound_args, call.passed_mask, call.axis_mask = bound_args, passed_mask, 0
    call.keepdims = operand_map.keepdims_index and <object>bound_args[operand_map.keepdims_index]
    cdef cnp.dtype dtype = get_row_result_dtype(operand_map, &call)
    call.is_float64 = dtype.type_num == cnp.NPY_DOUBLE
    _converted = convert_operands(self, &call, dtype)  # keeps arrays alive until the call returns
    if operand_map.axis_index:
        allow_multiple = definition.arguments[operand_map.axis_index].role == lib.FA_ROLE_AXES
        call.axis_mask = get_axis_mask(
            <object>bound_args[operand_map.axis_index], call.shape.ndim, allow_multiple
        )
    if operand_map.first_function_index >= 0:
        first_result = run_first_kernel(self, &call)
        call.arrays[0] = <PyObject *>first_result
    # The result has the memory order of the weight, or of x if weight_index is 0.
    prototype = <cnp.ndarray>call.arrays[operand_map.weight_index]
    if operand_map.weight_index:
        call.axis_mask = get_broadcast_axis_mask(prototype, call.shape.ndim)

    init_row_job(&job, self.function_index, &call.shape, call.axis_mask)
    if passed_mask & operand_map.option_mask:
        set_options(
            &job, bound_args, passed_mask & operand_map.option_mask, &call.shape, call.axis_mask,
            call.is_float64,
        )
    if operand_map.weight_index:
        result_shape = derive_weight_shape(prototype, &call.shape, &shape_storage)
    else:
        result_shape = derive_shape(
            definition.result_shape, &call.shape, call.axis_mask, call.keepdims, &shape_storage
        )
    result = resolve_output(out, dtype, result_shape, prototype, self.validate_only)
    set_operand(&job.layout, lib.FA_OUT, result, result_shape, "out")
    if returns_pair or out2 is not None:
        result2 = resolve_output(
            out2, dtype, result_shape, prototype, self.validate_only,
            "out" if returns_pair else "sum_out",
        )
        set_operand(&job.layout, lib.FA_OUT2, result2, result_shape, "out")
    _copies = set_input_operands(self, &job, &call, out, out2)  # keeps the copies alive

    if self.validate_only:
        return (result, result2) if returns_pair else result
    if self.split_kernel:
        dy = <cnp.ndarray>call.arrays[1] if operand_map.data_mask > 1 else None
        self.split_kernel(
            <cnp.ndarray>call.arrays[0], dy, count_trailing_zeros(call.axis_mask), result
        )
    else:
        run_rows(&job)
    if returns_pair:
        return finalize_output(result, out), finalize_output(result2, out2)
    if out2 is not None:
        finalize_output(result2, out2)
    return finalize_output(result, out)


cdef inline object run_row_function(RowFunction self, PyObject **bound_args, int arg_count):
    """The arguments at index `arg_count` and above have their default values."""
    cdef:
        const RowOperandMap *operand_map = &row_operand_maps[self.function_index]
        unsigned remaining_mask, passed_mask = 0
        int i
    for i in range(arg_count):
        passed_mask |= <unsigned>(bound_args[i] != self.default_args[i]) << i
    cdef bint returns_pair = operand_map.sign_index and <object>bound_args[operand_map.sign_index]
    out, out2 = <object>bound_args[self.out_index], None
    if out is Ellipsis:
        return call_without_scalar_results(self, bound_args, None)
    if passed_mask & operand_map.norm_weight_mask:
        weight = <object>bound_args[count_trailing_zeros(operand_map.norm_weight_mask)]
        if isinstance(weight, (tuple, list)):
            reject_normalized_shape(self.__qualname__, <object>bound_args[0], weight)
    if is_python_number(<object>bound_args[0]) or type(<object>bound_args[0]) is bool:
        reject_transform_of_scalars(self.__qualname__)
    if not returns_pair:
        out = unpack_single_out(out)
    elif out is not None:
        out, out2 = unpack_out_pair(out, "return_sign=True")
    if operand_map.sum_out_index:
        out2 = <object>bound_args[operand_map.sum_out_index]
        check_no_overlap(out, out2, "out and sum_out")
    cdef bint has_only_numpy_operands = is_numpy_operand(out) and is_numpy_operand(out2)
    remaining_mask = passed_mask & operand_map.operand_mask
    while remaining_mask:
        has_only_numpy_operands = has_only_numpy_operands and is_numpy_operand(
            <object>bound_args[count_trailing_zeros(remaining_mask)]
        )
        remaining_mask &= remaining_mask - 1
    cdef lib.fa_fpstate saved_fpstate = lib.fa_enter_default_fpstate()
    cdef bint has_failed = True
    try:
        if has_only_numpy_operands:
            result = run_row_function_direct(self, bound_args, passed_mask, out, out2, returns_pair)
        else:
            result = dispatch_to_adapter(self, bound_args, None, out, out2)
        has_failed = False
        return result
    finally:
        lib.fa_restore_fpstate(saved_fpstate)
        if has_failed:  # an except clause would slow every call
            check_operand_types(self, bound_args)


cdef object call_row_function(RowFunction self, PyObject **args, size_t nargsf, PyObject *kwnames):
    cdef PyObject *bound_args[lib.FA_MAX_ARGUMENTS]
    bind_arguments(self, bound_args, args, nargsf, kwnames)
    cdef Py_ssize_t arg_count = len(self.names) if kwnames else PyVectorcall_NARGS(nargsf)
    return run_row_function(self, bound_args, arg_count)
