"""Fresh rollouts for on-policy algorithms."""

from collections.abc import Callable
from functools import partial

from voltrl.acting.sampler import Rollout, Sampler, join
from voltrl.data.collecting import CollectingDataModule


class RolloutDataModule(CollectingDataModule[Rollout]):
    """Each batch is one rollout of all this rank's environments."""

    teacher: str | None = None

    def _workers_that_fit(self) -> int:
        # One more than half, so that a core is not left idle whenever the learner is waiting.
        return self.cores // 2 + 1

    def _kind(self, worker: int, rollouts: int) -> Callable[..., Sampler]:
        return partial(Sampler, teacher=self.teacher)

    def _next(self) -> Rollout:
        return join(self._collect())
