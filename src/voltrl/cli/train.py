"""`voltrl train` and `train.py`: the Hydra front end, for single runs and for sweeps."""

import json
import math
import re
import signal
import subprocess
import sys
import zlib
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig

from voltrl.cli import STARTED_AT, import_quickly
from voltrl.cli.composing import (
    chosen_in,
    command_of,
    compose,
    overrides_of,
    run_hydra,
    with_default_env,
)
from voltrl.cli.typed import as_override
from voltrl.collectors.workers.launching import worker_context
from voltrl.runs.keys import may_change
from voltrl.runs.resolver import Command, Defaults, layered
from voltrl.runs.stored import read_record
from voltrl.utils.errors import SetupError
from voltrl.utils.signals import STOP_SIGNALS

_LONGEST_NAME = 250


def main(arguments: list[str]) -> None:
    if arguments[:1] == ["--job"]:
        _train_job(*arguments[1:3])
    else:
        for command in compose_or_sweep(arguments):
            _train(command)


def compose_or_sweep(arguments: list[str]) -> list[Command]:
    """Run a sweep's jobs. A single job is returned instead, to be trained outside Hydra."""
    options, words = _read_options(arguments)
    folders, trust = [*options.config_dir, *options.config_path], options.trust
    single: list[Command] = []
    if not (options.config_name or options.config_path):
        words = with_default_env(words)

    def take(composed: DictConfig, hydra_config: Any) -> None:
        command = command_of(composed, hydra_config, trust)
        if options.cfg:
            _show(composed, options.package)
        else:
            single.append(command)

    def job(composed: DictConfig) -> float | None:
        if options.cfg or HydraConfig.get().mode != RunMode.MULTIRUN:
            take(composed, HydraConfig.get())
            return None
        return sweep.run_job(composed)

    # A file or a `hydra.` key may ask for a sweep. Finding that out takes a second composition.
    if not (folders or any(word.startswith("-") or "hydra" in word for word in words)):
        take(*compose(words, [], trust))
        return single
    sweep = _Sweep(words, trust)
    run_hydra(job, [*sweep.hydra_settings(), *words], folders, trust)
    sweep.finish()
    return single


def _read_options(arguments: list[str]) -> tuple[Namespace, list[str]]:
    """The options that we act on, and the words for Hydra."""
    parser = ArgumentParser(prog="voltrl train", add_help=False)
    parser.add_argument("--config-dir", "-cd", action="append", default=[])
    parser.add_argument("--config-path", "-cp", action="append", default=[])
    parser.add_argument("--config-name", "-cn")
    parser.add_argument("--cfg", "-c")
    parser.add_argument("--package", "-p")
    parser.add_argument("--resolve", action="store_true")
    parser.add_argument("--trust", action="store_true")
    options, words = parser.parse_known_args(arguments)
    # Hydra knows neither the defaults nor the tuned values, so we show the job's config ourselves.
    passed_on = ["config_path", "config_name"]
    passed_on += [] if options.cfg == "job" else ["cfg", "package", "resolve"]
    for name in (name for name in passed_on if getattr(options, name)):
        value = getattr(options, name)
        value = Path(value[-1]).absolute() if name == "config_path" else value
        words.append(f"--{name.replace('_', '-')}" + f"={value}" * (value is not True))
    return options, words


def _show(composed: DictConfig, package: str | None) -> None:
    values: Any = layered(chosen_in(composed))[0]
    for name in package.split(".") if package not in (None, "_global_") and package else ():
        if not (isinstance(values, dict) and name in values):
            raise SetupError(f"--package {package} is not among the settings. Leave it out.")
        values = values[name]
    print(yaml.safe_dump(values, sort_keys=False, allow_unicode=True), end="")


def _train(command: Command) -> Any:
    data = command.config["data"]["init_args"]
    if data["workers"] != 0 and data.get("backend") == "process":
        # The workers' imports then run beside the learner's.
        worker_context()
    # Importing Lightning takes seconds, which a misspelt key should not have to wait for.
    return import_quickly("voltrl.runs.training:train")(command, STARTED_AT)


