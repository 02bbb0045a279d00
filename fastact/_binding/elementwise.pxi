# The callable for every elementwise spec, and its direct path for ndarrays and scalars.

cimport cython
cimport numpy as cnp
from cpython.object cimport PyObject

cimport fastact._binding.library as lib


cdef object run_elementwise_job(
    const ElementwiseOperandMap *operand_map, PyObject **inputs, int input_count, out, out2,
    cnp.ndarray where, tuple names, bint validate_only
):
    """The caller owns the inputs, which end with the bias if there is one. Returns None for a
    single `out` that needs a cast or overlaps itself, which a ufunc fills without a temporary."""
    cdef:
        lib.fa_elementwise_job job
        Shape shape
        double scalars[lib.FA_MAX_ARGUMENTS]
        int i, data_count = operand_map.data_count
        PyObject *arrays[lib.FA_MAX_ARGUMENTS]  # NULL for a number
        tuple keep_alive = None  # a linked list of the arrays that this call converted or copied
        cnp.ndarray array, result, result2 = None
    cdef cnp.dtype dtype = get_result_dtype(inputs, (1u << data_count) - 1)
    for i in range(input_count):
        value = <object>inputs[i]
        if i >= data_count and is_python_number(value):
            scalars[i], arrays[i] = value, NULL
            continue
        array = as_array(value, dtype)
        if array is not value:
            keep_alive = (array, keep_alive)
        arrays[i] = <PyObject *>array
        if i == 0:
            copy_shape(&shape, array)
        elif not has_shape(array, &shape):
            broadcast_shape(&shape, array, names[i] if i < operand_map.input_count else "bias")
    if where is not None and not has_shape(where, &shape):
        broadcast_shape(&shape, where, "where")
    if cnp.PyArray_CheckExact(out) and not has_shape(<cnp.ndarray>out, &shape):
        broadcast_shape(&shape, <cnp.ndarray>out, "out")
    if cnp.PyArray_CheckExact(out2) and not has_shape(<cnp.ndarray>out2, &shape):
        broadcast_shape(&shape, <cnp.ndarray>out2, "out")

    # The result has the memory order of the first input with the same shape.
    cdef PyObject *prototype = arrays[0]
    for i in range(input_count):
        if arrays[i] and has_shape(<cnp.ndarray>arrays[i], &shape):
            prototype = arrays[i]
            break
    init_layout(&job.layout, &shape)
    # No ufunc accepts raw_bfloat16.
    if out is None or operand_map.returns_pair or validate_only or dtype is raw_bfloat16:
        result = resolve_output(out, dtype, &shape, <cnp.ndarray>prototype, validate_only)
    elif can_write_directly(out, dtype, &shape):
        result = <cnp.ndarray>out
    else:
        return None
    set_operand(&job.layout, lib.FA_OUT, result, &shape, "out")
    if operand_map.returns_pair:
        result2 = resolve_output(out2, dtype, &shape, <cnp.ndarray>prototype, validate_only)
        set_operand(&job.layout, lib.FA_OUT2, result2, &shape, "out")
    for i in range(input_count):
        if not arrays[i]:
            set_scalar_operand(&job.layout, operand_map.slot[i], &scalars[i])
            continue
        value = <object>arrays[i]
        array = set_input_operand(
            &job.layout, operand_map.slot[i], <cnp.ndarray>value, &shape, None, out, out2
        )
        if array is not value:
            keep_alive = (array, keep_alive)
    if where is not None and out is not None:  # without `out`, skipped elements are unspecified
        where = set_input_operand(&job.layout, lib.FA_WHERE, where, &shape, None, out)

    job.activation, job.derivative = operand_map.activation, operand_map.derivative
    job.is_sequential = False
    check_parameters(&job)
    if validate_only:
        return (result, result2) if operand_map.returns_pair else result
    if lib.fa_size(job.layout.dim, job.layout.ndim) < MIN_GIL_RELEASE_SIZE:
        check_allocation(lib.fa_run_elementwise(&job))
    else:
        with nogil:
            check_allocation(lib.fa_run_elementwise(&job))
    if operand_map.returns_pair:
        return finalize_output(result, out), finalize_output(result2, out2)
    return finalize_output(result, out)


