"""What the command line offers: the built-in folders' algorithms and tasks, and other packages'."""

import logging
import pkgutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any, Literal

_PACKAGE = Path(__file__).parent
# The wheel carries the folder inside the package; a checkout has it at the top.
CONFIGS = (_PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parents[1]) / "configs"
_GROUP = "voltrl.plugins"

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plugin:
    """What a package adds to voltrl. Name one under the entry-point group `voltrl.plugins`.

    Every command imports it, so its module should import settings classes and leave torch alone.

    One that fails to import, or uses a name that is taken, is left out with a warning.
    """

    algos: Mapping[str, type] = field(default_factory=dict)
    """For each choice of `algo=`, a subclass of `AlgoSettings`."""
    envs: Mapping[str, type] = field(default_factory=dict)
    """For each choice of `env=`, a subclass of `EnvSettings`."""
    commands: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """For each command, a line of help and the `module:function` that is given its arguments."""
    configs: Path | None = None
    """A folder like voltrl's own `configs`, with presets in `algo` and `env`, and `tuned` files."""


@cache
def plugins() -> dict[str, Plugin]:
    """Every plugin, by its import path. The built-in ones come first, so their names win."""
    folders = (
        f"{parent}.{folder.name}"
        for parent in ("algorithms", "tasks")
        for folder in pkgutil.iter_modules([str(_PACKAGE / parent)])
    )
    packages = ("cli", "envs", *folders)
    built_in = [EntryPoint(name, f"voltrl.{name}:PLUGIN", _GROUP) for name in packages]
    found: dict[str, Plugin] = {}
    for point in (*built_in, *sorted(entry_points(group=_GROUP), key=lambda point: point.value)):
        try:
            found[point.value] = _checked(point.load(), found)
        except Exception as error:  # One broken package must not take every command with it.
            text = "Warning: the plugin %s is left out: %s. Mend it, or uninstall it."
            _log.warning(text, point.value, error)
    return found


def offered(kind: Literal["algos", "envs", "commands"]) -> dict[str, Any]:
    return {name: x for plugin in plugins().values() for name, x in getattr(plugin, kind).items()}


def config_folders() -> list[Path]:
    return [CONFIGS, *(Path(plugin.configs) for plugin in plugins().values() if plugin.configs)]


def is_installed(path: str) -> bool:
    """Whether an import path lies in voltrl or a plugin, whose code runs in any case."""
    modules = (sys.modules[name.partition(":")[0]] for name in plugins())
    packages = ("voltrl.", *(f"{module.__package__ or module.__name__}." for module in modules))
    return path.replace(":", ".").startswith(packages) and "__main__" not in path


def _checked(plugin: object, earlier: Mapping[str, Plugin]) -> Plugin:
    if not isinstance(plugin, Plugin):
        raise TypeError("it is not a voltrl.Plugin")
    for kind, needed in (("algos", "module"), ("envs", "adapter"), ("commands", "")):
        for name, entry in getattr(plugin, kind).items():
            if taken := [owner for owner, other in earlier.items() if name in getattr(other, kind)]:
                raise ValueError(f"{taken[0]} already has the name {name}")
            if needed and not (hasattr(entry, needed) and hasattr(entry, "family")):
                raise TypeError(f"{name} is not a settings class with `{needed}` and `family`")
    return plugin
