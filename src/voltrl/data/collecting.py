"""What the DataModules that collect share: their workers, and how far those run ahead."""

import logging
import math
import time
from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from statistics import fmean
from typing import Any, Generic, Literal, cast

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_only

from voltrl.acting.pool import pool_for
from voltrl.acting.processes import Processes
from voltrl.acting.station import Source, SourceMaker
from voltrl.acting.workers import Workers
from voltrl.data.base import Batch, Batches, EnvDataModule
from voltrl.data.ranks import gather
from voltrl.envs.contract import env_blame, env_needs
from voltrl.envs.layout import Group
from voltrl.envs.seeds import Purpose, env_seeds
from voltrl.envs.sizes import rollout_bytes
from voltrl.evaluation.episodes import Evaluator, env_count
from voltrl.evaluation.on_workers import WorkerEvaluator
from voltrl.policies.policy import Policy
from voltrl.settings import EnvSettings, EvalSettings, RolloutSettings, SetupError, WorkerSettings
from voltrl.settings.memory import Blame, Need, Place, blame, require_memory

# With fewer, a worker spends its time on the fixed cost of a step and not on its environments.
_ENVS_PER_AUTO_WORKER = 8
# What a worker does not share with the process that it was forked from.
_BYTES_PER_WORKER = 15 * 10**6

BackendName = Literal["process", "ray"]

_log = logging.getLogger(__name__)


