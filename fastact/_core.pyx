# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
# cython: cdivision=True, auto_pickle=False, freethreading_compatible=True
# cython: c_string_type=str, c_string_encoding=utf8
"""The binding of the C library. The included files share its state, so they form one module."""

cdef extern from *:
    """
    #define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
    #define NPY_TARGET_VERSION NPY_2_0_API_VERSION
    """

cimport numpy as cnp

cnp.import_array()
cnp.import_umath()

# Each file may use those included before it.
include "_binding/runtime.pxi"
include "_binding/registry.pxi"
include "_binding/types.pxi"
include "_binding/arrays.pxi"
include "_binding/results.pxi"
include "_binding/function.pxi"
include "_binding/dlpack.pxi"
include "_binding/tensors.pxi"
include "_binding/containers.pxi"
include "_binding/operand_maps.pxi"
include "_binding/contiguous.pxi"
include "_binding/elementwise.pxi"
include "_binding/split_axis.pxi"
include "_binding/axes.pxi"
include "_binding/validation.pxi"
include "_binding/rows.pxi"
include "_binding/ufuncs.pxi"
include "_binding/views.pxi"
