"""What every algorithm shares: its policy, counters, logging, evaluation and checkpoints."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

import torch
from lightning.pytorch import LightningModule
from tensordict import TensorDict
from torch.optim import Optimizer

from voltrl._compat import KeepsReleasedNames
from voltrl.data.base import EnvDataModule
from voltrl.envs.contract import env_blame
from voltrl.evaluation.metrics import summarize
from voltrl.learning.progress import Progress
from voltrl.objectives.ranks import gather
from voltrl.policies.actor_critic import ActorCritic
from voltrl.policies.network import Network
from voltrl.policies.policy import Policy
from voltrl.policies.sizes import PolicySize, policy_size
from voltrl.policies.stored import CHECKPOINT_FORMAT
from voltrl.settings import PolicySettings, SetupError
from voltrl.settings.algorithms import AlgoSettings, Schedule, schedule_factor
from voltrl.settings.memory import Need

_COMPUTE_DTYPES = {
    "32-true": torch.float32,
    "bf16-mixed": torch.bfloat16,
    "16-mixed": torch.float16,
}

_log = logging.getLogger(__name__)


class Algorithm(LightningModule, KeepsReleasedNames):
    """One `training_step` is one batch of experience and all the gradient steps made on it."""

    policy: Policy
    network_class: type[Network] = ActorCritic
    """What acts for each group of agents. Checkpoints name it."""
    mixes_precision = True

    def __init__(self, algo: AlgoSettings, policy: PolicySettings | None = None) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.policy_settings = policy or PolicySettings()
        self.progress = Progress()
        self.total_steps: int | None = None
        """Where linear schedules reach 0. The `Budget` callback sets it."""
        self.wall_clock: Callable[[], float] | None = None
        """The run's seconds so far. `Budget` sets this too."""
        self.stop_at_score: float | None = None
        """And this, so that an evaluation knows when it has something to confirm."""
        self.schedules = algo.schedules()
        self._warned: set[str] = set()
        self._clock = (0, 0.0)
        self._evaluation_due = False

    @property
    def version(self) -> int:
        return self.progress.updates

    @property
    def warmed_up(self) -> bool:
        return self.progress.env_steps >= self.policy_settings.normalizer_warmup_steps

    @property
    def data(self) -> EnvDataModule:
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, EnvDataModule):
            raise SetupError("Pass a voltrl DataModule, as in trainer.fit(model, datamodule).")
        return data

    def setup(self, stage: str) -> None:
        precision = self.trainer.precision
        if precision not in _COMPUTE_DTYPES:
            raise SetupError(
                f"precision={precision} would also round rewards and probabilities. "
                f"Use one of {', '.join(_COMPUTE_DTYPES)}."
            )
        if precision != "32-true" and not self.mixes_precision:
            raise SetupError(f"{type(self).__name__} needs float32. Set precision=32-true.")
        if not hasattr(self, "policy"):
            arguments = (self.data.env_spec, self.policy_settings, _COMPUTE_DTYPES[precision])
            own_network = self.network_class is not ActorCritic
            self._require_memory(stage, size := policy_size(*arguments, own_network), size.weights)
            self.policy = Policy(*arguments, self.network_class, self.network_args())
            if self.policy_settings.has_own_encoder or own_network:
                trained = sum(weight.nbytes for weight in self.parameters() if weight.requires_grad)
                self._require_memory(stage, size._replace(weights=trained), 0)

    def network_args(self) -> dict[str, Any]:
        """More arguments for `network_class`, as plain data that a checkpoint can store."""
        return {}

    def update_needs(self, data: EnvDataModule, size: PolicySize) -> list[Need]:
        """The memory that learning takes, besides the weights."""
        return []

    def on_fit_start(self) -> None:
        # Before a checkpoint puts in their place the rates that a schedule had reached.
        self._rates = [part["lr"] for part in self.trainer.optimizers[0].param_groups]
        for name, schedule in self.schedules.items():
            if schedule == "linear" and self.total_steps is None:
                raise SetupError(
                    f"{name}=linear falls to 0 at total_steps, which is not set. Set total_steps "
                    f"(in Python, with the Budget callback), or {name}=constant."
                )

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
        score = self.progress.eval_score = self._log_evaluation(episodes)
        self.progress.eval_env_steps = self.progress.env_steps
        # For callbacks that monitor it. Every rank has the same score, so syncing changes nothing.
        self.log("eval/score", score, logger=False, batch_size=1, sync_dist=True)

    def describe(self) -> dict[str, Any]:
        """All that loading and evaluating need besides the weights, as plain data."""
        policy = self.policy.describe()
        return {
            "format": CHECKPOINT_FORMAT if "network" in policy else 1,
            "policy": policy,
            "progress": asdict(self.progress),
            **self.data.describe(),
        }

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["voltrl"] = self.describe() | {"evaluation_due": self.trainer.validating}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.progress = Progress(**checkpoint["voltrl"]["progress"])
        self._evaluation_due = checkpoint["voltrl"]["evaluation_due"]

    def without_autocast(self) -> torch.autocast:
        """The policy chooses its own precision, and the losses need float32."""
        return torch.autocast(self.device.type, enabled=False)

    def scheduled(self, base: float, schedule: Schedule) -> float:
        return base * schedule_factor(schedule, self.progress.env_steps, self.total_steps)

    def scheduled_optimizer(self, schedule: Schedule, factor: float = 1) -> Optimizer:
        """Each of its groups has the rate that it was made with, scaled by these two."""
        optimizer = self.optimizers()
        assert isinstance(optimizer, Optimizer)
        for part, rate in zip(optimizer.param_groups, self._rates, strict=True):
            part["lr"] = factor * self.scheduled(rate, schedule)
        return optimizer

    def finish_step(
        self, env_steps: int, episodes: Mapping[str, Any], metrics: dict[str, float] | None
    ) -> None:
        """Count this rank's new experience, and log it if there are `metrics`, over all ranks."""
        length = torch.nn.utils.get_total_norm(self.parameters(), foreach=True)
        self.require_finite("weights", length)
        own = {name: values.tolist() for name, values in episodes.items()}
        all_steps, all_episodes, all_metrics = zip(*gather((env_steps, own, metrics)), strict=True)
        ended = {name: [x for part in all_episodes for x in part[name]] for name in own}
        self.progress.add(sum(all_steps), ended)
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
        steps = self.progress.env_steps
        seconds = {} if self.wall_clock is None else {"wall_seconds": self.wall_clock()}
        for logger in self.loggers:
            logger.log_metrics({"env_steps": steps, **seconds, **metrics}, step=steps)

    def warn_once(self, text: str) -> None:
        if self.trainer.is_global_zero and text not in self._warned:
            self._warned.add(text)
            _log.warning("Warning: %s", text)

    def _require_memory(self, stage: str, size: PolicySize, still_to_make: int) -> None:
        if stage != "fit":
            return
        data, size = self.data, size._replace(blame=size.blame | env_blame(self.data.env))
        own = Need(still_to_make, size.blame, "device")
        # Workers may keep theirs in half precision.
        copies = Need(size.weights // 2, size.blame, "worker")
        # These take turns, so they are not added up.
        for needs in (
            self.update_needs(data, size),
            [data.rollout_need()],
            [data.acting_need(size.widest, size.blame)],
        ):
            data.require_memory(own, copies, *needs)

    def _log_evaluation(self, episodes: TensorDict) -> float:
        """Log all ranks' episodes, with any that confirm them, and return their score."""
        played = torch.cat(gather(episodes.cpu()))
        metrics = summarize(played, self.policy.env_spec.score)
        # The first of many short evaluations to reach a score has often just been lucky.
        while (
            self.stop_at_score is not None
            and metrics["score"] >= self.stop_at_score
            and len(played) < self.data.evaluation.confirm_episodes
        ):
            with self.without_autocast():
                played = torch.cat([played, *gather(self.data.evaluate())])
            metrics = summarize(played, self.policy.env_spec.score)
        self.log_metrics({f"eval/{name}": metric for name, metric in metrics.items()})
        return metrics["score"]


def _combine(name: str, ranks: tuple[dict[str, float], ...]) -> float:
    values = [metrics[name] for metrics in ranks if name in metrics]
    return max(values) if name.endswith("_max") else sum(values) / len(values)
