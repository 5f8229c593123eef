"""What runs inside a worker, whichever backend it is on."""

import faulthandler
import gc
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from voltrl.collectors.rollouts import Collector
from voltrl.collectors.workers.shipping import Shipped
from voltrl.policies.policy import Policy
from voltrl.policies.stored import blank_cpu_policy
from voltrl.settings import SetupError
from voltrl.utils.machine import reuse_freed_memory

CollectorFactory = Callable[..., Collector]
Weights = dict[str, np.ndarray]
Job = Callable[..., Iterator[Any]]
"""Takes the policy, the worker's resources and its share. Yields None until it has the result."""

_STANDARD_ERROR = 2


class Failure(NamedTuple):
    """A worker's exception as text, since a user's exception may not survive pickling."""

    text: str
    is_setup_error: bool = False


class NoCollector(NamedTuple):
    """Stands in for the `Collector` of a worker that only runs jobs."""

    policy: Policy
    steps: int = 0

    def close(self) -> None:
        """It has no environments."""


class RolloutWorker:
    """Holds one `Collector`, and answers the learner's calls one at a time.

    Args:
        pipe: the connection on which a `SteppingCollector` asks the learner for actions.
    """

    def __init__(self, pipe: Any = None) -> None:
        self._pipe = pipe
        # Garbage collection of the libraries' objects would copy the memory that workers share.
        gc.freeze()
        faulthandler.enable(_STANDARD_ERROR)
        torch.set_num_threads(1)
        reuse_freed_memory()
        self._resources: dict[str, Any] = {}
        self._job: Iterator[Any] | None = None

    def call(self, method: str, timeout: float, *arguments: Any) -> Any:
        """The method's result, or a `Failure`. A call near its timeout prints its stack."""
        faulthandler.dump_traceback_later(0.9 * timeout, file=_STANDARD_ERROR)
        try:
            return getattr(self, method)(*arguments)
        except SetupError as error:
            return Failure(str(error), is_setup_error=True)
        except Exception:
            return Failure(f"raised an exception:\n{traceback.format_exc().rstrip()}")
        finally:
            faulthandler.cancel_dump_traceback_later()

    def start(self, factory: Shipped, policy: dict[str, Any], options: dict[str, Any]) -> int:
        """Make the collector. Returns the steps of each environment in one rollout."""
        make: CollectorFactory = factory.open()
        acting = blank_cpu_policy(policy).round_for_acting()
        options = options and options | {"pipe": self._pipe}
        self._collector = self._resources["collector"] = make(acting, **options)
        return self._collector.steps

    def collect(self, calls: Shipped | None, weights: Weights | None, version: int) -> Any:
        self._prepare(calls, weights)
        return self._collector.collect(version)

    def invoke(self, calls: Shipped | None, weights: Weights | None, name: str, *given: Any) -> Any:
        """Call a method of the TorchRL collector."""
        self._prepare(calls, weights)
        return getattr(self._collector.torchrl_collector, name)(*given)

    def work_on(self, weights: Weights, job: Job, share: tuple, seconds: float) -> Any:
        """Run the job for about so many seconds, so that a long job is not taken for a hang."""
        if self._job is None:
            self._prepare(None, weights)
            self._job = job(self._collector.policy, self._resources, *share)
        until = time.monotonic() + seconds
        while (result := next(self._job)) is None:
            if time.monotonic() > until:
                return None
        self._job = None
        return result

    def stop(self) -> None:
        for resource in self._resources.values():
            resource.close()

    def _prepare(self, calls: Shipped | None, weights: Weights | None) -> None:
        if weights is not None:
            # Copied, since Ray's arrays are read-only.
            self._collector.policy.load_state_dict({k: torch.tensor(v) for k, v in weights.items()})
        if calls is not None:
            self._collector.apply(calls.open())
