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
from voltrl.policies.stored import blank_cpu_policy
from voltrl.settings import SetupError
from voltrl.utils.machine import reuse_freed_memory

CollectorFactory = Callable[..., Collector]
Weights = dict[str, np.ndarray]
Job = Callable[..., Iterator[Any]]
"""Takes the policy, the worker's own dict and its share. Yields None until it has the result."""

_STANDARD_ERROR = 2
_SECONDS_PER_TURN = 1.0


class Failure(NamedTuple):
    """Text, since an exception of the user's own may not survive pickling."""

    text: str
    is_setup_error: bool = False


class RolloutWorker:
    """Answers one call at a time."""

    def __init__(self, line: Any = None) -> None:
        self._line = line
        # Searching the libraries' objects for garbage would copy the memory that workers share.
        gc.freeze()
        faulthandler.enable(_STANDARD_ERROR)
        torch.set_num_threads(1)
        reuse_freed_memory()
        self._kept: dict[str, Any] = {}
        self._job: Iterator[Any] | None = None

    def call(self, method: str, timeout: float, *arguments: Any) -> Any:
        """The method's result or `Failure`. One that is stuck says where, before it is given up."""
        faulthandler.dump_traceback_later(0.9 * timeout, file=_STANDARD_ERROR)
        try:
            return getattr(self, method)(*arguments)
        except SetupError as error:
            return Failure(str(error), is_setup_error=True)
        except Exception:
            return Failure(f"raised an exception:\n{traceback.format_exc().rstrip()}")
        finally:
            faulthandler.cancel_dump_traceback_later()

    def start(self, factory: Shipped, policy: dict[str, Any], options: dict[str, Any]) -> None:
        make: CollectorFactory = factory.open()
        acting = blank_cpu_policy(policy).round_for_acting()
        self._collector = self._kept["collector"] = make(
            acting, **(options and options | {"line": self._line})
        )

    def collect(self, weights: Weights | None, version: int, calls: Shipped | None) -> Any:
        if weights is not None:
            self._load(weights)
        if calls is not None:
            self._collector.apply(calls.open())
        return self._collector.collect(version)

    def work_on(self, weights: Weights, job: Job, share: tuple) -> Any:
        """Begin the job or go on with it, for so short a time that it is not taken for a hang."""
        if self._job is None:
            self._load(weights)
            self._job = job(self._collector.policy, self._kept, *share)
        until = time.monotonic() + _SECONDS_PER_TURN
        while (result := next(self._job)) is None:
            if time.monotonic() > until:
                return None
        self._job = None
        return result

    def stop(self) -> None:
        for resource in self._kept.values():
            resource.close()

    def _load(self, weights: Weights) -> None:
        # Copied, since Ray's arrays are read-only.
        self._collector.policy.load_state_dict({k: torch.tensor(v) for k, v in weights.items()})
