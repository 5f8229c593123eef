"""APPO on Atari, and its speed beside Stable-Baselines3."""

import argparse
import csv
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import median

from benchmarks import page
from benchmarks.measuring import (
    HERE,
    Result,
    at_least,
    at_most,
    note,
    one_core,
    output,
    runs,
    spread,
    train_command,
    watch,
)

ROLLOUT = 8 * 128
WARM_UP_ROLLOUTS = 2
# On the fastest machine, and the steps that Stable-Baselines3 takes there in that time.
PONG_SECONDS, PONG_SB3_STEPS = 110, 34_000

SAME_WORK = (
    *("algo=appo", "tuned=none", "accelerator=cpu", "env.num_envs=8", "rollout.steps=128"),
    *("algo.epochs=4", "algo.minibatch_size=256", "algo.optimizer=adam", "algo.lr=0.0003"),
    *("algo.critic_lr_factor=1", "algo.entropy_weight=0", "algo.bounds_weight=0"),
    *("eval.every_steps=1000000", "eval.episodes=1", "eval.max_episode_steps=10"),
)


def pong(options: argparse.Namespace) -> Iterator[Result]:
    """The default command from start to finish, then a fresh evaluation of its last checkpoint."""
    rates, each = [], []
    for run in runs(options.seeds, "algo=appo", "env=pong"):
        score = run.evaluate(30)["return_mean"]
        each.append((run.seconds, score, run.peak_bytes / 1e9, run.steps))
        if len(each) % 4 == 1:
            rates.append(float(output(HERE / "sb3_speed.py", "pong", 1, 2)))
    seconds, scores, gigabytes, steps = zip(*each, strict=True)
    limit = PONG_SECONDS if page.is_fastest() else PONG_SB3_STEPS / median(rates)
    yield Result("Pong: score", spread(scores, "+.1f"), "+18 on every seed", min(scores) >= 18)
    yield at_most("Pong: seconds", seconds, ".0f", limit)
    yield at_most("Pong: seconds of the slowest seed", [max(seconds)], ".0f", 2 * limit)
    yield Result("Pong: memory, GB", spread(gigabytes, ".2f"), "under 3", max(gigabytes) < 3)
    yield Result("Pong: steps", spread(steps, ",.0f"))
    yield Result("Pong: SB3, steps/s", spread(rates, ",.0f"))


def breakout(options: argparse.Namespace) -> Iterator[Result]:
    yield from quarter_of_an_hour("breakout", options.seeds[0])


def boxing(options: argparse.Namespace) -> Iterator[Result]:
    yield from quarter_of_an_hour("boxing", options.seeds[0])


def quarter_of_an_hour(game: str, seed: int) -> Iterator[Result]:
    """The Atari settings on a game that they were not chosen on, and then Stable-Baselines3."""
    seconds, episodes = 900, 32
    (run,) = runs([seed], "algo=appo", "env=atari", f"env.id={game}", f"max_seconds={seconds}")
    ours = run.evaluate(episodes, "--sample")["return_mean"]
    printed = output(HERE / "sb3_score.py", game, seconds, seed, episodes)
    theirs, steps = map(float, printed.split())
    yield Result(f"{game.title()}: SB3", f"{theirs:.1f} after {steps:,.0f} steps")
    measured = f"{ours:.1f} after {run.steps:,} steps"
    yield Result(f"{game.title()}: voltrl", measured, "more than SB3", ours > theirs)


def nature(options: argparse.Namespace) -> Iterator[Result]:
    work = ("env=pong", "policy=nature_cnn")
    variants = {
        "bf16": ((*work, "precision=bf16-mixed"), 3.0),
        "float32": ((*work, "precision=32-true"), 1.5),
    }
    yield from race("Nature CNN", "pong", variants, 10, options.repeats)


def cartpole(options: argparse.Namespace) -> Iterator[Result]:
    work = ("env=cartpole", "policy=mlp", "workers=0")
    variants = {
        "fused": ((*work, "compile=true"), 4.0),
        "eager": ((*work, "compile=false"), None),
        "eager with SOAP": ((*work, "compile=false", "algo.optimizer=soap"), None),
    }
    with one_core():
        yield from race("CartPole", "cartpole", variants, 80, options.repeats, options.sbx)


def race(
    title: str,
    task: str,
    variants: Mapping[str, tuple[tuple[str, ...], float | None]],
    rollouts: int,
    repeats: int,
    sbx_python: Path | None = None,
) -> Iterator[Result]:
    """Take turns with Stable-Baselines3, so that both meet the same noise from the machine."""
    theirs: list[float] = []
    sbx: list[float] = []
    peer = (HERE / "sb3_speed.py", task, WARM_UP_ROLLOUTS, rollouts)
    ours: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(repeats):
        theirs.append(float(output(*peer)))
        if sbx_python:
            sbx.append(float(output(*peer, "sbx", python=sbx_python)))
        for name, (settings, _) in variants.items():
            ours[name].append(steps_per_second(settings, rollouts))
        note(f"{title}: SB3 {theirs[-1]:.0f}", *(f"{k} {v[-1]:.0f}" for k, v in ours.items()))
    yield Result(f"{title}: SB3, steps/s", spread(theirs, ",.0f"))
    if sbx:
        yield Result(f"{title}: SBX, steps/s", spread(sbx, ",.0f"))
    for name, (_, target) in variants.items():
        ratios = [mine / peer for mine, peer in zip(ours[name], theirs, strict=True)]
        verdict = (f"at least {target}", median(ratios) >= target) if target else ("", True)
        yield Result(f"{title}: {name}, steps/s", spread(ours[name], ",.0f"))
        yield Result(f"{title}: {name}, times SB3", spread(ratios, ".2f"), *verdict)
        if sbx and target:
            ratios = [mine / peer for mine, peer in zip(ours[name], sbx, strict=True)]
            yield at_least(f"{title}: {name}, times SBX", ratios, ".2f", 1)


def steps_per_second(settings: tuple[str, ...], rollouts: int) -> float:
    budget = f"total_steps={(WARM_UP_ROLLOUTS + rollouts) * ROLLOUT}"
    with tempfile.TemporaryDirectory() as folder:
        watch(train_command(folder, *SAME_WORK, *settings, budget), every=2)
        with Path(folder, "metrics.csv").open(newline="") as file:
            rates = [row["perf/steps_per_second"] for row in csv.DictReader(file)]
    seconds = [ROLLOUT / float(rate) for rate in rates if rate][WARM_UP_ROLLOUTS:]
    return len(seconds) * ROLLOUT / sum(seconds)


def rnd(options: argparse.Namespace) -> Iterator[Result]:
    rows = ",".join(["S" + "F" * 39, *["F" * 40] * 38, "F" * 39 + "G"])
    lake = ["env=gym", "env.id=FrozenLake-v1", "env.kwargs.is_slippery=false", "env.num_envs=16"]
    lake += ["total_steps=250000", "eval.every_steps=25000", "eval.deterministic=false"]
    lake += [f"env.kwargs.desc=[{rows}]"]
    plain, curious = (
        [run.evaluate(100)["return_mean"] for run in runs(options.seeds, "algo=ppo", *lake, *more)]
        for more in ((), ("algo.extensions=[voltrl.RND]",))
    )
    yield Result("A lake of 40 by 40, PPO: success", spread(plain, ".2f"))
    yield at_least("A lake of 40 by 40, PPO with RND: success", curious, ".2f", 0.9)
