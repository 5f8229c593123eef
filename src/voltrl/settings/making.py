"""Users' own environments and wrappers, named by import path."""

import pkgutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

from voltrl.settings.checks import SetupError

# Given `list[Any]`, jsonargparse would build any class that an entry names.
Wrappers = list

_ENV_CLASSES = {("gymnasium", "Env"), ("pettingzoo", "ParallelEnv"), ("pettingzoo", "AECEnv")}
_KEEP_STATISTICS = ("NormalizeObservation", "NormalizeReward", "VecNorm", "VecNormV2")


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


def refuse_running_statistics(layer: object) -> None:
    """For each wrapper or transform of an environment, whoever put it there."""
    if any(kind.__name__ in _KEEP_STATISTICS for kind in type(layer).__mro__):
        raise SetupError(
            f"{type(layer).__name__} would keep other statistics in each copy, and none in a "
            "checkpoint. Drop it: policy.normalize_vectors and policy.normalize_values do its job."
        )


def wrappers_of(given: Wrappers) -> list[Callable[..., Any]]:
    return [partial(_wrap, path, arguments) for path, arguments in read_wrappers(given)]


def maker_named(env_id: str) -> Callable[..., Any] | None:
    """The class or function at `my_module:name`, if the id is one."""
    with suppress(ImportError, AttributeError, ValueError):
        if ":" in env_id and callable(found := pkgutil.resolve_name(env_id)):
            return found
    return None


def wrapper_paths(given: Wrappers) -> list[str]:
    return [path for path, _ in read_wrappers(given)]


def unless_an_environment(env_id: str) -> list[str]:
    """The id, if it names something else that would be called with a stored run's arguments.

    This imports its module, as making the environment would.
    """
    if "__main__" in env_id:
        # Importing a package's program would run it.
        return [env_id]
    try:
        found = pkgutil.resolve_name(env_id)
    except (ImportError, AttributeError, ValueError):
        return []
    if isinstance(found, ModuleType):
        harmless = hasattr(found, "parallel_env") or hasattr(found, "raw_env")
    else:
        bases = (
            (c.__module__.partition(".")[0], c.__name__) for c in getattr(found, "__mro__", ())
        )
        harmless = not _ENV_CLASSES.isdisjoint(bases)
    return [] if harmless else [env_id]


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
