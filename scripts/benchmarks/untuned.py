"""PPO's defaults: whether they learn ordinary tasks, and how soon beside Stable-Baselines3."""

import argparse
import io
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any
from unittest.mock import patch

import gymnasium

import voltrl
from benchmarks import racing
from benchmarks.marks import STEPS, TASKS, ZOO
from benchmarks.measuring import HERE, TRAINED, Result, at_most, note, spread, train_command
from voltrl.utils.machine import usable_cores

# Stable-Baselines3 is stopped once it has had this many times voltrl's time.
_LONGEST_WAIT = 8
# A whole number of rollouts under all the settings.
_FEW_STEPS = 131_072


def defaults(options: argparse.Namespace) -> Iterator[Result]:
    for name, scores in _for_each(final_score, options.tasks or TASKS, options.seeds):
        mark, style = TASKS[name].mark, ",.2f" if abs(TASKS[name].mark) < 10 else ",.0f"
        met = sum(score >= mark for score in scores) >= 0.8 * len(scores)
        yield Result(name, spread(scores, style), f"{mark:,} on four seeds in five", met)


def time_to_mark(options: argparse.Namespace) -> Iterator[Result]:
    gains = []
    for name, pairs in _for_each(
        both_times, options.tasks or [x for x in ZOO if x in TASKS], options.seeds
    ):
        ours, theirs, reached = zip(*pairs, strict=True)
        each = [min(peer / mine, _LONGEST_WAIT) for mine, peer, _ in pairs]
        gains.append(median(each))
        stopped = "" if all(reached) else f", {reached.count(False)} stopped short"
        yield Result(f"{name}: voltrl, seconds", spread(ours, ".1f").replace("inf", "never"))
        yield Result(f"{name}: SB3, seconds", spread(theirs, ".1f") + stopped)
        yield Result(f"{name}: times sooner", spread(each, ".1f"), "at least 1", gains[-1] >= 1)
    overall = geometric_mean(gains) if all(gains) else 0
    yield Result("Geometric mean: times sooner", f"{overall:.1f}", "at least 4", overall >= 4)


def new_tasks(options: argparse.Namespace) -> Iterator[Result]:
    names = options.tasks or [name for name in ZOO if name not in TASKS]
    for name, found in _for_each(both_scores, names, options.seeds):
        ours, our_seconds, theirs, their_seconds = (
            spread(x, ",.0f") for x in zip(*found, strict=True)
        )
        yield Result(f"{name}: voltrl", f"{ours} in {our_seconds} s")
        yield Result(f"{name}: SB3", f"{theirs} in {their_seconds} s")


def start_up(options: argparse.Namespace) -> Iterator[Result]:
    """From a command's start to its first environment step, against the libraries' imports."""
    imports, ratios = [], {algo: list[float]() for algo in ("ppo", "appo")}
    for _ in range(options.repeats):
        began = time.time()
        code = "import lightning, torchrl, time; print(time.time())"
        imports.append(float(subprocess.check_output([sys.executable, "-c", code])) - began)
        for algo, each in ratios.items():
            each.append(_seconds_to_first_step(algo) / imports[-1])
    yield Result("Importing lightning and torchrl, seconds", spread(imports, ".1f"))
    yield at_most("First step without workers, times that", ratios["ppo"], ".2f", 1.3)
    yield at_most("First step with a worker, times that", ratios["appo"], ".2f", 1.3)


def _seconds_to_first_step(algo: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        stamp = Path(folder, "stamp")
        env = ("env=gym", "env.id=first_step:Stamping", f"env.kwargs.file='{stamp}'")
        command = train_command(f"{folder}/run", f"algo={algo}", *env, "total_steps=1")
        began = time.time()
        subprocess.run(command, cwd=HERE, check=True, capture_output=True)
        return float(stamp.read_text()) - began


def final_score(name: str, seed: int) -> float:
    task = TASKS[name]
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        settings = racing.UNTUNED | {"eval.every_steps": STEPS, "eval.episodes": 1}
        run = voltrl.train(
            task.module + name,
            "ppo",
            total_steps=STEPS,
            seed=seed,
            run_dir=folder,
            settings=settings,
        )
        score = voltrl.evaluate(run, episodes=task.episodes)["return_mean"]
    note(name, f"seed {seed}: {score:.2f}")
    return score


def both_scores(name: str, seed: int) -> tuple[float, float, float, float]:
    """voltrl's return and seconds, and then SB3's, after equal steps and on the same episodes."""
    envs, began = racing.copies(partial(gymnasium.make, name)), time.monotonic()
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        settings = racing.UNTUNED | {"eval.every_steps": _FEW_STEPS, "eval.episodes": 1}
        run = voltrl.train(name, "ppo", _FEW_STEPS, seed, folder, settings=settings)
    seconds = time.monotonic() - began
    ours = racing.mean_return(envs, lambda seen: run.policy.predict(seen)[0])
    model, _, act = racing.zoo_ppo(name, seed)
    began = time.monotonic()
    model.learn(_FEW_STEPS)
    their_seconds = time.monotonic() - began
    return ours, seconds, racing.mean_return(envs, act), their_seconds


def both_times(name: str, seed: int) -> tuple[float, float, bool]:
    ours = racing.with_voltrl(name, seed)
    theirs, reached = racing.with_sb3(name, seed, _LONGEST_WAIT * ours)
    note(name, f"seed {seed}: {ours:.1f} s", f"SB3 {theirs:.1f} s", f"at the mark: {reached}")
    return ours, theirs, reached


def _for_each(
    measure: Callable[[str, int], Any], names: Any, seeds: Any
) -> Iterator[tuple[str, list[Any]]]:
    """Two at a time, each on one thread."""
    TRAINED.seeds.update(seeds)
    one_thread = patch.dict(os.environ, OMP_NUM_THREADS="1")
    with one_thread, ProcessPoolExecutor(min(2, usable_cores()), get_context("spawn")) as pool:
        jobs = {name: [pool.submit(measure, name, seed) for seed in seeds] for name in names}
        for name, each in jobs.items():
            yield name, [job.result() for job in each]
