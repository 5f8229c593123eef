"""Helpers that train, evaluate and start processes through the real code."""

import csv
import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from ctypes.util import find_library
from dataclasses import dataclass, field
from pathlib import Path

import parity
import psutil
import pytest
import torch
from interpreters import starting_quickly
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.loggers import Logger
from tensordict import TensorDict

import voltrl
from voltrl import Budget, Policy, ReplayDataModule, RolloutDataModule
from voltrl.cli import main
from voltrl.envs.making import make_env
from voltrl.settings import (
    EvalSettings,
    GymSettings,
    PettingZooSettings,
    PolicySettings,
    ReplaySettings,
    RolloutSettings,
)

TESTS = Path(__file__).parent
TRAIN_PY = TESTS.parent / "train.py"

QUICK = (
    *("env=cartpole", "algo=ppo", "algo.epochs=1", "rollout.steps=32"),
    *("eval.every_steps=512", "eval.episodes=2"),
)
"""Settings under which a rollout is 256 steps and an epoch is two rollouts."""

HAS_QT = bool(find_library("Qt5Gui"))
needs_qt = pytest.mark.skipif(not HAS_QT, reason="Qt 5 is not installed")


def sampled(cases, default):
    """Parameters for all the `cases`, of which `make test` runs only those in `default`."""
    cases, default = list(cases), list(default)
    assert set(default) <= set(cases)
    return [
        pytest.param(*case, marks=() if case in default else pytest.mark.exhaustive)
        for case in cases
    ]


def tiny(name, num_envs=8, **kwargs):
    """Settings for an environment of `tiny_envs.py`."""
    return GymSettings(f"tiny_envs:{name}-v0", num_envs, kwargs=kwargs)


def parallel(name, num_envs=8, **kwargs):
    """Settings for a game of `tiny_parallel.py`."""
    return PettingZooSettings(f"tiny_parallel:{name}", num_envs, kwargs=kwargs)


def fresh_policy(env, **settings):
    return Policy(make_env(env, [0]).env_spec, PolicySettings(**settings))


@dataclass
class Trained(Callback):
    """A plain Trainer's run, with every rollout and every logged row."""

    rollouts: list = field(default_factory=list)
    rows: list = field(default_factory=list)

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.rollouts.append(batch)

    def column(self, name):
        return [row[name] for row in self.rows if name in row]


class Rows(Logger):
    """A logger that appends each row to a list."""

    name = version = ""

    def __init__(self, rows):
        super().__init__()
        self.rows = rows

    def log_metrics(self, metrics, step=None):
        self.rows.append(metrics)

    def log_hyperparams(self, params):
        pass


def fit(
    env,
    updates,
    *,
    kind="appo",
    steps=16,
    algo=(),
    policy=(),
    replay=(),
    workers=0,
    max_lag=1,
    resume=None,
    data=(),
    **trainer,
):
    """Train through a plain Trainer, with no run folder. This is the quickest way to train."""
    seed_everything(0, verbose=False)
    run = Trained()
    name = kind.upper().replace("_", "")
    algo = getattr(voltrl.settings, f"{name}Settings")(**dict(algo))
    run.model = getattr(voltrl, name)(algo, PolicySettings(**dict(policy)))
    rollout, evaluation = RolloutSettings(steps, max_lag), EvalSettings(episodes=40)
    run.trainer = Trainer(
        callbacks=[Budget(updates * steps * env.num_envs), run, *trainer.pop("callbacks", [])],
        logger=Rows(run.rows),
        **{"accelerator": "cpu", "max_epochs": -1, "num_sanity_val_steps": 0, **trainer},
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        log_every_n_steps=1,
    )
    more = dict(data)
    data = RolloutDataModule(env, rollout, evaluation, workers, **more)
    if kind == "a2c_per":
        data = ReplayDataModule(
            env, rollout, ReplaySettings(**dict(replay)), evaluation, workers, **more
        )
    if kind == "es":
        data = voltrl.PopulationDataModule(env, rollout, evaluation, workers, **more)
    run.trainer.fit(run.model, data, ckpt_path=resume)
    run.policy, run.score = run.model.policy, run.model.progress.eval_score
    return run


