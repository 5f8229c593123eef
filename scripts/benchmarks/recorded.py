"""Learning from recorded data, and from goals that were missed."""

import argparse
import json
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np

import voltrl
from benchmarks import puzzles
from benchmarks.measuring import (
    HERE,
    Result,
    Run,
    at_least,
    at_most,
    last_scores,
    output,
    runs_on_one_core_each,
    spread,
    with_puzzles,
)

# For each file: its environment, the mark, and those of d3rlpy's algorithms that fit its actions.
_OFFLINE = {
    "pendulum_random.h5": ("Pendulum-v1", -250, ("IQL", "TD3PlusBC")),
    "cartpole_replay.h5": ("CartPole-v1", 450, ("DiscreteCQL", "DiscreteBCQ")),
}
_PEERS_UPDATES = 6000
# Minari's reference returns for the door, and CORL's scores on the scale that they set.
_DOOR_RANGE = (-45.8, 2940.6)
_DOOR = {"bc total_updates=5000": 2.3, "iql total_updates=5000": 3.3, "sac total_steps=30000": None}
_GOALS = {
    "30 bits, DQN": "algo=dqn env=gym env.id=puzzles:FlipBits total_steps=60000",
    "Parking, SAC": "algo=sac env=envpool env.id=Parking-v0 total_steps=49984 "
    "replay.compute_reward=puzzles:parking_reward",
    "FetchPush, SAC": "algo=sac env=envpool env.id=FetchPush-v4 total_steps=299968 "
    "replay.compute_reward=puzzles:fetch_reward",
}
_SUCCESS = "env.score=info/is_success"


def offline(options: argparse.Namespace) -> Iterator[Result]:
    folder = options.data / "recorded"
    for name, (env, mark, peers) in _OFFLINE.items():
        command = f"algo=iql dataset={folder / name} env=gym env.id={{}} total_updates=3000"
        command += " eval.every_steps=100 eval.episodes=10"
        trained = runs_on_one_core_each(options.seeds, command, [env])[env]
        yield at_least(f"{name}: return", last_scores(trained), ",.0f", mark)
        curves = [_curve(run) for run in trained]
        seconds = [next((at for at, x in curve if x >= mark), math.inf) for curve in curves]
        yield Result(f"{name}: seconds to reach {mark}", spread(seconds, ".1f"))
        for_good = [_reached_for_good(curve, mark) for curve in curves]
        yield Result(f"{name}: seconds to stay above it", spread(for_good, ".1f"))
        finals = []
        for peer in peers if options.d3rlpy else ():
            arguments = (peer, folder / name, env, _PEERS_UPDATES, options.seeds[0])
            printed = output(HERE / "d3rlpy_score.py", *arguments, python=options.d3rlpy)
            curve = json.loads(printed.splitlines()[-1])
            last = curve[-1][1]
            # Its first test within a twentieth of its last, which is lenient on it.
            finals.append((last, next(at for at, x in curve if x >= last - abs(last) / 20)))
            yield Result(f"{name}: d3rlpy's {peer}", "{:,.0f} after {:.1f} s".format(*finals[-1]))
        if finals:
            shares = [each / max(finals)[1] for each in seconds]
            yield at_most(f"{name}: share of the better one's time", shares, ".2f", 1 / 3)


def clones(options: argparse.Namespace) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        for env, (arrays, expert) in _experts(options.data / "recorded").items():
            np.savez(file := Path(folder, "expert.npz"), **arrays)
            command = f"algo=bc dataset={file} env=gym env.id={{}} eval.every_steps=10000"
            trained = runs_on_one_core_each(options.seeds, f"{command} eval.episodes=400", [env])
            mark = expert - abs(expert) / 10
            yield at_least(f"{env}, expert {expert:.0f}", last_scores(trained[env]), ".0f", mark)


def demonstrations(options: argparse.Namespace) -> Iterator[Result]:
    command = f"algo=sac env=gym env.id=puzzles:mountain_car {_SUCCESS} eval.episodes=20 {{}}"
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, PYTHONPATH=with_puzzles()):
        voltrl.collect(puzzles.swing, puzzles.mountain_car, 25, shown := Path(folder, "shown"))
        tasks = {f"dataset={shown} total_steps=20000": "with them", "total_steps=100000": "without"}
        for task, trained in runs_on_one_core_each(options.seeds, command, [*tasks]).items():
            name, scores = (
                f"Success after {trained[0].steps:,} steps, {tasks[task]}",
                last_scores(trained),
            )
            yield (
                at_least(name, scores, ".2f", 0.9)
                if "dataset" in task
                else Result(name, spread(scores, ".2f"))
            )


def door(options: argparse.Namespace) -> Iterator[Result]:
    command = f"algo={{}} dataset={options.data / 'recorded/minari/D4RL/door/human-v2'}"
    command += " env=envpool env.id=AdroitHandDoor-v1 eval.episodes=50"
    low, high = _DOOR_RANGE
    for algo, trained in runs_on_one_core_each(options.seeds, command, [*_DOOR]).items():
        scores = [100 * (each - low) / (high - low) for each in last_scores(trained)]
        published = f"; CORL has {_DOOR[algo]}" if _DOOR[algo] else ""
        yield Result(algo, spread(scores, ".1f") + published)


def hindsight(options: argparse.Namespace) -> Iterator[Result]:
    chosen = (x for x in _GOALS if not options.tasks or x.partition(",")[0] in options.tasks)
    tasks = {_GOALS[name]: name for name in chosen}
    with patch.dict(os.environ, PYTHONPATH=with_puzzles()):
        found = runs_on_one_core_each(options.seeds, f"{{}} {_SUCCESS} eval.episodes=100", [*tasks])
    for task, trained in found.items():
        name = f"{tasks[task]}: success after {trained[0].steps:,} steps"
        yield at_least(name, last_scores(trained), ".2f", 0.9)
        yield Result("Its seconds", f"{median(run.seconds for run in trained):.0f}")


def _curve(run: Run) -> list[tuple[float, float]]:
    """The seconds of learning before each evaluation, and its score."""
    seconds = accumulate(run.logged("perf/learning_seconds"))
    return list(zip(seconds, run.logged("eval/score"), strict=True))


def _reached_for_good(curve: Sequence[tuple[float, float]], mark: float) -> float:
    above = (at for n, (at, _) in enumerate(curve) if all(x >= mark for _, x in curve[n:]))
    return next(above, math.inf)


def _experts(folder: Path) -> dict[str, tuple[dict[str, Any], float]]:
    """Each expert's steps under D4RL's keys, and its mean return."""
    # imitation stores one more observation for each episode, and calls a time limit terminal.
    swings = np.load(folder / "pendulum_expert_imitation.npz")
    stops = np.append(swings["indices"], len(swings["acts"]))
    ends = np.isin(np.arange(1, stops[-1] + 1), stops)
    seen = np.delete(swings["obs"], stops + np.arange(len(stops)), 0)
    pendulum = {"observations": seen, "actions": swings["acts"], "terminals": 0 * ends}
    # Stable Baselines flags first steps, and does not say why an episode ended.
    poles = np.load(folder / "cartpole_expert_baselines.npz")
    lasts = np.roll(poles["episode_starts"], -1)
    cartpole = {"observations": poles["obs"], "actions": poles["actions"], "terminals": 0 * lasts}
    return {
        "Pendulum-v1": (pendulum | {"timeouts": ends}, swings["rews"].sum() / len(stops)),
        "CartPole-v1": (cartpole | {"timeouts": lasts}, poles["episode_returns"].mean()),
    }
