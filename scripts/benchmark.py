"""Measure voltrl against its targets, beside Stable-Baselines3. Run it on a quiet machine.

    python scripts/benchmark.py [pong] [nature] [cartpole] [--seeds 0 1 2] [--repeats 3]

It prints a Markdown table, and exits with status 1 if a target is missed.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

ROOT = Path(__file__).parents[1]
ROLLOUT = 8 * 128
WARM_UP_ROLLOUTS = 2

SAME_WORK = (
    *("algo=appo", "tuned=none", "accelerator=cpu", "env.num_envs=8", "rollout.steps=128"),
    *("algo.epochs=4", "algo.minibatch_size=256"),
    *("eval.every_steps=1000000", "eval.episodes=1", "eval.max_episode_steps=10"),
)


class Result(NamedTuple):
    name: str
    measured: str
    target: str = ""
    met: bool = True


def pong(options: argparse.Namespace) -> Iterator[Result]:
    """The default command from start to finish, then a fresh evaluation."""
    seconds, scores, gigabytes, steps = [], [], [], []
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as folder:
            took, peak = watch(train_command(folder, "algo=appo", "env=pong", f"seed={seed}"))
            evaluation = output("-m", "voltrl", "eval", folder, "--episodes", "30", "--json")
            seconds.append(took)
            gigabytes.append(peak / 1e9)
            scores.append(json.loads(evaluation)["return_mean"])
            steps.append(json.loads(Path(folder, "summary.json").read_text())["env_steps"])
        note(f"Pong, seed {seed}: {took:.0f} s, {steps[-1]:,} steps, score {scores[-1]:+.1f}")
    yield Result("Pong: seconds", spread(seconds, ".0f"), "at most 180", median(seconds) <= 180)
    yield Result("Pong: score", spread(scores, "+.1f"), "at least +18", median(scores) >= 18)
    yield Result("Pong: memory, GB", spread(gigabytes, ".2f"), "under 3", max(gigabytes) < 3)
    yield Result("Pong: steps", spread(steps, ",.0f"))


def nature(options: argparse.Namespace) -> Iterator[Result]:
    work = ("env=pong", "policy=nature_cnn")
    variants = {
        "bf16": ((*work, "precision=bf16-mixed"), 3.0),
        "float32": ((*work, "precision=32-true"), 1.5),
    }
    yield from race("Nature CNN", "pong", variants, 10, options.repeats)


def cartpole(options: argparse.Namespace) -> Iterator[Result]:
    work = ("env=cartpole", "policy=mlp")
    variants = {"default": (work, 1.3), "workers=0": ((*work, "workers=0"), None)}
    yield from race("CartPole", "cartpole", variants, 80, options.repeats)


def race(
    title: str,
    task: str,
    variants: Mapping[str, tuple[tuple[str, ...], float | None]],
    rollouts: int,
    repeats: int,
) -> Iterator[Result]:
    """Take turns with Stable-Baselines3, so that both meet the same noise from the machine."""
    theirs: list[float] = []
    ours: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(repeats):
        theirs.append(
            float(output(ROOT / "scripts/sb3_speed.py", task, WARM_UP_ROLLOUTS, rollouts))
        )
        for name, (settings, _) in variants.items():
            ours[name].append(steps_per_second(settings, rollouts))
        note(f"{title}: SB3 {theirs[-1]:.0f}", *(f"{k} {v[-1]:.0f}" for k, v in ours.items()))
    yield Result(f"{title}: SB3, steps/s", spread(theirs, ",.0f"))
    for name, (_, target) in variants.items():
        ratios = [mine / peer for mine, peer in zip(ours[name], theirs, strict=True)]
        verdict = (f"at least {target}", median(ratios) >= target) if target else ("", True)
        yield Result(f"{title}: {name}, steps/s", spread(ours[name], ",.0f"))
        yield Result(f"{title}: {name}, times SB3", spread(ratios, ".2f"), *verdict)


def steps_per_second(settings: tuple[str, ...], rollouts: int) -> float:
    budget = f"total_steps={(WARM_UP_ROLLOUTS + rollouts) * ROLLOUT}"
    with tempfile.TemporaryDirectory() as folder:
        watch(train_command(folder, *SAME_WORK, *settings, budget), every=2)
        with Path(folder, "metrics.csv").open(newline="") as file:
            rates = [row["perf/steps_per_second"] for row in csv.DictReader(file)]
    seconds = [ROLLOUT / float(rate) for rate in rates if rate][WARM_UP_ROLLOUTS:]
    return len(seconds) * ROLLOUT / sum(seconds)


def train_command(folder: str, *settings: str) -> list[str]:
    return [sys.executable, str(ROOT / "train.py"), *settings, f"run_dir='{folder}'"]


def watch(command: list[str], every: float = 0.5) -> tuple[float, int]:
    """Run a command. Returns its seconds, and the peak of its processes' summed resident bytes."""
    began, peak = time.monotonic(), 0
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command, stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
                process.wait(every)
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{' '.join(command)} failed:\n{log.read()}")
    return time.monotonic() - began, peak


def output(*arguments: object) -> str:
    return subprocess.check_output([sys.executable, *map(str, arguments)], text=True)


def spread(figures: list[float], style: str) -> str:
    return f"{median(figures):{style}} ({'; '.join(format(each, style) for each in figures)})"


def note(*parts: str) -> None:
    print(*parts, sep=", ", file=sys.stderr, flush=True)


BENCHMARKS = {"pong": pong, "nature": nature, "cartpole": cartpole}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="which benchmarks (default: all)")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="for learning")
    parser.add_argument("--repeats", type=int, default=3, help="of each speed comparison")
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"{unknown.pop()} is not a benchmark. Choose from: {', '.join(BENCHMARKS)}.")
    process = psutil.Process()
    if hasattr(process, "cpu_affinity"):
        # The targets are for two cores, and every child inherits this.
        process.cpu_affinity(process.cpu_affinity()[:2])

    results = [
        result for name in options.names or BENCHMARKS for result in BENCHMARKS[name](options)
    ]
    print("| Measure | Median (each run) | Target |\n|---|---|---|")
    for name, measured, target, met in results:
        print(f"| {name} | {measured} | {target}{'' if met else ': **missed**'} |")
    raise SystemExit(not all(result.met for result in results))


if __name__ == "__main__":
    main()
