"""Every setting and its default. Nothing here imports torch."""

from voltrl.settings.algorithms import (
    A2CPERSettings,
    A2CSettings,
    APPOSettings,
    BCSettings,
    MAPPOSettings,
)
from voltrl.settings.checks import SetupError
from voltrl.settings.data import EvalSettings, ReplaySettings, RolloutSettings, WorkerSettings
from voltrl.settings.envs import (
    AtariSettings,
    EnvPoolSettings,
    EnvSettings,
    GymSettings,
    MujocoSettings,
    ProcgenSettings,
    TorchRLSettings,
    VmasSettings,
)
from voltrl.settings.evolution import ARSSettings, ESSettings, OpenAIESSettings
from voltrl.settings.games import PettingZooSettings, PongDuelSettings
from voltrl.settings.policy import PolicySettings
from voltrl.settings.tasks import BridgeSettings, DrivingSettings, MazeSettings, RiceSettings

__all__ = [
    "A2CPERSettings",
    "A2CSettings",
    "APPOSettings",
    "ARSSettings",
    "AtariSettings",
    "BCSettings",
    "BridgeSettings",
    "DrivingSettings",
    "ESSettings",
    "EnvPoolSettings",
    "EnvSettings",
    "EvalSettings",
    "GymSettings",
    "MAPPOSettings",
    "MazeSettings",
    "MujocoSettings",
    "OpenAIESSettings",
    "PettingZooSettings",
    "PolicySettings",
    "PongDuelSettings",
    "ProcgenSettings",
    "ReplaySettings",
    "RiceSettings",
    "RolloutSettings",
    "SetupError",
    "TorchRLSettings",
    "VmasSettings",
    "WorkerSettings",
]
