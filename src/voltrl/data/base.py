"""What every DataModule shares: its environments, their seeds, its workers and its evaluation."""

import logging
import math
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import cached_property, partial
from statistics import fmean
from threading import Event
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, cast

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.utilities import rank_zero_only
from tensordict import TensorDict

from voltrl._compat import KeepsReleasedNames
from voltrl.collectors.machine import usable_cores
from voltrl.collectors.opponents import pool_for, snapshot
from voltrl.collectors.rollouts import Collector, Rollout, RolloutCollector, join
from voltrl.collectors.workers.pool import WorkerPool
from voltrl.collectors.workers.processes import Processes
from voltrl.collectors.workers.shipping import Shipped
from voltrl.collectors.workers.worker import CollectorFactory
from voltrl.data.probing import Probe, probe
from voltrl.envs.calls import CallLog, EnvCall
from voltrl.envs.detecting import as_env_settings
from voltrl.envs.env_spec import AgentGroup, EnvSpec, rollout_bytes
from voltrl.envs.instances import SingleInstance, kept_instance
from voltrl.envs.making import env_blame, env_needs, make_env
from voltrl.envs.seeds import Purpose, env_seeds
from voltrl.evaluation.episodes import Evaluator, WorkerEvaluator, env_count
from voltrl.objectives.ranks import gather
from voltrl.policies.policy import Policy
from voltrl.settings import (
    EnvSettings,
    EvalSettings,
    RolloutSettings,
    SetupError,
    WorkerSettings,
)
from voltrl.settings.defaults import texts
from voltrl.settings.envs import settings_to_plain
from voltrl.settings.games import GameSettings
from voltrl.settings.memory import Blame, Need, Place, blame, require_memory

# With fewer, a worker spends its time on the fixed cost of a step and not on its environments.
_ENVS_PER_AUTO_WORKER = 8
# What a worker does not share with the process that it was forked from.
_BYTES_PER_WORKER = 15 * 10**6
Batch = TypeVar("Batch")
if TYPE_CHECKING:
    Environment = Any
else:
    # The command line builds this argument from its annotation.
    Environment = EnvSettings
_log = logging.getLogger(__name__)


class Batches(Generic[Batch]):
    """Makes each batch when it is asked for.

    It has a length because Lightning reads one batch ahead from an iterable without one, which
    would silently make on-policy data an update old.
    """

    def __init__(self, make: Callable[[], Batch], length: int) -> None:
        self._make, self._length = make, length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Batch]:
        return (self._make() for _ in range(self._length))


