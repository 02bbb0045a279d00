"""Compares every patched module with its original. Only speed and rounding may differ."""

import contextlib
import copy
import functools
import inspect
import math
import pickle
import pkgutil
import re
import sys
import tracemalloc

import numpy as np
import pytest

import fastact

torch = pytest.importorskip("torch")
nn = torch.nn

from torch.nn.utils import parametrize  # noqa: E402

from fastact.torch._modules import REPLACEMENTS  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

WIDTH = 64
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
ARGUMENTS = {"CELU": [0.7], "ELU": [1.3], "Softplus": [1.7], "Softmax": [-1], "LogSoftmax": [0]}
NN, TRANSFORMERS = "torch.nn.modules.activation.", "transformers.activations."
TIMM = "timm.layers.activations."
RMS_NORM = "torch.nn.modules.normalization.RMSNorm"
LLAMA_NORM = "transformers.models.llama.modeling_llama.LlamaRMSNorm"
NORMS = [path for path in REPLACEMENTS if "Norm" in path]
INPLACE_PATHS = [
    *(NN + name for name in ("CELU", "ELU", "Mish", "SELU", "SiLU")),
    *(TIMM + name for name in ("HardMish", "Sigmoid", "Swish")),
]
RECORDED_INPLACE_PATHS = [
    p for p in INPLACE_PATHS if REPLACEMENTS[p].min_numel_with_grad < math.inf
]
# The path of a class and its constructor's keywords.
VARIANTS = [
    *((path, {}) for path in REPLACEMENTS),
    *((path, {"inplace": True}) for path in INPLACE_PATHS),
    (NN + "GELU", {"approximate": "tanh"}),
    (RMS_NORM, {"elementwise_affine": False, "eps": 0.5}),
    (TRANSFORMERS + "GELUActivation", {"use_gelu_python": True}),
    (TRANSFORMERS + "GELUTanh", {"use_gelu_tanh_python": True}),
]


def format_id(value):
    if isinstance(value, dict):
        return ",".join(value) or "default"
    return f"{value.partition('.')[0]}.{value.rpartition('.')[2]}" if "." in str(value) else None


for_each_variant = pytest.mark.parametrize(("path", "keywords"), VARIANTS, ids=format_id)
for_each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def for_each_path(paths):
    return pytest.mark.parametrize("path", paths, ids=format_id)


def make_modules(path, dtype=torch.float32, **keywords):
    """Returns the patched module and the original."""
    pytest.importorskip(path.partition(".")[0])
    arguments = [WIDTH] if path in NORMS else ARGUMENTS.get(path.rpartition(".")[2], [])
    original = pkgutil.resolve_name(path)(*arguments, **keywords)
    for parameter in original.parameters():
        nn.init.normal_(parameter, generator=torch.Generator().manual_seed(0))
    return fastact.torch.patch(copy.deepcopy(original.to(dtype))), original


@functools.cache
def get_normal_values(seed):
    values = 2 * torch.randn(2**19, generator=torch.Generator().manual_seed(seed))
    values[:3] = torch.tensor([0.0, -2.0, 2.0])  # the non-differentiable points
    return values


def make_input(numel, dtype=torch.float32, seed=0):
    return get_normal_values(seed)[:numel].to(dtype, copy=True).view(-1, WIDTH).clone()


def get_threshold(path, is_grad_required):
    """The minimum element count, a multiple of WIDTH, at which fastact runs. For a module that
    never uses fastact under autograd, this is the inference threshold."""
    replacement = REPLACEMENTS[path]
    if is_grad_required and replacement.min_numel_with_grad < math.inf:
        return replacement.min_numel_with_grad
    return max(replacement.min_numel, 4 * WIDTH)


