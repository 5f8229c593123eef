"""Reading one metric out of `metrics.csv`."""

import csv
from collections.abc import Iterator
from io import StringIO
from pathlib import Path
from typing import NamedTuple

import numpy as np

from voltrl.migrations import with_axes
from voltrl.utils.errors import SetupError
from voltrl.utils.reading import read_text

AXES = ("env_steps", "wall_seconds")


class Logged(NamedTuple):
    columns: list[str]
    """The names of all the file's metrics."""
    values: dict[str, np.ndarray]
    """The `metric` wherever it is finite, and the `AXES` beside it, in the order of the steps."""
    diverged: bool
    """Whether the last value is not finite."""


def read_metric(path: Path, metric: str, finished: bool) -> Logged:
    reader = csv.reader(StringIO(read_text(path) if path.is_file() else ""), strict=True)
    filled = (cells for cells in reader if any(map(str.strip, cells)))
    try:
        columns = [name.strip() for name in next(filled, [])]
        rows = with_axes(_rows(filled, columns, metric, finished), AXES)
        found = [[float(row[name]) for name in (metric, *AXES)] for row in rows if row[metric]]
    except (ValueError, csv.Error) as error:
        raise SetupError(
            f"{path}, line {reader.line_num}, is not as training wrote it ({error!s:.100}). "
            "Restore the file."
        ) from error
    table = np.array(found).reshape(-1, 3)
    table = table[np.lexsort((table[:, 2], table[:, 1]))]
    finite = np.isfinite(table).all(1)
    table = table[finite]
    # A later value at the same step replaces the earlier, as a score on fresh episodes does.
    table = table[np.diff(table[:, 1], append=np.inf) > 0]
    values = dict(zip(("metric", *AXES), table.T, strict=True))
    return Logged(columns, values, diverged=not finite[-1:].all())


def _rows(
    lines: Iterator[list[str]], columns: list[str], metric: str, finished: bool
) -> Iterator[dict[str, str]]:
    # A run that has logged nothing has only the first column.
    for name in (*AXES, metric) if columns not in ([], [AXES[0]]) else ():
        if columns.count(name) > 1 or (name in AXES and name not in columns):
            raise ValueError(f"it needs one column {name}, among columns that commas separate")
    places = {name: columns.index(name) for name in (*AXES, metric) if name in columns}
    for cells in lines:
        if len(cells) != len(columns):
            # The last line of an unfinished run may be half written.
            if len(cells) < len(columns) and not finished and next(lines, None) is None:
                return
            raise ValueError(f"a row has {len(cells)} cells, and the header {len(columns)}")
        yield {metric: ""} | {name: cells[place].strip() for name, place in places.items()}
