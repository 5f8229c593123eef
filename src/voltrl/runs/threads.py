"""How many CPU threads the learner uses."""

from typing import Any, Literal, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from voltrl.acting.machine import reuse_freed_memory
from voltrl.algorithms.base import Algorithm

# Past this, a minibatch is too little work per thread.
_MOST_THREADS = 8


class LearnerThreads(Callback):
    """Under `auto`, gives the learner whichever cores its workers leave idle, step by step.

    More threads than free cores is far slower than fewer, because OpenMP's threads spin while
    they wait for one another. A small network gets one thread, as more only add overhead.
    """

    def __init__(self, threads: int | Literal["auto"]) -> None:
        self._threads = threads

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        reuse_freed_memory()
        self._fit(pl_module)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._fit(pl_module)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._fit(pl_module)

    def _fit(self, pl_module: LightningModule) -> None:
        algorithm, threads = cast(Algorithm, pl_module), self._threads
        if threads == "auto" and algorithm.policy.is_large:
            idle = algorithm.data.cores - algorithm.data.busy_cores
            threads = min(max(1, idle), _MOST_THREADS)
        elif threads == "auto":
            threads = 1
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
