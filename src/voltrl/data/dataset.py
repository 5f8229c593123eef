"""The DataModule over recorded data."""

import math
import time
from functools import cached_property
from typing import Any, Literal, NoReturn

import torch
from tensordict import TensorDict

from voltrl.data.base import Batches, DataModule
from voltrl.data.buffered import ReplayRollout
from voltrl.data.env import EnvDataModule, Environment
from voltrl.data.resources import Probe, probe
from voltrl.envs.env_spec import AGENTS, AgentGroup, EnvSpec, decision_bytes
from voltrl.replay.datasets.buffer import RecordedBuffer
from voltrl.replay.datasets.opening import opened
from voltrl.settings import EvalSettings, NoEnvSettings, SetupError
from voltrl.settings.data import DatasetReplaySettings
from voltrl.utils.devices import CPU
from voltrl.utils.imports import given_object
from voltrl.utils.memory import Blame, blame

_AUTO_EPOCH_UPDATES = 5000
# Each of these divides an epoch. A batch has the most whose samples fit in so many bytes.
_UPDATES_PER_BATCH, _BATCH_BYTES = (100, 20, 5, 1), 2**25


def load_dataset(source: Any, spec: EnvSpec | None, *options: Any) -> RecordedBuffer:
    """A data set in the spaces of `spec`, or else in its own. `options` are the buffer's."""
    if spec is not None and (spec.shared is not None or not spec.has_one_agent):
        raise SetupError("A data set holds one agent's steps. Choose an environment of one agent.")
    with opened(given_object(source)) as recording:
        group = recording.group() if spec is None else next(iter(spec.groups.values()))
        return RecordedBuffer(recording, group, *options)


def require_no_state(data: DataModule) -> None:
    if data.acting.policy.env_spec.state is not None:
        raise SetupError(
            "A data set has no state for a central critic. Set policy.critic=separate."
        )


class DatasetDataModule(EnvDataModule[ReplayRollout]):
    """Each batch offers a data set for some updates. Here the run's *steps* are those updates.

    Args:
        dataset: a Minari id or folder, an .npz or .h5 file, a dict of arrays, a Minari data set,
            or a TorchRL replay buffer.
        env: an environment, which is used only to evaluate and for its spaces.
        replay: how the data are kept and drawn.
        eval, seed: as for `RolloutDataModule`.
        workers: nothing is collected, so this can only be 0 or `auto`.
    """

    steps_are_updates = True

    def __init__(
        self,
        dataset: Any = None,
        env: Environment = None,
        replay: DatasetReplaySettings | None = None,
        eval: EvalSettings | None = None,
        workers: int | Literal["auto"] = "auto",
        seed: int = 0,
    ) -> None:
        if dataset is None:
            raise SetupError("This algorithm learns from recorded data. Name them as dataset=.")
        if workers not in (0, "auto"):
            raise SetupError("A run on a data set collects nothing. Leave workers out.")
        super().__init__(NoEnvSettings() if env is None else env, eval=eval, workers=0, seed=seed)
        if self.evaluation.min_train_return is not None:
            raise SetupError("A run on a data set has no returns. Leave eval.min_train_return out.")
        self.dataset, self.replay = dataset, replay or DatasetReplaySettings()
        self.evaluates = not isinstance(self.env, NoEnvSettings)

    @cached_property
    def recorded(self) -> RecordedBuffer:
        spec, replay = self.probed.spec if self.evaluates else None, self.replay
        return load_dataset(self.dataset, spec, replay.batch_size, replay.memmap_dir)

    @property
    def replay_buffer(self) -> Any:
        return self.recorded.replay_buffer

    @cached_property
    def probed(self) -> Probe:
        if self.evaluates:
            return probe(self.env, self.seed, 0, self.learner_device)
        return Probe(EnvSpec({AGENTS: self.recorded.group}), False, None, CPU, CPU)

    def fingerprints(self) -> dict[str, str]:
        return super().fingerprints() | {"dataset": self.recorded.digest}

    def batch_decisions(self, group: AgentGroup) -> tuple[int, Blame]:
        return self.replay.batch_size, blame("replay.", self.replay, "batch_size")

    @property
    def batches_per_epoch(self) -> int:
        return math.ceil(self._epoch_updates / self._batch_updates)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if self.trainer and not self.evaluates:
            self.trainer.limit_val_batches = 0

    def start(self) -> None:
        require_no_state(self)
        if len(self._saved) == self.ranks and self._evaluations and not self.evaluates_beside:
            self._evaluations.load_state_dict(self._saved[self.rank]["evaluator"], [])
        self._saved = []

    def next_batch(self) -> ReplayRollout:
        done, total = self.acting.progress.env_steps, self.acting.total_steps
        updates = min(self._batch_updates, max(1, (total or math.inf) - done))
        self.recorded.seed(self.seed, self.rank, done)
        (name,), now = self.env_spec.groups, time.time()
        return ReplayRollout(
            groups={},
            episodes=TensorDict(batch_size=0),
            # The ranks' steps are added up, and all ranks make the same updates.
            env_steps=0 if self.rank else int(updates),
            began_at=now,
            ended_at=now,
            restarted=torch.zeros(0, dtype=torch.bool),
            buffers={name: self.recorded},
            updates=int(updates),
            for_statistics=[] if done else [{name: self.recorded.overview()}],
        )

    def val_dataloader(self) -> Batches[TensorDict]:
        return Batches(self.evaluate, int(self.evaluates))

    def describe(self) -> dict[str, Any]:
        return super().describe() | ({} if self.evaluates else {"env": None})

    def collector_factory(self, worker: int, rollouts: int) -> NoReturn:
        raise SetupError("A run on a data set has no collector.")

    @property
    def _epoch_updates(self) -> int:
        every = self.evaluation.every_steps
        return _AUTO_EPOCH_UPDATES if every == "auto" else every

    @property
    def _batch_updates(self) -> int:
        size = self.replay.batch_size * decision_bytes(self.recorded.group)
        fitting = (n for n in _UPDATES_PER_BATCH if n * size <= _BATCH_BYTES)
        return next((n for n in fitting if not self._epoch_updates % n), 1)
