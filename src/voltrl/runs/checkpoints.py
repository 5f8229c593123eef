"""Which checkpoints are written, and when."""

import time
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from voltrl.algorithms.base import Algorithm
from voltrl.policies.stored import read_safely
from voltrl.runs.files import replacing
from voltrl.settings.run import CheckpointSettings


class LatestCheckpoint(Callback):
    """Keeps `last.ckpt` fresh, with any replay buffers, and writes the numbered checkpoints.

    `ModelCheckpoint` cannot: under manual optimisation it ignores its time interval, and it moves
    its `last.ckpt` only when the score is among the best.
    """

    def __init__(self, path: Path, settings: CheckpointSettings) -> None:
        self._path = path
        self._settings = settings
        self._saved_at = time.monotonic()

    def save(self, trainer: Trainer) -> None:
        algorithm = cast(Algorithm, trainer.lightning_module)
        # First, and under a name of its own, so that whichever `last.ckpt` survives has its file.
        if (bulky := algorithm.data.bulky_state()) is not None:
            with replacing(self._side_file(algorithm, trainer.global_rank), binary=True) as file:
                torch.save(bulky, file)
            trainer.strategy.barrier()
        trainer.save_checkpoint(self._path, weights_only=False)
        if trainer.is_global_zero:
            current = {self._side_file(algorithm, rank) for rank in range(trainer.world_size)}
            for old in set(self._path.parent.glob("replay-*-rank*.pt")) - current:
                old.unlink()
        self._saved_at = time.monotonic()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        algorithm = cast(Algorithm, pl_module)
        path = self._side_file(algorithm, trainer.global_rank)
        if trainer.ckpt_path is not None and path.exists():
            algorithm.data.load_bulky_state(read_safely(path, "Delete it to go on without it."))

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

    def _side_file(self, algorithm: Algorithm, rank: int) -> Path:
        return self._path.with_name(f"replay-{algorithm.progress.env_steps}-rank{rank}.pt")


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
