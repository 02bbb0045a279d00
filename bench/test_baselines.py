"""Compares fastact with each baseline on every benchmark case."""

import os
from functools import partial
from typing import Any

import numpy as np
import pytest

from bench.accuracy import compute_max_error, matches_reference
from bench.baselines import (
    LIBRARIES,
    SKIP_REASONS,
    THREAD_COUNT,
    Implementation,
    allocate_buffer,
    convert_to_array,
)
from bench.cases import BenchmarkCase, get_cases
from bench.timing import time_interleaved
from tools.ulp import is_approximately_equal


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", get_cases(os.environ.get("FASTACT_BENCH_SUITE", "peers")), ids=str)
def test_against_baselines(benchmark: Any, case: BenchmarkCase) -> None:
    operands = case.make_operands()
    x = operands[0]
    implementations: dict[tuple[str, int], Implementation] = {
        (name, i): implementation
        for name, generate_calls in LIBRARIES.items()
        for i, implementation in enumerate(generate_calls(case, operands))
    }
    results = {
        key: convert_to_array(implementation(), x.dtype)
        for key, implementation in implementations.items()
    }
    errors = {key: compute_max_error(case, result) for key, result in results.items()}
    for key, result in results.items():
        assert matches_reference(case, result), f"{key} differs from the reference"
        assert is_approximately_equal(result, results["fastact", 0]), f"{key} differs from fastact"
    del results

    implementations["copy", 0] = partial(np.copyto, allocate_buffer(x, x.shape), x)
    # After a cooldown, each library's threads take several milliseconds to migrate to their cores.
    timing_options: dict[str, Any] = (
        {"cooldown_seconds": 0.2, "round_seconds": 0.04} if THREAD_COUNT > 1 else {}
    )
    seconds = time_interleaved(benchmark, implementations, **timing_options)
    fastest = {key[0]: key for key in sorted(seconds, key=seconds.__getitem__, reverse=True)}
    benchmark.extra_info.update(
        record_type="case",
        group=case.group,
        function=case.label,
        shape=case.shape,
        distribution=case.distribution,
        seconds={name: seconds[key] for name, key in fastest.items()},
        errors={name: errors[key] for name, key in fastest.items() if key in errors},
        skipped=SKIP_REASONS,
    )
