"""A whole batch of gridworlds, stepped as tensors."""

import torch
from gymnasium.spaces import Discrete, MultiDiscrete

import voltrl

MOVES = torch.tensor([[-1, 0], [0, 1], [1, 0], [0, -1]])
ARROWS = "^>v<"


class Gridworld(voltrl.BatchedEnv):
    """The agent sees its row and column. Each step costs 1, until it stands in the middle."""

    def __init__(self, settings, seeds):
        walker = voltrl.AgentGroup(MultiDiscrete([settings.size] * 2), Discrete(len(MOVES)))
        spec = voltrl.EnvSpec({"agents": walker}, metrics=("success",))
        super().__init__(spec, len(seeds), settings.max_episode_steps)
        self.size, self.random = settings.size, torch.Generator().manual_seed(seeds[0])
        self.cells = self.random_cells()

    def random_cells(self):
        return torch.randint(self.size, (self.num_envs, 1, 2), generator=self.random)

    def observe(self):
        return {"agents": {"observation": self.cells}}

    def step_envs(self, actions):
        self.cells = (self.cells + MOVES[actions["agents"]]).clamp(0, self.size - 1)
        done = (self.cells[:, 0] == self.size // 2).all(1)
        reward = torch.full((self.num_envs, 1), -1.0)
        return {"done": done, "metrics": {"success": done.float()}, "agents": {"reward": reward}}

    def reset_envs(self, which):
        self.cells = torch.where(which[:, None, None], self.random_cells(), self.cells)

    # Optional. With these two, a run that is continued under workers=0 equals the unbroken one.
    def save_simulation(self):
        return {"cells": self.cells, "random": self.random.get_state()}

    def load_simulation(self, saved):
        self.cells = saved["cells"]
        self.random.set_state(saved["random"])