def train(*settings):
    """`voltrl train` in this process, into the folder `run`."""
    main(["train", "run_dir=run", *settings])
    return Path("run")


def evaluate(capsys, *arguments):
    """`voltrl eval --json` in this process."""
    capsys.readouterr()
    main(["eval", *map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


def refusal(capsys, *arguments):
    """The error message of a command, which must exit with status 2."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        main([*map(str, arguments)])
    assert stop.value.code == 2
    return capsys.readouterr().err


def play(env, actions):
    """Step with [steps, envs, agents, ...] actions as the collector does. Gives [envs, steps]."""
    view, steps = env.reset(), []
    for action in actions:
        view["agents", "action"] = torch.as_tensor(action)
        step, view = env.step_and_maybe_reset(view)
        steps.append(step)
    return TensorDict.maybe_dense_stack(steps, 1)


def parity_failures(capsys, *arguments):
    """The lines of `scripts/parity.py` that are past their tolerance."""
    with pytest.raises(SystemExit) as stop:
        parity.main([*map(str, arguments)])
    failures = [line for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
    assert stop.value.code == bool(failures)
    return failures


def shared_file(name):
    path = TESTS.parents[1] / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{name} is not beside this checkout")
    return path


def child_environment():
    return {**os.environ, "PYTHONPATH": str(TESTS)}


def python(*arguments, check=True, fresh=False, **variables):
    """Run a Python command. Unless it is `fresh`, it starts with the libraries imported."""
    command, variables = [sys.executable, *map(str, arguments)], child_environment() | variables
    with starting_quickly(unless=fresh):
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
    assert not (check and done.returncode), done.stderr
    return done


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def logged(folder, name):
    """The (env_steps, value) pairs of one column of `metrics.csv`."""
    with (folder / "metrics.csv").open(newline="") as file:
        return [(int(r["env_steps"]), float(r[name])) for r in csv.DictReader(file) if r[name]]


def steps_logged(folder):
    return [steps for steps, _ in logged(folder, "updates")]


def wait_for(condition, process=None, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process is None or process.poll() is None, Path("output").read_text()
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextmanager
def running(*arguments, fresh=False, **variables):
    """A Python command in a process group of its own. What it prints goes to the file `output`."""
    with Path("output").open("a") as output, starting_quickly(unless=fresh):
        process = psutil.Popen(
            [sys.executable, *map(str, arguments)],
            env=child_environment() | variables,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                member.kill()
        process.wait()


def assert_all_end(processes):
    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    assert processes
    wait_for(lambda: not any(map(alive, processes)), seconds=40)


def learn(env, steps=1536, run_dir="run", settings=(), **options):
    """`voltrl.train` with settings by which a rollout is 256 steps, and a cue is learned."""
    quick = {"rollout.steps": 32, "algo.lr": 0.005, "eval.episodes": 16} | dict(settings)
    return voltrl.train(env, total_steps=steps, run_dir=run_dir, settings=quick, **options)


def replaying(env, algo, updates, settings=()):
    """`voltrl.train` for a small SAC or DQN, whose learning rate has run out at the end."""
    small = {"replay.warmup": 64, "replay.batch_size": 32, "replay.updates_per_step": 0.25}
    small |= {"policy.hidden": [16], "algo.lr": 0.01, "algo.lr_schedule": "linear", "workers": 0}
    small |= {"env.num_envs": 8, "rollout.steps": 16}
    # These runs are too short for the temperature to fall by itself.
    small |= {"algo.initial_temperature": 0.01} if algo == "sac" else {}
    small |= {"threads": 1, "eval.episodes": 16, "trainer.enable_progress_bar": False} | dict(
        settings
    )
    steps = round(updates / small["replay.updates_per_step"])
    return voltrl.train(env, algo, total_steps=steps, run_dir="run", settings=small)
