"""A simulator of tensors with a legged robot's sizes. It is so cheap that the trainer is timed."""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

JOINTS, EPISODE_STEPS = 12, 250


class Joints(VectorEnv):
    """Each joint is to follow a target of its own. It resets within the step, as Isaac Lab does."""

    def __init__(self, num_envs: int = 4096, device: str = "cpu") -> None:
        self.num_envs, self.device = num_envs, device
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = Box(-np.inf, np.inf, (4 * JOINTS,))
        self.single_action_space = Box(-1, 1, (JOINTS,))
        self._generator = torch.Generator(device)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._generator.manual_seed(seed)
        self._state = self._new_state()
        # So that the episodes end at different steps, as a robot's do.
        self.ages = torch.arange(self.num_envs, device=self.device) % EPISODE_STEPS
        return self._state, {}

    def step(self, actions: Any) -> Any:
        angle, speed, target, _ = self._state.chunk(4, 1)
        push = actions.clamp(-1, 1)
        speed = 0.8 * speed + 0.2 * (push - angle)
        angle = angle + 0.2 * speed
        reward = (-4 * (angle - target).square().mean(1)).exp()
        self.ages = self.ages + 1
        late = self.ages >= EPISODE_STEPS
        self.ages = self.ages.masked_fill(late, 0)
        moved = torch.cat([angle, speed, target, push], 1)
        self._state = self._new_state().where(late[:, None], moved)
        return self._state, reward, torch.zeros_like(late), late, {}

    def _new_state(self) -> Tensor:
        state = torch.empty(self.num_envs, 4 * JOINTS, device=self.device)
        return state.uniform_(-0.7, 0.7, generator=self._generator)
