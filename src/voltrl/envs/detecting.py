"""Finding the `EnvSettings` for an id, a class, a function or an instance that a program gives."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from types import ModuleType
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv
from torchrl.envs import EnvBase

from voltrl import presets
from voltrl.envs.adapters.common import WAITING, close, is_vector, takes_num_envs
from voltrl.envs.contract import BatchedEnv
from voltrl.envs.copying import Borrowed, Copies
from voltrl.envs.seeds import own_arguments
from voltrl.settings import (
    EnvSettings,
    GymSettings,
    MujocoSettings,
    PettingZooSettings,
    SetupError,
    TorchRLSettings,
)
from voltrl.utils.imports import checking_arguments, find_object
from voltrl.utils.objects import innermost, name_of, with_named_paths

_KINDS = (
    "Give a Gymnasium id; a Gymnasium, PettingZoo or TorchRL environment, its class, or a function "
    "that makes one; or an EnvSettings."
)


def as_env_settings(
    env: Any, kwargs: dict[str, Any] | None = None, chosen: Mapping[str, Any] | None = None
) -> EnvSettings:
    """The settings for an environment. A function is called with `kwargs` to find its kind.

    `chosen` has the other settings that the user has given it, which say how it may be called.
    """
    if isinstance(env, EnvSettings):
        return _with_names(env, kwargs or {})
    if isinstance(env, str):
        return _from_id(env, kwargs or {}, chosen or {})
    if isinstance(env, ModuleType) and _is_pettingzoos(env):
        return PettingZooSettings(env.__name__)
    if kind := _kind_of(type(env)):
        if kwargs:
            raise SetupError(
                "env.kwargs are for making an environment. Give its class, not an instance."
            )
        return _from_instance(kind, env)
    if (
        isinstance(env, type)
        and (kind := _kind_of(env))
        and not (issubclass(env, VectorEnv | EnvBase) or is_vector(env))
    ):
        return kind(name_of(env))
    if not callable(env):
        raise _unknown(env)
    return _from_function(env, kwargs or {}, chosen or {})


def _with_names(env: EnvSettings, kwargs: dict[str, Any]) -> EnvSettings:
    """The settings, with any object in `id` or `wrappers` replaced by a name that leads to it."""
    changes: dict[str, Any] = {}
    if not isinstance(env.id, str):
        found = as_env_settings(env.id, getattr(env, "kwargs", {}) | kwargs, vars(env))
        changes = {name: getattr(found, name) for name in found.given_fields()}
    if not all(isinstance(each, str) for each in getattr(env, "wrappers", ())):
        changes["wrappers"] = with_named_paths(vars(env)["wrappers"])
    return replace(env, **changes) if changes else env


def _from_id(name: str, kwargs: dict[str, Any], chosen: Mapping[str, Any]) -> EnvSettings:
    if (spec := gymnasium.registry.get(name)) is not None:
        mujoco = str(spec.entry_point).startswith("gymnasium.envs.mujoco")
        return (MujocoSettings if mujoco else GymSettings)(name)
    if name in presets.names("env"):
        return presets.env_settings(name)
    found = find_object(name) if {".", ":"} & set(name) else None
    if callable(found) or _is_pettingzoos(found):
        return as_env_settings(found, kwargs, chosen)
    return GymSettings(name)


def _from_instance(kind: Any, env: Any) -> EnvSettings:
    """Settings that copy an instance, or that borrow it if it cannot be copied."""
    maker: Copies | Borrowed
    try:
        maker, options = Copies(env), _size_of(env)
    except Exception:  # Each library has its own error for a socket, a lock or a handle.
        maker, options = Borrowed(env), {"num_envs": 1, "single_instance": True} | _size_of(env)
    return kind(name_of(env, maker), **options)


def _from_function(make: Any, kwargs: dict[str, Any], chosen: Mapping[str, Any]) -> EnvSettings:
    any_size = takes_num_envs(make) and "num_envs" not in kwargs
    is_single = bool(chosen.get("single_instance"))
    if any_size and (is_single or "isaaclab" in sys.modules):
        # The only instance must have the run's size and device, which are not known yet.
        return GymSettings(name_of(make), single_instance=True)
    # A simulator may take a single environment as a request for the CPU.
    size = {"num_envs": 1 if chosen.get("num_envs") == 1 else 2} if any_size else {}
    arguments, label = own_arguments(kwargs) | size, getattr(make, "__name__", "The function")
    with checking_arguments(label, 'Give its arguments as settings={"env.kwargs.NAME": VALUE}.'):
        first = WAITING.pop(make)[1] if make in list(WAITING) else make(**arguments)
    if (kind := _kind_of(type(first))) is None:
        raise _unknown(first)
    options = {} if any_size else _size_of(first)
    if is_single or (is_vector(first) and "isaaclab" in sys.modules):
        WAITING[make] = arguments, first
        return kind(name_of(make), **options, single_instance=True)
    # A second call shows whether the function makes new objects. Some simulators refuse it.
    with suppress(Exception):
        if innermost(second := make(**arguments)) is innermost(first):
            return _from_instance(kind, first)
        close(second)
    close(first)
    return kind(name_of(make), **options)


def _kind_of(cls: type) -> Any:
    """The settings class for an environment class's library, or None."""
    zoo = sys.modules.get("pettingzoo")
    if issubclass(cls, gymnasium.Env | VectorEnv) or getattr(cls, "is_vector_env", None) is True:
        return GymSettings
    if issubclass(cls, EnvBase):
        return None if issubclass(cls, BatchedEnv) else TorchRLSettings
    return PettingZooSettings if zoo and issubclass(cls, zoo.ParallelEnv | zoo.AECEnv) else None


def _size_of(env: Any) -> dict[str, Any]:
    """The `num_envs` setting of an environment that is already a batch."""
    if is_vector(env):
        return {"num_envs": env.unwrapped.num_envs}
    return {"num_envs": env.batch_size[0]} if isinstance(env, EnvBase) and env.batch_size else {}


def _is_pettingzoos(module: Any) -> bool:
    return hasattr(module, "parallel_env") or hasattr(module, "raw_env")


def _unknown(env: Any) -> SetupError:
    """The error for an object that is no environment, with advice for the usual mix-ups."""
    name = f"{type(env).__module__}.{type(env).__qualname__}".removeprefix("builtins.")
    if hasattr(env, "step_async"):
        return SetupError(
            f"{name} is Stable-Baselines3's. Give the id, class or function that it was made "
            "from, and set env.num_envs."
        )
    if hasattr(env, "reset") and hasattr(env, "step"):
        return SetupError(
            f"{name} is not a gymnasium.Env. Derive it from that, and not from old Gym's. {_KINDS}"
        )
    return SetupError(f"A {name} is not an environment. {_KINDS}")
