"""Every setting and its default. Nothing here imports torch."""

from voltrl.settings.algorithms import APPOSettings
from voltrl.settings.checks import SetupError
from voltrl.settings.data import EvalSettings, RolloutSettings
from voltrl.settings.envs import AtariSettings, EnvPoolSettings, EnvSettings, GymSettings
from voltrl.settings.policy import PolicySettings

__all__ = [
    "APPOSettings",
    "AtariSettings",
    "EnvPoolSettings",
    "EnvSettings",
    "EvalSettings",
    "GymSettings",
    "PolicySettings",
    "RolloutSettings",
    "SetupError",
]
