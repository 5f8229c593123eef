"""Reading run folders, and grouping them by the settings in which they differ."""

import csv
import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from voltrl.runs.folder import DEFAULTS_FILE, read_record
from voltrl.settings.checks import SetupError, suggest, unreadable
from voltrl.settings.defaults import flatten

_RESAMPLES = 2000
AXES = ("env_steps", "wall_seconds")
_POINTS = 200
_NO_DIFFERENCE = ("seed", "run_dir", "logger", "checkpoint", "registry", "worker")

_log = logging.getLogger(__name__)


@dataclass
class Run:
    folder: Path
    settings: dict[str, Any]
    finished: bool
    logged: dict[str, np.ndarray]
    """The `metric`, and the `AXES` beside it."""

    @property
    def steps(self) -> float:
        """Where it last logged the metric; -1 if it never did."""
        return self.logged["env_steps"].max(initial=-1)


@dataclass
class Group:
    """Runs that differ only in their seeds."""

    environment: str
    label: str
    settings: dict[str, Any]
    """Those in which any groups of its environment differ."""
    runs: list[Run]
    no_result: int
    """How many more never logged the metric."""

    @property
    def begins_late(self) -> bool:
        """Whether most of what was logged lies before the curve, which needs every run."""
        steps = [run.logged["env_steps"] for run in self.runs]
        return bool((np.hstack(steps) < max(each[0] for each in steps)).mean() > 0.5)

    def final(self, name: str = "metric") -> np.ndarray:
        return np.array([run.logged[name][-1] for run in self.runs])

    def curve(self, axis: str) -> np.ndarray:
        """[4, points]: the axis, the interquartile mean, and its interval.

        A run that has finished stays at its last value. An unfinished one ends the curve.
        """
        ends = self.final(axis)
        unfinished = ends[[not run.finished for run in self.runs]]
        start = max(run.logged[axis][0] for run in self.runs)
        end = max(start, unfinished.min(initial=ends.max()))
        # With the places that were logged, if those are few, so that no corner is cut.
        grid = np.unique(np.hstack([start, end, *(run.logged[axis] for run in self.runs)]))
        grid = grid[(start <= grid) & (grid <= end)]
        grid = grid if len(grid) <= _POINTS else np.linspace(start, end, _POINTS)
        each = np.stack([np.interp(grid, r.logged[axis], r.logged["metric"]) for r in self.runs], 1)
        return np.vstack([grid, interquartile_mean(each), bootstrap_interval(each)])


def read_runs(paths: Iterable[Path], metric: str) -> list[Run]:
    """Those at or below these folders."""
    folders: dict[Path, Path] = {}
    for path in paths:
        found = [file.parent for file in sorted(path.expanduser().rglob("summary.json"))]
        found = [folder for folder in found if (folder / "config.yaml").is_file()]
        if not found:
            raise SetupError(f"There is no run in {path}. Name run folders, or ones above them.")
        folders |= {folder.resolve(): folder for folder in found}
    runs, known = [], set[str]()
    for folder in folders.values():
        columns, rows = _read_metrics(folder / "metrics.csv", metric)
        known.update(columns)
        finished = read_record(folder / "summary.json").get("status") == "finished"
        settings = flatten(read_record(folder / "config.yaml"))
        logged = dict(zip(("metric", *AXES), rows.T, strict=True))
        runs.append(Run(folder, settings, finished, logged))
    _fill_in_later_settings(runs)
    if all(run.steps < 0 for run in runs):
        raise SetupError(f"No run has logged {metric}. {suggest(metric, known - {metric})}")
    for run in (run for run in runs if run.steps < 0):
        _log.warning("Warning: %s has logged no %s, and is left out.", run.folder, metric)
    return runs


