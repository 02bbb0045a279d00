"""Shared state under many Python threads. Only a free-threaded build runs them in parallel."""

import sysconfig
import textwrap

import pytest

from tests.support import run_python

PRELUDE = """
import threading
from concurrent.futures import ThreadPoolExecutor
import ml_dtypes, numpy as np, fastact

THREAD_COUNT = 6
barrier = threading.Barrier(THREAD_COUNT, timeout=100)

def run_in_threads(run_task):
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        return list(pool.map(run_task, range(THREAD_COUNT)))
"""


def run_with_prelude(code):
    run_python(PRELUDE + textwrap.dedent(code))


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="has a GIL")
def test_import_does_not_enable_the_gil():
    run_python("import sys, fastact; fastact.ufuncs.silu; assert not sys._is_gil_enabled()")


@pytest.mark.parametrize(("size", "iteration_count"), [(1 << 16, 3000), (1 << 22, 20)])
def test_concurrent_results_do_not_share_memory(size, iteration_count):
    run_with_prelude(f"""
        def run_task(thread_index):
            x = np.full({size}, thread_index, np.float32)
            barrier.wait()
            for _ in range({iteration_count}):
                results = [fastact.relu(x), fastact.identity(x)]
                assert all(y[0] == y[-1] == thread_index for y in results)
        run_in_threads(run_task)
    """)


def test_ufuncs_and_their_loops_are_created_once():
    run_with_prelude("""
        def run_task(thread_index):
            results = []
            for name in ["silu", "gelu_grad", "mish", "tanh", "relu", "selu", "sigmoid", "exp"]:
                barrier.wait()
                results.append(ufunc := getattr(fastact.ufuncs, name))
                for dtype in (np.float32, ml_dtypes.bfloat16, np.float16, float, int):
                    barrier.wait()
                    results.append(ufunc(np.arange(9000).astype(dtype) / 99).tobytes())
                    results.append(ufunc(np.ones(3, dtype)).tobytes())
            return results
        first, *others = run_in_threads(run_task)
        assert all(other == first for other in others)
    """)


def test_changing_thread_count_during_calls_preserves_results():
    run_with_prelude("""
        x = np.linspace(-9, 9, 600_000, dtype=np.float32)
        expected = fastact.softmax(fastact.gelu(x))
        def run_task(thread_index):
            barrier.wait()
            for iteration in range(60):
                fastact.set_num_threads(1 + (thread_index + iteration) % 9)
                assert np.array_equal(fastact.softmax(fastact.gelu(x)), expected)
        run_in_threads(run_task)
    """)
