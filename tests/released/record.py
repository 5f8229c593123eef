"""Store what a release wrote, for `test_released.py` to hold later versions to.

Run it once, with the release installed, in an empty folder: `python record.py VERSION`.
"""

import contextlib
import csv
import io
import json
import re
import shutil
import signal
import sys
import tarfile
from pathlib import Path
from unittest.mock import patch

import gymnasium
import torch
from lightning.pytorch import Callback, Trainer

import voltrl
from voltrl.cli import main
from voltrl.settings import APPOSettings, GymSettings, PolicySettings, RolloutSettings

BRIEF = "env.num_envs=2 rollout.steps=16 eval.episodes=2 total_steps=128 checkpoint.keep_best=1"
SMALL = f"{BRIEF} eval.every_steps=64 policy.hidden=[8]"
REPLAY = "replay.warmup=2 replay.batch_size=4 replay.sequence_length=4"
TRANSITIONS = "replay.warmup=16 replay.batch_size=4 replay.capacity=512"
FIT = {
    "total_steps": 2048,
    "model": {"class_path": "voltrl.A2C"},
    "data": {
        "class_path": "voltrl.RolloutDataModule",
        "init_args": {
            "workers": 0,
            "env": {
                "class_path": "voltrl.settings.GymSettings",
                "init_args": {"id": "CartPole-v1"},
            },
        },
    },
}
# Each command, and the step at which it is interrupted, if it is.
RUNS = {
    "ppo": (f"train algo=ppo env=cartpole {BRIEF} eval.every_steps=64", 96),
    "appo": (
        f"train algo=appo env=cartpole policy=lstm policy.memory_size=4 {SMALL} workers=0",
        32,
    ),
    "mappo": (f"train algo=rmappo env=driving policy.memory_size=4 {SMALL} workers=0", 64),
    "a2c": (f"train algo=a2c env=rice env.num_regions=3 env.protocol=club {SMALL} run_dir=rice", 0),
    "a2c_per": (f"train algo=a2c_per env=cartpole {REPLAY} {SMALL} workers=0", 96),
    "es": (
        f"train algo=es env=maze env.max_episode_steps=8 algo.batch_size=4 {SMALL} workers=0",
        64,
    ),
    "ars": (
        f"train algo=ars env=hopper env.max_episode_steps=4 algo.batch_size=4 algo.top_k=2 {BRIEF} "
        "workers=0 run_dir=ars",
        64,
    ),
    "bc": (f"train algo=bc env=bridge {SMALL} workers=0 registry.name=bidder", 0),
    "sac": (
        f"train algo=sac env=gym env.id=Pendulum-v1 env.max_episode_steps=20 {TRANSITIONS} {SMALL} "
        "workers=0 registry.name=swinger",
        96,
    ),
    "dqn": (f"train algo=dqn env=cartpole {TRANSITIONS} {SMALL} workers=0 run_dir=dqn", 96),
    "fit": ("fit --config fit.yaml", 1024),
}
SWEEP = f"train --multirun algo=ppo env=cartpole {SMALL} seed=1 run_dir=sweep"


def printed(*words):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main(list(map(str, words)))
    return text.getvalue()


def figures(run):
    return json.loads(printed("eval", run, "--episodes", 2, "--json"))


def columns(folder):
    with (folder / "metrics.csv").open(newline="") as file:
        return next(csv.reader(file))


def interrupted_at(steps):
    checked = voltrl.Budget.on_train_batch_start

    def hook(self, trainer, algorithm, *more):
        per_rollout = algorithm.data.rollout.steps * algorithm.data.env.num_envs
        if steps and algorithm.progress.env_steps + per_rollout >= steps:
            signal.raise_signal(signal.SIGTERM)
        checked(self, trainer, algorithm, *more)

    return patch.object(voltrl.Budget, "on_train_batch_start", hook)


def store_runs():
    runs = {}
    for name, (command, stop) in RUNS.items():
        with interrupted_at(stop):
            (folder,) = re.findall("^Run: (.*)", printed(*command.split()), re.MULTILINE)
        shutil.rmtree(Path(folder, "report"), ignore_errors=True)
        # A finished run is continued by raising its budget.
        again = [*command.split(), *["total_steps=192"] * (not stop)]
        runs[name] = {"command": again, "folder": folder, "eval": figures(folder)}
    return runs


def store_plain_checkpoint():
    model = voltrl.APPO(APPOSettings(epochs=1), PolicySettings(hidden=[8]))
    data = voltrl.RolloutDataModule(GymSettings("CartPole-v1", 2), RolloutSettings(16), workers=0)
    trainer = Trainer(callbacks=[voltrl.Budget(32)], logger=False, enable_checkpointing=False)
    trainer.fit(model, data)
    trainer.save_checkpoint("plain.ckpt")


class Heavier(Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.datamodule.set_attr("masscart", 2.0, evaluation=True)


def from_python(total_steps):
    """A run whose environment is an object, with a curriculum."""
    settings = {"env.num_envs": 2, "rollout.steps": 16, "eval.episodes": 2, "policy.hidden": [8]}
    return voltrl.train(
        lambda: gymnasium.make("CartPole-v1"), "ppo", total_steps, 0, "python", Heavier(), settings
    )


def record(version):
    Path("fit.yaml").write_text(json.dumps(FIT))
    runs = store_runs()
    store_plain_checkpoint()
    main(SWEEP.split())
    main(["bridge", "deal", "deals.npy", "--count", "2", "--seed", "0"])
    from_python(64)
    others = {name: figures(name) for name in ("bidder@1", "rice/submission.zip", "plain.ckpt")}
    stored = Path(shutil.copytree(".", "../stored", ignore=shutil.ignore_patterns("multirun.*")))

    weights = {}
    for name, run in runs.items():
        main(run["command"])
        folder = Path(run["folder"])
        weights[name] = voltrl.load(folder).state_dict()
        run |= {
            "columns": columns(folder),
            "end": json.loads((folder / "summary.json").read_text()),
        }
    torch.save(weights, stored / "continued.pt")
    facts = {"runs": runs, "others": others, "sweep": SWEEP.split()}
    (stored / "facts.json").write_text(json.dumps(facts, indent=1))
    with tarfile.open(Path(__file__).with_name(f"{version}.tar.xz"), "w:xz") as archive:
        archive.add(stored, ".")


if __name__ == "__main__":
    torch.set_num_threads(1)
    record(sys.argv[1])
