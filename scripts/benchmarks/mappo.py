"""MAPPO on VMAS and the particle world."""

import argparse
import json
from collections.abc import Iterator

from benchmarks.measuring import (
    HERE,
    Result,
    at_least,
    at_most,
    output,
    runs,
    runs_on_one_core_each,
    spread,
)

# BenchMARL's arguments, where they are not VMAS's defaults. The last two tasks were not tuned on.
_VMAS = {
    "balance": "env.kwargs.n_agents=4",
    "navigation": "env.kwargs.n_agents=3 env.kwargs.shared_rew=false",
    "sampling": "env.kwargs.n_agents=3 env.kwargs.shared_rew=false",
    "flocking": "env.kwargs.n_agents=4",
}
# Where BenchMARL first evaluates, and the most of voltrl's rollouts that fit in that.
_PEERS_STEPS, _STEPS, _EPISODES = 120_000, 118_784, 512


def vmas(options: argparse.Namespace) -> Iterator[Result]:
    command = f"algo=mappo env=vmas env.id={{}} total_steps={_STEPS} eval.every_steps={_STEPS}"
    tasks = {f"{name} {arguments}": name for name, arguments in _VMAS.items()}
    for task, trained in runs_on_one_core_each(options.seeds, command, [*tasks]).items():
        name, ours = tasks[task], [run.evaluate(_EPISODES)["return_mean"] for run in trained]
        if not options.benchmarl:
            yield Result(f"{name}: return", spread(ours, ".2f"))
            continue
        arguments = (HERE / "benchmarl_score.py", name, _PEERS_STEPS, options.seeds[0], _EPISODES)
        peer = json.loads(output(*arguments, python=options.benchmarl).splitlines()[-1])
        theirs = peer["return_mean"]
        yield at_least(f"{name}: return, where BenchMARL has {theirs:.3g}", ours, ".2f", theirs)
        shares = [run.seconds / peer["seconds"] for run in trained]
        yield at_most(f"{name}: share of its {peer['seconds']:.0f} s", shares, ".2f", 0.2)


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
