"""The example models end to end, with fastact, in pure NumPy, and in PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pytest

import fastact
from bench.timing import time_interleaved
from tools.ulp import is_approximately_equal

pytest.importorskip("tokenizers", reason="needs the examples extra")
pytest.importorskip("torch")

import torch

from bench.eager_models import EagerMiniLM, EagerSmolLM
from examples.common import NumPyOps
from examples.minilm import PASSAGES, MiniLM
from examples.smollm import SmolLM


def time_model(
    benchmark: Any, case: str, model: Any, eager_model: Any, run_model: Callable[[Any, Any], Any]
) -> None:
    calls = {
        "fastact": partial(run_model, model, fastact),
        "NumPy": partial(run_model, model, NumPyOps),
        "PyTorch": torch.inference_mode()(lambda: run_model(eager_model, None)),
    }
    fastact_result, *baseline_results = (call() for call in calls.values())
    assert all(is_approximately_equal(result, fastact_result) for result in baseline_results)
    seconds = time_interleaved(benchmark, calls, 4, cooldown_seconds=0.2)
    benchmark.extra_info.update(record_type="model", case=case, seconds=seconds)


def test_minilm(benchmark: Any) -> None:
    model, case = MiniLM(), "MiniLM, 8 × 128 tokens"
    time_model(
        benchmark,
        case,
        model,
        EagerMiniLM(model),
        lambda candidate, ops: candidate.embed_sentences(ops, PASSAGES),
    )


@pytest.mark.parametrize("length", [256, 1024, 0])
def test_smollm(benchmark: Any, length: int) -> None:
    model = SmolLM()
    prompt = model.tokenize("Write a long story about a lighthouse.")
    tokens, cache = (prompt * length)[:length], model.allocate_cache(length)

    def run_model(candidate: SmolLM, ops: Any) -> Any:
        return (
            candidate.compute_next_logits(ops, tokens, cache)
            if length
            else candidate.generate_logits(ops, prompt)
        )

    case = f"{length:,}-token prefill" if length else "32 new tokens"
    time_model(benchmark, f"SmolLM2-135M, {case}", model, EagerSmolLM(model), run_model)