@cython.final
cdef class ElementwiseFunction(Function):
    """An elementwise function. help() on an instance describes that function."""

    cdef:
        ElementwiseOperandMap operand_map
        bint takes_bias  # the argument after `out`
        dict variants  # the activation for each value of `approximate`

    def __cinit__(self, spec, dispatcher, bint validate_only=False):
        self.vectorcall = <void *>call_elementwise
        self.operand_map, self.takes_bias = make_operand_map_from_spec(spec), "bias" in self.names
        self.variants = {
            option: find_activation(kernel) for option, kernel in spec.get_variants().items()
        }

    cdef object run(self, PyObject **bound_args, dict ufunc_kwargs):
        return run_elementwise(self, bound_args, ufunc_kwargs)


cdef inline cnp.ndarray get_where_if_only_keyword(dict ufunc_kwargs):
    """Returns `where` if it is a boolean ndarray and the only ufunc keyword. A ufunc handles all
    other cases."""
    if ufunc_kwargs is None or len(ufunc_kwargs) != 1:
        return None
    where = ufunc_kwargs.get("where")
    if cnp.PyArray_CheckExact(where) and cnp.PyArray_ISBOOL(<cnp.ndarray>where):
        return <cnp.ndarray>where
    return None


cdef object run_elementwise_general(
    ElementwiseFunction function,
    const ElementwiseOperandMap *operand_map,
    PyObject **bound_args,
    dict ufunc_kwargs,
):
    cdef:
        PyObject *inputs[lib.FA_MAX_ARGUMENTS]
        int i, input_count = operand_map.input_count
    out, out2 = <object>bound_args[function.out_index], None
    if out is Ellipsis:
        return call_without_scalar_results(function, bound_args, ufunc_kwargs)
    if not operand_map.returns_pair:
        out = unpack_single_out(out)
    elif out is not None:
        out, out2 = unpack_out_pair(out, function.__qualname__)
    for i in range(input_count):
        inputs[i] = bound_args[i]
    if function.takes_bias and <object>bound_args[function.out_index + 1] is not None:
        inputs[input_count] = bound_args[function.out_index + 1]  # the bias
        input_count += 1
    where = get_where_if_only_keyword(ufunc_kwargs)
    cdef bint has_only_numpy_operands = (
        (ufunc_kwargs is None or where is not None)
        and is_numpy_operand(out) and is_numpy_operand(out2)
    )
    for i in range(input_count):
        has_only_numpy_operands = has_only_numpy_operands and is_numpy_operand(<object>inputs[i])
    if has_only_numpy_operands:
        result = run_elementwise_job(
            operand_map, inputs, input_count, out, out2, where, function.names,
            function.validate_only,
        )
        if result is not None:
            return result
    return dispatch_to_adapter(function, bound_args, ufunc_kwargs, out, out2)


cdef inline object run_elementwise(
    ElementwiseFunction self, PyObject **bound_args, dict ufunc_kwargs
):
    cdef:
        ElementwiseOperandMap variant_map
        const ElementwiseOperandMap *operand_map = &self.operand_map
        int approximate_index = operand_map.input_count  # valid if less than out_index
    if approximate_index < self.out_index and (
        bound_args[approximate_index] != self.default_args[approximate_index]
    ):
        approximate = <object>bound_args[approximate_index]
        activation = self.variants.get(approximate) if isinstance(approximate, str) else None
        if activation is None:
            choices = ", ".join(map(repr, self.variants))
            raise ValueError(f"approximate must be one of {choices}, got {approximate!r}")
        variant_map = self.operand_map
        variant_map.activation = activation
        operand_map = &variant_map
    if (
        <object>bound_args[self.out_index] is None
        and not (self.takes_bias and <object>bound_args[self.out_index + 1] is not None)
        and ufunc_kwargs is None and not operand_map.returns_pair and not self.validate_only
    ):
        if cnp.PyArray_CheckExact(<object>bound_args[0]):
            result = run_contiguous_fast(operand_map, bound_args)
        else:
            result = run_scalar_fast(operand_map, bound_args)
        if result is not None:
            return result
    # NumPy's conversions of the operands and of `out` must not use the caller's floating-point
    # modes.
    cdef lib.fa_fpstate saved_fpstate = lib.fa_enter_default_fpstate()
    cdef bint has_failed = True
    try:
        result = run_elementwise_general(self, operand_map, bound_args, ufunc_kwargs)
        has_failed = False
        return result
    finally:
        lib.fa_restore_fpstate(saved_fpstate)
        if has_failed:  # an except clause would slow every call
            check_operand_types(self, bound_args)


cdef object call_elementwise(
    ElementwiseFunction self, PyObject **args, size_t nargsf, PyObject *kwnames
):
    cdef PyObject *bound_args[lib.FA_MAX_ARGUMENTS]
    return run_elementwise(
        self, bound_args, bind_arguments(self, bound_args, args, nargsf, kwnames)
    )
