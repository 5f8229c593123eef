"""Saving a Gymnasium environment in mid-episode, wrappers and all."""

from collections.abc import Iterator
from typing import Any

import gymnasium
from gymnasium import wrappers

from voltrl.envs.saving import offers_state

_STATELESS = (
    *(wrappers.OrderEnforcing, wrappers.PassiveEnvChecker, wrappers.FlattenObservation),
    *(wrappers.ClipAction, wrappers.RescaleAction, wrappers.ClipReward),
)
# Gymnasium has no interface for this, so these are the attributes that change in an episode.
_ATTRIBUTES = {
    "gymnasium.wrappers.common.TimeLimit": ("_elapsed_steps",),
    "gymnasium.envs.classic_control.cartpole.CartPoleEnv": ("state",),
    "gymnasium.envs.classic_control.acrobot.AcrobotEnv": ("state",),
    "gymnasium.envs.classic_control.pendulum.PendulumEnv": ("state",),
    "gymnasium.envs.classic_control.mountain_car.MountainCarEnv": ("state",),
}


def can_save(env: gymnasium.Env) -> bool:
    return all(offers_state(layer) or _attributes(layer) for layer in _layers(env))


def save(env: gymnasium.Env) -> dict[str, Any]:
    layers = [
        layer.state_dict()
        if offers_state(layer)
        else {name: getattr(layer, name) for name in _attributes(layer)}
        for layer in _layers(env)
    ]
    return {"layers": layers, "random": env.np_random.bit_generator.state}


def load(env: gymnasium.Env, saved: dict[str, Any]) -> None:
    for layer, state in zip(_layers(env), saved["layers"], strict=True):
        if offers_state(layer):
            layer.load_state_dict(state)
        else:
            vars(layer).update(state)
    env.np_random.bit_generator.state = saved["random"]


def _layers(env: Any) -> Iterator[Any]:
    """Those that may have a state, from the outermost wrapper inwards."""
    if type(env) not in _STATELESS:
        yield env
    if isinstance(env, gymnasium.Wrapper):
        yield from _layers(env.env)


def _attributes(layer: object) -> tuple[str, ...]:
    return _ATTRIBUTES.get(f"{type(layer).__module__}.{type(layer).__name__}", ())
