"""Formats Markdown tables and writes them into the marked sections of a page."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    table = [[str(value).replace("|", "\\|") for value in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    return "\n".join(
        "| " + " | ".join(map(str.ljust, row, widths, strict=True)) + " |" for row in table
    )


def render_sections(page: Path, sections: dict[str, str]) -> str:
    """Returns the text of `page` with `sections[name]` between <!-- name --> and <!-- end -->."""
    text = page.read_text(encoding="utf-8")
    for name, body in sections.items():
        match = re.search(rf"<!-- {name} -->\n(.*?)<!-- end -->", text, re.DOTALL)
        if not match:
            raise ValueError(f"{page} has no section marker <!-- {name} -->")
        text = f"{text[: match.start(1)]}\n{body}\n\n{text[match.end(1) :]}"
    return text


def write_sections(page: Path, sections: dict[str, str]) -> None:
    page.write_text(render_sections(page, sections), encoding="utf-8")
