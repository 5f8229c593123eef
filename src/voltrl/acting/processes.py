"""Workers as processes on this machine.

Not under `ProcessPoolExecutor`, which waits for ever if its worker dies in mid-answer.
"""

import multiprocessing
import os
import signal
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from voltrl.acting.launching import blocking_stop_signals, worker_context
from voltrl.acting.lifetime import end_with, leave_signals_to
from voltrl.acting.sampler import Rollout
from voltrl.acting.station import Station, Weights


class Processes:
    """A `Backend`."""

    def launch(self) -> "WorkerProcess":
        return WorkerProcess()

    def share(self, weights: Weights) -> Weights:
        return weights

    def close(self) -> None:
        """The server that they are forked from serves later runs too."""


class WorkerProcess:
    """A `Link`."""

    def __init__(self) -> None:
        context = worker_context()
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,))
        with blocking_stop_signals():
            self._process.start()
        theirs.close()
        self._sending, self._receiving = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._started = self._sending.submit(self._handshake, dict(os.environ))

    def call(self, *arguments: Any) -> Future[Any]:
        sent = self._sending.submit(self._send, arguments)
        return self._receiving.submit(self._answer, sent)

    def moved(self) -> None:
        return None

    def kill(self) -> None:
        self._process.kill()
        self._process.join()
        for threads in (self._sending, self._receiving):
            threads.shutdown(cancel_futures=True)
        self._pipe.close()

    def _handshake(self, variables: dict[str, str]) -> None:
        """On Windows, the pipe stays open if the process dies before it has taken its end."""
        if self._pipe not in wait([self._pipe, self._process.sentinel]):
            raise EOFError
        self._pipe.recv()
        self._pipe.send(variables)

    def _send(self, arguments: tuple) -> None:
        self._started.result()
        self._pipe.send(arguments)

    def _answer(self, sent: Future[None]) -> Any:
        try:
            sent.result()
            return self._pipe.recv()
        except (EOFError, OSError) as error:
            self._process.join(1)
            status = self._process.exitcode
            if status is None:
                raise
            how = f"on {signal.Signals(-status).name}" if status < 0 else f"with status {status}"
            raise ChildProcessError(f"its process ended {how}") from error


def _serve(pipe: Connection) -> None:
    learner = multiprocessing.parent_process()
    assert learner is not None
    leave_signals_to(learner)
    end_with(learner)
    if hasattr(os, "register_at_fork"):
        # A child of the environment's would otherwise hold the pipe, and hide this one's death.
        os.set_inheritable(pipe.fileno(), False)
        os.register_at_fork(after_in_child=pipe.close)
    with suppress(EOFError, ConnectionError):
        pipe.send(None)
        os.environ.update(pipe.recv())
        station = Station()
        while True:
            pipe.send(_in_few_blocks(station.call(*pipe.recv())))


def _in_few_blocks(answer: Any) -> Any:
    """Tensors travel in shared memory, and each block of it costs a handshake."""
    for sequences in answer.groups.values() if isinstance(answer, Rollout) else ():
        sequences.rows = sequences.rows.consolidate(share_memory=True)
    return answer
