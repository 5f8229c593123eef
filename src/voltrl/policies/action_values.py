"""What the networks that estimate the values of actions share."""

import torch
from torch import Tensor, nn

from voltrl.envs.env_spec import AgentGroup, EnvSpec
from voltrl.policies.network import Network
from voltrl.policies.normalizers import RewardNormalizer
from voltrl.settings import PolicySettings


class ActionValueNetwork(Network):
    """Its `critic` gives values in the units of rewards that `rewards` has scaled."""

    critic: nn.Module
    has_trunk = True

    def __init__(
        self, group: AgentGroup, spec: EnvSpec, settings: PolicySettings, dtype: torch.dtype
    ) -> None:
        super().__init__(group, spec, settings, dtype)
        self.rewards = RewardNormalizer()

    def value_weights(self) -> list[Tensor]:
        """The last layers' weights and biases, to which the critic's values are proportional."""
        return []
