"""Names for a Python program's own objects, so that settings can hold them as text.

What an import cannot reach gets a digest of its code and state in its name. Two different lambdas
then have different run folders, and the same one finds its folder again in a later process.
"""

import dis
import hashlib
import os
import site
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from voltrl.settings.importing import GIVEN, find_object

_SCALARS = (str, int, float, bool, type(None))
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_RANDOM_STREAMS = ("Generator", "RandomState", "Random")

_originals: dict[str, Any] = {}
_earlier_names: dict[str, str] = {}


def as_plain(value: Any) -> Any:
    """As a settings file can hold it, with a name for any other object."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, dict) and all(type(key) is str for key in value):
        return {key: as_plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain(entry) for entry in value]
    return value if type(value) in _SCALARS else name_of(value)


def with_named_paths(entries: list[Any]) -> list[Any]:
    """Wrappers or extensions, with a name for each one that is an object. Arguments are kept."""
    return [
        entry | {"path": as_plain(entry.get("path"))}
        if isinstance(entry, dict)
        else as_plain(entry)
        for entry in entries
    ]


def innermost(env: Any) -> Any:
    # By its class, since some pass any other name on to environments that are yet to be made.
    return env.unwrapped if hasattr(type(env), "unwrapped") else env


def name_of(value: Any, stands_for: Any = None) -> str:
    """A name under which `import_object` gives the value, or what it `stands_for`."""
    if _is_importable(value):
        return f"{value.__module__}:{value.__qualname__}"
    name = _name_now(value)
    name = _earlier_names.get(name, name)
    GIVEN[name], _originals[name] = value if stands_for is None else stands_for, value
    return name


@contextmanager
def keeping_names(names: Iterable[str]) -> Iterator[None]:
    """What training changes in these objects, such as a count of steps, makes them no others."""
    try:
        yield
    finally:
        for name in _originals.keys() & set(names):
            _earlier_names[_name_now(_originals[name])] = name


def _name_now(value: Any) -> str:
    if _is_found_by_name(value):
        return f"__main__:{value.__qualname__}#{_digest(value)}"
    label = getattr(value, "__name__", None) if callable(value) else None
    label = label or type(innermost(value)).__name__
    return f"<{label.strip('<>')}#{_digest(value)}>"


def _is_found_by_name(value: Any) -> bool:
    if not isinstance(value, type | FunctionType) or "<" in value.__qualname__:
        return False
    return find_object(f"{value.__module__}:{value.__qualname__}") is value


def _is_importable(value: Any) -> bool:
    return _is_found_by_name(value) and value.__module__ != "__main__"


def _digest(value: Any) -> str:
    digest = hashlib.sha256()
    for part in _walk(value):
        digest.update(part)
    return digest.hexdigest()[:8]


def _walk(root: Any) -> Iterator[bytes]:
    """A pickle would not do: it has file names, line numbers and addresses."""
    waiting, seen = [root], dict[int, tuple[int, Any]]()
    while waiting:
        value = waiting.pop()
        if isinstance(value, bytes):
            yield value
        elif type(value) in (*_SCALARS, complex):
            yield f"{value!r};".encode(errors="replace")
        elif id(value) in seen:
            yield f"@{seen[id(value)][0]};".encode()
        else:
            # Whether two equal tuples are one object is up to the interpreter.
            if type(value) is not tuple:
                seen[id(value)] = len(seen), value
            waiting += _parts(value)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, type | FunctionType) and value.__module__ == "builtins":
        return [value.__name__]
    if _is_importable(value):
        return [value.__module__, value.__qualname__]
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, type):
        members = {k: x for k, x in vars(value).items() if callable(x) or k[:2] != "__"}
        return [value.__name__, value.__bases__, members]
    if isinstance(value, FunctionType):
        used = [value.__globals__.get(name) for name in _globals_of(value.__code__)]
        # Such as `config.SIZE`.
        modules = (x for x in used if isinstance(x, ModuleType) and _is_the_users(x))
        used += [
            vars(module).get(name) for module in list(modules) for name in value.__code__.co_names
        ]
        cells = [cell.cell_contents for cell in value.__closure__ or () if not _is_empty(cell)]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, used, cells]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, property | staticmethod | classmethod):
        return [getattr(value, name, None) for name in ("fget", "fset", "__func__")]
    if type(value) in (list, tuple, dict):
        return [len(value), *(value.items() if isinstance(value, dict) else value)]
    if isinstance(value, set | frozenset):
        return sorted(map(_member, value))
    return [type(value), *_state_of(value)]


def _member(value: Any) -> str:
    """One that hashes by its address may lead back to its set, and has no order in it anyway."""
    return type(value).__name__ if type(value).__hash__ is object.__hash__ else _digest(value)


def _is_the_users(module: Any) -> bool:
    file = getattr(module, "__file__", None) or ""
    libraries = (sys.prefix, sys.base_prefix, *site.getsitepackages(), site.getusersitepackages())
    return not file.startswith(libraries) and not getattr(module, "__name__", "").startswith(
        "voltrl."
    )


def _is_empty(cell: Any) -> bool:
    return repr(cell).endswith("empty>")


def _state_of(value: Any) -> list[Any]:
    try:
        if type(value).__name__ in _RANDOM_STREAMS:
            return []
        if hasattr(type(value), "untyped_storage"):
            return [value.detach().cpu().double().numpy()]
        if hasattr(value, "_ezpickle_args"):
            return [vars(value)]
        reduced = value.__reduce_ex__(4)
    except Exception:  # A socket or a lock, of which only the type counts.
        return []
    if isinstance(reduced, str):
        return [reduced]
    return [*reduced[1:3], *(list(items or ()) for items in reduced[3:5])]


def _globals_of(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in _LOADS)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _globals_of(inner)


def code_digest(cls: type) -> str:
    """Of the methods that the user has written for a class, wherever it is defined."""
    digest = hashlib.sha256()
    for base in cls.__mro__:
        if _is_the_users(sys.modules.get(base.__module__)):
            codes = [getattr(member, "__code__", None) for member in vars(base).values()]
            digest.update(b"".join(_walk([*filter(None, codes)])))
    return digest.hexdigest()[:8]
