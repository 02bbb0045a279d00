import inspect
import pickle
import pydoc
import re
from functools import partial

import numpy as np
import pytest

import fastact
from tests.support import (
    ACTIVATION_NAMES,
    BFLOAT16,
    ISAS,
    assert_bitwise_equal,
    make_normal_array,
    run_python,
)
from tools.ulp import get_default_parameters

PUBLIC_OBJECTS = [getattr(fastact, name) for name in fastact.__all__]
DERIVATIVE_NAMES = ["grad", "backward", "weight_grad"]
CALLABLES = [
    function
    for forward in filter(callable, PUBLIC_OBJECTS)
    for function in (forward, *(getattr(forward, name, None) for name in DERIVATIVE_NAMES))
    if function
]
UNARY_FUNCTIONS = [
    fastact.silu,
    fastact.ufuncs.silu,
    fastact.softmax,
    fastact.logsumexp,
    fastact.crelu,
]


@pytest.mark.parametrize("function", UNARY_FUNCTIONS)
def test_result_keeps_float_dtype_and_promotes_integers_to_float64(function, dtype):
    assert function(make_normal_array(4, dtype)).dtype == dtype
    for type_code in "?bBhHiIqQ":
        x = np.array([0, 1, 1], type_code)
        assert_bitwise_equal(function(x), function(x.astype(np.float64)))


@pytest.mark.parametrize("function", UNARY_FUNCTIONS)
@pytest.mark.parametrize("dtype_name", ["complex64", "longdouble", "U", "object", "timedelta64"])
def test_unsupported_dtype_raises_type_error_naming_it(function, dtype_name):
    x = np.zeros(2, dtype_name)
    with pytest.raises(TypeError, match="<U" if dtype_name == "U" else str(x.dtype)):
        function(x)


@pytest.mark.parametrize("x_dtype", "efd?bhi")
@pytest.mark.parametrize("other_dtype", "efd?bBhHiq")
def test_dy_and_up_promote_as_in_numpy(x_dtype, other_dtype):
    x, other = np.ones(3, x_dtype), np.ones(3, other_dtype)
    expected = np.result_type(x, other)
    expected = expected if expected.kind == "f" else np.float64
    for function in (fastact.silu.backward, fastact.ufuncs.silu_backward, fastact.swiglu):
        assert function(x, other).dtype == expected
    assert fastact.softmax.backward(x, other).dtype == expected


def test_parameters_bias_and_mask_do_not_promote_the_result(dtype):
    x, float64_array = make_normal_array(3, dtype), np.full(3, 0.1)
    results = [
        fastact.leaky_relu(x, np.float64(0.1)),
        fastact.prelu(x, float64_array),
        fastact.ufuncs.prelu(x, float64_array),
        fastact.silu(x, bias=float64_array),
        fastact.silu.backward(x, 0.1),
        fastact.softmax(x, scale=np.float64(2), mask=float64_array, sink=np.float64(1)),
    ]
    assert [result.dtype for result in results] == [dtype] * len(results)
    assert_bitwise_equal(results[4], fastact.ufuncs.silu_backward(x, 0.1))
    assert fastact.swiglu(x.astype(np.float16), x.astype(BFLOAT16)).dtype == np.float32


def test_scalars_lists_and_buffers_are_accepted():
    assert type(fastact.relu(2)) is type(fastact.relu(True)) is np.float64
    assert type(fastact.relu(np.array(2, np.float32))) is np.float32
    assert fastact.relu(10**30) == 1e30
    assert fastact.softmax(3.0) == 1
    assert fastact.logsumexp(3.0) == 3
    assert fastact.relu([[-1, 2]]).tolist() == [[0, 2]]
    x = make_normal_array(5)
    assert_bitwise_equal(fastact.silu(memoryview(x)), fastact.silu(x))
    assert_bitwise_equal(fastact.softmax(memoryview(x)), fastact.softmax(x))
    assert fastact.silu(np.empty((0, 3))).shape == (0, 3)


