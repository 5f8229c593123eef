"""Workers as processes on this machine.

Not under `ProcessPoolExecutor`, which waits for ever if its worker dies in mid-answer.
"""

import fcntl
import multiprocessing
import os
import signal
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from voltrl.acting.launching import worker_context
from voltrl.acting.sampler import Rollout
from voltrl.acting.station import Station, Weights
from voltrl.settings.run import STOP_SIGNALS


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
        self._process = context.Process(target=_serve, args=(theirs, dict(os.environ)))
        self._process.start()
        theirs.close()
        self._sending, self._receiving = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    def call(self, *arguments: Any) -> Future[Any]:
        sent = self._sending.submit(self._pipe.send, arguments)
        return self._receiving.submit(self._answer, sent)

    def moved(self) -> None:
        return None

    def kill(self) -> None:
        self._process.kill()
        self._process.join()
        for threads in (self._sending, self._receiving):
            threads.shutdown(cancel_futures=True)
        self._pipe.close()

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


def _serve(pipe: Connection, variables: dict[str, str]) -> None:
    os.environ.update(variables)
    learner = multiprocessing.parent_process()
    assert learner is not None

    def pass_on(number: int, _: Any) -> None:
        # It is for the learner to wind down. Ctrl-C reaches it anyway, and twice means "at once".
        if number != signal.SIGINT and learner.pid and learner.is_alive():
            os.kill(learner.pid, number)

    for number in STOP_SIGNALS:
        signal.signal(number, pass_on)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    # The learner's end closes this pipe, and SIGIO then ends this process, wherever it is stuck.
    fcntl.fcntl(learner.sentinel, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(learner.sentinel, fcntl.F_SETFL, os.O_ASYNC)
    if not learner.is_alive():
        return
    # A child of the environment's would otherwise hold the pipe open, and hide this one's death.
    os.set_inheritable(pipe.fileno(), False)
    os.register_at_fork(after_in_child=pipe.close)
    station = Station()
    with suppress(EOFError, ConnectionError):
        while True:
            pipe.send(_in_few_blocks(station.call(*pipe.recv())))


def _in_few_blocks(answer: Any) -> Any:
    """Tensors travel in shared memory, and each block of it costs a handshake."""
    for sequences in answer.groups.values() if isinstance(answer, Rollout) else ():
        sequences.rows = sequences.rows.consolidate(share_memory=True)
    return answer
