"""A run keeps the defaults that it began with, whatever a later voltrl has.

Its folder holds them. A command that comes back to the folder is filled in from those.
"""

import json
import re
from dataclasses import replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from voltrl.migrations import unrecorded_defaults
from voltrl.runs.folder import holds_work, recorded_defaults, stored_settings
from voltrl.utils.flat import Command, Defaults, Flat, texts

# These say where things go, which is not for a folder to decide.
_NEVER_KEPT = ("name", "seed", "run_dir", "init_from", "logger.", "registry.", "worker.ray_address")


def defaults_in(folder: Path, command: Command) -> Defaults:
    """Those that its run began with; or today's, if it has no run of this kind."""
    today = command.defaults
    if not holds_work(folder):
        return today
    then = recorded_defaults(folder)
    then = then or _unrecorded(command, stored_settings(folder).get("env.id"))
    return replace(then, plain=today.plain | then.plain) if then.classes == today.classes else today


def kept_settings(folder: Path, settings: Flat, command: Command, then: Defaults) -> Flat:
    """Those that are to have other values than today's defaults give them.

    The folder may be a stranger's, so nothing is taken from it that could name code or a path.
    """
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
    if all(map(is_harmless, differing.values())):
        return differing
    shipped = command.filled_in(_unrecorded(command, settings.get("env.id")))
    return {k: v for k, v in differing.items() if is_harmless(v) or v == shipped[k]}


def is_harmless(value: Any) -> bool:
    """Numbers and plain words are. A dict could be a class and its arguments."""
    words = (re.fullmatch(r"[\w-]+", x) and not PathFinder.find_spec(x) for x in texts(value))
    return all(words) and "{" not in json.dumps(value)


def _unrecorded(command: Command, env_id: str | None) -> Defaults:
    today = command.defaults
    return Defaults(
        **unrecorded_defaults(today.classes, command.tuned_family, env_id, today.groups)
    )
