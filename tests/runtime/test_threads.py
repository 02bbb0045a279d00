"""Threads and processes. Code that could hang or crash runs in a subprocess with a timeout."""

import importlib.util
import os
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import fastact
from fastact._runtime import _read_cgroup_quota
from tests.support import (
    assert_bitwise_equal,
    linux_only,
    make_normal_array,
    needs_fork,
    run_python,
    skip_under_sanitizer,
)

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
# The functions that partition one long row among threads.
SEGMENTED_FUNCTIONS = ["softmax", "log_softmax", "logsumexp"]

PRELUDE = '''
import os, sys, threading, time
import numpy as np

x = np.linspace(-9, 9, 2_000_000, dtype=np.float32)

def get_thread_ids():
    return set(os.listdir("/proc/self/task"))

def get_cpu_seconds(thread_id):
    with open(f"/proc/self/task/{thread_id}/schedstat") as file:
        return int(file.read().split()[0]) / 1e9

def assert_silu_correct():
    import fastact
    assert np.allclose(fastact.silu(x)[::997], (x / (1 + np.exp(-x)))[::997], 1e-5)

def get_worker_cpu_seconds():
    return time.process_time() - time.thread_time()

def wait_until(condition, action=lambda: None, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"condition is still false after {timeout} s"
        action()
        time.sleep(0.01)

def assert_threaded(call=None):
    """A worker thread must use CPU time. Its fraction of the work depends on system load."""
    import fastact
    fastact.set_num_threads(2)
    assert_silu_correct()
    deadline, before = time.time() + 60, get_worker_cpu_seconds()
    while get_worker_cpu_seconds() - before < 0.05:
        assert time.time() < deadline, "workers used less than 0.05 s of CPU time in 60 s"
        (call or fastact.mish)(x)

def run_in_forked_child(check):
    if not (pid := os.fork()):
        import signal, traceback
        signal.alarm(90)
        try:
            check()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0
'''


def run_with_prelude(code, **options):
    return run_python(PRELUDE + textwrap.dedent(code), **options)


@skip_under_sanitizer  # another thread may hold a sanitizer lock during the fork
@needs_fork
def test_child_forked_after_a_threaded_call_uses_workers():
    run_with_prelude("""
        assert_threaded()
        run_in_forked_child(lambda: (assert_threaded(), run_in_forked_child(assert_threaded)))
    """)


@needs_torch
@needs_fork
def test_first_import_in_child_forked_after_pytorch_call_uses_workers():
    run_with_prelude("""
        import torch
        torch.set_num_threads(2)
        torch.from_numpy(x).sigmoid()
        assert "fastact" not in sys.modules
        run_in_forked_child(assert_threaded)
    """)


@skip_under_sanitizer  # another thread may hold a sanitizer lock during the fork
@needs_fork
def test_child_forked_during_a_concurrent_call_uses_workers():
    run_with_prelude("""
        import fastact
        fastact.set_num_threads(3)
        def call_in_loop():
            while True:
                fastact.gelu(x)
        threading.Thread(target=call_in_loop, daemon=True).start()
        for _ in range(8):
            time.sleep(0.003)
            run_in_forked_child(assert_threaded)
    """)


def test_concurrent_callers_share_one_thread_pool():
    run_with_prelude("""
        import fastact
        from concurrent.futures import ThreadPoolExecutor
        fastact.set_num_threads(3)
        def call(seed):
            rows = (x[:400_000] + seed).reshape(-1, 500)
            return fastact.softmax(fastact.gelu(rows)).tobytes()
        expected = [call(seed) for seed in range(8)]
        with ThreadPoolExecutor(8) as pool:
            for _ in range(20):
                assert list(pool.map(call, range(8))) == expected
            wait_until(lambda: sys.platform != "linux" or len(get_thread_ids()) <= 1 + 8 + 2)
    """)


@linux_only
def test_import_starts_no_thread():
    run_with_prelude("""
        before = get_thread_ids()
        import fastact
        fastact.silu(x[:1000])
        assert get_thread_ids() == before
    """)


def test_idle_workers_use_no_cpu_time():
    run_with_prelude(
        """
        assert_threaded()
        time.sleep(0.3)
        start = time.process_time()
        time.sleep(0.5)
        # The clock resolution on Windows is 0.016 s.
        assert time.process_time() - start < 0.01 + 0.016 * (os.name == "nt")
    """,
        OMP_WAIT_POLICY="active",
    )


