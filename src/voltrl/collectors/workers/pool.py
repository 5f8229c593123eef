"""Requesting rollouts from workers, and replacing those that fail.

Each worker runs TorchRL's single collector. Its multi-process and Ray collectors are not used: they
change the weights in mid-rollout, and cannot replace a worker.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from itertools import takewhile
from threading import Event
from typing import Any, Protocol

from voltrl.collectors.workers.shipping import Shipped
from voltrl.collectors.workers.worker import Failure, Job, Weights
from voltrl.policies.policy import Policy
from voltrl.settings import SetupError, WorkerSettings
from voltrl.utils.devices import CPU, move

_SECONDS_TO_START = 120
_SECONDS_TO_CLOSE = 2
_SECONDS_WHEN_STOPPING = 4

_log = logging.getLogger(__name__)


class WorkerHandle(Protocol):
    """The way to one `RolloutWorker`."""

    def call(self, *arguments: Any) -> Future[Any]:
        """Have it run `RolloutWorker.call`, after the calls made before."""

    def moved(self) -> "WorkerHandle | None":
        """A new worker to use instead, if a better place for one has come free."""
        return None

    def kill(self) -> None: ...


class Backend(Protocol):
    def launch(self) -> WorkerHandle: ...

    def share(self, weights: Weights) -> Any:
        """What calls are to carry in place of the weights."""
        return weights

    def close(self) -> None:
        return None


class WorkersLost(RuntimeError):
    """No rollout will come. Nothing of the learner's has changed since it began to wait."""


WorkerSetup = Callable[[int, int], Shipped]
"""Takes a worker's number and how many rollouts have been made in its place, at each (re)start."""


@dataclass(eq=False)
class WorkerPool:
    """Workers that collect rollouts on request.

    A request carries a copy of the weights, so a rollout is made by one whole version of them.
    Workers do nothing unasked, so the caller bounds both the queue and the samples' age. A new
    worker takes over the unfinished requests of the one that it replaces, so no rollout is smaller.
    """

    backend: Backend
    count: int
    policy: Policy
    setup: WorkerSetup
    settings: WorkerSettings
    stop_requested: Event
    """Once it is set, nobody is replaced or waited long for."""

    def __post_init__(self) -> None:
        self._workers = [Supervisor(number, self) for number in range(self.count)]
        self._looked_at = time.monotonic()
        self.may_move = True
        """Whether a sound worker may be given up for a new one in a better place."""

    @property
    def busy(self) -> int:
        """Workers that are collecting at this moment."""
        return sum(not each.requests[-1].future.done() for each in self._workers if each.requests)

    def start_options(self, number: int) -> dict[str, Any]:
        """More arguments for that worker's collector, which may hold shared memory."""
        return {}

    def apply(self, call: Any) -> None:
        """Have each worker make this call on its environments, before its next request."""
        for worker in self._workers:
            worker.env_calls.append(call)

    def collect(self, version: int, max_lag: int, freely: bool = False) -> list[tuple[int, Any]]:
        """As many rollouts as there are workers, each with its worker's number.

        That is one from each; or `freely`, the first to come, so that a slow one delays no other.
        """
        weights, parts = self._share(self.policy), list[tuple[int, Any]]()
        while len(parts) < self.count:
            # Requesting before waiting lets a worker go from one rollout straight into the next.
            for worker in self._workers:
                worker.request_rollouts(max_lag + 1, weights, version)
            for worker in self._first_to_answer() if freely else self._workers:
                if len(parts) < self.count:
                    parts.append((worker.number, worker.result(worker.requests.popleft())))
        for worker in self._workers:
            worker.move_if_better()
        return parts

    def map(self, job: Job, policy: Policy, shares: Sequence[tuple]) -> list[Any]:
        """Run a job in one worker per share, after the requested rollouts.

        What it leaves in the worker's dict is closed when the worker stops.
        """
        weights, results = self._share(policy), [None] * len(shares)
        while busy := [number for number, result in enumerate(results) if result is None]:
            calls = {n: self._workers[n].send("work_on", weights, job, shares[n]) for n in busy}
            for number, call in calls.items():
                results[number] = self._workers[number].result(call)
        return results

    def close(self) -> None:
        """Let the workers close their environments, and end any that are slow to."""
        wait([worker.send("stop").future for worker in self._workers], _SECONDS_TO_CLOSE)
        for worker in self._workers:
            worker.handle.kill()
        self.backend.close()

    def _first_to_answer(self) -> list["Supervisor"]:
        """Or to run out of time. Those who have given the fewest rollouts come first."""
        while True:
            # At most a second, so that time in which the job was suspended does not count.
            passed, self._looked_at = min(time.monotonic() - self._looked_at, 1), time.monotonic()
            for worker in self._workers:
                worker.awaited.waited += passed
            if due := [worker for worker in self._workers if worker.is_due]:
                return sorted(due, key=lambda worker: worker.rollouts)
            if self.stop_requested.is_set():
                return self._workers[:1]
            wait([worker.awaited.future for worker in self._workers], 1, FIRST_COMPLETED)

    def _share(self, policy: Policy) -> Any:
        on_cpu = move(dict(policy.state_dict()), CPU)
        weights = {name: each.numpy().copy() for name, each in on_cpu.items()}
        return self.backend.share(weights)


