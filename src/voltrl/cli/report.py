"""Compare runs: learning curves and a table, with the runs grouped by the settings that differ."""

import argparse
import csv
from collections.abc import Iterable
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np

from voltrl.cli.printing import aligned
from voltrl.runs import comparing
from voltrl.runs.curves import MOST_CURVES, draw
from voltrl.runs.files import write_output


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="voltrl report", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="run folders, or folders above them")
    parser.add_argument("--metric", default="eval/score", help="default: %(default)s")
    parser.add_argument("--lowest", action="store_true", help="rank the lowest metric first")
    parser.add_argument("--output", "-o", type=Path, default="report", help="default: %(default)s")
    options = parser.parse_intermixed_args(arguments)
    groups = comparing.group_runs(comparing.read_runs(options.runs, options.metric), options.lowest)

    table = [_row(group) for group in groups]
    points = (
        {"environment": group.environment, "group": group.label, "axis": axis}
        | dict(zip(("x", "iqm", "low", "high"), point, strict=True))
        for group in groups
        for axis in comparing.AXES
        for point in group.curve(axis).T.tolist()
    )
    files = {f"curves.{suffix}": image for suffix, image in draw(groups, options.metric).items()}
    files["curves.csv"] = _csv(points)
    files["table.csv"] = _csv(
        row | group.settings for row, group in zip(table, groups, strict=True)
    )
    for name, content in files.items():
        write_output(options.output / name, content)

    print(aligned([list(table[0]), *(list(row.values()) for row in table)]))
    print(f"iqm is the interquartile mean of the runs' last {options.metric}, with a 95% interval.")
    if any(1 < len(group.runs) < 5 for group in groups):
        print("With fewer than five runs, such an interval is too narrow.")
    if any(row["unfinished"] or row["no_result"] for row in table):
        print("Take care: unfinished runs count as they stand, and those with no result do not.")
    if any(group.begins_late for group in groups):
        print("A curve begins only once all its runs have logged. Try --metric train/return.")
    if len(groups) > MOST_CURVES:
        print(f"The figure has each environment's best {MOST_CURVES} groups.")
    print(f"Wrote {', '.join(files)} in {options.output}")


def _row(group: comparing.Group) -> dict[str, Any]:
    low, high = comparing.bootstrap_interval(group.final()).tolist()
    return {
        "environment": group.environment,
        "group": group.label,
        "runs": len(group.runs),
        "unfinished": sum(not run.finished for run in group.runs),
        "no_result": group.no_result,
        "iqm": float(comparing.interquartile_mean(group.final())),
        "low": low if len(group.runs) > 1 else None,
        "high": high if len(group.runs) > 1 else None,
        "mean": float(group.final().mean()),
        **{axis: round(np.median(group.final(axis))) for axis in comparing.AXES},
    }


def _csv(given: Iterable[dict[str, Any]]) -> bytes:
    rows, text = list(given), StringIO()
    columns = list(dict.fromkeys(key for row in rows for key in row))
    writer = csv.writer(text)
    for row in [columns, *(map(row.get, columns) for row in rows)]:
        writer.writerow(map(_as_text, row))
    return text.getvalue().encode()


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run text that begins as a formula does."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell
