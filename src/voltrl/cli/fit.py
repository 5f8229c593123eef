"""Train from a Lightning CLI file, such as a run's config.yaml."""

import json
import logging
import os
import shlex
import time
import warnings
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import seed_everything
from lightning.pytorch.utilities import rank_zero_only

from voltrl.cli import SCORE_VARIABLE, STARTED_AT, subcommand
from voltrl.cli.parser import Parser
from voltrl.cli.printing import wrapped
from voltrl.cli.settings_files import check_given_files
from voltrl.collectors.workers.pool import WorkersLost
from voltrl.learning.algorithm import Algorithm
from voltrl.policies.stored import user_code
from voltrl.runs.defaults import defaults_in, find_folder, kept_settings
from voltrl.runs.folder import RunFolder, holds_work, read_record
from voltrl.runs.training import Training, say, train
from voltrl.runs.warm_start import inherited_settings
from voltrl.settings import EnvSettings, SetupError
from voltrl.settings.checks import require_numbers
from voltrl.settings.defaults import flatten
from voltrl.settings.importing import class_path
from voltrl.settings.references import REGISTRY_VARIABLE
from voltrl.settings.run import RunSettings


def main(arguments: list[str] | dict[str, Any]) -> None:
    if isinstance(arguments, list):
        check_given_files(arguments)
    try:
        fit(arguments, STARTED_AT)
    except WorkersLost as error:
        raise SystemExit(f"Error: {error}") from None


def fit(
    arguments: Any, began: float, finish: Callable[[Namespace], None] | None = None
) -> Training:
    """A Python program that calls this may `finish` what has been built, with its own objects."""
    _quiet_libraries()
    parser = Parser(arguments, __doc__)
    if (registry := parser.dumped["registry"]["dir"]) is not None:
        # So that `name@latest` is looked for there too.
        os.environ[REGISTRY_VARIABLE] = registry
    folder = _folder_for(parser)
    built = parser.build()
    if finish is not None:
        finish(built)
    run = RunSettings(**{setting.name: built[setting.name] for setting in fields(RunSettings)})
    seed_everything(run.seed, verbose=False)
    model, data, trainer_arguments = built["model"], built["data"], dict(built["trainer"].items())
    training = Training(run, model, data, trainer_arguments, folder, owns_process=finish is None)
    if train(training, time.monotonic() - began):
        _close(model, data.env, folder.path)
    _report_score(folder.path)
    return training


@rank_zero_only
def _report_score(folder: Path) -> None:
    if file := os.environ.get(SCORE_VARIABLE):
        Path(file).write_text(json.dumps(read_record(folder / "summary.json")["eval_score"]))


def _folder_for(parser: Parser) -> RunFolder:
    """Find the command's run. If that began under other defaults, give the parser those."""
    today, command = flatten(parser.dumped), parser.command
    require_numbers(today)
    path = find_folder(parser.dumped, command)
    defaults = defaults_in(path, command)
    kept = kept_settings(path, today, command, defaults)
    inherited = {} if holds_work(path) else inherited_settings(parser.dumped, command)
    # As the run's own defaults, so that it continues even once its source has gone.
    defaults = replace(defaults, tuned=defaults.tuned | inherited)
    if changed := kept | inherited:
        parser.change(changed)
    _announce("Tuned settings (tuned=none turns them off)", command.tuned_in(today | changed))
    _announce("To fit the weights of init_from, it has", inherited)
    _announce("Defaults have changed since this run began. It keeps", kept)
    folder = RunFolder(path, parser.dumped, defaults)
    folder.given = command.chosen
    return folder


def _announce(heading: str, settings: dict[str, Any]) -> None:
    if settings:
        pairs = (f"{k}={json.dumps(v, separators=(',', ':'))}" for k, v in settings.items())
        say(wrapped(f"{heading}: {' '.join(pairs)}".replace('"', "")))


@rank_zero_only
def _close(algorithm: Algorithm, env: EnvSettings, folder: Path) -> None:
    for words in env.closing_commands:
        # Only what this command named. The checkpoint may still be a stranger's.
        named = [class_path(type(env)), env.id, *env.user_code()]
        named += user_code(algorithm.policy.describe())
        whole = [*words, str(folder.absolute())]
        try:
            subcommand(whole[0])([*whole[1:], *(f"--named={name}" for name in named)])
        except SetupError as error:
            print(f"{error}\nThe run is saved. Then run: voltrl {shlex.join(whole)}")


def _quiet_libraries() -> None:
    """Drop the libraries' advice that does not apply here."""
    for library in ("lightning.pytorch", "lightning.fabric", "torchrl"):
        logging.getLogger(library).setLevel(logging.WARNING)
    for advice in (
        "LightningCLI's args parameter",
        "Checkpoint directory .* exists and is not empty",
        "You're resuming from a checkpoint that ended before the epoch ended",
        r"\s*(Changing class_path from|By default only one JsonargparseDeprecationWarning)",
        r"`isinstance\(treespec, LeafSpec\)` is deprecated",
    ):
        warnings.filterwarnings("ignore", advice)
