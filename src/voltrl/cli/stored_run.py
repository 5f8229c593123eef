"""What the commands that play a trained policy share: their arguments, and the run's settings."""

import argparse
from copy import deepcopy
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import jsonargparse
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from voltrl.cli.errors import explain_hydra, explain_jsonargparse
from voltrl.policies.policy import Policy
from voltrl.policies.stored import Checkpoint, policy_from, read_checkpoint
from voltrl.settings import EnvSettings, RiceSettings, SetupError
from voltrl.settings.classes import class_path, import_class, require_trust


class StoredRun(NamedTuple):
    """A checkpoint's policy and settings, with the command line's changes."""

    policy: Policy
    env: EnvSettings
    seed: int
    deterministic: bool
    checkpoint: Checkpoint


def make_parser(
    command: str, description: str | None, several: bool = False, sampling: bool = True
) -> argparse.ArgumentParser:
    """With `several`, further runs come among the `changes`, for the caller to pick out."""
    parser = argparse.ArgumentParser(prog=f"voltrl {command}", description=description)
    parser.add_argument("run", help="a run folder, a checkpoint, or a registry's name@version")
    parser.add_argument(
        "changes",
        nargs="*",
        metavar="run | " * several + "env.KEY=VALUE",
        help="more runs, or " * several + "changes to the environment",
    )
    parser.set_defaults(sample=None)
    if sampling:
        parser.add_argument(
            "--sample",
            action=argparse.BooleanOptionalAction,
            help="sample actions, or take the likeliest (default: as the run's evaluations did)",
        )
    parser.add_argument(
        "--seed", type=int, help="another set of episodes (default: the run's seed)"
    )
    parser.add_argument("--trust", action="store_true", help="import classes that the run names")
    return parser


def default_output(run: str, name: str) -> Path:
    """That name in a run folder; or its suffix on a checkpoint's name, or on a model's."""
    path, suffix = Path(run).expanduser(), Path(name).suffix
    if path.is_dir():
        return path / name
    return path.with_suffix(suffix) if path.exists() else Path(path.name + suffix)


def open_run(options: argparse.Namespace) -> StoredRun:
    checkpoint = read_checkpoint(options.run)
    stored = checkpoint["voltrl"]
    named = stored["env"]["class_path"]
    if Path(options.run).suffix.lower() == ".zip" and named != class_path(RiceSettings):
        # Archives are passed around, and another kind of environment would import its id.
        require_trust(f"an environment of {named}", options.trust)
    return StoredRun(
        policy_from(checkpoint, options.trust),
        env_settings(stored["env"], options.changes, options.trust),
        stored["seed"] if options.seed is None else options.seed,
        stored["eval"]["deterministic"] if options.sample is None else not options.sample,
        checkpoint,
    )


def env_settings(stored: dict[str, Any], changes: list[str], trust: bool) -> EnvSettings:
    if not stored["class_path"].startswith("voltrl."):
        require_trust(stored["class_path"], trust)
    cls = import_class(stored["class_path"], EnvSettings)
    config, changed = {"env": deepcopy(stored["init_args"])}, []
    try:
        overrides = OverridesParser.create().parse_overrides(changes)
    except HydraException as error:
        raise explain_hydra(error) from error
    for override in overrides:
        changed.append(override.key_or_group)
        *parents, key = changed[-1].split(".")
        if parents not in (["env"], ["env", "kwargs"]):
            raise SetupError(f"{changed[-1]} cannot be changed here. Give only env.KEY=VALUE.")
        reduce(lambda node, name: node.setdefault(name, {}), parents, config)[key] = (
            override.value()
        )
    for name in stored["lost"]:
        if not f"{name}.".startswith(tuple(f"{key}." for key in changed)):
            raise SetupError(
                f"{name} was an object that a checkpoint cannot hold. Give it as {name}=VALUE, "
                "or evaluate from Python with voltrl.load."
            )
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(cls, "env")
    try:
        env = parser.instantiate(parser.parse_object(config)).env
    except (jsonargparse.ArgumentError, ValueError) as error:
        raise explain_jsonargparse(str(error)) from error
    # What the command line names is the user's own choice. Settings make a file's path absolute.
    typed = set(_texts([override.value() for override in overrides]))
    typed |= {str(Path(text).absolute()) for text in typed}
    for path in env.user_code():
        if path not in typed:
            require_trust(path, trust)
    return env


def _texts(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return [text for part in parts for text in _texts(part)]
    return [value] if isinstance(value, str) else []
