"""Tests that typical inputs produce no subnormal operands, which stall Intel CPUs.

A call restores the caller's flags, so they must be read while it runs: the last page of `out` is
write-protected, and the SIGSEGV handler records the flags raised up to that write.
"""

import ctypes
import mmap
import platform
import sys

import numpy as np
import pytest

import fastact
from tests.support import ACTIVATION_NAMES, ROW_FUNCTIONS, compile_library, make_normal_array
from tools.ulp import get_default_parameters

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="reads x86's denormal flag"
)

SOURCE = """
#include <signal.h>
#include <sys/mman.h>

unsigned flags;
static void *page;
static struct sigaction previous_action;

static void on_fault(int signal_number, siginfo_t *info, void *context) {
    flags = ((ucontext_t *)context)->uc_mcontext.fpregs->mxcsr;
    mprotect(page, 4096, PROT_READ | PROT_WRITE);
    sigaction(SIGSEGV, &previous_action, 0);
}

void set_write_trap(void *address) {
    flags = 0;
    struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO};
    sigaction(SIGSEGV, &action, &previous_action);
    mprotect(page = address, 4096, PROT_READ);
    __builtin_ia32_ldmxcsr(0x1f80);
}
"""
DENORMAL_FLAG = 2
ROW_COUNT = 2048


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return ctypes.CDLL(str(compile_library(SOURCE, tmp_path_factory.mktemp("write_trap"))))


@pytest.fixture
def sets_denormal_flag(library, set_threads):
    def call_and_read_flag(function, *operands, **options):
        set_threads(1)
        template = function(*operands, **options)
        out = np.ndarray(template.shape, template.dtype, mmap.mmap(-1, template.nbytes))
        library.set_write_trap(ctypes.c_void_p(out.ctypes.data + (out.nbytes - 1) // 4096 * 4096))
        function(*operands, **options, out=out)
        flags = ctypes.c_uint.in_dll(library, "flags").value
        assert flags, "the call did not write its last page"
        return bool(flags & DENORMAL_FLAG)

    return call_and_read_flag


def test_subnormal_input_sets_denormal_flag(sets_denormal_flag):
    assert sets_denormal_flag(fastact.leaky_relu, np.full(9000, -1e-40, np.float32))


@pytest.mark.parametrize("function", ROW_FUNCTIONS)
@pytest.mark.parametrize("length", [3, 200])
@pytest.mark.parametrize(("dtype", "underflow_gap"), [(np.float32, 100), (np.float64, 730)])
def test_row_functions_do_not_set_denormal_flag(
    isa, sets_denormal_flag, function, length, dtype, underflow_gap
):
    x = make_normal_array((ROW_COUNT, length), dtype, scale=1)
    dy = make_normal_array((ROW_COUNT, length), dtype, 1, 1e-3)
    one_hot = (np.arange(length) == np.arange(ROW_COUNT)[:, None] % length).astype(dtype)
    cases = [(x * underflow_gap / 5, {}), (x * underflow_gap, {"sink": -underflow_gap})]
    for mask_value in (-underflow_gap, -1.25 * underflow_gap, -1e4, np.finfo(dtype).min, -np.inf):
        cases += [(x, {"mask": np.where(keep, 0.0, mask_value)}) for keep in (dy > 0, one_hot)]
    for logits, options in cases:
        assert not sets_denormal_flag(function, logits, -1, **options)
        for dy_case in [dy[:, 0]] if function is fastact.logsumexp else [dy, one_hot]:
            assert not sets_denormal_flag(function.backward, logits, dy_case, -1, **options)


@pytest.mark.parametrize("name", ACTIVATION_NAMES)
@pytest.mark.parametrize(("dtype", "std"), [(np.float32, 60), (np.float64, 400)])
def test_activations_do_not_set_denormal_flag(isa, sets_denormal_flag, name, dtype, std):
    if isa == "scalar":
        pytest.skip("without FMA, an intermediate product of a tiny normal result is subnormal")
    function, x = fastact.activations[name], make_normal_array(200_000, dtype, scale=std)
    x[::7] = -np.inf
    for factor in (1, 0.7):
        parameters = [factor * value for value in get_default_parameters(name)]
        assert not sets_denormal_flag(function, x, *parameters), factor
        assert not sets_denormal_flag(function.grad, x, *parameters), factor
