"""Where each epoch's time went, and how much memory the run holds."""

import time
from collections import defaultdict
from contextlib import suppress
from typing import Any, cast

import psutil
from lightning.pytorch import Callback, LightningModule, Trainer

from voltrl.algorithms.base import Algorithm

PARTS = ("acting", "waiting", "learning", "evaluating")


class Usage(Callback):
    """Logs a row of the first rank's figures at the end of each epoch."""

    def __init__(self) -> None:
        self.latest: dict[str, float] = {}
        self._seconds: dict[str, float] = defaultdict(float)
        self._began = 0.0

    def on_train_batch_start(self, *_: Any) -> None:
        self._began = time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._seconds["learning"] += time.perf_counter() - self._began
        for name, seconds in cast(Algorithm, pl_module).data.seconds.items():
            self._seconds[name] += seconds

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._began = time.perf_counter()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seconds["evaluating"] += time.perf_counter() - self._began

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.latest = {}
        if self._seconds and trainer.is_global_zero:
            self.latest = {f"{name}_seconds": self._seconds[name] for name in PARTS} | _memory()
            cast(Algorithm, pl_module).report({f"perf/{k}": v for k, v in self.latest.items()})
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