@linux_only
def test_reimport_reuses_the_thread_pool():
    run_with_prelude("""
        from unittest import mock
        before = get_thread_ids()
        for _ in range(3):
            with mock.patch.dict(sys.modules):
                import fastact
                fastact.set_num_threads(2)
                for _ in range(5):
                    assert_silu_correct()
                    time.sleep(0.01)
        assert len(get_thread_ids() - before) == 1
    """)


@pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs two cores"
)
@pytest.mark.parametrize(
    ("first_call", "environment"),
    [
        ("call_pinned()", {}),
        ("thread = threading.Thread(target=call_pinned); thread.start(); thread.join()", {}),
        ("assert_silu_correct()", {"OMP_PROC_BIND": "true"}),
    ],
)
def test_workers_do_not_inherit_affinity_of_a_pinned_caller(first_call, environment):
    run_with_prelude(
        f"""
        allowed_cpus, before = os.sched_getaffinity(0), get_thread_ids()
        import fastact
        def call_pinned():
            os.sched_setaffinity(0, [min(allowed_cpus)])
            assert_silu_correct()
        {first_call}
        (worker,) = get_thread_ids() - before
        wait_until(lambda: os.sched_getaffinity(int(worker)) == allowed_cpus)
        time.sleep(0.5)  # so that a later binding by OpenMP is detected
        assert os.sched_getaffinity(int(worker)) == allowed_cpus
    """,
        OMP_NUM_THREADS="2",
        **environment,
    )


@linux_only
def test_workers_keep_the_initial_process_affinity():
    run_with_prelude("""
        affinity, before = {min(os.sched_getaffinity(0))}, get_thread_ids()
        os.sched_setaffinity(0, affinity)
        assert_threaded()
        workers = get_thread_ids() - before
        assert all(os.sched_getaffinity(int(worker)) == affinity for worker in workers)
    """)


def test_process_exits_cleanly_during_calls():
    completed_process = run_with_prelude(
        """
        import fastact
        fastact.set_num_threads(4)
        def call_in_loop():
            while True:
                fastact.gelu(x)
        threading.Thread(target=call_in_loop, daemon=True).start()
        assert_silu_correct()
        sys.exit(7)
    """,
        check=False,
    )
    assert (completed_process.returncode, completed_process.stderr) == (7, "")


@skip_under_sanitizer
@pytest.mark.parametrize("spare_megabytes", [0.8, 5, 30, 90])
@linux_only
def test_thread_creation_failure_reduces_the_thread_count(spare_megabytes):
    """Each thread's stack needs address space, so RLIMIT_AS fails thread creation even for root."""
    run_with_prelude(
        f"""
        import fastact, resource
        out, expected = np.empty_like(x), np.empty_like(x)
        fastact.set_num_threads(1)
        fastact.silu(x, expected)
        fastact.set_num_threads(200)
        max_threads = 30 if fastact.info()["openmp"] else 100
        used_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used_bytes + int({spare_megabytes} * 2**20), -1))
        for _ in range(30):
            fastact.silu(x, out)
            time.sleep(0.01)
        wait_until(lambda: fastact.get_num_threads() < max_threads, lambda: fastact.silu(x, out))
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
        assert np.array_equal(out, expected)
        assert fastact.get_num_threads() < max_threads
    """,
        OMP_STACKSIZE="8M",
    )


def test_calls_succeed_with_unallocatable_omp_stacksize():
    code = "import fastact\nfor _ in range(20): assert_silu_correct(); time.sleep(0.01)"
    run_with_prelude(code, OMP_STACKSIZE="100000000G", FASTACT_NUM_THREADS="4")


@linux_only
def test_results_are_correct_with_hundreds_of_threads():
    run_with_prelude("""
        import fastact
        before = get_thread_ids()
        fastact.set_num_threads(600)
        rows = np.broadcast_to(x, (12, x.size))
        expected = fastact.relu(x)
        while len(get_thread_ids() - before) < 300:
            assert (fastact.relu(rows) == expected).all()
    """)


