"""The DataModule that serves each rollout as it was collected, and decides who acts in it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from voltrl.collectors.rollouts import Collector, Rollout, RolloutCollector, join
from voltrl.collectors.workers.inference import InferencePool
from voltrl.collectors.workers.pool import WorkerPool
from voltrl.collectors.workers.stepper import SteppingCollector
from voltrl.data.env import EnvDataModule
from voltrl.policies.policy import is_large
from voltrl.utils.devices import CPU


class RolloutDataModule(EnvDataModule[Rollout]):
    """Each batch is one rollout of all this rank's environments."""

    @property
    def batches_inference(self) -> bool:
        # A subclass's own collector may act in a way of its own.
        own = type(self).collector_factory is not RolloutDataModule.collector_factory
        if own or self.make_collector or self.teacher is not None or self._on_ray:
            return False
        if self.worker.inference != "auto" or self.learner_device == CPU:
            return self.worker.inference == "learner"
        # A small network acts in a worker in less time than the way to a GPU and back takes.
        return is_large(self.env_spec, self.acting.policy_settings)

    def collector_factory(self, worker: int, rollouts: int) -> Callable[..., Collector]:
        if self.workers and self.batches_inference:
            return SteppingCollector
        return partial(
            RolloutCollector,
            teacher=self.teacher and self._pinned(self.teacher),
            noise_correlation=self.acting.noise_correlation,
            collector=self.make_collector,
        )

    def next_batch(self) -> Rollout:
        return join(self.collect())

    def _make_pool(self, seeds: list[list[int]], *arguments: Any) -> WorkerPool:
        if not self.batches_inference:
            return WorkerPool(*arguments)
        return InferencePool(
            *arguments,
            seeds=seeds,
            steps=self.rollout.steps,
            has_opponents=getattr(self.env, "opponents", ["self"]) != ["self"],
            noise_correlation=self.acting.noise_correlation,
        )
