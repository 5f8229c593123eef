"""Environments for the tests of comparing, diagnosing and tuning."""

import os

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv
from tiny_users import Cue


class Windfall(gymnasium.Env):
    """Begins with a windfall of any size. Action 1 then pays `bonus`, and action 0 wastes a step.

    Each step draws a number, so a player's actions shift what one stream would give later episodes.
    """

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, bonus=1.0):
        self.bonus = bonus

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.windfall = 0, self.np_random.integers(1000)
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        reward = self.windfall * (self.time == 1) + self.bonus * action
        return np.float32([self.np_random.random()]), reward, action == 1, self.time == 3, {}


class Harvest(Cue):
    """Each right answer is paid, times `pay`, only at the end of 40 steps."""

    def step(self, action):
        self.grown = (self.time > 0) * getattr(self, "grown", 0) + self.answer(action)
        self.time, self.bit = self.time + 1, int(self.np_random.integers(2))
        return self.see(), self.pay * self.grown * (self.time == 40), self.time == 40, False, {}


class Stale(Cue):
    def see(self):
        self.first = self.bit if self.time == 0 else self.first
        return np.float32([self.first])


class Fragile(Cue):
    """Fails in the way that its argument names."""

    def __init__(self, fault="none"):
        super().__init__()
        self.fault = fault

    def answer(self, action):
        if self.fault == "crash":
            os._exit(3)
        return np.nan if self.fault == "nan" else super().answer(action)


class Roshambo(ParallelEnv):
    """Rock, paper and scissors, once. With a `home` advantage, the first agent wins the draws."""

    possible_agents = ("left", "right")

    def __init__(self, home=False):
        self.home = home

    def observation_space(self, agent):
        return Discrete(1)

    def action_space(self, agent):
        return Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self.both(0), self.both({})

    def step(self, actions):
        self.agents, won = [], (int(self.home), 1, -1)[(actions["left"] - actions["right"]) % 3]
        rewards = {"left": won, "right": -won}
        return self.both(0), rewards, self.both(True), self.both(False), self.both({})

    def both(self, value):
        return dict.fromkeys(self.possible_agents, value)


def act(observation, mask):
    return 1
