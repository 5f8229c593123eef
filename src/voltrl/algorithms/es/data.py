"""The episodes of a population, for evolution strategies."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from tensordict import TensorDict

from voltrl.algorithms.es import collector
from voltrl.algorithms.es.collector import EpisodeResult, PopulationCollector, PopulationRollout
from voltrl.algorithms.es.population import Time
from voltrl.algorithms.es.settings import ESSettings
from voltrl.data.base import Acting
from voltrl.data.env import EnvDataModule
from voltrl.envs.seeds import Purpose
from voltrl.objectives.ranks import gather
from voltrl.settings import SetupError

_ENVS_FOR_RANDOM_PLAY = 4


class ResultBatch(NamedTuple):
    perturbed: list[EpisodeResult]
    """The results of an antithetic pair are next to each other."""
    evaluations: list[EpisodeResult]
    dropped: int
    """How many results were too old, or lost their antithetic partner with a failed worker."""


class ResultQueue:
    """Hands out results in the order in which their episodes began.

    In the order in which they end, a long episode would be older than the rest, and so count for
    less or be dropped. Here its batch and its age are settled before its length is known.
    """

    def __init__(self) -> None:
        self._results: list[EpisodeResult] = []
        self._horizon: Time = (0, 0)

    def add(self, results: Iterable[EpisodeResult], horizon: Time) -> None:
        """Add results. Every perturbation that began before `horizon` must now have been added."""
        self._results, self._horizon = sorted([*self._results, *results]), horizon

    def take(self, size: int, oldest_version: int, mirrored: bool) -> ResultBatch | None:
        """The next batch with `size` perturbations of that version or later, if it is complete."""
        ready = [result for result in self._results if result.began < self._horizon]
        siblings = Counter(result.seed for result in ready)
        perturbations, evaluations, dropped = [], [], 0
        for place, result in enumerate(ready):
            if not result.sign:
                evaluations.append(result)
            elif result.version < oldest_version or siblings[result.seed] < 1 + mirrored:
                dropped += 1
            else:
                perturbations.append(result)
            if len(perturbations) == size:
                del self._results[: place + 1]
                return ResultBatch(perturbations, evaluations, dropped)
        return None

    def state_dict(self) -> dict[str, Any]:
        return {"results": [tuple(result) for result in self._results], "horizon": self._horizon}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.add((EpisodeResult(*fields) for fields in state["results"]), state["horizon"])


@dataclass
class PopulationBatch:
    """One rollout for each worker of each rank."""

    of_all_ranks: list[PopulationRollout]
    queue: ResultQueue
    """The queue, which already holds these rollouts' results. It is the same on all ranks."""
    env_steps: int
    """This rank's steps. `episodes` holds this rank's episodes."""
    episodes: dict[str, np.ndarray]


class PopulationDataModule(EnvDataModule[PopulationBatch]):
    """Each batch holds one rollout's results, which may be enough for several updates or none.

    Unless the search is synchronous, no worker waits for another on its rank.

    It takes the arguments of `RolloutDataModule`, but here `workers="auto"` may take every core.
    """

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self._queue, self._batches = ResultQueue(), 0
        self._held: dict[int, list[EpisodeResult]] = defaultdict(list)
        """For each asynchronous worker, the results that wait for one of its earlier episodes."""

    def random_states(self, count: int) -> dict[str, TensorDict]:
        """Up to `count` states of random play for each group, the same on all ranks."""
        seeds = self.new_seeds(Purpose.TRAINING, min(self.env.num_envs, _ENVS_FOR_RANDOM_PLAY))
        return gather(collector.states_of_random_play(self.env, seeds, count))[0]

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "queue": self._queue.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # A population that starts anew has another clock, and will never finish these batches.
        if self.why_not_exact() is None:
            self._queue.load_state_dict(state_dict["queue"])

    def max_auto_workers(self) -> int:
        return self.cores

    def attach(self, acting: Acting) -> None:
        if not isinstance(acting.algo, ESSettings):
            raise SetupError("PopulationDataModule is for voltrl.ES. Use RolloutDataModule.")
        if self.make_collector is not None:
            raise SetupError(
                "ES gives each environment weights of its own, which a TorchRL collector of one "
                "policy cannot do. Leave out collector=."
            )
        self._algo = acting.algo
        super().attach(acting)

    def collector_factory(self, worker: int, rollouts: int) -> Callable[..., PopulationCollector]:
        each = max(self.workers, 1)
        quota = len(range(self.rank * each + worker, self._algo.draws, self.ranks * each))
        clock = rollouts * self.rollout.steps
        return partial(PopulationCollector, settings=self._algo, quota=quota, clock=clock)

    def next_batch(self) -> PopulationBatch:
        self._batches += 1
        # One worker has nobody to wait for.
        if self.workers > 1 and not self._algo.synchronous:
            own = [self._released(*each) for each in self.collect_by_worker(asynchronous=True)]
        else:
            own = self.collect()
        everyone = [report for reports in gather(own) for report in reports]
        results = (result for report in everyone for result in report.results)
        self._queue.add(results, min(report.horizon for report in everyone))
        names = {"return", *(name for report in everyone for name in report.episodes)}
        episodes = {n: np.hstack([report.episodes.get(n, []) for report in own]) for n in names}
        return PopulationBatch(everyone, self._queue, sum(part.env_steps for part in own), episodes)

    def _released(self, worker: int, report: PopulationRollout) -> PopulationRollout:
        """The report with only the results whose earlier episodes have all ended.

        Asynchronous workers share no clock, so those results are stamped with the batch's number.
        """
        results = [*self._held[worker], *report.results]
        self._held[worker] = [each for each in results if each.began >= report.horizon]
        ready = (each for each in results if each.began < report.horizon)
        stamped = [each._replace(began=(self._batches, each.version)) for each in ready]
        return replace(report, results=stamped, horizon=(self._batches + 1, 0))
