"""A rank's share of the evaluations that are made during a run."""

import math
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from tensordict import TensorDict

from voltrl.collectors.workers.pool import WorkerPool
from voltrl.envs.calls import EnvCall
from voltrl.envs.seeds import Purpose
from voltrl.evaluation.episodes import Evaluator, WorkerEvaluator, env_count

if TYPE_CHECKING:
    from voltrl.data.base import EnvDataModule


class Evaluations:
    """Makes its environments when they are first needed, and keeps them."""

    def __init__(self, data: "EnvDataModule") -> None:
        self._data = data
        self._evaluator: Evaluator | WorkerEvaluator | None = None

    @property
    def episodes(self) -> int:
        # Rounded up, so that no rank is left without an episode.
        return math.ceil(self._data.evaluation.episodes / self._data.ranks)

    def env_count(self) -> int:
        return env_count(self.episodes, self._data.env.num_envs)

    def play(self, calls: list[EnvCall], workers: WorkerPool | None) -> TensorDict:
        data = self._data
        if self._evaluator is None:
            purpose = Purpose.TEST if data.trainer and data.trainer.testing else Purpose.VALIDATION
            arguments = self._arguments(data.new_seeds(purpose, self.env_count()))
            self._evaluator = (
                self._here(arguments) if workers is None else WorkerEvaluator(workers, *arguments)
            )
        return self._evaluator.play(data.learner.policy, self.episodes, calls)

    def state_dict(self) -> dict[str, Any] | None:
        state = self._evaluator.state_dict() if isinstance(self._evaluator, Evaluator) else None
        return state and state | {"settings": asdict(self._data.evaluation)}

    def load_state_dict(self, state: dict[str, Any] | None, calls: list[EnvCall]) -> None:
        if state and state["settings"] == asdict(self._data.evaluation):
            self._evaluator = self._here(self._arguments(state["seeds"]))
            self._evaluator.load_state_dict(state, calls)

    def forget(self) -> None:
        self._evaluator = None

    def close(self) -> None:
        # Workers close their own.
        if isinstance(self._evaluator, Evaluator):
            self._evaluator.close()
        self.forget()

    def _here(self, arguments: tuple[Any, list[int], Any, int]) -> Evaluator:
        return Evaluator(*arguments, learner=self._data.learner_device)

    def _arguments(self, seeds: list[int]) -> tuple[Any, list[int], Any, int]:
        data = self._data
        return data.env, seeds, data.evaluation, len(seeds) * data.ranks
