"""Playing whole episodes."""

import math
import random
from collections.abc import Sequence

import torch
from tensordict import TensorDict

from voltrl.acting.actor import Actor, make_collector
from voltrl.acting.episodes import EpisodeTally
from voltrl.acting.machine import one_torch_thread
from voltrl.envs.contract import BatchedEnv, make_env
from voltrl.policies.policy import Policy
from voltrl.settings import EnvSettings, EvalSettings

_STEPS_BETWEEN_COUNTS = 16


class Evaluator:
    """Holds one environment per seed, for each of the settings' `evaluations`.

    Each call of `play` starts new episodes in them.
    """

    def __init__(self, env: EnvSettings, seeds: Sequence[int], settings: EvalSettings) -> None:
        self._envs = [make_env(variant, seeds) for variant in env.evaluations()]
        cap = settings.max_episode_steps
        for made in self._envs:
            made.serve_critic(central=False)
            made.time_limit = min(made.time_limit or cap, cap)
        self.layout = self._envs[0].layout
        self._settings = settings
        self._seeds = random.Random(seeds[0])

    @one_torch_thread()
    def play(self, policy: Policy, episodes: int) -> TensorDict:
        """The figures of that many episodes; see `EpisodeTally.add`."""
        figures, *others = (self._play(env, policy, episodes) for env in self._envs)
        for other in others:
            figures.update(other.exclude(*figures.keys()))
        figures["cut_short"] = (figures["length"] >= self._settings.max_episode_steps).double()
        return figures

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _play(self, env: BatchedEnv, policy: Policy, episodes: int) -> TensorDict:
        # Each environment's share is fixed beforehand. The first to end would be the short ones.
        owed = [len(range(index, episodes, env.num_envs)) for index in range(env.num_envs)]
        actor = Actor(policy, env, self._seeds.getrandbits(63), self._settings.deterministic)
        collector = make_collector(env, actor, _STEPS_BETWEEN_COUNTS)
        tally = EpisodeTally(env.layout)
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
        return torch.cat(kept)


def env_count(episodes: int, at_most: int) -> int:
    """The fewest environments that play the episodes in as few rounds as `at_most` would."""
    return math.ceil(episodes / math.ceil(episodes / at_most))
