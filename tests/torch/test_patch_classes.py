"""The class of a patched module under pickling, copying, subclassing and graph capture."""

import base64
import copy
import inspect
import io
import pickle
import zlib

import pytest

import fastact
from tests.support import run_python

torch = pytest.importorskip("torch")
nn = torch.nn

from torch.nn.utils import parametrize  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from fastact.torch import patch  # noqa: E402
from fastact.torch._modules import REPLACEMENTS  # noqa: E402
from fastact.torch._patch import get_exported_name  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture
def models():
    torch.manual_seed(0)
    layers = nn.Linear(64, 64), nn.Mish(inplace=True), nn.RMSNorm(64), nn.ReLU(), nn.GELU("tanh")
    original = nn.Sequential(*layers)
    return patch(copy.deepcopy(original)), original


def test_patch_keeps_types_and_state(models):
    patched, original = models
    assert patch(patched) is patched
    assert repr(patched).count("fastact.") == 3
    for actual, expected in zip(patched, original, strict=True):
        assert isinstance(actual, type(expected))
        assert type(actual).__name__ == type(expected).__name__
        assert vars(actual).keys() == vars(expected).keys()
        assert inspect.signature(actual.forward) == inspect.signature(expected.forward)
    torch.testing.assert_close(patched.state_dict(), original.state_dict(), rtol=0, atol=0)


def test_patch_keeps_hooks():
    module, outputs, x = nn.Mish(inplace=True), [], torch.randn(4096)
    module.register_forward_hook(lambda module, inputs, y: outputs.append(y))
    assert patch(module)(x) is x is outputs[0]


def test_patch_skips_subclass():
    class Subclass(nn.Mish):
        pass

    assert type(patch(Subclass())) is Subclass


def test_patch_rejects_non_module():
    with pytest.raises(TypeError, match="not dict"):
        patch({})


def test_exported_names_are_unique():
    assert len(set(map(get_exported_name, REPLACEMENTS))) == len(REPLACEMENTS)


def test_pickles_load_in_new_process(models, tmp_path):
    path, module = tmp_path / "model.pt", patch(nn.Softsign())
    torch.save(models[0], path)
    assert "fastact.torch.patched.torch_Mish" in (  # stored models contain this name
        torch.serialization.get_unsafe_globals_in_checkpoint(path)
    )
    run_python(f"""
        import pickle, pkgutil, sys, torch
        assert pickle.loads({pickle.dumps(module)!r})(torch.ones(1)) == 0.5
        names = torch.serialization.get_unsafe_globals_in_checkpoint({str(path)!r})
        with torch.serialization.safe_globals(list(map(pkgutil.resolve_name, names))):
            assert repr(torch.load({str(path)!r}, weights_only=True)) == {repr(models[0])!r}
        assert not {{"timm", "transformers"}} & sys.modules.keys()
    """)


def test_weights_only_load_accepts_classes_of_model(models):
    patched, file, x = models[0], io.BytesIO(), torch.randn(64, 64)
    torch.save(patched, file)
    with torch.serialization.safe_globals([type(module) for module in patched.modules()]):
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert repr(loaded) == repr(patched)
    assert torch.equal(loaded(x), patched(x))


# pickle.dumps of the patched model that the next test builds, as fastact 0.2.0 wrote it.
COMPRESSED_0_2_0_PICKLE = """
eNrVVV9vG0UQt2MnNk6bpn8oJa2iqkLIFchykzQBXlIKtAgnpsQg+QWt1ue1d+ne7t3tXlxXimQeQhO0qA9ZJB74AHwcPgKv
fAQkJJj1OnFcF8QLQZzubm53ZnZndn6/ucHs9++VMsPLLGmZBLQiRCWU7ZQTVQmk0JgJklhTapA4JUIzzO2Rvf213bNlU9QJ
qJno2kMzjyKc4JBokihQmiJqpZ3OaHAdCSlQBCOmNKxyrEOKaPvcmsuohYPHPZy0UZQQRKV8rKyZDyTnJNBMCjf6NGmThLQ/
ZIF2IexYc2Hs5l3oBTd9FTGFOinnk2pbNwuoI5Mp+6XJWdRjmiLn1z22uPGCBeY93FcowBBfe2Rz6cRmnILXLE9rXrLHRaQ0
1gS1Ib8J91dPK15cewlxidt/Z3F92kKqyR2KaFTxYVWzVWuudDA4BLriMQG11QG15hwSpOcHkPcRLD6FGXBiu9jVzJrcR1tf
gNW+3XEL09lDOrdnaRGe0nNLzw03pxe9uFynV/zXVS+uebHkxQ0vlr246cUtL97w4k0A2izmEcX24eYvI1AXmIg4Dog9SFsm
e8fSt8zyVMxCJiHm7Oko7MLOdqMOU1Ohm7keYV2q4SBG55JqxpWrfUJaKePtMQnAmW6dUgDslUzQ7gooyua891cgcJdYs+iL
1ElkiFp9DZU4svfns5nMYObbEv/9xwe/3fzqp0evVwYz27/m4L0XZ8rNRUgwSqSWwBO068glRZwFg+Z50HCmNSeIiDbDIp45
aDqe635EkGJPiYpze3G+3JyFSUVlouPZ2kwzByMmdDxXyzfzbg0punGhlk9T2LPcLDhjH3KcCYYplB5A4LrhJ0txtrkANu+u
3alWVzfWNlY21qvV2K8bRGmcq+XrOs5/Bqt9GWdeZpvFlXzm+Bpswuse3PAM7g2LUcvU8vu2lt23h8Oqa5g7GH49gy/1r4Jr
8RgnBOhEcUSsi8XkSKQAcT+PEHeJcBJCj+sxRRDudKB/evCtOPBdg5YpFPSDEOp1iiwAouJDoMvnWNCzpUwOgrDmlU4qoKLS
obkAIB41+hOgf1BBAqiR7xKejuIr0+9ug/88jgCET1gI/QUMtEtA1bVtuZxXIWeamAWX2vvjznCWCdJnpugoqJk75EKXQCPU
Q3r+AP3M5YOivqYQ1TcQkwt6zRWqPFEo6BSEqwrnOMR+AH89NBzCGW05+VdNg9ZonT4q08b/nc/rq+9U766sr/0TPp/YTvJ5
xGXH6cHmf8/nXZzAWQZwqJFicDbj/4aDwV0Hg9c0C8MKx/1pun4Mf/Rtps6WrvT+oYtt3fHqbVNoyI4O8ZMz7hhtFtpP/oAr
baVpq/Inlf2KDw==
"""


