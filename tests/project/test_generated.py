"""Committed generated files match their generators' output, and stubs match the runtime."""

import ast
import importlib.util
import inspect
import subprocess
import sys

import pytest

import fastact
from tests.support import ROOT


@pytest.mark.parametrize("tool", ["fit", "interfaces", "docs"])
def test_generated_files_are_up_to_date(tool):
    subprocess.run([sys.executable, "-m", f"tools.{tool}", "--check"], cwd=ROOT, check=True)


@pytest.mark.skipif(not importlib.util.find_spec("mypy"), reason="needs the lint extra")
def test_stubs_pass_stubtest(tmp_path):
    # These modules have inline annotations instead of stubs.
    (tmp_path / "allowlist").write_text(
        r"fastact\.(_containers|_specs|_tensors|_threadpoolctl|torch)\b.*"
    )
    options = ["--mypy-config-file=pyproject.toml", f"--allowlist={tmp_path / 'allowlist'}"]
    subprocess.run(
        [sys.executable, "-m", "mypy.stubtest", "fastact", *options], cwd=ROOT, check=True
    )


def test_stub_signatures_match_runtime_signatures():
    """stubtest does not check the signature of a callable object."""
    tree = ast.parse((ROOT / "fastact" / "__init__.pyi").read_text("utf-8"))
    classes = {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}
    annotations = {n.target.id: n.annotation for n in tree.body if isinstance(n, ast.AnnAssign)}
    for name in fastact._functions.FUNCTIONS.keys() - fastact._functions.SYNONYMS.keys():
        for method in classes[annotations[name].id].body:
            for node in ast.walk(method):
                if isinstance(node, ast.arg):
                    node.annotation = None
            function = getattr(fastact, name)
            function = function if method.name == "__call__" else getattr(function, method.name)
            signature = f"({ast.unparse(method.args).removeprefix('self, ')})"
            signature = signature.replace("return_sign,", "return_sign=False,")  # tuple overload
            assert signature == str(inspect.signature(function))


@pytest.mark.skipif(not importlib.util.find_spec("mypy"), reason="needs the lint extra")
def test_mypy_infers_result_types_from_stubs(tmp_path):
    (tmp_path / "user.py").write_text("""
from typing import Any, assert_type
import numpy as np, xarray as xr, fastact
from numpy.typing import NDArray

def check_types(x: NDArray[np.float32], untyped: NDArray[Any], labeled: xr.DataArray) -> None:
    assert_type(fastact.silu(x), NDArray[Any])
    assert_type(fastact.elu.backward(untyped, 1.0, 0.5, out=x, bias=[1.0]), NDArray[Any])
    assert_type(fastact.swiglu.backward(x, x, x), tuple[NDArray[Any], NDArray[Any]])
    assert_type(fastact.logsumexp(x, -1, mask=x > 0), NDArray[Any])
    assert_type(fastact.logsumexp(x), np.floating[Any])
    assert_type(fastact.softmax(labeled, "row"), xr.DataArray)
    assert_type(fastact.logsumexp(x, b=x, return_sign=True), tuple[Any, Any])
    assert_type(fastact.rms_norm(x, x, residual=x, sum_out=x), NDArray[Any])
    assert_type(fastact.expit(x), NDArray[Any])
    fastact.gelu(x, "erf")  # type: ignore[call-overload]
    fastact.softmax(x, causal=x)  # type: ignore[call-overload]
""")
    command = [sys.executable, "-m", "mypy", "--strict", "--config-file=", tmp_path / "user.py"]
    subprocess.run([*command, "--follow-imports=silent"], cwd=ROOT, check=True)
