import gc
import platform
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import fastact
from tests.support import (
    ISAS,
    assert_bitwise_equal,
    linux_only,
    make_normal_array,
    run_python,
    skip_under_sanitizer,
)

PRELUDE = """
import numpy as np, fastact

def read_status_bytes(field):
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) << 10 for line in file if line.startswith(field))

def get_unreclaimable_bytes():
    with open("/proc/self/smaps_rollup") as file:
        fields = dict(line.split()[:2] for line in file)
    return (int(fields["Anonymous:"]) - int(fields["LazyFree:"])) << 10
"""


def run_with_prelude(code, **options):
    return run_python(PRELUDE + textwrap.dedent(code), **options)


@pytest.mark.parametrize("isa", ISAS)
def test_no_out_of_bounds_access(isa):
    run_with_prelude(
        """
        import ctypes, mmap
        from tests.support import FLOAT_DTYPES
        from tools.ulp import get_default_parameters

        def protect_pages(start, size):
            if hasattr(ctypes, "windll"):
                no_access, old_protection = 1, ctypes.byref(ctypes.c_ulong())
                assert ctypes.windll.kernel32.VirtualProtect(start, size, no_access, old_protection)
            else:
                assert not ctypes.CDLL(None).mprotect(start, size, 0)

        def make_guarded_buffer():
            memory = np.frombuffer(mmap.mmap(-1, 10 * mmap.PAGESIZE), np.uint8)
            for page in (0, 9):
                start = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
                protect_pages(start, ctypes.c_size_t(mmap.PAGESIZE))
            return memory[mmap.PAGESIZE : -mmap.PAGESIZE]

        def call_functions(x, dy, out, mask):
            if x.ndim == 1:
                for name, f in fastact.activations.items():
                    f(x, *get_default_parameters(name))
                    f.backward(x, dy, *get_default_parameters(name), out=out)
            fastact.prelu(x, dy, out, bias=dy)
            fastact.ufuncs.gelu(x, out)
            fastact.gelu(x, out=out, where=mask)
            fastact.silu(x[..., ::-1], out[..., ::-1], bias=mask)
            for step in (2, 3, 4):
                start = (x.shape[-1] - 1) % step
                fastact.silu(x[..., start::step], out[..., start::step])
            fastact.swiglu.backward(x, x, x, out=(dy, out))
            if x.shape[-1] % 2 == 0:
                fastact.glu.backward(x, fastact.glu(dy), out=out)
                fastact.crelu.backward(fastact.glu(x), dy)
            for axis in range(x.ndim):
                for f in (fastact.softmax, fastact.log_softmax):
                    f(x, axis, out=out)
                    f.backward(x, dy, axis, mask=mask, causal=axis == x.ndim - 1, out=out)
                fastact.logsumexp(x, axis, mask=dy)
            fastact.prelu.weight_grad(x, dy, x[-1])
            fastact.prelu.weight_grad(x, dy, x, out)

        buffers = [make_guarded_buffer() for _ in range(4)]
        for dtype in FLOAT_DTYPES:
            for length in range(1, 141):
                for shape in [(length,), (length, 3), (16, length), (length, 2, 1 + length % 7)]:
                    size = int(np.prod(shape))
                    for window in (slice(size), slice(-size, None)):
                        pairs = zip(buffers, [dtype, dtype, dtype, bool])
                        call_functions(*(b.view(t)[window].reshape(shape) for b, t in pairs))
    """,
        FASTACT_ISA=isa,
        timeout=600,
    )


@linux_only
@skip_under_sanitizer
def test_calls_allocate_no_large_temporaries():
    """RLIMIT_DATA counts allocated pages, resident or not, so a temporary raises MemoryError."""
    run_with_prelude("""
        import resource
        fastact.set_num_threads(2)
        x = np.ones((2048, 4096), np.float32)
        x_float64, x_int16, x_big_endian = x.astype(float), x.astype(np.int16), x.astype(">f4")
        mask = x > 0
        out, halves = x.copy(), (x[:, :2048], x[:, 2048:])
        out_halves = out[:, :2048], out[:, 2048:]
        calls = [
            lambda: fastact.silu(x_big_endian.T, out.T, bias=x_float64.T),
            lambda: fastact.prelu.backward(x, x_int16, x_float64, out),
            lambda: fastact.gelu(x, out=x_float64, where=mask),
            lambda: fastact.swiglu(*out_halves, out=out_halves[0]),
            lambda: fastact.swiglu.backward(*out_halves, halves[0], out=out_halves),
            lambda: fastact.glu.backward(out, halves[0], out=out),
            lambda: fastact.softmax(x_big_endian, scale=0.5, mask=mask, causal=True, out=out),
            lambda: fastact.softmax.backward(x, out, 0, mask=x_float64, out=out),
            lambda: fastact.log_softmax(x, None, mask=x_int16, out=out),
            lambda: fastact.logsumexp(x_int16),
            lambda: fastact.prelu.weight_grad(x, x_big_endian, x[0]),
        ]
        before = read_status_bytes("VmData")
        resource.setrlimit(resource.RLIMIT_DATA, (before + (6 << 20), -1))
        for call in calls:
            call()
        resource.setrlimit(resource.RLIMIT_DATA, (before + x.nbytes + (8 << 20), -1))
        fastact.softmax(x[:, ::-1], mask=x_float64)
    """)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="reads glibc's mallinfo")
