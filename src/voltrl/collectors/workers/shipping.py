"""Sending workers what they cannot import, such as a notebook's classes."""

import pickle
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from io import BytesIO
from typing import Any

import cloudpickle
import gymnasium

from voltrl.envs.copying import Pickler
from voltrl.settings import SetupError
from voltrl.utils.imports import GIVEN, find_object

_FIX = "Set workers=0, or define it in a module that can be imported."


class Shipped:
    """A pickled value, with the objects behind those `names` that a worker could not import."""

    def __init__(self, value: Any, names: Iterable[str] = ()) -> None:
        found = {name: _only_here(name) for name in names}
        self._named = {name: _pickled(x, name) for name, x in found.items() if x is not None}
        self._value = _pickled(value, "A setting or an argument")

    def open(self) -> Any:
        try:
            GIVEN.update({name: pickle.loads(each) for name, each in self._named.items()})
            return pickle.loads(self._value)
        except (AttributeError, ImportError) as error:
            raise SetupError(
                f"A worker cannot rebuild what it was sent: {error}. {_FIX}"
            ) from error


def _only_here(name: str) -> Any:
    """The object or Gymnasium spec behind a name, if a worker might not find it, or None."""
    if name in GIVEN:
        return GIVEN[name]
    module, _, env_id = name.rpartition(":")
    hidden = _is_hidden((module or name).partition(".")[0])
    if hidden and {":", "."} & set(name) and (found := find_object(name)) is not None:
        return found
    spec = gymnasium.registry.get(env_id) if hidden or not module else None
    if spec is None or not isinstance(spec.entry_point, str):
        return spec
    hidden = _is_hidden(spec.entry_point.replace(":", ".").partition(".")[0])
    return replace(spec, entry_point=find_object(spec.entry_point)) if hidden else spec


def _is_hidden(package: str) -> bool:
    """Whether this process has a module that another could not import."""
    if package == "__main__" or package not in sys.modules:
        return package == "__main__"
    return not any(finder.find_spec(package, None) for finder in sys.meta_path)


class _ByValue(Pickler):
    """Pickles the contents of modules that a worker could not import, instead of their names."""

    def reducer_override(self, value: Any) -> Any:
        module = sys.modules.get(str(getattr(value, "__module__", ""))) if callable(value) else None
        if module is not None and module.__name__ not in _looked_at:
            _looked_at.add(module.__name__)
            if module.__name__ != "__main__" and _is_hidden(module.__name__.partition(".")[0]):
                cloudpickle.register_pickle_by_value(module)
        return super().reducer_override(value)


_looked_at: set[str] = set()


def _pickled(value: Any, name: str) -> bytes:
    try:
        _ByValue(file := BytesIO()).dump(value)
    except Exception as error:  # Each library has its own error for a socket, a lock or a handle.
        # A script's class still reaches a worker by name, since the worker imports the script.
        with suppress(Exception):
            if hasattr(sys.modules["__main__"], "__file__"):
                return pickle.dumps(value)
        raise SetupError(f"{name} cannot be sent to workers: {error}. {_FIX}") from error
    return file.getvalue()
