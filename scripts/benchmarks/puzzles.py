"""Small environments that need a memory, or a choice among items."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete, Sequence
from gymnasium.wrappers import TransformObservation


class ShortestJob(gymnasium.Env):
    """Pays 1 for picking the shortest of up to `most` jobs. A length is the first number."""

    def __init__(self, fewest: int = 2, most: int = 20, options: int = 40) -> None:
        self._fewest, self._most = fewest, most
        self.observation_space = Sequence(Box(0, 1, (3,)), stack=True)
        self.action_space = Discrete(options)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        count = self.np_random.integers(self._fewest, self._most + 1)
        self._jobs = self.np_random.random((count, 3), np.float32)
        return self._jobs, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        return self._jobs, float(action == self._jobs[:, 0].argmin()), True, False, {}


def pendulum_without_velocity() -> gymnasium.Env:
    return _showing("Pendulum-v1", [0, 1])


def cartpole_without_velocities() -> gymnasium.Env:
    return _showing("CartPole-v1", [0, 2])


def _showing(name: str, kept: list[int]) -> gymnasium.Env:
    env: Any = gymnasium.make(name)
    space = Box(env.observation_space.low[kept], env.observation_space.high[kept])
    return TransformObservation(env, lambda seen: seen[kept], space)
