"""What every algorithm shares: its policy, counters, logging, evaluation and checkpoints."""

import logging
import math
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule
from tensordict import TensorDict
from torch.optim import Optimizer

from voltrl._compat import RELEASED_POLICY, KeepsReleasedNames
from voltrl.collectors.monitor import join_episodes
from voltrl.collectors.noise import NoiseCorrelation
from voltrl.data.base import EnvDataModule
from voltrl.envs.env_spec import INFO
from voltrl.envs.making import env_blame
from voltrl.evaluation.metrics import require_reported, summarize
from voltrl.learning.loading import algorithm_from
from voltrl.learning.progress import Progress
from voltrl.learning.progress_bar import count_steps_in_the_bar
from voltrl.objectives.ranks import gather
from voltrl.policies.actor_critic import ActorCritic
from voltrl.policies.network import Network
from voltrl.policies.policy import Policy
from voltrl.policies.sizes import PolicySize, policy_size
from voltrl.policies.stored import (
    CHECKPOINT_FORMAT,
    load_weights,
    read_checkpoint,
    stored_policy_settings,
)
from voltrl.settings import PolicySettings, SetupError
from voltrl.settings.algorithms import AlgoSettings, Schedule, schedule_factor
from voltrl.settings.envs import settings_to_plain
from voltrl.settings.memory import Need

_COMPUTE_DTYPES = {
    "32-true": torch.float32,
    "bf16-mixed": torch.bfloat16,
    "16-mixed": torch.float16,
}
_LIGHTNINGS_INTERVAL = 50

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
        self._algo_settings = algo
        self._inherited: dict[str, Any] = {}
        self._unloaded: dict[str, torch.Tensor] = {}

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | os.PathLike[str],
        map_location: Any = None,
        hparams_file: None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        trust: bool = False,
        **arguments: Any,
    ) -> Self:
        """With its settings and weights, and with its counts at 0. Nothing in the file is run.

        Args:
            checkpoint_path: whatever `voltrl.load` takes.
            map_location: the device to put it on.
            hparams_file, strict, weights_only: Lightning's, which have no use here.
            trust: allow importing the encoder, network or extensions that it names.
            arguments: for the constructor, in place of the stored ones.
        """
        checkpoint = read_checkpoint(checkpoint_path)
        algorithm = algorithm_from(cls, checkpoint, trust, arguments)
        weights = checkpoint["state_dict"]
        # Those of modules that `setup` has yet to make.
        later = algorithm.load_state_dict(weights, strict=False).unexpected_keys
        algorithm._unloaded = {name: weights[name] for name in later}
        return (
            algorithm.to(map_location)
            if isinstance(map_location, str | torch.device)
            else algorithm
        )

    @property
    def version(self) -> int:
        return self.progress.updates

    @property
    def noise_correlation(self) -> NoiseCorrelation:
        return NoiseCorrelation()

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
        count_steps_in_the_bar(self.trainer)
        if vars(self.trainer)["log_every_n_steps"] == _LIGHTNINGS_INTERVAL:
            # That suits minibatches, and a step here is a whole rollout.
            vars(self.trainer)["log_every_n_steps"] = 1
        # What is given to `self.log` would be plotted against Lightning's count of batches.
        vars(self.trainer._logger_connector)["log_metrics"] = self._log_for_lightning
        if not hasattr(self, "policy"):
            self._make_policy(stage)
            return
        old, spec = (
            self.policy,
            self.data.env_spec.for_critic(self.policy.settings.critic == "central"),
        )
        if (
            old.env_spec.to_plain() != spec.to_plain()
            or old.compute_dtype != _COMPUTE_DTYPES[precision]
        ):
            old.env_spec.require_compatible(spec)
            self.inherit(old.settings)
            self._make_policy(stage)
            load_weights(self.policy, old.state_dict(), "The loaded policy")

    def teardown(self, stage: str) -> None:
        vars(self.trainer._logger_connector).pop("log_metrics", None)

    def inherit(self, trained_with: PolicySettings) -> None:
        """Shape the policy for weights that are about to be loaded, where nothing was chosen."""
        names = [*RELEASED_POLICY, *["critic"] * (self.policy_settings.critic == "auto")]
        names += ["softsign_gains"] * (not self.policy_settings.softsign_gains)
        self._inherited = {name: getattr(trained_with, name) for name in names}

    def network_args(self) -> dict[str, Any]:
        """More arguments for `network_class`, as plain data that a checkpoint can store."""
        return {}

    def update_needs(self, data: EnvDataModule, size: PolicySize) -> list[Need]:
        """The memory that learning takes, besides the weights."""
        return []

    def on_fit_start(self) -> None:
        if self._unloaded and self.trainer.ckpt_path is None:
            self.load_state_dict(self._unloaded, strict=False)
        self._unloaded = {}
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
        if self.trainer.state.fn != "fit":
            self._report("eval", episodes)
            return
        self.progress.eval_score = self._log_evaluation(episodes)
        self.progress.eval_env_steps = self.progress.env_steps

    def test_step(self, episodes: TensorDict, batch_idx: int) -> None:
        self._report("test", episodes)

    def describe(self) -> dict[str, Any]:
        """All that loading and evaluating need besides the weights, as plain data."""
        return {
            "format": CHECKPOINT_FORMAT,
            "policy": self.policy.describe(),
            "algo": settings_to_plain(self._algo_settings, "algo"),
            "progress": asdict(self.progress),
            **self.data.describe(),
        }

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["voltrl"] = self.describe() | {"evaluation_due": self.trainer.validating}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.progress = Progress(**checkpoint["voltrl"]["progress"])
        self._evaluation_due = checkpoint["voltrl"]["evaluation_due"]
        self.inherit(stored_policy_settings(checkpoint["voltrl"]["policy"]))
        if (
            hasattr(self, "policy")
            and replace(self.policy.settings, **self._inherited) != self.policy.settings
        ):
            self._make_policy("fit")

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

    def _make_policy(self, stage: str) -> None:
        spec, settings = self.data.env_spec, self.policy_settings
        # A lone agent's environment has a state only for the sake of a critic.
        if settings.critic == "auto" and spec.state is not None and spec.has_one_agent:
            settings = replace(settings, critic="central")
        arguments = (
            spec,
            replace(settings, **self._inherited),
            _COMPUTE_DTYPES[self.trainer.precision],
        )
        own_network = self.network_class is not ActorCritic
        self._require_memory(stage, size := policy_size(*arguments, own_network), size.weights)
        self.policy = Policy(*arguments, self.network_class, self.network_args())
        self.policy.run_settings = self.data.describe()
        if settings.has_own_encoder or own_network:
            trained = sum(weight.nbytes for weight in self.parameters() if weight.requires_grad)
            self._require_memory(stage, size._replace(weights=trained), 0)

    def _report(self, prefix: str, episodes: TensorDict) -> None:
        """For `trainer.validate` and `trainer.test`, which return what is given to `self.log`."""
        metrics = summarize(join_episodes(gather(episodes.cpu())), self.policy.env_spec.score)
        named = {f"{prefix}/{name}": number for name, number in metrics.items()}
        # Every rank has the same numbers, so syncing changes nothing.
        self.log_dict(named, batch_size=1, sync_dist=True)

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
