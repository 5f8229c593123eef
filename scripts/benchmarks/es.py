"""Evolution strategies on MuJoCo and in the maze."""

import argparse
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from math import inf
from statistics import fmean, median

import psutil

from benchmarks.measuring import HERE, Result, at_least, at_most, output, runs, spread

_EPISODES = 30
_TRAPPED = 203
# With a margin, since the episodes that then judge it are other ones.
# Confirming a score would count in the time, and new episodes judge these runs afterwards.
_UNCONFIRMED = "eval.confirm_episodes=0"
_UNTIL_PAST_3000 = (
    "stop_at_score=3050",
    "eval.every_steps=100000",
    "eval.episodes=8",
    _UNCONFIRMED,
)
_SLOWER = 4


def hopper(options: argparse.Namespace) -> Iterator[Result]:
    yield from _reached(options, "hopper", 3000, 600, *_UNTIL_PAST_3000, every_seed=True)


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
    same = ("algo=es", "env=hopper", "workers=2", *_UNTIL_PAST_3000)
    with _one_worker_slowed():
        free = list(runs(options.seeds, *same))
        # A run that is cut off would have taken longer still, so the ratio errs low.
        limit = f"max_seconds={2 * median(run.seconds for run in free):.0f}"
        waiting = list(runs(options.seeds, *same, "algo.synchronous=true", limit))
    for name, trained in {"free workers": free, "whole generations": waiting}.items():
        yield Result(f"Slow worker, {name}: seconds", spread([x.seconds for x in trained], ",.0f"))
        last = [run.logged("eval/score")[-1] for run in trained]
        yield Result(f"Slow worker, {name}: last evaluation", spread(last, ",.0f"))
    ours = median(run.seconds if run.logged("eval/score")[-1] >= 3000 else inf for run in free)
    ratio = median(run.seconds for run in waiting) / ours
    yield at_least("Slow worker: times sooner at 3,000", [ratio], ".2f", 1.5)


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
