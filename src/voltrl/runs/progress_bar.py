"""A progress bar in environment steps."""

import sys
from threading import RLock
from typing import Any, cast

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm.auto import tqdm

from voltrl.algorithms.base import Algorithm
from voltrl.runs.usage import PARTS, Usage

_FORMAT = "{n_fmt}/{total_fmt} steps |{bar}| {elapsed}, {rate_noinv_fmt}{postfix}"


class StepsBar(ProgressBar):
    """Shows steps, steps per second and the recent return, and a line for each epoch."""

    def __init__(self, usage: Usage) -> None:
        super().__init__()
        self._usage = usage
        self._enabled = True
        self._bar: Any = None

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        algorithm = cast(Algorithm, pl_module)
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

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        progress = cast(Algorithm, pl_module).progress
        if (recent := progress.recent_means().get("return")) is not None:
            self._bar.set_postfix_str(f"return {recent:.4g}", refresh=False)
        if self._bar.total is not None:
            # The last rollout may run past the budget.
            self._bar.total = max(self._bar.total, progress.env_steps)
        self._bar.update(progress.env_steps - self._bar.n)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        progress, used = cast(Algorithm, pl_module).progress, self._usage.latest
        if self._enabled and used:
            evaluated = progress.eval_env_steps == progress.env_steps
            score = f"score {progress.eval_score:.4g}; " if evaluated else ""
            times = ", ".join(f"{name} {used[f'{name}_seconds']:.1f} s" for name in PARTS)
            memory = f"{used['total_memory_mb'] / 1000:.1f} GB"
            tqdm.write(f"{progress.env_steps:,} steps: {score}{times}; {memory}")

    def on_train_end(self, *_: Any) -> None:
        if self._bar is not None:
            self._bar.close()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()