def group_runs(runs: Sequence[Run], lowest_is_best: bool = False) -> list[Group]:
    """Environment after environment, with the best first."""
    by_environment = defaultdict(list)
    for run in runs:
        kind = str(run.settings.get("env.class_path")).rpartition(".")[2].removesuffix("Settings")
        by_environment[run.settings.get("env.id") or kind].append(run)
    groups = []
    for environment, own in by_environment.items():
        keys = dict.fromkeys(key for run in own for key in run.settings)
        varied = [k for k in keys if k.split(".")[0] not in _NO_DIFFERENCE and _kinds(own, [k]) > 1]
        alike: dict[str, dict[Any, Run]] = defaultdict(dict)
        for run in sorted(own, key=lambda run: (run.finished, run.steps), reverse=True):
            first = alike[_values(run, varied)].setdefault(run.settings.get("seed"), run)
            if first is not run:
                _log.warning("Warning: %s repeats %s, and is left out.", run.folder, first.folder)
        telling, found = _telling(own, varied), []
        for by_seed in alike.values():
            if not (members := [run for run in by_seed.values() if run.steps >= 0]):
                continue
            settings = {key: members[0].settings.get(key) for key in varied}
            named = (key for key in telling if key in members[0].settings)
            words = (str(settings[k]) if k == "name" else f"{k}={settings[k]}" for k in named)
            label = ", ".join(words) or str(members[0].settings.get("name") or "run")
            no_result = len(by_seed) - len(members)
            found.append(Group(str(environment), label, settings, members, no_result))
        found.sort(key=lambda g: float(interquartile_mean(g.final())), reverse=not lowest_is_best)
        groups += found
    return groups


def _fill_in_later_settings(runs: Sequence[Run]) -> None:
    """Where an earlier voltrl made a run, it had the defaults of the settings that came since."""

    def kind(run: Run) -> str:
        return _values(run, ["model.class_path", "data.class_path", "env.class_path"])

    later: dict[str, dict[str, Any]] = defaultdict(dict)
    for run in runs:
        plain = read_record(run.folder / DEFAULTS_FILE).get("plain", {})
        later[kind(run)] |= {key: plain[key] for key in plain if key in run.settings}
    for run in runs:
        run.settings |= {k: v for k, v in later[kind(run)].items() if k not in run.settings}


def _telling(runs: Sequence[Run], varied: list[str]) -> list[str]:
    """Enough of the keys to tell the groups apart. Another algorithm brings dozens that differ."""
    chosen = [key for key in varied if key == "name"]
    while _kinds(runs, chosen) < _kinds(runs, varied):
        chosen.append(max(varied, key=lambda key: _kinds(runs, [*chosen, key])))
    return chosen


def _values(run: Run, keys: Sequence[str]) -> str:
    return json.dumps([run.settings.get(key) for key in keys], default=str)


def _kinds(runs: Sequence[Run], keys: Sequence[str]) -> int:
    return len({_values(run, keys) for run in runs})


def _read_metrics(path: Path, metric: str) -> tuple[Sequence[str], np.ndarray]:
    """The file's columns; and [rows, 3], the metric and the axes wherever it is a finite number."""
    if not path.is_file():
        return [], np.zeros((0, 3))
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.DictReader(file)
            # A line that is still being written has cells missing.
            found, axes = [], dict.fromkeys(AXES, "0")
            for row in (row for row in reader if None not in row.values()):
                # The first release wrote a callback's own metrics without the axes.
                axes = {name: row[name] or before for name, before in axes.items()}
                if row.get(metric):
                    found.append([*map(float, (row[metric], *axes.values()))])
            rows, columns = np.array(found), reader.fieldnames or []
    except OSError as error:
        raise unreadable(path, error) from error
    except (KeyError, ValueError, csv.Error) as error:
        raise SetupError(f"{path} is not as training wrote it ({error}). Restore it.") from error
    rows = rows.reshape(-1, 3)
    return columns, rows[np.isfinite(rows).all(1)]


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Over the last axis, without the lowest and the highest quarter, each rounded down."""
    runs = scores.shape[-1]
    return np.sort(scores)[..., runs // 4 : runs - runs // 4].mean(-1)


def bootstrap_interval(scores: np.ndarray) -> np.ndarray:
    """[2, ...]: the 95% percentile interval of that, by resampling the runs. NaN for one run."""
    runs = scores.shape[-1]
    draws = np.random.default_rng(0).integers(runs, size=(_RESAMPLES, runs))
    interval = np.percentile(interquartile_mean(scores[..., draws]), [2.5, 97.5], axis=-1)
    return interval if runs > 1 else interval * np.nan
