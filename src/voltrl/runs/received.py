"""What a stored run's settings may ask for without `--trust`.

The run may be a stranger's. So its settings may build voltrl's own classes and an environment that
did not come with the run, and nothing else.
"""

import os
import re
from collections.abc import Iterator
from copy import deepcopy
from functools import reduce
from pathlib import Path
from typing import Any

from voltrl.plugins import is_installed
from voltrl.runs.keys import OBJECT_KEYS
from voltrl.runs.validating import built, validated
from voltrl.settings import EnvSettings, GymSettings, SetupError
from voltrl.utils.flat import Flat, Tree, leaves, short_name, texts
from voltrl.utils.imports import (
    GIVEN,
    class_path,
    find_object,
    import_class,
    import_object,
    is_object,
)
from voltrl.utils.trust import Trust, lies_with, received_with, require_trust

_NO_CODE = ("name", "run_dir", "init_from", "logger", "registry", "dataset", "replay.memmap_dir")
"""Settings whose text is a name or a path, and is never imported."""
_ALWAYS_CODE = (
    *("algo.extensions", "trainer.callbacks", "trainer.plugins", "trainer.logger"),
    *("replay.compute_reward", "replay.compute_terminated", *OBJECT_KEYS),
)
_OTHER_HOSTS = ("worker.ray_address", "logger.online")
_SECTIONS = (
    *("", "model", "data", "trainer", "logger", "checkpoint", "registry"),
    *("algo", "policy", "env", "rollout", "replay", "eval", "worker"),
)
_CLASSES = ("model", "data", "env")
_OPTIONS = ("config", "trust")
"""Options of `voltrl fit` that are no settings."""


def named_by(settings: Flat) -> set[str]:
    """The code and the hosts that the user has chosen by giving these settings."""
    code = {key: value for key, value in settings.items() if not _is_data(key)}
    return {*texts(code), *(key for key in settings if key in _OTHER_HOSTS)}


def require_harmless(config: Any, folder: Path, trust: Trust) -> None:
    """Refuse settings that would import or call anything else, or reach another host."""
    if trust is True:
        return
    _require_plain(config, folder / "config.yaml", trust)
    # `flatten` would not do: two whole keys can share a short name, and one would hide the other.
    for key, value in ((short_name(key), value) for key, value in leaves(config)):
        if key in _OTHER_HOSTS and value and not (trust and key in trust):
            raise SetupError(
                f"This run has {key}={value}, which sends data to another machine. If you "
                "trust the run, pass --trust (in Python, trust=True)."
            )
        for text in _code_in(key, value, folder.absolute()):
            require_trust(text, trust)
    env = ((config.get("data") or {}).get("init_args") or {}).get("env") or {}
    if "class_path" in env:
        _require_trusted_env(env_settings(env, {}), folder.absolute(), trust)


def stored_env(
    run: str | os.PathLike[str], stored: Tree | None, changes: Flat, trust: Trust
) -> EnvSettings:
    """The environment's settings in a run's checkpoint, with the user's changes."""
    if not stored or not stored["class_path"]:
        if "env.id" not in changes:
            raise SetupError(
                f"{run} was trained without an environment. Name one of Gymnasium's as env.id=ID, "
                "or in Python any as in voltrl.evaluate(run, env)."
            )
        stored = {"class_path": class_path(GymSettings)}
    if not is_installed(stored["class_path"]):
        require_trust(stored["class_path"], trust)
    env = env_settings(stored, changes)
    # Archives are passed around, so one may not even choose a module that is installed.
    if Path(run).suffix.lower() == ".zip" and env.id_module():
        require_trust(env.id, trust)
    _require_trusted_env(env, received_with(run), trust)
    return env


