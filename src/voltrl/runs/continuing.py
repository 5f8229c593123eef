"""The settings with which a run continues.

A run keeps the defaults that it began with, whatever a later voltrl has. Its folder holds them, and
a command that comes back to the folder is filled in from those.
"""

import json
import re
from copy import deepcopy
from dataclasses import replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from voltrl.migrations import unrecorded_defaults
from voltrl.runs.folder import forbidden_changes, holds_work, recorded_defaults, stored_settings
from voltrl.runs.keys import as_stored, put
from voltrl.runs.received import named_by, require_harmless
from voltrl.runs.resolver import Command, Defaults
from voltrl.runs.stored import read_run
from voltrl.utils.errors import SetupError
from voltrl.utils.flat import Flat, flatten, texts
from voltrl.utils.imports import GIVEN, as_recorded, is_object
from voltrl.utils.references import with_version

# These settings say where results go, which is not for a folder to decide.
_NEVER_KEPT = (
    "name",
    "seed",
    "run_dir",
    "init_from",
    "dataset",
    "logger.",
    "registry.",
    "worker.ray_address",
)


def resumed(folder: Path, changes: Flat, trust: bool) -> Command:
    """The folder's stored settings with these changes. Code that a change names needs no trust."""
    config = deepcopy(read_run(folder).config)
    if not config or not (folder / "summary.json").is_file():
        runs = sorted(str(file.parent) for file in folder.glob("*/summary.json"))
        raise SetupError(
            f"{folder} is not a run's folder, with a config.yaml and a summary.json. "
            + (f"Name one of the runs in it, such as {runs[-1]}." if runs else "Name one that is.")
        )
    changes = {"logger.kind" if k == "logger" else k: v for k, v in as_stored(changes).items()}
    for key, value in changes.items():
        put(config, key, value)
    for key, value in flatten(config).items():
        if key != "init_from" and any(is_object(x) and x not in GIVEN for x in texts(value)):
            raise needs_the_program(folder, key)
    require_harmless(config, folder, trust or named_by(changes))
    return Command.from_config(config | {"run_dir": str(folder)}, trust)


def needs_the_program(folder: Path, key: str) -> SetupError:
    """The error for objects or callbacks from Python, which a folder does not store."""
    return SetupError(
        f"{folder} got its {key} from a Python program. Give that again, in a call of voltrl.train "
        f"with run_dir={str(folder)!r}, resume=True."
    )


def defaults_in(folder: Path, command: Command) -> Defaults:
    """The defaults that the folder's run began with, or today's if it has no run of this kind."""
    today = command.defaults
    if not holds_work(folder):
        return today
    then = recorded_defaults(folder)
    then = then or _unrecorded(command, stored_settings(folder).get("env.id"))
    return replace(then, plain=today.plain | then.plain) if then.classes == today.classes else today


def kept_settings(folder: Path, command: Command, then: Defaults) -> Flat:
    """The settings that keep the run's own defaults, where today's differ.

    The folder may be a stranger's, so nothing is taken from it that could name code or a path.
    """
    settings = as_recorded(flatten(command.config))
    stored = stored_settings(folder) if holds_work(folder) else settings
    if stored.get("env.id") != settings.get("env.id"):
        return {}
    differing = {
        key: value
        for key, value in command.filled_in(then).items()
        if key in settings and not key.startswith(_NEVER_KEPT)
        # A value that was typed then may be the default now.
        if settings[key] not in (value, stored.get(key, value))
    }
    if all(map(_is_harmless, differing.values())):
        return differing
    shipped = command.filled_in(_unrecorded(command, settings.get("env.id")))
    return {k: v for k, v in differing.items() if _is_harmless(v) or v == shipped[k]}


def numbered_players(folder: Path, command: Command) -> Flat:
    """A version for each opponent or teacher that is named as `@latest`, the same all run long."""
    settings = flatten(command.config)
    stored = stored_settings(folder) if holds_work(folder) else {}
    keys = (key for key in settings if key == "teacher" or key.rpartition(".")[0] == "env")
    numbered = {key: with_version(settings[key], stored.get(key)) for key in keys}
    return {key: value for key, value in numbered.items() if value != settings[key]}


def can_continue(command: Command, folder: Path) -> bool:
    """Whether the command's settings are those of the folder's run, apart from what may change."""
    defaults = defaults_in(folder, command)
    settings = as_recorded(flatten(command.config)) | kept_settings(folder, command, defaults)
    settings |= numbered_players(folder, command)
    return not forbidden_changes(flatten(read_run(folder).config), settings, defaults)


def _is_harmless(value: Any) -> bool:
    """Whether it holds only numbers and plain words. A dict could be a class and its arguments."""
    words = (re.fullmatch(r"[\w-]+", x) and not PathFinder.find_spec(x) for x in texts(value))
    return all(words) and "{" not in json.dumps(value)


def _unrecorded(command: Command, env_id: str | None) -> Defaults:
    today = command.defaults
    return Defaults(
        **unrecorded_defaults(today.classes, command.tuned_family, env_id, today.groups)
    )
