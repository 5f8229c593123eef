"""Evolution strategies on MuJoCo and in the maze."""

import argparse
from collections.abc import Iterator
from statistics import fmean, median

from benchmarks.measuring import HERE, Result, at_least, at_most, output, runs, spread

_EPISODES = 30
_TRAPPED = 203


def hopper(options: argparse.Namespace) -> Iterator[Result]:
    yield at_least("Hopper, es", _returns(options, "es", "hopper", 600), ",.0f", 3000)


def hopper_peers(options: argparse.Namespace) -> Iterator[Result]:
    for algo in ("es", "ars", "openai_es", "appo"):
        yield Result(
            f"Hopper in one minute, {algo}", spread(_returns(options, algo, "hopper", 60), ",.0f")
        )


def swimmer(options: argparse.Namespace) -> Iterator[Result]:
    yield at_least("Swimmer, es", _returns(options, "es", "swimmer", 300), ".0f", 340)


def walker2d(options: argparse.Namespace) -> Iterator[Result]:
    trained = runs(
        options.seeds, "algo=es", "env=walker2d", "max_seconds=1800", "stop_at_score=2800"
    )
    found = [(run.evaluate(_EPISODES)["return_mean"], run.seconds, run.steps) for run in trained]
    returns, seconds, steps = zip(*found, strict=True)
    yield at_least("Walker2d, es", returns, ",.0f", 2500)
    yield Result("Walker2d, es: seconds", spread(seconds, ",.0f"))
    yield Result("Walker2d, es: steps", spread(steps, ",.0f"))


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


def _returns(options: argparse.Namespace, algo: str, env: str, seconds: int) -> list[float]:
    trained = runs(options.seeds, f"algo={algo}", f"env={env}", f"max_seconds={seconds}")
    return [run.evaluate(_EPISODES)["return_mean"] for run in trained]
