"""Users' own environments and wrappers, named by import path."""

import pkgutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from voltrl.settings.checks import SetupError

# Given `list[Any]`, jsonargparse would build any class that an entry names.
Wrappers = list

_LIBRARIES = ("gymnasium", "pettingzoo", "torchrl")


def read_wrappers(given: Wrappers) -> list[tuple[str, dict[str, Any]]]:
    """Each one's import path and arguments."""
    found = []
    for entry in given:
        arguments = dict(entry) if isinstance(entry, dict) else {"path": entry}
        if not isinstance(path := arguments.pop("path", None), str):
            raise SetupError(
                f"env.wrappers has {entry}, which names no wrapper. Write my_module.MyWrapper, or "
                "{path:my_module.MyWrapper,size:4} with arguments."
            )
        found.append((path, arguments))
    return found


def wrappers_of(given: Wrappers) -> list[Callable[..., Any]]:
    return [partial(_wrap, path, arguments) for path, arguments in read_wrappers(given)]


def maker_named(env_id: str) -> Callable[..., Any] | None:
    """The class or function at `my_module:name`, if the id is one."""
    with suppress(ImportError, AttributeError, ValueError):
        if ":" in env_id and callable(found := pkgutil.resolve_name(env_id)):
            return found
    return None


def imported_by(env_id: str, wrappers: Wrappers) -> list[str]:
    """What is called with stored arguments, but for classes that can only be environments."""
    paths = [path for path, _ in read_wrappers(wrappers)]
    maker = maker_named(env_id)
    ancestors = [
        (cls.__module__.partition(".")[0], cls.__name__) for cls in getattr(maker, "__mro__", ())
    ]
    is_env = any(home in _LIBRARIES and "Env" in name for home, name in ancestors)
    return paths if maker is None or is_env else [env_id, *paths]


def _wrap(path: str, arguments: dict[str, Any], *inner: Any) -> Any:
    try:
        wrapper = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise SetupError(
            f"Cannot import the wrapper {path}: {error}. Run from a folder that has its module."
        ) from error
    try:
        return wrapper(*inner, **arguments)
    except TypeError as error:
        if "argument" not in str(error):
            raise
        raise SetupError(f"{path}: {error}. Write it as {{path:{path},NAME:VALUE}}.") from error
