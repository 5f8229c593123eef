"""Which checkpoints are written, and when."""

import time
from pathlib import Path
from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from voltrl.algorithms.base import Algorithm
from voltrl.settings.run import CheckpointSettings


class LatestCheckpoint(Callback):
    """Keeps `last.ckpt` fresh, and writes the numbered checkpoints.

    `ModelCheckpoint` cannot: under manual optimisation it ignores its time interval, and it moves
    its `last.ckpt` only when the score is among the best.
    """

    def __init__(self, path: Path, settings: CheckpointSettings) -> None:
        self._path = path
        self._settings = settings
        self._saved_at = time.monotonic()

    def save(self, trainer: Trainer) -> None:
        trainer.save_checkpoint(self._path, weights_only=False)
        self._saved_at = time.monotonic()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        progress = cast(Algorithm, pl_module).progress
        if progress.just_passed(self._settings.numbered_every_steps):
            numbered = self._path.with_name(f"step-{progress.env_steps}.ckpt")
            trainer.save_checkpoint(numbered, weights_only=False)
        due = time.monotonic() - self._saved_at >= self._settings.every_seconds
        if trainer.strategy.reduce_boolean_decision(due, all=False):
            self.save(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.save(trainer)


class BestCheckpoints(ModelCheckpoint):
    """Keeps the best few as `best-<env_steps>-score=<score>.ckpt`."""

    def __init__(self, folder: Path, keep: int) -> None:
        super().__init__(
            folder,
            monitor="eval/score",
            mode="max",
            save_top_k=keep,
            save_on_train_epoch_end=False,
            enable_version_counter=False,
        )

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        progress = cast(Algorithm, pl_module).progress
        self.filename = f"best-{progress.env_steps}-score={progress.eval_score or 0:.4g}"
        super().on_validation_end(trainer, pl_module)