def test_positional_and_keyword_arguments_are_equivalent():
    x, dy, out = make_normal_array(5), make_normal_array(5, seed=1), np.empty(5, np.float32)
    expected = np.where(x > 0, dy, np.float32(0.2) * dy)
    assert fastact.leaky_relu.backward(x, dy, 0.2, out) is out
    assert_bitwise_equal(out, expected)
    assert_bitwise_equal(fastact.leaky_relu.backward(dy=dy, negative_slope=0.2, x=x), expected)
    assert fastact.relu(x, out=(out,)) is out
    assert fastact.relu(x, np.empty((2, 5), np.float32)).tolist() == [np.maximum(x, 0).tolist()] * 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: fastact.silu(), "missing argument 'x'"),
        (lambda x: fastact.prelu(x), "missing argument 'weight'"),
        (lambda x: fastact.silu(x, x, x), "at most 2"),
        (lambda x: fastact.elu(x, 1.0, alpha=1.0), "multiple values"),
        (lambda x: fastact.silu(x, alpha=1.0), "unexpected keyword argument 'alpha'"),
        (lambda x: fastact.silu(x, out=[0, 0]), "array|ArrayType"),
        (lambda x: fastact.softmax(x, out=[0, 0]), "out must be an array"),
        (lambda x: fastact.elu(x, 1j), "complex"),
        (lambda x: fastact.softmax(None), "None"),
        (lambda x: fastact.softmax(x, 1.5), "axis"),
        (lambda x: fastact.rms_norm(x, eps=x), "eps"),
    ],
)
def test_malformed_call_raises_type_error(call, message):
    with pytest.raises(TypeError, match=message):
        call(np.ones(2))


@pytest.mark.parametrize("function", [fastact.silu, fastact.softmax])
def test_out_with_invalid_flags_shape_or_dtype_raises(function):
    x, read_only = make_normal_array((2, 3)), np.zeros((2, 3), np.float32)
    read_only.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        function(x, out=read_only)
    for shape in [(3,), (3, 2), (2, 1)]:
        with pytest.raises(ValueError, match=r"out.*shape"):
            function(x, out=np.zeros(shape, np.float32))
    with pytest.raises(TypeError, match=r"cast.*int32"):
        function(x, out=np.zeros((2, 3), np.int32))


@pytest.mark.parametrize("function", [fastact.silu, fastact.log_softmax])
def test_result_is_cast_to_out_dtype(function):
    x = np.float64([1e300, 0.1, -3])
    with np.errstate(over="ignore"):
        expected = function(x).astype(np.float32)
    assert_bitwise_equal(function(x, out=np.empty(3, np.float32)), expected)


def test_result_of_scalar_operand_is_cast_to_out_dtype():
    x, out = np.float32([-1, 2]), np.empty(2)
    assert_bitwise_equal(fastact.silu.backward(x, 1.0, out=out), np.float64(fastact.silu.grad(x)))
    assert_bitwise_equal(fastact.silu(x[0], out, bias=x), np.float64(fastact.silu(x[0] + x)))


@pytest.mark.parametrize("where", [[1, 0], (2.5, 0), [True, False]])
def test_where_accepts_the_same_types_as_numpy(where):
    assert fastact.relu([3.0, 1.0], np.zeros(2), where=where).tolist() == [3, 0]
    with pytest.raises(TypeError, match="bool"):
        fastact.relu([3.0, 1.0], np.zeros(2), where=np.array([1, 0]))


def test_where_preserves_unselected_elements_of_wider_out_overlapping_x():
    out = np.full(6, 0.1)
    fastact.tanh(out.view(np.float32)[:6], out, where=np.arange(6) < 2)
    assert (out[2:] == 0.1).all()


def test_where_preserves_unselected_elements_of_out_overlapping_wider_dy():
    out = np.full(8, 0x7F800001, np.uint32)  # a cast would make this NaN quiet
    x, dy = np.ones(8, np.float32), out.view(np.int32)[::-1]
    fastact.tanh.backward(x, dy, out.view(np.float32), where=np.arange(8) < 2)
    assert (out[2:] == 0x7F800001).all()


