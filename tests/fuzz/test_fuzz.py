"""Runs the fuzzer, and checks that it detects injected faults."""

import numpy as np
import pytest

from tests.support import run_python

pytestmark = pytest.mark.skipif(
    np.finfo(np.longdouble).nmant < 63, reason="the reference needs a wider type than float64"
)


def run_fuzzer(seconds, injected_fault="", check=True):
    code = f"""
        import os, sys, fastact
        from tests.fuzz.__main__ import main
        {injected_fault}
        sys.argv[1:] = ["--seconds", "{seconds}"]
        main()
    """
    return run_python(code, check, timeout=900)


def test_random_calls_match_reference():
    assert "no failures" in run_fuzzer(30).stdout


@pytest.mark.parametrize(
    ("injected_fault", "expected"),
    [
        ("fastact.softmax.backward = lambda *a, **k: os.abort()", "exit code -6"),
        ("fastact.softmax.backward = fastact.log_softmax.backward", "is not in"),
        (
            "f = fastact.softmax.backward; fastact.softmax.backward = lambda x, dy, **k: "
            "(f(x, dy, **k), 'out' not in k and getattr(dy, 'base', None) is not None "
            "and dy.base.fill(1))[0]",
            "outside `out` changed",
        ),
    ],
    ids=["crash", "incorrect value", "write outside out"],
)
def test_injected_fault_is_reported_with_its_case_index(injected_fault, expected):
    stderr = run_fuzzer(600, injected_fault, check=False).stderr
    assert expected in stderr
    assert "--case" in stderr
    assert "softmax.backward on" in stderr
