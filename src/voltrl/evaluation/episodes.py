"""Playing whole episodes."""

import math
import random
from collections.abc import Sequence

import torch
from tensordict import TensorDict

from voltrl.acting.actor import Actor, make_collector
from voltrl.acting.episodes import EpisodeTally
from voltrl.acting.machine import one_torch_thread
from voltrl.envs.contract import make_env
from voltrl.policies.policy import Policy
from voltrl.settings import EnvSettings, EvalSettings

_STEPS_BETWEEN_COUNTS = 16


class Evaluator:
    """Holds one environment per seed. Each call of `play` starts new episodes in them."""

    def __init__(self, env: EnvSettings, seeds: Sequence[int], settings: EvalSettings) -> None:
        self.env = make_env(env, seeds)
        cap = settings.max_episode_steps
        self.env.time_limit = min(self.env.time_limit or cap, cap)
        self._settings = settings
        self._seeds = random.Random(seeds[0])

    @one_torch_thread()
    def play(self, policy: Policy, episodes: int) -> TensorDict:
        """The figures of that many episodes; see `EpisodeTally.add`.

        Each environment's share is fixed beforehand. Keeping the first episodes to end would
        favour short ones.
        """
        envs = self.env.num_envs
        owed = [len(range(index, episodes, envs)) for index in range(envs)]
        actor = Actor(policy, self.env, self._seeds.getrandbits(63), self._settings.deterministic)
        collector = make_collector(self.env, actor, _STEPS_BETWEEN_COUNTS)
        tally = EpisodeTally(self.env.layout)
        kept = []
        while any(owed):
            sources, ended = tally.add(collector.rollout())
            wanted = []
            for index in sources.tolist():
                wanted.append(owed[index] > 0)
                owed[index] -= wanted[-1]
            if any(wanted):
                kept.append(ended[torch.tensor(wanted)])
        collector.shutdown(close_env=False)
        figures: TensorDict = torch.cat(kept)
        figures["cut_short"] = (figures["length"] >= self._settings.max_episode_steps).double()
        return figures

    def close(self) -> None:
        self.env.close()


def env_count(episodes: int, at_most: int) -> int:
    """The fewest environments that play the episodes in as few rounds as `at_most` would."""
    return math.ceil(episodes / math.ceil(episodes / at_most))
