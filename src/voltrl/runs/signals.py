"""Hearing a stop signal, and making sure that the process is gone soon after."""

import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock, Thread, current_thread, main_thread
from typing import Any

from voltrl.settings.run import STOP_SIGNALS

GRACE_SECONDS = 10.0
# Launchers pass on a signal that this process got too, so a prompt repeat is only an echo.
_ECHO_SECONDS = 1.0
_END = 0


class SignalWatch:
    """Notes the first stop signal. Unless the watch is over within the grace, it ends the process.

    It listens in a thread, since Python's handlers wait for as long as a collective does.

    Args:
        saving: while this is held, only a second Ctrl-C ends the process.
    """

    def __init__(self, saving: Lock) -> None:
        self.received = 0
        self._saving = saving

    @contextmanager
    def watching(
        self, on_signal: Callable[[int], None], before_exit: Callable[[], None]
    ) -> Iterator[None]:
        """`on_signal` hears of the first one. `before_exit` runs if the process has to be ended."""
        if current_thread() is not main_thread():
            yield
            return
        # Not a pipe, which Windows cannot select on.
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
            signal.signal(number, self._note)

    def _note(self, number: int, _: Any = None) -> None:
        self.received = self.received or number

    def _watch(self, on_signal: Callable[[int], None], before_exit: Callable[[], None]) -> None:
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
        try:
            before_exit()
            print(text, file=sys.stderr, flush=True)
        finally:
            os._exit(128 + self.received)

    def _next(self, seconds: float | None) -> int | None:
        ready, _, _ = select.select([self._reading], [], [], seconds)
        return self._reading.recv(1)[0] if ready else None
