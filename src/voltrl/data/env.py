"""The DataModule over an environment: it ties together collection, evaluation and their state."""

import logging
import math
from abc import abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import cached_property, partial
from threading import Event
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_only
from tensordict import TensorDict
from torchrl.collectors import BaseCollector

from voltrl.collectors.opponents import pinned, pool_for, snapshot
from voltrl.collectors.rollouts import Collector
from voltrl.collectors.supplied import CollectorMaker, require_collector_maker
from voltrl.collectors.workers.pool import RunningJob, WorkerPool
from voltrl.collectors.workers.processes import Processes
from voltrl.collectors.workers.shipping import Shipped
from voltrl.collectors.workers.worker import CollectorFactory, NoCollector
from voltrl.data.base import Acting, Batch, Batches, DataModule
from voltrl.data.collection import Collection
from voltrl.data.evaluating import Evaluations
from voltrl.data.resources import Probe, probe, required_workers, useful_workers
from voltrl.data.seeds import SeedSupply
from voltrl.envs.curriculum import CallLog, EnvCall
from voltrl.envs.detecting import as_env_settings
from voltrl.envs.env_spec import AgentGroup, EnvSpec, rollout_bytes
from voltrl.envs.making import (
    SingleInstance,
    env_blame,
    env_needs,
    kept_instance,
    make_only_instance,
)
from voltrl.envs.seeds import Purpose
from voltrl.evaluation.episodes import Place
from voltrl.evaluation.survey import Survey
from voltrl.evaluation.surveying import Effort, survey
from voltrl.objectives.ranks import gather
from voltrl.policies.policy import Policy
from voltrl.settings import (
    EnvSettings,
    EvalSettings,
    RolloutSettings,
    SetupError,
    WorkerSettings,
)
from voltrl.settings.games import GameSettings
from voltrl.utils import memory
from voltrl.utils.devices import CPU
from voltrl.utils.flat import texts
from voltrl.utils.machine import cores_of_a_rank
from voltrl.utils.memory import Blame, Need, blame
from voltrl.utils.objects import settings_to_plain
from voltrl.utils.players import digest_of, fingerprints_of, is_stored

if TYPE_CHECKING:
    Environment = Any
else:
    # The command line builds this argument from its annotation.
    Environment = EnvSettings
_AUTO_EPOCH_STEPS = 50_000
# Each environment's fewest steps in a default epoch. With thousands of environments an evaluation
# would otherwise outlast its epoch, and in a single instance it would cut every episode short.
_LEAST_STEPS_OF_EACH = 4000
# The memory that a worker does not share with the process that it was forked from.
_BYTES_PER_WORKER = 15 * 10**6
_log = logging.getLogger(__name__)


