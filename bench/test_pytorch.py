"""Times fastact in PyTorch: single calls, the modules that `patch` replaces, and entire models."""

import copy
import itertools
import math
import pkgutil
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pytest

import fastact
from bench.timing import compare_with_baseline, time_interleaved, time_paired

pytest.importorskip("timm")
pytest.importorskip("transformers")

import timm
import torch
import transformers
from torch.nn import functional

from fastact.torch._modules import REPLACEMENTS

RunModel = Callable[[Any], Any]


@pytest.fixture(params=[1, 2])
def thread_count(request: pytest.FixtureRequest) -> Iterator[int]:
    torch.manual_seed(0)
    previous_count = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(previous_count)


def make_patched_copy(model: Any) -> Any:
    """The copy shares the parameters and buffers, so that both read the same memory."""
    shared = {id(tensor): tensor for tensor in itertools.chain(model.parameters(), model.buffers())}
    return fastact.torch.patch(copy.deepcopy(model, shared))


def compute_gradient(module: Any, x: Any) -> Any:
    return torch.autograd.grad(module(x), x, x)


@pytest.mark.parametrize("thread_count", [1], indirect=True)
@pytest.mark.parametrize("size", [64, 1536, 8192, 2**20])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_tensor(benchmark: Any, thread_count: int, size: int, requires_grad: bool) -> None:
    x = (2 * torch.randn(size)).requires_grad_(requires_grad)
    calls = (
        partial(compute_gradient, function, x) if requires_grad else partial(function, x)
        for function in (fastact.silu, functional.silu)
    )
    case = f"`silu`{' and its backward pass' * requires_grad}, {size:,} elements"
    compare_with_baseline(benchmark, case, "PyTorch", *calls, record_type="tensor")


@pytest.mark.parametrize("thread_count", [2], indirect=True)
@pytest.mark.parametrize("row_count", [256, 1024])
def test_gelu_after_matmul(benchmark: Any, thread_count: int, row_count: int) -> None:
    x, weight = torch.randn(row_count, 384), torch.randn(384, 1536) / math.sqrt(384)
    timings: dict[RunModel, list[float]] = {fastact.gelu: [], functional.gelu: []}

    def run_round() -> None:
        for function, times in timings.items():
            hidden, start = torch.mm(x, weight), time.perf_counter()
            function(hidden)
            times.append(time.perf_counter() - start)

    benchmark.pedantic(run_round, rounds=200)
    case = f"`gelu` right after `torch.mm`, {row_count * 1536:,} elements, two threads"
    seconds = list(map(statistics.median, timings.values()))
    benchmark.extra_info.update(
        record_type="tensor", case=case, baseline="PyTorch", seconds=seconds
    )


@pytest.mark.parametrize("thread_count", [2], indirect=True)
@pytest.mark.parametrize("name", [n for n in REPLACEMENTS if ".models." not in n or "llama" in n])
def test_module(benchmark: Any, thread_count: int, name: str) -> None:
    """Times the smallest size for which the patched module calls fastact, and 1M elements."""
    arguments = [512] if "Norm" in name else [-1] if "oftmax" in name else []
    module, replacement = pkgutil.resolve_name(name)(*arguments), REPLACEMENTS[name]
    sizes = [max(replacement.min_numel, 512), 2**20, replacement.min_numel_with_grad, 2**20]
    calls = {}
    for column, size in enumerate(sizes[: 2 if math.isinf(replacement.min_numel_with_grad) else 4]):
        x = (2 * torch.randn(int(size) // 512, 512)).requires_grad_(column >= 2)
        for candidate_index, candidate in enumerate([make_patched_copy(module), module]):
            calls[column, candidate_index] = (
                partial(compute_gradient, candidate, x)
                if column >= 2
                else partial(torch.no_grad()(candidate), x)
            )
    seconds = time_interleaved(benchmark, calls, round_seconds=0.002)
    ratios = [
        (sizes[column], seconds[column, 1] / seconds[column, 0])
        for column in range(len(calls) // 2)
    ]
    label = f"{name.partition('.')[0]} `{name.rpartition('.')[2]}`"
    benchmark.extra_info.update(record_type="module", case=label, ratios=ratios)


def make_image_model(name: str, **options: Any) -> tuple[Any, RunModel]:
    """The weights are random, so one batch in training mode sets the BatchNorm statistics."""
    model, image = timm.create_model(name, **options), torch.randn(1, 3, 224, 224)
    torch.optim.swa_utils.update_bn([torch.randn(4, 3, 224, 224)], model)
    return model, lambda candidate: candidate(image)


def load_text_model(name: str, *shape: int) -> tuple[Any, RunModel]:
    tokens = torch.randint(1000, 20000, shape)
    model = transformers.AutoModel.from_pretrained(name)
    return model, lambda candidate: candidate(tokens).last_hidden_state


def load_language_model(name: str, length: int) -> tuple[Any, RunModel]:
    tokens = torch.randint(1000, 20000, (1, length))
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, lambda candidate: candidate(tokens, logits_to_keep=1).logits


def load_decoder(name: str) -> tuple[Any, RunModel]:
    model, tokens = load_language_model(name, 1)[0], torch.randint(1000, 20000, (1, 33))
    cache = transformers.DynamicCache(config=model.config)
    with torch.inference_mode():
        model(tokens[:, :-1], cache=cache)

    def decode_token(candidate: Any) -> Any:
        logits = candidate(tokens[:, -1:], cache=cache).logits
        cache.crop(-1)
        return logits

    return model, decode_token


SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS: dict[str, Callable[[], tuple[Any, RunModel]]] = {
    "CSPDarknet-53 with Mish": partial(make_image_model, "cspdarknet53", act_layer="mish"),
    "EfficientNet-B0": partial(make_image_model, "efficientnet_b0"),
    "MobileNetV3": partial(make_image_model, "mobilenetv3_large_100"),
    "distilgpt2, 256 tokens": partial(load_language_model, "distilbert/distilgpt2", 256),
    "MiniLM, 8 × 128 tokens": partial(
        load_text_model, "sentence-transformers/all-MiniLM-L6-v2", 8, 128
    ),
    "SmolLM2-135M, 256 tokens": partial(load_language_model, SMOLLM, 256),
    "SmolLM2-135M, one new token": partial(load_decoder, SMOLLM),
}


@pytest.mark.parametrize("case", MODELS)
def test_model(benchmark: Any, thread_count: int, case: str) -> None:
    model, run_model = MODELS[case]()
    run_patched, run_original = (
        partial(run_model, candidate) for candidate in (make_patched_copy(model.eval()), model)
    )
    with torch.inference_mode():
        expected = run_original()
        assert (run_patched() - expected).abs().max() <= 1e-3 * expected.abs().max()
        seconds = time_paired(benchmark, run_patched, run_original, total_seconds=8)
    benchmark.extra_info.update(
        record_type="patched", case=case, thread_count=thread_count, seconds=seconds
    )
