"""Small environments that need a memory, a choice among items, or hindsight."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Sequence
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


class FlipBits(gymnasium.Env):
    """Flip one bit at a time, until all match the goal's (arXiv:1707.01495). A step costs 1."""

    def __init__(self, bits: int = 30) -> None:
        self.observation_space = Dict(
            achieved_goal=MultiBinary(bits), desired_goal=MultiBinary(bits)
        )
        self.action_space, self._bits = Discrete(bits), bits

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._state, self._goal = self.np_random.integers(2, size=(2, self._bits), dtype=np.int8)
        self._steps = 0
        return self._shown(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self._state[action] ^= 1
        self._steps += 1
        reward = float(self.compute_reward(self._state, self._goal, {}))
        is_late = self._steps >= self._bits
        return self._shown(), reward, reward == 0, is_late, {"is_success": reward == 0}

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> np.ndarray:
        return (achieved == desired).all(-1) - 1.0

    def _shown(self) -> dict[str, np.ndarray]:
        return {"achieved_goal": self._state.copy(), "desired_goal": self._goal.copy()}


def fetch_reward(achieved: np.ndarray, desired: np.ndarray, info: Any) -> np.ndarray:
    """The reward of Gymnasium-Robotics's Fetch tasks, which EnvPool does not offer."""
    return (np.linalg.norm(achieved - desired, axis=-1) <= 0.05) - 1.0


def parking_reward(achieved: np.ndarray, desired: np.ndarray, info: Any) -> np.ndarray:
    """Likewise, that of HighwayEnv's parking."""
    return -np.sqrt(np.abs(achieved - desired) @ np.array([1, 0.3, 0, 0, 0.02, 0.02]))


class _Succeeding(gymnasium.Wrapper):
    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        observation, reward, terminated, truncated, _ = self.env.step(action)
        return observation, reward, terminated, truncated, {"is_success": bool(terminated)}


def mountain_car() -> gymnasium.Env:
    """It pays only at the flag, and each push costs a little."""
    return _Succeeding(gymnasium.make("MountainCarContinuous-v0"))


def swing(observation: np.ndarray, mask: None) -> list[float]:
    """A rule for that car: push the way it is going."""
    return [0.8 if observation[1] > 0 else -0.8]
