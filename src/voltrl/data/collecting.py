"""What the DataModules that collect share: their workers, and how far those run ahead."""

import math
from abc import abstractmethod
from typing import Any, Generic, Literal

from lightning.pytorch.utilities import rank_zero_info

from voltrl.acting.workers import Source, SourceMaker, Workers
from voltrl.data.base import Batch, Batches, EnvDataModule
from voltrl.data.ranks import gather
from voltrl.envs.seeds import Purpose
from voltrl.evaluation.episodes import Evaluator
from voltrl.evaluation.on_workers import WorkerEvaluator
from voltrl.policies.policy import Policy
from voltrl.settings import EnvSettings, EvalSettings, RolloutSettings, SetupError

# With fewer, a worker spends its time on the fixed cost of a step and not on its environments.
_ENVS_PER_AUTO_WORKER = 8


class CollectingDataModule(EnvDataModule, Generic[Batch]):
    """An epoch is the rollouts between two evaluations.

    Args:
        env: the environment.
        rollout: the size of a rollout, and how far workers may run ahead.
        eval: how often and how to evaluate.
        workers: processes per rank that collect while the learner learns. With 0 the learner
            collects by itself between updates; `auto` fits them to the cores.
        seed: of the environments and of the actions sampled in them.
    """

    def __init__(
        self,
        env: EnvSettings,
        rollout: RolloutSettings | None = None,
        eval: EvalSettings | None = None,
        workers: int | Literal["auto"] = "auto",
        seed: int = 0,
    ) -> None:
        super().__init__(env, eval, seed)
        if workers != "auto" and not 0 <= workers <= env.num_envs:
            raise SetupError(
                f"workers={workers} cannot share env.num_envs={env.num_envs} environments. "
                f"Set workers between 0 and {env.num_envs}, or raise env.num_envs."
            )
        self.rollout = rollout or RolloutSettings()
        self._workers_asked = workers
        self._source: Source | Workers | None = None
        self._saved_samplers: list[dict[str, Any] | None] = []

    @property
    def workers(self) -> int:
        if self._workers_asked != "auto":
            return self._workers_asked
        fitting = self._workers_that_fit() if self.cores > 1 else 0
        return min(fitting, math.ceil(self.env.num_envs / _ENVS_PER_AUTO_WORKER))

    @property
    def busy_cores(self) -> int:
        return self._source.busy if isinstance(self._source, Workers) else 0

    def train_dataloader(self) -> Batches[Batch]:
        # Not in `setup`: a checkpoint is loaded between that and this.
        if self._source is None:
            self._source = self._start()
        steps_per_rollout = self.rollout.steps * self.env.num_envs * self._ranks
        return Batches(self._next, math.ceil(self.evaluation.every_steps / steps_per_rollout))

    def state_dict(self) -> dict[str, Any]:
        # Lightning keeps only the first rank's state, so that one carries everyone's.
        own = None if isinstance(self._source, Workers | None) else self._source.state_dict()
        return {**super().state_dict(), "samplers": gather(own)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._saved_samplers = state_dict["samplers"]

    def close(self) -> None:
        if self._source is not None:
            self._source.close()
            self._source = None
        super().close()

    @abstractmethod
    def _workers_that_fit(self) -> int: ...

    @abstractmethod
    def _maker(self, worker: int) -> SourceMaker: ...

    @abstractmethod
    def _next(self) -> Batch: ...

    def _acting(self) -> tuple[Policy, int]:
        """The policy that collects, which is always the same object, and its present version."""
        return self._learner.policy, self._learner.version

    def _saved_sampler(self) -> dict[str, Any] | None:
        saved = self._saved_samplers
        return saved[self._rank] if len(saved) == self._ranks and not self.workers else None

    def _start(self) -> Source | Workers:
        state = self._saved_sampler()
        if self._saved_samplers and state is None:
            rank_zero_info("The environments' state was not saved, so they start new episodes.")
        self._saved_samplers = []
        seeds = self._new_seeds(Purpose.TRAINING, self.env.num_envs)
        recipe = (self.env, seeds, self.rollout.steps, self._acting()[0])
        if self.workers:
            return Workers(*recipe, [self._maker(worker) for worker in range(self.workers)])
        return self._maker(0)(*recipe, state)

    def _make_evaluator(self, seeds: list[int]) -> Evaluator | WorkerEvaluator:
        if isinstance(self._source, Workers):
            return WorkerEvaluator(
                self._source, self.env, seeds, self.evaluation, len(seeds) * self._ranks
            )
        return super()._make_evaluator(seeds)

    def _collect(self) -> list[Any]:
        """What one rollout gives, worker by worker."""
        assert self._source is not None
        _, version = self._acting()
        if not isinstance(self._source, Workers):
            return [self._source.collect(version)]
        # Ordering before waiting lets a worker go from one rollout straight into the next.
        while self._source.outstanding <= self.rollout.max_lag:
            self._source.order(version)
        return self._source.receive()
