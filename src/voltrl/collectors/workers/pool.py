"""Requesting rollouts from workers, and replacing those that fail.

Each worker runs a `Collector` of voltrl's. TorchRL's multi-process and Ray collectors are not used,
because they change the weights in mid-rollout and cannot replace a worker.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from threading import Event
from typing import Any, Protocol

import torch
from tensordict import TensorDict

from voltrl.collectors.direct import TRAJECTORY_IDS, PolicyCollector
from voltrl.collectors.workers.shipping import Shipped
from voltrl.collectors.workers.worker import Failure, Job, Weights
from voltrl.policies.actor import Actor
from voltrl.policies.policy import Policy
from voltrl.settings import SetupError, WorkerSettings
from voltrl.utils.devices import CPU, move

_SECONDS_TO_START = 120
_SECONDS_TO_CLOSE = 2
_SECONDS_PER_TURN = 1
_SECONDS_WHEN_STOPPING = 4

_log = logging.getLogger(__name__)


class WorkerHandle(Protocol):
    """The learner's connection to one `RolloutWorker`."""

    def call(self, *arguments: Any) -> Future[Any]:
        """Queue a `RolloutWorker.call` behind the earlier ones."""

    def moved(self) -> "WorkerHandle | None":
        """A new worker to use instead, if a better place for one has come free."""
        return None

    def kill(self) -> None: ...


class Backend(Protocol):
    def launch(self) -> WorkerHandle: ...

    def share(self, weights: Weights) -> Any:
        """The form in which calls carry the weights to a worker."""
        return weights

    def close(self) -> None:
        return None


class WorkersLost(RuntimeError):
    """The workers will give no more rollouts. The learner's state is still fit to be saved."""


WorkerSetup = Callable[[int, int], Shipped]
"""Gives a starting worker's `CollectorFactory`, from its number and its rollouts so far."""