def call_module(module, x):
    """Returns the result, and whether the module computed it without the original forward."""
    paths = (f"{cls.__module__}.{cls.__qualname__}" for cls in type(module).__mro__)
    original = pkgutil.resolve_name(next(path for path in paths if path in REPLACEMENTS))
    original_code, called = original.forward.__code__, set()
    previous = sys.getprofile()
    sys.setprofile(lambda frame, event, argument: called.add(frame.f_code))
    try:
        y = module(x)
    finally:
        sys.setprofile(previous)
    return y, original_code not in called


def assert_equal_up_to_rounding(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.requires_grad == expected.requires_grad
    # Llama's norm computes in float32 for any input. Sums need an absolute tolerance.
    tolerance = max(4 * torch.finfo(expected.dtype).eps, 2e-5)
    actual, expected = actual.detach().float(), expected.detach().float()
    scale = expected.square().mean().sqrt().item() if expected.numel() else 0
    if not ((actual - expected).abs() <= tolerance * (expected.abs() + 2 * scale)).all():
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=2 * tolerance * scale)


def assert_all_equal_up_to_rounding(actual, expected):
    for pair in zip(actual, expected, strict=True):
        assert_equal_up_to_rounding(*pair)


def get_saved_storages(*outputs):
    """The size in bytes, by address, of each storage that the graph saves. Saved-tensor hooks would
    make a patched module fall back, so this reads the nodes."""
    storages, nodes, visited = {}, [y.grad_fn for y in outputs], set()
    while nodes:
        if (node := nodes.pop()) is None or node in visited:
            continue
        visited.add(node)
        nodes += [next_node for next_node, _ in node.next_functions]
        attributes = [getattr(node, name) for name in dir(node) if name.startswith("_saved_")]
        for value in [*attributes, *getattr(node, "saved_tensors", ())]:
            if isinstance(value, torch.Tensor) and value.ndim:  # not a boxed Python number
                storages[value.untyped_storage().data_ptr()] = value.untyped_storage().nbytes()
    return storages


class TrainingStep:
    """One forward pass, and what it saves for the backward pass."""

    def __init__(self, module, values, x_requires_grad):
        leaf = values.detach().requires_grad_(x_requires_grad)
        self.leaves = [t for t in (leaf, *module.parameters()) if t.requires_grad]
        x = leaf.clone()
        self.y, self.used_fastact = call_module(module, x)
        self.result, self.input_after_call = self.y.detach().clone(), x.detach().clone()
        self.tensors = {"x": x, "y": self.y} | dict(module.named_parameters())
        storages = get_saved_storages(self.y)
        addresses = {name: t.untyped_storage().data_ptr() for name, t in self.tensors.items()}
        self.saved_names = {name for name, address in addresses.items() if address in storages}
        self.private_bytes = sum(n for a, n in storages.items() if a not in addresses.values())

    def compute_gradients(self, overwritten_names):
        dy = make_input(self.y.numel(), self.y.dtype, seed=1)
        with torch.no_grad():
            for name in overwritten_names:
                self.tensors[name].fill_(7)
        return torch.autograd.grad(self.y, self.leaves, dy)


def compare_training(modules, values, x_requires_grad=True):
    """Overwrites every tensor that the original does not save before the backward pass. Returns
    whether fastact ran."""
    actual, expected = (TrainingStep(module, values, x_requires_grad) for module in modules)
    assert actual.saved_names <= expected.saved_names
    assert actual.private_bytes <= expected.private_bytes
    assert (actual.y is actual.tensors["x"]) == (expected.y is expected.tensors["x"])
    assert_equal_up_to_rounding(actual.result, expected.result)
    assert_equal_up_to_rounding(actual.input_after_call, expected.input_after_call)
    unsaved_names = expected.tensors.keys() - expected.saved_names
    gradients = (step.compute_gradients(unsaved_names) for step in (actual, expected))
    assert_all_equal_up_to_rounding(*gradients)
    return actual.used_fastact


