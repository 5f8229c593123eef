"""Evolution strategies on MuJoCo and in the maze."""

import argparse
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from math import inf
from statistics import fmean, median

import psutil

from benchmarks.measuring import HERE, Result, Run, at_least, at_most, output, runs, spread

_EPISODES = 30
_TRAPPED = 203
# Confirming a score would count in the time.
_UNCONFIRMED = "eval.confirm_episodes=0"
_OFTEN = ("eval.every_steps=100000", "eval.episodes=8")
_HOPPERS_MARK = 3000
_SLOWER = 4


def hopper(options: argparse.Namespace) -> Iterator[Result]:
    # The stop is confirmed, since a policy that falls one time in five often passes eight episodes.
    stop = f"stop_at_score={_HOPPERS_MARK}"
    yield from _reached(options, "hopper", _HOPPERS_MARK, 600, stop, *_OFTEN, every_seed=True)


def hopper_peers(options: argparse.Namespace) -> Iterator[Result]:
    for algo in ("es", "ars", "openai_es", "appo"):
        trained = runs(options.seeds, f"algo={algo}", "env=hopper", "max_seconds=60")
        returns = [run.evaluate(_EPISODES)["return_mean"] for run in trained]
        yield Result(f"Hopper in one minute, {algo}", spread(returns, ",.0f"))


def swimmer(options: argparse.Namespace) -> Iterator[Result]:
    yield from _reached(options, "swimmer", 340, 300, every_seed=True)


def walker2d(options: argparse.Namespace) -> Iterator[Result]:
    yield from _reached(options, "walker2d", 2500, 1800, "stop_at_score=2800", _UNCONFIRMED)


def es_speed(options: argparse.Namespace) -> Iterator[Result]:
    shares = []
    for run in runs(range(options.repeats), "algo=es", "env=walker2d", "max_seconds=50"):
        # The first updates wait for the workers to start.
        steps, rates = (
            run.logged("perf/steps_per_second", name)[4:] for name in ("env_steps", None)
        )
        seconds = sum(
            (b - a) / rate for a, b, rate in zip(steps, steps[1:], rates[1:], strict=False)
        )
        bare = float(output(HERE / "bare_speed.py", "Walker2d-v5"))
        shares.append((steps[-1] - steps[0]) / seconds / bare)
    yield at_least("Walker2d: training's steps per second over the bare ones", shares, ".2f", 0.8)


def delay(options: argparse.Namespace) -> Iterator[Result]:
    same = ("algo=es", "env=swimmer", "total_steps=1000000")
    fresh = runs(options.seeds, *same, "algo.synchronous=true")
    baseline = [run.evaluate(_EPISODES)["return_mean"] for run in fresh]
    yield Result("Swimmer, 1M steps, synchronous", spread(baseline, ".0f"))
    found = [
        (
            run.evaluate(_EPISODES)["return_mean"],
            *map(fmean, map(run.logged, ("es/delayed_share", "es/age"))),
        )
        for run in runs(options.seeds, *same)
    ]
    returns, shares, ages = zip(*found, strict=True)
    yield at_least("Swimmer, 1M steps, delayed", returns, ".0f", 0.9 * median(baseline))
    yield at_least("Swimmer: share of results that were delayed", shares, ".2f", 0.5)
    yield Result("Swimmer: their mean age in updates", spread(ages, ".1f"))


