# Imports and exports arrays through DLPack, without copying. NumPy neither imports bfloat16 nor
# installs dlpack.h, so the two structs that reading a tensor needs are declared here.

cimport numpy as cnp
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

cimport fastact._binding.library as lib
cimport fastact._binding.numpy_api as npy

import numpy as np

cdef enum:
    DL_CPU = 1

cdef enum:
    DL_INT = 0
    DL_UINT = 1
    DL_FLOAT = 2
    DL_BFLOAT = 4
    DL_BOOL = 6


cdef struct DLTensor:
    char *data
    int32_t device_type, device_id, ndim
    uint8_t code, bits
    uint16_t lanes
    int64_t *shape
    int64_t *strides  # in elements
    uint64_t byte_offset


# Version 1 of the struct that a type's __dlpack_c_exchange_api__ points to.
cdef struct DLPackExchangeAPI:
    uint32_t major, minor
    void *unused[4]
    int (*export_tensor)(PyObject *, DLTensor *) except -1


cdef dict DLPACK_DTYPES = {
    np.dtype(dtype).itemsize << 4 | code: np.dtype(dtype)
    for code, dtypes in [
        (DL_INT, "bhiq"), (DL_UINT, "BHIQ"), (DL_FLOAT, "efd"), (DL_BOOL, "?"),
        (DL_BFLOAT, [RAW_BFLOAT16]),
    ]
    for dtype in dtypes
}


cdef const DLPackExchangeAPI *get_exchange_api(tensor_class) except? NULL:
    capsule = getattr(tensor_class, "__dlpack_c_exchange_api__", None)
    if not PyCapsule_IsValid(capsule, b"dlpack_exchange_api"):
        return NULL
    cdef const DLPackExchangeAPI *exchange_api = <const DLPackExchangeAPI *>PyCapsule_GetPointer(
        capsule, b"dlpack_exchange_api"
    )
    return exchange_api if exchange_api.major == 1 and exchange_api.export_tensor else NULL


cdef cnp.ndarray view_dl_tensor(const DLTensor *dl_tensor, owner):
    """A view that keeps `owner` alive, or None if the kernels cannot read it."""
    cdef:
        cnp.npy_intp extent[64]
        cnp.npy_intp strides[64]
        bint is_empty = False
        int d
    if (
        dl_tensor.device_type != DL_CPU or dl_tensor.lanes != 1
        or dl_tensor.code > DL_BOOL or dl_tensor.ndim > 64
    ):
        return None
    dtype = DLPACK_DTYPES.get(dl_tensor.bits // 8 << 4 | dl_tensor.code)
    if dtype is None:
        return None
    for d in range(dl_tensor.ndim):
        extent[d], strides[d] = dl_tensor.shape[d], dl_tensor.strides[d] * (dl_tensor.bits // 8)
        is_empty |= extent[d] == 0
    if is_empty:
        return create_array(dtype, dl_tensor.ndim, extent, NULL)
    if not dl_tensor.data:
        return None
    Py_INCREF(dtype)  # NumPy steals this reference
    cdef cnp.ndarray array = npy.new_array(
        &npy.PyArray_Type, <void *>dtype, dl_tensor.ndim, extent, strides,
        dl_tensor.data + dl_tensor.byte_offset, cnp.NPY_ARRAY_WRITEABLE, NULL,
    )
    cnp.set_array_base(array, owner)
    return array


cdef object export_capsule(cnp.ndarray result):
    """NumPy exports bfloat16 as uint16, and the capsule's type code is then corrected."""
    if get_type_code(get_dtype(result)) != lib.FA_BF16:
        return result.__dlpack__()
    capsule = result.view(np.uint16).__dlpack__()
    (<DLTensor *>PyCapsule_GetPointer(capsule, b"dltensor")).code = DL_BFLOAT  # its first member
    return capsule
