"""Every setting and its default. Nothing here imports torch."""

from voltrl.settings.algorithms import (
    A2CPERSettings,
    A2CSettings,
    APPOSettings,
    BCSettings,
    MAPPOSettings,
)
from voltrl.settings.checks import SetupError
from voltrl.settings.data import EvalSettings, ReplaySettings, RolloutSettings
from voltrl.settings.envs import (
    AtariSettings,
    EnvPoolSettings,
    EnvSettings,
    GymSettings,
    VmasSettings,
)
from voltrl.settings.games import PettingZooSettings, PongDuelSettings
from voltrl.settings.policy import PolicySettings
from voltrl.settings.tasks import BridgeSettings, DrivingSettings, RiceSettings

__all__ = [
    "A2CPERSettings",
    "A2CSettings",
    "APPOSettings",
    "AtariSettings",
    "BCSettings",
    "BridgeSettings",
    "DrivingSettings",
    "EnvPoolSettings",
    "EnvSettings",
    "EvalSettings",
    "GymSettings",
    "MAPPOSettings",
    "PettingZooSettings",
    "PolicySettings",
    "PongDuelSettings",
    "ReplaySettings",
    "RiceSettings",
    "RolloutSettings",
    "SetupError",
    "VmasSettings",
]