def slow_worker(options: argparse.Namespace) -> Iterator[Result]:
    # The stop is confirmed, or a run that ended on a lucky evaluation would count as a fast one.
    same = ("algo=es", "env=hopper", "workers=2", f"stop_at_score={_HOPPERS_MARK}", *_OFTEN)
    with _one_worker_slowed():
        free = list(runs(options.seeds, *same))
        # A run that is cut off would have taken longer still, so the ratios err low.
        limit = f"max_seconds={2.5 * median(run.seconds for run in free):.0f}"
        # A whole generation is played at once, which is its fastest way.
        generations = ("algo.synchronous=true", "env.num_envs=32", limit)
        waiting = list(runs(options.seeds, *same, *generations))
    to_mark, to_any = [], []
    for name, trained in {"free workers": free, "whole generations": waiting}.items():
        reach = partial(_seconds_to_reach, cut_off=trained is waiting)
        seconds = [reach(run, _HOPPERS_MARK) for run in trained]
        # The mean over all lower marks is the area above the curve, in which luck counts for less.
        marks = range(100, _HOPPERS_MARK + 1, 100)
        areas = [fmean(reach(run, mark) for mark in marks) for run in trained]
        best = [max(run.logged("eval/score")) for run in trained]
        to_mark.append(median(seconds))
        to_any.append(median(areas))
        yield Result(f"{name.capitalize()}: seconds to 3,000", spread(seconds, ",.0f"))
        yield Result(f"{name.capitalize()}: mean seconds to each lower mark", spread(areas, ",.0f"))
        yield Result(f"{name.capitalize()}: steps", spread([x.steps for x in trained], ",.0f"))
        if trained is free:
            yield at_least("Free workers: best evaluation", best, ",.0f", _HOPPERS_MARK)
        else:
            yield Result("Whole generations: best evaluation", spread(best, ",.0f"))
    yield at_least("Times sooner at 3,000", [to_mark[1] / to_mark[0]], ".2f", 2)
    yield at_least("Times sooner at the lower marks", [to_any[1] / to_any[0]], ".2f", 2)


def _seconds_to_reach(run: Run, mark: float, cut_off: bool) -> float:
    """When an evaluation first reached the mark. If none did, a run that may have been `cut_off`
    gets the time of its last one, and any other never arrives.
    """
    scores, seconds = run.logged("eval/score"), run.logged("eval/score", "wall_seconds")
    reached = (at for at, x in zip(seconds, scores, strict=True) if x >= mark)
    return next(reached, seconds[-1] if cut_off else inf)


@contextmanager
def _one_worker_slowed() -> Iterator[None]:
    """Pause one worker of whatever training this process starts, for most of each 40 ms."""
    over = threading.Event()

    def throttle() -> None:
        while not over.wait(0.2):
            # Workers are forked from a server, and so are the learner's only grandchildren.
            with suppress(psutil.NoSuchProcess):
                servers = (x for learner in psutil.Process().children() for x in learner.children())
                for worker in [x for server in servers for x in server.children()][:1]:
                    while not over.wait(0.04 / _SLOWER):
                        worker.suspend()
                        time.sleep(0.04 * (1 - 1 / _SLOWER))
                        worker.resume()

    with ThreadPoolExecutor(1) as pool:
        throttling = pool.submit(throttle)
        try:
            yield
        finally:
            over.set()
            throttling.result()


def dfd(options: argparse.Namespace) -> Iterator[Result]:
    for algo in ("es", "dfd"):
        trained = runs(options.seeds, f"algo={algo}", "env=hopper", "total_steps=1000000")
        returns = [run.evaluate(_EPISODES)["return_mean"] for run in trained]
        yield Result(f"Hopper after 1M steps, {algo}", spread(returns, ",.0f"))


def maze(options: argparse.Namespace) -> Iterator[Result]:
    def best(*settings: str) -> list[float]:
        trained = runs(options.seeds, "algo=es", "env=maze", *settings)
        return [max(run.logged("eval/return")) for run in trained]

    yield at_least("Maze, with novelty: best evaluation", best(), ".0f", 450)
    yield at_most("Maze, without: best evaluation", best("algo.archive_size=0"), ".0f", _TRAPPED)


def _reached(
    options: argparse.Namespace,
    env: str,
    target: int,
    most_seconds: int,
    *settings: str,
    every_seed: bool = False,
) -> Iterator[Result]:
    limit = f"max_seconds={most_seconds * options.slower:.0f}"
    trained = runs(options.seeds, "algo=es", f"env={env}", limit, *settings)
    found = [(run.evaluate(_EPISODES)["return_mean"], run.seconds, run.steps) for run in trained]
    returns, seconds, steps = zip(*found, strict=True)
    yield at_least(f"{env.capitalize()}, es", returns, ",.0f", target)
    if every_seed:
        yield at_least(f"{env.capitalize()}, es: the worst seed", [min(returns)], ",.0f", target)
    yield Result(f"{env.capitalize()}, es: seconds", spread(seconds, ",.0f"))
    yield Result(f"{env.capitalize()}, es: steps", spread(steps, ",.0f"))
