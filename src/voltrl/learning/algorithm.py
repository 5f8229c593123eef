"""What every algorithm shares: its policy, its schedules and its checkpoints."""

import math
import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any, Self, cast

import torch
from torch.optim import Optimizer

from voltrl.collectors.noise import NoiseCorrelation
from voltrl.data.base import EnvDataModule
from voltrl.data.progress import Progress
from voltrl.envs.making import env_blame
from voltrl.learning.fine_tuning import Pretrained
from voltrl.learning.loading import algorithm_from, inherited
from voltrl.learning.reporting import Reporting
from voltrl.migrations import current_format
from voltrl.objectives.moments import Moments
from voltrl.policies.actor_critic import ActorCritic
from voltrl.policies.heads import BoxHead
from voltrl.policies.network import Network
from voltrl.policies.normalizers import Normalizer
from voltrl.policies.policy import Policy
from voltrl.policies.sizes import PolicySize, policy_size
from voltrl.policies.stored import read_checkpoint, stored_policy_settings
from voltrl.settings import PolicySettings, SetupError
from voltrl.settings.algorithms import AlgoSettings, Schedule, schedule_factor
from voltrl.settings.envs import settings_to_plain
from voltrl.settings.policy import FixedScalePolicySettings
from voltrl.utils.flat import Flat
from voltrl.utils.imports import import_class, untagged
from voltrl.utils.memory import Need
from voltrl.utils.reading import upgraded

_COMPUTE_DTYPES = {
    "32-true": torch.float32,
    "bf16-mixed": torch.bfloat16,
    "16-mixed": torch.float16,
}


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