@skip_under_sanitizer
def test_repeated_calls_leak_no_memory_or_references():
    """Reads allocator statistics, since the resident size also grows as free pages are touched."""
    run_with_prelude(
        """
        import contextlib, ctypes, gc, sys

        class Mallinfo(ctypes.Structure):
            _fields_ = [("values", ctypes.c_int * 10)]

        mallinfo = ctypes.CDLL(None).mallinfo
        mallinfo.restype = Mallinfo

        def get_malloc_bytes():
            _, _, _, _, mapped_bytes, _, _, heap_bytes, _, _ = mallinfo().values
            return mapped_bytes + heap_bytes

        def get_allocations():
            gc.collect()
            block_count = sys.getallocatedblocks()
            return np.array([block_count, get_malloc_bytes(), read_status_bytes("VmData")])

        x, out, parameter = np.ones((2, 4), np.float32), np.ones((2, 4), np.float32), 0.123
        large = np.ones(20_000, np.float32)

        def call_functions():
            fastact.leaky_relu(x, parameter)
            fastact.gelu.backward(x, x, "tanh", out=out, bias=np.float32(1))
            fastact.ufuncs.elu(x, parameter)
            fastact.swiglu.backward(x, x, x)
            fastact.softmax(x, mask=x, sink=parameter)
            fastact.logsumexp([parameter, fastact.elu(parameter)])
            fastact.glu(x)
            fastact.relu(out[::-1], out=out)
            fastact.relu(large)
            with contextlib.suppress(ValueError):
                fastact.softplus(x, 0.0)

        def get_refcounts():
            objects = x, out, parameter, x.dtype, fastact.gelu, type(x.dtype)
            return list(map(sys.getrefcount, objects))

        for _ in range(1000):
            call_functions()
        refcounts, before = get_refcounts(), get_allocations()
        for _ in range(100_000):
            call_functions()
        assert get_refcounts() == refcounts
        python_block_count, malloc_bytes, mapped_bytes = get_allocations() - before
        assert python_block_count < 1000, f"leaked {python_block_count} Python objects"
        assert malloc_bytes < 100_000, f"leaked {malloc_bytes} bytes from malloc"
        # One page for each iteration would be 400 MB. The allocators map up to 1 MiB at a time.
        assert mapped_bytes < 4 << 20, f"leaked {mapped_bytes} bytes of mappings"
    """,
        timeout=600,
    )


@skip_under_sanitizer
@pytest.mark.parametrize("function", [fastact.silu, fastact.softmax, fastact.crelu])
def test_failed_allocation_raises_memory_error(function):
    with pytest.raises(MemoryError):
        function(np.broadcast_to(np.float32(1), (2**29, 2**29)))
    assert np._core.multiarray.get_handler_name() == "default_allocator"


def test_block_is_reused_only_after_its_last_view_is_freed():
    x = make_normal_array(5_000_000)
    expected = fastact.relu(x).copy()
    result = fastact.relu(x)
    address, view = result.ctypes.data, result[10:]
    del result
    others = [fastact.tanh(x) for _ in range(3)]
    assert address not in [other.ctypes.data for other in others]
    assert np.array_equal(view, expected[10:])
    del view
    gc.collect()
    assert fastact.relu(x).ctypes.data == address


@pytest.mark.parametrize("size", [50_000, 500_000, 5_000_000])
def test_results_own_their_memory_and_can_be_resized(size):
    x = make_normal_array(size)
    result = fastact.relu(x)
    assert result.flags.owndata
    assert result.ctypes.data % 64 == 0
    for length in (2 * size, 7):
        result.resize(length, refcheck=False)
        assert_bitwise_equal(result[:7], np.maximum(x[:7], 0))


@pytest.mark.parametrize("start_index", [0, 3, 100, 500, 1000])
def test_result_page_offset_avoids_4k_aliasing_with_input(start_index):
    x = np.zeros(70_000, np.float32)[start_index:]
    address = fastact.relu(x).ctypes.data
    assert address % 64 == 0
    assert 1024 < (address - x.ctypes.data) % 4096 < 3072


