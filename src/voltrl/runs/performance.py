"""How a run is going: where its time and memory go, and its CPU threads.

- `perf/steps_per_second` is the speed since the previous update, without the time spent evaluating.
- `perf/acting_seconds`, `waiting_seconds`, `learning_seconds` and `evaluating_seconds` say how the
  first rank spent an epoch. With workers, acting is their mean and overlaps the rest, and waiting
  is the time for which the learner was idle.
- `perf/memory_mb` is the learner's resident memory. `perf/total_memory_mb` adds its children's, and
  so counts shared libraries once for each process.
"""

import os
import time
from collections import defaultdict
from contextlib import suppress
from typing import Any, Literal

import psutil
import torch
from lightning.pytorch import Callback, Trainer

from voltrl.learning.algorithm import Algorithm
from voltrl.learning.progress_bar import PARTS
from voltrl.utils.machine import reuse_freed_memory

# With more threads than this, a minibatch is too little work per thread.
_MOST_THREADS = 8


class PerfMonitor(Callback):
    """Logs the first rank's time and memory at the end of each epoch."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._began = 0.0

    def on_train_batch_start(self, *_: Any) -> None:
        self._began = time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, algorithm: Algorithm, *_: Any) -> None:
        self.seconds["learning"] += time.perf_counter() - self._began
        for name, seconds in algorithm.env_data.seconds.items():
            self.seconds[name] += seconds

    def on_validation_start(self, trainer: Trainer, algorithm: Algorithm) -> None:
        self._began = time.perf_counter()

    def on_validation_end(self, trainer: Trainer, algorithm: Algorithm) -> None:
        self.seconds["evaluating"] += time.perf_counter() - self._began

    def on_train_epoch_end(self, trainer: Trainer, algorithm: Algorithm) -> None:
        if self.seconds and trainer.is_global_zero:
            used = {f"{name}_seconds": self.seconds[name] for name in PARTS} | _memory()
            algorithm.log_metrics({f"perf/{k}": v for k, v in used.items()})
        self.seconds.clear()

    def state_dict(self) -> dict[str, Any]:
        return dict(self.seconds)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seconds.update(state_dict)


def _memory() -> dict[str, float]:
    learner = psutil.Process()
    own = total = learner.memory_info().rss
    for child in learner.children(recursive=True):
        with suppress(psutil.Error):
            total += child.memory_info().rss
    return {"memory_mb": own / 1e6, "total_memory_mb": total / 1e6}


class LearnerThreads(Callback):
    """Under `auto`, gives the learner whichever cores its workers leave idle, step by step.

    More threads than free cores is far slower than fewer, because OpenMP's threads spin while
    they wait for one another. A small network gets one thread, as more only add overhead.
    OMP_NUM_THREADS is an upper limit, since it is how a user says that other jobs share the cores.
    """

    def __init__(self, threads: int | Literal["auto"]) -> None:
        self._threads = threads
        allowed = os.environ.get("OMP_NUM_THREADS", "")
        self._most = min(int(allowed), _MOST_THREADS) if allowed.isdecimal() else _MOST_THREADS

    def on_fit_start(self, trainer: Trainer, algorithm: Algorithm) -> None:
        reuse_freed_memory()
        self._set_threads(algorithm)
        if self._threads == "auto" and algorithm.policy.is_large and algorithm.env_data.workers:
            for optimizer in trainer.optimizers:
                optimizer.register_step_pre_hook(lambda *_: self._set_threads(algorithm))

    def on_train_batch_start(self, trainer: Trainer, algorithm: Algorithm, *_: Any) -> None:
        self._set_threads(algorithm)

    def _set_threads(self, algorithm: Algorithm) -> None:
        threads = self._threads
        if threads == "auto" and algorithm.policy.is_large:
            idle = algorithm.env_data.cores - algorithm.env_data.busy_cores
            threads = max(1, min(idle, self._most))
        elif threads == "auto":
            threads = 1
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
