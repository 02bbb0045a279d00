"""Compares the default thread count with one thread, in isolation and between BLAS calls."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pytest

import fastact
from bench.timing import time_interleaved


def call_with_thread_count(thread_count: int, call: Callable[[], object]) -> None:
    fastact.set_num_threads(thread_count)
    call()


def compare_thread_counts(
    benchmark: Any, case: str, call: Callable[[], object], **options: Any
) -> None:
    default_count = fastact.get_num_threads()
    calls = {
        "default": partial(call_with_thread_count, default_count, call),
        "one": partial(call_with_thread_count, 1, call),
    }
    seconds = time_interleaved(benchmark, calls, **options)
    fastact.set_num_threads(default_count)
    benchmark.extra_info.update(record_type="threads", case=case, seconds=seconds)


@pytest.mark.parametrize("name", ["silu", "sigmoid", "gelu", "softmax"])
@pytest.mark.parametrize("row_count", [128, 2048])
def test_isolated_call(benchmark: Any, name: str, row_count: int) -> None:
    x = 2 * np.random.default_rng(0).standard_normal((row_count, 512), np.float32)
    compare_thread_counts(
        benchmark, f"`{name}`, {x.size:,} elements", partial(fastact.get(name), x)
    )


@pytest.mark.parametrize("name", ["softmax", "logsumexp"])
def test_one_row(benchmark: Any, name: str) -> None:
    x = 2 * np.random.default_rng(0).standard_normal(2**21, np.float32)
    compare_thread_counts(
        benchmark, f"`{name}`, one row of {x.size:,}", partial(fastact.get(name), x)
    )


@pytest.mark.parametrize("row_count", [16, 64, 128, 256, 1024])
def test_between_blas_calls(benchmark: Any, row_count: int) -> None:
    rng = np.random.default_rng(0)
    x, w1, w2 = (
        rng.standard_normal(shape, np.float32)
        for shape in [(row_count, 384), (384, 1536), (1536, 384)]
    )
    w1 /= math.sqrt(384)
    case = f"`gelu(x @ w1) @ w2`, {row_count} rows"
    # Long rounds, so that the time includes occasional stalls of a full scheduler time slice.
    compare_thread_counts(benchmark, case, lambda: fastact.gelu(x @ w1) @ w2, round_seconds=0.2)
