"""A rank's share of the evaluations that are made during a run."""

import math
from typing import TYPE_CHECKING, Any

from tensordict import TensorDict

from voltrl.collectors.workers.pool import WorkerPool
from voltrl.envs.calls import EnvCall
from voltrl.envs.seeds import Purpose, env_seeds
from voltrl.evaluation.episodes import Evaluator, Place, WorkerEvaluator, env_count
from voltrl.evaluation.streams import own_streams

if TYPE_CHECKING:
    from voltrl.data.base import EnvDataModule

_REGULAR = 0


class Evaluations:
    """Makes its environments when they are first needed, and keeps them."""

    def __init__(self, data: "EnvDataModule") -> None:
        self._data = data
        self._evaluators: dict[int, Evaluator | WorkerEvaluator] = {}
        """The regular one, and those with test seeds by their numbers of environments."""
        self._test_seeds_used = 0
        self._latest_play = (0, 0)
        """The run's steps then, and how many plays there have been at those steps."""

    def env_count(self, episodes: int) -> int:
        return env_count(math.ceil(episodes / self._data.ranks), self._data.env.num_envs)

    def play(
        self,
        episodes: int,
        calls: list[EnvCall],
        workers: WorkerPool | None,
        place: Place,
        on_test_seeds: bool,
    ) -> TensorDict:
        """This rank's share of that many episodes."""
        data, count = self._data, self.env_count(episodes)
        kind, steps = count if on_test_seeds else _REGULAR, data.learner.progress.env_steps
        self._latest_play = (steps, 1 + self._latest_play[1] * (self._latest_play[0] == steps))
        with own_streams(data.seed % 2**32, data.rank, *self._latest_play):
            if kind not in self._evaluators:
                seeds = self._test_seeds(count) if on_test_seeds else self._regular_seeds()
                self._evaluators[kind] = self._make(seeds, workers)
            # Rounded up, so that the ranks have equal shares.
            episodes = math.ceil(episodes / data.ranks) * data.ranks
            return self._evaluators[kind].play(data.learner.policy, episodes, calls, place)

    def state_dict(self) -> dict[str, Any] | None:
        regular = self._evaluators.get(_REGULAR)
        return regular.state_dict() if isinstance(regular, Evaluator) else None

    def load_state_dict(self, state: dict[str, Any] | None, calls: list[EnvCall]) -> None:
        if state and len(state["seeds"]) == self.env_count(self._data.evaluation.episodes):
            with own_streams():
                regular = self._evaluators[_REGULAR] = self._make(state["seeds"], None)
                assert isinstance(regular, Evaluator)
                regular.load_state_dict(state, calls)

    def forget(self) -> None:
        self._evaluators = {}

    def close(self) -> None:
        for evaluator in self._evaluators.values():
            # Workers close their own.
            if isinstance(evaluator, Evaluator):
                evaluator.close()
        self.forget()

    def _regular_seeds(self) -> list[int]:
        data = self._data
        purpose = Purpose.TEST if data.trainer and data.trainer.testing else Purpose.VALIDATION
        return data.new_seeds(purpose, self.env_count(data.evaluation.episodes))

    def _test_seeds(self, count: int) -> list[int]:
        """They count down from 0, since `voltrl eval` counts up."""
        data = self._data
        self._test_seeds_used += count * data.ranks
        return env_seeds(data.seed, Purpose.TEST, data.rank * count - self._test_seeds_used, count)

    def _make(self, seeds: list[int], workers: WorkerPool | None) -> Evaluator | WorkerEvaluator:
        data = self._data
        among = (len(seeds) * data.ranks, len(seeds) * data.rank)
        arguments = (data.pinned_env, seeds, data.evaluation, *among)
        if workers is None:
            return Evaluator(*arguments, learner=data.learner_device)
        return WorkerEvaluator(workers, *arguments)
