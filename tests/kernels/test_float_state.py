"""Results are independent of the caller's floating-point modes; calls preserve modes and flags."""

import ctypes
import platform

import numpy as np
import pytest

import fastact
from tests.support import cast, compile_library, make_normal_array, run_python

SOURCE = """
#if defined(__x86_64__)
unsigned long get_state(void) { return __builtin_ia32_stmxcsr(); }
void set_state(unsigned long state) { __builtin_ia32_ldmxcsr(state); }
#else
unsigned long get_state(void) {
    unsigned long modes, flags;
    __asm__ volatile("mrs %0, fpcr\\n mrs %1, fpsr" : "=r"(modes), "=r"(flags));
    return modes << 32 | flags;
}
void set_state(unsigned long state) {
    __asm__ volatile("msr fpcr, %0\\n msr fpsr, %1" ::"r"(state >> 32), "r"(state & 0xffffffff));
}
#endif
"""
# The default, flush-to-zero, round-toward-zero and round-down. Python raises the inexact flag.
STATES = [0x1FA0, 0x9FE0, 0x7FA0, 0x3FA0]
if platform.machine() != "x86_64":
    STATES = [0x10, 1 << 56 | 0x10, 3 << 54 | 0x10, 2 << 54 | 0x10]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return compile_library(SOURCE, tmp_path_factory.mktemp("state"))


@pytest.mark.parametrize("thread_count", [1, 2, 3, 16])
@pytest.mark.parametrize("size", [64, 300_000])
def test_call_ignores_and_preserves_modes_and_flags(
    isa, dtype, library, set_threads, thread_count, size
):
    fpu = ctypes.CDLL(str(library))
    fpu.get_state.restype, fpu.set_state.argtypes = ctypes.c_ulong, [ctypes.c_ulong]
    x = make_normal_array((4, size // 4), dtype, scale=40)
    x[:, :6] = cast([1e-40, 1e-310, -1e-40, np.inf, 3e38, 6e-8], dtype)
    x[0, 6] = np.nan
    x_float64 = make_normal_array(9, np.float64)
    huge = np.float32([3e38, -3e38])
    subnormal = np.float32(1e-39)
    calls = [
        lambda: fastact.relu.grad(x),
        lambda: fastact.swish(x, 1e-41, bias=1e-39),
        lambda: fastact.ufuncs.mish_backward(x, x),
        lambda: fastact.softmax(x[:, 6:], scale=0.3),
        # NumPy converts these numbers, lists and results.
        lambda: fastact.silu.backward(x, 0.1),
        lambda: fastact.silu.backward(x, 0.1, out=np.zeros(x.shape, np.float16), where=True),
        lambda: fastact.silu(x_float64, out=np.zeros(9, np.float32)),
        lambda: fastact.softmax.backward(x_float64, [2**60 + 1] * 8 + [0.1], out=np.zeros(9, "f4")),
        lambda: fastact.logsumexp.backward(x[:, 7:], 0.1, -1),
        lambda: fastact.softmax(huge, scale=subnormal),
        lambda: fastact.glu.backward(x, 0.1),
        lambda: fastact.prelu.weight_grad(x[:, 7:], 0.1, 0.25),
    ]
    set_threads(1)
    expected = [call().tobytes() for call in calls]
    set_threads(thread_count)
    saved_state = fpu.get_state()
    for state in STATES:
        for call, expected_bytes in zip(calls, expected, strict=True):
            fpu.set_state(state)
            y, state_after_call = call(), fpu.get_state()
            fpu.set_state(saved_state)
            assert state_after_call == state
            assert y.tobytes() == expected_bytes


def test_import_preserves_modes_and_new_workers_reset_them(library):
    """The workers are spawned under flush-to-zero, which they must not inherit."""
    run_python(f"""
        import ctypes, numpy as np
        fpu = ctypes.CDLL({str(library)!r})
        fpu.get_state.restype, fpu.set_state.argtypes = ctypes.c_ulong, [ctypes.c_ulong]
        x = np.full(2_000_000, 1e-40, np.float32)
        fpu.set_state({STATES[0]})
        import fastact
        assert fpu.get_state() == {STATES[0]}
        fpu.set_state({STATES[1]})
        fastact.set_num_threads(4)
        assert all(fastact.relu.grad(x).all() for _ in range(100))
    """)


def test_ufuncs_raise_no_floating_point_error(isa, dtype):
    x = cast([np.inf, -np.inf, np.nan, 0, 1e-40, -3e38, 1e300], dtype)
    with np.errstate(all="raise"):
        for name in fastact.ufuncs.__all__:
            ufunc = getattr(fastact.ufuncs, name)
            data_operand_count = 1 + name.endswith("backward")
            assert (
                ufunc(*[x] * data_operand_count, *[0.5] * (ufunc.nin - data_operand_count)).dtype
                == dtype
            )
