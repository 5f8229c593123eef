"""Letting any kind of player act in a batch of environments.

A player is a `Policy`, "random", an object with `predict`, or a function of an observation and its
mask.
"""

import inspect
from typing import Any

import numpy as np
from tensordict import TensorDict

from voltrl.collectors.opponents import function_player
from voltrl.envs.contract import BatchedEnv
from voltrl.policies.actor import Actor, Player
from voltrl.policies.policy import Policy
from voltrl.settings import SetupError

RANDOM = "random"


def is_player(given: Any) -> bool:
    is_random = isinstance(given, str) and given == RANDOM
    return is_random or hasattr(given, "predict") or callable(given)


def seated(player: Any, env: BatchedEnv, seed: int, deterministic: bool) -> Player:
    """What acts for the player in these environments. Random play draws on torch's own stream."""
    if isinstance(player, Policy):
        player.env_spec.require_compatible(env.env_spec)
        return Actor(player, env, seed, deterministic)
    if isinstance(player, str):
        return env.rand_action
    if hasattr(player, "predict"):
        return _Predicting(player, env, deterministic)
    try:
        inspect.signature(player).bind(None, None)
    except TypeError as error:
        raise SetupError(
            "A player's function is called as choose(observation, mask). Give it both arguments."
        ) from error
    return function_player(lambda observation, mask, _: player(observation, mask), env)


class _Predicting:
    """Calls `predict` as Stable-Baselines3 defines it, with those keywords that it takes."""

    def __init__(self, model: Any, env: BatchedEnv, deterministic: bool) -> None:
        self._model, self._deterministic = model, deterministic
        self._taken = inspect.signature(model.predict).parameters
        self._states: dict[tuple[Any, ...], Any] = {}
        """The memory of each agent, by its group, environment and number."""
        self._groups, self._player = env.env_spec.groups, function_player(self._choose, env)

    def __call__(self, step: TensorDict) -> TensorDict:
        for name in self._groups:
            for agent in step[name, "reset_rnn"].nonzero().tolist():
                self._states.pop((name, *agent), None)
        return self._player(step)

    def _choose(self, observation: Any, mask: np.ndarray | None, agent: tuple[Any, ...]) -> Any:
        options = {"deterministic": self._deterministic, "action_masks": mask}
        options |= {"state": self._states.get(agent)}
        options |= {"episode_start": np.array([agent not in self._states])}
        found = self._model.predict(
            observation, **{k: options[k] for k in options.keys() & self._taken}
        )
        # A model that takes no state may still return Stable-Baselines3's pair.
        has_state = isinstance(found, tuple) and len(found) == 2
        has_state = has_state and ("state" in self._taken or found[1] is None)
        action, self._states[agent] = found if has_state else (found, None)
        return action
