"""The `voltrl` command. Each subcommand is a module, imported only when it is used."""

import gc
import sys
import time
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from voltrl.settings.checks import SetupError, suggest

STARTED_AT = time.monotonic()

_COMMANDS = {
    "train": "train with settings such as algo=appo env=pong",
    "fit": "train from a Lightning CLI file, such as a run's config.yaml",
    "check": "look for what would silently spoil training in an environment",
    "eval": "measure a trained policy on fresh episodes",
    "record": "write a GIF of a trained policy playing",
    "export": "write a trained policy as ONNX",
    "report": "compare runs in learning curves and a table",
    "registry": "list the named models in a registry, or show one",
    "bridge": "deal and solve bridge boards, or show how a policy bids them",
    "rice": "report on runs of the climate game, or pack one as a submission",
}


@cache
def subcommand(name: str) -> Callable[[Any], None]:
    # The libraries make a million lasting objects. Searching those for garbage would take a sixth
    # of the time that importing does.
    gc.disable()
    try:
        return import_module(f"voltrl.cli.{name}").main
    finally:
        gc.freeze()
        gc.enable()


def main(arguments: list[str] | None = None) -> None:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help"):
        print("usage: voltrl COMMAND [--help] ...\n")
        print("\n".join(f"  {name:10}{purpose}" for name, purpose in _COMMANDS.items()))
        return
    if command == "train" and {"-h", "--help"} & set(rest):
        # Without Hydra, which takes seconds over it and lists every tuned file as a group.
        print(import_module("voltrl.cli.help").help_text(rest))
        return
    # So that `env.id=my_module:MyEnv-v0` finds a module in the current folder.
    sys.path.append(str(Path.cwd()))
    try:
        if command not in _COMMANDS:
            raise SetupError(f"{command} is not a voltrl command. {suggest(command, _COMMANDS)}")
        subcommand(command)(rest)
    except SetupError as error:
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
