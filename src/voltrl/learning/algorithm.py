"""What every algorithm shares: its policy, its schedules and its checkpoints."""

import os
from dataclasses import asdict, replace
from typing import Any, Self

import torch
from torch.optim import Optimizer

from voltrl.collectors.noise import NoiseCorrelation
from voltrl.data.base import EnvDataModule
from voltrl.envs.making import env_blame
from voltrl.learning.loading import algorithm_from
from voltrl.learning.progress import Progress
from voltrl.learning.reporting import Reporting
from voltrl.migrations import current_format
from voltrl.policies.actor_critic import ActorCritic
from voltrl.policies.network import Network
from voltrl.policies.policy import Policy
from voltrl.policies.sizes import PolicySize, policy_size
from voltrl.policies.stored import (
    load_weights,
    read_checkpoint,
    stored_policy_settings,
)
from voltrl.settings import PolicySettings, SetupError
from voltrl.settings.algorithms import AlgoSettings, Schedule, schedule_factor
from voltrl.settings.envs import settings_to_plain
from voltrl.settings.memory import Need
from voltrl.settings.policy import FixedScalePolicySettings
from voltrl.settings.reading import upgraded

_COMPUTE_DTYPES = {
    "32-true": torch.float32,
    "bf16-mixed": torch.bfloat16,
    "16-mixed": torch.float16,
}


class Algorithm(Reporting):
    """One `training_step` is one batch of experience and all the gradient steps made on it."""

    network_class: type[Network] = ActorCritic
    """What acts for each group of agents. Checkpoints name it."""
    mixes_precision = True
    can_compile = False
    compiles = False
    """Whether acting and the update go through `torch.compile`. The setting `compile` sets it."""

    def __init__(self, algo: AlgoSettings, policy: PolicySettings | None = None) -> None:
        super().__init__()
        self.automatic_optimization = False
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
        ):
            old.env_spec.require_compatible(spec)
            self.inherit(old.settings)
            self._make_policy(stage)
            load_weights(self.policy, old.state_dict(), "The loaded policy")

    def inherit(self, trained_with: PolicySettings) -> None:
        """Shape the policy for weights that are about to be loaded, where nothing was chosen."""
        names = ["conv_padding", *["critic"] * (self.policy_settings.critic == "auto")]
        names += ["softsign_gains"] * (not self.policy_settings.softsign_gains)
        self._inherited = {name: getattr(trained_with, name) for name in names}
        self._rescale_inputs = trained_with.rescale_inputs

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

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # In place, since a plain Trainer restores the DataModule and the callbacks from it next.
        upgraded("checkpoint", checkpoint, "The checkpoint")
        self.progress = Progress(**checkpoint["voltrl"]["progress"])
        self._evaluation_due = checkpoint["voltrl"]["evaluation_due"]
        self.inherit(stored_policy_settings(checkpoint["voltrl"]["policy"]))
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