class EnvDataModule(DataModule[Batch]):
    """Collects from an environment. A Lightning epoch is the rollouts between two evaluations.

    Args:
        env: the environment's settings, or whatever else `voltrl.train` takes.
        rollout: the size of a rollout, and how far workers may run ahead.
        eval: how often and how to evaluate.
        workers: processes per rank that collect while the learner learns. With 0 the learner
            collects by itself between updates; `auto` fits them to the cores.
        seed: seeds the environments, and the actions that are sampled in them.
        backend: whether workers are processes on this machine, or actors of Ray.
        worker: when a worker is replaced, and which Ray to use.
        collector: a function that takes the environments and the policy, and returns a TorchRL
            collector to use in place of voltrl's own. Its batches set the size of a rollout.
    """

    teacher: str | None = None
    """The player that decides in the policy's place, named as an opponent is."""

    def __init__(
        self,
        env: Environment,
        rollout: RolloutSettings | None = None,
        eval: EvalSettings | None = None,
        workers: int | Literal["auto"] = "auto",
        seed: int = 0,
        backend: Literal["process", "ray"] = "process",
        worker: WorkerSettings | None = None,
        *,
        collector: CollectorMaker | None = None,
    ) -> None:
        super().__init__()
        require_collector_maker(collector)
        _require_kind("rollout", rollout, RolloutSettings)
        _require_kind("eval", eval, EvalSettings)
        _require_kind("worker", worker, WorkerSettings)
        env = as_env_settings(env)
        if workers != "auto" and not isinstance(workers, int | np.integer):
            raise SetupError(f"workers cannot be {workers!r:.60}. Give a whole number, or auto.")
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
        """How long the latest batch took to collect, and how long the learner waited for it."""
        self.stop_requested = Event()
        """Set when the run is about to stop, so that slow workers are no longer waited for."""
        self.trust = False
        """Whether a checkpoint may repeat a curriculum's calls of the environment's methods."""
        self.evaluates_beside = False
        """Whether evaluation has workers of its own, so that training need not wait for it."""
        self.make_collector = collector
        self._workers_asked, self._on_ray = workers, backend == "ray"
        self._steps_asked = rollout.steps if rollout and "steps" in rollout.given_fields() else None
        self._supply, self._calls = SeedSupply(seed), CallLog(self._send)
        self._opponent_pool = pool_for(env)
        self._pinned_players: dict[str, str] = {}
        self._instance: SingleInstance | None = None
        self._collection: Collection | None = None
        self._evaluations: Evaluations | None = None
        self._evaluation_pool: WorkerPool | None = None
        self._evaluating: RunningJob | None = None
        self._supplied: BaseCollector | None = None
        """The collector that `make_collector` made, after it has been shut down."""
        self._saved: list[dict[str, Any]] = []
        """Each rank's own state, from a checkpoint."""

    @abstractmethod
    def collector_factory(self, worker: int, rollouts: int) -> Callable[..., Collector]:
        """What makes the `Collector` of a worker that starts after so many rollouts."""

    @property
    def collector(self) -> BaseCollector:
        """The TorchRL collector of this rank's environments.

        After training, voltrl's own is started anew with the trained policy, and is the caller's
        to shut down. One that was supplied as `collector=` has been shut down already.
        """
        if self._is_shut_down:
            self.close()
        if self._collection is None:
            if self._supplied is not None:
                return self._supplied
            # `acting_policy` refuses if no algorithm has been attached.
            self.acting_policy()
            self.setup("fit")
            self.start()
        return cast(Collection, self._collection).collector.torchrl_collector

    def acting_policy(self) -> tuple[Policy, int]:
        """The policy that collects, which is always the same object, and its present version."""
        return self.acting.policy, self.acting.version

    def keep_initial(self, policy: Policy) -> None:
        """Freeze the policy that `init_from` gave, if it is to be an opponent."""
        if self._opponent_pool and "init_from" in cast(GameSettings, self.env).opponents:
            self._opponent_pool.initial = snapshot(policy)

    def set_attr(self, name: str, value: Any, evaluation: bool = False) -> None:
        """Set an attribute of every training environment, and if asked, of evaluation's too.

        Workers do so before the next rollout that they are asked for. A new worker and a continued
        run repeat what has been set and called, in its order; see `CallLog`.
        """
        self._calls.add(name, (value,), None, evaluation)

    def call(
        self, name: str, /, *arguments: Any, evaluation: bool = False, **keywords: Any
    ) -> None:
        """Call a method of every training environment, as `set_attr` sets an attribute."""
        if not evaluation and self.probed.single_instance:
            raise SetupError(
                f"Evaluation plays in training's only instance, so calling {name} would change it "
                "too. Use set_attr, which is undone for evaluation, or add evaluation=True."
            )
        self._calls.add(name, arguments, keywords, evaluation)

    @property
    def has_curriculum(self) -> bool:
        return not self._calls.is_empty

    @property
    def needs_trust(self) -> bool:
        """Whether continuing the run would call methods of the environment."""
        return self._calls.has_methods

    @cached_property
    def probed(self) -> Probe:
        found = probe(self.env, self.seed, self._workers_asked, self.learner_device)
        self._instance = kept_instance(self.env) if found.single_instance else None
        return found

    @cached_property
    def env_spec(self) -> EnvSpec:  # type: ignore[override]
        return self.probed.spec

    @property
    def env_device(self) -> torch.device:
        """Where the observations are when the learner is given them."""
        return CPU if self.workers else self.probed.moved_to

    @property
    def replay_place(self) -> memory.Place:
        return "learner" if self.env_device == CPU else "device"

    @property
    def cores(self) -> int:
        """This rank's share of the machine's cores."""
        return cores_of_a_rank(self.trainer.num_devices) if self.trainer else 1

    @cached_property
    def workers(self) -> int:
        """How many workers this rank has."""
        required = required_workers(self.env, self.probed, self._workers_asked, self._on_ray)
        if required is not None:
            return required
        if self.batches_inference and self.cores > 1:
            # The workers step in two alternating halves, so each free core can serve two.
            return useful_workers(self.env.num_envs, 2 * (self.cores - 1), only_step=True)
        if self.worker.ray_address is not None:
            return useful_workers(self.env.num_envs, max(1, self._backend.cores // self.ranks))
        most = self.max_auto_workers() if self.cores > 1 or self._on_ray else 0
        return useful_workers(self.env.num_envs, most)

    @property
    def local_workers(self) -> int:
        return self.workers if self.worker.ray_address is None else 0

    @property
    def batches_inference(self) -> bool:
        """Whether workers only step, while the learner's process acts for all of them."""
        return False

    def max_auto_workers(self) -> int:
        # One more than half, so that a core is not left idle whenever the learner is waiting.
        return self.cores // 2 + 1

    @property
    def busy_cores(self) -> int:
        """How many of this rank's cores its workers are using at this moment."""
        pool = self._collection and self._collection.pool
        collecting = pool.busy if pool and self.local_workers else 0
        return collecting + (self._evaluating.busy if self._evaluating else 0)

    @property
    def pinned_env(self) -> EnvSettings:
        """The environment's settings, with each stored opponent as it was when first read."""
        env = self.env
        return env.with_players(self._pinned) if isinstance(env, GameSettings) else env

    def fingerprints(self) -> dict[str, str]:
        """The digests of the files that the environment and the teacher read."""
        teachers = [self._pinned(self.teacher)] if self.teacher else []
        return self.pinned_env.fingerprints() | fingerprints_of({"teacher": teachers})

    def batch_decisions(self, group: AgentGroup) -> tuple[int, Blame]:
        everyone_acts = not (group.takes_turns or group.sides)
        each = group.agents if everyone_acts else int(len(self.env_spec.groups) == 1)
        return each * self.env.num_envs * self.rollout.steps, self._rollout_blame

    def memory_needs(self) -> list[Need]:
        workers = Need(_BYTES_PER_WORKER, {f"workers={self.workers:,}": self.workers}, "worker")
        return [*env_needs(self.env, *self._envs_of_a_process), workers]

    def rollout_need(self) -> Need:
        envs, place = self._envs_of_a_process
        size = rollout_bytes(self.env_spec, envs, self.rollout.steps)
        return Need(size, self._rollout_blame, place)

    def acting_need(self, per_env: int, suspects: Blame) -> Need:
        """The memory of an actor that takes so many bytes for each environment."""
        envs, place = self._envs_of_a_process
        suspects = suspects | blame("env.", self.env, "num_envs")
        return Need(envs * per_env, suspects, "device" if place == "learner" else place)

    def setup(self, stage: str) -> None:
        if self._collection is not None:
            # A collector that was taken out after an earlier fit may act with an earlier policy.
            self.close()
        if self.probed.single_instance and not self._instance:
            env = make_only_instance(self.env, self.seed, self.learner_device)
            self._instance = SingleInstance(self.env, env)
        self._supply.rank, self._supply.ranks = self.rank, self.ranks
        purpose = Purpose.TEST if stage == "test" else Purpose.VALIDATION
        self._evaluations = self._evaluations or Evaluations(
            self.pinned_env, self.evaluation, self._supply, purpose, self.learner_device
        )

    def attach(self, acting: Acting) -> None:
        super().attach(acting)
        if self.worker.inference == "learner" and not self.batches_inference:
            raise SetupError(
                "worker.inference=learner is for one policy whose workers are processes on this "
                "machine: not for Ray, a teacher, a population or collector=. "
                "Set worker.inference=auto."
            )

    @property
    def batches_per_epoch(self) -> int:
        steps, envs = self.evaluation.every_steps, self.env.num_envs * self.ranks
        if steps == "auto":
            costly = self._instance is not None or self.env_device != CPU
            steps = max(_AUTO_EPOCH_STEPS, _LEAST_STEPS_OF_EACH * envs * costly)
        return math.ceil(steps / (self.rollout.steps * self.env.action_repeat * envs))

    def require_whole_episodes(self, evaluated: dict[str, float]) -> None:
        """Refuse to go on if evaluations cut training off sooner than their own episodes end."""
        longest = self.batches_per_epoch * self.rollout.steps * self.env.action_repeat
        was_cut_off = self._collection is not None and self._collection.was_cut_off
        if was_cut_off and (length := evaluated["length"]) > longest:
            raise SetupError(
                f"Evaluations cut every training episode off within {longest:,} steps, and "
                f"episodes last {length:,.0f}. Go on with a larger eval.every_steps, or give the "
                "environment state_dict and load_state_dict."
            )

    def val_dataloader(self) -> Batches[TensorDict]:
        return Batches(self.evaluate, 1)

    def test_dataloader(self) -> Batches[TensorDict]:
        return Batches(self.evaluate, 1)

    def collect(self) -> list[Any]:
        """One rollout, as each worker's part of it."""
        return [part for _, part in self.collect_by_worker()]

    def collect_by_worker(self, asynchronous: bool = False) -> list[tuple[int, Any]]:
        """The parts of one rollout, each with its worker's number.

        If `asynchronous`, a fast worker may give more parts in place of a slow one.
        """
        assert self._collection is not None
        self._calls.require_given_again()
        policy, version = self.acting_policy()
        if self._opponent_pool:
            self._opponent_pool.offer(policy, version)
        if pool := self._collection.pool:
            pool.may_move = self._calls.is_whole
        if self._instance:
            self._instance.follow_training(self.acting.progress.env_steps // self.ranks)
        parts, self.seconds = self._collection.collect(version, self.rollout.max_lag, asynchronous)
        return parts

    def evaluate(self) -> TensorDict:
        """The metrics of this rank's evaluation episodes."""
        return self._play(self.evaluation.episodes, self._calls.for_evaluation(), Place())

    def begin_evaluation(self) -> RunningJob:
        """Under `evaluates_beside`, start what `evaluate` does. Its results are parts of that."""
        assert self._evaluations is not None
        calls, workers = self._calls.for_evaluation(), cast(WorkerPool, self._evaluating_workers())
        self._evaluating = self._evaluations.begin(self.acting, calls, workers)
        return self._evaluating

    def evaluate_further(self, place: Place) -> TensorDict:
        """Play as many episodes again as the latest evaluation did, starting at `place`."""
        return self._play(self.evaluation.episodes, self._calls.already_evaluated(), place)

    def evaluate_afresh(self, episodes: int, place: Place) -> TensorDict:
        """This rank's share of episodes that no evaluation has played, on test seeds if it can."""
        # New environments could not be given the calls that the log has dropped.
        return self._play(episodes, self._calls.already_evaluated(), place, self._calls.is_whole)

    def survey(self, player: Any, effort: Effort, gamma: float | None) -> Survey:
        """Watch a player in environments of its own, on seeds that nothing else plays."""
        place = (self.pinned_env, self.seed, self.evaluation, self.learner_device)
        lends = self._instance and self._collection
        with cast(Collection, self._collection).lending() if lends else nullcontext():
            seen = survey(player, *place, self._calls.already_evaluated(), effort, gamma)
        return replace(seen, has_curriculum=self.has_curriculum)

    def new_seeds(self, purpose: Purpose, count: int) -> list[int]:
        """This rank's next seeds. Every rank must ask for as many."""
        return self._supply.take(purpose, count)

    def describe(self) -> dict[str, Any]:
        """What `voltrl eval` needs in order to make the same test, as plain data."""
        evaluation = asdict(self.evaluation)
        env = replace(self.pinned_env.for_eval(), single_instance=self.probed.single_instance)
        rivals = {}
        if isinstance(env, GameSettings):
            names = (name for each in env.players().values() for name in each)
            rivals = {str(name): digest_of(name) for name in names if is_stored(name)}
            env = env.with_players(str)
        return {
            "env": settings_to_plain(env, "env") | ({"rivals": rivals} if rivals else {}),
            "eval": evaluation,
            "seed": self.seed,
        }

    def state_dict(self) -> dict[str, Any]:
        collection, evaluations = self._collection, None if self._instance else self._evaluations
        own = {
            "collector": collection and collection.state_dict(),
            "seeds": collection.seeds if collection else [],
            "calls": self._calls.state_dict(),
            "evaluator": evaluations and evaluations.state_dict(),
            "spare_seeds": self._supply.spare_blocks,
        }
        # Lightning keeps only the first rank's state, so that one carries everyone's.
        pool = self._opponent_pool and self._opponent_pool.state_dict()
        return {"seeds_used": dict(self._supply.used), "ranks": gather(own), "pool": pool}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict["ranks"]
        self._supply.used = dict(state_dict["seeds_used"])
        self._supply.spare_blocks = max(own["spare_seeds"] for own in self._saved)
        self._calls.load_state_dict(self._saved[self.rank % len(self._saved)]["calls"], self.trust)
        if self._opponent_pool:
            self._opponent_pool.load_state_dict(state_dict["pool"])

    def why_not_exact(self) -> str | None:
        """Why the environments of a continued run cannot go on where they were."""
        if len(self._saved) != self.ranks:
            return "the number of ranks has changed"
        if self.workers:
            return "workers do not save theirs"
        if self._saved[self.rank]["collector"] is None:
            return "their state could not be saved"
        return None

    def start(self) -> None:
        if self._collection is not None:
            return
        assert self._evaluations is not None
        state, seeds = None, self.new_seeds(Purpose.TRAINING, self.env.num_envs)
        if self._saved and (reason := self.why_not_exact()):
            rank_zero_only(_log.warning)("Environments start new episodes, since %s.", reason)
        elif self._saved:
            own = self._saved[self.rank]
            state, seeds = own["collector"], own["seeds"]
            if not self.evaluates_beside:
                self._evaluations.load_state_dict(own["evaluator"], self._calls.already_evaluated())
        self._saved, (policy, _) = [], self.acting_policy()
        new = Collection(self._recipe, policy, seeds, self._supply, self.workers, self._instance)
        if self.workers:
            arguments = (self._backend, self.workers, policy, partial(self._shipped, new))
            new.collector = self._make_pool(
                new.shares(seeds), *arguments, self.worker, self.stop_requested
            )
        else:
            new.start_here(state)
        self._collection = new
        if isinstance(new.collector, Collector):
            # The state is taken once now, so that one which cannot be stored is refused early.
            new.collector.state_dict()
        if self.make_collector is not None:
            self._take_rollout_length(new.collector.steps)

    def close(self) -> None:
        if self._collection is not None:
            if self.make_collector is not None and not self.workers:
                self._supplied = self._collection.collector.torchrl_collector
            self._collection.collector.close()
        if self._evaluations:
            self._evaluations.close()
        if self._evaluation_pool:
            self._evaluation_pool.close()
        if self._instance:
            self._instance.close()
        self._evaluation_pool = self._evaluating = None
        self._collection = self._instance = self._evaluations = None
        vars(self).pop("_backend", None)

    @property
    def _is_shut_down(self) -> bool:
        """Whether the user has shut down a collector that was taken out after training."""
        if self._collection is None or (self.trainer and self.trainer.state.status == "running"):
            return False
        return getattr(self._collection.collector.torchrl_collector, "closed", False)

    def _take_rollout_length(self, steps: int) -> None:
        if self._steps_asked not in (None, steps):
            raise SetupError(
                f"collector= makes rollouts of {steps} steps, and rollout.steps="
                f"{self._steps_asked} asks for another length. Leave out rollout.steps."
            )
        self.rollout = replace(self.rollout, steps=steps)

    @property
    def _envs_of_a_process(self) -> tuple[int, memory.Place]:
        """The fewest environments in a collecting process on this machine, and which that is."""
        if self.worker.ray_address is not None:
            return 0, "worker"
        return self.env.num_envs // max(self.workers, 1), "worker" if self.workers else "learner"

    @property
    def _rollout_blame(self) -> Blame:
        return env_blame(self.env, "num_envs") | blame("rollout.", self.rollout, "steps")

    @cached_property
    def _backend(self) -> Any:
        if not self._on_ray:
            return Processes()
        from voltrl.collectors.workers.cluster import Cluster

        return Cluster(self.worker.ray_address, self.cores)

    def _pinned(self, name: str) -> str:
        if name not in self._pinned_players:
            self._pinned_players[name] = pinned(name)
        return self._pinned_players[name]

    def _play(
        self, episodes: int, calls: list[EnvCall], place: Place, on_test_seeds: bool = False
    ) -> TensorDict:
        assert self._evaluations is not None
        if self._evaluating:
            # Its workers take one job at a time.
            self._evaluating.results()
        play = partial(self._evaluations.play, self.acting, episodes, calls, place, on_test_seeds)
        if not self._instance:
            return play(workers=self._evaluating_workers())
        # Training has used the only instance since the last evaluation.
        self._evaluations.forget()
        with self._collection.lending() if self._collection else nullcontext():
            return play(workers=None)

    def _evaluating_workers(self) -> WorkerPool | None:
        if not self.evaluates_beside:
            return self._collection.pool if self._collection else None
        if self._evaluation_pool is None:
            count = max(1, min(self.workers, self.evaluation.episodes, self.cores))
            setup = self._with_classes(NoCollector)
            self._evaluation_pool = WorkerPool(
                Processes(),
                count,
                self.acting.policy,
                lambda *_: setup,
                self.worker,
                self.stop_requested,
            )
        return self._evaluation_pool

    def _send(self, call: EnvCall) -> bool:
        return self._collection is not None and self._collection.send(call)

    def _make_pool(self, seeds: list[list[int]], *arguments: Any) -> WorkerPool:
        return WorkerPool(*arguments)

    def _recipe(self, worker: int, rollouts: int, seeds: list[int], state: Any) -> CollectorFactory:
        pool = self._opponent_pool and self._opponent_pool.state_dict()
        factory = self.collector_factory(worker, rollouts)
        options = {"state": state, "pool": pool, "calls": self._calls.for_training()}
        return partial(factory, self.pinned_env, seeds, self.rollout.steps, **options)

    def _shipped(self, collection: Collection, worker: int, rollouts: int) -> Shipped:
        return self._with_classes(collection.factory(worker, rollouts))

    def _with_classes(self, factory: Any) -> Shipped:
        """A worker's factory, with any classes that the run names and a worker cannot import."""
        policy = self.acting_policy()[0].describe()
        named = [vars(self.env), self.env.adapter, policy["settings"], policy.get("network")]
        return Shipped(factory, texts([*named, self.teacher]))


def _require_kind(name: str, given: object, kind: type) -> None:
    if not isinstance(given, kind | None):
        raise SetupError(
            f"{name} cannot be a {type(given).__name__}. Give a voltrl.settings.{kind.__name__}."
        )
