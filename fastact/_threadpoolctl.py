"""Lets threadpoolctl limit the threads of a build without OpenMP, as it does an OpenMP build's.

Importing threadpoolctl changes the environment, so registration is deferred until the program
imports it.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from fastact._version import __version__


def _register(threadpoolctl: Any) -> None:
    class Controller(threadpoolctl.LibController):  # type: ignore[misc]
        user_api = "openmp"  # so that one call limits either build
        internal_api = "fastact"
        filename_prefixes = ("_core.",)
        check_symbols = ("fastact_set_thread_limit",)

        def get_num_threads(self) -> int:
            return int(self.dynlib.fastact_get_thread_limit())

        def set_num_threads(self, num_threads: int) -> None:
            self.dynlib.fastact_set_thread_limit(num_threads)

        def get_version(self) -> str:
            return __version__

    threadpoolctl.register(Controller)


class _RegisteringLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _register(module)


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "threadpoolctl" else None
        if spec and type(spec.loader) is SourceFileLoader:
            spec.loader = _RegisteringLoader(name, spec.loader.path)
        return spec


def register_once_imported() -> None:
    if "threadpoolctl" in sys.modules:
        _register(sys.modules["threadpoolctl"])
    else:
        sys.meta_path.insert(0, _Finder())
