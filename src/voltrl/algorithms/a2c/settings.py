"""Settings of A2C, with and without replay."""

from dataclasses import dataclass
from typing import Literal

from voltrl.settings import ReplayDataSettings
from voltrl.settings.algorithms import ActorCriticSettings
from voltrl.utils.schedules import Schedule


@dataclass
class A2CSettings(ActorCriticSettings):
    """Advantage actor-critic: one gradient step on each rollout."""

    module = "voltrl.A2C"
    family = "a2c"

    lr: float = 1e-3
    lr_schedule: Schedule = "auto"
    # With one step a rollout the critic lags, and a policy that trusts it follows its errors.
    critic_lr_factor: float = 6.0
    gae_lambda: float = 1.0
    entropy_weight: float = 0.01


@dataclass
class A2CPERSettings(A2CSettings):
    """A2C on prioritized replay of whole sequences, which workers collect meanwhile."""

    module = "voltrl.A2CPER"
    data = "voltrl.ReplayDataModule"
    data_settings = ReplayDataSettings
    family = "a2c_per"

    advantage: Literal["gae", "vtrace"] = "vtrace"
    lr_schedule: Schedule = "constant"
    critic_lr_factor: float = 1.0
    gae_lambda: float = 0.95
