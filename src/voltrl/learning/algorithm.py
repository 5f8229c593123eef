"""What every algorithm shares: its policy, schedules, evaluations and checkpoints."""

import logging
import math
import os
import time
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Literal, Self, cast

import torch
from tensordict import TensorDict
from torch.optim import Optimizer
from tqdm import tqdm

from voltrl.data.base import Acting, DataModule
from voltrl.data.env import EnvDataModule
from voltrl.envs.env_spec import INFO
from voltrl.evaluation.episodes import TRAINED_ON
from voltrl.evaluation.metrics import require_score
from voltrl.learning import preflight
from voltrl.learning.fine_tuning import Pretrained
from voltrl.learning.loading import algorithm_from, inherited
from voltrl.learning.metrics import StepCountingModule
from voltrl.learning.scoring import Scorer
from voltrl.migrations import current_format
from voltrl.objectives.moments import Moments
from voltrl.objectives.ranks import gather
from voltrl.policies.actor import NoiseCorrelation
from voltrl.policies.heads import BoxHead
from voltrl.policies.items import open_question
from voltrl.policies.network import ActorCritic, Network
from voltrl.policies.normalizers import Normalizer
from voltrl.policies.policy import Policy
from voltrl.policies.sizes import PolicySize, policy_size
from voltrl.policies.stored import read_checkpoint, stored_policy_settings
from voltrl.settings import PolicySettings, SetupError
from voltrl.settings.algorithms import AlgoSettings
from voltrl.settings.policy import FixedScalePolicySettings
from voltrl.utils.errors import Diverged
from voltrl.utils.flat import Flat
from voltrl.utils.imports import untagged
from voltrl.utils.machine import one_torch_thread
from voltrl.utils.memory import Need
from voltrl.utils.objects import settings_to_plain
from voltrl.utils.reading import upgraded
from voltrl.utils.schedules import Schedule, schedule_factor
from voltrl.utils.workarounds import run_validation_now

_log = logging.getLogger(__name__)


def require_settings(algorithm: type, algo: object, policy: object) -> None:
    """Refuse a network or any other object where a constructor takes settings."""
    name = algorithm.__name__
    for given, kind, fix in [
        (algo, AlgoSettings | None, f"{name} takes its settings as algo"),
        (policy, PolicySettings | None, f"{name} takes PolicySettings as policy"),
    ]:
        if not isinstance(given, kind):
            raise SetupError(
                f"{fix}, and got a {type(given).__name__}. Name a module of your own as "
                f"policy.encoder, or load a run with {name}.load_from_checkpoint."
            )


