"""A misspelled function name in an activation header's declaration is a compile error."""

import os
import subprocess

import pytest

from tests.support import ROOT


@pytest.mark.skipif(not (ROOT / "src_c").exists(), reason="needs the C sources")
@pytest.mark.parametrize(
    "declaration",
    [
        "WITHIN({}, 1, x)",
        "SHORTCUT({}, v_gt_n(x, 0), x)",
        "NEXT_SHORTCUT({}, v_gt_n(x, 0), x)",
        "ZERO_GRAD_REGION({}, v_gt_n(x, 0))",
        "GRAD_OVERFLOW_PATH({}, sf_from_vec(x))",
    ],
)
def test_misspelled_declaration_does_not_compile(declaration):
    def can_compile(name):
        source = f'#include "elementwise/loop.h"\n{declaration.format(name)};'
        flags = [
            "-fsyntax-only",
            f"-I{ROOT / 'src_c'}",
            "-DFA_ISA=scalar",
            "-DFA_BITS=32",
            "-xc",
            "-",
        ]
        compiler = os.environ.get("CC", "cc")
        return not subprocess.run(
            [compiler, *flags], input=source.encode(), capture_output=True
        ).returncode

    assert can_compile("silu_grad")
    assert not can_compile("sliu_grad")
