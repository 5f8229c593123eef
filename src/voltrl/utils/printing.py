"""Text and tables for a terminal."""

import textwrap
from collections.abc import Sequence
from typing import Any


def wrapped(line: str, indent: int = 2) -> str:
    return textwrap.fill(line, 100, subsequent_indent=" " * indent, break_on_hyphens=False)


def aligned(rows: Sequence[Sequence[Any]]) -> str:
    cells = [[_text(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _text(value: Any) -> str:
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.5g}"
    # A terminal would obey a control character in a name.
    return "-" if value is None else "".join(c if c.isprintable() else "?" for c in str(value))
