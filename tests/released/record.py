"""Store what a release wrote and offered, for `test_released.py` to hold later versions to.

Run it once, with the release installed, in an empty folder: `python record.py VERSION`.
"""

import contextlib
import csv
import inspect
import io
import json
import re
import shutil
import signal
import sys
import tarfile
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import torch
from lightning.pytorch import Trainer

import voltrl
from voltrl.cli import main
from voltrl.settings import APPOSettings, GymSettings, PolicySettings, RolloutSettings

BRIEF = "env.num_envs=2 rollout.steps=16 eval.episodes=2 total_steps=128 checkpoint.keep_best=1"
SMALL = f"{BRIEF} eval.every_steps=64 policy.hidden=[8]"
REPLAY = "replay.warmup=2 replay.batch_size=4 replay.sequence_length=4"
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
    "fit": ("fit --config fit.yaml", 1024),
}
SWEEP = f"train --multirun algo=ppo env=cartpole {SMALL} seed=1 run_dir=sweep"
COMMANDS = (
    *("fit", "check", "eval", "record", "export", "report", "registry list", "registry show"),
    *("bridge deal", "bridge show", "rice report", "rice submit"),
)
PACKAGES = ("voltrl", "voltrl.settings", "voltrl.tasks.rice", "voltrl.tasks.driving")


def printed(*words):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main(list(map(str, words)))
    return text.getvalue()


def figures(run):
    return json.loads(printed("eval", run, "--episodes", 2, "--json"))


def columns(folder):
    with (folder / "metrics.csv").open(newline="") as file:
        return next(csv.reader(file))


def interface():
    """Every public name, with its parameters in their order; and every option of a command."""
    names = {}
    for package in map(import_module, PACKAGES):
        for name in package.__all__:
            found, path = getattr(package, name), f"{package.__name__}:{name}"
            names[path] = parameters(found)
            for base in inspect.getmro(found) if inspect.isclass(found) else ():
                own = vars(base) if base.__module__.startswith("voltrl") else ()
                # The environment contract was not yet public.
                for member in (m for m in own if m[0] != "_" and name != "DrivingEnv"):
                    names[f"{path}.{member}"] = parameters(getattr(found, member))
    options = {
        command: sorted(set(re.findall(r"(?<=[ \[])--?[a-z][\w.-]*", usage(command))))
        for command in COMMANDS
    }
    choices = re.findall(r"^([\w.]+=\S+)", printed("train", "--help"), re.MULTILINE)
    groups = [c for c in choices if re.match("(algo|env|policy|logger|tuned)=", c)]
    return {"names": names, "options": options, "groups": groups}


def usage(command):
    return printed(*command.split(), "--help").partition("\n\n")[0]


def parameters(found):
    try:
        return list(inspect.signature(found).parameters)
    except (TypeError, ValueError):
        return []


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


def record(version):
    Path("fit.yaml").write_text(json.dumps(FIT))
    runs = store_runs()
    store_plain_checkpoint()
    main(SWEEP.split())
    main(["bridge", "deal", "deals.npy", "--count", "2", "--seed", "0"])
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
    facts = {"runs": runs, "others": others, "sweep": SWEEP.split(), "interface": interface()}
    (stored / "facts.json").write_text(json.dumps(facts, indent=1))
    with tarfile.open(Path(__file__).with_name(f"{version}.tar.xz"), "w:xz") as archive:
        archive.add(stored, ".")


if __name__ == "__main__":
    torch.set_num_threads(1)
    record(sys.argv[1])