@pytest.mark.parametrize("function", [fastact.softmax, fastact.crelu])
def test_out_accepts_one_element_tuple(function):
    out = np.zeros_like(function(make_normal_array(4)))
    assert function(make_normal_array(4), out=(out,)) is out


@pytest.mark.parametrize(
    "call",
    [
        fastact.tanh,
        fastact.softmax,
        fastact.logsumexp,
        partial(fastact.tanh, dtype=np.float32),
        partial(fastact.swiglu.backward, 1.0, 2.0),
        partial(fastact.logsumexp, return_sign=True),
    ],
)
@pytest.mark.parametrize("x", [1.0, np.float32(1), np.array(1.0)], ids=repr)
def test_out_ellipsis_returns_arrays_of_rank_0(call, x):
    actual, expected = call(x, out=...), call(x)
    assert_bitwise_equal(actual, expected)
    for result in actual if isinstance(expected, tuple) else [actual]:
        assert type(result) is type(np.tanh(x, out=...)) is np.ndarray


def test_empty_parameter_array_passes_validation():
    empty = np.broadcast_to(np.zeros(1), 0)
    assert fastact.softplus(empty, empty).shape == (0,)
    with pytest.raises(ValueError, match="beta"):
        fastact.softplus(empty, 0.0)


INVALID_PARAMETERS = [
    *((name, "", np.nan) for name in ACTIVATION_NAMES if get_default_parameters(name)),
    *((name, "", np.inf) for name in ("leaky_relu", "prelu", "swish", "elu", "squareplus")),
    ("elu", "alpha", 1e300),
    ("softplus", "beta", 0.0),
    ("softplus", "beta", 1e-60),
    ("celu", "alpha", 0.0),
    ("delu", "b", 0.0),
    ("delu", "x_c", -np.inf),
    ("squareplus", "b", -1.0),
    ("hardshrink", "lambd", -0.1),
    ("softshrink", "lambd", -0.1),
    ("hardtanh", "min_val", 2.0),
    ("hardtanh", "max_val", np.nan),
    ("threshold", "value", np.nan),
]


@pytest.mark.parametrize(("name", "parameter", "value"), INVALID_PARAMETERS)
def test_invalid_parameter_raises_value_error_without_writing_out(name, parameter, value):
    function, x = fastact.activations[name], make_normal_array((3, 9000))
    parameter_names = list(inspect.signature(function).parameters)[1:]
    valid_parameters = dict(zip(parameter_names, get_default_parameters(name), strict=False))
    parameter = parameter or parameter_names[0]
    last_element_invalid = np.full(x.shape, valid_parameters[parameter])
    last_element_invalid[-1, -1] = value
    out = np.ones_like(x)
    for invalid_value in (value, last_element_invalid):
        for keywords in ({}, {"where": x > -100}):
            with pytest.raises(ValueError, match=parameter):
                function(x, **valid_parameters | {parameter: invalid_value}, out=out, **keywords)
    assert (out == 1).all()
    for call in (function.grad, lambda x, *p: getattr(fastact.ufuncs, name)(x, *p)):
        with pytest.raises(ValueError, match=parameter):
            call(x[0, :5], *(valid_parameters | {parameter: value}).values())


def test_gelu_approximate_selects_the_variant():
    x = make_normal_array(50)
    for option in ("none", "tanh", "sigmoid", "poly"):
        name = f"gelu_{option}".removesuffix("_none")
        variant = fastact.activations[name]
        assert_bitwise_equal(fastact.gelu(x, option, bias=1), variant(x + 1))
        assert_bitwise_equal(fastact.gelu.grad(x, approximate=option), variant.grad(x))
        assert_bitwise_equal(
            fastact.gelu.backward(x, x, option, where=True), variant.backward(x, x)
        )
    for invalid_option in ("erf", True, None):
        with pytest.raises(ValueError, match="approximate"):
            fastact.gelu(x, invalid_option)


