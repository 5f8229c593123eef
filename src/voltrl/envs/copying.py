"""Copying an environment that the user has made, in this process or into a worker."""

import pickle
from contextlib import suppress
from io import BytesIO
from typing import Any

import cloudpickle
from gymnasium import Env
from gymnasium.utils import EzPickle

_BYTES_OF_A_LARGE_ARRAY = 2**20


class Pickler(cloudpickle.Pickler):
    """Pickles an environment with its current attributes.

    Gymnasium's `EzPickle` only calls the constructor again, which loses every later change.
    """

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, EzPickle):
            return super().reducer_override(value)
        state = {name: each for name, each in vars(value).items() if _can_be_pickled(each)}
        arguments = (type(value), value._ezpickle_args, value._ezpickle_kwargs)
        return _construct, arguments, state, None, None, _update


def _can_be_pickled(value: Any) -> bool:
    with suppress(Exception):
        return bool(cloudpickle.dumps(value))
    return False


def _construct(cls: type, arguments: tuple, keywords: dict[str, Any]) -> Any:
    return cls(*arguments, **keywords)


def _update(env: Any, state: dict[str, Any]) -> None:
    vars(env).update(state)


def copy_of(env: Any, sharing_large_arrays: bool = False) -> Any:
    """A deep copy whose closures refer to the copy, where `deepcopy`'s refer to the original."""
    outside: dict[int, Any] = {}

    class Writer(Pickler):
        def persistent_id(self, value: Any) -> int | None:
            # Classes are passed by reference, since unpickling a notebook's class would overwrite
            # it.
            if isinstance(value, type) or (sharing_large_arrays and _is_large_array(value)):
                outside[id(value)] = value
            return id(value) if id(value) in outside else None

    class Reader(pickle.Unpickler):
        def persistent_load(self, key: int) -> Any:
            return outside[key]

    Writer(file := BytesIO()).dump(env)
    return Reader(BytesIO(file.getvalue())).load()


def _is_large_array(value: Any) -> bool:
    is_array = hasattr(type(value), "__dlpack__")
    return is_array and getattr(value, "nbytes", 0) >= _BYTES_OF_A_LARGE_ARRAY


class Copies:
    """Makes copies of the user's environment as it was when given, and leaves it untouched."""

    def __init__(self, env: Any) -> None:
        self._env = copy_of(env)
        self.made_as = (
            getattr(getattr(env, "spec", None), "id", None) if isinstance(env, Env) else None
        )
        """The environment's id, if `gymnasium.make` made it."""

    def __call__(self, render_mode: str | None = None) -> Any:
        return copy_of(self._env)


class Borrowed:
    """Gives the user's own environment, in place of `Copies`, if it cannot be copied."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def __call__(self, render_mode: str | None = None) -> Any:
        return self._env
