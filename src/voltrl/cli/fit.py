"""Train from a Lightning CLI file, such as a run's config.yaml."""

import json
import logging
import os
import shlex
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import seed_everything
from lightning.pytorch.utilities import rank_zero_only

from voltrl.cli import SCORE_VARIABLE, STARTED_AT, command_function
from voltrl.cli.parser import Parser
from voltrl.cli.printing import wrapped
from voltrl.cli.received import require_harmless
from voltrl.cli.settings_files import checked_arguments
from voltrl.collectors.workers.pool import WorkersLost
from voltrl.data.base import EnvDataModule
from voltrl.learning.algorithm import Algorithm
from voltrl.policies.stored import user_code
from voltrl.runs.defaults import defaults_in, kept_settings
from voltrl.runs.folder import (
    RunFolder,
    forbidden_changes,
    holds_work,
    leaving_no_empty_folders,
    stored_settings,
)
from voltrl.runs.origins import origins
from voltrl.runs.placing import Place, place_run
from voltrl.runs.stored import read_record, read_run
from voltrl.runs.trainer import as_rank, listed
from voltrl.runs.training import AlreadyFinished, Training, command_line, say, train
from voltrl.runs.warm_start import inherited_settings
from voltrl.settings import EnvSettings, SetupError
from voltrl.settings.run import RunSettings
from voltrl.utils.errors import require_numbers
from voltrl.utils.flat import Flat, flatten
from voltrl.utils.imports import as_recorded, class_path
from voltrl.utils.references import REGISTRY_VARIABLE, with_version


def main(arguments: list[str] | dict[str, Any]) -> None:
    try:
        fit(checked_arguments(arguments) if isinstance(arguments, list) else arguments, STARTED_AT)
    except WorkersLost as error:
        raise SystemExit(f"Error: {error}") from None


def fit(
    arguments: Any,
    began: float,
    finish: Callable[[Namespace], None] | None = None,
    resume: bool = False,
) -> Training:
    """Build what the settings name, and train it in its folder.

    Args:
        arguments: the words of `voltrl fit`, or the content of its file.
        began: when the command started, by `time.monotonic`.
        finish: from a Python program, what puts its own objects among those that were built.
        resume: whether that program accepts a run that is already finished.
    """
    _quiet_libraries()
    parser, owns_process = Parser(arguments, __doc__), finish is None
    require_numbers(flatten(parser.dumped))
    if (registry := parser.dumped["registry"]["dir"]) is not None:
        # So that `name@latest` is looked for there too.
        os.environ[REGISTRY_VARIABLE] = registry
    with ExitStack() as stack:
        rank = stack.enter_context(as_rank(parser.dumped["trainer"]))
        place = place_run(parser.dumped, rank, partial(_has_settings, parser))
        if not rank:
            stack.enter_context(leaving_no_empty_folders(place.path, not parser.dumped["run_dir"]))
        training = _built(parser, _folder_at(place, parser), finish)
        try:
            train(training, time.monotonic() - began)
        except AlreadyFinished as finished:
            if not (owns_process or resume or place.found_again):
                raise SetupError(f"{finished} To get that run, pass resume=True.") from None
            say(finished)
        else:
            _close(training.algorithm, training.data.env, training.folder.path)
        _report_score(training.folder.path)
    return training


def _built(
    parser: Parser, folder: RunFolder, finish: Callable[[Namespace], None] | None
) -> Training:
    built = parser.build()
    if finish is not None:
        finish(built)
    run = RunSettings(**{setting.name: built[setting.name] for setting in fields(RunSettings)})
    seed_everything(run.seed, verbose=False)
    model, data, trainer = built["model"], built["data"], dict(built["trainer"].items())
    data.trust = parser.trust
    found = origins(flatten(parser.dumped), listed(trainer["callbacks"]))
    advice = partial(_how_to_continue, folder, data, finish is None)
    return Training(run, model, data, trainer, folder, found, advice, owns_process=finish is None)


def _how_to_continue(folder: RunFolder, data: EnvDataModule, owns_process: bool) -> str:
    trust = data.needs_trust
    if not owns_process:
        arguments = f"run_dir={str(folder.path)!r}, resume=True" + ", trust=True" * trust
        return f"repeat the call with {arguments}"
    if not (folder.path / "config.yaml").exists():
        return "repeat the command."
    try:
        require_harmless(folder.config, folder.path, False)
    except SetupError:
        trust = True
    return f"run: {command_line('resume', folder.path, trust)}"


@rank_zero_only
def _report_score(folder: Path) -> None:
    if file := os.environ.get(SCORE_VARIABLE):
        Path(file).write_text(
            json.dumps([read_record(folder / "summary.json")["eval_score"], str(folder)])
        )


def _has_settings(parser: Parser, folder: Path) -> bool:
    """Whether the command could go on with the run there, given what a continued run keeps."""
    today, defaults = as_recorded(flatten(parser.dumped)), defaults_in(folder, parser.command)
    kept = kept_settings(folder, today, parser.command, defaults) | _numbered_players(today, folder)
    return not forbidden_changes(flatten(read_run(folder).config), today | kept, defaults)


def _folder_at(place: Place, parser: Parser) -> RunFolder:
    """If the run there began under other defaults than today's, this gives the parser those."""
    path, today, command = place.path, flatten(parser.dumped), parser.command
    defaults = defaults_in(path, command)
    kept = kept_settings(path, as_recorded(today), command, defaults)
    inherited = {} if holds_work(path) else inherited_settings(parser.dumped, command)
    # As the run's own defaults, so that it continues even once its source has gone.
    defaults = replace(defaults, plain=defaults.plain | inherited, tuned=defaults.tuned | inherited)
    for choice, values in defaults.groups.items():
        defaults.groups[choice] = values | {k: x for k, x in inherited.items() if k in values}
    if changed := kept | inherited | _numbered_players(today, path):
        parser.change(changed)
    _announce("Tuned settings (tuned=none turns them off)", command.tuned_in(today | changed))
    _announce("From init_from it has", inherited)
    _announce("Defaults have changed since this run began. It keeps", kept)
    folder = RunFolder(path, as_recorded(parser.dumped), defaults)
    folder.slurm_job = place.slurm_job
    folder.keeps_defaults = holds_work(path) and not command.tuned_family
    return folder


def _numbered_players(settings: Flat, folder: Path) -> Flat:
    """An opponent or a teacher that is named as `@latest` stays the same for the whole run."""
    stored = stored_settings(folder) if holds_work(folder) else {}
    keys = (key for key in settings if key == "teacher" or key.rpartition(".")[0] == "env")
    numbered = {key: with_version(settings[key], stored.get(key)) for key in keys}
    return {key: value for key, value in numbered.items() if value != settings[key]}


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
            command_function(whole[0])([*whole[1:], *(f"--named={name}" for name in named)])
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
