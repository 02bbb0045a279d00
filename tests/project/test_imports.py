"""Imports point in one direction, so there is no cycle."""

import ast
import graphlib
from fnmatch import fnmatch

import pytest

from tests.support import ROOT

# From the lowest layer up. A module belongs to the first layer that matches it, and may import only
# from that layer and those before it.
LAYERS = [
    [
        "fastact._version",
        "fastact._probes",
        "fastact._misuse",
        "fastact._outputs",
        "fastact._protocols",
    ],
    ["fastact._core"],
    ["fastact._specs", "fastact._threadpoolctl", "fastact._runtime"],
    ["fastact._tensors", "fastact._reduction", "fastact.ufuncs"],
    ["fastact._containers*"],
    ["fastact._functions", "fastact._names"],
    ["fastact"],
    ["fastact.torch*", "fastact.__main__"],
    ["tools*"],
    ["examples*"],
    ["tests*"],
    ["bench*"],
]
PACKAGES = ["fastact", "tools", "examples", "tests", "bench"]


def get_module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def get_layer_index(module):
    for index, patterns in enumerate(LAYERS):
        if any(fnmatch(module, pattern) for pattern in patterns):
            return index
    raise AssertionError(f"{module} is in no layer")


def find_imports(source, modules):
    """The project's modules that any import statement names, inside functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from modules & {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield from modules & {name if name in modules else node.module}


@pytest.fixture(scope="module")
def import_graph():
    paths = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
    sources = {get_module_name(path): path.read_text("utf-8") for path in paths}
    binding_lines = [
        line
        for path in (ROOT / "fastact" / "_binding").glob("*.pxi")
        for line in path.read_text("utf-8").splitlines()
        if line.startswith(("from fastact", "import fastact")) and "cimport" not in line
    ]
    sources["fastact._core"] = "\n".join(binding_lines)
    return {name: set(find_imports(source, sources.keys())) for name, source in sources.items()}


def test_no_import_cycle(import_graph):
    graphlib.TopologicalSorter(import_graph).prepare()  # raises CycleError, which lists the cycle


def test_no_module_imports_from_a_higher_layer(import_graph):
    assert "fastact._core" in import_graph["fastact._containers.call"]
    upward_imports = [
        (module, imported)
        for module, imports in import_graph.items()
        for imported in imports
        if get_layer_index(imported) > get_layer_index(module)
    ]
    assert not upward_imports


def test_private_pytorch_names_are_in_one_module():
    modules = [
        get_module_name(path)
        for path in (ROOT / "fastact").rglob("*.py")
        if "torch._" in path.read_text("utf-8").replace("fastact.torch._", "")
    ]
    assert modules == ["fastact._tensors"]
