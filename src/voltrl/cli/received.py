"""What the settings in a run's folder may ask for without `--trust`.

The folder may be a stranger's. So its settings may build voltrl's own classes and an environment
that does not lie in the folder, and nothing else.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from voltrl.cli.stored_run import env_settings, require_trusted_env
from voltrl.plugins import is_installed
from voltrl.settings import SetupError
from voltrl.utils.flat import Flat, flatten, short_name, texts
from voltrl.utils.imports import class_path, find_object, is_object
from voltrl.utils.trust import Trust, lies_with, require_trust

_NO_CODE = ("name", "run_dir", "init_from", "logger", "registry", "replay.memmap_dir")
"""Settings whose text is a name or a path, and is never imported."""
_ALWAYS_CODE = ("algo.extensions", "trainer.callbacks", "trainer.plugins", "trainer.logger")
_OTHER_HOSTS = ("worker.ray_address", "logger.online")
_SECTIONS = (
    *("", "model", "data", "trainer", "logger", "checkpoint", "registry"),
    *("algo", "policy", "env", "rollout", "replay", "eval", "worker"),
)
_CLASSES = ("model", "data", "env")
_OPTIONS = ("config", "trust", "command", "resume")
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
    settings = flatten(config)
    for key in (key for key in _OTHER_HOSTS if settings.get(key)):
        if not (trust and key in trust):
            raise SetupError(
                f"This run has {key}={settings[key]}, which sends data to another machine. If you "
                "trust the run, pass --trust (in Python, trust=True)."
            )
    for key, value in settings.items():
        for text in _code_in(key, value, folder.absolute()):
            require_trust(text, trust)
    env = ((config.get("data") or {}).get("init_args") or {}).get("env") or {}
    if "class_path" in env:
        stored = {"class_path": env["class_path"], "init_args": env.get("init_args") or {}}
        require_trusted_env(env_settings(stored | {"lost": []}, {}), folder.absolute(), trust)


def _require_plain(node: Any, file: Path, trust: Trust, key: str = "") -> None:
    """The parser would read more settings from a file or from JSON text in a section's place."""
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
    """A path that begins in voltrl can lead out of it, through the modules that it imports."""
    if not isinstance(path, str):
        return False
    if re.fullmatch(r"torch\.optim\.[A-Z]\w+", path):
        return True
    found = find_object(path) if is_installed(path) else None
    return isinstance(found, type) and is_installed(class_path(found))