class CollectingDataModule(EnvDataModule, Generic[Batch]):
    """An epoch is the rollouts between two evaluations.

    Args:
        env: the environment.
        rollout: the size of a rollout, and how far workers may run ahead.
        eval: how often and how to evaluate.
        workers: processes per rank that collect while the learner learns. With 0 the learner
            collects by itself between updates; `auto` fits them to the cores.
        seed: of the environments and of the actions sampled in them.
        backend: whether workers are processes on this machine, or actors of Ray.
        worker: when a worker is replaced, and which Ray to use.
    """

    def __init__(
        self,
        env: EnvSettings,
        rollout: RolloutSettings | None = None,
        eval: EvalSettings | None = None,
        workers: int | Literal["auto"] = "auto",
        seed: int = 0,
        backend: BackendName = "process",
        worker: WorkerSettings | None = None,
    ) -> None:
        super().__init__(env, eval, seed)
        if workers != "auto" and not 0 <= workers <= env.num_envs:
            raise SetupError(
                f"workers={workers} cannot share env.num_envs={env.num_envs} environments. "
                f"Set workers between 0 and {env.num_envs}, or raise env.num_envs."
            )
        self.rollout = rollout or RolloutSettings()
        self.worker = worker or WorkerSettings()
        if backend == "ray" and workers == 0:
            raise SetupError("backend=ray is where workers run. Set workers=auto, or a number.")
        if backend != "ray" and self.worker.ray_address is not None:
            raise SetupError("worker.ray_address is for Ray's workers. Add backend=ray.")
        self._workers_asked, self._backend_name = workers, backend
        self._source: Source | Workers | None = None
        self._pool = pool_for(env)
        self._saved: list[dict[str, Any]] = []
        """Each rank's own state, from a checkpoint."""
        self._seeds: list[int] = []
        self._started: set[int] = set()
        self._spare_seeds_before = self._replacements = 0

    @cached_property
    def workers(self) -> int:
        if self._workers_asked != "auto":
            return self._workers_asked
        fitting = self._workers_that_fit() if self.cores > 1 or self._backend_name == "ray" else 0
        if self.worker.ray_address is not None:
            fitting = max(1, self._backend.cores // self._ranks)
        return min(fitting, math.ceil(self.env.num_envs / _ENVS_PER_AUTO_WORKER))

    @property
    def busy_cores(self) -> int:
        here = isinstance(self._source, Workers) and self.worker.ray_address is None
        return cast(Workers, self._source).busy if here else 0

    @property
    def collectors(self) -> tuple[int, Place]:
        """The least environments of each process that collects on this machine, and its kind."""
        if self.worker.ray_address is not None:
            return 0, "worker"
        return self.env.num_envs // max(self.workers, 1), "worker" if self.workers else "learner"

    def setup(self, stage: str) -> None:
        # So that too many episodes are refused now, and not after an epoch.
        env_count(self._evaluation_episodes, self.env.num_envs)
        if stage == "fit":
            self.require_memory(self.rollout_need())

    def rollout_need(self) -> Need:
        envs, place = self.collectors
        size = rollout_bytes(self.layout, envs, self.rollout.steps)
        return Need(size, self._rollout_blame, place)

    def acting_need(self, per_env: int, suspects: Blame) -> Need:
        envs, place = self.collectors
        suspects = suspects | blame("env.", self.env, "num_envs")
        return Need(envs * per_env, suspects, "device" if place == "learner" else place)

    def batch_decisions(self, group: Group) -> tuple[int, Blame]:
        """The fewest of a group's that the learner takes at a time, and the settings behind it."""
        everyone_acts = not (group.takes_turns or group.sides)
        each = group.agents if everyone_acts else int(len(self.layout.groups) == 1)
        return each * self.env.num_envs * self.rollout.steps, self._rollout_blame

    def require_memory(self, *needs: Need) -> None:
        """Refuse these needs unless they fit beside the environments and the workers."""
        assert self.trainer is not None
        device = self.trainer.strategy.root_device
        workers = self.workers if self.worker.ray_address is None else 0
        require_memory(
            *needs,
            *env_needs(self.env, *self.collectors),
            Need(_BYTES_PER_WORKER, {f"workers={workers:,}": workers}, "worker"),
            ranks=self.trainer.num_devices,
            workers=workers,
            gpu=_free_on_gpu(device) if device.type == "cuda" else None,
        )

    def train_dataloader(self) -> Batches[Batch]:
        # Not in `setup`: a checkpoint is loaded between that and this.
        if self._source is None:
            self._start()
        steps_per_rollout = self.rollout.steps * self.env.num_envs * self._ranks
        return Batches(self._next, math.ceil(self.evaluation.every_steps / steps_per_rollout))

    def state_dict(self) -> dict[str, Any]:
        own = {
            "source": None
            if isinstance(self._source, Workers | None)
            else self._source.state_dict(),
            "seeds": self._seeds,
            "evaluator": self._evaluator_state(),
            "spare_seeds": self._spare_seeds_before + self._replacements * self._ranks,
        }
        # Lightning keeps only the first rank's state, so that one carries everyone's.
        pool = self._pool and self._pool.state_dict()
        return {**super().state_dict(), "ranks": gather(own), "pool": pool}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._saved = state_dict["ranks"]
        self._spare_seeds_before = max(own["spare_seeds"] for own in self._saved)
        if self._pool:
            self._pool.load_state_dict(state_dict["pool"])

    def close(self) -> None:
        if self._source is not None:
            self._source.close()
            self._source = None
        vars(self).pop("_backend", None)
        super().close()

    @abstractmethod
    def _workers_that_fit(self) -> int: ...

    @abstractmethod
    def _kind(self, worker: int, rollouts: int) -> Callable[..., Source]:
        """What takes the first six arguments of `Sampler`, for a worker that starts so late."""

    @abstractmethod
    def _next(self) -> Batch: ...

    def _acting(self) -> tuple[Policy, int]:
        """The policy that collects, which is always the same object, and its present version."""
        return self._learner.policy, self._learner.version

    @property
    def _rollout_blame(self) -> Blame:
        return env_blame(self.env, "num_envs") | blame("rollout.", self.rollout, "steps")

    @cached_property
    def _backend(self) -> Any:
        if self._backend_name == "process":
            return Processes()
        from voltrl.acting.cluster import Cluster

        return Cluster(self.worker.ray_address, self.cores)

    def _why_not_exact(self) -> str | None:
        """Why the environments of a continued run cannot go on where they were."""
        if len(self._saved) != self._ranks:
            return "the number of ranks has changed"
        if self.workers:
            return "workers do not save theirs"
        if self._saved[self._rank]["source"] is None:
            return "their state could not be saved"
        return None

    def _start(self) -> None:
        state, self._seeds = None, self._new_seeds(Purpose.TRAINING, self.env.num_envs)
        if self._saved and (reason := self._why_not_exact()):
            rank_zero_only(_log.warning)("Environments start new episodes, since %s.", reason)
        elif self._saved:
            own = self._saved[self._rank]
            state, self._seeds = own["source"], own["seeds"]
            # First, since making environments may draw on the random streams that `state` restores.
            self._restore_evaluator(own["evaluator"])
        self._saved, self._started = [], set()
        policy, _ = self._acting()
        if self.workers:
            self._source = Workers(
                self._backend, self.workers, policy, self._recipe, self.worker, self.hurry
            )
        else:
            self._source = self._recipe(0, 0, state)(policy)
            # So that a state that cannot be stored is refused now, and not at the first checkpoint.
            self._source.state_dict()

    def _recipe(self, worker: int, rollouts: int, state: Any = None) -> SourceMaker:
        seeds, count = self._seeds, self.env.num_envs
        if worker in self._started:
            # Counted down from 0, since the other ranks keep no tally of this.
            block = self._spare_seeds_before + self._replacements * self._ranks + self._rank
            seeds = env_seeds(self.seed, Purpose.TRAINING, -(block + 1) * count, count)
            self._replacements += 1
        self._started.add(worker)
        share = np.array_split(seeds, max(self.workers, 1))[worker].tolist()
        pool = self._pool and self._pool.state_dict()
        kind = self._kind(worker, rollouts)
        return partial(kind, self.env, share, self.rollout.steps, state=state, pool=pool)

    def _make_evaluator(self, seeds: list[int]) -> Evaluator | WorkerEvaluator:
        if isinstance(self._source, Workers):
            return WorkerEvaluator(
                self._source, self.env, seeds, self.evaluation, len(seeds) * self._ranks
            )
        return super()._make_evaluator(seeds)

    def _collect(self) -> list[Any]:
        """What one rollout gives, worker by worker."""
        assert self._source is not None
        policy, version = self._acting()
        if self._pool:
            self._pool.offer(policy, version)
        began = time.perf_counter()
        if not isinstance(self._source, Workers):
            part = self._source.collect(version)
            self.seconds["acting"] = time.perf_counter() - began
            return [part]
        # Ordering before waiting lets a worker go from one rollout straight into the next.
        while self._source.outstanding <= self.rollout.max_lag:
            self._source.order(version)
        parts = self._source.receive()
        acting = fmean(part.seconds for part in parts)
        self.seconds = {"acting": acting, "waiting": time.perf_counter() - began}
        return parts


def _free_on_gpu(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
