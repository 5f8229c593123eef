"""`voltrl train` and `train.py`: the Hydra front end."""

import json
import math
import os
import re
import shlex
import signal
import subprocess
import sys
import zlib
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import PropertyMock, patch

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from voltrl.cli import SCORE_VARIABLE, schema, subcommand
from voltrl.cli.compose import command_of, to_fit_config
from voltrl.cli.errors import explain_hydra
from voltrl.cli.typed import as_override
from voltrl.collectors.workers.launching import worker_context
from voltrl.plugins import CONFIGS
from voltrl.settings.run import STOP_SIGNALS, may_change
from voltrl.utils.errors import SetupError
from voltrl.utils.reading import read_json, read_yaml
from voltrl.utils.trust import require_trust, run_folder_of

_LONGEST_NAME = 250


def main(arguments: list[str]) -> None:
    for config in compose_or_sweep(arguments):
        data = config["data"]["init_args"]
        if data["workers"] != 0 and data["backend"] == "process":
            # The workers' imports then go on beside the learner's.
            worker_context()
        # Only now, since importing Lightning takes seconds that `--help` and a typo should not.
        subcommand("fit")(config)


def compose_or_sweep(arguments: list[str]) -> list[dict[str, Any]]:
    """Run Hydra. A sweep's jobs are run here; a single job is returned, to be run outside Hydra."""
    single, failed, results = [], dict[str, int](), list[Path]()
    runs: dict[float | None, str] = {}
    """The folder of a job that has had each score."""
    trust = [word for word in arguments if word == "--trust"]

    @hydra.main(str(CONFIGS), "train", version_base="1.3")
    def job(composed: DictConfig) -> float | None:
        chosen = HydraConfig.get().runtime.choices
        config = to_fit_config(composed, name=f"{chosen['algo']}-{chosen['env']}")
        config["command"] = asdict(command_of(composed, chosen, HydraConfig.get().overrides.task))
        if HydraConfig.get().mode != RunMode.MULTIRUN:
            single.append(config | {"trust": bool(trust)})
            return None
        _give_own_folder(config, arguments, OmegaConf.is_interpolation(composed, "run_dir"))
        results[:] = [Path(HydraConfig.get().sweep.dir, "optimization_results.yaml")]
        if searching:
            _keep_earlier(results[0])
        with TemporaryDirectory() as folder:
            file = Path(folder, "score")
            if status := _fit_in_new_process(config, trust, file):
                failed[" ".join(HydraConfig.get().overrides.task)] = status
            score, run = read_json(file) if file.exists() else (None, "")
        runs.setdefault(score, run)
        # For a sweeper that searches, to which NaN is a trial that failed.
        return math.nan if score is None else score

    schema.register()
    folders = _config_folders(arguments)
    for folder in map(Path, folders):
        # Hydra's files can name code to run.
        if run_folder_of(folder):
            require_trust(str(folder), bool(trust))
    # Any argument of the Trainer or of a user's class may be set, so none needs Hydra's `+`.
    # A user's file may name a settings class of their own, whose keys Hydra does not know either.
    free = "trainer|[\\w.]*kwargs" + "|algo|env" * bool(folders)
    arguments = [re.sub(rf"^\+?(?=({free})\.)", "++", word) for word in arguments]
    arguments = [as_override(word) for word in arguments if word not in trust]
    # Of two settings, the user's own comes later and wins.
    homes = [word.partition("=")[2] for word in arguments if re.match(r"run_dir=[^$,]+$", word)]
    if {"--multirun", "-m"} & set(arguments):
        arguments[:0] = [f"hydra.sweep.dir={home}" for home in homes]
    if searching := "hydra/sweeper=optuna" in arguments:
        # The sweeper would minimise.
        arguments.insert(0, "hydra.sweeper.direction=maximize")
    with (
        patch.object(sys, "argv", [sys.argv[0], *arguments]),
        patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
        mended_hydra(may_set_mode=bool(folders) or any("hydra" in word for word in arguments)),
    ):
        try:
            job()
        except (UnicodeDecodeError, YAMLError, RecursionError):
            for file in sorted(file for each in folders for file in Path(each).rglob("*.yaml")):
                read_yaml(file)
            raise
        except (HydraException, OmegaConfBaseException) as error:
            raise explain_hydra(error) from error
    for file in results if searching else ():
        _show_best_trial(file, runs, trust)
    if failed:
        print("Error: these jobs failed:", *failed, sep="\n  ", file=sys.stderr)
        raise SystemExit(max(failed.values()))
    return single


