"""Common call patterns, each compared with the call that it replaces."""

import resource
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import numpy as np
import pytest
from scipy.special import expit

import fastact
from bench.timing import compare_with_baseline
from tools.ulp import Array


def make_normal_array(*shape: int) -> Array:
    return 2 * np.random.default_rng(2).standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    "value", [0.3, np.float32(0.3), np.float64(0.3), [0.3, -1.2, 2.5]], ids=repr
)
def test_scalars_and_lists(benchmark: Any, value: Any) -> None:
    case = f"`sigmoid({value!r})`", "SciPy's `expit`"
    compare_with_baseline(benchmark, *case, partial(fastact.sigmoid, value), partial(expit, value))


@pytest.mark.parametrize("size", [100, 65536])
def test_where_argument(benchmark: Any, size: int) -> None:
    x = make_normal_array(size)
    calls = (
        partial(function, x, out=x.copy(), where=x > 0) for function in (fastact.tanh, np.tanh)
    )
    compare_with_baseline(
        benchmark, f"`tanh` with `where=`, {size:,} elements", "`np.tanh`", *calls
    )


@pytest.mark.parametrize("name", ["logsumexp", "softmax"])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((15000, 2, 2), 1),
        ((4000, 5, 3), 1),
        ((2000, 3, 10), 1),
        ((500, 7, 4, 4), 2),
        ((20000, 3), 1),
    ],
    ids=str,
)
def test_short_axis(benchmark: Any, name: str, shape: tuple[int, ...], axis: int) -> None:
    function, x = fastact.get(name), make_normal_array(*shape)
    transposed = np.moveaxis(x, axis, 0)
    case = f"`{name}(x, {axis})`, shape {shape}", "a transposed copy first"
    compare_with_baseline(
        benchmark, *case, lambda: function(x, axis), lambda: function(transposed.copy(), 0)
    )


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("swish", [1.7]), ("softplus", [1.7]), ("celu", [0.7]), ("delu", [1.3, 2.5, 1.1])],
    ids=str,
)
def test_non_default_parameters(benchmark: Any, name: str, parameters: list[float]) -> None:
    x, baseline_name = make_normal_array(65536), "silu" if name == "swish" else name
    case = (
        f"`{name}(x, {', '.join(map(str, parameters))})`, 65,536 elements",
        f"`{baseline_name}(x)`",
    )
    calls = partial(fastact.get(name), x, *parameters), partial(fastact.get(baseline_name), x)
    compare_with_baseline(benchmark, *case, *calls)


def test_masked_array(benchmark: Any) -> None:
    x = np.ma.masked_greater(make_normal_array(9000, 46), 3)
    case = "`tanh` of a masked array, shape (9000, 46)", "`np.tanh`"
    compare_with_baseline(benchmark, *case, partial(fastact.tanh, x), partial(np.tanh, x))


def test_polars_dataframe(benchmark: Any) -> None:
    pl = pytest.importorskip("polars")
    frame = pl.DataFrame(make_normal_array(9000, 46), orient="row")
    case = "`tanh` of a polars DataFrame, shape (9000, 46)", "polars' `tanh`"
    compare_with_baseline(
        benchmark, *case, partial(fastact.tanh, frame), partial(frame.select, pl.all().tanh())
    )


def count_page_faults(function: Callable[[Array], Array]) -> float:
    x, counts = make_normal_array(3 << 18), []
    for _ in range(20):
        temporaries = [np.ones(mebibytes << 18, np.float32) for mebibytes in (1, 3, 4)]
        del temporaries
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        function(x)
        counts.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    return float(np.mean(counts[1:]))


def test_page_faults(benchmark: Any) -> None:
    def count_in_new_process(function: Callable[[Array], Array]) -> float:
        """Whether malloc returns memory to the OS depends on the process's allocation history."""
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            return pool.submit(count_page_faults, function).result()

    fastact_count = benchmark.pedantic(count_in_new_process, [fastact.tanh])
    counts = {"fastact": fastact_count, "NumPy": count_in_new_process(np.tanh)}
    benchmark.extra_info.update(record_type="faults", counts=counts)
