"""Gymnasium's MuJoCo tasks."""

from collections.abc import Sequence
from importlib.util import find_spec

from voltrl.envs.gym import GymEnv
from voltrl.settings import MujocoSettings
from voltrl.settings.checks import missing_extra


class MujocoEnv(GymEnv):
    def __init__(self, settings: MujocoSettings, seeds: Sequence[int]) -> None:
        if not (find_spec("mujoco") and find_spec("imageio")):
            raise missing_extra(settings.id, "mujoco")
        super().__init__(settings, seeds)
