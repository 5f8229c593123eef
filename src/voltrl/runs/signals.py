"""Hearing a stop signal, and making sure that the process is gone soon after."""

import os
import select
import signal
import sys
import time
from collections.abc import Callable
from threading import Lock, Thread
from typing import Any

from voltrl.settings.run import STOP_SIGNALS

GRACE_SECONDS = 10.0
# Launchers pass on a signal that this process got too, so a prompt repeat is only an echo.
_ECHO_SECONDS = 1.0
_END = 0


class SignalWatch:
    """Notes the first stop signal. Unless it is stopped within the grace, it ends the process.

    It listens in a thread, since Python's handlers wait for as long as a collective does.

    Args:
        saving: while this is held, only a second Ctrl-C ends the process.
    """

    def __init__(self, saving: Lock) -> None:
        self.received = 0
        self._saving = saving
        self._thread: Thread | None = None
        self._handlers: dict[signal.Signals, Any] = {}

    def start(self, on_signal: Callable[[int], None]) -> None:
        self._reading, self._writing = os.pipe()
        os.set_blocking(self._writing, False)
        self._handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
        self._wakeup = signal.set_wakeup_fd(self._writing)
        self._thread = Thread(target=self._watch, args=[on_signal], daemon=True)
        self._thread.start()
        self.take_handlers()

    def take_handlers(self) -> None:
        for number in STOP_SIGNALS if self._thread else ():
            signal.signal(number, self._note)

    def stop(self) -> None:
        if self._thread is None:
            return
        signal.set_wakeup_fd(self._wakeup)
        os.write(self._writing, bytes([_END]))
        self._thread.join()
        self._thread = None
        os.close(self._reading)
        os.close(self._writing)

    def restore_handlers(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _note(self, number: int, _: Any = None) -> None:
        self.received = self.received or number

    def _watch(self, on_signal: Callable[[int], None]) -> None:
        while (number := self._next(None)) not in STOP_SIGNALS:
            if number == _END:
                return
        self._note(number)
        on_signal(number)
        began = time.monotonic()
        while time.monotonic() - began < GRACE_SECONDS or self._saving.locked():
            number = self._next(0.2)
            if number == _END:
                return
            if number == signal.SIGINT and time.monotonic() - began > _ECHO_SECONDS:
                break
        text = "\nStopped. The same command continues the run from its last checkpoint."
        print(text, file=sys.stderr, flush=True)
        os._exit(128 + self.received)

    def _next(self, seconds: float | None) -> int | None:
        ready, _, _ = select.select([self._reading], [], [], seconds)
        return os.read(self._reading, 1)[0] if ready else None
