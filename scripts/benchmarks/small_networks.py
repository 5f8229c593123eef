"""Speed with small networks: fused against eager, beside RLtools, and since release 0.2.0."""

import argparse
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from statistics import median
from typing import NamedTuple
from unittest.mock import patch

from benchmarks.measuring import HERE, ROOT, Result, at_least, at_most, one_core, output, spread

_RELEASE = "88a62ae"


class Work(NamedTuple):
    steps: int
    settings: str


_PENDULUM = "env=gym env.id=Pendulum-v1 tuned=none algo.optimizer=adam algo.lr=0.0003 "
_PENDULUM += "policy.hidden=[64,64] policy.activation=relu"
_RACE = {
    "ppo": Work(81_920, f"algo=ppo {_PENDULUM} env.num_envs=8 rollout.steps=128"),
    "sac": Work(
        2048,
        f"algo=sac {_PENDULUM} replay.updates_per_step=1 replay.warmup=256 replay.batch_size=256 "
        "algo.actor_every=1 algo.n_step=1 policy.layer_norm=false",
    ),
}
_DEFAULTS = {
    "SAC on HalfCheetah": Work(3072, "algo=sac env=halfcheetah"),
    "DQN on LunarLander": Work(5120, "algo=dqn env=gym env.id=LunarLander-v3"),
    "PPO on Pendulum": Work(61_440, "algo=ppo env=gym env.id=Pendulum-v1"),
}
_TASKS = {
    "Driving": Work(24_576, "algo=mappo env=driving"),
    "Bridge": Work(65_536, "algo=a2c_per env=bridge env.opponents=[self]"),
    "RICE-N": Work(4800, "algo=a2c env=rice"),
}


def rltools(options: argparse.Namespace) -> Iterator[Result]:
    if not find_spec("rltools"):
        yield Result("RLtools", "not installed")
        return
    for algo, work in _RACE.items():
        theirs, fused, eager = list[float](), list[float](), list[float]()
        for _ in range(options.repeats):
            with one_core():
                printed = output(HERE / "rltools_speed.py", algo, work.steps)
            theirs.append(float(printed.split()[-1]))
            fused.append(_measured(work, "compile=true")["steps_per_second"])
            eager.append(_measured(work, "compile=false")["steps_per_second"])
        name = algo.upper()
        yield Result(f"{name}: RLtools, steps per CPU-second", spread(theirs, ",.0f"))
        yield Result(f"{name}: eager, times that", spread(_ratios(eager, theirs), ".2f"))
        yield at_least(f"{name}: fused, times that", _ratios(fused, theirs), ".2f", 1)


def fusing(options: argparse.Namespace) -> Iterator[Result]:
    for name, work in _DEFAULTS.items():
        with tempfile.TemporaryDirectory() as cache:
            empty = {"XDG_CACHE_HOME": cache, "TORCHINDUCTOR_CACHE_DIR": f"{cache}/inductor"}
            with patch.dict(os.environ, empty):
                cold = _measured(work._replace(steps=work.steps // 4), "compile=true")
                pairs = [
                    (_measured(work, "compile=true"), _measured(work, "compile=false"))
                    for _ in range(options.repeats)
                ]
        gains = [fused["steps_per_second"] / eager["steps_per_second"] for fused, eager in pairs]
        start = median(eager["seconds_to_start"] for _, eager in pairs)
        warm = median(fused["seconds_to_start"] for fused, _ in pairs) - start
        step = 1 / median(eager["gradient_steps_per_second"] for _, eager in pairs)
        cost = cold["seconds_to_start"] - start
        yield Result(f"{name}: fused, times eager", spread(gains, ".2f"))
        yield Result(f"{name}: seconds added at the start", f"{cost:.0f} cold, {warm:.1f} warm")
        repaid = cost / (step - step / median(gains)) if median(gains) > 1 else float("inf")
        yield at_most(f"{name}: gradient steps that repay a cold cache", [repaid], ",.0f", 20_000)


def fused_endurance(options: argparse.Namespace) -> Iterator[Result]:
    """A usual Pendulum run is 10,000 steps of SAC, or 100,000 of PPO."""
    for algo, steps in {"ppo": 1_000_000, "sac": 100_000}.items():
        small = ["replay.capacity=10000"] * (algo == "sac")
        found = _measured(_RACE[algo]._replace(steps=steps), "compile=true", *small)
        name = f"Fused {algo.upper()}, last tenth over first"
        yield at_most(f"{name}: time for a step", [found["slowing"]], ".2f", 1.1)
        yield at_most(f"{name}: memory", [found["growth"]], ".3f", 1.05)


def since_release(options: argparse.Namespace) -> Iterator[Result]:
    """The tasks' commands are too short or too large for `compile=auto` to fuse them."""
    cases = {name: (_DEFAULTS[name], "compile=true", 2.0) for name in [*_DEFAULTS][:2]}
    cases |= {name: (work, "compile=auto", 1.3) for name, work in _TASKS.items()}
    with tempfile.TemporaryDirectory() as release:
        archive = subprocess.check_output(["git", "archive", _RELEASE], cwd=ROOT)
        subprocess.run(["tar", "x"], input=archive, cwd=release, check=True)
        for name, (work, setting, target) in cases.items():
            now, then = list[float](), list[float]()
            for _ in range(options.repeats):
                now.append(_measured(work, setting)["steps_per_second"])
                with patch.dict(os.environ, PYTHONPATH=f"{release}/src"):
                    then.append(_measured(work)["steps_per_second"])
            yield at_least(f"{name}: times 0.2.0's steps", _ratios(now, then), ".2f", target)


def _measured(work: Work, *more: str) -> dict[str, float]:
    with one_core():
        printed = output(HERE / "train_speed.py", work.steps, *work.settings.split(), *more)
    return json.loads(printed.splitlines()[-1])


def _ratios(ours: list[float], theirs: list[float]) -> list[float]:
    return [mine / other for mine, other in zip(ours, theirs, strict=True)]
