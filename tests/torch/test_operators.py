"""Under autograd, tracers and function transforms, a call is correct or raises."""

import warnings
from operator import attrgetter

import numpy as np
import pytest

import fastact
from fastact._specs import SPECS
from tests.operands import make_operands
from tests.support import run_python

torch = pytest.importorskip("torch")
functional = torch.nn.functional

from torch.autograd import forward_ad  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

from fastact.torch._autograd import DIFFERENTIABLE  # noqa: E402
from fastact.torch._schemas import get_operator_name  # noqa: E402

# PyTorch's tracers emit warnings about PyTorch's internals.
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:The .grad attribute"
)
# x and bias are each near this value, so that x + bias is in the function's domain.
OPERAND_CENTERS = {"logit": 0.2, "log1mexp": 1}
FORWARD_NAMES = [qualified_name for qualified_name in SPECS if DIFFERENTIABLE[qualified_name]]


@pytest.fixture(autouse=True)
def _reset_torch_state():
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


def make_arguments(qualified_name):
    """float64 operands, with requires_grad set on every differentiable one."""
    spec, arguments = SPECS[qualified_name], {}
    for argument, values in make_operands(spec):
        if spec.kernel in OPERAND_CENTERS and argument.name in ("x", "bias"):
            values = OPERAND_CENTERS[spec.kernel] + np.tanh(values) / 9
        tensor = torch.tensor(values.astype(bool if values.dtype == bool else float))
        arguments[argument.name] = tensor.requires_grad_(
            argument.name in DIFFERENTIABLE[qualified_name]
        )
    arguments.pop("where", None)
    return arguments | {argument.name: -1 for argument in spec.get_arguments("axes")}


def test_every_function_has_a_gradient():
    assert {name for name in SPECS if "." not in name} == set(FORWARD_NAMES)


@pytest.mark.parametrize("qualified_name", SPECS)
def test_opcheck(qualified_name):
    spec = SPECS[qualified_name]
    operator = getattr(torch.ops.fastact, get_operator_name(spec)).default
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    # The elementwise specs share all the code that this slow check covers.
    if not spec.ufunc_keywords or spec.kernel in ("gelu", "prelu"):
        checks.append("test_aot_dispatch_dynamic")
    torch.library.opcheck(operator, (), make_arguments(qualified_name), test_utils=checks)


@pytest.mark.parametrize("qualified_name", FORWARD_NAMES)
def test_gradcheck(qualified_name):
    arguments = make_arguments(qualified_name)
    names = [name for name in arguments if name in DIFFERENTIABLE[qualified_name]]

    def call(*values):
        y = getattr(fastact, qualified_name)(**arguments | dict(zip(names, values, strict=True)))
        return y[y != -np.inf]  # where log_softmax is masked

    assert torch.autograd.gradcheck(call, [arguments[name] for name in names], fast_mode=True)


@pytest.mark.parametrize("qualified_name", SPECS)
def test_nondifferentiable_operand_that_requires_grad_raises(qualified_name):
    arguments = make_arguments(qualified_name)
    for name, value in arguments.items():
        if torch.is_tensor(value) and value.is_floating_point() and not value.requires_grad:
            with pytest.raises((ValueError, RuntimeError), match=f"{name}.* requires a gradient"):
                attrgetter(qualified_name)(fastact)(
                    **arguments | {name: value.clone().requires_grad_()}
                )


@pytest.mark.parametrize("qualified_name", SPECS)
def test_operator_is_bitwise_equal_to_direct_call(qualified_name):
    arguments = make_arguments(qualified_name)
    column_major = {k: v.T.contiguous().T if np.ndim(v) == 2 else v for k, v in arguments.items()}
    operator = getattr(torch.ops.fastact, get_operator_name(SPECS[qualified_name]))
    with torch.no_grad():
        expected = attrgetter(qualified_name)(fastact)(**arguments)
    for operands in (arguments, column_major):
        torch.testing.assert_close(operator(**operands), expected, rtol=0, atol=0, equal_nan=True)


def compute_block(ops, x, weight):
    h = ops.layer_norm(x, weight, weight, residual=x)
    h = ops.swiglu(ops.gelu(h * 2, "tanh", bias=weight), ops.elu(x, 0.5))
    return ops.softmax(h, scale=0.5, causal=True) + ops.logsumexp(h, -1, keepdims=True)


def compute_reference_block(x, weight):
    h = functional.layer_norm(x + x, weight.shape, weight, weight)
    h = functional.silu(functional.gelu(h * 2 + weight, approximate="tanh"))
    h = h * functional.elu(x, 0.5)
    is_masked = torch.ones_like(h).tril(h.shape[1] - h.shape[0]) == 0
    return (h * 0.5).masked_fill(is_masked, -np.inf).softmax(-1) + h.logsumexp(-1, keepdim=True)


