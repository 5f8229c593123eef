"""One of each thing that you may bring. docs/own.md has the commands that use them."""

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from tensordict import TensorDict
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

import voltrl
from voltrl.settings import APPOSettings, PolicySettings


class Corridor(gymnasium.Env):
    """Walk to the right end. Each step costs 1."""

    action_space = Discrete(2)

    def __init__(self, size=6):
        self.size, self.observation_space = size, Box(0, size, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = int(self.np_random.integers(self.size))
        return np.float32([self.place]), {}

    def step(self, action):
        self.place = max(0, self.place + 2 * action - 1)
        return np.float32([self.place]), -1.0, self.place == self.size, False, {}

    # Optional. With these two, a run that is continued equals the unbroken one.
    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Sign(EnvBase):
    """A whole batch at once: say whether a number is positive."""

    def __init__(self, num_envs):
        super().__init__(batch_size=[num_envs])
        self.observation_spec = Composite(observation=Unbounded((num_envs, 1)), shape=[num_envs])
        self.action_spec = Categorical(2, (num_envs,))
        self.reward_spec = Unbounded((num_envs, 1))

    def _set_seed(self, seed):
        self.generator = torch.Generator().manual_seed(seed)

    def _reset(self, tensordict):
        number = torch.randn(*self.batch_size, 1, generator=self.generator)
        return TensorDict(observation=number, batch_size=self.batch_size)

    def _step(self, tensordict):
        number = tensordict["observation"]
        right = tensordict["action"][:, None] == (number > 0)
        outcome = {"reward": right.float(), "terminated": torch.ones_like(right)}
        return TensorDict({"observation": number, **outcome}, self.batch_size)


class Gated(torch.nn.Module):
    """An encoder. It gets one tensor for each array of the observation."""

    def __init__(self, shapes, width=32):
        super().__init__()
        self.linear = torch.nn.Linear(sum(np.prod(shape) for shape in shapes), 2 * width)

    def forward(self, *arrays):
        return torch.nn.functional.glu(self.linear(torch.cat([x.flatten(1) for x in arrays], 1)))


class DecayingAPPO(voltrl.APPO):
    """A LightningModule. The annotations are how its settings are checked."""

    def __init__(self, algo: APPOSettings, policy: PolicySettings, weight_decay: float = 0.01):
        super().__init__(algo, policy)
        self.weight_decay = weight_decay

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.algo.lr, weight_decay=self.weight_decay)
