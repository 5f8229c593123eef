"""Text and tables for a terminal."""

import textwrap
from collections.abc import Sequence
from typing import Any


def wrapped(line: str, indent: int = 2) -> str:
    return textwrap.fill(line, 100, subsequent_indent=" " * indent, break_on_hyphens=False)


def printable(text: str) -> str:
    """The text without control characters, which a font lacks and a terminal would obey."""
    return "".join(each if each.isprintable() else "?" for each in text)


def aligned(rows: Sequence[Sequence[Any]]) -> str:
    cells = [[as_text(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def as_text(value: Any) -> str:
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.5g}"
    return "-" if value is None else printable(str(value))