class Block(torch.nn.Module):
    def __init__(self, ops):
        super().__init__()
        self.ops = ops

    def forward(self, x, weight):
        return compute_block(self.ops, x, weight)


def make_inputs(row_count=4, requires_grad=False):
    shapes = (row_count, 8), 8
    return tuple(torch.randn(s, dtype=torch.float64, requires_grad=requires_grad) for s in shapes)


def trace_module(module, inputs):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no TorchScript")
    with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
        return torch.jit.trace(module, inputs)


def export_module(module, inputs):
    dynamic_dims = {0: torch.export.Dim("rows", max=8)}
    return torch.export.export(module, inputs, dynamic_shapes=(dynamic_dims, None)).module()


CAPTURES = {
    "eager": lambda inputs: Block(fastact),
    "jit.trace": lambda inputs: trace_module(Block(fastact), inputs),
    "make_fx": lambda inputs: make_fx(Block(fastact))(*inputs),
    "symbolic make_fx": lambda inputs: make_fx(Block(fastact), tracing_mode="symbolic")(*inputs),
    "export": lambda inputs: export_module(Block(fastact.torch), inputs),
    "strict export": lambda inputs: torch.export.export(
        Block(fastact.torch), inputs, strict=True
    ).module(),
    "compile": lambda inputs: torch.compile(Block(fastact), backend="aot_eager"),
    "fullgraph": lambda inputs: torch.compile(
        Block(fastact.torch), backend="aot_eager", fullgraph=True, dynamic=True
    ),
}


@pytest.mark.parametrize("capture", CAPTURES)
def test_captured_graph_matches_reference_on_new_inputs(capture):
    captured, inputs = CAPTURES[capture](make_inputs()), make_inputs(requires_grad=True)
    actual, expected = captured(*inputs), compute_reference_block(*inputs)
    torch.testing.assert_close(actual, expected)
    dy = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, dy) for y in (actual, expected)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fullgraph", [False, True])
def test_compile_matches_eager_under_inference_mode(dtype, fullgraph):
    ops, x = fastact.torch if fullgraph else fastact, torch.randn(5).to(dtype)
    compiled = torch.compile(lambda x: ops.gelu(x * 2), backend="aot_eager", fullgraph=fullgraph)
    with torch.inference_mode():
        assert torch.equal(compiled(x), fastact.gelu(x * 2))


def test_compile_succeeds_before_any_eager_call():
    run_python("""
        import fastact, torch
        x = torch.tensor([-1.0, 2.0])
        assert torch.compile(lambda x: fastact.relu(x * 2), backend="eager")(x).tolist() == [0, 4]
    """)


@pytest.mark.parametrize("dims", [(0, None), (None, 1), (2, 0)], ids=str)
def test_vmap_matches_reference(dims):
    inputs = [
        value if dim is None else torch.stack([value, value * 2, -value], dim)
        for value, dim in zip(make_inputs(requires_grad=True), dims, strict=True)
    ]
    actual, expected = (
        torch.vmap(f, dims)(*inputs) for f in (Block(fastact), compute_reference_block)
    )
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), inputs) for y in (actual, expected)))


def test_vmap_supports_functions_with_two_results():
    x = torch.randn(3, 4)
    for call in (
        lambda x: fastact.swiglu.backward(x, 2, x),
        lambda x: fastact.logsumexp(x, -1, b=x, return_sign=True),
    ):
        torch.testing.assert_close(torch.vmap(call)(x), call(x))


@pytest.mark.parametrize("name", ["relu", "softmax"])
def test_vmap_supports_empty_batch_in_place_call_and_backward(name):
    function, x = getattr(fastact, name), torch.randn(3, 4, requires_grad=True)
    assert torch.vmap(function)(x[:0]).shape == (0, 4)
    y, dys = function(x), torch.randn(5, 3, 4)

    def compute_gradient(dy):
        return torch.autograd.grad(y, x, dy, retain_graph=True)[0]

    def apply_in_place(row):
        row_copy = row * 1
        return function(row_copy, out=row_copy)

    expected = torch.stack([compute_gradient(dy) for dy in dys])
    torch.testing.assert_close(torch.vmap(compute_gradient)(dys), expected)
    torch.testing.assert_close(
        torch.autograd.grad(torch.vmap(apply_in_place)(x), x, dys[0])[0], expected[0]
    )


@pytest.mark.parametrize("function", [fastact.softmax, fastact.glu])
def test_axis_accepts_numpy_integer_and_rejects_bool(function):
    x = torch.randn(2, 4, requires_grad=True)
    assert torch.equal(function(x, np.int64(0)), function(x.detach(), 0))
    with pytest.raises(TypeError, match="axis"):
        function(x, True)