def test_calls_succeed_on_a_thread_with_a_small_stack():
    run_with_prelude("""
        import fastact
        def call():
            rows = x[:90_000].reshape(300, 300)
            results.append(fastact.softmax.backward(rows, rows.T, 0, mask=rows > 0).sum())
            results.append(fastact.prelu(rows[:, ::2], rows[0, ::2].astype(float)).sum())
        results = []
        threading.stack_size(128 << 10)
        thread = threading.Thread(target=call)
        thread.start(), thread.join()
        assert len(results) == 2
    """)


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"OMP_NUM_THREADS": "1"}, 1),
        ({"OMP_NUM_THREADS": "5,2"}, 5),
        ({"FASTACT_NUM_THREADS": "3"}, 3),
        ({"FASTACT_NUM_THREADS": "4", "OMP_NUM_THREADS": "1"}, 4),
        ({"FASTACT_NUM_THREADS": "6", "OMP_THREAD_LIMIT": "3"}, 3),
    ],
)
def test_reported_thread_count_matches_running_threads(environment, expected):
    run_with_prelude(
        f"""
        import fastact
        assert fastact.get_num_threads() == fastact.info()["threads"] == {expected}
        for _ in range(30):
            assert_silu_correct()
            time.sleep(0.01)
        wait_until(lambda: sys.platform != "linux" or len(get_thread_ids()) == {expected})
    """,
        **environment,
    )


@linux_only
def test_default_thread_count_follows_affinity_and_cgroup_quota():
    cpu_count = len(os.sched_getaffinity(0))
    run_with_prelude(f"""
        import fastact
        assert fastact.get_num_threads() == {min(cpu_count, _read_cgroup_quota() or cpu_count)}
        allowed_cpus = os.sched_getaffinity(0)
        os.sched_setaffinity(0, [min(allowed_cpus)])
        assert fastact.get_num_threads() == 1
        os.sched_setaffinity(0, allowed_cpus)
        fastact._core.init_threads(1, 0, 0)
        assert fastact.get_num_threads() == 1
    """)


def test_thread_count_is_process_wide_and_limited_by_threadpoolctl(set_threads):
    set_threads(5)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(fastact.get_num_threads).result() == 5
    run_with_prelude(
        """
        import fastact
        from threadpoolctl import threadpool_limits
        for thread_count in (None, 16):
            thread_count and fastact.set_num_threads(thread_count)
            with threadpool_limits(1):
                assert fastact.get_num_threads() == 1
                assert_silu_correct()
        assert sys.platform != "linux" or len(get_thread_ids()) == 1
        assert fastact.get_num_threads() == 16
    """,
        OMP_NUM_THREADS="4",
    )


def test_threadpoolctl_limit_is_thread_local():
    run_with_prelude("""
        from threadpoolctl import threadpool_limits
        from concurrent.futures import ThreadPoolExecutor
        import fastact
        fastact.set_num_threads(7)
        with threadpool_limits(1, "openmp"):
            assert fastact.get_num_threads() == 1
            assert ThreadPoolExecutor().submit(fastact.get_num_threads).result() == 7
    """)


@pytest.mark.parametrize("thread_count", [0, -1, 10**6, 1.5, "2", None, True])
def test_invalid_thread_count_raises_value_error(thread_count):
    with pytest.raises(ValueError, match="thread count"):
        fastact.set_num_threads(thread_count)


@pytest.mark.parametrize("thread_count", ["0", "many"])
def test_invalid_thread_count_in_environment_fails_import(thread_count):
    stderr = run_python("import fastact", check=False, FASTACT_NUM_THREADS=thread_count).stderr
    assert "ValueError: FASTACT_NUM_THREADS" in stderr


@needs_torch
@pytest.mark.parametrize("import_order", ["torch, fastact", "fastact, torch"])
def test_pytorch_thread_count_is_unchanged(import_order):
    run_with_prelude(f"""
        import {import_order}
        default_count = torch.get_num_threads()
        fastact.set_num_threads(1)
        assert_silu_correct()
        assert torch.get_num_threads() == default_count
        torch.set_num_threads(3)
        fastact.set_num_threads(7)
        assert_silu_correct()
        assert torch.get_num_threads() == 3
    """)


def test_results_are_bitwise_independent_of_thread_count(isa, dtype, set_threads):
    x = make_normal_array((301, 1001), dtype, scale=20)
    calls = [
        lambda: fastact.gelu(x, bias=x[0]),
        lambda: fastact.swiglu.backward(x[:, 1::2], x[:, 2::2], x[:, :500]),
        lambda: fastact.softmax(x, causal=True),
        lambda: fastact.log_softmax.backward(x, x, 0),
        lambda: fastact.logsumexp(x, 1),
        lambda: fastact.sparsemax(x, mask=x > -9, scale=0.01),
        lambda: fastact.sparsemax.backward(x, x[::-1], scale=0.01),
        lambda: fastact.prelu.weight_grad(x, x, x[0]),
    ]
    with threadpool_limits(16, "openmp"):
        set_threads(1)
        expected = [call() for call in calls]
        for thread_count in (2, 3, 16):
            set_threads(thread_count)
            for call, result in zip(calls, expected, strict=True):
                assert_bitwise_equal(call(), result)


