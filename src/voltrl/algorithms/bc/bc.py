"""Behaviour cloning, and the DataModule that gives it a teacher's play."""

import os
import re
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np
from torch import Tensor

from voltrl.algorithms.bc.episodes import Episodes
from voltrl.algorithms.bc.settings import BCSettings
from voltrl.collectors.rollouts import Rollout
from voltrl.collectors.supplied import CollectorMaker
from voltrl.collectors.trajectories import Trajectories
from voltrl.data.buffered import ReplayRollout
from voltrl.data.dataset import DatasetDataModule
from voltrl.data.env import Environment
from voltrl.data.rollouts import RolloutDataModule
from voltrl.envs.env_spec import decision_bytes
from voltrl.learning.batch import Minibatch, TrainBatch
from voltrl.learning.gradient import GradientAlgorithm
from voltrl.policies.heads import FORBIDDEN
from voltrl.settings import EvalSettings, PolicySettings, RolloutSettings, SetupError
from voltrl.settings.data import WorkerSettings
from voltrl.utils.imports import given_object
from voltrl.utils.objects import as_plain
from voltrl.utils.players import checked_player

_DATA_FILES = (".npz", ".npy", ".csv", ".h5", ".hdf5", ".parquet", ".pkl", ".json")
# Early, so that a few episodes are enough to have a held-out loss.
_FIRST_HELD_OUT = 2
_HELD_OUT_DECISIONS, _HELD_OUT_BYTES = 2048, 2**23
_ROWS_AT_ONCE = 2048


class BC(GradientAlgorithm):
    """Makes a teacher's or a data set's actions likely. It leaves the critic untrained.

    It logs `learn/cross_entropy` and `learn/entropy`, and on a data set `held_out/cross_entropy`.
    """

    algo: BCSettings

    def __init__(
        self, algo: BCSettings | None = None, policy: PolicySettings | None = None
    ) -> None:
        super().__init__(algo or BCSettings(), policy)

    def on_train_start(self) -> None:
        super().on_train_start()
        if isinstance(data := self.data, DatasetDataModule):
            self._split(data)

    def training_step(self, rollout: Rollout, batch_idx: int) -> None:
        if not isinstance(rollout, ReplayRollout):
            return super().training_step(rollout, batch_idx)
        (name,), size = rollout.buffers, self.algo.minibatch_size
        random = np.random.default_rng([self.data.seed, self.global_rank, self.version])
        with self.without_autocast():
            for groups in rollout.statistics:
                self.update_normalizers(self.make_batches(groups))
            batch = self._batch(name, self._training.draw(rollout.updates * size, random))
            if batch.network.memory_size:
                # This fills in the memory from which each chunk begins.
                batch.evaluate_actions(_ROWS_AT_ONCE)
            for minibatch in islice(self.minibatches([batch], size), rollout.updates):
                self.minimize(self._loss, minibatch)
            metrics = self.pop_metrics()
            if self._held_out is not None:
                batch = self._batch(name, self._held_out)
                log_prob = batch.at_decisions(batch.evaluate_actions(_ROWS_AT_ONCE).log_prob)
                metrics["held_out/cross_entropy"] = -float(_possible(log_prob).mean())
        self.progress.updates += rollout.updates
        return self.finish_step(rollout.env_steps, rollout.episodes, metrics)

    def learn(self, batches: list[TrainBatch]) -> None:
        for minibatch in self.minibatches(batches, self.algo.minibatch_size):
            self.minimize(self._loss, minibatch)

    def _loss(self, minibatch: Minibatch) -> Tensor:
        group_losses = []
        for _, _, output in minibatch.groups:
            log_prob = _possible(output.log_prob)
            self.record(cross_entropy=-log_prob, entropy=output.entropy)
            # The critic gets a zero gradient, as it does under DDP, so that clipping rounds alike.
            group_losses.append(0 * output.value - log_prob)
        return self.mean_loss(minibatch, group_losses)

    def _split(self, data: DatasetDataModule) -> None:
        """Hold out the same episodes in every run, so that their losses compare."""
        if data.replay.batch_size != type(data.replay).batch_size:
            raise SetupError("Cloning has no replay.batch_size. Set algo.minibatch_size instead.")
        recorded, every = data.recorded, self.algo.hold_out_every
        (network,) = self.policy.networks.values()
        if memory := network.memory_size:
            recorded.require("episode ends")
        numbers = np.arange(len(recorded.episode_rows))
        held = numbers % every == min(every - 1, _FIRST_HELD_OUT) if every else numbers < 0
        self._training, others = (Episodes(recorded, flags, memory) for flags in (~held, held))
        count = min(_HELD_OUT_DECISIONS, max(1, _HELD_OUT_BYTES // decision_bytes(network.group)))
        self._held_out = others.draw(count, np.random.default_rng(0)) if len(others) else None

    def _batch(self, group: str, decisions: Trajectories) -> TrainBatch:
        return self.make_batches({group: decisions}, self.algo.chunk_length)[0]


def _possible(log_prob: Tensor) -> Tensor:
    """A teacher may pick an absent item, which the policy cannot. Such a decision counts as 0."""
    return log_prob.where(log_prob > FORBIDDEN / 2, 0)


def _require_player(teacher: object) -> None:
    if isinstance(teacher, str | os.PathLike):
        what, is_data = os.fspath(teacher), Path(teacher).suffix.lower() in _DATA_FILES
    else:
        what, is_data = f"a {type(teacher).__name__}", not callable(teacher)
    # A name with a colon is a scripted player, which may well read such a file.
    if is_data and not re.match(r"\w\w+:", what):
        raise SetupError(
            f"A teacher plays in the environment, and {what} can only be read. "
            "Name it as dataset=, or give a run or a function that chooses actions."
        )


class DemonstrationDataModule(RolloutDataModule):
    """Each batch is one rollout in which the teacher made every decision.

    Args:
        teacher: whom to clone, named as an opponent is. `auto` takes the environment's
            recordings if it has any, and otherwise its usual opponent.
        env, rollout, eval, workers, seed, backend, worker, collector: as for `RolloutDataModule`.
    """

    def __init__(
        self,
        env: Environment,
        rollout: RolloutSettings | None = None,
        teacher: str = "auto",
        eval: EvalSettings | None = None,
        workers: int | Literal["auto"] = "auto",
        seed: int = 0,
        backend: Literal["process", "ray"] = "process",
        worker: WorkerSettings | None = None,
        *,
        collector: CollectorMaker | None = None,
    ) -> None:
        super().__init__(env, rollout, eval, workers, seed, backend, worker, collector=collector)
        _require_player(given_object(teacher))
        self.teacher = checked_player(
            "teacher", as_plain(teacher), "auto", scripts=self.env.scripts
        )
