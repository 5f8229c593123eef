"""Saving the state of NumPy environments and random generators, in a form that is safe to load."""

import random
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import wrappers

from voltrl.settings import SetupError

_ARRAY = "numpy"
_SCALARS = (str, bytes, int, float, bool, type(None))
_DEEPEST_NESTING = 200
_STATELESS = (
    *(wrappers.OrderEnforcing, wrappers.PassiveEnvChecker, wrappers.FlattenObservation),
    *(wrappers.ClipAction, wrappers.RescaleAction, wrappers.ClipReward),
)
# Gymnasium cannot save a state, so these are the attributes that change within an episode.
_ATTRIBUTES = {
    "gymnasium.wrappers.common.TimeLimit": ("_elapsed_steps",),
    "gymnasium.envs.classic_control.cartpole.CartPoleEnv": ("state",),
    "gymnasium.envs.classic_control.acrobot.AcrobotEnv": ("state",),
    "gymnasium.envs.classic_control.pendulum.PendulumEnv": ("state",),
    "gymnasium.envs.classic_control.mountain_car.MountainCarEnv": ("state",),
    "gymnasium.envs.classic_control.continuous_mountain_car.Continuous_MountainCarEnv": ("state",),
}


def to_stored(value: Any) -> Any:
    """A copy of plain data that `torch.load(weights_only=True)` accepts. Arrays become tensors."""
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        raw = torch.tensor(np.frombuffer(value.tobytes(), np.uint8))
        return {_ARRAY: (raw, value.dtype.str, value.shape, isinstance(value, np.generic))}
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, dict):
        return {"dict": [(to_stored(key), to_stored(entry)) for key, entry in value.items()]}
    if type(value) in (list, tuple, set):
        return {type(value).__name__: [to_stored(entry) for entry in value]}
    if type(value) in _SCALARS:
        return value
    raise SetupError(
        f"The environment's state holds a {type(value).__name__}, which a checkpoint cannot. Have "
        "its state_dict give only numbers, text, arrays, tensors, and lists and dicts of those."
    )


def require_tree(stored: Any) -> None:
    """Refuse loaded data with cycles, shared parts or endless tensors, which voltrl never stores.

    Unpacking such data could take any amount of time or memory.
    """
    level, seen = [stored], set()
    for _ in range(_DEEPEST_NESTING):
        parts: list[Any] = []
        for value in level:
            if isinstance(value, torch.Tensor):
                # Strides of 0 let a few bytes stand for any number.
                if value.nbytes > value.untyped_storage().nbytes():
                    raise _damaged()
                is_leaf = not value.numel()
            elif isinstance(value, dict | list | tuple | set):
                is_leaf = type(value) is tuple and all(type(x) in _SCALARS for x in value)
                parts += [*value, *value.values()] if isinstance(value, dict) else value
            else:
                continue
            if id(value) in seen and not is_leaf:
                raise _damaged()
            seen.add(id(value))
        if not (level := parts):
            return
    raise _damaged()


def _damaged() -> SetupError:
    return SetupError("The checkpoint has data about its environment that voltrl did not write.")


def from_stored(stored: Any) -> Any:
    """The inverse of `to_stored`, for data that may come from an untrusted file."""
    require_tree(stored)
    return _from_stored(stored)


def _from_stored(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    ((kind, content),) = stored.items()
    if kind == _ARRAY:
        raw, dtype, shape, is_scalar = content
        array = np.frombuffer(raw.numpy().tobytes(), dtype).reshape(shape).copy()
        return array[()] if is_scalar else array
    if kind == "dict":
        return {_from_stored(key): _from_stored(entry) for key, entry in content}
    return {"list": list, "tuple": tuple, "set": set}[kind](map(_from_stored, content))


def offers_state(env: object) -> bool:
    """Whether an environment's class has `state_dict` and `load_state_dict`."""
    return hasattr(type(env), "state_dict") and hasattr(type(env), "load_state_dict")


class GlobalStreams:
    """Saves and restores the process-wide generators of Python, NumPy and torch."""

    def state_dict(self) -> dict[str, Any]:
        numpy = to_stored(np.random.get_state(legacy=False))
        state = {"python": random.getstate(), "numpy": numpy, "torch": torch.get_rng_state()}
        return state | ({"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(checked_random_state(from_stored(state["numpy"])))
        torch.set_rng_state(state["torch"].cpu())
        if "cuda" in state and torch.cuda.is_initialized():
            torch.cuda.set_rng_state(state["cuda"].cpu())


def can_save_gym(env: gymnasium.Env) -> bool:
    """Whether the state of a Gymnasium environment, and of all its wrappers, can be saved."""
    return all(offers_state(layer) or _state_attributes(layer) for layer in _stateful_layers(env))


def save_gym(env: gymnasium.Env) -> dict[str, Any]:
    """The state of a Gymnasium environment and its wrappers, in the middle of an episode."""
    layers = [
        layer.state_dict()
        if offers_state(layer)
        else {name: getattr(layer, name) for name in _state_attributes(layer)}
        for layer in _stateful_layers(env)
    ]
    return {"layers": layers, "random": env.np_random.bit_generator.state}


def load_gym(env: gymnasium.Env, saved: dict[str, Any]) -> None:
    for layer, state in zip(_stateful_layers(env), saved["layers"], strict=True):
        if offers_state(layer):
            layer.load_state_dict(state)
        else:
            vars(layer).update({name: state[name] for name in _state_attributes(layer)})
    env.np_random.bit_generator.state = checked_random_state(saved["random"])


def checked_random_state(state: dict[str, Any]) -> Any:
    """Refuse a generator's state whose position is out of range, which NumPy does not check."""
    positions = (state["state"].get("pos", 0), state.get("buffer_pos", 0))
    if not all(0 <= position <= 624 for position in positions):
        raise _damaged()
    return state


def _stateful_layers(env: Any) -> Iterator[Any]:
    """An environment and its wrappers, outermost first, without those known to have no state."""
    if type(env) not in _STATELESS:
        yield env
    if isinstance(env, gymnasium.Wrapper):
        yield from _stateful_layers(env.env)


def _state_attributes(layer: object) -> tuple[str, ...]:
    """The attributes that hold the state of one of Gymnasium's own classes, if they are known."""
    return _ATTRIBUTES.get(f"{type(layer).__module__}.{type(layer).__name__}", ())
