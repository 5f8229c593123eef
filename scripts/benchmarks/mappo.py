"""MAPPO on VMAS and the particle world."""

import argparse
from collections.abc import Iterator

from benchmarks.measuring import Result, at_least, at_most, runs, spread


def navigation(options: argparse.Namespace) -> Iterator[Result]:
    """With each agent paid for its own progress, as BenchMARL has it."""
    task = ("env=vmas", "env.id=navigation", "env.kwargs.n_agents=3", "env.kwargs.shared_rew=false")
    each = [
        (run.seconds, run.evaluate(1024)["return_mean"])
        for run in runs(options.seeds, "algo=mappo", *task)
    ]
    seconds, returns = zip(*each, strict=True)
    yield at_most("VMAS navigation: seconds", seconds, ".0f", 40)
    yield at_least("VMAS navigation: return", returns, ".2f", 0.9)


def simple_spread(options: argparse.Namespace) -> Iterator[Result]:
    settings = ["algo=mappo", "env=pettingzoo", "env.id=mpe2.simple_spread_v3", "max_seconds=900"]
    # It stops once it is clearly past the mark.
    settings += ["stop_at_score=-9.5", "eval.every_steps=100000", "eval.episodes=288"]
    # New episodes judge the run afterwards.
    settings += ["eval.confirm_episodes=0"]
    each = [
        (run.seconds, run.steps, run.evaluate(500)["return_mean"])
        for run in runs(options.seeds, *settings)
    ]
    seconds, steps, returns = zip(*each, strict=True)
    yield Result("simple_spread: seconds", spread(seconds, ".0f"))
    yield Result("simple_spread: steps", spread(steps, ",.0f"))
    yield at_least("simple_spread: return", returns, ".1f", -10)
