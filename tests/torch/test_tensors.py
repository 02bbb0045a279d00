"""Agreement with PyTorch where it is accurate, and tensors as operands."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

import fastact
from tests.support import (
    ACTIVATION_NAMES,
    BFLOAT16,
    ROW_FUNCTIONS,
    assert_bitwise_equal,
    make_normal_array,
    run_python,
)
from tools.ulp import get_default_parameters

torch = pytest.importorskip("torch")
functional = torch.nn.functional

TORCH_FUNCTIONS = {
    **{name: getattr(functional, name) for name in ACTIVATION_NAMES if hasattr(functional, name)},
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "prelu": lambda x, weight: functional.prelu(x, x.new_tensor([weight])),
}


def assert_matches_torch(fastact_function, torch_function, arrays, tolerance=1e-11):
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    y = torch_function(*tensors)
    dy = make_normal_array(y.shape, np.float64, 7)
    y.backward(torch.tensor(dy))
    np.testing.assert_allclose(fastact_function(*arrays), y.detach(), atol=tolerance)
    gradients = np.reshape(fastact_function.backward(*arrays, dy), (len(arrays), *arrays[0].shape))
    np.testing.assert_allclose(gradients, [tensor.grad for tensor in tensors], atol=tolerance)


def bind_options(function, *parameters, **options):
    def call(*arrays):
        return function(*arrays, *parameters, **options)

    call.backward = lambda *arrays: function.backward(*arrays, *parameters, **options)
    return call


@pytest.mark.parametrize("name", TORCH_FUNCTIONS)
def test_elementwise_matches_torch_including_nondifferentiable_points(name):
    parameters = get_default_parameters(name)
    x = np.arange(-7, 7.1, 0.125)
    fastact_function = bind_options(fastact.activations[name], *parameters)
    # PyTorch rounds hardsigmoid's 1/6 to float32.
    tolerance = 1e-7 if name == "hardsigmoid" else 1e-11
    assert_matches_torch(
        fastact_function, lambda t: TORCH_FUNCTIONS[name](t, *parameters), [x], tolerance
    )


@pytest.mark.parametrize("function", ROW_FUNCTIONS)
@pytest.mark.parametrize("axis", [0, -1])
def test_row_function_matches_torch(function, axis):
    x, mask = make_normal_array((6, 40), np.float64), make_normal_array(40, np.float64, 1)
    torch_function = getattr(torch, function.__name__)
    fastact_function = bind_options(function, axis, scale=0.3, mask=mask)
    assert_matches_torch(
        fastact_function, lambda t: torch_function(0.3 * t + torch.tensor(mask), axis), [x]
    )


def test_gated_units_and_prelu_weight_grad_match_torch():
    gate, up = make_normal_array((6, 40), np.float64), make_normal_array((6, 40), np.float64, 1)
    assert_matches_torch(fastact.swiglu, lambda g, u: functional.silu(g) * u, [gate, up])
    assert_matches_torch(fastact.geglu, lambda g, u: functional.gelu(g) * u, [gate, up])
    assert_matches_torch(fastact.reglu, lambda g, u: functional.relu(g) * u, [gate, up])
    assert_matches_torch(fastact.glu, functional.glu, [gate])
    assert_matches_torch(fastact.crelu, lambda t: torch.cat([t, -t], -1).relu(), [gate])
    weight = torch.full((40,), 0.25, dtype=torch.float64, requires_grad=True)
    functional.prelu(torch.tensor(gate), weight).backward(torch.tensor(up))
    np.testing.assert_allclose(fastact.prelu.weight_grad(gate, up, np.ones(40)), weight.grad)


CALLS = [
    fastact.silu,
    lambda x: fastact.gelu(x, "tanh", bias=x[0]),
    lambda x: fastact.elu(x, 0.5, order="C"),
    lambda x: fastact.mish.backward(x, 0.1),
    lambda x: fastact.swiglu(x[:, :3], x[:, 3:]),
    lambda x: fastact.geglu.backward(x, x, x)[1],
    lambda x: fastact.softmax(x.T, mask=x.T > 0),
    lambda x: fastact.logsumexp.backward(x, 0.1),
    fastact.logsumexp,
    fastact.glu,
    lambda x: fastact.crelu.backward(x[:, :3], x),
    lambda x: fastact.prelu.weight_grad(x, x, x[0]),
]


@pytest.mark.parametrize("call", CALLS)
def test_tensor_input_returns_tensor_of_the_same_dtype(call, dtype):
    x = make_normal_array((4, 6), dtype)
    tensor = torch.tensor(x.astype(float)).to(getattr(torch, dtype.name))
    result = call(tensor)
    assert (type(result), result.dtype) == (torch.Tensor, tensor.dtype)
    assert_bitwise_equal(result.double().numpy().astype(dtype), call(x))


@pytest.mark.parametrize("function", [fastact.silu, fastact.softmax])
def test_autograd_detects_in_place_modification(function):
    x = make_normal_array((4, 6), BFLOAT16)
    tensor = torch.tensor(x.astype(float)).bfloat16()
    loss = (tensor * torch.ones(6, requires_grad=True, dtype=tensor.dtype)).sum()
    assert function(tensor, out=tensor) is tensor
    assert_bitwise_equal(tensor.float().numpy(), function(x).astype(np.float32))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.filterwarnings("ignore:.*(prototype|beta) sta")
@pytest.mark.parametrize("function", [fastact.silu, fastact.softmax, fastact.glu])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_meta_sparse_nested_and_complex_tensors_raise(function, requires_grad):
    x = torch.ones(2, 2, requires_grad=requires_grad)
    with pytest.raises(ValueError, match="meta"):
        function(x.to("meta"))
    with pytest.raises(TypeError, match="sparse"):
        function(x.to_sparse())
    with pytest.raises(TypeError, match="nested"):
        function(torch.nested.as_nested_tensor([x[0], x[1]]))
    with pytest.raises(TypeError, match="complex64"):
        function(x.cfloat())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parameter_is_accepted_when_grad_is_disabled(mode):
    bias, x = torch.nn.Parameter(torch.tensor([1.0, -3.0])), torch.ones(2)
    with mode():
        assert fastact.relu(x, bias=bias).tolist() == [2, 0]
        assert not fastact.elu(x, bias.abs(), order="C", bias=bias).requires_grad


@pytest.mark.parametrize("function", [fastact.relu, fastact.softmax])
def test_negated_view_is_accepted_as_input_and_out(function):
    z = torch.complex(torch.zeros(3), torch.tensor([1.0, -2.0, 3.0]))
    negated, expected = z.conj().imag, function(-z.imag)
    assert torch.equal(function(negated), expected)
    function(negated, out=negated)
    assert torch.equal(-z.imag, expected)


@pytest.mark.parametrize("function", [fastact.silu, fastact.softmax, fastact.glu])
def test_result_is_cast_to_out_dtype(function):
    x_bfloat16 = torch.tensor([[1.0, 2.0, -1.0, 0.5]]).bfloat16()
    for x, out_dtype in [(x_bfloat16, torch.float32), (x_bfloat16.float(), torch.bfloat16)]:
        expected = function(x).to(out_dtype)
        assert torch.equal(function(x, out=torch.empty_like(expected)), expected)


@pytest.mark.parametrize("options", [{}, {"order": "C"}])
def test_input_remains_resizable_after_a_call(options):
    x = torch.ones(4)
    fastact.silu(x, **options)
    assert x.resize_(100).shape == (100,)


def test_bfloat16_tensors_do_not_need_ml_dtypes():
    code = """
        import sys
        sys.modules["ml_dtypes"] = None
        import fastact, torch
        x = torch.tensor([-1.0, 2.0]).bfloat16()
        assert fastact.relu(x).tolist() == [0, 2] and fastact.softmax(x * 0).tolist() == [0.5, 0.5]
    """
    run_python(code)


def test_bfloat16_tensor_combines_with_other_containers():
    x = torch.tensor([1.0, -2.0]).bfloat16()
    result = fastact.softmax(x, mask=np.ma.MaskedArray([1, 1], [0, 1]))
    assert (result.dtype, result.tolist()) == (torch.bfloat16, [1, 0])
    assert fastact.relu(x, bias=pd.Series([1.0, 1.0])).tolist() == [2, 0]
