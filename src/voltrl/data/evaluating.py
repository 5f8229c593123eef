"""A rank's share of the evaluations that are made during a run."""

import math
from typing import Any, cast

import torch
from tensordict import TensorDict

from voltrl.collectors.workers.pool import RunningJob, WorkerPool
from voltrl.data.base import Acting
from voltrl.data.seeds import SeedSupply
from voltrl.envs.curriculum import EnvCall
from voltrl.envs.seeds import Purpose
from voltrl.evaluation.episodes import Evaluator, Place, WorkerEvaluator, env_count, own_streams
from voltrl.settings import EnvSettings, EvalSettings

_REGULAR = 0


class Evaluations:
    """Makes evaluation's environments when they are first needed, and keeps them.

    Args:
        env, settings: what to play, and how.
        seeds: this rank's supply.
        purpose: which of its seeds the regular evaluations play.
        device: the learner's device.
    """

    def __init__(
        self,
        env: EnvSettings,
        settings: EvalSettings,
        seeds: SeedSupply,
        purpose: Purpose,
        device: torch.device,
    ) -> None:
        self._env, self._settings, self._seeds = env, settings, seeds
        self._purpose, self._device = purpose, device
        # Counted now, so that too many episodes are refused before the first epoch.
        self._regular_envs = self._env_count(settings.episodes)
        self._evaluators: dict[int, Evaluator | WorkerEvaluator] = {}
        """The regular evaluator, and one on test seeds for each number of environments."""
        self._played_at, self._plays = 0, 0
        """The run's steps at the latest play, and how many plays were made at those steps."""

    def play(
        self,
        acting: Acting,
        episodes: int,
        calls: list[EnvCall],
        place: Place,
        on_test_seeds: bool,
        workers: WorkerPool | None,
    ) -> TensorDict:
        """The metrics of this rank's share of so many episodes."""
        steps = acting.progress.env_steps
        self._plays = self._plays + 1 if steps == self._played_at else 1
        self._played_at = steps
        # The count of plays is not saved, so a final score on test seeds must not depend on it.
        with own_streams(
            self._seeds.seed % 2**32, self._seeds.rank, steps, 0 if on_test_seeds else self._plays
        ):
            test_envs = self._env_count(episodes) if on_test_seeds else _REGULAR
            evaluator = self._evaluator(test_envs, workers)
            # Rounded up, so that the ranks have equal shares.
            episodes = math.ceil(episodes / self._seeds.ranks) * self._seeds.ranks
            return evaluator.play(acting.policy, episodes, calls, place)

    def begin(self, acting: Acting, calls: list[EnvCall], workers: WorkerPool) -> RunningJob:
        """Start a regular evaluation in the workers, and do not wait for it."""
        evaluator = cast(WorkerEvaluator, self._evaluator(_REGULAR, workers))
        return evaluator.begin(acting.policy, self._settings.episodes, calls, Place(), False)

    def state_dict(self) -> dict[str, Any] | None:
        regular = self._evaluators.get(_REGULAR)
        return regular.state_dict() if isinstance(regular, Evaluator) else None

    def load_state_dict(self, state: dict[str, Any] | None, calls: list[EnvCall]) -> None:
        if state and len(state["seeds"]) == self._regular_envs:
            with own_streams():
                regular = self._evaluators[_REGULAR] = self._make(state["seeds"], None)
                assert isinstance(regular, Evaluator)
                regular.load_state_dict(state, calls)

    def forget(self) -> None:
        """Drop the evaluators without closing their environment, which training has taken back."""
        self._evaluators = {}

    def close(self) -> None:
        for evaluator in self._evaluators.values():
            # Workers close their own environments.
            if isinstance(evaluator, Evaluator):
                evaluator.close()
        self.forget()

    def _env_count(self, episodes: int) -> int:
        return env_count(math.ceil(episodes / self._seeds.ranks), self._env.num_envs)

    def _evaluator(self, test_envs: int, workers: WorkerPool | None) -> Evaluator | WorkerEvaluator:
        if test_envs not in self._evaluators:
            if test_envs == _REGULAR:
                seeds = self._seeds.take(self._purpose, self._regular_envs)
            else:
                seeds = self._seeds.fresh_test(test_envs)
            self._evaluators[test_envs] = self._make(seeds, workers)
        return self._evaluators[test_envs]

    def _make(self, seeds: list[int], workers: WorkerPool | None) -> Evaluator | WorkerEvaluator:
        among = (len(seeds) * self._seeds.ranks, len(seeds) * self._seeds.rank)
        arguments = (self._env, seeds, self._settings, *among)
        if workers is None:
            return Evaluator(*arguments, learner=self._device)
        return WorkerEvaluator(workers, *arguments)