class EnvDataModule(LightningDataModule, KeepsReleasedNames, Generic[Batch]):
    """The base of the DataModules. A Lightning epoch is the rollouts between two evaluations.

    Args:
        env: the environment's settings, or whatever else `voltrl.train` takes.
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
        env: Environment,
        rollout: RolloutSettings | None = None,
        eval: EvalSettings | None = None,
        workers: int | Literal["auto"] = "auto",
        seed: int = 0,
        backend: Literal["process", "ray"] = "process",
        worker: WorkerSettings | None = None,
    ) -> None:
        super().__init__()
        env = as_env_settings(env)
        if workers != "auto" and not 0 <= workers <= env.num_envs:
            raise SetupError(
                f"workers={workers} cannot share env.num_envs={env.num_envs} environments. "
                f"Set workers between 0 and {env.num_envs}, or raise env.num_envs."
            )
        self.env, self.seed, self.evaluation = env, seed, eval or EvalSettings()
        self.rollout, self.worker = rollout or RolloutSettings(), worker or WorkerSettings()
        if backend == "ray" and workers == 0:
            raise SetupError("backend=ray is where workers run. Set workers=auto, or a number.")
        if backend != "ray" and self.worker.ray_address is not None:
            raise SetupError("worker.ray_address is for Ray's workers. Add backend=ray.")
        self.seconds = {"acting": 0.0, "waiting": 0.0}
        """Of the latest batch: how long it took to collect, and the learner stood idle for it."""
        self.stop_requested = Event()
        """Set it when the run is about to be stopped, and workers are no longer waited long for."""
        self._seeds_used = {purpose.name: 0 for purpose in Purpose}
        self._evaluator: Evaluator | WorkerEvaluator | None = None
        self._workers_asked, self._backend_name = workers, backend
        self._collector: Collector | WorkerPool | None = None
        self._pool = pool_for(env)
        self._saved: list[dict[str, Any]] = []
        """Each rank's own state, from a checkpoint."""
        self._seeds: list[int] = []
        self._started: set[int] = set()
        self._spare_seeds_before = self._replacements = 0
        self._calls = CallLog()
        self._instance: SingleInstance | None = None
        self._loan = self._rollouts = 0

    @abstractmethod
    def collector_factory(self, worker: int, rollouts: int) -> Callable[..., Collector]:
        """What makes the `Collector` of a worker that starts after so many rollouts."""

    @abstractmethod
    def next_batch(self) -> Batch:
        """What `training_step` is given, made from what `collect` gives."""

    def max_auto_workers(self) -> int:
        # One more than half, so that a core is not left idle whenever the learner is waiting.
        return self.cores // 2 + 1

    def acting_policy(self) -> tuple[Policy, int]:
        """The policy that collects, which is always the same object, and its present version."""
        return self.learner.policy, self.learner.version

    def keep_initial(self, policy: Policy) -> None:
        """Freeze the policy that `init_from` gave, if it is to be an opponent."""
        if self._pool and "init_from" in cast(GameSettings, self.env).opponents:
            self._pool.initial = snapshot(policy)

    def set_attr(self, name: str, value: Any, evaluation: bool = False) -> None:
        """Set an attribute of every training environment, and if asked, of evaluation's too.

        Workers do so before the next rollout that they are asked for. A new worker and a continued
        run repeat all that has been set and called, in its order.
        """
        self._send(self._calls.add(name, (value,), None, evaluation))

    def call(
        self, name: str, /, *arguments: Any, evaluation: bool = False, **keywords: Any
    ) -> None:
        """Call a method of every training environment, as `set_attr` sets an attribute."""
        self._send(self._calls.add(name, arguments, keywords, evaluation))

    def replay_state(self) -> dict[str, Any] | None:
        """This rank's own state, if it has some that is too large to go into every checkpoint."""
        return None

    def load_replay_state(self, state: dict[str, Any], share: slice | None = None) -> None:
        """Called after `load_state_dict`, if there is such state.

        If the number of ranks has changed, each rank is given a `share` of each earlier one's.
        """

    @cached_property
    def probed(self) -> Probe:
        found = probe(self.env, self.seed, self._workers_asked)
        self._instance = kept_instance(self.env) if found.single_instance else None
        return found

    @cached_property
    def env_spec(self) -> EnvSpec:
        return self.probed.spec

    @property
    def learner(self) -> Any:
        return cast(Trainer, self.trainer).lightning_module

    @property
    def rank(self) -> int:
        return self.trainer.global_rank if self.trainer else 0

    @property
    def ranks(self) -> int:
        return self.trainer.world_size if self.trainer else 1

    @property
    def cores(self) -> int:
        """This rank's share of the machine."""
        return max(1, usable_cores() // self.trainer.num_devices) if self.trainer else 1

    @cached_property
    def workers(self) -> int:
        if (processes := self.probed.processes) == 1 and self.probed.single_instance:
            if self._workers_asked not in ("auto", 0):
                _log.warning(
                    "Warning: workers=0 is used, since there can be only one %s.", self.env.id
                )
            return 0
        if self._workers_asked != "auto":
            return self._workers_asked
        if processes:
            return processes
        fitting = self.max_auto_workers() if self.cores > 1 or self._backend_name == "ray" else 0
        if self.worker.ray_address is not None:
            fitting = max(1, self._backend.cores // self.ranks)
        return min(fitting, math.ceil(self.env.num_envs / _ENVS_PER_AUTO_WORKER))

    @property
    def busy_cores(self) -> int:
        """How many of this rank's cores its workers are using at this moment."""
        here = isinstance(self._collector, WorkerPool) and self.worker.ray_address is None
        return cast(WorkerPool, self._collector).busy if here else 0

    @property
    def collectors(self) -> tuple[int, Place]:
        """The least environments of each process that collects on this machine, and its kind."""
        if self.worker.ray_address is not None:
            return 0, "worker"
        return self.env.num_envs // max(self.workers, 1), "worker" if self.workers else "learner"

    def setup(self, stage: str) -> None:
        if self.probed.single_instance and not self._instance:
            seeds = env_seeds(self.seed, Purpose.PROBE, 0, 1)
            self._instance = SingleInstance(self.env, make_env(self.env, seeds))
        # So that too many episodes are refused now, and not after an epoch.
        env_count(math.ceil(self.evaluation.episodes / self.ranks), self.env.num_envs)
        if stage == "fit":
            self.require_memory(self.rollout_need())

    def rollout_need(self) -> Need:
        envs, place = self.collectors
        size = rollout_bytes(self.env_spec, envs, self.rollout.steps)
        return Need(size, self._rollout_blame, place)

    def acting_need(self, per_env: int, suspects: Blame) -> Need:
        envs, place = self.collectors
        suspects = suspects | blame("env.", self.env, "num_envs")
        return Need(envs * per_env, suspects, "device" if place == "learner" else place)

    def batch_decisions(self, group: AgentGroup) -> tuple[int, Blame]:
        """The fewest of a group's that the learner takes at a time, and the settings behind it."""
        everyone_acts = not (group.takes_turns or group.sides)
        each = group.agents if everyone_acts else int(len(self.env_spec.groups) == 1)
        return each * self.env.num_envs * self.rollout.steps, self._rollout_blame

    def require_memory(self, *needs: Need) -> None:
        """Refuse these needs unless they fit beside the environments and the workers."""
        trainer = cast(Trainer, self.trainer)
        device = trainer.strategy.root_device
        workers = self.workers if self.worker.ray_address is None else 0
        require_memory(
            *needs,
            *env_needs(self.env, *self.collectors),
            Need(_BYTES_PER_WORKER, {f"workers={workers:,}": workers}, "worker"),
            ranks=trainer.num_devices,
            workers=workers,
            gpu=_free_on_gpu(device) if device.type == "cuda" else None,
        )

    def train_dataloader(self) -> Batches[Batch]:
        # Not in `setup`: a checkpoint is loaded between that and this.
        if self._collector is None:
            self._start()
        steps_per_rollout = self.rollout.steps * self.env.num_envs * self.ranks
        return Batches(self.next_batch, math.ceil(self.evaluation.every_steps / steps_per_rollout))

    def val_dataloader(self) -> Batches[TensorDict]:
        return Batches(self.evaluate, 1)

    def test_dataloader(self) -> Batches[TensorDict]:
        return Batches(self.evaluate, 1)

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        # The learner moves what it needs. Replay buffers and metrics stay on the CPU.
        return batch

    def collect(self) -> list[Any]:
        """What one rollout gives, worker by worker."""
        return [part for _, part in self.collect_by_worker()]

    def collect_by_worker(self, freely: bool = False) -> list[tuple[int, Any]]:
        """With each worker's number. `freely`, fast workers give the parts of slow ones too."""
        assert self._collector is not None
        policy, version = self.acting_policy()
        if self._pool:
            self._pool.offer(policy, version)
        began = time.perf_counter()
        if not isinstance(self._collector, WorkerPool):
            if self._instance and self._instance.loans != self._loan:
                self._start_here(policy)
            self._rollouts += 1
            part = self._collector.collect(version)
            self.seconds["acting"] = time.perf_counter() - began
            return [(0, part)]
        parts = self._collector.collect(version, self.rollout.max_lag, freely)
        acting = fmean(part.seconds for _, part in parts)
        self.seconds = {"acting": acting, "waiting": time.perf_counter() - began}
        return parts

    def evaluate(self) -> TensorDict:
        """The metrics of this rank's evaluation episodes."""
        # Rounded up, so that no rank is left without an episode.
        episodes = math.ceil(self.evaluation.episodes / self.ranks)
        if self._evaluator is None or self._instance:
            purpose = Purpose.TEST if self.trainer and self.trainer.testing else Purpose.VALIDATION
            seeds = self.new_seeds(purpose, env_count(episodes, self.env.num_envs))
            self._evaluator = self._make_evaluator(seeds)
        return self._evaluator.play(self.learner.policy, episodes, self._calls.for_evaluation())

    def new_seeds(self, purpose: Purpose, count: int) -> list[int]:
        """This rank's next seeds. Every rank asks for as many, so all keep the same count."""
        first = self._seeds_used[purpose.name] + self.rank * count
        self._seeds_used[purpose.name] += self.ranks * count
        return env_seeds(self.seed, purpose, first, count)

    def describe(self) -> dict[str, Any]:
        """What `voltrl eval` needs in order to make the same test, as plain data."""
        evaluation = asdict(self.evaluation)
        env = replace(self.env.for_eval(), single_instance=self.probed.single_instance)
        return {
            "env": settings_to_plain(env, "env"),
            "eval": evaluation,
            "seed": self.seed,
        }

    def state_dict(self) -> dict[str, Any]:
        evaluator = self._evaluator.state_dict() if isinstance(self._evaluator, Evaluator) else None
        local = self._collector if isinstance(self._collector, Collector) else None
        if self._instance:
            # Training and evaluation each have only a part of its history.
            local = evaluator = None
        own = {
            "source": local and local.state_dict(),
            "seeds": self._seeds,
            "calls": self._calls.state_dict(),
            "evaluator": evaluator and evaluator | {"settings": asdict(self.evaluation)},
            "spare_seeds": self._spare_seeds_before + self._replacements * self.ranks,
        }
        # Lightning keeps only the first rank's state, so that one carries everyone's.
        pool = self._pool and self._pool.state_dict()
        return {"seeds_used": dict(self._seeds_used), "ranks": gather(own), "pool": pool}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._seeds_used, self._saved = dict(state_dict["seeds_used"]), state_dict["ranks"]
        self._spare_seeds_before = max(own["spare_seeds"] for own in self._saved)
        self._calls.load_state_dict(self._saved[self.rank % len(self._saved)].get("calls", []))
        if self._pool:
            self._pool.load_state_dict(state_dict["pool"])

    def why_not_exact(self) -> str | None:
        """Why the environments of a continued run cannot go on where they were."""
        if len(self._saved) != self.ranks:
            return "the number of ranks has changed"
        if self.workers:
            return "workers do not save theirs"
        if self._saved[self.rank]["source"] is None:
            return "their state could not be saved"
        return None

    def teardown(self, stage: str) -> None:
        self.close()

    def on_exception(self, exception: BaseException) -> None:
        # Lightning skips `teardown` after an exception.
        self.close()

    def close(self) -> None:
        for part in filter(None, (self._collector, self._evaluator)):
            if not isinstance(part, WorkerEvaluator):
                part.close()
        if self._instance:
            self._instance.close()
        self._collector = self._evaluator = self._instance = None
        vars(self).pop("_backend", None)

    @property
    def _rollout_blame(self) -> Blame:
        return env_blame(self.env, "num_envs") | blame("rollout.", self.rollout, "steps")

    @cached_property
    def _backend(self) -> Any:
        if self._backend_name == "process":
            return Processes()
        from voltrl.collectors.workers.cluster import Cluster

        return Cluster(self.worker.ray_address, self.cores)

    def _start(self) -> None:
        state, self._seeds = None, self.new_seeds(Purpose.TRAINING, self.env.num_envs)
        if self._saved and (reason := self.why_not_exact()):
            rank_zero_only(_log.warning)("Environments start new episodes, since %s.", reason)
        elif self._saved:
            own = self._saved[self.rank]
            state, self._seeds = own["source"], own["seeds"]
            # First, since making environments may draw on the random streams that `state` restores.
            if (saved := own["evaluator"]) and saved["settings"] == asdict(self.evaluation):
                self._evaluator = self._make_evaluator(saved["seeds"])
                cast(Evaluator, self._evaluator).load_state_dict(
                    saved, self._calls.for_evaluation()
                )
        self._saved, self._started, self._rollouts = [], set(), 0
        policy, _ = self.acting_policy()
        if self.workers:
            limits = (self.worker, self.stop_requested)
            self._collector = WorkerPool(
                self._backend, self.workers, policy, self._shipped, *limits
            )
        else:
            # So that a state that cannot be stored is refused now, and not at the first checkpoint.
            self._start_here(policy, state).state_dict()

    def _start_here(self, policy: Policy, state: Any = None) -> Collector:
        self._collector = self._setup(0, self._rollouts, state)(policy)
        self._loan = self._instance.loans if self._instance else 0
        return self._collector

    def _send(self, call: EnvCall) -> None:
        lent = self._instance and self._instance.loans != self._loan
        if isinstance(self._collector, WorkerPool):
            self._collector.apply(call)
        elif self._collector is not None and not lent:
            try:
                self._collector.apply([call])
            except BaseException:
                self._calls.calls.pop()
                raise

    def _shipped(self, worker: int, rollouts: int) -> Shipped:
        factory, policy = self._setup(worker, rollouts), self.acting_policy()[0].describe()
        named = [vars(self.env), self.env.adapter, policy["settings"], policy.get("network")]
        return Shipped(factory, texts([*named, getattr(self, "teacher", None)]))

    def _setup(self, worker: int, rollouts: int, state: Any = None) -> CollectorFactory:
        seeds, count = self._seeds, self.env.num_envs
        if worker in self._started:
            # Counted down from 0, since the other ranks keep no count of this.
            block = self._spare_seeds_before + self._replacements * self.ranks + self.rank
            seeds = env_seeds(self.seed, Purpose.TRAINING, -(block + 1) * count, count)
            self._replacements += 1
        self._started.add(worker)
        share = np.array_split(seeds, max(self.workers, 1))[worker].tolist()
        pool = self._pool and self._pool.state_dict()
        factory = self.collector_factory(worker, rollouts)
        options = {"state": state, "pool": pool, "calls": list(self._calls.calls)}
        return partial(factory, self.env, share, self.rollout.steps, **options)

    def _make_evaluator(self, seeds: list[int]) -> Evaluator | WorkerEvaluator:
        arguments = (self.env, seeds, self.evaluation, len(seeds) * self.ranks)
        if isinstance(self._collector, WorkerPool) and not self._instance:
            return WorkerEvaluator(self._collector, *arguments)
        return Evaluator(*arguments)


class RolloutDataModule(EnvDataModule[Rollout]):
    """Each batch is one rollout of all this rank's environments."""

    teacher: str | None = None

    def collector_factory(self, worker: int, rollouts: int) -> Callable[..., Collector]:
        options = {"teacher": self.teacher, "noise_correlation": self.learner.noise_correlation}
        return partial(RolloutCollector, **options)

    def next_batch(self) -> Rollout:
        return join(self.collect())


def _free_on_gpu(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
