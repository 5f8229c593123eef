"""Logging against environment steps, where Lightning would count batches."""

from collections.abc import Callable
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from voltrl.data.base import DataModule
from voltrl.data.progress import Progress
from voltrl.learning.progress_bar import count_steps_in_the_bar

_LIGHTNINGS_INTERVAL = 50


class StepCountingModule(LightningModule):
    """A LightningModule whose metrics and progress bar count environment steps."""

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.progress = Progress()
        """The counts `env_steps`, `episodes` and `updates`."""
        self.total_steps: int | None = None
        """The run's budget, where linear schedules reach 0. The `Budget` callback sets it."""
        self.wall_clock: Callable[[], float] | None = None
        """Gives the run's seconds so far. The `Budget` callback sets it."""
        self._writer = _LoggedValues()

    def setup(self, stage: str) -> None:
        trainer: Any = self.trainer
        if isinstance(trainer.datamodule, DataModule):
            count_steps_in_the_bar(trainer)
        others = [each for each in trainer.callbacks if not isinstance(each, _LoggedValues)]
        trainer.callbacks = [*others, self._writer]
        if trainer.log_every_n_steps == _LIGHTNINGS_INTERVAL:
            # Lightning's default suits minibatches, and a step here is a whole rollout.
            trainer.log_every_n_steps = 1

    def axes(self) -> dict[str, float]:
        """The columns that metrics are plotted against."""
        seconds = {} if self.wall_clock is None else {"wall_seconds": self.wall_clock()}
        return {"env_steps": self.progress.env_steps, **seconds}

    def log_metrics(self, metrics: dict[str, float]) -> None:
        """Log numbers against environment steps. `self.log` costs half a millisecond for each."""
        row = self.axes() | metrics
        numbers = torch.tensor([*map(float, row.values())], dtype=torch.float64)
        # Callbacks such as EarlyStopping monitor these.
        self.trainer.callback_metrics.update(zip(row, numbers.unbind(), strict=True))
        self.write_row(row)

    def write_row(self, row: dict[str, float]) -> None:
        for logger in self.loggers:
            logger.log_metrics(row, step=int(row["env_steps"]) or self.global_step)

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        *arguments: Any,
        **options: Any,
    ) -> None:
        """As Lightning's `log`, but in `fit` the value is written against environment steps."""
        if logger is not False and self._trainer and self.trainer.state.fn == "fit":
            self._writer.expect(name, at_epoch_end=bool(on_epoch))
            logger = False
        super().log(name, value, prog_bar, logger, on_step, on_epoch, *arguments, **options)


class _LoggedValues(Callback):
    """Writes what was given to `self.log` once Lightning has reduced it, before the next step."""

    def __init__(self) -> None:
        self._due: set[str] = set()
        self._due_at_epoch_end: set[str] = set()

    def expect(self, name: str, at_epoch_end: bool) -> None:
        if at_epoch_end:
            self._due_at_epoch_end.add(name)
        # Lightning adds these suffixes to a value that is logged for both steps and epochs.
        self._due.add(f"{name}_step" if at_epoch_end else name)

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        if not self._due:
            return
        reduced, counting = trainer.callback_metrics, cast(StepCountingModule, module)
        values = {name: reduced[name] for name in sorted(self._due) if name in reduced}
        self._due.clear()
        if values:
            trainer.logged_metrics.update(values)
            counting.write_row({name: float(x) for name, x in values.items()} | counting.axes())

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for name in self._due_at_epoch_end:
            forked = f"{name}_epoch"
            self._due.add(forked if forked in trainer.callback_metrics else name)
        self._due_at_epoch_end.clear()
        self.on_train_batch_start(trainer, pl_module)

    on_train_end = on_train_epoch_start
