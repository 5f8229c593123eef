"""What shapes a run although no setting shows it: callbacks, objects, and the content of files.

These are recorded so that a report can tell experiments apart. They never choose a run's folder.
"""

import hashlib
import inspect
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import date, timedelta
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import gymnasium
import numpy as np
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import Checkpoint, ProgressBar

from voltrl.data.env import EnvDataModule
from voltrl.policies.policy import Policy
from voltrl.policies.stored import policy_weights, read_checkpoint
from voltrl.utils.flat import Flat, texts
from voltrl.utils.imports import given_object
from voltrl.utils.objects import original

CALLBACKS = "callbacks"
# Arguments that differ between the seeds of one experiment, or that only say how to watch it.
_NOT_OF_THE_EXPERIMENT = ("seed", "render_mode", "verbose", "device")
_WATCHERS = ("Monitor", "Summary")
_DATA = (str, int, float, list, tuple, dict, set, frozenset, range, Enum, PurePath, np.ndarray)
_DEEPEST, _LONGEST = 4, 200


def origins(settings: Flat, callbacks: Iterable[Callback]) -> dict[str, str]:
    """A description of the callbacks, of each object among the settings, and of a registration."""
    found = {}
    if acting := [describe(each) for each in callbacks if _may_act(each)]:
        found[CALLBACKS] = ", ".join(acting)
    for key, value in settings.items():
        objects = [x for x in map(original, texts(value)) if x is not None]
        if objects and key not in ("init_from", "dataset"):
            found[f"{key} (object)"] = ", ".join(map(describe, objects))
    registered = gymnasium.registry.get(str(settings.get("env.id")).rpartition(":")[2])
    if registered and registered.kwargs and not _is_gymnasiums(registered.entry_point):
        found["env.id (registration)"] = _arguments(registered.kwargs, 0)
    return found


def contents(data: EnvDataModule) -> dict[str, str]:
    """A digest of each file or folder that the environment or a player is read from."""
    return {f"{key} (content)": digest for key, digest in data.fingerprints().items()}


def starting_weights(init_from: str | None) -> dict[str, str]:
    if init_from is None:
        return {}
    given = given_object(init_from)
    weights = (
        given.state_dict()
        if isinstance(given, Policy)
        else policy_weights(read_checkpoint(init_from))
    )
    return {"init_from (content)": _digest(weights.values())}


def describe(value: Any, depth: int = 0) -> str:
    """Describe an object as the call that made it, such as `Curriculum(levels=[1, 2])`."""
    inner = partial(describe, depth=depth + 1)
    if isinstance(value, str | int | float | np.generic | None) and not isinstance(value, Enum):
        return repr(value.item() if isinstance(value, np.generic) else value)
    if isinstance(value, np.ndarray | torch.Tensor) and not isinstance(
        value.dtype, np.dtypes.ObjectDType
    ):
        return inner(value.tolist()) if np.prod(value.shape) <= 8 else f"array {_digest([value])}"
    if isinstance(value, Enum | PurePath | range | bytes | complex | date | timedelta):
        return _shortened(repr(value))
    if isinstance(value, MethodType):
        return f"{inner(value.__self__)}.{value.__name__}"
    if isinstance(value, type | BuiltinFunctionType) or depth > _DEEPEST:
        return getattr(value, "__name__", type(value).__name__)
    if isinstance(value, Mapping):
        return _shortened(f"{{{_arguments(value, depth)}}}")
    if isinstance(value, list | tuple | set | frozenset):
        parts = map(inner, value)
        return _shortened(
            f"[{', '.join(parts if isinstance(value, list | tuple) else sorted(parts))}]"
        )
    if isinstance(value, partial):
        parts_of_call = [*map(inner, value.args), _arguments(value.keywords, depth)]
        return f"{inner(value.func)}({', '.join(filter(None, parts_of_call))})"
    if isinstance(value, FunctionType):
        return _function(value, depth)
    return f"{type(value).__name__}({_arguments(_constructor_arguments(value), depth)})"


def _function(function: FunctionType, depth: int) -> str:
    """A function's name, the plain data that it closes over, and a lambda's own constants."""
    outside = {}
    # A variable that is yet to be assigned has no value to read.
    with suppress(ValueError):
        variables = inspect.getclosurevars(function)
        outside = {**variables.globals, **variables.nonlocals}
    defaults = inspect.signature(function).parameters.values()
    outside |= {each.name: each.default for each in defaults}
    plain = {name: x for name, x in outside.items() if isinstance(x, _DATA)}
    name, code = function.__name__, function.__code__
    if name == "<lambda>":
        constants = (repr(x) for x in code.co_consts if isinstance(x, str | int | float | tuple))
        name = f"lambda[{' '.join([*code.co_names, *constants])}]"
    return f"{name}({_arguments(plain, depth)})"


def _constructor_arguments(instance: Any) -> dict[str, Any]:
    """The attributes that are named like its constructor's arguments, as scikit-learn has them.

    If an argument has none, it may be kept under any name, so all plain attributes count.
    """
    own, bases = getattr(instance, "__dict__", {}), type(instance).__mro__
    codes = [getattr(vars(base).get("__init__"), "__code__", None) for base in bases]
    each = [
        code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount] for code in codes if code
    ]
    found = {n: own[key] for names in each for n in names for key in (f"_{n}", n) if key in own}
    if each and set(each[0]) - found.keys() - set(_NOT_OF_THE_EXPERIMENT):
        found |= {name: x for name, x in own.items() if isinstance(x, _DATA) and name[0] != "_"}
    return found


def _arguments(named: Mapping[Any, Any], depth: int) -> str:
    kept = ((name, x) for name, x in named.items() if name not in _NOT_OF_THE_EXPERIMENT)
    return ", ".join(f"{name}={describe(x, depth + 1)}" for name, x in kept)


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST:
        return text
    return f"{text[:40]}... {hashlib.sha256(text.encode(errors='replace')).hexdigest()[:16]}"


def _digest(arrays: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        plain = array.detach().cpu().double() if isinstance(array, torch.Tensor) else array
        digest.update(np.asarray(plain).tobytes())
    return digest.hexdigest()[:16]


def _may_act(callback: Callback) -> bool:
    """Whether it may change what is learned. Lightning's bars, monitors and checkpoints do not."""
    cls = type(callback)
    monitors = cls.__module__.startswith("lightning.") and cls.__name__.endswith(_WATCHERS)
    return not (monitors or isinstance(callback, ProgressBar | Checkpoint))


def _is_gymnasiums(entry_point: Any) -> bool:
    return str(entry_point).startswith("gymnasium.")
