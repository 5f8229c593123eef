"""Counting an algorithm's experience, and logging its metrics and evaluations."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule
from tensordict import TensorDict

from voltrl.collectors.monitor import join_episodes
from voltrl.data.base import EnvDataModule
from voltrl.envs.env_spec import INFO
from voltrl.evaluation.metrics import require_reported, summarize
from voltrl.learning.progress import Progress
from voltrl.learning.progress_bar import count_steps_in_the_bar
from voltrl.objectives.ranks import gather
from voltrl.policies.policy import Policy
from voltrl.settings import SetupError

_LIGHTNINGS_INTERVAL = 50

_log = logging.getLogger(__name__)


class Reporting(LightningModule):
    """The part of `Algorithm` that says how a run is going."""

    policy: Policy

    def __init__(self) -> None:
        super().__init__()
        self.progress = Progress()
        self.wall_clock: Callable[[], float] | None = None
        """The run's seconds so far. The `Budget` callback sets it."""
        self.stop_at_score: float | None = None
        """And this, so that an evaluation knows when it has something to confirm."""
        self._warned: set[str] = set()
        self._clock = (0, 0.0)
        self._evaluation_due = False

    @property
    def data(self) -> EnvDataModule:
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, EnvDataModule):
            raise SetupError("Pass a voltrl DataModule, as in trainer.fit(model, datamodule).")
        return data

    def setup(self, stage: str) -> None:
        count_steps_in_the_bar(self.trainer)
        if vars(self.trainer)["log_every_n_steps"] == _LIGHTNINGS_INTERVAL:
            # That suits minibatches, and a step here is a whole rollout.
            vars(self.trainer)["log_every_n_steps"] = 1
        # What is given to `self.log` would be plotted against Lightning's count of batches.
        vars(self.trainer._logger_connector)["log_metrics"] = self._log_for_lightning

    def teardown(self, stage: str) -> None:
        vars(self.trainer._logger_connector).pop("log_metrics", None)

    def on_train_start(self) -> None:
        if self.data.evaluation.at_start and not self.progress.env_steps:
            self._log_evaluation(self.data.evaluate())
        elif (self._evaluation_due or self.trainer.should_stop) and not self.progress.evaluated:
            # Lightning would pass over the evaluation that a checkpoint was saved ahead of.
            self.trainer.validating, loop = True, self.trainer.fit_loop.epoch_loop.val_loop
            loop.run()
            # Or the restarted epoch would take that for its own, and never end.
            loop.reset()
            self.trainer.training = True
        self._clock = (self.progress.env_steps, time.perf_counter())

    def on_train_epoch_start(self) -> None:
        self._clock = (self.progress.env_steps, time.perf_counter())

    def on_train_batch_end(self, *_: Any) -> None:
        bar = self.data.evaluation.min_train_return
        if bar is not None:
            last_epoch = self.current_epoch + 1 == self.trainer.max_epochs
            worth_it = self.progress.recent_means().get("return", -math.inf) >= bar
            self.trainer.limit_val_batches = int(worth_it or self.trainer.should_stop or last_epoch)

    def validation_step(self, episodes: TensorDict, batch_idx: int) -> None:
        if self.trainer.sanity_checking:
            return
        if self.trainer.state.fn != "fit":
            self._report("eval", episodes)
            return
        self.progress.eval_score = self._log_evaluation(episodes)
        self.progress.eval_env_steps = self.progress.env_steps

    def test_step(self, episodes: TensorDict, batch_idx: int) -> None:
        self._report("test", episodes)

    def without_autocast(self) -> torch.autocast:
        """The policy chooses its own precision, and the losses need float32."""
        return torch.autocast(self.device.type, enabled=False)

    def finish_step(
        self, env_steps: int, episodes: Mapping[str, Any], metrics: dict[str, float] | None
    ) -> None:
        """Count this rank's new experience, and log it if there are `metrics`, over all ranks."""
        length = torch.nn.utils.get_total_norm(self.parameters(), foreach=True)
        self.require_finite("weights", length)
        own = {name: values.tolist() for name, values in episodes.items()}
        all_steps, all_episodes, all_metrics = zip(*gather((env_steps, own, metrics)), strict=True)
        names = {name for part in all_episodes for name in part}
        ended = {name: [x for part in all_episodes for x in part.get(name, ())] for name in names}
        self.progress.add(sum(all_steps), ended)
        if ended["return"] and self.policy.env_spec.score.startswith(INFO):
            require_reported(self.policy.env_spec.score, self.progress.recent)
        if metrics is None:
            return
        steps_before, seconds_before = self._clock
        self._clock = (self.progress.env_steps, time.perf_counter())
        self.log_metrics(
            {
                **{f"train/{name}": mean for name, mean in self.progress.recent_means().items()},
                **{name: _combine(name, all_metrics) for name in metrics},
                "perf/steps_per_second": (self.progress.env_steps - steps_before)
                / (self._clock[1] - seconds_before),
                "episodes": self.progress.episodes,
                "updates": self.progress.updates,
            }
        )

    def require_finite(self, name: str, figure: torch.Tensor) -> None:
        if not figure.isfinite():
            raise SetupError(
                f"The {name} became NaN or infinite after {self.progress.env_steps:,} steps. That "
                "update was not saved. Start anew with a lower algo.lr, or with smaller rewards."
            )

    def log_metrics(self, metrics: dict[str, float]) -> None:
        """Log against environment steps. `self.log` would cost half a millisecond per metric."""
        row = self.axes() | metrics
        numbers = torch.tensor([*map(float, row.values())], dtype=torch.float64)
        # For callbacks that monitor one.
        self.trainer.callback_metrics.update(zip(row, numbers.unbind(), strict=True))
        self._write(row)

    def axes(self) -> dict[str, float]:
        """What metrics are plotted against."""
        seconds = {} if self.wall_clock is None else {"wall_seconds": self.wall_clock()}
        return {"env_steps": self.progress.env_steps, **seconds}

    def warn_once(self, text: str) -> None:
        if self.trainer.is_global_zero and text not in self._warned:
            self._warned.add(text)
            _log.warning("Warning: %s", text)

    def _write(self, row: dict[str, float]) -> None:
        for logger in self.loggers:
            logger.log_metrics(row, step=self.progress.env_steps)

    def _log_for_lightning(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if metrics:
            self.trainer.logged_metrics.update(metrics)
            self._write({name: float(x) for name, x in metrics.items()} | self.axes())

    def _report(self, prefix: str, episodes: TensorDict) -> None:
        """For `trainer.validate` and `trainer.test`, which return what is given to `self.log`."""
        metrics = summarize(join_episodes(gather(episodes.cpu())), self.policy.env_spec.score)
        named = {f"{prefix}/{name}": number for name, number in metrics.items()}
        # Every rank has the same numbers, so syncing changes nothing.
        self.log_dict(named, batch_size=1, sync_dist=True)

    def _log_evaluation(self, episodes: TensorDict) -> float:
        """Log all ranks' episodes, with any that confirm them, and return their score."""
        played = join_episodes(gather(episodes.cpu()))
        metrics = summarize(played, self.policy.env_spec.score)
        # The first of many short evaluations to reach a score has often just been lucky.
        while (
            self.stop_at_score is not None
            and metrics["score"] >= self.stop_at_score
            and len(played) < self.data.evaluation.confirm_episodes
        ):
            with self.without_autocast():
                played = join_episodes([played, *gather(self.data.evaluate())])
            metrics = summarize(played, self.policy.env_spec.score)
        longest = self.data.rollouts_per_epoch * self.data.rollout.steps
        if self.data.probed.single_instance and metrics["length"] > longest:
            self.warn_once(
                f"evaluations cut every training episode off within {longest:,} steps, and "
                f"episodes last {metrics['length']:,.0f}. Raise eval.every_steps."
            )
        for name, column in played.items():
            # A flag that is given only when it is true would always have the mean 1.
            if (
                name.startswith(INFO)
                and column.isnan().any()
                and (metrics[name] == 1 or name == self.data.env.score)
            ):
                self.warn_once(
                    f"{name} leaves out the episodes that lack it. Give it at every ending."
                )
        self.log_metrics({f"eval/{name}": metric for name, metric in metrics.items()})
        return metrics["score"]


def _combine(name: str, ranks: tuple[dict[str, float], ...]) -> float:
    values = [metrics[name] for metrics in ranks if name in metrics]
    return max(values) if name.endswith("_max") else sum(values) / len(values)
