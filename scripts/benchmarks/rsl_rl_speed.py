"""Print the steps per second of rsl_rl's PPO on `tensor_env.py`, after its first rollouts.

python rsl_rl_speed.py DEVICE ENVS STEPS ROLLOUTS UNTIMED_ROLLOUTS EPOCHS MINIBATCHES WIDTH...
"""

import sys
import time
from typing import Any

from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner
from tensor_env import EPISODE_STEPS, JOINTS, Joints  # type: ignore[import-not-found]
from tensordict import TensorDict
from torch import Tensor


class Adapter(VecEnv):
    def __init__(self, envs: int, device: str) -> None:
        self.num_envs, self.num_actions, self.device = envs, JOINTS, device
        self.max_episode_length, self.cfg = EPISODE_STEPS, dict[str, Any]()
        self._env = Joints(envs, device)
        self._shown, _ = self._env.reset(seed=0)
        self.episode_length_buf = self._env.ages

    def get_observations(self) -> TensorDict:
        return TensorDict({"policy": self._shown}, [self.num_envs])

    def step(self, actions: Tensor) -> tuple[TensorDict, Tensor, Tensor, dict[str, Any]]:
        self._shown, reward, terminated, truncated, _ = self._env.step(actions)
        return self.get_observations(), reward, terminated | truncated, {"time_outs": truncated}


def main(device: str, *numbers: str) -> None:
    envs, steps, rollouts, untimed, epochs, minibatches, *widths = map(int, numbers)
    network = {"class_name": "MLPModel", "hidden_dims": widths, "obs_normalization": True}
    settings = {
        "num_steps_per_env": steps,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "algorithm": {
            "class_name": "PPO",
            "num_learning_epochs": epochs,
            "num_mini_batches": minibatches,
        },
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": network,
    }
    # Without a folder it logs nothing, which is in its favour.
    runner, times = OnPolicyRunner(Adapter(envs, device), settings, None, device), []
    # Each update ends by reading its losses, so the device has caught up by then.
    runner.iteration_callbacks.append(lambda *_: times.append(time.perf_counter()))
    runner.learn(rollouts)
    print((rollouts - untimed) * envs * steps / (times[-1] - times[untimed - 1]))


if __name__ == "__main__":
    main(*sys.argv[1:])
