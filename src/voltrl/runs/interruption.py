"""Stopping cleanly on a signal.

A run finishes its update, saves, and exits with status 128 plus the signal's number. The signal may
go to one rank or to all processes, and a worker passes SIGTERM and SIGUSR1 on to its learner.
Windows has only Ctrl-C and Ctrl-Break.

If stopping takes more than 10 seconds, the run exits without another save. That loses little, since
a run saves before each evaluation that it waits for, and after every update whenever updates take
over 5 seconds. A save that has begun is allowed to finish. Under `workers=0`, an environment that
hangs in compiled code holds up the exit.
"""

import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from threading import Lock, Thread, current_thread, main_thread
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

from voltrl.data.env import EnvDataModule
from voltrl.learning.algorithm import Algorithm
from voltrl.objectives.ranks import gather
from voltrl.runs.checkpoints import GRACE_SECONDS, LatestCheckpoint, saves_soon
from voltrl.utils.signals import POSIX_SIGNALS, STOP_SIGNALS

# Launchers pass on a signal that this process got too, so a prompt repeat is only an echo.
_ECHO_SECONDS = 1.0
_END = 0


class SignalWatch:
    """Notes the first stop signal, and ends the process if the run has not stopped in time.

    It listens in a thread, since Python's handlers wait for as long as a collective does.
    While `saving` is held, only a second Ctrl-C ends the process.
    In a process that it does not own, such as a notebook's, Ctrl-C raises KeyboardInterrupt.
    """

    def __init__(
        self, saving: Lock, how_to_continue: Callable[[], str], owns_process: bool = True
    ) -> None:
        self.received = 0
        self._owns_process, self._given_up = owns_process, False
        self._saving, self._how_to_continue = saving, how_to_continue

    @contextmanager
    def watching(
        self, on_signal: Callable[[int], None], before_exit: Callable[[], None]
    ) -> Iterator[None]:
        """Call `on_signal` for the first signal, and `before_exit` before ending the process."""
        if current_thread() is not main_thread():
            yield
            return
        # Windows can select on a socket, but not on a pipe.
        self._reading, writing = socket.socketpair()
        writing.setblocking(False)
        handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
        wakeup = signal.set_wakeup_fd(writing.fileno())
        thread = Thread(target=self._watch, args=[on_signal, before_exit])
        thread.start()
        self.take_handlers()
        try:
            yield
        finally:
            signal.set_wakeup_fd(wakeup)
            writing.send(bytes([_END]))
            thread.join()
            self._reading.close()
            writing.close()
            for number, handler in handlers.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def take_handlers(self) -> None:
        for number in STOP_SIGNALS if current_thread() is main_thread() else ():
            signal.signal(number, self._receive)

    def _receive(self, number: int, _: Any = None) -> None:
        self.received = self.received or number
        if self._given_up:
            raise KeyboardInterrupt

    def _watch(self, on_signal: Callable[[int], None], before_exit: Callable[[], None]) -> None:
        while (number := self._next(None)) not in STOP_SIGNALS:
            if number == _END:
                return
        self._receive(number)
        on_signal(number)
        began = time.monotonic()
        while time.monotonic() - began < GRACE_SECONDS or self._saving.locked():
            number = self._next(0.2)
            if number == _END:
                return
            if number == signal.SIGINT and time.monotonic() - began > _ECHO_SECONDS:
                break
        if self.received == signal.SIGINT and not self._owns_process:
            self._given_up = True
            before_exit()
            # Only a real signal breaks off a system call that is waiting.
            if POSIX_SIGNALS:
                signal.pthread_kill(main_thread().ident or 0, signal.SIGINT)
            else:
                signal.raise_signal(signal.SIGINT)
            return
        try:
            before_exit()
            text = f"\nStopped. To go on from the last checkpoint, {self._how_to_continue()}"
            print(text, file=sys.stderr, flush=True)
        finally:
            os._exit(128 + self.received)

    def _next(self, seconds: float | None) -> int | None:
        ready, _, _ = select.select([self._reading], [], [], seconds)
        return self._reading.recv(1)[0] if ready else None


class Stopped(SystemExit):
    """All ranks have agreed to stop, and have saved."""


class SaveOnSignal(Callback):
    """Finishes the update in hand, saves, and exits with the shell's status for the signal.

    Lightning's own handling would save in mid-update, and deadlocks if all ranks are signalled.
    It must come after `latest` among the callbacks.
    """

    def __init__(
        self,
        latest: LatestCheckpoint,
        how_to_continue: Callable[[], str],
        owns_process: bool = True,
    ) -> None:
        self._latest = latest
        self._watch = SignalWatch(latest.saving, how_to_continue, owns_process)

    @property
    def received(self) -> int:
        """The signal's number, or 0."""
        return self._watch.received

    def watching(self, trainer: Trainer, data: EnvDataModule) -> AbstractContextManager[None]:
        """A context for all of `fit`, whose start and teardown can be as slow as an update."""
        return self._watch.watching(partial(_pass_on, trainer, data), partial(_kill_ranks, trainer))

    def on_train_start(self, trainer: Trainer, algorithm: Algorithm) -> None:
        # Lightning has just installed a SIGTERM handler of its own.
        self._watch.take_handlers()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if not saves_soon(trainer):
            self._stop_if_asked(trainer)

    def on_validation_start(self, trainer: Trainer, algorithm: Algorithm) -> None:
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
            cluster = getattr(trainer.strategy, "cluster_environment", None)
            launched = isinstance(cluster, LightningEnvironment)
            raise Stopped(0 if launched and trainer.local_rank else 128 + self.received)


def _pass_on(trainer: Trainer, data: EnvDataModule, number: int) -> None:
    if trainer.world_size == 1:
        # Several ranks can only save together, so there a rank that gave up would gain nothing.
        data.stop_requested.set()
    elif trainer.strategy.launcher is not None and POSIX_SIGNALS:
        trainer.strategy.launcher.kill(signal.Signals(number))


def _kill_ranks(trainer: Trainer) -> None:
    if trainer.world_size > 1 and trainer.strategy.launcher is not None:
        # On Windows, sending SIGTERM does what SIGKILL does elsewhere.
        trainer.strategy.launcher.kill(getattr(signal, "SIGKILL", signal.SIGTERM))