def env_settings(stored: Tree, changes: Flat) -> EnvSettings:
    """Build the settings that a `class_path` and `init_args` describe. No trust is checked."""
    cls = import_class(stored["class_path"], EnvSettings)
    config = {"env": deepcopy(stored.get("init_args") or {})}
    for name, value in changes.items():
        *parents, key = name.split(".")
        reduce(lambda node, name: node.setdefault(name, {}), parents, config)[key] = value
    for name in stored.get("lost", ()):
        if not f"{name}.".startswith(tuple(f"{key}." for key in changes)):
            raise SetupError(
                f"{name} was an object that a checkpoint cannot hold. Give it as {name}=VALUE, "
                "or evaluate from Python with voltrl.load."
            )
    return built(cls, validated(cls, config["env"], "env."), "env.")


def _require_trusted_env(env: EnvSettings, received: Path, trust: Trust) -> None:
    """Refuse code that came with the run, and any code that is not an environment."""
    if is_object(env.id) and "__main__" in env.id and env.id not in GIVEN:
        # No trust would help, since this program's `__main__` is another.
        import_object(f"<{env.id.partition(':')[2]}>", "env.id=")
    if (module := env.id_module()) and lies_with(module, received):
        require_trust(env.id, trust)
    # This comes last, since `user_code` imports the id's module to see what the id names.
    for path in env.user_code():
        require_trust(path, trust)


def _require_plain(node: Any, file: Path, trust: Trust, key: str = "") -> None:
    """Refuse a config of another shape than training writes.

    In a section's place, Lightning's parser would read more settings from a file or from JSON text.
    """
    if key.endswith("class_path") and not _is_installed_class(node):
        require_trust(str(node), trust)
    is_section = short_name(key) in _SECTIONS or key.endswith("init_args")
    odd = is_section and not isinstance(node, dict | None)
    if isinstance(node, dict) and "kwargs" not in key:
        odd |= not all(isinstance(name, str) and name.isidentifier() for name in node)
    if short_name(key) in _CLASSES and isinstance(node, dict):
        # The parser would take anything beside these for further arguments.
        odd |= not node.keys() <= {"class_path", "init_args"} or "class_path" not in node
    if odd or key in _OPTIONS:
        raise SetupError(
            f"{file} is not as training wrote it, at {key or 'the top'}, and could name code to "
            "run. Restore it, or pass --trust if you trust it."
        )
    for name, part in node.items() if isinstance(node, dict) else ():
        _require_plain(part, file, trust, f"{key}.{name}".lstrip("."))
    for part in node if isinstance(node, list) else ():
        _require_plain(part, file, trust, f"{key}[]")


def _code_in(key: str, value: Any, folder: Path) -> Iterator[str]:
    """The texts in a setting that may name code. The environment's settings list their own."""
    if key.endswith("class_path") or _is_data(key):
        return
    for text in texts(value):
        if key.startswith("env."):
            named = key == "env.id" and lies_with(text, folder)
        elif key.startswith("trainer."):
            # In place of an object, the parser takes a class's name, JSON text or a file.
            word = re.fullmatch(r"[\w,:-]*", text) and not Path(text).is_file()
            named = key in _ALWAYS_CODE or not (word or key.endswith("_dir"))
        else:
            path = re.search(r"[:{]|^[\w-]+(\.[\w-]+)+$", text) and not text.endswith(".ckpt")
            named = bool(key in _ALWAYS_CODE or path or is_object(text) or lies_with(text, folder))
        if named and not _is_installed_class(text):
            yield text


def _is_data(key: str) -> bool:
    return key in _NO_CODE or key.partition(".")[0] in _NO_CODE


def _is_installed_class(path: Any) -> bool:
    """Whether the path leads to a class of voltrl's or a plugin's, or to a torch optimiser.

    A path that begins in voltrl can lead out of it, through the modules that voltrl imports.
    """
    if not isinstance(path, str):
        return False
    if re.fullmatch(r"torch\.optim\.[A-Z]\w+", path):
        return True
    found = find_object(path) if is_installed(path) else None
    return isinstance(found, type) and is_installed(class_path(found))
