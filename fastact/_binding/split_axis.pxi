# Each SPLIT_AXIS_FUNCTION of rows.def: elementwise kernels on the two halves of an axis.

cimport numpy as cnp
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF

cimport fastact._binding.library as lib
cimport fastact._binding.numpy_api as npy

# The operands are already broadcast, and the kernels can write `result` directly.
ctypedef int (*split_axis_kernel)(
    cnp.ndarray x, cnp.ndarray dy, int axis, cnp.ndarray result
) except -1

cdef:
    ElementwiseOperandMap GLU_MAP = make_operand_map(b"sigmoid", False, [lib.FA_X, lib.FA_FACTOR])
    ElementwiseOperandMap GLU_BACKWARD_MAP = make_operand_map(
        b"sigmoid", True, [lib.FA_X, lib.FA_FACTOR, lib.FA_FACTOR2], 0, True
    )
    ElementwiseOperandMap CRELU_FIRST_HALF_MAP = make_operand_map(b"relu", False, [lib.FA_X])
    ElementwiseOperandMap CRELU_SECOND_HALF_MAP = make_operand_map(
        b"crelu_second_half", False, [lib.FA_X]
    )
    ElementwiseOperandMap CRELU_BACKWARD_MAP = make_operand_map(
        b"crelu_backward", False, [lib.FA_X, lib.FA_PARAMETER, lib.FA_PARAMETER + 1]
    )


cdef cnp.ndarray view_half(cnp.ndarray array, int axis, int half_index):
    """Builds the view directly, since slicing would double the time of a small call."""
    cdef Shape shape
    copy_shape(&shape, array)
    shape.extent[axis] //= 2
    dtype = get_dtype(array)
    Py_INCREF(dtype)  # NumPy steals this reference
    cdef cnp.ndarray view = npy.new_array(
        &npy.PyArray_Type, <void *>dtype, shape.ndim, shape.extent, array.strides,
        array.data + half_index * shape.extent[axis] * array.strides[axis],
        cnp.PyArray_FLAGS(array) & cnp.NPY_ARRAY_WRITEABLE, NULL,
    )
    cnp.set_array_base(view, array)
    return view


cdef inline tuple split_in_half(cnp.ndarray array, int axis):
    return view_half(array, axis, 0), view_half(array, axis, 1)


cdef int run_elementwise_into(
    const ElementwiseOperandMap *operand_map, tuple inputs, out, out2=None
) except -1:
    cdef PyObject *input_pointers[lib.FA_MAX_ARGUMENTS]
    for i in range(len(inputs)):
        input_pointers[i] = <PyObject *>inputs[i]
    run_elementwise_job(operand_map, input_pointers, len(inputs), out, out2, None, None, False)
    return 0


cdef int run_glu(cnp.ndarray x, cnp.ndarray dy, int axis, cnp.ndarray result) except -1:
    up, gate = split_in_half(x, axis)
    return run_elementwise_into(&GLU_MAP, (gate, up), result)


cdef int run_glu_backward(cnp.ndarray x, cnp.ndarray dy, int axis, cnp.ndarray result) except -1:
    (up, gate), (dup, dgate) = split_in_half(x, axis), split_in_half(result, axis)
    return run_elementwise_into(&GLU_BACKWARD_MAP, (gate, up, dy), dgate, dup)


cdef int run_crelu(cnp.ndarray x, cnp.ndarray dy, int axis, cnp.ndarray result) except -1:
    if may_overlap(x, result):  # writing the first half would clobber the input of the second
        x = copy_operand(x)
    first_half, second_half = split_in_half(result, axis)
    run_elementwise_into(&CRELU_FIRST_HALF_MAP, (x,), first_half)
    return run_elementwise_into(&CRELU_SECOND_HALF_MAP, (x,), second_half)


cdef int run_crelu_backward(cnp.ndarray x, cnp.ndarray dy, int axis, cnp.ndarray result) except -1:
    return run_elementwise_into(&CRELU_BACKWARD_MAP, (x, *split_in_half(dy, axis)), result)


cdef split_axis_kernel find_split_axis_kernel(str kernel) noexcept:
    """NULL for a function that the row engine computes."""
    return (
        run_glu if kernel == "glu"
        else run_glu_backward if kernel == "glu_backward"
        else run_crelu if kernel == "crelu"
        else run_crelu_backward if kernel == "crelu_backward"
        else <split_axis_kernel>NULL
    )
