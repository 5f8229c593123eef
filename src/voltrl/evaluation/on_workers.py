"""Evaluating in the worker processes, which would otherwise stand idle meanwhile."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from tensordict import TensorDict

from voltrl.acting.workers import Workers
from voltrl.evaluation.episodes import Evaluator, episodes_of_each
from voltrl.policies.policy import Policy
from voltrl.settings import EnvSettings, EvalSettings


class WorkerEvaluator:
    """An `Evaluator` whose environments are shared out among workers, who also close them."""

    def __init__(
        self,
        workers: Workers,
        env: EnvSettings,
        seeds: Sequence[int],
        settings: EvalSettings,
        total_envs: int,
    ) -> None:
        self._workers, self._envs = workers, len(seeds)
        count = min(workers.count, len(seeds))
        self._recipes = [(env, seeds[index::count], settings, total_envs) for index in range(count)]

    def play(self, policy: Policy, episodes: int) -> TensorDict:
        owed, count = episodes_of_each(episodes, self._envs), len(self._recipes)
        shares = [(recipe, sum(owed[index::count])) for index, recipe in enumerate(self._recipes)]
        return torch.cat(self._workers.ask(_play, policy, shares))


def _play(policy: Policy, kept: dict[str, Any], recipe: tuple, episodes: int) -> Iterator[Any]:
    if "evaluator" not in kept:
        kept["evaluator"] = Evaluator(*recipe)
    return kept["evaluator"].playing(policy, episodes)
