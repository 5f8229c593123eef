"""Workers as processes on this machine.

`ProcessPoolExecutor` is not used, because it waits for ever if its worker dies in mid-answer.
"""

import multiprocessing
import os
import signal
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from voltrl.collectors.rollouts import Rollout
from voltrl.collectors.workers import launching
from voltrl.collectors.workers.pool import Backend, WorkerHandle
from voltrl.collectors.workers.worker import RolloutWorker


class Processes(Backend):
    def launch(self) -> "WorkerProcess":
        return WorkerProcess()


class WorkerProcess(WorkerHandle):
    def __init__(self) -> None:
        context = launching.worker_context()
        self._pipe, theirs = context.Pipe()
        self.action_pipe, their_action_pipe = context.Pipe()
        """The pipe on which a worker that only steps asks for actions. A call would be too slow."""
        self._process = context.Process(target=_serve, args=(theirs, their_action_pipe))
        with launching.blocking_stop_signals(), launching.hiding_an_unguarded_script():
            self._process.start()
        theirs.close()
        their_action_pipe.close()
        self._sending, self._receiving = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._started = self._sending.submit(self._handshake, dict(os.environ))

    def call(self, *arguments: Any) -> Future[Any]:
        sent = self._sending.submit(self._send, arguments)
        return self._receiving.submit(self._answer, sent)

    def wake(self) -> None:
        """Tell the worker that its actions are ready. Its death shows at the next wait."""
        with suppress(OSError):
            self.action_pipe.send_bytes(b"")

    def kill(self) -> None:
        self._process.kill()
        self._process.join()
        for threads in (self._sending, self._receiving):
            threads.shutdown(cancel_futures=True)
        self._pipe.close()
        self.action_pipe.close()

    def _handshake(self, variables: dict[str, str]) -> None:
        """Wait for the process to start, and send it the environment variables."""
        # On Windows, the pipe stays open if the process dies before it has taken its end.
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


def _serve(pipe: Connection, action_pipe: Connection) -> None:
    learner = multiprocessing.parent_process()
    assert learner is not None
    launching.leave_signals_to(learner)
    launching.end_with(learner)
    for each in (pipe, action_pipe) if hasattr(os, "register_at_fork") else ():
        # A simulator's child process would otherwise hold the pipe, and hide this worker's death.
        os.set_inheritable(each.fileno(), False)
        os.register_at_fork(after_in_child=each.close)
    with suppress(EOFError, ConnectionError):
        pipe.send(None)
        os.environ.update(pipe.recv())
        worker = RolloutWorker(action_pipe)
        while True:
            pipe.send(_in_few_blocks(worker.call(*pipe.recv())))


def _in_few_blocks(answer: Any) -> Any:
    """Consolidate a rollout's tensors, since each block of shared memory costs a handshake."""
    for trajectories in answer.groups.values() if isinstance(answer, Rollout) else ():
        trajectories.steps = trajectories.steps.consolidate(share_memory=True)
    return answer
