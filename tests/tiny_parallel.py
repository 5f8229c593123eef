"""PettingZoo environments whose right answers are known. Their ids are `tiny_parallel:<class>`."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv
from tiny_envs import vector


class Tiny(ParallelEnv):
    """`play` gives each agent that was there its (reward, terminated, truncated)."""

    possible_agents = ("a", "b")

    def observation_space(self, agent):
        return spaces.Box(-np.inf, np.inf, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.t, self.agents = 0, list(self.possible_agents)
        self.bits = self.random.integers(2, size=2)
        return {a: self.observe(a) for a in self.agents}, {a: self.info(a) for a in self.agents}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        assert all(self.action_space(agent).contains(actions[agent]) for agent in actions)
        self.t += 1
        results = self.play(actions)
        self.agents = [agent for agent, (_, *ends) in results.items() if not any(ends)]
        return (
            {agent: self.observe(agent) for agent in results},
            *({agent: own[part] for agent, own in results.items()} for part in range(3)),
            {agent: self.info(agent) for agent in results},
        )

    def observe(self, agent):
        return vector(self.t)

    def info(self, agent):
        return {}


class Leaver(Tiny):
    """`a` leaves after one step with 1, and shows nonsense. `b` stays for three and then gets 8."""

    def play(self, actions):
        results = {"a": (1.0, True, False), "b": (8.0 * (self.t == 3), self.t == 3, False)}
        return {agent: results[agent] for agent in self.agents}

    def observe(self, agent):
        return vector(1e6 if agent == "a" and self.t else self.t)


class Latecomer(Tiny):
    """`b` joins after the first step. Each is paid 1 per step taken, and time is up after 3."""

    def reset(self, seed=None, options=None):
        observations, infos = super().reset(seed)
        self.agents = ["a"]
        return {"a": observations["a"]}, {"a": infos["a"]}

    def play(self, actions):
        return {agent: (float(agent in actions), False, self.t == 3) for agent in "ab"}


class MaskedLatecomer(Latecomer):
    def action_space(self, agent):
        return spaces.Discrete(3 if agent == "b" else 2)

    def info(self, agent):
        return {"action_mask": [0, 0, 1]} if agent == "b" else {}


class Alternating(Tiny):
    """Allows action 0 at even steps and action 1 at odd ones, until time is up after 5."""

    possible_agents = ("a",)

    def observe(self, agent):
        return vector(self.t)

    def info(self, agent):
        return {"action_mask": np.arange(2) == self.t % 2}

    def play(self, actions):
        return {"a": (0, False, self.t == 5)}


class Misshapen(Leaver):
    def observe(self, agent):
        return vector(1, 2, 3)


class Swap(Tiny):
    """Each agent sees a bit of its own, and is paid the other's."""

    def observe(self, agent):
        return vector(self.bits["ab".index(agent)])

    def play(self, actions):
        return {"a": (self.bits[1], True, False), "b": (self.bits[0], True, False)}


class Secret(Swap):
    """Only the state shows the bits."""

    state_space = spaces.Box(0, 1, (2,))

    def observe(self, agent):
        return vector(0)

    def state(self):
        return vector(*self.bits)


class SecretPush(Secret):
    def action_space(self, agent):
        return spaces.Box(-1, 1, (1,))


class Unlike(Tiny):
    """A speaker must repeat a bit, and two movers must go to it. One mask of each usual kind."""

    possible_agents = ("speaker_0", "mover_0", "chooser_0", "mover_1")

    def observation_space(self, agent):
        if agent == "speaker_0":
            return spaces.Dict(observation=spaces.Discrete(2), action_mask=spaces.MultiBinary(3))
        return super().observation_space(agent)

    def action_space(self, agent):
        return spaces.Box(-1, 2, (1,)) if agent.startswith("mover") else spaces.Discrete(3)

    def observe(self, agent):
        if agent == "speaker_0":
            return {"observation": self.bits[0], "action_mask": np.array([1, 1, 0], np.int8)}
        return vector(self.bits[0])

    def info(self, agent):
        return {"action_mask": np.arange(3) == self.bits[1]} if agent == "chooser_0" else {}

    def play(self, actions):
        assert actions["speaker_0"] != 2
        assert actions["chooser_0"] == self.bits[1]
        misses = {agent: np.abs(action - self.bits[0]).sum() for agent, action in actions.items()}
        return {agent: (-miss, True, False) for agent, miss in (misses | {"chooser_0": 0}).items()}


class Savable(Leaver):
    def observe(self, agent):
        return vector(self.t + self.random.normal())

    def state_dict(self):
        return {"t": self.t, "agents": self.agents, "random": self.random.bit_generator.state}

    def load_state_dict(self, state):
        self.t, self.agents = state["t"], state["agents"]
        self.random.bit_generator.state = state["random"]
