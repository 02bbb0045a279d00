"""Compiles a Cython module against the imported fastact package, for the tests and benchmarks."""

import importlib.util
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

from fastact import _core


def build_extension(name: str, source: str, directory: Path) -> ModuleType:
    (directory / f"{name}.pyx").write_text(source)
    # Cython searches sys.path for .pxd files, and an editable install does not add fastact to it.
    include_directory = str(Path(_core.__file__).parents[1])
    script = (
        "from Cython.Build import cythonize; from setuptools import setup; "
        f"setup(ext_modules=cythonize('{name}.pyx', include_path=[{include_directory!r}]))"
    )
    command = [sys.executable, "-c", script, "--quiet", "build_ext", "--inplace"]
    subprocess.run(command, cwd=directory, check=True)
    library_path = directory / f"{name}{sysconfig.get_config_var('EXT_SUFFIX')}"
    spec = importlib.util.spec_from_file_location(name, library_path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
