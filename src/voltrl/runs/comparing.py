"""Finding runs, grouping them by their settings, and ranking the groups.

Besides their settings, runs are told apart by their callbacks, the objects given in Python, the
content of their files, the precision and voltrl's version. What cannot change learning is ignored,
such as `run_dir`, `logger`, `checkpoint` and `registry`. Devices and libraries' versions are
listed, but split no group.

Runs with the same settings and seed never count as two seeds. The second counts under `repeats` if
it has the same results, or is unfinished and behind. Otherwise it starts another group, since the
code may differ.

Groups are ranked within each environment, by their runs' last values:

- If some runs are `unfinished`, all are compared at the last step that those have all reached, by
  interpolation. `final_iqm` then has the last values of the finished groups.
- A group has no `rank` if a seed `failed`, ended on NaN or infinity, or has `no_result`, as an
  unfinished run does that ended before another's first value.
- A run that stopped on `stop_at_score` counts under `reached_goal`, and is ranked as having exactly
  that score. Of equal groups, the one with fewer steps comes first.

A curve begins once all its runs have logged the metric, and ends where an unfinished run ends. A
finished run is held at its last value. A figure shows the first 12 groups of each environment. The
page diagnoses up to 200 runs. Its clip is the `recording.gif` of each environment's best group, or
else 200 new steps, for up to three environments.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from voltrl.runs.metric_reading import read_metric
from voltrl.runs.stored import DEFAULTS_FILE, RunRecord, read_run, surveys_in
from voltrl.utils.errors import SetupError, suggest, unreadable
from voltrl.utils.flat import Flat, flatten

_BATCHES, _RESAMPLES_IN_A_BATCH = 10, 200
_POINTS = 200
# These say where a run is kept and how it is watched. None changes what it learns.
_NO_DIFFERENCE = {
    *("seed", "run_dir", "logger", "checkpoint", "registry", "replay.memmap_dir"),
    *("worker.timeout", "worker.restarts", "worker.ray_address", "trainer.default_root_dir"),
    *("trainer.enable_progress_bar", "trainer.enable_model_summary"),
}
_STATUSES = ("finished", "interrupted", "failed")
_VERSION = "voltrl version"
_NO_CALLBACKS = {"callbacks": "none"}


@dataclass(eq=False)
class Run:
    folder: Path
    settings: Flat
    """Its settings, its callbacks, the digests of its files, and voltrl's version."""
    machine: Flat
    """Its device and its libraries' versions, which do not make it another experiment."""
    status: str
    """The summary's status, or `failed` if its last value of the metric is not finite."""
    goal: float | None
    """The `stop_at_score` that ended it, if the metric is that score."""
    logged: dict[str, np.ndarray]
    """The `metric`, and the `AXES` beside it."""
    chance: float | None = None
    """The metric under random play, if it is the score and the run has measured that."""
    task: str = ""
    """Its environment, if it is pooled with the others of a suite."""

    @property
    def finished(self) -> bool:
        return self.status == "finished"

    @property
    def steps(self) -> float:
        """The step at which it last logged the metric, or -1 if it never did."""
        return self.logged["env_steps"].max(initial=-1)

    def at(self, step: float, name: str = "metric") -> float:
        """The value at a step, interpolated between logged ones and constant after the last."""
        return float(np.interp(min(step, self.steps), self.logged["env_steps"], self.logged[name]))


@dataclass
class Group:
    """Runs that differ only in their seeds."""

    environment: str
    label: str
    settings: Flat
    """Its values of the settings in which the groups of its environment differ."""
    unlabelled: list[str]
    """The settings in which those groups differ, and which their labels do not show."""
    runs: list[Run]
    """One run for each seed that has a result."""
    repeats: list[Run]
    """The runs that are left out because another has the same seed."""
    is_parted: bool
    """Whether another group has the same settings, and other results for some of its seeds."""
    no_result: list[Run] = field(default_factory=list)
    """The seeds that have no value at `step`."""
    step: float = np.inf
    """The step at which runs are compared. It is infinite if each gives its last value."""
    rank: int | None = None
    """Its place, or None if a seed failed or has no result, since the rest would flatter it."""

    @property
    def members(self) -> list[Run]:
        return [*self.runs, *self.no_result, *self.repeats]

    @property
    def begins_late(self) -> bool:
        """Whether most of what was logged lies before the curve, which needs every run."""
        steps = [run.logged["env_steps"] for run in self.runs]
        return bool(steps and (np.hstack(steps) < max(each[0] for each in steps)).mean() > 0.5)

    @property
    def chance(self) -> float | None:
        """The metric under random play, which a suite has only if each of its runs has."""
        known = [run.chance for run in self.runs if run.chance is not None]
        if self.runs and self.runs[0].task:
            whole = len(known) == len(self.runs)
            return float(interquartile_mean(np.array(known))) if whole else None
        return float(np.mean(known)) if known else None

    def compared(self, name: str = "metric") -> np.ndarray:
        return np.array([run.at(self.step, name) for run in self.runs])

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
        # The grid has the logged places themselves if they are few, so that no corner is cut.
        grid = np.unique(np.hstack([start, end, *(run.logged[axis] for run in self.runs)]))
        grid = grid[(start <= grid) & (grid <= end)]
        grid = grid if len(grid) <= _POINTS else np.linspace(start, end, _POINTS)
        each = np.stack([np.interp(grid, r.logged[axis], r.logged["metric"]) for r in self.runs], 1)
        return np.vstack([grid, interquartile_mean(each), self.interval(each)])

    def interval(self, scores: np.ndarray) -> np.ndarray:
        """The interval of the interquartile mean of [..., runs]."""
        tasks = [run.task for run in self.runs]
        return stratified_interval(scores, tasks) if any(tasks) else bootstrap_interval(scores)