@linux_only
@skip_under_sanitizer
def test_reused_block_causes_few_page_faults():
    run_with_prelude("""
        import resource
        fastact.set_num_threads(1)
        x = np.ones(3 << 18, np.float32)
        for iteration in range(10):
            others = [np.ones(size << 18, np.float32) for size in (1, 3, 4)]
            del others
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            fastact.gelu(x)
            fault_count = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
            assert iteration < 2 or fault_count < 20
    """)


@linux_only
@skip_under_sanitizer
def test_many_small_blocks_are_bounded_and_reclaimable():
    run_with_prelude("""
        x = np.broadcast_to(np.float32(1), 3 << 18)
        resident, unreclaimable = read_status_bytes("VmRSS"), get_unreclaimable_bytes()
        results = [fastact.relu(x) for _ in range(150)]
        del results
        assert read_status_bytes("VmRSS") - resident < 256 << 20
        assert get_unreclaimable_bytes() - unreclaimable < 24 << 20
    """)


@linux_only
@skip_under_sanitizer
def test_the_block_cache_is_bounded_and_reclaimable():
    run_with_prelude("""
        x = np.broadcast_to(np.float32(1), 80 << 20)
        fastact.set_num_threads(1)  # a worker's stack would count in VmData
        mapped, unreclaimable = read_status_bytes("VmData"), get_unreclaimable_bytes()
        for megabytes in (100, 90, 80, 70, 60, 50, 300, 40, 30):
            fastact.relu(x[: megabytes << 18])
        assert 100 << 20 < read_status_bytes("VmData") - mapped < 256 << 20
        assert get_unreclaimable_bytes() - unreclaimable < 8 << 20
    """)


@linux_only
@skip_under_sanitizer
@pytest.mark.parametrize(("limit", "field"), [("RLIMIT_AS", "VmSize"), ("RLIMIT_DATA", "VmData")])
def test_no_block_is_cached_under_a_memory_limit(limit, field):
    run_with_prelude(f"""
        import resource
        fastact.set_num_threads(1)
        x = np.broadcast_to(np.float32(1), 80 << 20)
        limit_bytes = read_status_bytes("{field}") + (200 << 20)
        fastact.relu(x[: 40 << 18])
        resource.setrlimit(resource.{limit}, (limit_bytes, -1))
        for megabytes in (50, 60, 70):
            fastact.relu(x[: megabytes << 18])
        np.ones(180 << 20, np.uint8)
    """)


@linux_only
@skip_under_sanitizer
def test_small_blocks_allocated_before_a_limit_are_unmapped_when_freed():
    run_with_prelude("""
        import resource
        fastact.set_num_threads(1)
        results = [fastact.relu(np.broadcast_to(np.float32(1), 1 << 19)) for _ in range(80)]
        resource.setrlimit(resource.RLIMIT_AS, (read_status_bytes("VmSize") + (20 << 20), -1))
        del results
        np.ones(150 << 20, np.uint8)
    """)


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no huge pages"
)
@linux_only
@skip_under_sanitizer
@pytest.mark.parametrize("setting", ["0", "1"])
def test_huge_page_advice_follows_numpy_setting(setting):
    run_with_prelude(
        f"""
        def count_huge_page_mappings():
            return sum(" hg" in line for line in open("/proc/self/smaps") if "VmFlags" in line)
        results = []
        for megabytes in (5, 40):
            before = count_huge_page_mappings()
            results.append(fastact.relu(np.broadcast_to(np.float32(1), megabytes << 18)))
            assert count_huge_page_mappings() - before == {setting}
    """,
        NUMPY_MADVISE_HUGEPAGE=setting,
    )


@pytest.mark.slow
@pytest.mark.skipif(sys.maxsize < 2**32, reason="needs a 64-bit address space")
def test_element_counts_and_strides_may_exceed_2_to_the_31():
    x = np.zeros(2**31 + 77, np.float16)
    x[-1] = 2
    y = fastact.sigmoid(x)
    assert (y[:-1].view(np.uint16) == np.float16(0.5).view(np.uint16)).all()
    assert y[-1] == fastact.sigmoid(x[-1])
    assert fastact.logsumexp(x) == np.float16(np.log(x.size))
    strided = np.lib.stride_tricks.as_strided(x, (2, 3), (2 * (x.size - 3), 2))
    for call in (
        fastact.silu,
        fastact.ufuncs.silu,
        fastact.softmax,
        lambda a: fastact.softmax(a, 0),
    ):
        assert_bitwise_equal(call(strided), call(strided.copy()))
        assert_bitwise_equal(call(strided.T), call(strided.T.copy()))
    assert fastact.log_softmax(x, out=y)[-1] == np.float16(2 - np.log(x.size))
