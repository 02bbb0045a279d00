"""Differential tests: fastact against PyTorch's functions, for each tensor variant and mode."""

import contextlib
import itertools
import sys
from operator import attrgetter

import numpy as np
import pytest

import fastact
from fastact._specs import SPECS
from tests.operands import make_operands
from tests.support import BFLOAT16, run_python

torch = pytest.importorskip("torch")
functional = torch.nn.functional

from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.overrides import TorchFunctionMode  # noqa: E402
from torch.testing._internal.two_tensor import TwoTensor  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402


class TrivialSubclass(torch.Tensor):
    pass


class LabeledTensor(torch.Tensor):
    """Propagates an attribute by overriding __torch_function__."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if isinstance(result, cls) and hasattr(args[0], "label"):
            result.label = args[0].label
        return result


class RejectingTensor(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return NotImplemented


def make_labeled_tensor(x):
    x = x.as_subclass(LabeledTensor)
    x.label = "logits"
    return x


def make_inference_tensor(x):
    with torch.inference_mode():
        return x.clone()


def make_channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def make_input():
    return torch.linspace(-3, 3, 2 * 4 * 6 * 8).reshape(2, 4, 6, 8)


@contextlib.contextmanager
def use_default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": make_channels_last,
    "channels last, one row": lambda x: make_channels_last(x[:, :, :1].clone()),
    "channels last, sliced": lambda x: make_channels_last(x)[:, :, ::2],
    "channels last, expanded": lambda x: make_channels_last(x)[:1].expand(3, -1, -1, -1),
    "permuted": lambda x: x.permute(2, 0, 3, 1),
    "sliced": lambda x: x[1:, :, ::2, 2:],
    "expanded": lambda x: x[:, :1].expand(-1, 4, -1, -1),
}
TENSOR_VARIANTS = {
    **LAYOUTS,
    **{
        name: lambda x, name=name: x.abs().to(getattr(torch, name))
        for name in ["float64", "float16", "bfloat16", "bool", "uint8", "int32", "int64"]
    },
    "rank 0": lambda x: x[0, 0, 0, 0],
    "rank 0, integer": lambda x: torch.tensor(2),
    "empty": lambda x: x[:0],
    "requires grad": lambda x: x.requires_grad_(),
    "parameter": torch.nn.Parameter,
    "inference": make_inference_tensor,
    "negated view": lambda x: torch.complex(x, x).conj().imag,
    "ZeroTensor": lambda x: torch._efficientzerotensor(x.shape),
    "sliced ZeroTensor": lambda x: torch._efficientzerotensor(x.shape)[1:, 1:],
    "copy on write": torch._lazy_clone,
    "from NumPy": lambda x: torch.from_numpy(x.numpy()),
    "subclass": lambda x: x.as_subclass(TrivialSubclass),
    "subclass, requires grad": lambda x: x.requires_grad_().as_subclass(TrivialSubclass),
    "labeled subclass": make_labeled_tensor,
    "rejecting subclass": lambda x: x.as_subclass(RejectingTensor),
    "wrapper subclass": lambda x: TwoTensor(x, x * 2),
}
MODES = {
    "default": contextlib.nullcontext,
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "default float64": lambda: use_default_dtype(torch.float64),
    "default device": lambda: torch.device("meta"),
    "function mode": type("PassThrough", (TorchFunctionMode,), {
        "__torch_function__": lambda self, f, types, args=(), kwargs=None: f(*args, **kwargs or {})
    }),
    "dispatch mode": lambda: FlopCounterMode(display=False),
}  # fmt: skip


def describe_tensor(tensor):
    """The metadata of `tensor`, without its values."""
    return {
        "type": type(tensor),
        "dtype": tensor.dtype,
        "device": tensor.device,
        "shape": tensor.shape,
        "strides": tensor.stride() if tensor.numel() else None,
        "requires_grad": tensor.requires_grad,
        "is_inference": tensor.is_inference(),
        "label": getattr(tensor, "label", None),
    }


def assert_same_tensor(actual, expected):
    assert describe_tensor(actual) == describe_tensor(expected)
    for part in ("a", "b") if isinstance(actual, TwoTensor) else ["data"]:
        torch.testing.assert_close(getattr(actual, part), getattr(expected, part))


def assert_same_outcome(call, fastact_function, torch_function):
    """Returns whether both succeeded."""
    try:
        expected = call(torch_function)
    except (RuntimeError, TypeError) as error:
        with pytest.raises(type(error)):
            call(fastact_function)
        return False
    assert_same_tensor(call(fastact_function), expected)
    return True


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("variant", TENSOR_VARIANTS)
def test_tanh_matches_torch_for_each_input_variant(variant, mode):
    def call(tanh):
        x = TENSOR_VARIANTS[variant](make_input())
        with MODES[mode]():
            return tanh(x)

    assert assert_same_outcome(call, fastact.tanh, torch.tanh) or variant == "rejecting subclass"


# torch.tanh rejects any `out` that autograd records, whereas fastact acts as an in-place operation.
OUT_VARIANTS = [
    *LAYOUTS, "float64", "float16", "bfloat16", "rank 0", "empty", "parameter", "inference",
    "negated view", "sliced ZeroTensor", "copy on write", "subclass",
]  # fmt: skip


@pytest.mark.parametrize("mode", ["default", "no_grad", "inference", "dispatch mode"])
@pytest.mark.parametrize("variant", OUT_VARIANTS)
def test_tanh_matches_torch_for_each_out_variant(variant, mode):
    def call(tanh):
        outs.append(out := TENSOR_VARIANTS[variant](make_input()))
        x = torch.full(out.shape, 0.5)
        with MODES[mode]():
            assert tanh(x, out=out) is out
        return out

    outs = []
    if not assert_same_outcome(call, fastact.tanh, torch.tanh):
        assert torch.equal(outs[-1], TENSOR_VARIANTS[variant](make_input()))


def make_view_without_grad(x):
    x = x.requires_grad_() * 1
    with torch.no_grad():
        return x[:]


REJECTED_OUTS = {
    "expanded": LAYOUTS["expanded"],
    "inference": make_inference_tensor,
    "leaf": lambda x: x.requires_grad_(),
    "view of a leaf": lambda x: x.requires_grad_()[:],
    "one of several views": lambda x: (torch.stack([x, x]).requires_grad_() * 1).unbind()[0],
    "view created under no_grad": make_view_without_grad,
}


@pytest.mark.parametrize("variant", REJECTED_OUTS)
@pytest.mark.parametrize("rejected_index", [0, 1])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_rejected_output_leaves_both_outputs_unchanged(variant, rejected_index, requires_grad):
    x = torch.ones(2, 4, 6, 8, requires_grad=requires_grad)
    for call in (
        lambda first, second: fastact.rms_norm(x, residual=x, sum_out=first, out=second),
        lambda first, second: fastact.swiglu.backward(x.detach(), 1, 1, out=(first, second)),
    ):
        outs = [make_input(), make_input()]
        outs[rejected_index] = REJECTED_OUTS[variant](make_input())
        before = [out.detach().clone() for out in outs]
        with pytest.raises(RuntimeError):
            call(*outs)
        assert all(map(torch.equal, outs, before, strict=True))


OPERANDS = [
    *(torch.ones(shape, dtype=dtype) for shape in [(), (3,)] for dtype in (
        torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64, torch.bool
    )),
    2.5,
    2,
    np.float64(2.5),
]  # fmt: skip


@pytest.mark.parametrize("mode", ["default", "default float64", "dispatch mode"])
def test_promotion_of_two_operands_matches_torch(mode):
    for gate, up in itertools.product(OPERANDS, repeat=2):
        if torch.is_tensor(gate) or torch.is_tensor(up):
            with MODES[mode]():
                expected = gate * up
                expected = expected if expected.is_floating_point() else expected * 1.0
                assert_same_tensor(fastact.reglu(gate, up), expected)


@pytest.mark.parametrize("mode", ["default", "dispatch mode"])
def test_operand_that_does_not_widen_the_result_is_not_rounded_to_16_bits(mode):
    x, scale = torch.tensor([1e-3, 2e-3], dtype=torch.float16), torch.tensor(1e5)
    with MODES[mode]():
        assert_same_tensor(fastact.reglu(x, scale), x * scale)
        assert_same_tensor(fastact.reglu(x, np.float32(1e5)), x * scale)
        assert_same_tensor(fastact.reglu(x, torch.tensor([100_000] * 2)), x * scale)
        assert fastact.logsumexp(x * 0, b=torch.tensor(0.5e-8)).item() == pytest.approx(
            -18.42, 1e-3
        )


@pytest.mark.parametrize("mode", ["default", "dispatch mode"])
def test_non_tensor_data_promote_as_in_numpy(mode):
    with MODES[mode]():
        result = fastact.softmax(np.array([2**24 + 1, 2**24]), mask=torch.tensor([True, True]))
    assert_same_tensor(result, torch.tensor([1.0, 0.0], dtype=torch.float64).softmax(0))


def test_expanded_operand_is_not_expanded_when_it_is_cast():
    x, up = torch.ones(1000, 1000), torch.ones(1000, dtype=torch.int64).expand(1000, 1000)
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        fastact.swiglu(x, up, out=x)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < x.nbytes / 100


def test_operators_keep_the_dtypes_and_strides_that_exported_graphs_hold():
    ops, x = torch.ops.fastact, make_channels_last(make_input())
    for mode in (contextlib.nullcontext(), FakeTensorMode(allow_non_fake_inputs=True)):
        with mode:
            assert ops.sigmoid(x.int()).dtype == torch.float64
            assert ops.swiglu(x.half(), torch.tensor(2.0)).dtype == torch.float32
            assert ops.prelu_weight_grad(x.half(), x.half(), x[0, 0, 0]).dtype == torch.float16
            assert ops.silu(x).stride() == x.stride()
            assert ops.glu(x, 1).is_contiguous()
            assert ops.swiglu(x[:, :1], x).is_contiguous()


def test_promotion_under_vmap_uses_the_logical_rank():
    x, factor = torch.ones(2, 3, dtype=torch.float16), torch.ones(2)
    assert_same_tensor(torch.vmap(fastact.reglu)(x, factor), torch.vmap(torch.mul)(x, factor))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_memory_format_of_glu_and_broadcast_call_matches_torch(layout, requires_grad):
    x = LAYOUTS[layout](make_input().requires_grad_(requires_grad))
    assert_same_tensor(fastact.glu(x, 1), functional.glu(x, 1))
    assert_same_tensor(fastact.reglu(2.0, x), 2.0 * x)


@pytest.mark.parametrize("qualified_name", SPECS)
def test_eager_traced_and_fake_calls_agree(qualified_name):
    def make_arguments(convert):
        arguments = {argument.name: -1 for argument in SPECS[qualified_name].get_arguments("axes")}
        for argument, values in make_operands(SPECS[qualified_name]):
            tensor = torch.tensor(values)
            is_data = argument.role in ("data", "extra_data")
            arguments[argument.name] = convert(tensor) if is_data else tensor
        return {name: value for name, value in arguments.items() if name != "where"}

    def call(arguments):
        result = attrgetter(qualified_name)(fastact)(**arguments)
        return result[0] if isinstance(result, tuple) else result

    for convert in (lambda x: x.int(), lambda x: x.t().half().contiguous().t()):
        eager = call(arguments := make_arguments(convert))
        with FlopCounterMode(display=False):
            traced = call(arguments)
        with FakeTensorMode(allow_non_fake_inputs=True):
            fake = call(arguments)
        assert (
            describe_tensor(eager)
            == describe_tensor(traced)
            == describe_tensor(fake) | {"type": torch.Tensor}
        )
        torch.testing.assert_close(eager, traced, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: fastact.softmax(x, scale=10**30),
        lambda x: fastact.softmax(x, sink=-(10**30), mask=10**30),
        lambda x: fastact.leaky_relu(x, 10**30),
        lambda x: fastact.swiglu(x, 10**30),
        lambda x: fastact.swiglu(x, np.ones(8, ">f4")),
        lambda x: fastact.swiglu(x, np.ones(8, BFLOAT16)),
        lambda x: fastact.swiglu(x, torch.Size(range(8))),
        lambda x: fastact.rms_norm(x, eps=10**30),
        lambda x: fastact.rms_norm(x, eps=np.float32(0.5)),
        lambda x: fastact.logsumexp(x, out=...),
    ],
)
def test_requires_grad_does_not_restrict_accepted_arguments(call):
    assert_same_tensor(call(make_input().requires_grad_()).detach(), call(make_input()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, np.float64, "float16"], ids=str)
@pytest.mark.parametrize("function", [fastact.softmax, fastact.silu, fastact.glu])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_dtype_accepts_torch_and_numpy_dtypes(function, dtype, requires_grad):
    x = make_input().bfloat16().requires_grad_(requires_grad)
    torch_dtype = dtype if isinstance(dtype, torch.dtype) else getattr(torch, np.dtype(dtype).name)
    assert_same_tensor(function(x, dtype=dtype), function(x.to(torch_dtype)))
    with pytest.raises(TypeError, match="dtype must be"):
        function(x, dtype=torch.int64)


def test_dtype_applies_under_fullgraph_compile_and_with_casting():
    x = make_input().half()
    compiled = torch.compile(
        lambda x: fastact.torch.softmax(x, dtype=torch.float32), backend="eager", fullgraph=True
    )
    assert torch.equal(compiled(x), fastact.softmax(x.float()))
    assert fastact.silu(x, dtype=torch.float32, casting="safe").dtype == torch.float32
    with pytest.raises(TypeError, match="cast"):
        fastact.silu(x.double(), dtype=torch.float32, casting="safe")


@pytest.mark.parametrize("requires_grad", [False, True])
def test_normalized_shape_as_weight_raises_type_error(requires_grad):
    x = make_input().requires_grad_(requires_grad)
    for norm in (fastact.layer_norm, torch.compile(fastact.torch.rms_norm, backend="eager")):
        with pytest.raises(TypeError, match="normalized_shape"):
            norm(x, x.shape[-1:])


@pytest.mark.parametrize("norm", [fastact.layer_norm, fastact.rms_norm])
def test_gradient_of_overflowing_float16_sum_matches_float32(norm):
    def compute_outputs_and_gradients(dtype):
        x = torch.tensor([[4e4, 0, 64], [1, 2, 4]], dtype=dtype, requires_grad=True)
        weight, sum_out = torch.ones(3, requires_grad=True), torch.zeros_like(x)
        y = norm(x, weight, residual=x, sum_out=sum_out)
        gradients = torch.autograd.grad(y, [x, weight], torch.tensor([[9e3, -2e4, 1]] * 2).half())
        return [value.half() for value in (y, sum_out, *gradients)]

    torch.testing.assert_close(
        compute_outputs_and_gradients(torch.float16), compute_outputs_and_gradients(torch.float32)
    )


def test_backward_accepts_a_sliced_zero_tensor():
    a, b = torch.ones(3, requires_grad=True), torch.ones(5, requires_grad=True)
    torch.cat([a, fastact.mish(b)]).sgn().sum().backward()
    assert b.grad.tolist() == [0] * 5


@pytest.mark.parametrize("offset", [0, 3])
@pytest.mark.parametrize("function", [fastact.silu, fastact.softmax])
def test_tensor_with_freed_storage_raises(function, offset):
    freed = torch.ones(8)[offset:]
    freed.untyped_storage().resize_(0)
    for call in (lambda: function(freed), lambda: function(torch.ones(8 - offset), out=freed)):
        with pytest.raises(TypeError, match="storage is not allocated"):
            call()


@pytest.mark.parametrize("requires_grad", [False, True])
def test_too_many_dimensions_raise_value_error(requires_grad):
    with pytest.raises(ValueError, match="65 dimensions"):
        fastact.silu(torch.ones([1] * 65, requires_grad=requires_grad))


@pytest.mark.parametrize("function", [fastact.silu, fastact.softmax])
def test_bfloat16_out_may_have_interleaved_strides(function):
    x = torch.linspace(-2, 2, 6).reshape(3, 2).bfloat16()
    out = torch.zeros(8, dtype=torch.bfloat16).as_strided((3, 2), (2, 3))
    assert torch.equal(function(x, out=out), function(x))


def test_float32_weight_gradient_is_cast_to_bfloat16_out():
    x, out = -torch.ones(4, 2).bfloat16(), torch.zeros(2).bfloat16()
    assert fastact.prelu.weight_grad(x, x, torch.ones(2), out=out).tolist() == [4, 4]


def test_calls_do_not_require_torchscript_internals():
    run_python("""
        import torch, fastact
        del torch._C._is_tracing
        x = torch.ones(2, requires_grad=True)
        fastact.relu(x).sum().backward()
        assert fastact.relu(x.detach()).tolist() == x.grad.tolist() == [1, 1]
    """)


@pytest.mark.parametrize(
    "statement",
    [
        "fastact.relu(torch.ones(2, requires_grad=True))",
        "pickle.loads(b'cfastact.torch._patch\\n_new_patched\\n.')",
    ],
)
def test_first_use_during_a_concurrent_import_does_not_deadlock(statement):
    """The import is suspended, with the package's lock held, until the other thread waits too."""
    run_python(f"""
        import importlib, pickle, re, sys, threading, time
        from concurrent.futures import ThreadPoolExecutor
        import torch, fastact
        fastact.relu(torch.ones(2))
        importing = threading.Event()

        def suspend_import(event, arguments):
            if event == "exec" and re.search("fastact.torch.__init__", str(arguments[0])):
                importing.set()
                time.sleep(0.5)

        sys.addaudithook(suspend_import)
        future = ThreadPoolExecutor().submit(importlib.import_module, "fastact.torch")
        assert importing.wait(60)
        {statement}
        future.result().patch
    """)


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports need Python 3.15")
def test_operators_are_registered_under_lazy_imports():
    run_python("""
        import importlib, sys, torch
        sys.set_lazy_imports_filter(lambda importer, name, fromlist: importer.startswith("fastact"))
        sys.set_lazy_imports("all")
        patch = importlib.import_module("fastact.torch").patch
        x = torch.ones(1 << 16, requires_grad=True)
        assert torch.ops.fastact.relu(x).all()
        y = patch(torch.nn.Mish())(x)
        assert "Fastact" in y.grad_fn.name()
        y.sum().backward()
    """)