@dataclass(eq=False)
class _Call:
    method: str
    timeout: float
    arguments: tuple
    future: Future[Any]
    waited: float = 0
    """Seconds that it has taken so far, if its worker runs freely."""


class Supervisor:
    """Watches over one worker, and puts another in its place if it fails."""

    def __init__(self, number: int, pool: WorkerPool) -> None:
        self.number, self._pool = number, pool
        self._unanswered: deque[_Call] = deque()
        self.rollouts = self._failures = 0
        self.requests: deque[_Call] = deque()
        """For rollouts that the learner has not yet taken."""
        self.env_calls: list[Any] = []
        self._begin(pool.backend.launch())

    @property
    def awaited(self) -> _Call:
        """What it is working on, up to its oldest request."""
        calls = takewhile(lambda call: call is not self.requests[0], self._unanswered)
        return next((call for call in calls if not call.future.done()), self.requests[0])

    @property
    def is_due(self) -> bool:
        return self.requests[0].future.done() or self.awaited.waited >= self.awaited.timeout

    def request_rollouts(self, up_to: int, weights: Any, version: int) -> None:
        while len(self.requests) < up_to:
            calls, self.env_calls = Shipped(self.env_calls) if self.env_calls else None, []
            self.requests.append(self.send("collect", weights, version, calls))

    def send(self, method: str, *arguments: Any) -> _Call:
        timeout = self._pool.settings.timeout + _SECONDS_TO_START * (method == "start")
        call = _Call(method, timeout, arguments, self.handle.call(method, timeout, *arguments))
        self._unanswered.append(call)
        return call

    def result(self, call: _Call) -> Any:
        while call in self._unanswered:
            self._settle_oldest()
        return call.future.result()

    def settles(self, call: _Call) -> bool:
        """Wait for the answer; or return False as soon as the worker has had to be replaced."""
        while call in self._unanswered:
            if not self._settle_oldest():
                return False
        return True

    def outlasts(self, seconds: float) -> bool:
        """Count this much waiting against it, and return False if it has had to be replaced."""
        call = self._unanswered[0]
        call.waited += seconds
        limit = _SECONDS_WHEN_STOPPING if self._pool.stop_requested.is_set() else call.timeout
        return self._settle_oldest() if call.future.done() or call.waited >= limit else True

    def move_if_better(self) -> None:
        if self._pool.may_move and (handle := self.handle.moved()) is not None:
            _log.warning("Worker %d moves to a core that has come free.", self.number)
            self.handle.kill()
            self._begin(handle)

    def _settle_oldest(self) -> bool:
        failure = self._wait(self._unanswered[0])
        if failure is None:
            self.rollouts += self._unanswered.popleft().method == "collect"
            return True
        if failure.is_setup_error:
            raise SetupError(failure.text)
        self._failures += 1
        what, allowed = f"Worker {self.number} {failure.text}", self._pool.settings.restarts
        if self._pool.stop_requested.is_set() or self._failures > allowed:
            raise WorkersLost(
                f"{what}\nIt has used up worker.restarts={allowed}. With workers=0 the cause shows "
                "in this process."
            )
        _log.warning("Warning: %s\nIt is replaced (%d of %d).", what, self._failures, allowed)
        self.handle.kill()
        self._begin(self._pool.backend.launch())
        return False

    def _wait(self, call: _Call) -> Failure | None:
        # Second by second, so that time in which the whole job was suspended does not count.
        for waited in range(max(1, math.ceil(call.timeout - call.waited))):
            if wait([call.future], 1).done:
                if error := call.future.exception():
                    return Failure(f"was lost: {error}")
                answer = call.future.result()
                return answer if isinstance(answer, Failure) else None
            if self._pool.stop_requested.is_set() and waited + 1 >= _SECONDS_WHEN_STOPPING:
                return Failure("was not waited for.")
        limit = self._pool.settings.timeout
        return Failure(f"gave no answer within worker.timeout={limit:g} seconds.")

    def _begin(self, handle: WorkerHandle) -> None:
        unfinished = [call for call in self._unanswered if call.method != "start"]
        self.handle = handle
        self._unanswered.clear()
        factory = self._pool.setup(self.number, self.rollouts)
        self.send(
            "start", factory, self._pool.policy.describe(), self._pool.start_options(self.number)
        )
        for call in unfinished:
            call.waited = 0
            call.future = handle.call(call.method, call.timeout, *call.arguments)
            self._unanswered.append(call)
