"""Evaluating in processes of their own, while training goes on.

There is one such process for each worker, and at least one, and each takes about as much memory as
a worker. A best checkpoint holds the weights that played. If a score reaches `stop_at_score`,
training pauses, and the present weights are evaluated and confirmed. Evaluations that an
interruption cuts off are not made up for, and a continued run evaluates other episodes than an
unbroken one.

By default training waits if it has a callback of the user's, since that may assume, as Lightning's
`ModelCheckpoint` does, that a score belongs to the present weights. It always waits under a plain
Trainer, on several ranks, with environments on a GPU, and with a single instance.
"""

import time
from pathlib import Path
from typing import Any, NamedTuple

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar

from voltrl.collectors.monitor import join_episodes
from voltrl.collectors.workers.launching import worker_context
from voltrl.collectors.workers.pool import RunningJob
from voltrl.data.env import EnvDataModule
from voltrl.learning.algorithm import Algorithm
from voltrl.runs.checkpoints import (
    AtomicCheckpointIO,
    BestCheckpoints,
    LatestCheckpoint,
    saves_soon,
)
from voltrl.runs.performance import PerfMonitor
from voltrl.settings import SetupError
from voltrl.utils.devices import CPU

# Through these, code could see a score and take it for that of the present weights.
_HOOKS = [name for name in dir(Callback) if name.startswith("on_validation")]


class _Pending(NamedTuple):
    job: RunningJob
    axes: dict[str, float]
    """Where the run stood when the evaluation began."""


class EvaluateBeside(Callback):
    """Starts each epoch's evaluation, and later logs it for the weights that it played.

    Lightning's validation is kept for the evaluations that speak of the present weights: the last
    one, and one that follows a score of `stop_at_score`. It must come after the `Budget`.
    """

    def __init__(self, best: BestCheckpoints, latest: LatestCheckpoint) -> None:
        self._best, self._latest = best, latest
        self._pending: _Pending | None = None
        self._usual_interval: int | float | None = None

    def on_fit_start(self, trainer: Trainer, algorithm: Algorithm) -> None:
        data = algorithm.env_data
        wanted, obstacle = data.evaluation.beside_training, _obstacle(trainer, data)
        if wanted is True and obstacle:
            raise SetupError(f"eval.beside_training=true cannot be had {obstacle}. Set it to auto.")
        if wanted == "auto":
            wanted = not obstacle and _pays(data) and not _is_watched(trainer, algorithm)
        data.evaluates_beside = algorithm.defers_evaluation = wanted
        if wanted:
            # The server that forks workers then imports its libraries while the first epoch runs.
            worker_context()

    def on_train_batch_end(self, trainer: Trainer, algorithm: Algorithm, *_: Any) -> None:
        if not self._pending or not (self._pending.job.poll() or saves_soon(trainer)):
            return
        score, target = self._finish(trainer, algorithm), algorithm.stop_at_score
        if target is not None and score >= target:
            # Only the present weights can end the run, so those are evaluated after this rollout.
            self._usual_interval, trainer.val_check_batch = trainer.val_check_batch, 1
            algorithm.defers_evaluation = False

    def on_train_batch_start(self, trainer: Trainer, algorithm: Algorithm, *_: Any) -> None:
        if self._usual_interval is not None:
            trainer.val_check_batch, self._usual_interval = self._usual_interval, None
            algorithm.defers_evaluation = True

    def on_train_epoch_end(self, trainer: Trainer, algorithm: Algorithm) -> None:
        data = algorithm.env_data
        if not data.evaluates_beside or algorithm.progress.evaluated or self._pending:
            return
        if algorithm.is_worth_evaluating:
            self._pending = _Pending(data.begin_evaluation(), algorithm.axes())
            if self._best.save_top_k:
                trainer.save_checkpoint(self._candidate, weights_only=False)

    def on_validation_start(self, trainer: Trainer, algorithm: Algorithm) -> None:
        # A later callback may have stopped the run, and the last score must be the last logged.
        self.on_train_end(trainer, algorithm)

    def on_train_end(self, trainer: Trainer, algorithm: Algorithm) -> None:
        if self._pending:
            self._finish(trainer, algorithm)

    def on_exception(self, *_: Any) -> None:
        self._candidate.unlink(missing_ok=True)

    @property
    def _candidate(self) -> Path:
        # Named as a draft, so that the next command clears it away if this one is killed.
        return Path(str(self._best.dirpath), ".evaluating.partial")

    def _finish(self, trainer: Any, algorithm: Algorithm) -> float:
        assert self._pending is not None
        (job, axes), self._pending = self._pending, None
        began, episodes = time.perf_counter(), join_episodes(job.results())
        for monitor in (x for x in trainer.callbacks if isinstance(x, PerfMonitor)):
            monitor.seconds["evaluating"] += (time.perf_counter() - began) * trainer.training
        score = algorithm.log_deferred(episodes, axes)
        self._best.offer(self._candidate, algorithm.progress)
        # `last.ckpt` lists the best checkpoints, of which one may just have gone.
        self._latest.is_due = True
        self._candidate.unlink(missing_ok=True)
        return score


def _obstacle(trainer: Trainer, data: EnvDataModule) -> str | None:
    saves_itself = type(trainer.strategy.checkpoint_io) is AtomicCheckpointIO
    obstacles = {
        "with several ranks": trainer.world_size > 1,
        "with a single instance of the environment": data.probed.single_instance,
        "with environments on a GPU": data.env_device != CPU,
        "with a CheckpointIO of yours": not saves_itself,
        "with the Trainer's own limits on validation": (
            trainer.limit_val_batches == 0 or trainer.check_val_every_n_epoch != 1
        ),
    }
    return next((text for text, holds in obstacles.items() if holds), None)


def _pays(data: EnvDataModule) -> bool:
    """Whether a core is free, or else idle while the learner or a worker waits for the other."""
    # Workers that only step take turns in two halves.
    return bool(data.workers) and data.local_workers / (1 + data.batches_inference) < data.cores


def _is_watched(trainer: Trainer, algorithm: Algorithm) -> bool:
    """Whether code of the user's may act on evaluations."""
    callbacks = (x for x in trainer.callbacks if not isinstance(x, ProgressBar))  # type: ignore[attr-defined]
    hooks = [getattr(algorithm, name) for name in ("validation_step", *_HOOKS)]
    hooks += [algorithm.env_data.evaluate, algorithm.env_data.val_dataloader]
    foreign_hook = any(not x.__module__.startswith(("voltrl.", "lightning.")) for x in hooks)
    return foreign_hook or any(not type(x).__module__.startswith("voltrl.") for x in callbacks)