class Algorithm(Reporting):
    """One `training_step` is one batch of experience and all the gradient steps made on it."""

    algo: AlgoSettings
    network_class: type[Network] = ActorCritic
    """What acts for each group of agents. Checkpoints name it."""
    mixes_precision = True
    can_compile = False
    compiles = False
    """Whether acting and the update go through `torch.compile`. The setting `compile` sets it."""

    def __init__(self, algo: AlgoSettings, policy: PolicySettings | None = None) -> None:
        super().__init__()
        self.automatic_optimization = False
        require_settings(type(self), algo, policy)
        given = {name: getattr(policy, name) for name in policy.given_fields()} if policy else {}
        own = isinstance(policy, algo.policy_settings)
        self.policy_settings = policy if policy and own else algo.policy_settings(**given)
        self.total_steps: int | None = None
        """Where linear schedules reach 0. The `Budget` callback sets it."""
        self.schedules = algo.schedules()
        self._algo_settings = algo
        self._inherited: dict[str, Any] = {}
        self._rescale_inputs = True
        self._unloaded: dict[str, torch.Tensor] = {}
        self._if_fine_tuned: dict[str, Any] | None = None
        """Between loading and training: what changes in `algo`, unless `fit` continues a run."""
        self.is_fine_tuning = False
        self.unmatched_rewards: list[str] = []
        """The groups whose loaded critic has yet to be compared with this task's rewards."""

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
        require_settings(cls, arguments.get("algo"), arguments.get("policy"))
        algorithm = algorithm_from(cls, checkpoint, trust, arguments)
        algorithm._if_fine_tuned = inherited(cls, checkpoint, "algo", arguments.get("algo"))
        algorithm.shape_for(algorithm.policy.settings)
        weights = checkpoint["state_dict"]
        # Those of modules that `setup` has yet to make.
        later = algorithm.load_state_dict(weights, strict=False).unexpected_keys
        algorithm._unloaded = {name: weights[name] for name in later}
        return (
            algorithm.to(map_location)
            if isinstance(map_location, str | torch.device)
            else algorithm
        )

    @classmethod
    def fine_tuning_defaults(cls, source: Pretrained) -> Flat:
        """The settings that replace the defaults, and the source's own, in a start from it."""
        arguments = source.arguments_for(cls.network_class)
        own = {f"algo.{name}": value for name, value in arguments.items()}
        return own | {"policy.initial_std": None, "policy.normalizer_warmup_steps": 0}

    @property
    def version(self) -> int:
        return self.progress.updates

    @property
    def noise_correlation(self) -> NoiseCorrelation:
        return NoiseCorrelation()

    @property
    def warmed_up(self) -> bool:
        return self.progress.env_steps >= self.policy_settings.normalizer_warmup_steps

    def setup(self, stage: str) -> None:
        precision = self.trainer.precision
        if precision not in _COMPUTE_DTYPES:
            raise SetupError(
                f"precision={precision} would also round rewards and probabilities. "
                f"Use one of {', '.join(_COMPUTE_DTYPES)}."
            )
        if precision != "32-true" and not self.mixes_precision:
            raise SetupError(f"{type(self).__name__} needs float32. Set precision=32-true.")
        if self.compiles and not self.can_compile:
            raise SetupError(f"{type(self).__name__} has nothing to compile. Set compile=false.")
        if self.trainer.strategy.root_device.type == "mps":
            raise SetupError(
                "Apple's GPUs lack the float64 of the statistics. Set accelerator=cpu."
            )
        if stage == "fit":
            self._require_own_data()
        super().setup(stage)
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
            or (self._if_fine_tuned is not None and self._was_made_otherwise(old))
        ):
            self._make_policy(stage)
            Pretrained.of("The loaded policy", old).load_into(self.policy)

    def shape_for(self, trained_with: PolicySettings) -> None:
        """Take what the settings leave open from those of weights that are about to be loaded."""
        own, self._rescale_inputs = self.policy_settings, trained_with.rescale_inputs
        self._inherited = {"initial_std": own.initial_std or trained_with.initial_std}
        if untagged(own.encoder) == untagged(trained_with.encoder):
            self._inherited["encoder_kwargs"] = trained_with.encoder_kwargs | own.encoder_kwargs

    @torch.no_grad()
    def start_from(self, source: Pretrained) -> None:
        """Load its weights, and then apply the settings that say how training is to begin."""
        source.load_into(self.policy)
        self.is_fine_tuning, self.unmatched_rewards = True, list(self.policy.networks)
        for head in self.policy.modules():
            if isinstance(head, BoxHead) and (std := self.policy_settings.initial_std):
                head.log_std.fill_(math.log(std))

    def add_moments(self, network: Network, found: Mapping[int, Moments]) -> None:
        """Update the statistics of its observations.

        Loaded weights depend on theirs, which therefore move no faster than learning could have
        moved a weight by now. Another task's observations would otherwise undo the policy at once.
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

    def update_needs(self, data: EnvDataModule, size: PolicySize) -> list[Need]:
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
        # Before a checkpoint puts in their place the rates that a schedule had reached.
        self._rates = [part["lr"] for part in self.trainer.optimizers[0].param_groups]
        for name, schedule in self.schedules.items():
            if schedule == "linear" and self.total_steps is None:
                raise SetupError(
                    f"{name}=linear falls to 0 at total_steps, which is not set. Set total_steps "
                    f"(in Python, with the Budget callback), or {name}=constant."
                )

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
        # In place, since a plain Trainer restores the DataModule and the callbacks from it next.
        upgraded("checkpoint", checkpoint, "The checkpoint")
        self.progress = Progress(**checkpoint["voltrl"]["progress"])
        self._evaluation_due = checkpoint["voltrl"]["evaluation_due"]
        if fine_tuning := checkpoint["voltrl"].get("fine_tuning"):
            self.is_fine_tuning, self.unmatched_rewards = True, [*fine_tuning["unmatched_rewards"]]
        self.shape_for(trained_with := stored_policy_settings(checkpoint["voltrl"]["policy"]))
        names = ["conv_padding", *["critic"] * (self.policy_settings.critic == "auto")]
        names += ["softsign_gains"] * (not self.policy_settings.softsign_gains)
        self._inherited |= {name: getattr(trained_with, name) for name in names}
        if (
            hasattr(self, "policy")
            and self._inheriting(self.policy.settings) != self.policy.settings
        ):
            self._make_policy("fit")

    def scheduled(self, base: float, schedule: Schedule) -> float:
        return base * schedule_factor(schedule, self.progress.env_steps, self.total_steps)

    def scheduled_optimizer(self, schedule: Schedule, factor: float = 1) -> Optimizer:
        """Each of its groups has the rate that it was made with, scaled by these two."""
        optimizer = self.optimizers()
        assert isinstance(optimizer, Optimizer)
        for part, rate in zip(optimizer.param_groups, self._rates, strict=True):
            part["lr"] = factor * self.scheduled(rate, schedule)
        return optimizer

    def _inheriting(self, settings: PolicySettings) -> PolicySettings:
        settings = replace(settings, **self._inherited)
        return settings if self._rescale_inputs else FixedScalePolicySettings(**vars(settings))

    def _require_own_data(self) -> None:
        """Classes of the user's own are left to suit each other."""
        kinds, needed = (type(self), type(self.data)), self._algo_settings.data
        ours = all(kind.__module__.startswith("voltrl.") for kind in kinds)
        if ours and kinds[1] is not import_class(needed, EnvDataModule):
            raise SetupError(
                f"{kinds[0].__name__} cannot learn from a {kinds[1].__name__}. Use {needed}."
            )

    def _was_made_otherwise(self, policy: Policy) -> bool:
        made = asdict(policy.settings), policy.describe().get("network_args", {})
        return made != (asdict(self._inheriting(self.policy_settings)), self.network_args())

    def _make_policy(self, stage: str) -> None:
        spec, settings = self.data.env_spec, self.policy_settings
        # A lone agent's environment has a state only for the sake of a critic.
        if settings.critic == "auto" and spec.state is not None and spec.has_one_agent:
            settings = replace(settings, critic="central")
        arguments = (
            spec,
            self._inheriting(settings),
            _COMPUTE_DTYPES[self.trainer.precision],
        )
        own_network = self.network_class is not ActorCritic
        if own_network and self.network_class.has_trunk:
            size = policy_size(spec, replace(arguments[1], critic="shared"), arguments[2])
        else:
            size = policy_size(*arguments, own_network)
        self._require_memory(stage, size, size.weights)
        self.policy = Policy(*arguments, self.network_class, self.network_args())
        self.policy.run_settings = self.data.describe()
        if settings.has_own_encoder or own_network:
            trained = sum(weight.nbytes for weight in self.parameters() if weight.requires_grad)
            self._require_memory(stage, size._replace(weights=trained), 0)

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
