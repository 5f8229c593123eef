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
from voltrl.data.progress import Progress
from voltrl.envs.env_spec import INFO
from voltrl.evaluation.episodes import Place
from voltrl.evaluation.measuring import TRAINED_ON
from voltrl.evaluation.metrics import require_score, summarize
from voltrl.learning.confirming import confirmed_score, confirming_episodes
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
        """The score that stops the run, or None. The `Budget` callback sets it."""
        self._warned: set[str] = set()
        self._clock = (0, 0.0)
        self._evaluation_due = self._score_may_decide = False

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
        TRAINED_ON[self.policy] = self.data.env
        if self.data.evaluation.at_start and not self.progress.env_steps:
            self._log_evaluation(self._summary(_of_all_ranks(self.data.evaluate())))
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
            worth_it = self.progress.recent_means().get("return", -math.inf) >= bar
            self.trainer.limit_val_batches = int(worth_it or self._is_ending)

    def validation_step(self, episodes: TensorDict, batch_idx: int) -> None:
        if self.trainer.sanity_checking:
            return
        if self.trainer.state.fn != "fit":
            self._report("eval", episodes)
            return
        played, progress = _of_all_ranks(episodes), self.progress
        metrics, progress.confirmed_score = self._summary(played), None
        if self.stop_at_score is not None:
            if metrics["score"] >= self.stop_at_score:
                progress.confirmed_score = self._confirm(self.stop_at_score, len(played))
            if progress.confirmed_score is not None or self._is_ending:
                # The episodes that have decided whether to stop are biased by that decision.
                metrics = self.evaluate_afresh()
        self._log_evaluation(metrics)
        progress.eval_score, progress.eval_env_steps = metrics["score"], progress.env_steps
        self._score_may_decide = progress.confirmed_score is None and not self._is_ending
        if self._score_may_decide:
            self._require_whole_episodes(metrics)

    def settle_score(self) -> None:
        """If a callback has stopped the run on seeing its score, get one that it has not seen."""
        if self._score_may_decide and self.progress.evaluated:
            self._log_evaluation(metrics := self.evaluate_afresh())
            self.progress.eval_score, self._score_may_decide = metrics["score"], False

    def evaluate_afresh(self) -> dict[str, float]:
        """The metrics of episodes that take part in no decision. Every rank must ask for them."""
        settings, stops = self.data.evaluation, self.stop_at_score is not None
        confirming = confirming_episodes(settings) if stops else 0
        count, place = (
            max(confirming // 2, settings.episodes),
            Place(settings.episodes + confirming),
        )
        with self.without_autocast():
            return self._summary(_of_all_ranks(self.data.evaluate_afresh(count, place)))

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
            require_score(self.policy.env_spec.score, self.progress.recent)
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
        metrics = self._summary(_of_all_ranks(episodes))
        named = {f"{prefix}/{name}": number for name, number in metrics.items()}
        # Every rank has the same numbers, so syncing changes nothing.
        self.log_dict(named, batch_size=1, sync_dist=True)

    @property
    def _is_ending(self) -> bool:
        return self.trainer.should_stop or self.current_epoch + 1 == self.trainer.max_epochs

    def _summary(self, played: TensorDict) -> dict[str, float]:
        return summarize(played, self.policy.env_spec.score, self.progress.flags)

    def _confirm(self, target: float, after: int) -> float | None:
        def play(played: int) -> TensorDict:
            return _of_all_ranks(self.data.evaluate_further(Place(after, played)))

        progress, score = self.progress, self.policy.env_spec.score
        progress.confirmations += 1
        with self.without_autocast():
            return confirmed_score(
                play, self.data.evaluation, target, progress.confirmations, score, progress.flags
            )

    def _require_whole_episodes(self, metrics: dict[str, float]) -> None:
        longest = self.data.rollouts_per_epoch * self.data.rollout.steps
        if self.data.evaluations_cut_training and (length := metrics["length"]) > longest:
            raise SetupError(
                f"Evaluations cut every training episode off within {longest:,} steps, and "
                f"episodes last {length:,.0f}. Go on with a larger eval.every_steps, or give the "
                "environment state_dict and load_state_dict."
            )

    def _log_evaluation(self, metrics: dict[str, float]) -> None:
        self.log_metrics({f"eval/{name}": metric for name, metric in metrics.items()})


def _of_all_ranks(episodes: TensorDict) -> TensorDict:
    return join_episodes(gather(episodes.cpu()))


def _combine(name: str, ranks: tuple[dict[str, float], ...]) -> float:
    values = [metrics[name] for metrics in ranks if name in metrics]
    return max(values) if name.endswith("_max") else sum(values) / len(values)
