"""The episodes of a population, for evolution strategies."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from tensordict import TensorDict

from voltrl.acting.probing import Prober, Report
from voltrl.acting.states import states_of_random_play
from voltrl.data.collecting import CollectingDataModule
from voltrl.data.ranks import gather
from voltrl.data.results import ResultQueue
from voltrl.envs.seeds import Purpose
from voltrl.settings import ESSettings, SetupError

_ENVS_FOR_RANDOM_PLAY = 4


@dataclass
class Reports:
    """One rollout of every worker."""

    of_all_ranks: list[Report]
    queue: ResultQueue
    """It already has their results, and is the same on all ranks."""
    env_steps: int
    """This rank's, as the episodes are."""
    episodes: dict[str, np.ndarray]


class PopulationDataModule(CollectingDataModule[Reports]):
    """Each batch is what one rollout came to, which may be several updates or none.

    It takes the arguments of `RolloutDataModule`, but here `workers="auto"` may take every core.
    """

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self._queue = ResultQueue()

    def random_states(self, count: int) -> dict[str, TensorDict]:
        """Up to that many for each group, the same on all ranks."""
        seeds = self._new_seeds(Purpose.TRAINING, min(self.env.num_envs, _ENVS_FOR_RANDOM_PLAY))
        return gather(states_of_random_play(self.env, seeds, count))[0]

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        return batch

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "queue": self._queue.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # A population that starts anew has another clock, and will never finish these batches.
        if self._why_not_exact() is None:
            self._queue.load_state_dict(state_dict["queue"])

    def _workers_that_fit(self) -> int:
        return self.cores

    def _kind(self, worker: int, rollouts: int) -> Callable[..., Prober]:
        settings = getattr(self._learner, "algo", None)
        if not isinstance(settings, ESSettings):
            raise SetupError("PopulationDataModule is for voltrl.ES. Use RolloutDataModule.")
        each = max(self.workers, 1)
        quota = len(range(self._rank * each + worker, settings.draws, self._ranks * each))
        return partial(Prober, settings=settings, quota=quota, clock=rollouts * self.rollout.steps)

    def _next(self) -> Reports:
        own: list[Report] = self._collect()
        everyone = [report for reports in gather(own) for report in reports]
        results = (result for report in everyone for result in report.results)
        self._queue.add(results, min(report.horizon for report in everyone))
        names = {"return", *(name for report in everyone for name in report.episodes)}
        episodes = {n: np.hstack([report.episodes.get(n, []) for report in own]) for n in names}
        return Reports(everyone, self._queue, sum(report.env_steps for report in own), episodes)
