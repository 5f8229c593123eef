"""Behaviour cloning, and the DataModule that gives it a teacher's play."""

import os
import re
from pathlib import Path
from typing import Literal

from torch import Tensor

from voltrl.algorithms.bc.settings import BCSettings
from voltrl.collectors.supplied import CollectorMaker
from voltrl.data.env import Environment
from voltrl.data.rollouts import RolloutDataModule
from voltrl.learning.batch import Minibatch, TrainBatch
from voltrl.learning.gradient import GradientAlgorithm
from voltrl.policies.heads import FORBIDDEN
from voltrl.settings import EvalSettings, PolicySettings, RolloutSettings, SetupError
from voltrl.settings.data import WorkerSettings
from voltrl.utils.imports import given_object
from voltrl.utils.objects import as_plain
from voltrl.utils.players import checked_player

_DATA_FILES = (".npz", ".npy", ".csv", ".h5", ".hdf5", ".parquet", ".pkl", ".json")


class BC(GradientAlgorithm):
    """Maximises the likelihood of a teacher's actions. It leaves the critic untrained."""

    algo: BCSettings

    def __init__(
        self, algo: BCSettings | None = None, policy: PolicySettings | None = None
    ) -> None:
        super().__init__(algo or BCSettings(), policy)

    def learn(self, batches: list[TrainBatch]) -> None:
        for minibatch in self.minibatches(batches, self.algo.minibatch_size):
            self.minimize(self._loss, minibatch)

    def _loss(self, minibatch: Minibatch) -> Tensor:
        group_losses = []
        for _, _, output in minibatch.groups:
            # A teacher may pick an absent item, which the policy cannot.
            log_prob = output.log_prob.where(output.log_prob > FORBIDDEN / 2, 0)
            self.record(cross_entropy=-log_prob, entropy=output.entropy)
            # The critic gets a zero gradient, as it does under DDP, so that clipping rounds alike.
            group_losses.append(0 * output.value - log_prob)
        return self.mean_loss(minibatch, group_losses)


def _require_player(teacher: object) -> None:
    if isinstance(teacher, str | os.PathLike):
        what, is_data = os.fspath(teacher), Path(teacher).suffix.lower() in _DATA_FILES
    else:
        what, is_data = f"a {type(teacher).__name__}", not callable(teacher)
    # A name with a colon is a scripted player, which may well read such a file.
    if is_data and not re.match(r"\w\w+:", what):
        raise SetupError(
            f"A teacher plays in the environment, and {what} can only be read. "
            "Give a run, a checkpoint, or a function that chooses actions."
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
