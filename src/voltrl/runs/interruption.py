"""Stopping cleanly on a signal."""

import signal
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

from voltrl.data.base import EnvDataModule
from voltrl.data.ranks import gather
from voltrl.runs.checkpoints import LatestCheckpoint, saves_soon
from voltrl.runs.signals import SignalWatch
from voltrl.settings.run import POSIX_SIGNALS


class Stopped(SystemExit):
    """All ranks have agreed to stop, and have saved."""


class SaveOnSignal(Callback):
    """Finishes the update in hand, saves, and exits with the shell's status for the signal.

    Lightning's own handling would save in mid-update, and deadlocks if all ranks are signalled.
    It must come after `latest` among the callbacks.
    """

    def __init__(self, latest: LatestCheckpoint) -> None:
        self._latest = latest
        self._watch = SignalWatch(latest.saving)

    @property
    def received(self) -> int:
        """The signal's number, or 0."""
        return self._watch.received

    def watching(self, trainer: Trainer, data: EnvDataModule) -> AbstractContextManager[None]:
        """To go around `fit`, whose start and whose teardown can be as slow as any update."""
        return self._watch.watching(partial(_spread, trainer, data), partial(_kill_ranks, trainer))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning has put in a handler of its own since.
        self._watch.take_handlers()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if not saves_soon(trainer):
            self._stop_if_asked(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._stop_if_asked(trainer)

    def on_train_epoch_end(self, trainer: Trainer, *_: Any) -> None:
        if not trainer.should_stop:
            self._stop_if_asked(trainer)

    def _stop_if_asked(self, trainer: Trainer) -> None:
        if number := max(gather(self.received)):
            self._watch.received = self.received or number
            self._latest.save_if_changed(trainer)
            # Lightning kills the first rank as soon as one that it launched ends with an error.
            launched = isinstance(
                getattr(trainer.strategy, "cluster_environment", None), LightningEnvironment
            )
            raise Stopped(0 if launched and trainer.local_rank else 128 + self.received)


def _spread(trainer: Trainer, data: EnvDataModule, number: int) -> None:
    if trainer.world_size == 1:
        # Several ranks can only save together, so there a rank that gave up would gain nothing.
        data.hurry.set()
    elif trainer.strategy.launcher is not None and POSIX_SIGNALS:
        trainer.strategy.launcher.kill(signal.Signals(number))


def _kill_ranks(trainer: Trainer) -> None:
    if trainer.world_size > 1 and trainer.strategy.launcher is not None:
        # On Windows, sending SIGTERM does what SIGKILL does elsewhere.
        trainer.strategy.launcher.kill(getattr(signal, "SIGKILL", signal.SIGTERM))
