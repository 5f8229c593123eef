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
from voltrl.cli.numbers import taking_whole_floats, whole_number
from voltrl.cli.overrides import quoted_where_needed
from voltrl.policies.policy import Policy
from voltrl.policies.stored import Checkpoint, policy_from, read_checkpoint
from voltrl.settings import EnvSettings, RiceSettings, SetupError
from voltrl.settings.classes import class_path, import_class
from voltrl.settings.keys import texts
from voltrl.settings.trust import (
    import_from_here,
    is_inside,
    lies_with,
    received_with,
    require_trust,
)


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
    parser.register("type", int, whole_number)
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
    # What the command that has just trained the run named, and so is trusted.
    parser.add_argument("--named", action="append", default=[], help=argparse.SUPPRESS)
    return parser


def default_output(run: str, name: str) -> Path:
    """That name in a run folder; or its suffix on a checkpoint's name, or on a model's."""
    path, suffix = Path(run).expanduser(), Path(name).suffix
    if path.is_dir():
        return path / name
    return path.with_suffix(suffix) if path.exists() else Path(path.name + suffix)


def open_run(options: argparse.Namespace) -> StoredRun:
    checkpoint = read_checkpoint(options.run)
    stored, received = checkpoint["voltrl"], received_with(options.run)
    changes = _read_changes(options.changes)
    # What the command line names is the user's own choice. Settings make a file's path absolute.
    typed = [*texts(changes), *options.named]
    trust = options.trust or {*typed, *(str(Path(text).absolute()) for text in typed)}
    if not options.named:
        import_from_here(is_inside(Path.cwd(), received) and not options.trust, typed)

    named = stored["env"]["class_path"]
    if Path(options.run).suffix.lower() == ".zip" and named != class_path(RiceSettings):
        # Archives are passed around, and another kind of environment would import its id.
        require_trust(f"an environment of {named}", trust)
    if not named.startswith("voltrl."):
        require_trust(named, trust)
    policy, env = policy_from(checkpoint, trust), env_settings(stored["env"], changes)
    if (module := env.id_module()) and lies_with(module, received):
        require_trust(env.id, trust)
    # Only now, since this imports the id's module to see what the id names.
    for path in env.user_code():
        require_trust(path, trust)
    return StoredRun(
        policy,
        env,
        stored["seed"] if options.seed is None else options.seed,
        stored["eval"]["deterministic"] if options.sample is None else not options.sample,
        checkpoint,
    )


def env_settings(stored: dict[str, Any], changes: dict[str, Any]) -> EnvSettings:
    cls = import_class(stored["class_path"], EnvSettings)
    config = {"env": deepcopy(stored["init_args"])}
    for name, value in changes.items():
        *parents, key = name.split(".")
        reduce(lambda node, name: node.setdefault(name, {}), parents, config)[key] = value
    for name in stored["lost"]:
        if not f"{name}.".startswith(tuple(f"{key}." for key in changes)):
            raise SetupError(
                f"{name} was an object that a checkpoint cannot hold. Give it as {name}=VALUE, "
                "or evaluate from Python with voltrl.load."
            )
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(cls, "env")
    try:
        with taking_whole_floats():
            return parser.instantiate(parser.parse_object(config)).env
    except (jsonargparse.ArgumentError, ValueError) as error:
        raise explain_jsonargparse(str(error)) from error


def _read_changes(words: list[str]) -> dict[str, Any]:
    try:
        overrides = OverridesParser.create().parse_overrides([*map(quoted_where_needed, words)])
    except HydraException as error:
        raise explain_hydra(error) from error
    changes = {override.key_or_group: override.value() for override in overrides}
    for key in changes:
        if key.rpartition(".")[0] not in ("env", "env.kwargs"):
            raise SetupError(f"{key} cannot be changed here. Give only env.KEY=VALUE.")
    return changes
