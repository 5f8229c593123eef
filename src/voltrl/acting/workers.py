"""Samplers in processes of their own.

Each process runs TorchRL's single collector. Its multi-process collectors are not used, because
they change the weights in mid-rollout, block for minutes on a dead worker and lose its traceback.
"""

import gc
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from typing import Any, Protocol

import numpy as np
import torch

from voltrl.acting.launching import worker_context
from voltrl.acting.machine import reuse_freed_memory
from voltrl.acting.sampler import Rollout
from voltrl.policies.policy import Policy
from voltrl.policies.stored import blank_cpu_policy
from voltrl.settings import EnvSettings
from voltrl.settings.run import STOP_SIGNALS

_SECONDS_TO_CLOSE = 3.0


class Source(Protocol):
    """A batch of environments and what acts in them, such as a `Sampler`."""

    policy: Policy

    def collect(self, version: int) -> Any: ...

    def state_dict(self) -> dict[str, Any] | None: ...

    def close(self) -> None: ...


SourceMaker = Callable[..., Source]
"""Takes the first five arguments of `Sampler`."""


class Workers:
    """Shares a batch of environments out among processes, which collect rollouts to order.

    An order carries a copy of the weights, so a rollout is made by one whole version of them.
    Workers do nothing unasked, so the caller bounds both the queue and the samples' age.
    """

    def __init__(
        self,
        env: EnvSettings,
        seeds: Sequence[int],
        steps: int,
        policy: Policy,
        makers: Sequence[SourceMaker],
    ) -> None:
        self.count = len(makers)
        self._policy = policy
        self._orders: deque[list[Future[Any]]] = deque()
        context = worker_context()
        shares = np.array_split(seeds, self.count)
        self._pools = [ProcessPoolExecutor(1, context, _enter, (dict(os.environ),)) for _ in shares]
        others = set(multiprocessing.active_children())
        self._started = [
            pool.submit(_start, make, env, share.tolist(), steps, policy.describe())
            for pool, make, share in zip(self._pools, makers, shares, strict=True)
        ]
        self._processes = set(multiprocessing.active_children()) - others

    @property
    def outstanding(self) -> int:
        """Rollouts that have been ordered and not yet received."""
        return len(self._orders)

    @property
    def busy(self) -> int:
        """Workers that are collecting at this moment."""
        return sum(not part.done() for part in self._orders[-1]) if self._orders else 0

    def order(self, version: int) -> None:
        """Publish the policy's present weights, and ask for one rollout made with them."""
        weights = _weights(self._policy)
        with _explaining_deaths():
            self._orders.append([pool.submit(_collect, weights, version) for pool in self._pools])

    def receive(self) -> list[Any]:
        """Wait for the oldest order. A worker's exception is raised here, with its traceback."""
        with _explaining_deaths():
            self._wait_until_started()
            return [part.result() for part in self._orders.popleft()]

    def ask(self, job: Callable[..., Any], policy: Policy, shares: Sequence[tuple]) -> list[Any]:
        """Run `job(policy, kept, *share)` in one worker per share, after the rollouts on order.

        `kept` is that worker's own dict. What a job leaves there is closed when the worker stops.
        """
        weights, pools = _weights(policy), self._pools[: len(shares)]
        with _explaining_deaths():
            self._wait_until_started()
            answers = [
                pool.submit(_run, job, weights, share)
                for pool, share in zip(pools, shares, strict=True)
            ]
            return [answer.result() for answer in answers]

    def close(self) -> None:
        """Let the workers close their environments, and end any that are slow to."""
        farewells = []
        for pool in self._pools:
            with suppress(BrokenProcessPool):
                farewells.append(pool.submit(_stop))
        wait(farewells, _SECONDS_TO_CLOSE)
        for process in self._processes:
            process.kill()
        for pool in self._pools:
            pool.shutdown(cancel_futures=True)

    def _wait_until_started(self) -> None:
        for start in self._started:
            start.result()


def _weights(policy: Policy) -> dict[str, np.ndarray]:
    return {name: tensor.cpu().numpy().copy() for name, tensor in policy.state_dict().items()}


@contextmanager
def _explaining_deaths() -> Iterator[None]:
    try:
        yield
    except BrokenProcessPool as error:
        raise RuntimeError(
            "A worker process died. It may have crashed or run out of memory; a script that "
            'trains with workers also needs an `if __name__ == "__main__":` guard. '
            "With workers=0 the cause shows in this process."
        ) from error


# The rest runs in the workers.
_sampler: Source
_kept: dict[str, Any] = {}


def _enter(variables: dict[str, str]) -> None:
    os.environ.update(variables)
    # Searching the libraries' objects for garbage would copy the memory that workers share.
    gc.freeze()
    # A terminal or a scheduler signals every process, but it is for the learner to wind down.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    threading.Thread(target=_exit_with_learner, daemon=True).start()
    torch.set_num_threads(1)
    reuse_freed_memory()


def _exit_with_learner() -> None:
    learner = multiprocessing.parent_process()
    assert learner is not None
    learner.join()
    os._exit(1)


def _start(
    make: SourceMaker, env: EnvSettings, seeds: list[int], steps: int, policy: dict[str, Any]
) -> None:
    global _sampler
    _sampler = make(env, seeds, steps, blank_cpu_policy(policy).round_for_acting(), None)


def _load(weights: dict[str, np.ndarray]) -> None:
    _sampler.policy.load_state_dict({k: torch.from_numpy(v) for k, v in weights.items()})


def _run(job: Callable[..., Any], weights: dict[str, np.ndarray], share: tuple) -> Any:
    _load(weights)
    return job(_sampler.policy, _kept, *share)


def _collect(weights: dict[str, np.ndarray], version: int) -> Any:
    _load(weights)
    rollout = _sampler.collect(version)
    # Each block of shared memory costs a handshake, so put many tensors in few blocks.
    for sequences in rollout.groups.values() if isinstance(rollout, Rollout) else ():
        sequences.rows = sequences.rows.consolidate(share_memory=True)
    return rollout


def _stop() -> None:
    for resource in (_sampler, *_kept.values()):
        resource.close()
