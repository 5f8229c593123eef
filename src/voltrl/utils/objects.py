"""Names for a Python program's own objects, so that settings can hold them as text.

An object that no import can reach gets a name with a random tag, such as `<lambda#1a2b3c4d>`. The
name is valid in this process and its workers, and says nothing about the object in any other.
"""

import os
import uuid
from dataclasses import fields
from types import FunctionType
from typing import Any

import numpy as np

from voltrl.utils.imports import GIVEN, class_path, find_object

_SCALARS = (str, int, float, bool, type(None))

_originals: dict[str, Any] = {}
"""The objects that the program gave, by name. `GIVEN` may have snapshots in their place."""


def as_plain(value: Any) -> Any:
    """The value as a settings file can hold it, with a name in place of any other object."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, dict) and all(type(key) is str for key in value):
        return {key: as_plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain(entry) for entry in value]
    return value if type(value) in _SCALARS else name_of(value)


def settings_to_plain(settings: Any, section: str) -> dict[str, Any]:
    """An environment's or an algorithm's settings, as a checkpoint stores them.

    Arguments that are not plain data would make the whole file unsafe to load. They are stored
    as null, and named under `lost`.
    """
    values = {setting.name: getattr(settings, setting.name) for setting in fields(settings)}
    lost: list[str] = []

    def plain(value: Any, name: str) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if type(value) is dict and all(type(key) in _SCALARS for key in value):
            return {key: plain(entry, f"{name}.{key}") for key, entry in value.items()}
        if type(value) in (list, tuple):
            return type(value)(plain(entry, name) for entry in value)
        if type(value) in _SCALARS:
            return value
        lost.append(name)
        return None

    path = class_path(type(settings))
    return {"class_path": path, "init_args": plain(values, section), "lost": lost}


def with_named_paths(entries: list[Any]) -> list[Any]:
    """Wrappers or extensions, with a name for each one that is an object. Arguments are kept."""
    return [
        entry | {"path": as_plain(entry.get("path"))}
        if isinstance(entry, dict)
        else as_plain(entry)
        for entry in entries
    ]


def innermost(env: Any) -> Any:
    # The class is asked, since some vector environments pass names on to copies not yet made.
    return env.unwrapped if hasattr(type(env), "unwrapped") else env


def name_of(value: Any, stands_for: Any = None) -> str:
    """A name under which `import_object` gives the value, or the snapshot that `stands_for` it."""
    if _is_found_by_name(value) and value.__module__ != "__main__":
        return f"{value.__module__}:{value.__qualname__}"
    if stands_for is None and (known := [name for name, x in GIVEN.items() if x is value]):
        return known[0]
    tag = uuid.uuid4().hex[:8]
    if _is_found_by_name(value):
        name = f"__main__:{value.__qualname__}#{tag}"
    else:
        label = getattr(value, "__name__", None) if callable(value) else None
        name = f"<{(label or type(innermost(value)).__name__).strip('<>')}#{tag}>"
    GIVEN[name], _originals[name] = value if stands_for is None else stands_for, value
    return name


def forget(name: str) -> None:
    """Let go of a named object, so that its memory can be freed."""
    GIVEN.pop(name, None)
    _originals.pop(name, None)


def original(name: str) -> Any:
    """The object that the program gave under this name, or None."""
    return _originals.get(name)


def same_object(name: str, other: str) -> bool:
    """Whether two names or ids stand for one thing, as two snapshots of an instance do."""
    return name == other or (name in _originals and original(name) is original(other))


def _is_found_by_name(value: Any) -> bool:
    if not isinstance(value, type | FunctionType) or "<" in value.__qualname__:
        return False
    return find_object(f"{value.__module__}:{value.__qualname__}") is value
