# The base class of every public callable: its signature and argument binding.

cimport numpy as cnp
from cpython.object cimport Py_TYPE, PyObject, PyTypeObject
from libc.string cimport memcpy

cimport fastact._binding.library as lib

import inspect
import sys

import numpy as np

cdef extern from *:
    """
    /* Cython gives an instance only tp_call, which packs every call into a tuple and a dict. */
    static void enable_vectorcall(PyTypeObject *type, Py_ssize_t offset) {
        type->tp_vectorcall_offset = offset;
        type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
    }
    """
    void enable_vectorcall(PyTypeObject *, Py_ssize_t)
    Py_ssize_t PyVectorcall_NARGS(size_t)
    object PyVectorcall_Call(object, object, object)

UFUNC_KEYWORDS = ("where", "dtype", "casting", "order", "subok")


cdef class Function:
    """Runs a FunctionSpec on ndarrays and scalars, and passes other types to `dispatcher`.

    With `validate_only`, it checks the arguments and returns placeholder arrays with the dtype and
    shape of the results.
    """

    cdef:
        void *vectorcall
        dict __dict__
        object __weakref__
        readonly object _spec
        object dispatcher
        bint validate_only, takes_ufunc_keywords
        int positional_count, required_count, out_index, result_count
        unsigned input_mask, output_mask, data_mask, dtype_mask  # bit i is argument i
        tuple names, defaults
        dict operands
        PyObject *default_args[lib.FA_MAX_ARGUMENTS]  # owned by `defaults`

    def __cinit__(self, spec, dispatcher, bint validate_only=False):
        enable_vectorcall(
            Py_TYPE(self), <char *>&self.vectorcall - <char *><void *>self
        )
        self._spec, self.dispatcher, self.validate_only = spec, dispatcher, validate_only
        self.operands = spec.get_operands()
        self.takes_ufunc_keywords, self.result_count = spec.ufunc_keywords, spec.result_count
        self.names = tuple([sys.intern(argument.name) for argument in spec.arguments])
        self.out_index = self.names.index("out")
        defaults = []
        for i, argument in enumerate(spec.arguments):
            self.input_mask |= (argument.name in self.operands) << i
            self.output_mask |= (argument.role in ("out", "sum_out")) << i
            self.data_mask |= (argument.role in ("data", "extra_data")) << i
            self.dtype_mask |= (argument.role == "dtype") << i
            is_required = argument.default is inspect.Parameter.empty
            self.required_count += is_required
            self.positional_count += not argument.keyword_only
            defaults.append(None if is_required else argument.default)
        self.defaults = tuple(defaults)
        for i, default in enumerate(self.defaults):
            self.default_args[i] = <PyObject *>default
        # pickle looks the function up by these attributes.
        self.__module__, self.__qualname__ = "fastact", spec.qualified_name
        self.__name__, self.__doc__ = spec.qualified_name.rpartition(".")[2], spec.doc

    @property
    def __signature__(self):
        return self._spec.get_signature()

    def __repr__(self):
        return f"<fastact.{self.__qualname__}{self.__signature__}>"

    def __reduce__(self):
        return self.__qualname__

    def __call__(self, *args, **kwargs):
        if not self.vectorcall:
            raise TypeError("Function is abstract")
        return PyVectorcall_Call(self, args, kwargs)

    cdef object run(self, PyObject **bound_args, dict ufunc_kwargs):
        """Runs the function on the output of bind_arguments."""
        raise NotImplementedError


cdef object call_without_scalar_results(
    Function function, PyObject **bound_args, dict ufunc_kwargs
):
    """NumPy's `out=...`: the result is allocated, and stays an array at rank 0."""
    bound_args[function.out_index] = <PyObject *>None
    result = function.run(bound_args, ufunc_kwargs)
    return tuple(map(box_scalar, result)) if type(result) is tuple else box_scalar(result)


cdef object box_scalar(result):
    return np.asarray(result) if isinstance(result, cnp.generic) else result


cdef inline int find_argument_index(Function function, name) except -2:
    cdef int i
    for i in range(len(function.names)):
        if function.names[i] is name:
            return i
    return function.names.index(name) if name in function.names else -1


cdef inline dict bind_arguments(
    Function function, PyObject **bound_args, PyObject **args, size_t nargsf, PyObject *kwnames
):
    """Fills `bound_args` with borrowed references in the spec's order. Returns the ufunc keywords,
    or None."""
    cdef:
        Py_ssize_t i, index, arg_count = PyVectorcall_NARGS(nargsf)
        dict ufunc_kwargs = None
    if arg_count > function.positional_count:
        raise TypeError(
            f"{function.__qualname__}() takes at most {function.positional_count} positional "
            f"arguments ({arg_count} given)"
        )
    memcpy(bound_args, function.default_args, sizeof(function.default_args))
    for i in range(arg_count):
        bound_args[i] = args[i]
    for i in range(len(<tuple>kwnames) if kwnames else 0):
        name = (<tuple>kwnames)[i]
        index = find_argument_index(function, name)
        if index >= arg_count:
            bound_args[index] = args[arg_count + i]
        elif index >= 0:
            raise TypeError(f"{function.__qualname__}() got multiple values for argument {name!r}")
        elif function.takes_ufunc_keywords and name in UFUNC_KEYWORDS:
            ufunc_kwargs = {**(ufunc_kwargs or {}), name: <object>args[arg_count + i]}
        else:
            raise TypeError(
                f"{function.__qualname__}() got an unexpected keyword argument {name!r}"
            )
    for i in range(function.required_count):
        if <object>bound_args[i] is None:
            raise TypeError(
                f"{function.__qualname__}() is missing argument {function.names[i]!r}, "
                "which cannot be None"
            )
    return ufunc_kwargs


cdef int check_operand_types(Function function, PyObject **bound_args) except -1:
    """After a failed call, raises a TypeError that names any operand of an unsupported type."""
    for i, name in enumerate(function.names):
        value = <object>bound_args[i]
        if not function.input_mask >> i & 1 or bound_args[i] == function.default_args[i]:
            continue
        if value is None:
            raise TypeError(f"{name} must be an array or a number, got None") from None
        if cnp.PyArray_CheckExact(value) or isinstance(value, cnp.generic):
            check_operand_dtype(name, value.dtype)
    return 0