def test_dtype_order_subok_and_casting_keywords_apply():
    x = np.asfortranarray(make_normal_array((3, 4), np.float64))
    assert_bitwise_equal(fastact.elu(x, dtype=np.float32), fastact.elu(x.astype(np.float32)))
    assert fastact.elu(x, order="C").flags.c_contiguous
    assert type(fastact.elu(np.ma.masked_array(x), subok=False)) is np.ndarray
    assert fastact.relu(x, np.empty((3, 4), int), casting="unsafe").max() == int(x.max())
    with pytest.raises(TypeError, match="cast"):
        fastact.elu(x, dtype=np.float32, casting="safe")
    with pytest.raises(TypeError, match="int64"):
        fastact.elu(x, dtype=np.int64)


def test_first_ufunc_call_accepts_explicit_dtype():
    code = "import fastact, numpy as np; print(fastact.relu(np.float32(2), dtype=np.float32))"
    assert run_python(code).stdout == "2.0\n"


def test_ufunc_methods_match_direct_calls():
    ufunc, x = fastact.ufuncs.tanh_backward, make_normal_array(300, scale=1)
    accumulated = [x[0]]
    for value in x[1:]:
        accumulated.append(ufunc(accumulated[-1], value))
    assert_bitwise_equal(ufunc.accumulate(x), accumulated)
    assert ufunc.reduce(x) == accumulated[-1]
    assert_bitwise_equal(ufunc.outer(x[:3], x), ufunc(x[:3, None], x))
    applied_twice = fastact.tanh(fastact.tanh(x[1]))
    fastact.ufuncs.tanh.at(x, [1, 1])
    assert x[1] == applied_twice


def test_every_ufunc_is_a_picklable_numpy_ufunc():
    assert len(fastact.ufuncs.__all__) == 3 * len(ACTIVATION_NAMES) + 1
    for name in fastact.ufuncs.__all__:
        ufunc = getattr(fastact.ufuncs, name)
        assert type(ufunc) is np.ufunc
        assert pickle.loads(pickle.dumps(ufunc)) is ufunc


@pytest.mark.parametrize("function", CALLABLES, ids=lambda function: function.__qualname__)
def test_function_supports_pickle_repr_pydoc_and_signature(function):
    assert pickle.loads(pickle.dumps(function)) is function
    assert function.__qualname__ in repr(function)
    assert function.__doc__.splitlines()[0] in pydoc.render_doc(function, renderer=pydoc.plaintext)
    assert not {"args", "kwargs"} & set(inspect.signature(function).parameters)


def test_signatures_show_default_values():
    assert str(inspect.signature(fastact.leaky_relu.backward)) == (
        "(x, dy, negative_slope=0.01, out=None, *, bias=None, **ufunc_keywords)"
    )
    assert str(inspect.signature(fastact.geglu)) == "(gate, up, approximate='none', out=None)"
    assert inspect.signature(fastact.logsumexp).parameters["axis"].default is None


def test_get_resolves_aliases_and_rejects_unknown_names():
    expected = {
        "GELU_new": "gelu_tanh",
        "gelu_pytorch_tanh": "gelu_tanh",
        "quick_gelu": "gelu_sigmoid",
        "hard_swish": "hardswish",
        "hard_silu": "hardswish",
        "expit": "sigmoid",
        "log_expit": "logsigmoid",
        "LeakyReLU": "leaky_relu",
        "soft_sign": "softsign",
        "LogSoftmax": "log_softmax",
        "hard_mish": "hardmish",
        **{name: name for name in ACTIVATION_NAMES},
    }
    assert {alias: fastact.get(alias).__name__ for alias in expected} == expected
    with pytest.raises(ValueError, match=r"'sigmiod'.*sigmoid"):
        fastact.get("sigmiod")


def test_scipy_names_are_aliases():
    assert (fastact.expit, fastact.log_expit) == (fastact.sigmoid, fastact.logsigmoid)


