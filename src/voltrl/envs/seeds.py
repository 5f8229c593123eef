"""Seeds that cannot collide, and the seeding of every random generator in an environment.

`reset(seed=...)` reaches only the generators that the environment seeds there. Any other would
start alike in every copy, in every worker and in evaluation, so `reseed` searches for them.

The processes of an `AsyncVectorEnv` import this module, so it must not import torch.

Training, its evaluations and `voltrl eval` draw their copies' seeds from three separate ranges.
Runs share none if their own seeds differ by less than 1,000, and each makes at most 200,000 copies.
A batched simulator may have one random stream for the whole batch, which its seeds start.

The search finds NumPy's, Python's and torch's generators, and those within SciPy's distributions
and Gymnasium's spaces, in attributes, helpers, closures and the user's modules. To give all copies
the same random layout, draw it in the constructor from a generator that is made there. A value in
`env.kwargs` that has a generator is copied for each environment, except for its large arrays. A
generator of a class, a module or a closure stays shared within a process, but evaluations take no
draws from training's stream. Generators get their states back when the environments close.
"""

import dis
import gc
import random
import site
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import IntEnum
from functools import cache, lru_cache
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
from gymnasium import Space

from voltrl.envs.copying import copy_of
from voltrl.envs.layers import (
    async_vectors,
    collecting_changes,
    in_subprocesses,
    layers,
    undo_on_close,
)

# Emulators take signed 32-bit seeds. Two bits name the purpose, which leaves 29.
_SPAN = 2**29
# The span over the golden ratio, made odd, so that its multiples stay as far apart as possible.
_STRIDE = 331_804_471

_ENV_CLASSES = {"Env", "VectorEnv", "ParallelEnv", "AECEnv", "EnvBase"}
# Through a logger or a callback, an environment can reach all the rest of the program.
_OFF_LIMITS = ("logging", "lightning")
_PLAIN = {int, float, bool, str, bytes, type(None), CodeType, FrameType, ModuleType}
_LIBRARIES = (sys.prefix, sys.base_prefix, *site.getsitepackages(), site.getusersitepackages())

_shared: list[Any] = []
"""The generators of classes, modules and closures that open environments draw from."""


class Purpose(IntEnum):
    """What an environment is made for. Each purpose has a range of seeds to itself."""

    TRAINING = 0
    VALIDATION = 1
    TEST = 2
    PROBE = 3


def env_seeds(seed: int, purpose: Purpose, first: int, count: int) -> list[int]:
    """The seeds of `count` of a run's environments, which are numbered from `first`.

    Two runs whose own seeds differ by less than 1,000 share no seed among the first 200,000
    environments of each.
    """
    numbers = range(first, first + count)
    return [purpose * _SPAN + (seed * _STRIDE + number) % _SPAN for number in numbers]


