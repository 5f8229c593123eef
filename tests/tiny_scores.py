"""Environments whose true scores are known."""

import multiprocessing
import os
import random
import time
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

from voltrl.envs.adapters.common import single_agent_outcome, single_agent_view
from voltrl.envs.contract import BatchedEnv
from voltrl.envs.env_spec import AGENTS, AgentGroup, EnvSpec
from voltrl.settings import EnvSettings

SEEN = np.ones(1, np.float32)
SHARED = np.random.default_rng(0)


class Noise(gymnasium.Env):
    """One step, which pays `mean` on average whatever is done."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, mean=0.0, spread=3.0):
        self.mean, self.spread = mean, spread

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return SEEN, {}

    def step(self, action):
        return SEEN, self.np_random.normal(self.mean, self.spread), True, False, {}


class Lottery(Noise):
    """Says something only when it pays 1."""

    def __init__(self, chance=0.2, flag=True):
        self.chance, self.flag = chance, flag

    def step(self, action):
        won = self.np_random.random() < self.chance
        return SEEN, float(won), True, False, {"won": self.flag, "prize": 7} if won else {}


class GlobalDraws(Noise):
    """Draws from all three global streams, also as it is made."""

    def __init__(self):
        self.time = 0 * self.draw()

    def draw(self):
        return (random.random() + np.random.rand() + float(torch.rand(()))) / 3

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return SEEN * self.draw(), {}

    def step(self, action):
        self.time += 1
        return SEEN * self.draw(), action * self.draw(), self.time == 5, False, {}

    def state_dict(self):
        return {"time": self.time}

    def load_state_dict(self, state):
        self.time = state["time"]


class SharedDraws(GlobalDraws):
    def draw(self):
        return SHARED.random()


class HigherWins(ParallelEnv):
    possible_agents = ("a", "b")
    seen, choices = Box(0, 1, (1,)), Discrete(5)

    def observation_space(self, agent):
        return self.seen

    def action_space(self, agent):
        return self.choices

    def each(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self.each(SEEN * random.random()), self.each({})

    def step(self, actions):
        lead, self.agents = float(np.sign(int(actions["a"]) - int(actions["b"]))), []
        rewards = {"a": lead, "b": -lead}
        return self.each(SEEN), rewards, self.each(True), self.each(False), self.each({})


class Numbered(BatchedEnv):
    """A fixed list of eleven episodes, each of which pays its number."""

    distinct_episodes = 11

    def __init__(self, settings, seeds):
        super().__init__(EnvSpec({AGENTS: AgentGroup(Box(0, 1, (1,)), Discrete(2))}), len(seeds))
        self._seeds, self._now = np.array(seeds), np.array(seeds)
        self.rewind(len(seeds))

    def rewind(self, total_envs):
        self._next, self._stride = self._seeds.copy(), total_envs

    def observe(self):
        return single_agent_view(Box(0, 1, (1,)), np.ones((self.num_envs, 1), "f"), self.num_envs)

    def step_envs(self, actions):
        ended = np.ones(self.num_envs, bool)
        return single_agent_outcome(self._now % 11, ended, ~ended)

    def reset_envs(self, which):
        which = which.numpy()
        self._now[which] = self._next[which]
        self._next[which] += self._stride


class NumberedSettings(EnvSettings):
    adapter = "tiny_scores.Numbered"


class Dial(Noise):
    """Pays its action, so a greedy score tells which weights played.

    With a `gate`, it makes a worker wait until that file exists. A `fuse` is a file that the first
    worker to find it removes, and dies of.
    """

    action_space = Box(-1, 1, (1,))

    def __init__(self, gate=None, fuse=None):
        self.gate, self.fuse = gate, fuse

    def step(self, action):
        if multiprocessing.parent_process():
            while self.gate and not Path(self.gate).exists():
                time.sleep(0.01)
            if self.fuse and Path(self.fuse).exists():
                Path(self.fuse).unlink()
                os._exit(1)
        return SEEN, float(action[0]), True, False, {}