class _Sweep:
    """Trains each job in a new process and in a folder of its own, and reports on them all."""

    def __init__(self, words: list[str], trust: bool) -> None:
        self._words, self._trust = words, trust
        self._failed: dict[str, int] = {}
        """The exit status of each job that failed, by its overrides."""

    def hydra_settings(self) -> list[str]:
        """Overrides that go before the user's, so that theirs win."""
        if not {"--multirun", "-m"} & set(self._words):
            return []
        homes = (re.fullmatch(r"run_dir=([^$,]+)", word) for word in self._words)
        return [f"hydra.sweep.dir={home[1]}" for home in homes if home]

    def run_job(self, composed: DictConfig) -> float:
        """The job's score, or NaN if it has none."""
        hydra_config = HydraConfig.get()
        command = command_of(composed, hydra_config, self._trust)
        overrides = overrides_of(hydra_config)
        if command.config["run_dir"] and "${" not in str(chosen_in(composed).get("run_dir")):
            command.config["run_dir"] = self._folder_of(command.config, overrides)
        with TemporaryDirectory() as folder:
            file = Path(folder, "run")
            if status := _train_in_new_process(command, file):
                self._failed[" ".join(word.lstrip("+") for word in overrides)] = status
            if not file.exists():
                return math.nan
            run = json.loads(file.read_text())
        score = read_record(Path(run, "summary.json"))["eval_score"]
        return math.nan if score is None else score

    def finish(self) -> None:
        if self._failed:
            print("Error: these jobs failed:", *self._failed, sep="\n  ", file=sys.stderr)
            raise SystemExit(max(self._failed.values()))

    def _folder_of(self, config: dict[str, Any], overrides: list[str]) -> str:
        """A folder within the sweep's `run_dir`, named after the job's settings and its seed.

        Settings that a continued run may change are left out of the name, unless they are swept.
        """
        parse = OverridesParser.create().parse_overrides
        typed = parse([as_override(x) for x in self._words if "=" in x and not x.startswith("-")])
        fixed = {each.key_or_group for each in typed if not each.is_sweep_override()}
        job = {each.key_or_group: each.get_value_string() for each in parse(overrides)}
        if "run_dir" in job.keys() - fixed:
            return config["run_dir"]
        unnamed = {"seed", *filter(may_change, fixed), *([] if "name" in job else ["algo", "env"])}
        words = [config["name"], *(f"{key}-{job[key]}" for key in sorted(job.keys() - unnamed))]
        name = re.sub(r"[^\w.+-]", "-", "_".join(words))
        if len(name.encode()) > _LONGEST_NAME:
            name = f"{name[:50]}-{zlib.crc32(name.encode()):08x}"
        return str(Path(config["run_dir"], name, f"seed{config['seed']}"))


def _train_in_new_process(command: Command, folder_file: Path) -> int:
    """Run one job of a sweep, and return its exit status.

    DDP starts its ranks by repeating the process's command, which must be the job's alone.
    """
    job = ["--job", json.dumps(asdict(command)), str(folder_file), *["--trust"] * command.trust]
    received = []

    def pass_on(number: int, _: Any) -> None:
        received.append(number)
        child.send_signal(number)

    with subprocess.Popen([sys.executable, "-m", "voltrl", "train", *job]) as child:
        before = {number: signal.signal(number, pass_on) for number in STOP_SIGNALS}
        status = child.wait()
        for number, handler in before.items():
            signal.signal(number, handler)
    if received:
        raise SystemExit(128 + received[0])
    return status if status >= 0 else 128 - status


def _train_job(text: str, folder_file: str) -> None:
    """Train the command that a sweep has sent as JSON, and tell the sweep the run's folder."""
    fields = json.loads(text)
    training = _train(Command(**fields | {"defaults": Defaults(**fields["defaults"])}))
    if training.rank == 0:
        Path(folder_file).write_text(json.dumps(str(training.folder.path)))
