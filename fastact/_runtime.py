"""Selects the instruction set and the thread count."""

import operator
import os
import re
from collections.abc import Iterator
from typing import Any, SupportsIndex

from fastact import _core, _threadpoolctl
from fastact._version import __version__

_selected_isa = ""


def _select_isa() -> str:
    available = _core.get_available_isas()
    name = os.environ.get("FASTACT_ISA", "").strip().lower() or available[0]
    if name not in available:
        raise ImportError(
            f"FASTACT_ISA={name} is not available on this CPU; choose from {', '.join(available)}"
        )
    _core.select_isa(available.index(name))
    return name


def _read_file(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def _unescape_path(path: str) -> str:
    """Linux escapes only a space, tab, newline or backslash, in octal."""
    return re.sub(r"\\([0-7]{3})", lambda digits: chr(int(digits[1], 8)), path)


def _find_cgroup_directories(proc_directory: str) -> Iterator[str]:
    """This process's CPU cgroup and its ancestors, in either version of the hierarchy."""
    groups = {}
    for controllers, group in re.findall(
        r"^\d+:(.*?):(.*)", _read_file(f"{proc_directory}/cgroup"), re.MULTILINE
    ):
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = group
    for line in _read_file(f"{proc_directory}/mountinfo").split("\n"):
        match line.split(" "):
            case [_, _, _, root, mount, *_, "-", filesystem_type, _, options] if (
                filesystem_type in groups
                and (filesystem_type == "cgroup2" or "cpu" in options.split(","))
            ):
                components = groups[filesystem_type].removeprefix(_unescape_path(root)).split("/")
                for depth in range(len(components) + 1):
                    yield os.path.join(_unescape_path(mount), *components[:depth])


def _read_cgroup_quota(proc_directory: str = "/proc/self") -> int:
    """The smallest CPU quota, rounded up to an integer CPU count; 0 if there is none."""
    quotas = []
    for directory in _find_cgroup_directories(proc_directory):
        limit = _read_file(f"{directory}/cpu.max") or (
            _read_file(f"{directory}/cpu.cfs_quota_us")
            + _read_file(f"{directory}/cpu.cfs_period_us")
        )
        match limit.split():
            case [quota, period] if quota.isdigit():
                quotas.append(-(-int(quota) // int(period)))
    return min(quotas, default=0)


def _read_openmp_variable(variable: str) -> int:
    """The first value of the list, or 0 if it is unset or invalid. OpenMP reports invalid ones."""
    first_value = os.environ.get(variable, "").split(",")[0].strip()
    return min(int(first_value), _core.MAX_THREADS) if first_value.isdecimal() else 0


def _initialize_threads() -> None:
    _core.init_threads(
        _read_cgroup_quota(),
        _read_openmp_variable("OMP_NUM_THREADS"),
        _read_openmp_variable("OMP_THREAD_LIMIT"),
    )
    if not _core.has_openmp():
        _threadpoolctl.register_once_imported()
    if setting := os.environ.get("FASTACT_NUM_THREADS", "").strip():
        try:
            set_num_threads(int(setting))
        except ValueError:
            raise ValueError(
                f"FASTACT_NUM_THREADS must be an integer from 1 to {_core.MAX_THREADS}, "
                f"got {setting!r}"
            ) from None


def set_num_threads(n: SupportsIndex) -> None:
    """Use up to n threads for large arrays, in every thread of this process."""
    count = operator.index(n) if hasattr(n, "__index__") and not isinstance(n, bool) else 0
    if not 1 <= count <= _core.MAX_THREADS:
        raise ValueError(
            f"the thread count n must be an integer from 1 to {_core.MAX_THREADS}, got {n!r}"
        )
    _core.set_thread_count(count)


def get_num_threads() -> int:
    """How many threads a large call from this thread would use now."""
    return _core.get_thread_count()


def info() -> dict[str, Any]:
    """The version, the instruction set in use and those available, and the thread count."""
    return {
        "version": __version__,
        "isa": _selected_isa,
        "available_isas": _core.get_available_isas(),
        "threads": get_num_threads(),
        "openmp": _core.has_openmp(),
    }


def initialize_runtime() -> None:
    """The package calls this, since a lazy import would defer this module's top-level code."""
    global _selected_isa
    _selected_isa = _select_isa()
    _initialize_threads()
