"""Running voltrl's commands as a user would, and setting out what they gave."""

import csv
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from statistics import median
from typing import NamedTuple
from unittest.mock import patch

import psutil

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


class Result(NamedTuple):
    name: str
    measured: str
    target: str = ""
    met: bool = True


class Run(NamedTuple):
    folder: Path
    seconds: float
    """From the command's start to its exit."""
    peak_bytes: int

    @property
    def steps(self) -> int:
        return json.loads((self.folder / "summary.json").read_text())["env_steps"]

    def logged(self, name: str, beside: str | None = None) -> list[float]:
        """A column of `metrics.csv`, or another's values in the rows that have that one."""
        with (self.folder / "metrics.csv").open(newline="") as file:
            return [float(row[beside or name]) for row in csv.DictReader(file) if row[name]]

    def evaluate(self, episodes: int, *changes: str) -> dict[str, float]:
        command = ("-m", "voltrl", "eval", self.folder, "--episodes", episodes, "--json", *changes)
        printed = output(*command)
        note(*changes, printed.strip())
        return json.loads(printed)


@dataclass
class Trained:
    """What `runs` has done since this was last cleared, for the page."""

    commands: list[str] = field(default_factory=list)
    seeds: set[int] = field(default_factory=set)
    folders: list[Path] = field(default_factory=list)
    at_once: bool = False
    """Whether a command's seeds train at the same time, each on its share of the cores."""

    def clear(self) -> None:
        for folder in self.folders:
            shutil.rmtree(folder)
        self.commands, self.seeds, self.folders = [], set(), []


TRAINED = Trained()


def runs(seeds: Sequence[int], *settings: str, init_from: Run | None = None) -> Iterator[Run]:
    """One training per seed."""
    command = " ".join(settings) + (" init_from=THAT" if init_from else "")
    if command not in TRAINED.commands:
        TRAINED.commands.append(command)
    if init_from:
        settings = (*settings, f"init_from='{init_from.folder}'")

    def train(seed: int, cores: list[int] | None = None) -> Run:
        folder = Path(tempfile.mkdtemp())
        TRAINED.folders.append(folder)
        TRAINED.seeds.add(seed)
        if cores:
            # Of this thread alone, whose children inherit it.
            os.sched_setaffinity(0, cores)
        run = Run(folder, *watch(train_command(str(folder), *settings, f"seed={seed}")))
        note(" ".join(settings), f"seed {seed}: {run.seconds:.0f} s", f"{run.steps:,} steps")
        return run

    if not TRAINED.at_once:
        yield from map(train, seeds)
        return
    cores = sorted(os.sched_getaffinity(0))
    count = min(len(seeds), len(cores))
    shares = [cores[first::count] for first in range(count)]
    for first in range(0, len(seeds), count):
        with ThreadPoolExecutor(count) as pool:
            yield from pool.map(train, seeds[first:], shares)


def runs_on_one_core_each(
    seeds: Sequence[int], command: str, tasks: Sequence[str]
) -> dict[str, list[Run]]:
    """For each task, a training per seed of the command with that task in place of its `{}`."""
    cores = SimpleQueue[int]()
    for core in os.sched_getaffinity(0):
        cores.put(core)

    def train(task: str, seed: int) -> Run:
        TRAINED.folders.append(folder := Path(tempfile.mkdtemp()))
        settings = (*command.format(task).split(), f"seed={seed}", "checkpoint.keep_best=0")
        os.sched_setaffinity(0, [core := cores.get()])
        try:
            run = Run(folder, *watch(train_command(str(folder), *settings)))
        finally:
            cores.put(core)
        note(task, f"seed {seed}: {run.seconds:.0f} s", f"score {run.logged('eval/score')[-1]:.4g}")
        return run

    TRAINED.commands += [command.format("TASK")] if len(tasks) > 2 else map(command.format, tasks)
    TRAINED.seeds.update(seeds)
    with ThreadPoolExecutor(cores.qsize()) as pool:
        jobs = {task: [pool.submit(train, task, seed) for seed in seeds] for task in tasks}
        return {task: [job.result() for job in each] for task, each in jobs.items()}


def last_scores(trained: list[Run]) -> list[float]:
    """No decision of these runs rests on an evaluation, so their last ones are unbiased."""
    return [run.logged("eval/score")[-1] for run in trained]


def with_puzzles() -> str:
    return os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(HERE)]))


def at_least(name: str, figures: Sequence[float], style: str, target: float) -> Result:
    met = median(figures) >= target
    return Result(name, spread(figures, style), f"at least {target:{style}}", met)


def at_most(name: str, figures: Sequence[float], style: str, target: float) -> Result:
    met = median(figures) <= target
    return Result(name, spread(figures, style), f"at most {target:{style}}", met)


def train_command(folder: str, *settings: str) -> list[str]:
    return [sys.executable, str(ROOT / "train.py"), *settings, f"run_dir='{folder}'"]


def watch(command: list[str], every: float = 0.5) -> tuple[float, int]:
    """Run a command. Returns its seconds, and the peak of its processes' summed resident bytes."""
    began, peak = time.monotonic(), 0
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command, stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
                process.wait(every)
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{' '.join(command)} failed:\n{log.read()}")
    return time.monotonic() - began, peak


@contextmanager
def one_core() -> Iterator[None]:
    """For this process and all that it starts meanwhile."""
    process = psutil.Process()
    cores = process.cpu_affinity()
    process.cpu_affinity(cores[:1])
    try:
        with patch.dict(os.environ, OMP_NUM_THREADS="1"):
            yield
    finally:
        process.cpu_affinity(cores)


def output(*arguments: object, python: object = sys.executable) -> str:
    return subprocess.check_output([str(python), *map(str, arguments)], text=True)


def spread(figures: Sequence[float], style: str) -> str:
    each = "; ".join(format(figure, style) for figure in figures)
    return f"{median(figures):{style}} ({each})" if len(figures) > 1 else each


def note(*parts: str) -> None:
    print(*parts, sep=", ", file=sys.stderr, flush=True)
