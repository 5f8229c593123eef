"""What the commands that play a trained policy share: their arguments, and the run's settings."""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

from voltrl.cli.typed import read_overrides, whole_number
from voltrl.policies.policy import Policy
from voltrl.policies.stored import Checkpoint, policy_from, read_checkpoint
from voltrl.runs.playing import Play
from voltrl.runs.received import stored_env
from voltrl.settings import EnvSettings, EvalSettings, NoEnvSettings, SetupError
from voltrl.utils import trust
from voltrl.utils.flat import texts
from voltrl.utils.references import locate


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
    """The arguments for playing a run.

    Args:
        command, about: the command's name and description.
        output: the default name of the file that it writes, if it writes one.
        several: it takes more runs, which the caller picks out of `changes`.
        sampling: it takes `--sample`.
    """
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
    parser.set_defaults(sample=None, other_runs=())
    if sampling:
        parser.add_argument(
            "--sample",
            action=argparse.BooleanOptionalAction,
            help="sample actions, or take the likeliest (default: as the run's evaluations did)",
        )
    parser.add_argument("--seed", type=int, help="for other episodes (default: the run's seed)")
    parser.add_argument("--trust", action="store_true", help="import classes that the run names")
    # Code that the command which has just trained the run named itself, and which is so trusted.
    parser.add_argument("--named", action="append", default=[], help=argparse.SUPPRESS)
    return parser


def output_file(options: argparse.Namespace, name: str) -> Path:
    """Where to write: `--output`, or `name` in a run folder, or a file named after a checkpoint."""
    run, suffix = Path(options.run).expanduser(), Path(name).suffix
    beside = run.with_suffix(suffix) if run.is_file() else Path(run.name + suffix)
    path = (options.output or (run / name if run.is_dir() else beside)).expanduser()
    if path.suffix.lower() != suffix:
        raise SetupError(f"--output {path} is to hold a {suffix} file. End its name with {suffix}.")
    return path


def open_run(options: argparse.Namespace, needs_env: bool = True) -> StoredRun:
    checkpoint = read_checkpoint(options.run)
    stored = checkpoint["voltrl"]
    changes = _read_changes(options.changes)
    # What the command line names is the user's own choice. Settings make a file's path absolute.
    typed = [*texts(changes), *options.named]
    trusted = options.trust or {*typed, *(str(Path(text).absolute()) for text in typed)}
    if not options.named:
        here, runs = Path.cwd(), (options.run, *options.other_runs)
        is_received = any(trust.is_inside(here, trust.received_with(run)) for run in runs)
        is_received |= any(map(trust.is_run_folder, (here, *here.parents)))
        trust.import_from_here(is_received and not options.trust, typed)

    has_env = needs_env or stored["env"] or changes
    return StoredRun(
        policy_from(checkpoint, trusted),
        stored_env(options.run, stored["env"], changes, trusted) if has_env else NoEnvSettings(),
        stored["seed"] if options.seed is None else options.seed,
        stored["eval"]["deterministic"] if options.sample is None else not options.sample,
        checkpoint,
    )


def runs_and_changes(options: argparse.Namespace) -> tuple[list[str], list[str]]:
    """The words of a command that takes `several` runs."""
    words = [options.run, *options.changes]
    changes = [word for word in words if "=" in word and not Path(word).expanduser().exists()]
    runs = [word for word in words if word not in changes]
    if twice := [run for run in runs if runs.count(run) > 1]:
        raise SetupError(f"{twice[0]} is named twice. Name each player once.")
    options.other_runs = [run for run in runs if locate(run).exists()]
    return runs, changes


def as_play(options: argparse.Namespace, run: str, changes: list[str], episodes: int) -> Play:
    """One of a command's several runs."""
    own = open_run(argparse.Namespace(**vars(options) | {"run": run, "changes": changes}))
    settings = EvalSettings(episodes=episodes, deterministic=own.deterministic)
    return Play(own.policy, own.env, own.seed, settings)


def _read_changes(words: list[str]) -> dict[str, Any]:
    changes = read_overrides(words)
    for key in changes:
        if key.rpartition(".")[0] not in ("env", "env.kwargs"):
            raise SetupError(f"{key} cannot be changed here. Give only env.KEY=VALUE.")
    return changes