def purpose_of(env_seed: int) -> Purpose:
    """The purpose that a seed was made for, by which a task chooses training or held-out data."""
    return Purpose(env_seed // _SPAN)


def seed_global_streams(seed: int) -> None:
    """Seed the process-wide generators of Python, NumPy and, if it has been imported, torch."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def reseed(env: Any, seed: int | Sequence[int]) -> None:
    """Seed every generator that an environment can reach. A vector may be given a seed per copy."""
    own, seeds = layers(env), np.ravel(seed).tolist()
    # The search may reach other copies, as through a list of all instances, and must skip them.
    kinds, ids = set(map(type, own)), set(map(id, own))

    def is_another(value: Any) -> bool:
        return type(value) in kinds and id(value) not in ids

    found = _generators(env, is_another)
    held = set(map(id, _generators(env, is_another, through=())))
    # Gymnasium's generators exist only after a reset. They go last, so that they do not shift the
    # seeds of the others.
    usual = (getattr(layer, "__dict__", {}).get("_np_random") for layer in own)
    late = {id(getattr(each, "bit_generator", None)) for each in usual}
    _seed_all(sorted(found, key=lambda generator: id(generator) in late), [seeds[0], 0])
    _note_shared([generator for generator in found if id(generator) not in held])
    for vector in async_vectors(env):
        each = np.random.SeedSequence(seeds).generate_state(vector.num_envs).tolist()
        in_subprocesses(vector, _reseed_process, each)


def own_arguments(arguments: Any) -> Any:
    """Copy the values in these arguments that hold a generator, and share all the others."""
    if not _generators(arguments, _is_env, through=("globals",)):
        return arguments
    if type(arguments) is dict:
        return {key: own_arguments(value) for key, value in arguments.items()}
    if type(arguments) is list:
        return [own_arguments(value) for value in arguments]
    # What holds a socket, a lock or a handle cannot be copied, and each library has its own error.
    with suppress(Exception):
        return copy_of(arguments, sharing_large_arrays=True)
    return arguments


def reseed_makers(maker: Any, arguments: Any, seed: int) -> None:
    """Seed the generators in an environment's class or function, and in its arguments."""
    _seed_all(_generators([maker, arguments], _is_env), [seed, 1])
    _note_shared(_generators(maker, _is_env))


@contextmanager
def shared_generators_apart(*key: int) -> Iterator[None]:
    """Give the generators that environments share other numbers for a while, as for an evaluation.

    The key seeds them, and afterwards they go on as if nothing had been drawn.
    """
    with collecting_changes() as changes:
        _seed_all([*{id(each): each for each in _shared}.values()], [*key, 2])
    with changes:
        yield


def _note_shared(generators: list[Any]) -> None:
    """List these generators in `_shared` until the environment being made is closed."""
    for each in generators:
        generator = each.np_random.bit_generator if isinstance(each, Space) else each
        if undo_on_close(_shared.remove, generator):
            _shared.append(generator)


def _reseed_process(env: Any, seed: int) -> None:
    """Seed a vector's copy and its process, which a fork starts with its parent's generators."""
    seed_global_streams(seed)
    reseed(env, seed)


def _seed_all(generators: list[Any], entropy: list[int]) -> None:
    """Give each generator a seed of its own, which depends on its place in the list."""
    torch = sys.modules.get("torch")
    # The process-wide generators are left to the collector, which calls `seed_global_streams`.
    process_wide = [
        np.random.mtrand._rand,
        vars(random)["_inst"],
        torch and torch.default_generator,
    ]
    own = [each for each in generators if not any(each is other for other in process_wide)]
    seeds = np.random.SeedSequence(entropy).generate_state(len(own), np.uint64).tolist()
    for generator, seed in zip(own, seeds, strict=True):
        _seed(generator, seed)


def _seed(generator: Any, seed: int) -> None:
    """Seed a generator in place, since bound methods and helper objects refer to it."""
    if isinstance(generator, Space):
        undo_on_close(setattr, generator, "_np_random", None)
        Space.seed(generator, seed)
    elif isinstance(generator, np.random.RandomState):
        undo_on_close(generator.set_state, generator.get_state(legacy=False))
        fresh = np.random.RandomState(type(generator._bit_generator)(seed))
        generator.set_state(fresh.get_state(legacy=False))
    elif isinstance(generator, np.random.BitGenerator):
        undo_on_close(setattr, generator, "state", generator.state)
        # Unlike a new `state`, this also changes what `spawn` gives.
        type(generator).__init__(generator, seed)
    elif isinstance(generator, random.Random):
        undo_on_close(generator.setstate, generator.getstate())
        generator.seed(seed)
    else:
        undo_on_close(generator.set_state, generator.get_state())
        generator.manual_seed(seed)


def _generators(
    root: Any, skips: Callable[[Any], bool], through: Sequence[str] = ("classes", "globals")
) -> list[Any]:
    """The generators that can be reached from an object, in a fixed order.

    A space that has not made its generator yet is listed in that generator's place.

    Args:
        root: where the search starts.
        skips: says which objects not to enter.
        through: whether to enter the user's `classes`, and the `globals` of the user's functions.
    """
    torch = sys.modules.get("torch")
    kinds: tuple[type, ...] = (np.random.BitGenerator, np.random.RandomState, random.Random)
    kinds += (torch.Generator,) if torch else ()
    found, waiting, seen = [], [root], dict[int, Any]()
    while waiting:
        value = waiting.pop()
        # The type is checked directly, since a proxy may run code to answer `isinstance`.
        kind: Any = type(value)
        if id(value) in seen or _is_off_limits(kind) or skips(value):
            continue
        seen[id(value)] = value
        if issubclass(kind, kinds) and not _only_holds_generators(value):
            found.append(value)
            continue
        if issubclass(kind, Space) and getattr(value, "_np_random", True) is None:
            found.append(value)
        waiting += [part for part in _referents(value, through) if type(part) not in _PLAIN]
    return found


def _only_holds_generators(value: Any) -> bool:
    """Whether it derives from RandomState without being one, as ManiSkill's batches of them do."""
    own = vars(np.random.RandomState)["_bit_generator"]
    return issubclass(type(value), np.random.RandomState) and own.__get__(value) is None


def _referents(value: Any, through: Sequence[str]) -> list[Any]:
    kind = type(value)
    if issubclass(kind, type):
        is_open = "classes" in through and _is_the_users(getattr(value, "__module__", ""))
        return [*vars(value).values(), *value.__bases__] if is_open else []
    if kind is FunctionType:
        own = [value.__closure__, value.__defaults__, value.__kwdefaults__]
        is_open = "globals" in through and _is_the_users(value.__module__)
        return own + _globals_of(value) if is_open else own
    if issubclass(kind, np.ndarray):
        return list(value.flat) if value.dtype == object else []
    return [value.bit_generator] if kind is np.random.Generator else gc.get_referents(value)


def _globals_of(function: FunctionType) -> list[Any]:
    """The globals that a function reads, also from the user's modules, such as `config.RNG`."""
    loaded, names = _names_in(function.__code__)
    used = [function.__globals__.get(name) for name in loaded]
    modules = [x for x in used if type(x) is ModuleType and _is_the_users(x.__name__)]
    return used + [vars(module).get(name) for module in modules for name in names]


@lru_cache(4096)
def _names_in(code: CodeType) -> tuple[list[str], list[str]]:
    """The globals that a piece of code loads, and all the names that it mentions."""
    loaded = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    names = list(code.co_names)
    for inner in (_names_in(each) for each in code.co_consts if isinstance(each, CodeType)):
        loaded, names = loaded + inner[0], names + inner[1]
    return loaded, names


@cache
def _is_the_users(module: str | None) -> bool:
    """Whether a module is the user's own, and not voltrl's, Python's or an installed library's."""
    package = str(module).partition(".")[0]
    file = getattr(sys.modules.get(str(module)), "__file__", None) or ""
    return package not in ("voltrl", *sys.stdlib_module_names) and not file.startswith(_LIBRARIES)


@lru_cache(4096)
def _is_off_limits(kind: type) -> bool:
    """Whether the search for generators must not enter objects of this type."""
    # SWIG's types, such as Box2D's, have no module.
    packages = (str(getattr(base, "__module__", "")).partition(".")[0] for base in kind.__mro__)
    return issubclass(kind, ModuleType | random.SystemRandom) or any(
        package in _OFF_LIMITS for package in packages
    )


def _is_env(value: Any) -> bool:
    """Whether a value is an environment of any library, without importing the libraries."""
    return any(base.__name__ in _ENV_CLASSES for base in type(value).__mro__)
