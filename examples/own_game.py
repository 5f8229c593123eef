"""A PettingZoo environment. It needs the `pettingzoo` extra."""

import numpy as np
import pettingzoo
from gymnasium.spaces import Discrete


class Agree(pettingzoo.ParallelEnv):
    """Both players see a coin, and are paid if both name its side."""

    possible_agents = ("left", "right")

    def observation_space(self, agent):
        return Discrete(2)

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.agents, self.coin = list(self.possible_agents), int(self.random.integers(2))
        return self.for_both(self.coin), self.for_both({})

    def step(self, actions):
        self.agents, won = [], set(actions.values()) == {self.coin}
        return tuple(map(self.for_both, (self.coin, float(won), True, False, {})))

    def for_both(self, value):
        return dict.fromkeys(self.possible_agents, value)