def compare_inference(modules, make_x, context=torch.no_grad):
    """Returns whether fastact ran."""
    with context():
        inputs = make_x(), make_x()
        (actual, used_fastact), (expected, _) = map(call_module, modules, inputs, strict=True)
    assert_equal_up_to_rounding(actual, expected)
    assert_equal_up_to_rounding(*inputs)
    assert (actual is inputs[0]) == (expected is inputs[1])
    assert actual.stride() == expected.stride() or not expected.numel()
    assert actual.is_inference() == expected.is_inference()
    return used_fastact


@for_each_variant
@for_each_dtype
def test_inference_matches_original(path, keywords, dtype):
    modules, numel = (
        make_modules(path, dtype, **keywords),
        get_threshold(path, is_grad_required=False),
    )
    for context in (torch.no_grad, torch.inference_mode, functools.partial(torch.autocast, "cpu")):
        for module in modules:
            module.requires_grad_(context in (torch.no_grad, torch.inference_mode))
        assert compare_inference(modules, lambda: make_input(numel, dtype), context)
    used_fastact = compare_inference(modules, lambda: make_input(numel - WIDTH, dtype))
    assert used_fastact == (REPLACEMENTS[path].min_numel == 0)


@for_each_variant
@for_each_dtype
def test_training_matches_original(path, keywords, dtype):
    modules, numel = (
        make_modules(path, dtype, **keywords),
        get_threshold(path, is_grad_required=True),
    )
    saves_smaller_copy = ".models." in path and dtype is torch.float64
    should_use_fastact = (
        REPLACEMENTS[path].min_numel_with_grad < math.inf and not saves_smaller_copy
    )
    assert compare_training(modules, make_input(numel, dtype)) == should_use_fastact
    if dtype is torch.float32:
        assert not compare_training(modules, make_input(numel - WIDTH))


@for_each_path(NORMS)
@for_each_dtype
@pytest.mark.parametrize("trainable", ["x", "weight"])
def test_norm_with_one_trainable_operand_matches_original(path, dtype, trainable):
    modules, numel = make_modules(path, dtype), get_threshold(path, is_grad_required=True)
    for module in modules:
        module.requires_grad_(trainable == "weight")
    saves_smaller_copy = ".models." in path and dtype is torch.float64 and trainable == "x"
    used_fastact = compare_training(modules, make_input(numel, dtype), trainable == "x")
    assert used_fastact != saves_smaller_copy
    assert not compare_training(modules, make_input(WIDTH, dtype), trainable == "x")