def test_forward_mode_raises_instead_of_dropping_a_tangent():
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(1), torch.ones(1))
        assert fastact.relu(torch.ones(1)).item() == 1
        with pytest.raises(NotImplementedError, match="forward mode"):
            dual + fastact.relu(dual)
        with pytest.raises(NotImplementedError, match="forward mode"):
            fastact.relu(torch.ones(1), bias=dual)
        fastact.relu(torch.ones(1), out=dual)
        assert forward_ad.unpack_dual(dual).tangent.item() == 0


def test_tensor_that_pytorch_cannot_track_raises():
    x, eps = torch.ones(2), torch.tensor(0.5)
    calls = [
        lambda x, eps: fastact.rms_norm(x, eps=eps),
        lambda x, eps: fastact.relu(x, bias=[[eps, eps]]),
    ]
    for call in calls:
        with pytest.raises(TypeError, match="records or traces"):
            call(x.clone().requires_grad_(), eps.clone().requires_grad_())
        with pytest.raises(TypeError, match="records or traces"):
            make_fx(call)(x, eps)
        with forward_ad.dual_level(), pytest.raises(TypeError, match="records or traces"):
            call(x, forward_ad.make_dual(eps, eps))
        with pytest.raises((TypeError, ValueError, RuntimeError), match="grad"):
            call(x, eps.clone().requires_grad_())


def test_fullgraph_compile_supports_outputs_and_varying_axis():
    def call(x, axis, out, sum_out):
        return fastact.torch.rms_norm(x, axis=axis, residual=x, out=out, sum_out=sum_out)

    compiled, x = torch.compile(call, backend="aot_eager", fullgraph=True), torch.randn(2, 4, 6)
    for axis in range(3):
        out, sum_out = torch.zeros_like(x), torch.zeros_like(x)
        compiled(x, axis, out, sum_out)
        assert torch.equal(out, fastact.rms_norm(x + x, axis=axis))
        assert torch.equal(sum_out, x + x)


def test_backward_accepts_batched_and_sparse_gradients():
    x = torch.randn(3, 2, requires_grad=True)
    jacobian = torch.autograd.functional.jacobian
    torch.testing.assert_close(
        jacobian(fastact.silu, x, vectorize=True), jacobian(functional.silu, x)
    )
    functional.embedding(torch.tensor([1]), fastact.silu(x), sparse=True).sum().backward()
    assert torch.equal(x.grad, fastact.silu.grad(x.detach()) * torch.tensor([[0], [1], [0]]))


def test_view_outputs_under_autograd_check_overlap_and_propagate_gradients():
    x, base = torch.tensor([-1.0, 2.0, -3.0], requires_grad=True), torch.zeros(4)
    with pytest.raises(ValueError, match="overlap"):
        fastact.rms_norm(x, residual=x, sum_out=base[:3], out=base[1:])
    h = x * 2
    fastact.relu(h[:2], out=h[:2])
    assert torch.autograd.grad(h.sum(), x)[0].tolist() == [0, 2, 2]


def test_torch_func_grad_raises_not_implemented_error():
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(fastact.silu)(torch.tensor(0.5))


def test_second_derivatives_raise():
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.functional.hessian(fastact.mish, torch.tensor(0.5))


@pytest.mark.parametrize("function", [fastact.mish, fastact.softmax, fastact.rms_norm])
def test_in_place_gradient_matches_out_of_place_gradient(function):
    x, dy = torch.randn(2, 5, requires_grad=True), torch.randn(2, 5)
    h = x * 2
    assert function(h, out=h) is h
    expected = torch.autograd.grad(function(x * 2), x, dy)
    torch.testing.assert_close(torch.autograd.grad(h, x, dy), expected)


def test_overwritten_out_passes_no_gradient_to_its_previous_inputs():
    x = torch.ones(3, requires_grad=True)
    h = x * 2
    fastact.relu(torch.ones(3), out=h)
    assert torch.autograd.grad((h + x).sum(), x)[0].tolist() == [1, 1, 1]


def test_invalid_out_is_not_written_under_autograd():
    x, out = torch.ones(3, requires_grad=True), torch.zeros(2)
    with pytest.raises(ValueError, match="shape"):
        fastact.silu(x, out=out)
    assert not out.any()


def test_float32_bias_gradient_is_not_rounded_to_input_dtype():
    x, bias = torch.ones(1001, 2).bfloat16(), torch.zeros(2, requires_grad=True)
    fastact.relu(x, bias=bias).sum().backward()
    assert bias.grad.tolist() == [1001, 1001]