@pytest.mark.parametrize("name", SEGMENTED_FUNCTIONS)
@pytest.mark.parametrize("shape", [(300_001,), (3, 140_000)])  # at least four float32 segments
def test_long_row_is_bitwise_independent_of_thread_count(isa, dtype, set_threads, name, shape):
    function = fastact.get(name)
    x, dy = make_normal_array(shape, dtype), make_normal_array(shape, dtype, 1)
    mask = np.arange(shape[-1]) > shape[-1] // 3  # masks entire segments
    option_sets = [{}, {"mask": mask, "scale": -0.7}, {"mask": dy, "scale": 30.0}]
    option_sets += [{"sink": 9.0, "causal": True}]
    option_sets += [{"b": abs(dy)}] * (name == "logsumexp")

    def compute_results(thread_count):
        set_threads(thread_count)
        for options in option_sets:
            yield (y := function(x, -1, **options))
            yield function.backward(x, dy if y.shape == shape else 0.5, -1, **options)

    results = [list(compute_results(thread_count)) for thread_count in (1, 2, 5)]
    for expected, *threaded_results in zip(*results, strict=True):
        for actual in threaded_results:
            assert_bitwise_equal(actual, expected)


@pytest.mark.parametrize("name", SEGMENTED_FUNCTIONS)
def test_single_long_row_uses_workers(name):
    run_with_prelude(f"""
        from fastact import {name} as function
        dy = function(x)
        assert_threaded(function)
        assert_threaded(lambda x: function.backward(x, dy))
    """)


@needs_torch
@skip_under_sanitizer
@linux_only
def test_tensor_call_uses_pytorch_pool_except_in_forked_child():
    run_with_prelude(
        """
        import torch, fastact
        torch.set_num_threads(2), fastact.set_num_threads(2)
        tensor = torch.from_numpy(x)
        initial_ids = get_thread_ids()
        tensor.exp()
        before = get_thread_ids()
        results = [f(tensor).numpy() for f in (fastact.gelu, fastact.softmax)]
        assert get_thread_ids() == before

        def check_results():
            for f, result in zip((fastact.gelu, fastact.softmax), results):
                assert np.array_equal(f(x), result) and np.array_equal(f(tensor).numpy(), result)

        check_results(), run_in_forked_child(check_results)
        (worker,) = before - initial_ids
        start = get_cpu_seconds(worker)
        wait_until(
            lambda: get_cpu_seconds(worker) - start > 0.01, lambda: fastact.mish(tensor), 30
        )
    """,
        OMP_WAIT_POLICY="passive",
    )


@needs_torch
@linux_only
@skip_under_sanitizer
@pytest.mark.parametrize("setting", ["pinned main thread", "preloaded runtime"])
def test_tensor_call_runs_on_the_threads_that_pytorch_uses(setting, tmp_path):
    environment = {"OMP_PROC_BIND": "close"}
    if setting == "preloaded runtime":  # a second libgomp, which interposes PyTorch's symbols
        library_directory = Path(importlib.util.find_spec("torch").origin).with_name("lib")
        (runtime,) = library_directory.glob("libgomp*")
        preloaded = tmp_path / "libother.so"
        preloaded.write_bytes(runtime.read_bytes().replace(b"libgomp", b"libxomp"))
        environment = {"LD_PRELOAD": str(preloaded), "OMP_NUM_THREADS": "8"}
    run_with_prelude(
        """
        import torch, fastact
        torch.set_num_threads(2)
        tensor, initial_ids = torch.from_numpy(x), get_thread_ids()
        tensor.relu()
        (worker,) = get_thread_ids() - initial_ids
        start, deadline = get_cpu_seconds(worker), time.monotonic() + 30
        while get_cpu_seconds(worker) - start < 0.02:
            fastact.mish(tensor)
            assert get_thread_ids() - initial_ids == {worker} and time.monotonic() < deadline
    """,
        OMP_WAIT_POLICY="passive",
        **environment,
    )


@needs_torch
@linux_only
def test_pytorch_thread_count_limits_tensor_call_in_a_new_thread():
    run_with_prelude(
        """
        import torch, fastact
        from concurrent.futures import ThreadPoolExecutor
        torch.set_num_threads(1), fastact.set_num_threads(2)
        def find_spawned_threads():
            before = get_thread_ids()
            fastact.gelu(torch.from_numpy(x))
            return get_thread_ids() - before
        assert not ThreadPoolExecutor().submit(find_spawned_threads).result()
    """,
        OMP_NUM_THREADS="2",
    )
