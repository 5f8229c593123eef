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
from voltrl.cli.typed import as_override, taking_whole_floats, whole_number
from voltrl.plugins import is_installed
from voltrl.policies.policy import Policy
from voltrl.policies.stored import Checkpoint, policy_from, read_checkpoint
from voltrl.settings import EnvSettings, SetupError
from voltrl.utils import trust
from voltrl.utils.flat import texts
from voltrl.utils.imports import GIVEN, import_class, import_object, is_object
from voltrl.utils.trust import Trust, require_trust


class StoredRun(NamedTuple):
    """A checkpoint's policy and settings, with the command line's changes."""

    policy: Policy
    env: EnvSettings
    seed: int
    deterministic: bool
    checkpoint: Checkpoint


def make_parser(
    command: str, about: str | None, output: str = "", several: bool = False, sampling: bool = True
) -> argparse.ArgumentParser:
    """With `several`, further runs come among the `changes`, for the caller to pick out."""
    parser = argparse.ArgumentParser(prog=f"voltrl {command}", description=about)
    parser.register("type", int, whole_number)
    parser.add_argument("run", help="a run folder, a checkpoint, or a registry's name@version")
    parser.add_argument(
        "changes",
        nargs="*",
        metavar="run | " * several + "env.KEY=VALUE",
        help="more runs, or " * several + "changes to the environment",
    )
    if output:
        where = f"where to write (default: {output} in a run folder, or beside a checkpoint)"
        parser.add_argument("--output", "-o", type=Path, help=where)
    parser.set_defaults(sample=None)
    if sampling:
        parser.add_argument(
            "--sample",
            action=argparse.BooleanOptionalAction,
            help="sample actions, or take the likeliest (default: as the run's evaluations did)",
        )
    parser.add_argument("--seed", type=int, help="for other episodes (default: the run's seed)")
    parser.add_argument("--trust", action="store_true", help="import classes that the run names")
    # What the command that has just trained the run named, and so is trusted.
    parser.add_argument("--named", action="append", default=[], help=argparse.SUPPRESS)
    return parser


def output_file(options: argparse.Namespace, name: str) -> Path:
    """`--output`; or that name in a run folder; or its suffix on a checkpoint's or model's name."""
    run, suffix = Path(options.run).expanduser(), Path(name).suffix
    beside = run.with_suffix(suffix) if run.is_file() else Path(run.name + suffix)
    path = (options.output or (run / name if run.is_dir() else beside)).expanduser()
    if path.suffix.lower() != suffix:
        raise SetupError(f"--output {path} is to hold a {suffix} file. End its name with {suffix}.")
    return path


def open_run(options: argparse.Namespace) -> StoredRun:
    checkpoint = read_checkpoint(options.run)
    stored, received = checkpoint["voltrl"], trust.received_with(options.run)
    changes = _read_changes(options.changes)
    # What the command line names is the user's own choice. Settings make a file's path absolute.
    typed = [*texts(changes), *options.named]
    trusted = options.trust or {*typed, *(str(Path(text).absolute()) for text in typed)}
    if not options.named:
        trust.import_from_here(trust.is_inside(Path.cwd(), received) and not options.trust, typed)

    if not is_installed(named := stored["env"]["class_path"]):
        require_trust(named, trusted)
    policy, env = policy_from(checkpoint, trusted), env_settings(stored["env"], changes)
    # Archives are passed around, so one may not even choose a module that is installed.
    if Path(options.run).suffix.lower() == ".zip" and env.id_module():
        require_trust(env.id, trusted)
    require_trusted_env(env, received, trusted)
    return StoredRun(
        policy,
        env,
        stored["seed"] if options.seed is None else options.seed,
        stored["eval"]["deterministic"] if options.sample is None else not options.sample,
        checkpoint,
    )


def require_trusted_env(env: EnvSettings, received: Path, trusted: Trust) -> None:
    """Refuse stored settings that would run code of the folder's, or any but an environment's."""
    if is_object(env.id) and "__main__" in env.id and env.id not in GIVEN:
        # No trust would help, since this program's `__main__` is another.
        import_object(f"<{env.id.partition(':')[2]}>", "env.id=")
    if (module := env.id_module()) and trust.lies_with(module, received):
        require_trust(env.id, trusted)
    # Only now, since this imports the id's module to see what the id names.
    for path in env.user_code():
        require_trust(path, trusted)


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


def read_overrides(words: list[str]) -> dict[str, Any]:
    """The value of each `KEY=VALUE`."""
    try:
        overrides = OverridesParser.create().parse_overrides([*map(as_override, words)])
    except HydraException as error:
        raise explain_hydra(error) from error
    if sweeps := [each.input_line for each in overrides if each.is_sweep_override()]:
        raise SetupError(f"{sweeps[0]} has several values. Give one, or a list in brackets.")
    return {override.key_or_group: override.value() for override in overrides}


def _read_changes(words: list[str]) -> dict[str, Any]:
    changes = read_overrides(words)
    for key in changes:
        if key.rpartition(".")[0] not in ("env", "env.kwargs"):
            raise SetupError(f"{key} cannot be changed here. Give only env.KEY=VALUE.")
    return changes
