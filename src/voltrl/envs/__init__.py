"""The environment contract, and in `adapters/` the outside libraries' environments under it."""

from voltrl import settings
from voltrl.plugins import Plugin

_LIBRARIES = "Gym Mujoco Atari EnvPool DMC Procgen PettingZoo PongDuel Vmas TorchRL"
_LIBRARIES += " ManiSkill Mjlab IsaacLab NoEnv"
_SETTINGS = [getattr(settings, f"{name}Settings") for name in _LIBRARIES.split()]
PLUGIN = Plugin(envs={cls.family: cls for cls in _SETTINGS})
