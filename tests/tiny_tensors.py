"""Simulators of tensors, in the forms that GPU simulators have."""

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import VectorEnv
from tensordict import TensorDict
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import EnvBase


class Pointing(VectorEnv):
    """The first number says which way to point. It has ManiSkill's form, and draws nothing.

    Environment n has a time limit of 3 + n % 4 steps, and every third one terminates there instead.
    The second number counts an episode's steps, and the rest only take up room.
    """

    def __init__(self, num_envs=4, device="cpu", width=3, final=True, discrete=False, masked=False):
        self.num_envs, self.device, self._final, self._masked = num_envs, device, final, masked
        self.metadata = {}
        self.single_observation_space = Box(-np.inf, np.inf, (width,))
        self.single_action_space = Discrete(3) if discrete else Box(-1, 1, (1,))
        self._numbers = torch.arange(num_envs, device=device)
        self._clock, self._ages = torch.zeros_like(self._numbers), torch.zeros_like(self._numbers)
        self._shown = torch.zeros(num_envs, width, device=device)

    def reset(self, seed=None, options=None):
        self._ages.zero_()
        self._clock = self._clock * (seed is None)
        return self._observe(), self._info()

    def step(self, action):
        assert action.device == self._shown.device
        way = action[:, 0] if action.is_floating_point() else action - 1
        reward = way * self._shown[:, 0]
        self._clock, self._ages = self._clock + 1, self._ages + 1
        ends, falls = self._ages >= 3 + self._numbers % 4, self._numbers % 3 == 2
        last, info = self._observe().clone(), self._info()
        self._ages = self._ages.masked_fill(ends, 0)
        more = {"final_observation": last, "final_info": info} if self._final else {}
        return self._observe(), reward, ends & falls, ends & ~falls, self._info() | more

    def _observe(self):
        """Always the same tensor, as with the real ones."""
        self._shown[:, 0] = 1 - 2 * ((self._clock * self._clock // 3 + self._numbers // 2) % 2)
        self._shown[:, 1] = self._ages
        return self._shown

    def _info(self):
        info = {"age": self._ages.clone(), "everything": self._shown}
        if self._masked:
            info["action_mask"] = torch.arange(3, device=self.device).expand(self.num_envs, 3) > 0
        return info


class Lab(gymnasium.Env):
    """Isaac Lab's form: one instance at most, a group for the critic, and no last observation."""

    is_vector_env = True
    open = False

    def __init__(self, num_envs=4, device="cpu", width=3):
        if Lab.open:
            raise RuntimeError("Simulation context already exists.")
        Lab.open, self.num_envs = True, num_envs
        self._inner = inner = Pointing(num_envs, device, width, final=False)
        self.single_action_space = inner.single_action_space
        self.single_observation_space = Dict(
            policy=inner.single_observation_space, critic=Box(-np.inf, np.inf, (2,))
        )

    def reset(self, seed=None, options=None):
        return self._groups(self._inner.reset(seed)[0]), {}

    def step(self, action):
        seen, *results, _ = self._inner.step(action)
        return self._groups(seen), *results, {"log": {"mean_reward": results[0].mean()}}

    def close(self):
        Lab.open = False

    def _groups(self, seen):
        return {"policy": seen, "critic": -seen[:, :2]}


class Drift(EnvBase):
    """A batch of TorchRL's, which pays for pushing against the first number.

    The second counts an episode's steps, of which environment n has 2 + n % 3.
    """

    def __init__(self, num_envs=4, device="cpu", width=3):
        super().__init__(device=device, batch_size=[num_envs])
        self.observation_spec = Composite(
            observation=Unbounded((num_envs, width)), shape=[num_envs]
        )
        self.action_spec = Bounded(-1, 1, (num_envs, 1))
        self.reward_spec = Unbounded((num_envs, 1))

    def _reset(self, tensordict=None, **_):
        seen = self.observation_spec.zero()
        seen["observation"][::2, 0], seen["observation"][1::2, 0] = 1, -1
        return seen

    def _step(self, tensordict):
        seen = tensordict["observation"]
        reward = -seen[:, :1] * tensordict["action"]
        after = torch.cat([-seen[:, :1], seen[:, 1:] + 1], 1)
        done = after[:, 1:2] >= 2 + torch.arange(len(seen), device=seen.device)[:, None] % 3
        return TensorDict({"observation": after, "reward": reward, "done": done}, self.batch_size)

    def _set_seed(self, seed):
        pass


def last_allowed(observation, mask):
    """A teacher for RICE-N with three regions, which needs NumPy's arrays."""
    assert isinstance(observation, np.ndarray) and isinstance(mask, np.ndarray)
    return np.array([9] * 15 + [1] * 3)
