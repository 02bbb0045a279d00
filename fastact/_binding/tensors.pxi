# The PyTorch types and functions that the binding uses. fastact/_tensors.py registers them on
# first use.

cimport numpy as cnp
from cpython.object cimport PyObject

cimport fastact._binding.library as lib

import numpy as np

cdef:
    object tensor_type = None, parameter_type = None
    object from_capsule, is_grad_enabled, forward_ad, increment_version
    object is_negated, is_inference, is_inference_mode_enabled, get_storage_offset
    tuple mode_predicates
    const DLPackExchangeAPI *exchange_api


def register_torch_types(torch, tensor_from_capsule, tuple observer_predicates):
    global tensor_type, parameter_type, from_capsule, exchange_api, mode_predicates
    global is_grad_enabled, forward_ad, increment_version
    global is_negated, is_inference, is_inference_mode_enabled, get_storage_offset
    exchange_api = get_exchange_api(torch.Tensor)
    if not exchange_api:
        raise ImportError(f"fastact requires PyTorch 2.10 or later, found {torch.__version__}")
    from_capsule, mode_predicates = tensor_from_capsule, observer_predicates
    is_grad_enabled, is_negated = torch.is_grad_enabled, torch.Tensor.is_neg
    is_inference, get_storage_offset = torch.Tensor.is_inference, torch.Tensor.storage_offset
    is_inference_mode_enabled = torch.is_inference_mode_enabled
    forward_ad = torch.autograd.forward_ad
    increment_version = torch.autograd.graph.increment_version
    tensor_type, parameter_type = torch.Tensor, torch.nn.Parameter


def register_torch_thread_pool(size_t parallel_for, size_t get_thread_count):
    """Takes the addresses of torch_parallel_for and torch_get_num_threads."""
    lib.fa_register_external_pool(
        lib.fa_external_pool(
            <lib.fa_external_parallel_for>parallel_for,
            <lib.fa_external_get_thread_count>get_thread_count,
        )
    )


def call_on_torch_threads(call):
    cdef bint previous_setting = lib.fa_use_external_pool(True)
    try:
        return call()
    finally:
        lib.fa_use_external_pool(previous_setting)


cpdef bint is_tracing_or_mode_active() except -1:
    """Whether a tracer, a transform or forward-mode AD may intercept this thread's operations."""
    for predicate in mode_predicates:
        if predicate():
            return True
    return <long>forward_ad._current_level >= 0


cdef inline bint is_exact_tensor(value) noexcept:
    return type(value) is tensor_type or type(value) is parameter_type


cpdef cnp.ndarray view_tensor(tensor):
    """An ndarray view, or None unless the values are materialized on the CPU in a supported dtype.

    Tensor.numpy() is slower, and makes the tensor's storage non-resizable."""
    cdef DLTensor dl_tensor
    if is_negated(tensor):
        return None
    try:
        exchange_api.export_tensor(<PyObject *>tensor, &dl_tensor)
    except (BufferError, RuntimeError):
        return None
    # Without allocated storage, as in a ZeroTensor, the data pointer is NULL plus the offset.
    cdef size_t offset_bytes = <size_t>get_storage_offset(tensor) * (dl_tensor.bits // 8)
    if <size_t>dl_tensor.data + dl_tensor.byte_offset == offset_bytes:
        dl_tensor.data = NULL
    return view_dl_tensor(&dl_tensor, tensor)


cdef bint may_reject_write(tensor, cnp.ndarray view) except -1:
    """Whether check_writable in fastact/_tensors.py must validate this output."""
    return has_internal_overlap(view) or is_inference(tensor) and not is_inference_mode_enabled()


cpdef object convert_result_to_tensor(result):
    if not cnp.PyArray_CheckExact(result):
        result = np.asarray(result)
    return from_capsule(export_capsule(<cnp.ndarray>result))