@dataclass(eq=False)
class WorkerPool:
    """Workers that collect rollouts on request.

    A request carries a copy of the weights, so each rollout is made by one version of them. Workers
    do nothing unasked, so the caller bounds both the queue and the age of the samples. A new worker
    takes over the unfinished requests of the worker that it replaces.
    """

    backend: Backend
    count: int
    policy: Policy
    setup: WorkerSetup
    settings: WorkerSettings
    stop_requested: Event
    """Once this is set, failed workers are not replaced, and slow ones are not waited for."""

    def __post_init__(self) -> None:
        self.may_move = True
        """Whether a healthy worker may be replaced by one in a better place."""
        self.actors: list[Actor] = []
        """The actors in the learner's process that act for the workers, if there are any."""
        self.closed, self._looked_at = False, time.monotonic()
        self._workers = [Supervisor(number, self) for number in range(self.count)]

    @cached_property
    def torchrl_collector(self) -> "PoolCollector":
        return PoolCollector(self)

    @cached_property
    def steps(self) -> int:
        """The steps of each environment in one rollout. This waits for the workers to start."""
        lengths = {worker.steps_per_rollout() for worker in self._workers}
        if len(lengths) > 1:
            raise SetupError(
                f"The workers' collectors give rollouts of {sorted(lengths)} steps, which must be "
                f"equal. Make env.num_envs a multiple of workers={self.count}."
            )
        return lengths.pop()

    @property
    def busy(self) -> int:
        """The number of workers that are collecting at this moment."""
        return sum(not each.requests[-1].future.done() for each in self._workers if each.requests)

    def start_options(self, number: int) -> dict[str, Any]:
        """Extra arguments for that worker's collector, which may hold shared memory."""
        return {}

    def apply(self, call: Any) -> None:
        """Have each worker make this call on its environments, before its next request."""
        for worker in self._workers:
            worker.env_calls.append(call)

    def collect(
        self, version: int, max_lag: int, asynchronous: bool = False
    ) -> list[tuple[int, Any]]:
        """As many rollouts as there are workers, each with its worker's number.

        Each worker gives one. If `asynchronous`, the first rollouts to arrive are taken instead, so
        that a slow worker delays no other.
        """
        self._require_open()
        weights, parts = self._share(self.policy), list[tuple[int, Any]]()
        while len(parts) < self.count:
            # Requesting before waiting lets a worker go from one rollout straight into the next.
            for worker in self._workers:
                worker.request(max_lag + 1, "collect", weights, version)
            for worker in self._first_to_answer() if asynchronous else self._workers:
                if len(parts) < self.count:
                    parts.append((worker.number, worker.result(worker.requests.popleft())))
        for worker in self._workers:
            worker.move_if_better()
        return parts

    def next_batches(self) -> list[TensorDict]:
        """The next batch of each worker's TorchRL collector, after the requested rollouts."""
        weights = self._share(self.policy)
        calls = [each.send_with_env_calls("invoke", weights, "next") for each in self._workers]
        return [worker.result(call) for worker, call in zip(self._workers, calls, strict=True)]

    def invoke(self, number: int, method: str, *arguments: Any) -> Any:
        """Call a method of one worker's TorchRL collector, after the requested rollouts."""
        self._require_open()
        worker = self._workers[number]
        return worker.result(worker.send_with_env_calls("invoke", None, method, *arguments))

    def begin(
        self, job: Job, policy: Policy, shares: Sequence[tuple], is_awaited: bool
    ) -> "RunningJob":
        """Start a job in one worker per share, after the requested rollouts.

        Whatever the job adds to a worker's resources is closed when the worker stops. A job that
        is not awaited takes longer turns, since it rests from the end of one until it is polled.
        """
        self._require_open()
        weights = self._share(policy)
        seconds = _SECONDS_PER_TURN if is_awaited else self.settings.timeout / 4
        turns = [(weights, job, share, seconds) for share in shares]
        return RunningJob(dict(zip(self._workers, turns, strict=False)))

    def close(self) -> None:
        """Let the workers close their environments, and kill any that are slow to do so."""
        if self.closed:
            return
        self.closed = True
        wait([worker.send("stop").future for worker in self._workers], _SECONDS_TO_CLOSE)
        for worker in self._workers:
            worker.handle.kill()
        self.backend.close()

    def _require_open(self) -> None:
        if self.closed:
            raise SetupError("This collector has been shut down, and cannot be used again.")

    def _first_to_answer(self) -> list["Supervisor"]:
        """Wait for workers that have answered or timed out. The least productive come first."""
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


class RunningJob:
    """A job that some workers are on. Each works in turns, until it has its result."""

    def __init__(self, turns: dict["Supervisor", tuple]) -> None:
        self._turns, self._results = turns, dict.fromkeys(turns)
        self._calls = {worker: worker.send("work_on", *turn) for worker, turn in turns.items()}

    @property
    def busy(self) -> int:
        return sum(not call.future.done() for call in self._calls.values())

    def poll(self) -> bool:
        """Whether every result is there. This never waits."""
        for worker in [each for each, call in self._calls.items() if call.future.done()]:
            # A worker that has failed is replaced, and its replacement starts the call again.
            if worker.settles(self._calls[worker]):
                self._end_turn(worker)
        return not self._calls

    def results(self) -> list[Any]:
        while self._calls:
            for worker in list(self._calls):
                self._end_turn(worker)
        return list(self._results.values())

    def _end_turn(self, worker: "Supervisor") -> None:
        result = self._results[worker] = worker.result(self._calls.pop(worker))
        if result is None:
            self._calls[worker] = worker.send("work_on", *self._turns[worker])


