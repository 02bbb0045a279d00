import zlib

import hypothesis
import pytest

import fastact
from tests.support import FLOAT_DTYPES, ISAS
from tools.ulp import use_backend

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=300,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


# These test the repository, or need libraries that have no wheels for some platforms.
EXCLUDED_FROM_WHEEL_TESTS = ["containers", "project", "torch", "test_cython_api.py"]


def pytest_addoption(parser):
    parser.addoption("--wheel", action="store_true", help="test an installed wheel in isolation")
    parser.addoption(
        "--one-in",
        type=int,
        default=1,
        metavar="N",
        help="run about every Nth case of each test, for emulated or instrumented builds",
    )


def pytest_ignore_collect(collection_path, config):
    if config.getoption("wheel") and collection_path.name in EXCLUDED_FROM_WHEEL_TESTS:
        return True
    return None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items, config):
    """Sample in hash order: in collection order, every Nth case could share a backend or dtype."""
    cases_by_test = {}
    for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
        cases_by_test.setdefault(item.nodeid.partition("[")[0], []).append(item)
    selected = {
        item
        for test_cases in cases_by_test.values()
        for item in test_cases[:: config.getoption("one_in")]
    }
    config.hook.pytest_deselected(items=[item for item in items if item not in selected])
    items[:] = [item for item in items if item in selected]


@pytest.fixture(params=ISAS)
def isa(request):
    with use_backend(request.param):
        yield request.param


@pytest.fixture(params=FLOAT_DTYPES, ids=str)
def dtype(request):
    return request.param


@pytest.fixture
def set_threads():
    yield fastact.set_num_threads
    fastact._core.set_thread_count(0)
