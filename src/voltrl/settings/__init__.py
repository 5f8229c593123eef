"""Every setting and its default. Nothing here imports torch."""

from voltrl.settings.algorithms import (
    ActorCriticSettings,
    AlgoSettings,
    GradientSettings,
    OffPolicySettings,
)
from voltrl.settings.data import (
    DatasetReplaySettings,
    DataSettings,
    EvalSettings,
    ReplayDataSettings,
    ReplaySettings,
    RolloutSettings,
    TransitionDataSettings,
    TransitionSettings,
    WorkerSettings,
)
from voltrl.settings.envs import (
    AtariSettings,
    DMCSettings,
    EnvPoolSettings,
    EnvSettings,
    GymSettings,
    IsaacLabSettings,
    ManiSkillSettings,
    MjlabSettings,
    MujocoSettings,
    NoEnvSettings,
    ProcgenSettings,
    TorchRLSettings,
    VmasSettings,
)
from voltrl.settings.games import GameSettings, PettingZooSettings, PongDuelSettings
from voltrl.settings.policy import PolicySettings
from voltrl.settings.ranges import Range
from voltrl.utils.errors import SetupError
from voltrl.utils.exports import HOMES, exported_settings

__all__ = ["AlgoSettings", "GradientSettings", "PolicySettings", "Range", "SetupError"]
__all__ += ["DataSettings", "EvalSettings", "RolloutSettings", "WorkerSettings"]
__all__ += ["EnvSettings", "GameSettings", "GymSettings", "ReplayDataSettings", "ReplaySettings"]
__all__ += ["AtariSettings", "EnvPoolSettings", "MujocoSettings", "ProcgenSettings", "VmasSettings"]
__all__ += ["ActorCriticSettings", "PettingZooSettings", "PongDuelSettings", "TorchRLSettings"]
__all__ += ["DMCSettings", "OffPolicySettings", "TransitionDataSettings", "TransitionSettings"]
__all__ += ["DatasetReplaySettings", "NoEnvSettings"]
__all__ += ["IsaacLabSettings", "ManiSkillSettings", "MjlabSettings"]
__all__ += HOMES
__getattr__ = exported_settings
