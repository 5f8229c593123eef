"""A ManiSkill task with nothing to draw. Its own tasks need a GPU to make their materials."""

from typing import Any

from mani_skill.envs.tasks.empty_env import EmptyEnv
from mani_skill.utils.registration import register_env
from torch import Tensor


@register_env("Turn-v0", max_episode_steps=50)
class Turn(EmptyEnv):
    """Turn the arm by one radian. A success pays the most, and would end the episode."""

    SUPPORTED_REWARD_MODES = ("normalized_dense",)

    def evaluate(self) -> dict[str, Tensor]:
        error = (self.agent.robot.get_qpos()[:, 0] - 1).abs()
        return {"error": error, "success": error < 0.1}

    def compute_normalized_dense_reward(self, obs: Any, action: Any, info: dict) -> Tensor:
        return (1 - info["error"].tanh() + info["success"]) / 2
