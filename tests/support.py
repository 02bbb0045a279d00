import os
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import fastact

ROOT = Path(__file__).parents[1]
ISAS = fastact.info()["available_isas"]
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT_DTYPES = [np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.float16), BFLOAT16]
ACTIVATION_NAMES = list(fastact.activations)
ROW_FUNCTIONS = [fastact.softmax, fastact.log_softmax, fastact.logsumexp]

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
skip_under_sanitizer = pytest.mark.skipif(
    "ASAN_OPTIONS" in os.environ, reason="the sanitizer replaces the allocator"
)


def make_normal_array(shape, dtype=np.float32, seed=0, scale=3):
    return (scale * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def cast(values, dtype):
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(dtype)


def assert_bitwise_equal(actual, expected):
    """NaNs compare equal regardless of sign and payload."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.dtype.type is expected.dtype.type
    assert actual.shape == expected.shape
    actual, expected = cast(actual, np.float64), cast(expected, np.float64)
    np.testing.assert_array_equal(actual, expected)
    is_not_nan = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[is_not_nan]), np.signbit(expected[is_not_nan]))


def run_python(code, check=True, timeout=120, **environment):
    """Run `code` in a subprocess that does not inherit the thread environment variables."""
    inherited_environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("OMP_", "FASTACT_NUM"))
    }
    completed_process = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={**inherited_environment, "OPENBLAS_NUM_THREADS": "1", **environment},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or completed_process.returncode == 0, (
        completed_process.stdout + completed_process.stderr
    )
    return completed_process


def compile_library(source, directory):
    if sys.platform == "win32":
        pytest.skip("needs a POSIX compiler")
    path, compiler = directory / "library.so", shlex.split(os.environ.get("CC", "cc"))
    subprocess.run(
        [*compiler, "-shared", "-fPIC", "-xc", "-", "-o", path], input=source.encode(), check=True
    )
    return path