def read_runs(paths: Iterable[Path], metric: str) -> list[Run]:
    """The runs in these folders or below them."""
    folders: dict[Path, Path] = {}
    for path in paths:
        if not (found := sorted(_run_folders(path.expanduser()), key=_by_number)):
            raise SetupError(f"There is no run in {path}. Name run folders, or ones above them.")
        folders |= {folder.resolve(): folder for folder in found}
    runs, known = [], set[str]()
    defaults: dict[str, Flat] = defaultdict(dict)
    for folder in folders.values():
        record = read_run(folder)
        run, columns = _read(folder, record, metric)
        plain = _section(record.defaults, "plain", folder / DEFAULTS_FILE)
        defaults[_kind(run)] |= {key: plain[key] for key in plain if key in run.settings}
        runs.append(run)
        known.update(columns)
    for run in runs:
        # A run from before a setting was added had its default.
        run.settings |= {k: v for k, v in defaults[_kind(run)].items() if k not in run.settings}
    if all(run.steps < 0 for run in runs):
        others = known - {metric}
        advice = suggest(metric, others) if others else "Let them train for longer."
        raise SetupError(f"No run has logged {metric}. {advice}")
    return runs


def group_runs(runs: Sequence[Run], lowest_is_best: bool = False) -> list[Group]:
    """The groups of each environment in turn, with the best first."""
    by_environment = defaultdict(list)
    for run in runs:
        by_environment[_environment(run)].append(run)
    return [
        group
        for environment, own in by_environment.items()
        for group in _ranked(list(_groups(environment, own)), lowest_is_best)
    ]


def suite_groups(runs: Sequence[Run], lowest_is_best: bool = False) -> list[Group]:
    """The groups over all environments together, with the best first."""
    tasks = list(dict.fromkeys(map(_environment, runs)))
    pooled = []
    for run in runs:
        own = {"env.id": f"{len(tasks)} tasks", "seed": (_environment(run), _seed(run))}
        pooled.append(replace(run, settings=run.settings | own, task=_environment(run)))
    groups = group_runs(pooled, lowest_is_best)
    for group in groups:
        counts = Counter(run.task for run in (*group.runs, *group.no_result))
        if counts[fewest := min(tasks, key=counts.__getitem__)] < max(counts.values()):
            raise SetupError(
                f"The group {group.label} has {counts[fewest]} of {max(counts.values())} seeds on "
                f"{fewest}, so its tasks would not count alike. Name runs with the same settings "
                "and as many seeds on every task, or leave out --suite."
            )
    return groups


def chances(groups: Sequence[Group]) -> list[tuple[float, list[Group]]]:
    """The metric under random play, for each set of groups that have played one environment."""
    alike = defaultdict(list)
    for group in (group for group in groups if group.chance is not None):
        own = group.settings.items()
        alike[
            _comparable({k: x for k, x in own if k.startswith("env.") and k != "env.num_envs"})
        ].append(group)
    return [(fmean(x.chance or 0 for x in each), each) for each in alike.values()]


def _environment(run: Run) -> str:
    kind = str(run.settings.get("env.class_path")).rpartition(".")[2].removesuffix("Settings")
    return str(run.settings.get("env.id") or kind)


