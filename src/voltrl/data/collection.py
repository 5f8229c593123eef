"""One rank's running collectors: one in the learner's process, or a pool of workers."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import numpy as np

from voltrl.collectors.rollouts import Collector
from voltrl.collectors.workers.pool import WorkerPool
from voltrl.collectors.workers.worker import CollectorFactory
from voltrl.data.seeds import SeedSupply
from voltrl.envs.curriculum import EnvCall
from voltrl.envs.making import SingleInstance
from voltrl.evaluation.episodes import own_streams
from voltrl.policies.policy import Policy

Recipe = Callable[[int, int, list[int], Any], CollectorFactory]
"""From a worker's number, the rollouts so far, its seeds and any saved state, to its factory."""


class Collection:
    """Gives each collector its seeds, and starts it again when its environments were taken away.

    Args:
        recipe: says how to make each collector.
        policy: the policy that acts.
        seeds: one for each of this rank's training environments.
        supply: gives other seeds to a collector that replaces an earlier one.
        workers: how many workers share the environments.
        instance: the environment's only instance, if it can have no other.
    """

    collector: Collector | WorkerPool

    def __init__(
        self,
        recipe: Recipe,
        policy: Policy,
        seeds: list[int],
        supply: SeedSupply,
        workers: int,
        instance: SingleInstance | None,
    ) -> None:
        self._recipe, self._policy, self.seeds, self._supply = recipe, policy, seeds, supply
        self._workers, self._instance = workers, instance
        self._started: set[int] = set()
        self._loan = self._rollouts = 0
        self.was_cut_off = False
        """Whether an evaluation has cut training's episodes off, by borrowing the only instance."""

    @property
    def pool(self) -> WorkerPool | None:
        return self.collector if isinstance(self.collector, WorkerPool) else None

    def shares(self, seeds: list[int]) -> list[list[int]]:
        """The seeds, divided among the workers."""
        return [share.tolist() for share in np.array_split(seeds, max(self._workers, 1))]

    def factory(self, worker: int, rollouts: int, state: Any = None) -> CollectorFactory:
        """What makes a worker's collector. A replacement must not repeat the first's episodes."""
        seeds = self._supply.spare(len(self.seeds)) if worker in self._started else self.seeds
        self._started.add(worker)
        return self._recipe(worker, rollouts, self.shares(seeds)[worker], state)

    def start_here(self, state: Any = None) -> Collector:
        """Start a collector in the learner's process."""
        self.collector = self.factory(0, self._rollouts, state)(self._policy)
        self._loan = self._instance.loans if self._instance else 0
        return self.collector

    def collect(
        self, version: int, max_lag: int, asynchronous: bool
    ) -> tuple[list[tuple[int, Any]], dict[str, float]]:
        """A rollout's parts with their workers' numbers, and the seconds of acting and waiting."""
        began = time.perf_counter()
        if isinstance(self.collector, WorkerPool):
            parts = self.collector.collect(version, max_lag, asynchronous)
            acting = fmean(part.seconds for _, part in parts)
            return parts, {"acting": acting, "waiting": time.perf_counter() - began}
        collector = self.start_here() if self._is_lent else self.collector
        self._rollouts += 1
        part = collector.collect(version)
        return [(0, part)], {"acting": time.perf_counter() - began, "waiting": 0.0}

    def send(self, call: EnvCall) -> bool:
        """Pass a curriculum's call on, and return whether there were environments to take it."""
        if isinstance(self.collector, WorkerPool):
            self.collector.apply(call)
        elif not self._is_lent:
            self.collector.apply([call])
        return not self._is_lent

    @contextmanager
    def lending(self) -> Iterator[None]:
        """Lend the only instance to an evaluation, and then restore its state if it has any."""
        had_it = not self._is_lent
        state = self._local_state() if had_it else None
        yield
        if had_it and (state or not self._rollouts):
            # Training goes on as if nothing had come between, and so takes no spare seeds.
            self._started.clear()
            with own_streams():
                self.start_here(state)
        elif had_it:
            self.was_cut_off = True

    def state_dict(self) -> dict[str, Any] | None:
        """The collector's state, or None if a run could not continue exactly from it."""
        # Training and evaluation each know only a part of a single instance's history.
        return None if self._instance else self._local_state()

    def _local_state(self) -> dict[str, Any] | None:
        return self.collector.state_dict() if isinstance(self.collector, Collector) else None

    @property
    def _is_lent(self) -> bool:
        return self._instance is not None and self._instance.loans != self._loan
