"""Stopping cleanly on Ctrl-C or SIGTERM."""

import signal
import threading
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from voltrl.data.ranks import gather
from voltrl.runs.checkpoints import LatestCheckpoint


class Interrupted(SystemExit):
    """The run was saved and stopped. The exit status is the shell's usual one for the signal."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)


class SaveOnSignal(Callback):
    """Finishes the update in hand, saves, and raises `Interrupted`. A second Ctrl-C stops at once.

    Lightning's own handling would save in mid-update, and deadlocks if all ranks are signalled.
    """

    def __init__(self, latest: LatestCheckpoint) -> None:
        self._latest = latest
        self._received = 0
        self._replaced: dict[int, Any] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if threading.current_thread() is threading.main_thread():
            numbers = (signal.SIGINT, signal.SIGTERM)
            self._replaced = {number: signal.signal(number, self._note) for number in numbers}

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if number := max(gather(self._received)):
            self._latest.save(trainer)
            raise Interrupted(number)

    def on_train_end(self, *_: Any) -> None:
        while self._replaced:
            signal.signal(*self._replaced.popitem())

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()

    def _note(self, number: int, _: Any) -> None:
        if number == self._received == signal.SIGINT:
            raise KeyboardInterrupt
        self._received = number
