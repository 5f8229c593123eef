"""A teacher's play, for cloning."""

from typing import Literal

from voltrl.data.collecting import BackendName
from voltrl.data.rollouts import RolloutDataModule
from voltrl.settings import EnvSettings, EvalSettings, RolloutSettings, WorkerSettings
from voltrl.settings.games import checked_player


class DemonstrationDataModule(RolloutDataModule):
    """Each batch is one rollout in which the teacher made every decision.

    Args:
        teacher: named as a rival is. `auto` takes the environment's recordings if it has been
            given some, and otherwise its usual rival.
        env, rollout, eval, workers, seed, backend, worker: as for `RolloutDataModule`.
    """

    def __init__(
        self,
        env: EnvSettings,
        rollout: RolloutSettings | None = None,
        teacher: str = "auto",
        eval: EvalSettings | None = None,
        workers: int | Literal["auto"] = "auto",
        seed: int = 0,
        backend: BackendName = "process",
        worker: WorkerSettings | None = None,
    ) -> None:
        super().__init__(env, rollout, eval, workers, seed, backend, worker)
        self.teacher = checked_player("teacher", teacher, "auto", *env.scripts)