def _config_folders(arguments: list[str]) -> list[str]:
    parser = ArgumentParser(add_help=False)
    parser.add_argument("--config-dir", "-cd", "--config-path", "-cp", action="append", default=[])
    return parser.parse_known_args(arguments)[0].config_dir


def _give_own_folder(config: dict[str, Any], arguments: list[str], interpolated: bool) -> None:
    """Within the sweep's `run_dir`, a job's folder is named after its settings and its seed.

    Those that a continued run may change are left out of the name, unless they are swept.
    """
    parse = OverridesParser.create().parse_overrides
    typed = parse([word for word in arguments if "=" in word and not word.startswith("-")])
    fixed = {each.key_or_group for each in typed if not each.is_sweep_override()}
    job = {x.key_or_group: x.get_value_string() for x in parse([*HydraConfig.get().overrides.task])}
    if not config["run_dir"] or interpolated or "run_dir" in job.keys() - fixed:
        return
    unnamed = {"seed", *filter(may_change, fixed), *([] if "name" in job else ["algo", "env"])}
    words = [config["name"], *(f"{key}-{job[key]}" for key in sorted(job.keys() - unnamed))]
    name = re.sub(r"[^\w.+-]", "-", "_".join(words))
    if len(name.encode()) > _LONGEST_NAME:
        name = f"{name[:50]}-{zlib.crc32(name.encode()):08x}"
    config["run_dir"] = str(Path(config["run_dir"], name, f"seed{config['seed']}"))


def _show_best_trial(results: Path, runs: dict[float | None, str], trust: list[str]) -> None:
    """The highest of many scores was partly luck, so its policy plays new episodes."""
    best = read_yaml(results)
    settings = (f"{key.lstrip('+')}={value}" for key, value in best["best_params"].items())
    print(f"The best trial, which {results} names, had", *settings)
    print("Its score there was chosen for being the best. On new episodes it has:", flush=True)
    run = runs[best["best_value"]]
    try:
        subcommand("eval")([run, *trust])
    except SetupError as error:
        print(f"{error}\nThen run: voltrl eval {shlex.quote(run)}")


def _keep_earlier(results: Path) -> None:
    """The sweeper is about to write its results there."""
    if results.exists():
        names = (results.with_stem(f"{results.stem}_{number}") for number in count(1))
        results.rename(next(name for name in names if not name.exists()))


def _fit_in_new_process(config: dict[str, Any], trust: list[str], score_file: Path) -> int:
    """DDP starts its ranks by repeating the command, which must be a job's and not the sweep's."""
    command = [sys.executable, "-m", "voltrl", "fit", "--config", json.dumps(config), *trust]
    received = []

    def pass_on(number: int, _: Any) -> None:
        received.append(number)
        child.send_signal(number)

    with subprocess.Popen(command, env=os.environ | {SCORE_VARIABLE: str(score_file)}) as child:
        before = {number: signal.signal(number, pass_on) for number in STOP_SIGNALS}
        status = child.wait()
        for number, handler in before.items():
            signal.signal(number, handler)
    if received:
        raise SystemExit(128 + received[0])
    return status if status >= 0 else 128 - status


@contextmanager
def mended_hydra(may_set_mode: bool) -> Iterator[None]:
    """`may_set_mode` is whether a setting could ask for a sweep, in place of `--multirun`."""
    read_header = ConfigSource._get_header_dict
    fixes: list[Any] = [
        # From Python 3.14 argparse checks each help text, and one of Hydra's is no str.
        patch.object(ArgumentParser, "_check_help", lambda *_: None, create=True),
        # It would refuse an option between two settings.
        patch.object(ArgumentParser, "parse_args", ArgumentParser.parse_intermixed_args),
        # After a byte-order mark or `---` it would miss a file's `# @package` line.
        patch.object(ConfigSource, "_get_header_dict", lambda t: read_header(t.lstrip("\ufeff-"))),
        # It would refuse a file that has the name of one of a plugin's choices.
        patch.object(ConfigResult, "is_schema_source", PropertyMock(return_value=True)),
    ]
    if not may_set_mode:
        # It would compose the whole config a second time to find that out.
        fixes.append(patch("hydra._internal.hydra.Hydra.get_mode", return_value=None))
    with ExitStack() as stack:
        for fix in fixes:
            stack.enter_context(fix)
        yield
