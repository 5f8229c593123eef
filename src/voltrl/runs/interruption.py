"""Stopping cleanly on Ctrl-C or SIGTERM."""

import signal
import threading
import time
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from voltrl.data.ranks import gather
from voltrl.runs.checkpoints import LatestCheckpoint
from voltrl.settings.run import STOP_SIGNALS

_ECHO_SECONDS = 1.0


class Interrupted(SystemExit):
    """The run was asked to stop. The exit status is the shell's usual one for the signal."""

    def __init__(self, signal_number: int, saved: bool) -> None:
        super().__init__(128 + signal_number)
        self.saved = saved


class SaveOnSignal(Callback):
    """Finishes the update in hand, saves, and raises `Interrupted`. A second signal stops at once.

    Lightning's own handling would save in mid-update, and deadlocks if all ranks are signalled.
    """

    def __init__(self, latest: LatestCheckpoint) -> None:
        self._latest = latest
        self._received = 0
        self._received_at = 0.0
        self._replaced: dict[int, Any] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if threading.current_thread() is threading.main_thread():
            self._replaced = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if number := max(gather(self._received)):
            self._latest.save(trainer)
            raise Interrupted(number, saved=True)

    def on_train_epoch_end(self, trainer: Trainer, *_: Any) -> None:
        if not trainer.should_stop:
            self.on_train_batch_end(trainer)

    def on_train_end(self, *_: Any) -> None:
        while self._replaced:
            signal.signal(*self._replaced.popitem())

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()

    def _note(self, number: int, _: Any) -> None:
        # Launchers pass on a signal that this process got too, so a prompt repeat is only an echo.
        if not self._received:
            self._received, self._received_at = number, time.monotonic()
        elif time.monotonic() - self._received_at > _ECHO_SECONDS:
            raise Interrupted(number, saved=False)
