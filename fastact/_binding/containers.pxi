# Dispatch to the container adapters. Lists, and tensors of type Tensor or Parameter, are unwrapped
# here, since an adapter in Python takes many times as long as a small call.

cimport numpy as cnp
from cpython.object cimport PyObject
from libc.string cimport memcpy

cimport fastact._binding.library as lib

import sys

cdef:
    dict loaded_modules = sys.modules
    dict dynamo_disabled_dispatchers = {}


cdef object call_on_tensors(Function function, PyObject **bound_args, PyObject **unwrapped_args):
    cdef bint previous_setting = lib.fa_use_external_pool(True)
    try:
        result = function.run(unwrapped_args, None)
    finally:
        lib.fa_use_external_pool(previous_setting)
    cdef unsigned remaining_mask = function.output_mask
    while remaining_mask:
        out = <object>bound_args[count_trailing_zeros(remaining_mask)]
        remaining_mask &= remaining_mask - 1
        if is_exact_tensor(out):
            increment_version(out)
    out = <object>bound_args[function.out_index]
    if out is not None:
        return out
    if type(result) is tuple:
        return tuple(map(convert_result_to_tensor, result))
    return convert_result_to_tensor(result)


cdef bint needs_torch_promotion(Function function, PyObject **unwrapped_args) except -1:
    """PyTorch's rules differ from NumPy's for integers, and for mixed dtypes with rank 0."""
    cdef:
        unsigned type_mask = 0, remaining_mask = function.data_mask
        bint has_rank_0 = False
    if function.dtype_mask and (
        <object>unwrapped_args[count_trailing_zeros(function.dtype_mask)] is not None
    ):
        return True
    while remaining_mask:
        value = <object>unwrapped_args[count_trailing_zeros(remaining_mask)]
        remaining_mask &= remaining_mask - 1
        if cnp.PyArray_CheckExact(value):
            type_mask |= 1u << get_type_code(get_dtype(<cnp.ndarray>value))
            has_rank_0 |= (<cnp.ndarray>value).ndim == 0
        elif value is not None and not is_python_number(value):
            return True
    return type_mask >> lib.FA_BOOL or has_rank_0 and type_mask & type_mask - 1


cdef object call_unwrapped(Function function, PyObject **bound_args):
    """Returns None, without side effects, if some operand needs an adapter."""
    cdef:
        PyObject *unwrapped_args[lib.FA_MAX_ARGUMENTS]
        tuple keep_alive = None  # a linked list of the converted arrays
        cnp.ndarray array
        unsigned remaining_mask = function.input_mask | function.output_mask
        bint has_out = False, has_tensors = False, has_bfloat16 = False, has_other_types = False
        int i
    memcpy(unwrapped_args, bound_args, sizeof(unwrapped_args))
    while remaining_mask:
        i = count_trailing_zeros(remaining_mask)
        remaining_mask &= remaining_mask - 1
        value = <object>bound_args[i]
        if value is None or is_python_number(value):
            continue
        has_out |= function.output_mask >> i & 1
        if is_exact_tensor(value):
            if (
                not has_tensors and is_tracing_or_mode_active()
                or value.requires_grad and is_grad_enabled()
            ):
                return None
            array, has_tensors = view_tensor(value), True
            if (
                function.output_mask >> i & 1 and array is not None
                and may_reject_write(value, array)
            ):
                return None
        elif (type(value) is list or type(value) is tuple) and function.input_mask >> i & 1:
            array = cnp.PyArray_FROM_O(value)
        elif is_numpy_operand(value):
            has_other_types = True
            continue
        else:
            return None
        if array is None or cnp.PyArray_ISOBJECT(array):
            return None
        has_bfloat16 |= get_dtype(array) is raw_bfloat16
        has_other_types |= get_dtype(array) is not raw_bfloat16
        keep_alive, unwrapped_args[i] = (array, keep_alive), <PyObject *>array
    if keep_alive is None or has_out and has_bfloat16 and has_other_types:  # NumPy may have to cast
        return None
    if has_tensors:
        if needs_torch_promotion(function, unwrapped_args):
            return None
        return call_on_tensors(function, bound_args, unwrapped_args)
    return function.run(unwrapped_args, None)


cdef object get_dispatcher(Function function):
    """Disables Dynamo for the dispatcher, because torch.compile fails to trace the adapters."""
    dynamo = loaded_modules.get("torch._dynamo")
    if dynamo is None or not hasattr(dynamo, "disable"):
        return function.dispatcher
    if function.dispatcher not in dynamo_disabled_dispatchers:
        dynamo_disabled_dispatchers[function.dispatcher] = dynamo.disable(function.dispatcher)
    return dynamo_disabled_dispatchers[function.dispatcher]


cdef object dispatch_to_adapter(
    Function function, PyObject **bound_args, dict ufunc_kwargs, out, out2
):
    """Splits the passed arguments into arrays and options. Any second output is named out2."""
    if ufunc_kwargs is None:
        result = call_unwrapped(function, bound_args)
        if result is not None:
            return result
    cdef:
        dict arrays = {}, options = {}
        int i
    for i in range(len(function.names)):
        if bound_args[i] != function.default_args[i] and not function.output_mask >> i & 1:
            value = <object>bound_args[i]
            (arrays if function.input_mask >> i & 1 else options)[function.names[i]] = value
    if ufunc_kwargs is not None:
        for name, value in ufunc_kwargs.items():
            (arrays if name in function.operands else options)[name] = value
    if out is not None:
        arrays["out"] = out
    if out2 is not None:
        arrays["out2"] = out2
    return get_dispatcher(function)(function, function.operands, arrays, options)
