"""Runs the code blocks in the documentation, and the examples."""

import re
import runpy
import sys

import pytest

import fastact
from tests.support import ROOT
from tools.cython_client import build_extension

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def find_code_blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE
    )


@pytest.mark.parametrize(
    "page", [p for p in PAGES if find_code_blocks(p, "python")], ids=lambda p: p.name
)
def test_code_blocks_run(page, tmp_path, monkeypatch, set_threads):
    """A page's blocks share their variables, and can import its Cython block as `layer`."""
    for source in find_code_blocks(page, "cython"):
        build_extension("layer", source, tmp_path)
        monkeypatch.syspath_prepend(tmp_path)
    variables = {}
    for source in find_code_blocks(page, "python"):
        if "import torch" in source:
            pytest.importorskip("torch")
        exec(compile(source, page.name, "exec"), variables)


def test_migration_table_names_resolve_unless_documented_as_unsupported():
    table, notes = (ROOT / "docs" / "migrating.md").read_text("utf-8").split("`fastact.get` takes")
    unsupported_names = re.findall(r"`(\w+)`", notes.partition("which need")[0])
    rows = [line.split("|")[1:-1] for line in table.splitlines() if line.startswith("| `")]
    assert len(rows) > 40
    for fastact_column, *library_columns in rows:
        function = getattr(fastact, re.search(r"`(\w+)", fastact_column)[1])
        for name in re.findall(r"(?:^|\| |, )`(?:\w+\.)*(\w+)", "|".join(["", *library_columns])):
            if name in unsupported_names:
                with pytest.raises(ValueError, match="unknown activation"):
                    fastact.get(name)
            else:
                # "gelu" and "swish" each appear in two rows.
                overrides = {"gelu": fastact.gelu, "swish": fastact.swish}
                assert fastact.get(name) is overrides.get(name.lower(), function), name


def test_training_example_reduces_the_loss(capsys):
    module_globals = runpy.run_module("examples.train_prelu", run_name="__main__")
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", capsys.readouterr().out)]
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < 0.1 * losses[0]
    assert abs(module_globals["slopes"] - 0.25).max() > 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "expected"), [("mlp_block", "256"), ("minilm", "0.74"), ("smollm", "Paris")]
)
def test_pretrained_example_matches_reference(example, expected, capsys, monkeypatch):
    pytest.importorskip("tokenizers")
    monkeypatch.setattr("sys.argv", [example])
    # Another example may have imported this one.
    monkeypatch.delitem(sys.modules, f"examples.{example}", raising=False)
    runpy.run_module(f"examples.{example}", run_name="__main__")
    output = capsys.readouterr().out
    assert expected in output
    assert max(map(float, re.findall(r"largest difference (\S+)", output))) < 1e-4