class PoolCollector(PolicyCollector):
    """A worker pool as a TorchRL collector. A batch has all the workers' environments in order.

    Its hooks and counts cover the batches that are taken from it, and not training's rollouts.
    """

    def __init__(self, pool: WorkerPool) -> None:
        self._pool, self._numbers, self.steps = pool, range(pool.count), pool.steps
        stats = (pool.invoke(number, "stats") for number in self._numbers)
        super().__init__(pool.policy, sum(each["requested_frames_per_batch"] for each in stats))

    def reset(self) -> None:
        for number in self._numbers:
            self._pool.invoke(number, "reset")

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Seed the workers in turn, each from the seed that the previous one returns."""
        first = seed
        for number in self._numbers:
            seed = self._pool.invoke(number, "set_seed", seed, static_seed)
        for index, actor in enumerate(self._pool.actors):
            actor.set_seed(first + index)
        return seed

    def shutdown(
        self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True
    ) -> None:
        if not close_env:
            raise SetupError("The environments end with their workers. Leave out close_env=False.")
        self.closed = True
        self._pool.close()

    def _take_steps(self) -> TensorDict:
        batches = self._pool.next_batches()
        if any(batch is None for batch in batches):
            raise SetupError("A worker's collector gave no batch. Leave out its total_frames.")
        for number, batch in enumerate(batches):
            if TRAJECTORY_IDS in batch:
                batch[TRAJECTORY_IDS] = batch[TRAJECTORY_IDS] * len(batches) + number
        return torch.cat(batches)

    def _require_open(self) -> None:
        self.closed = self._pool.closed
        super()._require_open()

    def _acting_state(self) -> dict[str, Any]:
        workers = [self._pool.invoke(number, "state_dict") for number in self._numbers]
        return {"workers": workers, "actors": [actor.state_dict() for actor in self._pool.actors]}

    def _load_acting_state(self, state: dict[str, Any]) -> None:
        if len(state.get("workers", ())) != self._pool.count:
            raise SetupError(f"This state was not saved by a pool of {self._pool.count} workers.")
        for number, own in enumerate(state["workers"]):
            self._pool.invoke(number, "load_state_dict", own)
        for actor, own in zip(self._pool.actors, state["actors"], strict=True):
            actor.load_state_dict(own)


@dataclass(eq=False)
class _Call:
    method: str
    timeout: float
    arguments: tuple
    future: Future[Any]
    waited: float = 0
    """Seconds that the learner has already waited for this call, outside `Supervisor._wait`."""


class Supervisor:
    """Tracks the calls to one worker, and replaces the worker if it fails."""

    def __init__(self, number: int, pool: WorkerPool) -> None:
        self.number, self._pool = number, pool
        self._unanswered: deque[_Call] = deque()
        self.rollouts = self._failures = 0
        self.requests: deque[_Call] = deque()
        """The requests for rollouts that the learner has not yet taken."""
        self.env_calls: list[Any] = []
        self._begin(pool.backend.launch())

    @property
    def awaited(self) -> _Call:
        """The call that the worker is on, or its oldest request if it has finished that."""
        calls = takewhile(lambda call: call is not self.requests[0], self._unanswered)
        return next((call for call in calls if not call.future.done()), self.requests[0])

    @property
    def is_due(self) -> bool:
        return self.requests[0].future.done() or self.awaited.waited >= self.awaited.timeout

    def steps_per_rollout(self) -> int:
        # A replacement has a new call to wait for.
        while not self.settles(self._start):
            pass
        return self._start.future.result()

    def request(self, up_to: int, method: str, *arguments: Any) -> None:
        """Request rollouts until that many are outstanding."""
        while len(self.requests) < up_to:
            self.requests.append(self.send_with_env_calls(method, *arguments))

    def send_with_env_calls(self, method: str, *arguments: Any) -> _Call:
        calls, self.env_calls = Shipped(self.env_calls) if self.env_calls else None, []
        return self.send(method, calls, *arguments)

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
        """Wait for the call's answer. Returns False as soon as the worker has been replaced."""
        while call in self._unanswered:
            if not self._settle_oldest():
                return False
        return True

    def survives_wait(self, seconds: float) -> bool:
        """Add to the wait for the oldest call. Returns False if the worker has been replaced."""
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
        options = self._pool.start_options(self.number)
        self._start = self.send("start", factory, self._pool.policy.describe(), options)
        for call in unfinished:
            call.waited = 0
            call.future = handle.call(call.method, call.timeout, *call.arguments)
            self._unanswered.append(call)
