"""Compare runs: curves, a table and a page, with the runs grouped by the settings that differ."""

import argparse
import csv
from collections.abc import Iterable, Iterator, Sequence
from io import StringIO
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from voltrl.cli.clips import clips_of
from voltrl.runs.comparing import (
    Group,
    Run,
    group_runs,
    interquartile_mean,
    read_runs,
    suite_groups,
)
from voltrl.runs.curves import MOST_CURVES, draw
from voltrl.runs.files import write_output
from voltrl.runs.metric_reading import AXES
from voltrl.runs.page import page
from voltrl.utils.printing import aligned, printable, wrapped

_MOST_FOLDERS_NAMED = 10


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="voltrl report", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="run folders, or folders above them")
    parser.add_argument("--metric", default="eval/score", help="default: %(default)s")
    parser.add_argument("--lowest", action="store_true", help="rank the lowest metric first")
    parser.add_argument("--suite", action="store_true", help="pool the environments' runs")
    parser.add_argument("--output", "-o", type=Path, default="report", help="default: %(default)s")
    parser.add_argument("--no-clips", action="store_true", help="leave clips out of the page")
    parser.add_argument("--trust", action="store_true", help="record clips with the runs' own code")
    options = parser.parse_intermixed_args(arguments)
    grouping = suite_groups if options.suite else group_runs
    groups = grouping(read_runs(options.runs, options.metric), options.lowest)

    table = [_row(group) for group in groups]
    keys = list(dict.fromkeys(key for group in groups for key in group.settings))
    keys = [key for key in keys if key not in table[0]]
    points = (
        (group.environment, group.label, axis, *point)
        for group in groups
        for axis in (AXES if group.runs else ())
        for point in group.curve(axis).T.tolist()
    )
    files = {f"curves.{suffix}": image for suffix, image in draw(groups, options.metric).items()}
    files["curves.csv"] = _csv(("environment", "group", "axis", "x", "iqm", "low", "high"), points)
    files["table.csv"] = _csv(
        [*table[0], *keys],
        (
            [*row.values(), *(_setting(group, key) for key in keys)]
            for row, group in zip(table, groups, strict=True)
        ),
    )
    notes = list(_notes(groups, options.metric))
    clips = {} if options.no_clips else clips_of(groups, options.trust)
    unshown = {x.environment for x in groups if ":" in x.environment} - clips.keys()
    hint = "If your environment can render, voltrl record or --trust gives this page a clip."
    page_notes = notes + [hint] * bool(unshown and not (options.no_clips or options.trust))
    files["report.html"] = page(groups, table, options.metric, page_notes, clips)
    for name, content in files.items():
        write_output(options.output / name, content)

    shown = [key for key in table[0] if any(row[key] for row in table) or key in ("iqm", "mean")]
    print(aligned([shown, *([row[key] for key in shown] for row in table)]))
    for note in notes:
        print(wrapped(printable(note)))
    print(wrapped(f"Wrote {', '.join(files)} in {options.output}"))


def _row(group: Group) -> dict[str, Any]:
    scores, seeds = group.compared(), [*group.runs, *group.no_result]
    ends = group.interval(scores).tolist() if group.runs else [np.nan] * 2
    low, high = (None if np.isnan(end) else end for end in ends)
    ends_later = group.step < np.inf and all(run.finished for run in seeds) and not group.no_result
    return {
        "environment": group.environment,
        "rank": group.rank,
        "group": group.label,
        "runs": len(group.members),
        "seeds": len(group.runs),
        "repeats": len(group.repeats),
        "no_result": len(group.no_result),
        "unfinished": sum(not run.finished for run in seeds),
        "failed": sum(run.status == "failed" for run in group.members),
        "reached_goal": sum(run.goal is not None for run in group.runs),
        "iqm": float(interquartile_mean(scores)) if group.runs else None,
        "low": low,
        "high": high,
        "mean": float(scores.mean()) if group.runs else None,
        **{x: round(np.median(group.compared(x))) if group.runs else None for x in AXES},
        "random": group.chance,
        "final_iqm": float(interquartile_mean(group.final())) if ends_later else None,
    }