def _run_folders(path: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise unreadable(error.filename, error) from error

    for top, below, _ in os.walk(path, onerror=refuse) if path.is_dir() else ():
        links = (Path(top, name) for name in below if Path(top, name).is_symlink())
        for folder in (Path(top), *links):
            missing = [x for x in ("summary.json", "config.yaml") if not (folder / x).is_file()]
            if not missing:
                yield folder
            elif (folder / DEFAULTS_FILE).is_file() and (folder / "metrics.csv").is_file():
                raise SetupError(
                    f"{folder} holds a run's metrics, but no {missing[0]}. Restore that, or name "
                    "only the other runs."
                )


def _by_number(folder: Path) -> str:
    """A sorting key that puts version_10 after version_9."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(folder))


def _read(folder: Path, record: RunRecord, metric: str) -> tuple[Run, list[str]]:
    """The run, and the names of all its metrics."""
    summary, file = record.summary, folder / "summary.json"
    versions = _section(summary, "versions", file)
    settings = flatten(record.config) | _NO_CALLBACKS | flatten(_section(summary, "origins", file))
    settings |= {_VERSION: versions.get("voltrl"), "precision": summary.get("precision")}
    machine = {f"{name} version": number for name, number in versions.items()}
    machine["device"] = summary.get("device")
    if (status := summary.get("status", "interrupted")) not in _STATUSES:
        raise SetupError(
            f"{file} has the status {status!r:.30}. Make it one of {', '.join(_STATUSES)}."
        )
    bar, stopped = settings.get("stop_at_score"), summary.get("stopped_by") == "stop_at_score"
    goal = bar if stopped and metric == "eval/score" and isinstance(bar, int | float) else None
    columns, logged, diverged = read_metric(folder / "metrics.csv", metric, status == "finished")
    random = surveys_in(summary, folder).get("random")
    is_score = random and metric in ("eval/score", f"eval/{random.score_name}")
    # In a game, training's opponents need not be the rival whom random play has met.
    is_score = is_score or (
        random and metric == f"train/{random.score_name}" and not random.has_rival
    )
    chance = random.score if random and is_score else None
    status = "failed" if diverged else status
    return Run(folder, settings, machine, status, goal, logged, chance), columns


def _section(record: dict[str, Any], key: str, file: Path) -> dict[str, Any]:
    if not isinstance(section := record.get(key, {}), dict):
        raise SetupError(f"{file} is damaged: its {key} are not a mapping. Restore it.")
    return section


def _kind(run: Run) -> str:
    """What decides a run's settings and their defaults."""
    keys = ("model.class_path", "data.class_path", "env.class_path", _VERSION)
    return repr([run.settings.get(key) for key in keys])


def _groups(environment: str, runs: list[Run]) -> Iterator[Group]:
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    values = {
        key: [_comparable(run.settings[key]) if key in run.settings else None for run in runs]
        for key in keys
        if _NO_DIFFERENCE.isdisjoint((key, key.partition(".")[0]))
    }
    varied = {key: column for key, column in values.items() if len(set(column)) > 1}
    shown = _distinguishing(varied)
    unlabelled = [key for key in varied if key not in shown]
    alike = defaultdict(list)
    for place, run in enumerate(runs):
        alike[tuple(column[place] for column in varied.values())].append(run)
    for members in alike.values():
        own = members[0].settings
        settings = {key: own[key] for key in varied if key in own}
        name = str(own.get("name") or "run")
        words = (name if key == "name" else f"{key}={own[key]}" for key in shown if key in own)
        label = ", ".join(words) or name
        repeats = _with_repeats(members)
        sets = _sets_of_seeds(list(repeats))
        for seeds in sets:
            named = f"{label}, from {seeds[0].folder}" if len(sets) > 1 else label
            again = [repeat for run in seeds for repeat in repeats[run]]
            yield Group(environment, named, settings, unlabelled, seeds, again, len(sets) > 1)


def _comparable(value: Any) -> str:
    """The same text for values that differ only in their spelling."""
    if isinstance(value, dict):
        return str(sorted((repr(key), _comparable(part)) for key, part in value.items()))
    if isinstance(value, list):
        return f"[{', '.join(map(_comparable, value))}]"
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def _distinguishing(varied: dict[str, list[str | None]]) -> list[str]:
    """Enough of the keys to tell the groups apart. Another algorithm brings dozens that differ."""

    def kinds(keys: Iterable[str]) -> int:
        return len(set(zip(*(varied[key] for key in keys), strict=True)))

    chosen, wanted = [key for key in varied if key == "name"], kinds(varied)
    while kinds(chosen) < wanted:
        chosen.append(max(varied, key=lambda key: kinds([*chosen, key])))
    return chosen


def _seed(run: Run) -> str:
    return str(run.settings.get("seed"))


def _with_repeats(runs: list[Run]) -> dict[Run, list[Run]]:
    """The runs that count, in their order, each with the runs of its seed that it stands for.

    A repeat has the same results, or is an unfinished attempt that was overtaken.
    """
    repeats: dict[Run, list[Run]] = {}
    furthest: dict[str, Run] = {}
    same: dict[tuple, Run] = {}
    for run in sorted(runs, key=lambda run: (run.finished, run.steps), reverse=True):
        results = (_seed(run), *(run.logged[x].tobytes() for x in ("env_steps", "metric")))
        first = furthest.setdefault(_seed(run), run)
        counted = same.setdefault(results, run if run.finished else first)
        repeats.setdefault(counted, []).extend([] if counted is run else [run])
    return {run: repeats[run] for run in runs if run in repeats}


def _sets_of_seeds(runs: list[Run]) -> list[list[Run]]:
    """Divide runs so that no set has a seed twice.

    Other results from the same settings and seed may come from edited code, which no record shows.
    """
    seen: Counter[str] = Counter()
    by_turn, in_a_row = defaultdict(list), [dict[str, Run]()]
    for run in runs:
        by_turn[seen[seed := _seed(run)]].append(run)
        seen[seed] += 1
        if seed in in_a_row[-1]:
            in_a_row.append({})
        in_a_row[-1][seed] = run
    # Neighbouring folders stay together, unless that takes more sets than are needed.
    return min([list(each.values()) for each in in_a_row], list(by_turn.values()), key=len)


def _ranked(groups: list[Group], lowest_is_best: bool) -> list[Group]:
    """Sort and rank the groups at the last step that every unfinished run has reached."""
    logged = [run for group in groups for run in group.runs if run.steps >= 0]
    start = max((run.logged["env_steps"][0] for run in logged), default=0)
    valued = {run for run in logged if run.finished or run.steps >= start}
    step = min((run.steps for run in valued if not run.finished), default=np.inf)
    for group in groups:
        group.no_result = [run for run in group.runs if run not in valued]
        group.runs, group.step = [run for run in group.runs if run in valued], step

    def is_whole(group: Group) -> bool:
        return not (group.no_result or any(run.status == "failed" for run in group.runs))

    groups.sort(key=lambda group: (not is_whole(group), _shortfall(group, lowest_is_best)))
    for rank, group in enumerate(filter(is_whole, groups), 1):
        group.rank = rank
    return groups


def _shortfall(group: Group, lowest_is_best: bool) -> tuple[float, float]:
    """A sorting key, best first. Overshooting a goal is luck, so there the steps decide."""
    if not group.runs:
        return np.inf, np.inf
    scores = [
        run.goal if run.goal is not None and run.steps <= group.step else run.at(group.step)
        for run in group.runs
    ]
    # Rounded, so that the means of equal goals are equal.
    score = float(f"{interquartile_mean(np.array(scores)):.12g}")
    return score if lowest_is_best else -score, float(np.median(group.compared("env_steps")))


# The interquartile mean of runs' scores, and its interval (Agarwal et al., arXiv:2108.13264)


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """The mean over the last axis without its lowest and highest quarter, each rounded down."""
    return _middle(np.sort(scores)).mean(-1)


def bootstrap_interval(scores: np.ndarray) -> np.ndarray:
    """[2, ...]: the interquartile mean's 95% bootstrap interval, or NaN for one run."""
    runs = scores.shape[-1]
    if runs == 1:
        return np.full((2, *scores.shape[:-1]), np.nan)
    # A resample of ranks is one set of weights for all the points of a curve, so no array has to
    # hold points x resamples x runs.
    ordered, random, means = np.sort(scores), np.random.default_rng(0), []
    for _ in range(_BATCHES):
        ranks = _middle(np.sort(random.integers(runs, size=(_RESAMPLES_IN_A_BATCH, runs))))
        counts = np.stack([np.bincount(row, minlength=runs) for row in ranks], 1)
        means.append(ordered @ counts / ranks.shape[1])
    return np.percentile(np.concatenate(means, -1), [2.5, 97.5], axis=-1)


def stratified_interval(scores: np.ndarray, tasks: Sequence[str]) -> np.ndarray:
    """As `bootstrap_interval`, but seeds are resampled within each task, which needs two."""
    strata = [np.flatnonzero(np.equal(tasks, task)) for task in dict.fromkeys(tasks)]
    if min(map(len, strata)) == 1:
        return np.full((2, *scores.shape[:-1]), np.nan)
    random, means = np.random.default_rng(0), []
    for _ in range(_BATCHES * _RESAMPLES_IN_A_BATCH):
        drawn = np.concatenate([random.choice(own, len(own)) for own in strata])
        means.append(interquartile_mean(scores[..., drawn]))
    return np.percentile(means, [2.5, 97.5], axis=0)


def _middle(ordered: np.ndarray) -> np.ndarray:
    runs = ordered.shape[-1]
    return ordered[..., runs // 4 : runs - runs // 4]
