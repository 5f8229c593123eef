"""Whether a diagnosis names planted faults and spares healthy runs, and what a search gains."""

import argparse
import io
import math
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import voltrl
from benchmarks.marks import TASKS
from benchmarks.measuring import HERE, TRAINED, Result, note
from benchmarks.planted import FAULTS
from voltrl.cli import main
from voltrl.runs.diagnosis import diagnose

_LEAN = ("workers=0", "threads=1", "tuned=none", "trainer.enable_progress_bar=false")
# Each algorithm's tasks, with steps enough to reach the task's mark.
_HEALTHY = {
    "ppo": {
        **dict.fromkeys(["CartPole-v1", "Acrobot-v1", "MiniGrid-DoorKey-5x5-v0"], 100_000),
        **dict.fromkeys(["Pendulum-v1", "MountainCarContinuous-v0", "FrozenLake-v1"], 150_000),
        **dict.fromkeys(["InvertedDoublePendulum-v5", "Reacher-v5"], 200_000),
        **dict.fromkeys(["LunarLander-v3", "Taxi-v4"], 300_000),
    },
    "a2c": {"CartPole-v1": 200_000},
    "dqn": {"CartPole-v1": 30_000, "Acrobot-v1": 30_000},
    "sac": {"Pendulum-v1": 20_000},
}
# Budgets that are too short for the defaults.
_WEAK = [
    ("a2c", "CartPole-v1", 16_384),
    ("ppo", "Pendulum-v1", 16_384),
    ("dqn", "CartPole-v1", 4096),
]


def planted(options: argparse.Namespace) -> Iterator[Result]:
    named = helped = 0
    for fault in FAULTS:
        run = _trained(fault.settings, seed := options.seeds[0])
        findings = {each["kind"]: each["advice"] for each in diagnose(run)}
        outcome = ", ".join(findings) or "nothing"
        if fault.kind in findings:
            # A fault in the environment is followed up by mending its code.
            advised = re.findall(r"[a-z_.]+=[\w.+-]*\w", findings[fault.kind].partition(", or ")[0])
            changes = fault.repair or advised
            before, after = map(_score, (run, _trained([*fault.settings, *changes], seed)))
            helps = after[0] - before[0] > 2 * math.hypot(before[1], after[1])
            outcome += f"; {before[0]:.4g}, and {after[0]:.4g} with `{' '.join(changes)}`"
            named, helped = named + 1, helped + helps
        yield Result(f"{fault.name.capitalize()} ({fault.kind})", outcome)
    yield Result("Named rightly", f"{named} of {len(FAULTS)}", "at least 10", named >= 10)
    yield Result("Better beyond noise after the advice", f"{helped}", "most", helped > named / 2)


def healthy(options: argparse.Namespace) -> Iterator[Result]:
    """A run counts as healthy if it has reached its task's mark."""
    count, alarms = 0, []
    for algo, budgets in _HEALTHY.items():
        for name, seed in ((name, seed) for name in budgets for seed in options.seeds):
            words = [f"algo={algo}", "env=gym", f"env.id={(task := TASKS[name]).module}{name}"]
            run = _trained([*words, f"total_steps={budgets[name]}"], seed)
            score, kinds = _score(run, task.episodes)[0], [x["kind"] for x in diagnose(run)]
            note(algo, name, f"seed {seed}: {score:.4g}", str(run), *kinds)
            if score >= task.mark:
                count += 1
                alarms += [f"{algo} on {name}: {', '.join(kinds)}"] * bool(kinds)
    found = "; ".join([f"{len(alarms)} of {count}", *alarms])
    yield Result("Healthy runs with a finding", found, "at most 1 in 20", 20 * len(alarms) <= count)


def tuning(options: argparse.Namespace) -> Iterator[Result]:
    from optuna.samplers import RandomSampler

    TRAINED.seeds.add(seed := options.seeds[0])
    for algo, env, steps in _WEAK:
        for name, sampler in {"TPE": None, "random search": RandomSampler(seed)}.items():
            with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
                found = voltrl.tune(
                    env, algo, 30, steps, seed, folder, tuned="none", sampler=sampler
                )
            means = {side: fmean(filter(None, each)) for side, each in found.scores.items()}
            yield Result(
                f"{algo} on {env}, {steps:,} steps: {name}",
                f"{means['defaults']:.0f} to {means['winner']:.0f} "
                f"({found.difference:+.0f} ± {found.difference_sem:.0f}), {found.verdict}",
                "" if sampler else "better",
                bool(sampler) or found.verdict == "better",
            )


def _trained(words: Sequence[str], seed: int) -> Path:
    TRAINED.folders.append(folder := Path(tempfile.mkdtemp()))
    TRAINED.seeds.add(seed)
    last = {word.partition("=")[0]: word for word in (*_LEAN, *words)}
    with patch.object(sys, "path", [*sys.path, str(HERE)]), redirect_stdout(io.StringIO()):
        try:
            main(["train", *last.values(), f"seed={seed}", f"run_dir='{folder}'"])
        except SystemExit:
            # A run that ends on NaN is diagnosed like any other.
            if not (folder / "summary.json").exists():
                raise
    return folder


def _score(run: Path, episodes: int = 50) -> tuple[float, float]:
    if not (run / "checkpoints" / "last.ckpt").exists():
        return -math.inf, 0
    found: dict[str, Any] = voltrl.evaluate(run, episodes=episodes)
    return found["return_mean"], found["return_sem"]
