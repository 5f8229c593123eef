"""How a run is going: its progress bar, where its time and memory go, and its CPU threads."""

import sys
import time
from collections import defaultdict
from contextlib import suppress
from threading import RLock
from typing import Any, Literal

import psutil
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm.auto import tqdm

from voltrl.collectors.machine import reuse_freed_memory
from voltrl.learning.algorithm import Algorithm

_FORMAT = "{n_fmt}/{total_fmt} steps |{bar}| {elapsed}, {rate_noinv_fmt}{postfix}"
# Past this, a minibatch is too little work per thread.
_MOST_THREADS = 8
PARTS = ("acting", "waiting", "learning", "evaluating")


class PerfMonitor(Callback):
    """Logs a row of the first rank's metrics at the end of each epoch."""

    state_key = "Usage"

    def __init__(self) -> None:
        self.latest: dict[str, float] = {}
        self._seconds: dict[str, float] = defaultdict(float)
        self._began = 0.0

    def on_train_batch_start(self, *_: Any) -> None:
        self._began = time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, algorithm: Algorithm, *_: Any) -> None:
        self._seconds["learning"] += time.perf_counter() - self._began
        for name, seconds in algorithm.data.seconds.items():
            self._seconds[name] += seconds

    def on_validation_start(self, trainer: Trainer, algorithm: Algorithm) -> None:
        self._began = time.perf_counter()

    def on_validation_end(self, trainer: Trainer, algorithm: Algorithm) -> None:
        self._seconds["evaluating"] += time.perf_counter() - self._began

    def on_train_epoch_end(self, trainer: Trainer, algorithm: Algorithm) -> None:
        self.latest = {}
        if self._seconds and trainer.is_global_zero:
            self.latest = {f"{name}_seconds": self._seconds[name] for name in PARTS} | _memory()
            algorithm.log_metrics({f"perf/{k}": v for k, v in self.latest.items()})
        self._seconds.clear()

    def state_dict(self) -> dict[str, Any]:
        return dict(self._seconds)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._seconds.update(state_dict)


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
    """

    def __init__(self, threads: int | Literal["auto"]) -> None:
        self._threads = threads

    def on_fit_start(self, trainer: Trainer, algorithm: Algorithm) -> None:
        reuse_freed_memory()
        self.on_after_backward(trainer, algorithm)

    def on_train_batch_start(self, trainer: Trainer, algorithm: Algorithm, *_: Any) -> None:
        self.on_after_backward(trainer, algorithm)

    def on_after_backward(self, trainer: Trainer, algorithm: Algorithm) -> None:
        threads = self._threads
        if threads == "auto" and algorithm.policy.is_large:
            idle = algorithm.data.cores - algorithm.data.busy_cores
            threads = min(max(1, idle), _MOST_THREADS)
        elif threads == "auto":
            threads = 1
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)


class StepsBar(ProgressBar):
    """Shows steps, steps per second and the recent return, and a line for each epoch."""

    def __init__(self, usage: PerfMonitor) -> None:
        super().__init__()
        self._usage = usage
        self._enabled = True
        self._bar: Any = None

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def on_train_start(self, trainer: Trainer, algorithm: Algorithm) -> None:
        # Its own lock would start a helper process, which complains if the run is killed.
        tqdm.set_lock(RLock())
        self._bar = tqdm(
            total=algorithm.total_steps,
            initial=algorithm.progress.env_steps,
            unit=" steps",
            unit_scale=True,
            bar_format=_FORMAT,
            # Seldom when the output is a log file, where each refresh is a new line.
            mininterval=0.5 if sys.stderr.isatty() else 30,
            maxinterval=60,
            dynamic_ncols=True,
            disable=not self._enabled,
        )

    def on_train_batch_end(self, trainer: Trainer, algorithm: Algorithm, *_: Any) -> None:
        progress = algorithm.progress
        if (recent := progress.recent_means().get("return")) is not None:
            self._bar.set_postfix_str(f"return {recent:.4g}", refresh=False)
        if self._bar.total is not None:
            # The last rollout may run past the budget.
            self._bar.total = max(self._bar.total, progress.env_steps)
        self._bar.update(progress.env_steps - self._bar.n)

    def on_train_epoch_end(self, trainer: Trainer, algorithm: Algorithm) -> None:
        progress, used = algorithm.progress, self._usage.latest
        if self._enabled and used:
            score = f"score {progress.eval_score:.4g}; " if progress.evaluated else ""
            times = ", ".join(f"{name} {used[f'{name}_seconds']:.1f} s" for name in PARTS)
            memory = f"{used['total_memory_mb'] / 1000:.1f} GB"
            tqdm.write(f"{progress.env_steps:,} steps: {score}{times}; {memory}")

    def on_train_end(self, *_: Any) -> None:
        if self._bar is not None:
            self._bar.close()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()
