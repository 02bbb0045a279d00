import os
from collections.abc import Iterator
from typing import Any

import pytest
from tqdm import tqdm

# JAX sizes its thread pool by the CPU affinity, and has no other setting for it.
if "FASTACT_NUM_THREADS" in os.environ and hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(
        0, sorted(os.sched_getaffinity(0))[-int(os.environ["FASTACT_NUM_THREADS"]) :]
    )


@pytest.fixture(scope="session")
def progress_bar(request: pytest.FixtureRequest) -> Iterator[Any]:
    # pytest captures the standard streams, so the bar writes to a duplicate of the original stderr.
    capture: Any = request.config.pluginmanager.getplugin("capturemanager")
    with capture.global_and_fixture_disabled():
        terminal = os.fdopen(os.dup(2), "w")
    suite = os.environ.get("FASTACT_BENCH_SUITE")
    with terminal, tqdm(desc=suite, total=len(request.session.items), file=terminal) as bar:
        yield bar


@pytest.fixture(autouse=True)
def advance_progress_bar(progress_bar: Any) -> Iterator[None]:
    yield
    progress_bar.update()


@pytest.hookimpl(tryfirst=True)
def pytest_report_teststatus(report: pytest.TestReport) -> tuple[str, str, str] | None:
    """Suppresses pytest's dots, which would corrupt the progress bar."""
    return ("passed", "", "") if report.passed and report.when == "call" else None