def _notes(groups: list[Group], metric: str) -> Iterator[str]:
    yield f"iqm is the interquartile mean of the seeds' {metric}, with a 95% interval."
    if any(run.task for x in groups for run in x.runs):
        yield "In a suite, seeds counts the runs of all tasks. An interval needs two on each."
    if any(1 < len(x.runs) / len({run.task for run in x.runs}) < 5 for x in groups if x.runs):
        yield "With fewer than five seeds, such an interval is too narrow."
    for environment, each in groupby(groups, lambda group: group.environment):
        for note in _notes_on_one_environment(list(each), metric):
            yield f"{environment}: {note}"
    if stopped := [run for group in groups for run in group.runs if run.goal is not None]:
        yield (
            "A run that stopped on stop_at_score is ranked as having exactly that score, and of "
            "equal groups the one with fewer steps comes first."
        )
    if lucky := [run for run in stopped if run.settings.get("eval.confirm_episodes") == 0]:
        yield (
            "With eval.confirm_episodes=0, a run may stop on a lucky score. "
            f"Measure these runs with voltrl eval before you quote it: {_folders(lucky)}."
        )
    if any(group.begins_late for group in groups):
        yield "A curve begins only once all its runs have logged. Try --metric train/return."


def _notes_on_one_environment(groups: list[Group], metric: str) -> Iterator[str]:
    runs, step = [run for group in groups for run in group.runs], groups[0].step
    if keys := groups[0].unlabelled:
        yield f"the groups also differ in {', '.join(keys)}. table.csv has the values."
    machines = [run.machine for run in runs]
    names = dict.fromkeys(name for machine in machines for name in machine)
    for name in (name for name in names if name not in runs[0].settings):
        if len(values := sorted({str(x[name]) for x in machines if x.get(name)})) > 1:
            yield f"the runs differ in their {name} ({'; '.join(values)}), which parts no group."
    if last := [run for run in runs if not run.finished and run.steps == step]:
        yield (
            f"all runs are compared at {step:,.0f} steps, the furthest that {_folders(last)} got. "
            "final_iqm has the last values of the groups that are finished."
        )
    if failed := [run for run in runs if run.status == "failed"]:
        yield f"a group has no rank if a seed failed or ended on NaN: {_folders(failed)}."
    if missing := [run for group in groups for run in group.no_result]:
        yield (
            f"a group has no rank if a seed has no {metric} to compare, and its figures are of "
            f"the other seeds alone: {_folders(missing)}."
        )
    if repeats := [run for group in groups for run in group.repeats]:
        yield (
            "a run with the settings and seed of another is a repeat, and no further seed, if it "
            f"has the same results or was left unfinished: {_folders(repeats)}."
        )
    if any(group.is_parted for group in groups):
        yield (
            "some runs repeat the settings and seed of another with other results. Their code may "
            "differ, so they are in groups of their own, each named after its first folder."
        )
    if len(groups) > MOST_CURVES:
        yield f"the figure has the first {MOST_CURVES} groups."


def _folders(runs: list[Run]) -> str:
    named = ", ".join(str(run.folder) for run in runs[:_MOST_FOLDERS_NAMED])
    return named + (f" and {more} more" if (more := len(runs) - _MOST_FOLDERS_NAMED) > 0 else "")


def _setting(group: Group, key: str) -> Any:
    """A setting's cell. None is spelt out, since an empty cell means that the group lacks it."""
    value = group.settings.get(key, "")
    return value if isinstance(value, int | float) else str(value)


def _csv(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> bytes:
    writer = csv.writer(text := StringIO())
    writer.writerow(map(_as_text, columns))
    writer.writerows(map(_as_text, row) for row in rows)
    return text.getvalue().encode(errors="replace")


def _as_text(cell: Any) -> Any:
    """Quote text that begins like a formula, which a spreadsheet would run."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@"))
    return f"'{cell}" if is_formula else cell