def test_activations_is_read_only():
    assert fastact.activations["relu"] is fastact.relu
    with pytest.raises(TypeError):
        fastact.activations["relu"] = None


@pytest.mark.parametrize("name", ISAS)
def test_isa_environment_variable_selects_the_backend(name):
    code = "import fastact; print(fastact.info()['isa'])"
    assert run_python(code, FASTACT_ISA=name).stdout.strip() == name


@pytest.mark.parametrize("name", ["sse9", "avx2" if "neon" in ISAS else "neon"])
def test_unavailable_isa_fails_and_lists_available_isas(name):
    stderr = run_python("import fastact; fastact.silu", check=False, FASTACT_ISA=name).stderr
    assert f"FASTACT_ISA={name} is not available on this CPU; choose from {ISAS[0]}" in stderr


def test_import_loads_no_other_library():
    code = """
        import sys, numpy
        before = set(sys.modules)
        import fastact
        fastact.softmax(fastact.silu([1.0]))
        loaded = {name.partition(".")[0] for name in set(sys.modules) - before}
        print(*sorted(name for name in loaded - sys.stdlib_module_names if "cython" not in name))
    """
    assert set(run_python(code).stdout.split()) <= {"fastact", "numpy"}


@pytest.mark.parametrize(
    "expression",
    [
        "fastact.silu(np.ones(4))",
        "fastact.softmax([1.0, 2.0])",
        "fastact.ufuncs.logaddexp.reduce(np.ones((4, 4)))",
        "fastact.get('relu')(np.ones(1 << 20))",
    ],
)
def test_first_call_succeeds_under_lazy_imports(expression):
    """Python 3.14 ignores PYTHON_LAZY_IMPORTS; CI also runs this on 3.15."""
    code = f"import numpy as np, fastact; assert ({expression} > 0).all(); print(fastact.info())"
    output = run_python(code, PYTHON_LAZY_IMPORTS="all", FASTACT_NUM_THREADS="3").stdout
    assert "'threads': 3" in output


def test_main_prints_isa_and_timings():
    output = run_python("from fastact.__main__ import main; main()", FASTACT_NUM_THREADS="3").stdout
    assert re.findall(r"(NumPy|fastact\.silu).* (\d) thread", output) == [
        ("NumPy", "1"),
        ("fastact.silu", "1"),
        ("fastact.silu", "3"),
    ]
    assert fastact.info()["isa"] in output
    assert "-0.2785" in output


@pytest.mark.parametrize("name", ACTIVATION_NAMES)
@pytest.mark.parametrize("value", [0.3, -7, True, np.float32(-0.3), np.float64(2.5), float("nan")])
def test_scalar_result_is_bitwise_equal_to_array_result(name, value):
    activation, parameters = fastact.activations[name], get_default_parameters(name)
    for function, operand_count in (
        (activation, 1),
        (activation.grad, 1),
        (activation.backward, 2),
    ):
        result = function(*[value] * operand_count, *parameters)
        assert isinstance(result, np.floating)
        assert_bitwise_equal(result, function(*[np.array([value])] * operand_count, *parameters)[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: fastact.celu(x, None), "alpha must be an array or a number, got None"),
        (lambda x: fastact.celu(x, "a"), "alpha: fastact does not support dtype <U1"),
        (lambda x: fastact.softmax.backward(x, x * 1j), "dy: .* dtype complex128"),
        (lambda x: fastact.rms_norm(x, eps="a"), "eps: .* dtype <U1"),
        (lambda x: fastact.hardshrink(x, np.where(x == 4, -2.5, 1)), "lambd must .*, got -2.5"),
        (lambda x: fastact.hardtanh(x, x, 4.5), r"max_val .* min_val=5.0 .*, got 4.5"),
        (lambda x: fastact.softmax(x, scale=[[1], [-np.inf]]), "scale must .*, got -inf"),
    ],
)
def test_error_names_parameter_and_value(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(np.arange(6.0).reshape(2, 3))
