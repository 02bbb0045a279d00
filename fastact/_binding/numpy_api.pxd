# The parts of NumPy's C API that NumPy's .pxd files do not declare.

from cpython.object cimport PyObject, PyTypeObject
from numpy cimport npy_intp


cdef extern from "numpy/arrayobject.h":
    ctypedef struct PyDataMemAllocator:
        void *ctx
        void *malloc
        void *calloc
        void *realloc
        void *free

    ctypedef struct PyDataMem_Handler:
        char name[127]
        unsigned char version
        PyDataMemAllocator allocator

    PyObject *PyDataMem_DefaultHandler
    object PyDataMem_GetHandler()
    object PyDataMem_SetHandler(object)
    object new_array "PyArray_NewFromDescr"(
        void *, void *, int, const npy_intp *, const npy_intp *, void *, int, void *
    )
    PyObject PyArray_Type

    ctypedef struct Descriptor "PyArray_Descr":
        int type_num
        char byteorder

    # An ndarray whose references Cython does not count.
    ctypedef struct RawArray "PyArrayObject_fields":
        char *data
        int nd
        npy_intp *dimensions
        Descriptor *descr
        int flags

    ctypedef struct DTypeClass "PyArray_DTypeMeta":
        Descriptor *singleton

    DTypeClass PyArray_PyLongDType, PyArray_PyFloatDType

    ctypedef struct PyArrayMethod_Context:
        PyObject *caller
        Descriptor **descriptors

    ctypedef struct PyType_Slot:
        int slot
        void *pfunc

    ctypedef struct PyArrayMethod_Spec:
        const char *name
        int nin, nout
        int casting
        int flags
        DTypeClass **dtypes
        PyType_Slot *slots

    enum:
        NPY_METH_strided_loop, NPY_METH_unaligned_strided_loop, NPY_METH_get_reduction_initial
        NPY_METH_NO_FLOATINGPOINT_ERRORS, NPY_METH_SUPPORTS_UNALIGNED, NPY_METH_IS_REORDERABLE

cdef extern from "numpy/arrayscalars.h":
    PyTypeObject PyFloatArrType_Type, PyDoubleArrType_Type
    object new_scalar "PyType_GenericAlloc"(PyTypeObject *, Py_ssize_t)

    ctypedef struct Float32 "PyFloatScalarObject":
        float obval

    ctypedef struct Float64 "PyDoubleScalarObject":
        double obval

cdef extern from "numpy/ufuncobject.h":
    enum:
        PyUFunc_IdentityValue

    ctypedef struct UFunc "PyUFuncObject":
        int nin
        int identity
        PyObject *identity_value
        int ntypes
        const char *types
        void *data

    object new_ufunc "PyUFunc_FromFuncAndData"(
        void *, void **, const char *, int, int, int, int, const char *, const char *, int
    )
    int PyUFunc_AddLoopFromSpec(object, PyArrayMethod_Spec *) except -1
    int PyUFunc_AddPromoter(object, object, object) except -1