class Algorithm(StepCountingModule):
    """One `training_step` is one batch of experience and all the gradient steps made on it."""

    algo: AlgoSettings
    policy: Policy
    """The policy that is trained, which exists after `setup`."""
    network_class: type[Network] = ActorCritic
    """The network that acts for each group of agents. Checkpoints name the class."""
    mixes_precision = True
    can_compile = False
    compiles: bool | Literal["auto"] = "auto"
    """Whether gradient steps are fused. The setting `compile` sets it."""

    def __init__(self, algo: AlgoSettings, policy: PolicySettings | None = None) -> None:
        super().__init__()
        require_settings(type(self), algo, policy)
        given = {name: getattr(policy, name) for name in policy.given_fields()} if policy else {}
        own = isinstance(policy, algo.policy_settings)
        self.policy_settings = policy if policy and own else algo.policy_settings(**given)
        self.stop_at_score: float | None = None
        """The score that stops the run, or None. The `Budget` callback sets it."""
        self.may_stop_early = False
        """Whether a limit besides `total_steps` may end the run. The `Budget` callback sets it."""
        self.defers_evaluation = False
        """Whether Lightning's validation is left out, since evaluation goes on beside training."""
        self.schedules = algo.schedules()
        self._algo_settings = algo
        self._inherited: dict[str, Any] = {}
        """The policy's settings that loaded weights dictate."""
        self._rescale_inputs = True
        self._unloaded: dict[str, torch.Tensor] = {}
        """Loaded weights of the modules that `setup` has yet to make."""
        self._if_fine_tuned: dict[str, Any] | None = None
        """The changes to `algo` if `fit` fine-tunes loaded weights, and does not resume a run."""
        self.is_fine_tuning = False
        self.unmatched_rewards: list[str] = []
        """The groups whose loaded critic has yet to be compared with this task's rewards."""
        self._warned: set[str] = set()
        self._clock = (0, 0.0)
        """The steps and the time at which the speed was last measured."""
        self._evaluation_due = self._score_may_decide = False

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
        """Load the settings and weights, with the counts at 0. Nothing in the file is run.

        Args:
            checkpoint_path: whatever `voltrl.load` takes.
            map_location: the device to put it on.
            hparams_file, strict, weights_only: Lightning's, which have no use here.
            trust: allow importing the encoder, network or extensions that it names.
            arguments: for the constructor, in place of the stored ones.
        """
        checkpoint = read_checkpoint(checkpoint_path)
        require_settings(cls, arguments.get("algo"), arguments.get("policy"))
        algorithm = algorithm_from(cls, checkpoint, trust, arguments)
        algorithm._if_fine_tuned = inherited(cls, checkpoint, "algo", arguments.get("algo"))
        algorithm.shape_for(algorithm.policy.settings)
        weights = checkpoint["state_dict"]
        later = algorithm.load_state_dict(weights, strict=False).unexpected_keys
        algorithm._unloaded = {name: weights[name] for name in later}
        return (
            algorithm.to(map_location)
            if isinstance(map_location, str | torch.device)
            else algorithm
        )

    @classmethod
    def fine_tuning_defaults(cls, source: Pretrained) -> Flat:
        """The settings that replace the defaults when training starts from these weights."""
        arguments = source.arguments_for(cls.network_class)
        own = {f"algo.{name}": value for name, value in arguments.items()}
        return own | {"policy.initial_std": None, "policy.normalizer_warmup_steps": 0}

    @property
    def version(self) -> int:
        return self.progress.updates

    @property
    def search_space(self) -> dict[str, list[Any]]:
        return self._algo_settings.search_space

    @property
    def noise_correlation(self) -> NoiseCorrelation:
        return NoiseCorrelation()

    @property
    def warmed_up(self) -> bool:
        return self.progress.env_steps >= self.policy_settings.normalizer_warmup_steps

    @property
    def data(self) -> DataModule:
        """The DataModule that the Trainer was given."""
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, DataModule):
            raise SetupError(
                f"{type(self).__name__} learns from a DataModule. Pass a "
                f"{self._algo_settings.data} as in trainer.fit(model, datamodule). It takes a "
                "TorchRL collector as collector=lambda env, policy: Collector(env, policy, ...)."
            )
        return data

    @property
    def env_data(self) -> EnvDataModule:
        """The DataModule, for work that needs its environment."""
        if not isinstance(data := self.data, EnvDataModule):
            raise SetupError(
                f"This needs an environment, which a {type(data).__name__} does not have. "
                f"Use {self._algo_settings.data}."
            )
        return data

    def setup(self, stage: str) -> None:
        preflight.check_trainer(self.trainer, type(self).__name__, self.mixes_precision)
        if self.compiles is True and not self.can_compile:
            raise SetupError(f"{type(self).__name__} has nothing to compile. Set compile=false.")
        if stage == "fit":
            algo = self._algo_settings
            kind = algo.with_dataset() if self.data.steps_are_updates else algo
            preflight.check_pairing(type(self), self.data, kind.data)
        super().setup(stage)
        self._attach_data()
        loaded = getattr(self, "policy", None)
        if loaded is None or not self._suits(loaded):
            self._make_policy(stage)
            if loaded is not None:
                Pretrained.of("The loaded policy", loaded).load_into(self.policy)

    def shape_for(self, trained_with: PolicySettings) -> None:
        """Fill in the policy's open settings from those of weights that are about to be loaded."""
        own, self._rescale_inputs = self.policy_settings, trained_with.rescale_inputs
        self._inherited = {"initial_std": own.initial_std or trained_with.initial_std}
        if untagged(own.encoder) == untagged(trained_with.encoder):
            self._inherited["encoder_kwargs"] = trained_with.encoder_kwargs | own.encoder_kwargs

    @torch.no_grad()
    def start_from(self, source: Pretrained) -> None:
        """Load pretrained weights, and then apply the settings that say how training begins."""
        source.load_into(self.policy)
        self.is_fine_tuning, self.unmatched_rewards = True, list(self.policy.networks)
        for head in self.policy.modules():
            if isinstance(head, BoxHead) and (std := self.policy_settings.initial_std):
                head.log_std.fill_(math.log(std))

    def add_moments(self, network: Network, found: Mapping[int, Moments]) -> None:
        """Update a network's observation statistics.

        Pretrained weights depend on their statistics, and another task's observations would undo
        the policy at once. So under fine-tuning the statistics move no faster than a weight can.
        """
        if not (self.is_fine_tuning and self.warmed_up):
            network.add_moments(found)
            return
        for place, moments in found.items():
            normalizer = cast(Normalizer, network.inputs[place].normalizer)
            normalizer.update_gradually(moments, self._rates[0] * self.global_step)

    def network_args(self) -> dict[str, Any]:
        """More arguments for `network_class`, as plain data that a checkpoint can store."""
        return {}

    def update_needs(self, data: DataModule, size: PolicySize) -> list[Need]:
        """The memory that learning takes, besides the weights."""
        return []

    def on_fit_start(self) -> None:
        if self._unloaded and self.trainer.ckpt_path is None:
            self.load_state_dict(self._unloaded, strict=False)
        if self._if_fine_tuned is not None and self.trainer.ckpt_path is None:
            own = vars(self._algo_settings)
            changes = {name: x for name, x in self._if_fine_tuned.items() if name in own}
            self.algo = self._algo_settings = replace(self._algo_settings, **changes)
            self.start_from(Pretrained.of("The loaded policy", self.policy))
        self._unloaded, self._if_fine_tuned = {}, None
        self._attach_data()
        # The initial rates are read now, before a checkpoint replaces them with scheduled ones.
        self._rates = [part["lr"] for part in self.trainer.optimizers[0].param_groups]
        for name, schedule in self.schedules.items():
            if schedule == "linear" and self.total_steps is None:
                raise SetupError(
                    f"{name}=linear falls to 0 at total_steps, which is not set. Set total_steps "
                    f"(in Python, with the Budget callback), or {name}=constant."
                )

    def on_train_start(self) -> None:
        for network in self.policy.networks.values():
            if question := open_question(network.group, network.settings):
                self.warn_once(question)
        if isinstance(data := self.data, EnvDataModule) and data.evaluates:
            TRAINED_ON[self.policy] = data.env
            is_due = self._evaluation_due or self.trainer.should_stop
            if data.evaluation.at_start and not self.progress.env_steps:
                self._log_evaluation(self._scorer.summary(data.evaluate()))
            elif is_due and not self.progress.evaluated:
                run_validation_now(self.trainer)
        self._clock = (self.progress.env_steps, time.perf_counter())

    def on_train_epoch_start(self) -> None:
        self._clock = (self.progress.env_steps, time.perf_counter())

    def finish_step(
        self, env_steps: int, episodes: Mapping[str, Any], metrics: dict[str, float] | None
    ) -> None:
        """Count this rank's new experience, and log it if there are `metrics`, over all ranks."""
        length = torch.nn.utils.get_total_norm(self.parameters(), foreach=True)
        self.require_finite("weights", length)
        own = {name: values.tolist() for name, values in episodes.items()}
        all_steps, all_episodes, all_metrics = zip(*gather((env_steps, own, metrics)), strict=True)
        names = {"return", *(name for part in all_episodes for name in part)}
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
                **{name: _over_ranks(name, all_metrics) for name in metrics},
                "perf/steps_per_second": (self.progress.env_steps - steps_before)
                / (self._clock[1] - seconds_before),
                "episodes": self.progress.episodes,
                "updates": self.progress.updates,
            }
        )

    def on_train_batch_end(self, *_: Any) -> None:
        data = self.data
        if isinstance(data, EnvDataModule) and (
            data.evaluates_beside or data.evaluation.min_train_return is not None
        ):
            in_turn = self.is_worth_evaluating and not self.defers_evaluation
            self.trainer.limit_val_batches = int(in_turn or self.is_ending)

    @property
    def is_worth_evaluating(self) -> bool:
        least = self.env_data.evaluation.min_train_return
        return least is None or self.progress.recent_means().get("return", -math.inf) >= least

    def validation_step(self, episodes: TensorDict, batch_idx: int) -> None:
        if self.trainer.sanity_checking:
            return
        if self.trainer.state.fn != "fit":
            self._report("eval", episodes)
            return
        with self.without_autocast():
            metrics = self._scorer.in_training(episodes, self.is_ending)
        self._log_evaluation(metrics)
        progress = self.progress
        progress.eval_score, progress.eval_env_steps = metrics["score"], progress.env_steps
        self._score_may_decide = progress.confirmed_score is None and not self.is_ending
        if self._score_may_decide:
            self.env_data.require_whole_episodes(metrics)

    def log_deferred(self, episodes: TensorDict, axes: dict[str, float]) -> float:
        """Log an evaluation of the weights that the run had at `axes`, and return its score."""
        metrics, progress = self._scorer.summary(episodes), self.progress
        self.log_metrics(axes | {f"eval/{name}": metric for name, metric in metrics.items()})
        progress.eval_score, progress.eval_env_steps = metrics["score"], int(axes["env_steps"])
        progress.confirmed_score = None
        return metrics["score"]

    def test_step(self, episodes: TensorDict, batch_idx: int) -> None:
        self._report("test", episodes)

    def evaluate_afresh(self) -> dict[str, float]:
        """The metrics of episodes that take part in no decision. Every rank must ask for them."""
        with self.without_autocast():
            return self._scorer.afresh()

    def settle_score(self) -> None:
        """Replace a score on which a callback has stopped the run by one that it has not seen."""
        if self._score_may_decide and self.progress.evaluated:
            self._log_evaluation(metrics := self.evaluate_afresh())
            self.progress.eval_score, self._score_may_decide = metrics["score"], False

    def without_autocast(self) -> torch.autocast:
        """Leave Lightning's autocast: the policy applies its own, and the losses need float32."""
        return torch.autocast(self.device.type, enabled=False)

    def require_finite(self, name: str, figure: torch.Tensor) -> None:
        if not figure.isfinite():
            raise Diverged(
                f"The {name} became NaN or infinite after {self.progress.env_steps:,} steps. That "
                "update was not saved. Start anew with a lower algo.lr, or with smaller rewards."
            )

    def warn_once(self, text: str) -> None:
        if self.trainer.is_global_zero and text not in self._warned:
            self._warned.add(text)
            with tqdm.external_write_mode(nolock=True):
                _log.warning("Warning: %s", text)

    def describe(self) -> dict[str, Any]:
        """All that loading and evaluating need besides the weights, as plain data."""
        return {
            "format": current_format("checkpoint"),
            "policy": self.policy.describe(),
            "algo": settings_to_plain(self._algo_settings, "algo"),
            "progress": asdict(self.progress),
            **self.data.describe(),
        }

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["voltrl"] = self.describe() | {"evaluation_due": self.trainer.validating}
        if self.is_fine_tuning:
            checkpoint["voltrl"]["fine_tuning"] = {"unmatched_rewards": [*self.unmatched_rewards]}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # The upgrade is in place, since Lightning restores the DataModule and callbacks next.
        upgraded("checkpoint", checkpoint, "The checkpoint")
        self.progress.load_state_dict(checkpoint["voltrl"]["progress"])
        self._evaluation_due = checkpoint["voltrl"]["evaluation_due"]
        if fine_tuning := checkpoint["voltrl"].get("fine_tuning"):
            self.is_fine_tuning, self.unmatched_rewards = True, [*fine_tuning["unmatched_rewards"]]
        self.shape_for(trained_with := stored_policy_settings(checkpoint["voltrl"]["policy"]))
        names = [
            "conv_padding",
            "compare_goals",
            *["critic"] * (self.policy_settings.critic == "auto"),
        ]
        names += ["choose_from"] * (self.policy_settings.choose_from == "auto")
        names += ["softsign_gains"] * (not self.policy_settings.softsign_gains)
        self._inherited |= {name: getattr(trained_with, name) for name in names}
        if (
            hasattr(self, "policy")
            and self._inheriting(self.policy.settings) != self.policy.settings
        ):
            self._make_policy("fit")

    def scheduled(self, base: float, schedule: Schedule) -> float:
        """The present value of a setting that has a schedule."""
        return base * schedule_factor(schedule, self.progress.env_steps, self.total_steps)

    def scheduled_optimizer(self, schedule: Schedule, factor: float = 1) -> Optimizer:
        """The optimiser, with its initial learning rates scaled by the schedule and the factor."""
        optimizer = self.optimizers()
        assert isinstance(optimizer, Optimizer)
        self.schedule_rates(optimizer, schedule, factor)
        return optimizer

    def schedule_rates(self, optimizer: Optimizer, schedule: Schedule, factor: float = 1) -> None:
        share = self.scheduled(1, schedule)
        for part, rate in zip(optimizer.param_groups, self._rates, strict=True):
            part["lr"] = factor * (rate * share)

    def _inheriting(self, settings: PolicySettings) -> PolicySettings:
        settings = replace(settings, **self._inherited)
        return settings if self._rescale_inputs else FixedScalePolicySettings(**vars(settings))

    def _attach_data(self) -> None:
        acting = Acting(
            self._algo_settings,
            self.policy_settings,
            self.progress,
            self.total_steps,
            self.noise_correlation,
        )
        if hasattr(self, "policy"):
            acting.policy = self.policy
        self.data.attach(acting)

    def _suits(self, policy: Policy) -> bool:
        """Whether a policy that was loaded, or trained before, can be used as it is."""
        spec = self.data.env_spec.for_critic(policy.settings.critic == "central")
        if policy.env_spec.to_plain() != spec.to_plain():
            return False
        if policy.compute_dtype != preflight.compute_dtype(self.trainer):
            return False
        if self._if_fine_tuned is None:
            return True
        made = asdict(policy.settings), policy.describe().get("network_args", {})
        return made == (asdict(self._inheriting(self.policy_settings)), self.network_args())

    def _make_policy(self, stage: str) -> None:
        spec, settings = self.data.env_spec, self.policy_settings
        # A lone agent's environment has a state only for the sake of a critic.
        if settings.critic == "auto" and spec.state is not None and spec.has_one_agent:
            settings = replace(settings, critic="central")
        settings, dtype = self._inheriting(settings), preflight.compute_dtype(self.trainer)
        own_network = self.network_class is not ActorCritic
        if own_network and self.network_class.has_trunk:
            size = policy_size(spec, replace(settings, critic="shared"), dtype)
        else:
            size = policy_size(spec, settings, dtype, own_network)
        check = partial(preflight.check_memory, self.trainer, self.data, self.update_needs)
        if stage == "fit":
            check(size, is_made=False)
        # An orthogonal matrix's rounding depends on the threads that compute it.
        with one_torch_thread():
            self.policy = Policy(spec, settings, dtype, self.network_class, self.network_args())
        self.policy.run_settings = self.data.describe()
        self._attach_data()
        if stage == "fit" and (settings.has_own_encoder or own_network):
            # The size of the user's own layers is known only once they are made.
            trained = sum(weight.nbytes for weight in self.parameters() if weight.requires_grad)
            check(size._replace(weights=trained), is_made=True)

    @property
    def _scorer(self) -> Scorer:
        return Scorer(self.env_data, self.progress, self.stop_at_score)

    @property
    def is_ending(self) -> bool:
        return self.trainer.should_stop or self.current_epoch + 1 == self.trainer.max_epochs

    def _report(self, prefix: str, episodes: TensorDict) -> None:
        """Log for `trainer.validate` and `trainer.test`, which return what `self.log` is given."""
        named = {f"{prefix}/{name}": x for name, x in self._scorer.summary(episodes).items()}
        # Every rank has the same numbers, so syncing changes nothing.
        self.log_dict(named, batch_size=1, sync_dist=True)

    def _log_evaluation(self, metrics: dict[str, float]) -> None:
        self.log_metrics({f"eval/{name}": metric for name, metric in metrics.items()})


def _over_ranks(name: str, ranks: tuple[dict[str, float], ...]) -> float:
    values = [metrics[name] for metrics in ranks if name in metrics]
    return max(values) if name.endswith("_max") else sum(values) / len(values)
