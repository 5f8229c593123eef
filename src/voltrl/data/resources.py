"""What a DataModule takes of the machine: cores, workers and memory."""

import logging
import math
from functools import cached_property
from typing import Any, Literal, cast

import torch
from lightning.pytorch import LightningDataModule, Trainer

from voltrl.collectors.workers.processes import Processes
from voltrl.data.probing import Probe, probe
from voltrl.envs.env_spec import AgentGroup, EnvSpec, rollout_bytes
from voltrl.envs.instances import SingleInstance, kept_instance
from voltrl.envs.making import env_blame, env_needs
from voltrl.settings import EnvSettings, RolloutSettings, SetupError, WorkerSettings
from voltrl.utils.devices import CPU
from voltrl.utils.machine import cores_of_a_rank
from voltrl.utils.memory import Blame, Need, Place, blame, require_memory

# With fewer, a worker spends its time on the fixed cost of a step and not on its environments.
_ENVS_PER_AUTO_WORKER = 8
# The same, for one that has no network to run.
_ENVS_PER_STEPPER = 4
# What a worker does not share with the process that it was forked from.
_BYTES_PER_WORKER = 15 * 10**6
_log = logging.getLogger(__name__)


class Resources(LightningDataModule):
    """The part of `EnvDataModule` that is settled before any environment is stepped."""

    env: EnvSettings
    seed: int
    rollout: RolloutSettings
    worker: WorkerSettings
    expected_device = CPU
    """The learner's, for an environment that is made before there is a Trainer."""
    _workers_asked: int | Literal["auto"]
    _backend_name: str
    _instance: SingleInstance | None

    @cached_property
    def probed(self) -> Probe:
        found = probe(self.env, self.seed, self._workers_asked, self.learner_device)
        self._instance = kept_instance(self.env) if found.single_instance else None
        return found

    @cached_property
    def env_spec(self) -> EnvSpec:
        return self.probed.spec

    @property
    def learner_device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else self.expected_device

    @property
    def env_device(self) -> torch.device:
        """Where the observations are when the learner is given them."""
        return CPU if self.workers else self.probed.moved_to

    @property
    def replay_place(self) -> Place:
        return "learner" if self.env_device == CPU else "device"

    @property
    def rank(self) -> int:
        return self.trainer.global_rank if self.trainer else 0

    @property
    def ranks(self) -> int:
        return self.trainer.world_size if self.trainer else 1

    @property
    def cores(self) -> int:
        """This rank's share of the machine."""
        return cores_of_a_rank(self.trainer.num_devices) if self.trainer else 1

    @cached_property
    def workers(self) -> int:
        if self.env.device == "learner" or self.probed.made_on != CPU:
            if self._workers_asked not in ("auto", 0) or self._backend_name == "ray":
                raise SetupError(
                    "Environments on the learner's device are stepped by the learner. "
                    "Set workers=0 backend=process, or env.device=cpu."
                )
            return 0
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
        if self.batches_inference and self.cores > 1:
            # One of each half on each core that the learner leaves.
            return min(2 * (self.cores - 1), math.ceil(self.env.num_envs / _ENVS_PER_STEPPER))
        fitting = self.max_auto_workers() if self.cores > 1 or self._backend_name == "ray" else 0
        if self.worker.ray_address is not None:
            fitting = max(1, self._backend.cores // self.ranks)
        return min(fitting, math.ceil(self.env.num_envs / _ENVS_PER_AUTO_WORKER))

    @property
    def batches_inference(self) -> bool:
        """Whether any workers only step, while the learner's process acts for all of them."""
        return False

    def max_auto_workers(self) -> int:
        # One more than half, so that a core is not left idle whenever the learner is waiting.
        return self.cores // 2 + 1

    @property
    def collectors(self) -> tuple[int, Place]:
        """The least environments of each process that collects on this machine, and its kind."""
        if self.worker.ray_address is not None:
            return 0, "worker"
        return self.env.num_envs // max(self.workers, 1), "worker" if self.workers else "learner"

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

    @property
    def _rollout_blame(self) -> Blame:
        return env_blame(self.env, "num_envs") | blame("rollout.", self.rollout, "steps")

    @cached_property
    def _backend(self) -> Any:
        if self._backend_name == "process":
            return Processes()
        from voltrl.collectors.workers.cluster import Cluster

        return Cluster(self.worker.ray_address, self.cores)


def _free_on_gpu(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
