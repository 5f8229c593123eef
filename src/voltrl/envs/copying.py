"""Copying an environment that the user has made, in this process or into a worker."""

import pickle
import random
from collections.abc import Callable
from contextlib import suppress
from io import BytesIO
from typing import Any

import cloudpickle
import numpy as np
from gymnasium import Env
from gymnasium.utils import EzPickle

_GENERATORS: dict[type, Callable[[int], Any]] = {
    np.random.Generator: np.random.default_rng,
    np.random.RandomState: np.random.RandomState,
    random.Random: random.Random,
}


class Pickler(cloudpickle.Pickler):
    """`EzPickle` would call the constructor again, and lose all that has been changed since."""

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


def copy_of(env: Any, reseeded: bool = False) -> Any:
    """Unlike `deepcopy`, this gives a copy's closures the copy to work on.

    If it is `reseeded`, each random generator in it starts anew, from NumPy's global stream.
    """
    outside: dict[int, Any] = {}

    class Writer(Pickler):
        def persistent_id(self, value: Any) -> int | None:
            # Reading a notebook's class back in would overwrite the notebook's own.
            if isinstance(value, type):
                outside[id(value)] = value
            elif reseeded and type(value) in _GENERATORS:
                outside.setdefault(id(value), _GENERATORS[type(value)](np.random.randint(2**31)))
            return id(value) if id(value) in outside else None

    class Reader(pickle.Unpickler):
        def persistent_load(self, key: int) -> Any:
            return outside[key]

    Writer(file := BytesIO()).dump(env)
    return Reader(BytesIO(file.getvalue())).load()


class Copies:
    """Makes copies of an environment as it was when it was given. The user's own is not touched."""

    def __init__(self, env: Any) -> None:
        self._env = copy_of(env)
        self.made_as = (
            getattr(getattr(env, "spec", None), "id", None) if isinstance(env, Env) else None
        )
        """Its id, if Gymnasium made it."""

    def __call__(self, render_mode: str | None = None) -> Any:
        # Or every copy would draw the same episodes.
        return copy_of(self._env, reseeded=True)


class Borrowed:
    """Gives the user's own environment, which cannot be copied. It is for them to close."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def __call__(self, render_mode: str | None = None) -> Any:
        return self._env
