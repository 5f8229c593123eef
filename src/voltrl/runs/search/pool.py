"""The processes in which a search trains, so that a crash costs only one trial."""

import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

from voltrl.collectors.workers import launching
from voltrl.collectors.workers.shipping import Shipped
from voltrl.utils.errors import SetupError
from voltrl.utils.flat import Flat
from voltrl.utils.signals import POSIX_SIGNALS, STOP_SIGNALS

# A run has ten seconds to save after a signal.
_SECONDS_TO_STOP = 12


class Job(NamedTuple):
    name: Any
    train: Shipped
    """A function and the settings to call it with."""
    log: Path


class _Slot(NamedTuple):
    process: Any
    pipe: Connection


class Pool:
    """Each process is kept for the next job, since importing Lightning takes seconds."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._idle: list[_Slot] = []
        self._busy: dict[_Slot, Job] = {}

    @property
    def has_room(self) -> bool:
        return len(self._busy) < self._size

    @property
    def is_busy(self) -> bool:
        return bool(self._busy)

    def start(self, job: Job) -> None:
        slot = self._idle.pop() if self._idle else _launch()
        self._busy[slot] = job
        # A process that has died shows that at the next wait.
        with suppress(OSError):
            slot.pipe.send((job.train, job.log))

    def next_ended(self) -> tuple[Any, str | None]:
        """Wait for a job, and return its name and what went wrong in it, if anything."""
        ends = {end: slot for slot in self._busy for end in (slot.pipe, slot.process.sentinel)}
        slot = ends[wait(list(ends))[0]]
        with suppress(EOFError, OSError):
            if slot.pipe.poll():
                error = slot.pipe.recv()
                self._idle.append(slot)
                return self._busy.pop(slot).name, error
        slot.process.join()
        slot.pipe.close()
        return self._busy.pop(slot).name, f"Its process ended with status {slot.process.exitcode}."

    def close(self) -> None:
        slots = [*self._idle, *self._busy]
        for process, pipe in slots:
            process.terminate()
            pipe.close()
        try:
            for process, _ in slots:
                process.join(_SECONDS_TO_STOP)
        finally:
            for process, _ in slots:
                process.kill()


def _launch() -> _Slot:
    context = launching.worker_context()
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, dict(os.environ)))
    with launching.blocking_stop_signals(), launching.hiding_an_unguarded_script():
        process.start()
    theirs.close()
    return _Slot(process, ours)


def _serve(pipe: Connection, variables: dict[str, str]) -> None:
    search = multiprocessing.parent_process()
    assert search is not None
    launching.end_with(search)
    os.environ.update(variables)
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        if sys.platform != "win32" and POSIX_SIGNALS:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        while True:
            pipe.send(_attempt(*pipe.recv()))


def _attempt(shipped: Shipped, log: Path) -> str | None:
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("a", 1, encoding="utf-8") as file:
        # Compiled code, and handlers of logging that were made earlier, write to these.
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
        train: Callable[[Flat], Any]
        try:
            train, settings = shipped.open()
            train(settings)
        except SetupError as error:
            print(f"Error: {error}", file=file)
            return str(error)
        except Exception as error:  # A trial may fail in any way.
            traceback.print_exc(file=file)
            return f"{error!r:.200}"
        finally:
            sys.stdout.flush()
    return None