@for_each_variant
def test_copies_and_pickles_match_original(path, keywords):
    patched, original = make_modules(path, **keywords)
    numel = get_threshold(path, is_grad_required=False)
    for clone in (copy.copy(patched), copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert type(clone) is type(patched)
        assert compare_inference((clone, original), lambda: make_input(numel))
    for protocol in (2, pickle.HIGHEST_PROTOCOL):
        assert pickle.loads(pickle.dumps(type(patched), protocol)) is type(patched)


LAYOUTS = {
    "transposed": lambda x: x.T.contiguous().T,
    "sliced": lambda x: torch.cat([x, x], 1)[:, ::2],
    "channels last": lambda x: x.view(1, 2, -1, WIDTH).to(memory_format=torch.channels_last),
    "empty": lambda x: x[:0],
    "65 dimensions": lambda x: x.view(*[1] * 63, -1, WIDTH),
}


@for_each_path([NN + "Mish", NN + "LogSigmoid", NN + "Softmax", TIMM + "Mish"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_matches_original(path, layout):
    numel = get_threshold(path, is_grad_required=False)
    patched, original = make_modules(path)
    x = LAYOUTS[layout](make_input(numel))
    actual, expected = patched(x), original(x)
    assert actual.stride() == expected.stride() or layout == "empty"
    assert_equal_up_to_rounding(actual.flatten(), expected.flatten())


# Saved tensors


def refill_numpy_buffer(module, values):
    buffer = values.numpy().copy()
    y = module(torch.from_numpy(buffer))
    buffer[:] = np.float32(7)  # increments no version counter
    return y


def add_residual_inplace(module, values):
    hidden = values.clone()
    hidden += module(hidden)
    return hidden


def add_recorded_residual_inplace(module, values):
    return add_residual_inplace(module, values.detach().requires_grad_())


def pass_inference_tensor(module, values):
    with torch.inference_mode():
        x = values.clone()
    return module(x)


@for_each_path([RMS_NORM, LLAMA_NORM])
@pytest.mark.parametrize(
    "run_forward",
    [
        refill_numpy_buffer,
        add_residual_inplace,
        add_recorded_residual_inplace,
        pass_inference_tensor,
    ],
)
def test_weight_gradient_does_not_read_input(path, run_forward):
    values = make_input(get_threshold(path, is_grad_required=True))
    gradients = [
        torch.autograd.grad(run_forward(module, values).sum(), module.weight)
        for module in make_modules(path)
    ]
    assert_all_equal_up_to_rounding(*gradients)


@pytest.mark.parametrize(
    ("path", "dtype"), [(TIMM + "HardMish", torch.float32), (RMS_NORM, torch.bfloat16)], ids=str
)
def test_input_gradient_survives_inplace_residual(path, dtype):
    x = make_input(get_threshold(path, is_grad_required=True), dtype).requires_grad_()
    gradients = [
        torch.autograd.grad(add_residual_inplace(module, x).sum(), x)
        for module in make_modules(path, dtype)
    ]
    assert_all_equal_up_to_rounding(*gradients)


# In-place modules


def test_inplace_elu_layers_save_only_their_outputs():
    def count_saved_bytes(activation):
        layers = [layer for _ in range(8) for layer in (nn.Linear(WIDTH, WIDTH), activation)]
        return sum(get_saved_storages(nn.Sequential(*layers)(make_input(2**19))).values())

    actual, expected = map(count_saved_bytes, make_modules(NN + "ELU", inplace=True))
    assert actual == expected


def count_allocated_bytes(module, x):
    """tracemalloc sees fastact's allocations, and the profiler sees PyTorch's."""
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        tracemalloc.start()
        try:
            module(x)
            numpy_bytes = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    return numpy_bytes + sum(max(e.self_cpu_memory_usage, 0) for e in profiler.function_events)


@for_each_path(RECORDED_INPLACE_PATHS)
def test_inplace_module_allocates_no_more_than_original(path):
    x = make_input(get_threshold(path, is_grad_required=True)).requires_grad_()
    modules = make_modules(path, inplace=True)
    modules[0](x.clone())  # so that no import is counted
    actual, expected = (count_allocated_bytes(module, x.clone()) for module in modules)
    assert actual < expected + x.nbytes / 8


@for_each_path(RECORDED_INPLACE_PATHS)
def test_inplace_module_on_view_keeps_gradient_of_base(path):
    values, results = make_input(get_threshold(path, is_grad_required=True)).requires_grad_(), []
    for module in make_modules(path, inplace=True):
        base = torch.cat([values, values], 1)
        _, used_fastact = call_module(module, base[:, :WIDTH])
        assert used_fastact == repr(module).startswith("fastact.")
        results.append([base, *torch.autograd.grad(base.square().sum(), values)])
    assert_all_equal_up_to_rounding(*results)


@for_each_path(RECORDED_INPLACE_PATHS)
def test_inplace_module_rejects_leaf_without_modifying_it(path):
    values = make_input(get_threshold(path, is_grad_required=True))
    leaf = values.clone().requires_grad_()
    with pytest.raises(RuntimeError, match="leaf Variable"):
        make_modules(path, inplace=True)[0](leaf)
    assert torch.equal(leaf, values)


def test_inplace_mish_raises_instead_of_dropping_second_derivative():
    x = make_input(get_threshold(NN + "Mish", is_grad_required=True)).requires_grad_()
    y = make_modules(NN + "Mish", inplace=True)[0](x.clone())
    with pytest.raises((RuntimeError, ValueError), match="second derivative"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


# What the original forward reads


@for_each_path(REPLACEMENTS)
def test_inplace_attribute_is_read_only_if_original_reads_it(path):
    modules, numel = make_modules(path), get_threshold(path, is_grad_required=False)
    for module in modules:
        module.inplace = True
    assert compare_inference(modules, lambda: make_input(numel))


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        (TRANSFORMERS + "GELUActivation", "act", torch.relu),
        (TRANSFORMERS + "GELUActivation", "act", nn.Tanh().forward),
        (TRANSFORMERS + "GELUTanh", "act", functools.partial(nn.functional.gelu)),
        (TRANSFORMERS + "MishActivation", "act", nn.Tanh()),
        (TRANSFORMERS + "AccurateGELUActivation", "precomputed_constant", 0.5),
        (NN + "Mish", "forward", torch.relu),
        (NN + "ELU", "alpha", torch.tensor(0.5)),
        (NN + "Softplus", "threshold", 1),
        (RMS_NORM, "eps", -1e-3),
        (LLAMA_NORM, "variance_epsilon", torch.ones(WIDTH)),
        (LLAMA_NORM, "weight", nn.Parameter(torch.ones(2, 1, WIDTH))),
        (LLAMA_NORM, "weight", nn.Parameter(torch.ones(WIDTH, dtype=torch.float64))),
    ],
    ids=lambda value: value.rpartition(".")[2] if isinstance(value, str) else type(value).__name__,
)
def test_changed_attribute_is_honored(path, name, value):
    modules = make_modules(path)
    for module in modules:
        setattr(module, name, value)
    compare_inference(modules, lambda: make_input(get_threshold(path, is_grad_required=False)))


@for_each_path(REPLACEMENTS)
def test_monkeypatched_function_is_honored(path, monkeypatch):
    """Replaces the forward, and then each function that it calls by name, with a wrapper."""
    modules, numel = make_modules(path), get_threshold(path, is_grad_required=False)
    forward = type(modules[1]).forward
    owners = {"torch.": torch, "F.": nn.functional, "nn.functional.": nn.functional}
    owners[""] = sys.modules[forward.__module__]
    calls = re.findall(r"(?<![\w.])([\w.]+\.)?(\w+)\(", inspect.getsource(forward))
    bindings = [(owners[prefix], name) for prefix, name in calls if prefix in owners]
    for owner, name in [(type(modules[1]), "forward"), *bindings]:
        if name in vars(owner):
            with monkeypatch.context() as context:
                context.setattr(owner, name, make_shifted(getattr(owner, name)))
                compare_inference(modules, lambda: make_input(numel))
    assert compare_inference(modules, lambda: make_input(numel))


def make_shifted(function):
    @functools.wraps(function)
    def call_and_shift(*args, **kwargs):
        return function(*args, **kwargs) + 1

    return call_and_shift


@for_each_path([RMS_NORM, LLAMA_NORM])
@pytest.mark.parametrize("context", [torch.no_grad, contextlib.nullcontext])
def test_parametrized_weight_is_computed_as_often_as_in_original(path, context):
    class CallCounter(nn.Module):
        call_count = 0

        def forward(self, weight):
            self.call_count += 1
            return weight * self.call_count

    modules = make_modules(path)
    for module in modules:
        parametrize.register_parametrization(module, "weight", CallCounter())
    for numel in (WIDTH, 2**18):
        for layout in (torch.clone, LAYOUTS["transposed"]):
            x = layout(make_input(numel))
            compare_inference(modules, x.clone, context)


def test_tensor_subclass_weight_is_honored():
    class TensorSubclass(torch.Tensor):
        pass

    for module in make_modules(RMS_NORM):
        del module.weight
        module.weight = torch.ones(WIDTH).as_subclass(TensorSubclass)
        assert type(module(make_input(WIDTH))) is TensorSubclass


def test_unsupported_input_reaches_original():
    assert fastact.torch.patch(nn.Mish())(make_input(4096).to("meta")).is_meta
    with pytest.raises(RuntimeError, match="shape"):
        fastact.torch.patch(nn.RMSNorm(1))(make_input(4096))
