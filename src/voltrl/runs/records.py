"""Keeping a run folder's records up to date."""

from contextlib import suppress
from typing import Any, cast

import torch
from lightning.pytorch import Callback, Trainer

from voltrl.learning.algorithm import Algorithm
from voltrl.runs.budget import Budget
from voltrl.runs.folder import RunFolder
from voltrl.runs.interruption import SaveOnSignal
from voltrl.runs.loggers import MetricsFile


class RunSummary(Callback):
    """Writes `config.yaml` and `summary.json` once the settings have proved workable, and keeps
    `metrics.csv` in step with the checkpoints.

    While the run goes on its status is `interrupted`, which is what it will be if it is killed.
    """

    def __init__(
        self, folder: RunFolder, budget: Budget, metrics: MetricsFile, signals: SaveOnSignal
    ) -> None:
        self._folder, self._budget, self._metrics, self._signals = folder, budget, metrics, signals
        self._started = False

    def setup(self, trainer: Trainer, algorithm: Algorithm, stage: str) -> None:
        # A rank that an outside launcher has started cannot know a new folder's number.
        self._folder.path = trainer.strategy.broadcast(self._folder.path)
        self._metrics.folder = self._folder.path

    def on_train_start(self, trainer: Trainer, algorithm: Algorithm) -> None:
        # A folder needs a summary to count as a run, and its format must not run ahead of the rest.
        if not self._folder.summary:
            self._summarize(trainer, "interrupted", starting=True)
        if trainer.is_global_zero:
            self._folder.write_config()
        self._summarize(trainer, "interrupted", starting=True)
        self._metrics.rewrite()
        for logger in trainer.loggers:
            # Under a key of its own, since a wandb sweep overwrites the keys that it sets.
            logger.log_hyperparams({"config": self._folder.config})

    def on_train_epoch_end(self, trainer: Trainer, algorithm: Algorithm) -> None:
        self._summarize(trainer, "interrupted")

    def on_fit_end(self, trainer: Trainer, algorithm: Algorithm) -> None:
        self._summarize(trainer, "finished")

    def on_exception(
        self, trainer: Trainer, algorithm: Algorithm, exception: BaseException
    ) -> None:
        asked = self._signals.received or isinstance(exception, KeyboardInterrupt)
        # The disk may be full, and the other callbacks still have to hear of this.
        with suppress(OSError):
            self._summarize(trainer, "interrupted" if asked else "failed")

    def state_dict(self) -> dict[str, Any]:
        self._metrics.sync()
        return {"rows": self._metrics.rows}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._metrics.rows = state_dict["rows"]

    def _summarize(self, trainer: Trainer, status: str, starting: bool = False) -> None:
        if trainer.is_global_zero and (starting or self._started):
            algorithm = cast(Algorithm, trainer.lightning_module)
            progress, label = algorithm.progress, algorithm.policy.env_spec.label
            self._folder.write_summary(
                status,
                env_steps=progress.env_steps,
                episodes=progress.episodes,
                wall_seconds=self._budget.seconds,
                eval_score=progress.eval_score,
                stopped_by=self._budget.stopped_by,
                device=device_name(trainer),
                precision=trainer.precision,
                **({"label": label} if label else {}),
            )
            self._started = True


def device_name(trainer: Trainer) -> str:
    """Such as `cpu`, or `2 x cuda (NVIDIA H100)`."""
    device, ranks = trainer.strategy.root_device, trainer.world_size
    model = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    return f"{ranks} x " * (ranks > 1) + device.type + model
