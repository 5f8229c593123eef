"""Any name will do for an agent or a key."""

import gymnasium
import numpy as np
import pettingzoo
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from harness import learn

import voltrl

NAMES = (
    *("device", "device_", "shape", "dtype", "space", "next", "done", "terminated", "truncated"),
    *("state", "shared", "metrics", "observation", "action", "reward", "log_prob", "finite"),
    *("collector", "_reset", "batch_size", "keys", "weight", "a/weight", "a.b", "a/b", "a", ""),
    *("group_0_0", "agents", "reset_rnn", "active_mask", "é 1", 1, "1", (1, 2)),
)
SETTINGS = {"env.num_envs": 2, "rollout.steps": 8, "eval.episodes": 2, "workers": 0}
REPLAY = {"replay.warmup": 4, "replay.batch_size": 4, "replay.updates_per_step": 0.05}

pytestmark = pytest.mark.slow


class Keyed(gymnasium.Env):
    observation_space = Dict([(name, Box(n, n + 1, (1,))) for n, name in enumerate(NAMES)])
    action_space = Dict([(name, Box(n, n + 0.5, (1,))) for n, name in enumerate(NAMES)])

    def reset(self, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        return self.observation_space.sample(), 1.0, False, True, dict.fromkeys(NAMES, 1.0)


class Named(pettingzoo.ParallelEnv):
    """Each agent has spaces of its own, and so is a group. The nth is paid n."""

    metadata, possible_agents = {}, NAMES

    def observation_space(self, agent):
        return Discrete(1)

    def action_space(self, agent):
        return Discrete(1 + NAMES.index(agent))

    def reset(self, seed=None, options=None):
        self.agents = list(NAMES)
        return dict.fromkeys(NAMES, 0), {name: {} for name in NAMES}

    def step(self, actions):
        paid = {name: float(n) for n, name in enumerate(NAMES)}
        seen, terminated, truncated, infos = (dict.fromkeys(NAMES, x) for x in (0, False, True, {}))
        return seen, paid, terminated, truncated, infos


@pytest.mark.parametrize(("algo", "own"), [("ppo", {}), ("sac", REPLAY)])
def test_keys(algo, own):
    run = learn(Keyed, 16, algo=algo, settings=SETTINGS | own)
    action, _ = voltrl.load(run.dir).predict(Keyed.observation_space.sample())
    assert action in Keyed.action_space


@pytest.mark.parametrize(("algo", "own"), [("ppo", {"algo.epochs": 1}), ("dqn", REPLAY)])
def test_agents(algo, own):
    run = learn(Named, 16, algo=algo, settings=SETTINGS | own | {"policy.hidden": [4]})
    assert run.score == np.mean(range(len(NAMES)))
    assert len(run.policy.networks) == len(NAMES)
