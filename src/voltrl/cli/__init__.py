"""The `voltrl` command. Each subcommand is imported only when it is used."""

import gc
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from voltrl.plugins import offered
from voltrl.utils.errors import SetupError, suggest
from voltrl.utils.imports import import_object
from voltrl.utils.memory import out_of_memory
from voltrl.utils.trust import import_from_here, is_run_folder

STARTED_AT = time.monotonic()
SCORE_VARIABLE = "VOLTRL_SCORE_FILE"
"""Names the file in which a sweep's job is to leave its score and its folder."""

_COMMANDS = {
    "train": "train with settings such as algo=NAME env=NAME",
    "fit": "train from a Lightning CLI file, such as a run's config.yaml",
    "resume": "continue a run from the settings in its folder",
    "check": "look for what would silently spoil training in an environment",
    "eval": "measure a trained policy on fresh episodes",
    "record": "write a GIF of a trained policy playing",
    "export": "write a trained policy as ONNX",
    "report": "compare runs in learning curves and a table",
    "registry": "list the named models in a registry, or show one",
}
_MAY_EXIT = ("voltrl", "hydra", "jsonargparse", "lightning")


def command_function(name: str) -> Callable[[Any], None]:
    return import_object(_commands()[name][1])


@cache
def subcommand(name: str) -> Callable[[Any], None]:
    # The libraries make a million lasting objects. Searching those for garbage would take a sixth
    # of the time that importing does.
    gc.disable()
    try:
        return command_function(name)
    finally:
        gc.freeze()
        gc.enable()


def main(arguments: list[str] | None = None) -> None:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    # Before the current folder is on the path, so that a plugin is always an installed one.
    commands = _commands()
    if command in ("-h", "--help"):
        print("usage: voltrl COMMAND [--help] ...\n")
        print("\n".join(f"  {name:9} {purpose}" for name, (purpose, _) in commands.items()))
        return
    if command == "train" and {"-h", "--help"} & set(rest):
        # Without Hydra, which takes seconds over it and lists every tuned file as a group.
        print(import_object("voltrl.cli.help:help_text")(rest))
        return
    try:
        with explaining_failures():
            if command not in commands:
                raise SetupError(f"{command} is not a voltrl command. {suggest(command, commands)}")
            # The others wait until they know whose run they have been given.
            if command in ("train", "fit", "check"):
                _find_own_modules(rest)
            subcommand(command)(rest)
    except SetupError as error:
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(2) from None


@contextmanager
def explaining_failures() -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        text = f"Cannot use {error.filename}: {error.strerror}. Check its permissions."
        raise SetupError(text) from error
    except (MemoryError, RuntimeError) as error:
        if refusal := out_of_memory(error):
            raise refusal from error
        raise
    except SystemExit as stop:
        if place := _stray_exit(stop):
            raise SystemExit(
                f"Error: {place} called exit({stop.code!r}) before the work was done. "
                "Have it raise an exception, or end its episode."
            ) from None
        raise


def _commands() -> dict[str, tuple[str, str]]:
    core = {name: (purpose, f"voltrl.cli.{name}:main") for name, purpose in _COMMANDS.items()}
    return core | {name: each for name, each in offered("commands").items() if name not in core}


def _find_own_modules(arguments: list[str]) -> None:
    in_a_run = any(map(is_run_folder, (Path.cwd(), *Path.cwd().parents)))
    values = (re.sub(r"^[-+\w.]+(?<!env\.id)=", "", word) for word in arguments)
    paths = re.findall(r"(?:env\.id=|\b(?=[^\W\d]\w*[.:]))([\w.:]+)", " ".join(values))
    named = (path for path in paths if not Path(path).is_file())
    import_from_here(in_a_run and "--trust" not in arguments, named)


def _stray_exit(stop: SystemExit) -> str | None:
    """Where an environment, say, ended the process. Its status would often claim success."""
    for frame, line in reversed(list(traceback.walk_tb(stop.__traceback__))):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in _MAY_EXIT:
            return None
        # wandb puts a function of its own in the place of `sys.exit`.
        if package not in ("_sitebuiltins", "argparse", "wandb"):
            return f"{frame.f_code.co_filename}, line {line},"
    return None
