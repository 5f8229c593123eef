"""When a run is over."""

import time
from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from voltrl.data.base import DataModule
from voltrl.data.progress import Progress
from voltrl.learning.algorithm import Algorithm
from voltrl.settings import SetupError


class Budget(Callback):
    """Stops training at the first limit that is met, after one last evaluation.

    A second `fit` goes on counting from the first, and trains nothing if the budget is spent.

    Args:
        total_steps: environment steps over all ranks. Linear schedules end here.
        total_episodes: training episodes over all ranks.
        max_seconds: wall-clock time, counted from now and summed over continued runs.
        stop_at_score: a score that an evaluation must reach, and new episodes must confirm.
        total_updates: updates. In a run on a data set, linear schedules end here.
    """

    def __init__(
        self,
        total_steps: int | None = None,
        total_episodes: int | None = None,
        max_seconds: float | None = None,
        stop_at_score: float | None = None,
        total_updates: int | None = None,
    ) -> None:
        self.total_steps, self.total_updates = total_steps, total_updates
        self.total_episodes = total_episodes
        self.max_seconds = max_seconds
        self.stop_at_score = stop_at_score
        self.stopped_by: str | None = None
        """The name of the limit that was met."""
        self._began = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def add_seconds(self, seconds: float) -> None:
        self._began -= seconds

    def met(self, done: Progress, seconds: float) -> str | None:
        """The name of a limit that a run which has come this far meets, if there is one."""
        reached = {"stop_at_score": done.confirmed_score, "total_steps": done.env_steps}
        reached |= {"total_episodes": done.episodes, "total_updates": done.updates}
        for name, figure in (reached | {"max_seconds": seconds}).items():
            limit = getattr(self, name)
            if limit is not None and figure is not None and figure >= limit:
                return name
        return None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.stop_at_score is not None and not isinstance(pl_module, Algorithm):
            raise SetupError(
                "stop_at_score needs evaluations, which only voltrl's own algorithms make. Use "
                "total_steps, or Lightning's EarlyStopping on train/return."
            )
        algorithm = cast(Algorithm, pl_module)
        data, steps, updates = (
            getattr(trainer, "datamodule", None),
            self.total_steps,
            self.total_updates,
        )
        if isinstance(data, DataModule) and data.steps_are_updates:
            if steps or self.total_episodes:
                name = "total_steps" if steps else "total_episodes"
                raise SetupError(f"A data set's budget is total_updates. Leave {name} unset.")
            if self.stop_at_score is not None and not data.evaluates:
                raise SetupError("stop_at_score needs evaluations. Give an environment.")
            steps, updates = updates, None
        algorithm.total_steps, algorithm.wall_clock = steps, lambda: self.seconds
        algorithm.stop_at_score = self.stop_at_score
        others = (self.total_episodes, self.max_seconds, self.stop_at_score, updates)
        algorithm.may_stop_early = any(limit is not None for limit in others)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        done = _progress(trainer)
        spent = self.met(done, self.seconds)
        if spent and (done.evaluated or self.stopped_by):
            rank_zero_warn(
                f"The Budget is already spent: {spent}={getattr(self, spent)} has been met, after "
                f"{done.env_steps:,} steps. To train on, raise it; it counts from the first fit."
            )
        # An earlier fit of this Trainer has left it set.
        trainer.should_stop = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A run may have been stopped after it met a limit, and before it had finished.
        if _progress(trainer).env_steps:
            self._check(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._check(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._check(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.stopped_by is None and isinstance(pl_module, Algorithm):
            pl_module.settle_score()

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self.seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.add_seconds(state_dict["seconds"])

    def _check(self, trainer: Trainer) -> None:
        done, seconds = _progress(trainer), self.seconds
        if self.max_seconds is not None:
            # The ranks share their counters but not their clocks, and must stop together.
            seconds = trainer.strategy.broadcast(seconds)
        self.stopped_by = self.met(done, seconds)
        trainer.should_stop |= self.stopped_by is not None


def _progress(trainer: Trainer) -> Progress:
    """A `CollectorDataModule` keeps the counts for a LightningModule that knows nothing of them."""
    for owner in (getattr(trainer, "datamodule", None), trainer.lightning_module):
        if isinstance(progress := getattr(owner, "progress", None), Progress):
            return progress
    raise SetupError("Budget counts environment steps. Pass one of voltrl's DataModules to fit.")
