"""The `voltrl` command. Each subcommand is imported only when it is used."""

import gc
import re
import sys
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from voltrl.plugins import Plugin, offered
from voltrl.runs.failures import explaining_failures
from voltrl.utils.errors import SetupError, suggest
from voltrl.utils.exiting import CLOSED_LAST
from voltrl.utils.imports import import_object
from voltrl.utils.trust import import_from_here, is_run_folder

STARTED_AT = time.monotonic()

_PURPOSES = {
    "train": "train with settings such as algo=NAME env=NAME",
    "fit": "train from a Lightning CLI file, such as a run's config.yaml",
    "resume": "continue a run from the settings in its folder",
    "check": "look for what would silently spoil training in an environment",
    "eval": "measure a trained policy on fresh episodes",
    "compare": "play several players on the same episodes, and say which is better",
    "diagnose": "say why a run's policy is not better, and what to try",
    "tune": "search for better settings, and confirm them on new seeds",
    "tournament": "rate checkpoints or runs by games between them",
    "play": "play a turn-based game against a trained policy",
    "record": "write a GIF of a trained policy playing",
    "collect": "record a trained policy's episodes as a Minari data set",
    "export": "write a trained policy as ONNX",
    "report": "compare runs in learning curves, a table and a web page",
    "registry": "list the named models in a registry, or show one",
}
PLUGIN = Plugin(commands={name: (x, f"voltrl.cli.{name}:main") for name, x in _PURPOSES.items()})


def main(arguments: list[str] | None = None) -> None:
    with CLOSED_LAST:
        _run(*(sys.argv[1:] if arguments is None else arguments) or ["--help"])


def _run(command: str, *words: str) -> None:
    rest = list(words)
    # Plugins are found before the current folder is on the path, so each is an installed one.
    commands = offered("commands")
    if command in ("-h", "--help"):
        print("usage: voltrl COMMAND [--help] ...\n")
        print("\n".join(f"  {name:11} {purpose}" for name, (purpose, _) in commands.items()))
        return
    try:
        with explaining_failures():
            if command not in commands:
                raise SetupError(f"{command} is not a voltrl command. {suggest(command, commands)}")
            if command == "train" and {"-h", "--help"} & set(rest):
                # Hydra's own help would list every tuned file as a group.
                print(import_object("voltrl.cli.help:help_text")(rest))
                return
            # The other commands do this once they know whose run they have been given.
            if command in ("train", "fit", "check", "tune"):
                _find_own_modules(rest)
            subcommand(command)(rest)
    except SetupError as error:
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(2) from None


def subcommand(name: str) -> Callable[[list[str]], None]:
    return import_quickly(offered("commands")[name][1])


@cache
def import_quickly(path: str) -> Any:
    """Import with the garbage collector off, which saves a sixth of the time.

    The libraries make a million objects that last, so later collections skip those too.
    """
    gc.disable()
    try:
        return import_object(path)
    finally:
        gc.freeze()
        gc.enable()


def _find_own_modules(arguments: list[str]) -> None:
    """Put the current folder on the import path, unless it lies in a run that is not trusted."""
    in_a_run = any(map(is_run_folder, (Path.cwd(), *Path.cwd().parents)))
    values = (re.sub(r"^[-+\w.]+(?<!env\.id)=", "", word) for word in arguments)
    paths = re.findall(r"(?:env\.id=|\b(?=[^\W\d]\w*[.:]))([\w.:]+)", " ".join(values))
    named = (path for path in paths if not Path(path).is_file())
    import_from_here(in_a_run and "--trust" not in arguments, named)
