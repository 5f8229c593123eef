"""The two marks that `gpu` holds one H100 to: rsl_rl's speed, and the time to win Pong."""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.measuring import HERE, ROOT, Result, Run, at_least, at_most, note, spread

SPEED_RATIO, PONG_SECONDS, PONG_SCORE = 1.2, 40, 18
# As rsl_rl trains a legged robot.
_ENVS, _STEPS, _EPOCHS, _MINIBATCHES, _WIDTHS = 4096, 24, 5, 4, [512, 256, 128]
_ROLLOUTS, _UNTIMED = 40, 5
_WAYS = {
    "in float32, as rsl_rl": "precision=32-true",
    "in bf16": "precision=bf16-mixed",
    "in bf16 and compiled": "precision=bf16-mixed compile=true",
}
_FAILURES = (subprocess.CalledProcessError, subprocess.TimeoutExpired)


def beside_rsl_rl(
    options: argparse.Namespace, folder: Path, seconds: Callable[[], float]
) -> Iterator[Result]:
    """`seconds` gives the time that a command may still take."""
    envs, rollouts, untimed = (64, 6, 2) if options.rehearse else (_ENVS, _ROLLOUTS, _UNTIMED)
    device, size = "cpu" if options.rehearse else "cuda", envs * _STEPS
    sizes = (envs, _STEPS, rollouts, untimed, _EPOCHS, _MINIBATCHES, *_WIDTHS)
    try:
        theirs = float(_python(seconds(), HERE / "rsl_rl_speed.py", device, *sizes).split()[-1])
    except _FAILURES as error:
        yield _failed("rsl_rl's PPO", error)
        return
    yield Result("rsl_rl's PPO: steps per second", f"{theirs:,.0f}")
    same_work = (
        f"algo=ppo env=gym env.id=tensor_env:Joints env.device=learner accelerator={device} "
        f"env.num_envs={envs} rollout.steps={_STEPS} total_steps={rollouts * size} "
        f"algo.epochs={_EPOCHS} algo.minibatch_size={size // _MINIBATCHES} algo.optimizer=adam "
        f"algo.lr=0.001 policy.hidden={str(_WIDTHS).replace(' ', '')} policy.activation=elu "
        f"eval.every_steps={rollouts * size} eval.episodes=1"
    )
    for number, (way, settings) in enumerate(_WAYS.items()):
        name = f"voltrl's PPO {way}: times that"
        try:
            run = _train(folder / f"speed{number}", seconds(), f"{same_work} {settings}")
        except _FAILURES as error:
            yield _failed(name, error)
            continue
        clock = run.logged("updates", beside="wall_seconds")
        ratio = (rollouts - untimed) * size / (clock[-1] - clock[untimed - 1]) / theirs
        judged = not number and not options.rehearse
        yield (
            at_least(name, [ratio], ".2f", SPEED_RATIO) if judged else Result(name, f"{ratio:.2f}")
        )


def pong(
    options: argparse.Namespace, folder: Path, seconds: Callable[[], float]
) -> Iterator[Result]:
    """The short command, from its start to its exit. A rehearsal stops after a few rollouts."""
    settings, episodes = "algo=appo env=pong", 10
    if options.rehearse:
        settings, episodes = f"{settings} worker.inference=learner total_steps=4096", 1
    times, scores = [], []
    for seed in options.seeds[: 1 if options.rehearse else None]:
        try:
            run = _train(folder / f"pong{seed}", seconds(), f"{settings} seed={seed}")
            command = ("-m", "voltrl", "eval", run.folder, "--episodes", episodes, "--json")
            scores.append(json.loads(_python(seconds(), *command))["return_mean"])
            times.append(run.seconds)
        except _FAILURES as error:
            yield _failed(f"Pong, seed {seed}", error)
    if times and options.rehearse:
        yield Result("Pong: seconds of a few rollouts", spread(times, ".0f"))
    elif times:
        won = min(scores) >= PONG_SCORE
        yield Result("Pong: score", spread(scores, "+.1f"), f"+{PONG_SCORE} on every seed", won)
        yield at_most("Pong: seconds", times, ".0f", PONG_SECONDS)


def _train(folder: Path, seconds: float, settings: str) -> Run:
    began = time.monotonic()
    _python(seconds, ROOT / "train.py", *settings.split(), f"run_dir='{folder}'")
    return Run(folder, time.monotonic() - began, 0)


def _python(seconds: float, *arguments: object) -> str:
    command = [sys.executable, *map(str, arguments)]
    if seconds <= 0:
        raise subprocess.TimeoutExpired(command, 0)
    # From here, so that `tensor_env` is found.
    options = {"cwd": HERE, "timeout": seconds, "stderr": subprocess.PIPE}
    return subprocess.check_output(command, text=True, **options)  # type: ignore[call-overload]


def _failed(name: str, error: subprocess.CalledProcessError | subprocess.TimeoutExpired) -> Result:
    note(name, str(error), str(error.stderr or ""))
    late = isinstance(error, subprocess.TimeoutExpired)
    return Result(name, "no time left" if late else "failed", "it runs", met=False)
