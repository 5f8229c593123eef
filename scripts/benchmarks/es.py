"""Evolution strategies on MuJoCo and in the maze."""

import argparse
from collections.abc import Iterator
from statistics import fmean, median

from benchmarks.measuring import HERE, Result, at_least, at_most, output, runs, spread

_EPISODES = 30
_TRAPPED = 203


def hopper(options: argparse.Namespace) -> Iterator[Result]:
    yield from _reached(options, "hopper", 3000, "max_seconds=600")


def hopper_peers(options: argparse.Namespace) -> Iterator[Result]:
    for algo in ("es", "ars", "openai_es", "appo"):
        trained = runs(options.seeds, f"algo={algo}", "env=hopper", "max_seconds=60")
        returns = [run.evaluate(_EPISODES)["return_mean"] for run in trained]
        yield Result(f"Hopper in one minute, {algo}", spread(returns, ",.0f"))


def swimmer(options: argparse.Namespace) -> Iterator[Result]:
    yield from _reached(options, "swimmer", 340, "max_seconds=300")


def walker2d(options: argparse.Namespace) -> Iterator[Result]:
    yield from _reached(options, "walker2d", 2500, "max_seconds=1800", "stop_at_score=2800")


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


def maze(options: argparse.Namespace) -> Iterator[Result]:
    def best(*settings: str) -> list[float]:
        trained = runs(options.seeds, "algo=es", "env=maze", *settings)
        return [max(run.logged("eval/return")) for run in trained]

    yield at_least("Maze, with novelty: best evaluation", best(), ".0f", 450)
    yield at_most("Maze, without: best evaluation", best("algo.archive_size=0"), ".0f", _TRAPPED)


def _reached(options: argparse.Namespace, env: str, target: int, *budget: str) -> Iterator[Result]:
    trained = runs(options.seeds, "algo=es", f"env={env}", *budget)
    found = [(run.evaluate(_EPISODES)["return_mean"], run.seconds, run.steps) for run in trained]
    returns, seconds, steps = zip(*found, strict=True)
    yield at_least(f"{env.capitalize()}, es", returns, ",.0f", target)
    yield Result(f"{env.capitalize()}, es: seconds", spread(seconds, ",.0f"))
    yield Result(f"{env.capitalize()}, es: steps", spread(steps, ",.0f"))
