"""A progress bar that counts environment steps."""

import sys
from threading import RLock
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar, RichProgressBar, TQDMProgressBar
from tqdm.auto import tqdm

PARTS = ("acting", "waiting", "learning", "evaluating")
"""Where a run's time goes."""
_FORMAT = "{n_fmt}/{total_fmt} steps |{bar}| {elapsed}, {rate_noinv_fmt}{postfix}"


class StepsBar(ProgressBar):
    """Shows steps, steps per second and the recent return, and a line for each epoch."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: Any = None
        self._score_shown: int | None = None
        """The steps of the latest score that was shown."""

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def on_train_start(self, trainer: Trainer, algorithm: Any) -> None:
        # tqdm's own lock would start a helper process, which complains if the run is killed.
        tqdm.set_lock(RLock())
        self._score_shown = algorithm.progress.eval_env_steps
        self._unit = "updates" if algorithm.trainer.datamodule.steps_are_updates else "steps"
        self._bar = tqdm(
            total=algorithm.total_steps,
            initial=algorithm.progress.env_steps,
            unit=f" {self._unit}",
            unit_scale=True,
            bar_format=_FORMAT.replace("steps", self._unit),
            # In a log file each refresh is a new line, so refreshes are rare there.
            mininterval=0.5 if sys.stderr.isatty() or "ipykernel" in sys.modules else 30,
            maxinterval=60,
            dynamic_ncols=True,
            disable=not self._enabled,
        )

    def on_train_batch_end(self, trainer: Trainer, algorithm: Any, *_: Any) -> None:
        progress, shown = algorithm.progress, dict(trainer.progress_bar_metrics)
        if "train/return" in trainer.callback_metrics:
            shown = {"training return": float(trainer.callback_metrics["train/return"]), **shown}
        text = ", ".join(f"{name} {float(number):.4g}" for name, number in shown.items())
        self._bar.set_postfix_str(text, refresh=False)
        if self._bar.total is not None:
            # The last rollout may run past the budget.
            self._bar.total = max(self._bar.total, progress.env_steps)
        self._bar.update(progress.env_steps - self._bar.n)
        self._show_late_score(progress)

    def on_train_epoch_end(self, trainer: Trainer, algorithm: Any) -> None:
        progress, logged = algorithm.progress, trainer.callback_metrics
        said = [f"evaluation score {progress.eval_score:.4g}"] if progress.evaluated else []
        self._show_late_score(progress)
        if "perf/total_memory_mb" in logged:
            said.append(", ".join(f"{n} {logged[f'perf/{n}_seconds']:.1f} s" for n in PARTS))
            said.append(f"{logged['perf/total_memory_mb'] / 1000:.1f} GB")
        if self._enabled and said:
            tqdm.write(f"{progress.env_steps:,} {self._unit}: {'; '.join(said)}")

    def on_train_end(self, *_: Any) -> None:
        if self._bar is not None:
            self._bar.close()

    def _show_late_score(self, progress: Any) -> None:
        """A score from beside training gets a line of its own, as its epoch's has been written."""
        before, self._score_shown = self._score_shown, progress.eval_env_steps
        if self._enabled and before != self._score_shown and not progress.evaluated:
            tqdm.write(f"{self._score_shown:,} steps: evaluation score {progress.eval_score:.4g}")

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()


def count_steps_in_the_bar(trainer: Any) -> None:
    """Replace Lightning's default bar, which would count rollouts. A user's own bar is kept."""
    for place, callback in enumerate(trainer.callbacks):
        if type(callback) in (TQDMProgressBar, RichProgressBar) and callback.is_enabled:
            trainer.callbacks[place] = bar = StepsBar()
            bar.setup(trainer, trainer.lightning_module, "fit")