def test_pickle_from_0_2_0_loads():
    timm_layers = pytest.importorskip("timm.layers.activations")
    activations = pytest.importorskip("transformers.activations")
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    expected = nn.Sequential(
        nn.ELU(0.5, inplace=True),
        nn.RMSNorm(4, eps=0.25),
        activations.GELUTanh(),
        activations.GELUActivation(use_gelu_python=True),
        llama.LlamaRMSNorm(4, eps=0.5),
        timm_layers.HardMish(),
        nn.Softmax(-1),
    )
    weight = torch.tensor([1.0, 2, 3, 4])
    expected.load_state_dict({"1.weight": weight, "4.weight": weight.flip(0)})
    stored = zlib.decompress(base64.b64decode(COMPRESSED_0_2_0_PICKLE))
    assert b"_new_patched" in stored
    actual, x = pickle.loads(stored), torch.linspace(-3, 3, 32).view(8, 4)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(actual(x.clone()), expected(x.clone()))
    assert not any(module.training for module in actual.modules())
    assert list(map(type, actual)) == list(map(type, patch(expected)))


class ShiftedMish(type(patch(nn.Mish()))):
    def forward(self, x):
        return nn.functional.mish(x) + 1


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))]
)
def test_copy_keeps_subclass(duplicate):
    clone = duplicate(ShiftedMish(inplace=True))
    assert type(clone) is ShiftedMish
    assert repr(clone) == "ShiftedMish(inplace=True)"
    assert clone(torch.zeros(1)) == 1


def test_parametrized_module_can_be_copied_and_restored():
    module, x = patch(nn.RMSNorm(64)), torch.randn(4, 64)
    patched_class = type(module)
    parametrize.register_parametrization(module, "weight", nn.Tanh())
    expected = nn.functional.rms_norm(x, [64], torch.ones(64).tanh())
    clone = copy.deepcopy(module)
    assert type(clone) is type(module)
    torch.testing.assert_close(clone(x), expected)
    with pytest.raises(RuntimeError, match="Serialization of parametrized modules"):
        pickle.dumps(module)  # as unpatched
    assert type(parametrize.remove_parametrizations(module, "weight")) is patched_class


CAPTURES = {
    "compile": lambda model, x: torch.compile(model, backend="eager", fullgraph=True),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "vmap": lambda model, x: torch.vmap(model),
}


@pytest.mark.parametrize("capture", CAPTURES)
def test_capture_runs_original_forward(models, capture, monkeypatch):
    def fail_if_called(*args, **kwargs):
        raise AssertionError("fastact ran")

    monkeypatch.setattr(fastact, "gelu", fail_if_called)
    (patched, original), (example, x) = models, torch.randn(2, 2, 64, 64)
    with torch.no_grad():
        with pytest.raises(AssertionError, match="fastact ran"):
            patched(x)
        torch.testing.assert_close(CAPTURES[capture](patched, example)(x), original(x))


def test_fx_graph_matches_original(models):
    assert str(torch.fx.symbolic_trace(models[0]).graph) == str(
        torch.fx.symbolic_trace(models[1]).graph
    )


def test_checkpoint_can_be_recomputed_under_mode():
    def compute_gradient(model):
        x = values.clone().requires_grad_()
        y = checkpoint(model, x, use_reentrant=False).sum()
        with FlopCounterMode(display=False):
            y.backward()
        return x.grad

    values, model = torch.randn(1024, 256), nn.Sequential(nn.Softsign(), nn.Tanh())
    expected = compute_gradient(model)
    torch.testing.assert_close(compute_gradient(fastact.torch.patch(model)), expected)


def test_fx_traces_patched_root_and_non_leaf_modules():
    activations = pytest.importorskip("transformers.activations")
    for original in (nn.Mish(), nn.Sequential(activations.NewGELUActivation())):
        patched = patch(copy.deepcopy(original))
        assert torch.fx.symbolic_trace(patched).code == torch.fx.symbolic_trace(original).code
