"""An actor and a state's value, with twin critics of actions beside them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from voltrl.envs import spaces
from voltrl.envs.env_spec import AgentGroup, EnvSpec
from voltrl.policies.encoders import MLP, Trunk
from voltrl.policies.items import ItemHead
from voltrl.policies.network import ActionValueNetwork, ActorCritic, NumpyForm
from voltrl.policies.normalizers import ValueHead
from voltrl.settings import PolicySettings, SetupError


class ActionCritics(nn.Module):
    """Two networks that value a raw action of any kind, on one encoder's features."""

    def __init__(self, encoder: Trunk, group: AgentGroup, settings: PolicySettings) -> None:
        super().__init__()
        self.encoder, self._counts = encoder, spaces.choice_counts(group.action)
        inputs = encoder.features + sum(self._counts) + spaces.continuous_size(group.action)
        bodies = (MLP([inputs, *settings.hidden], settings.activation, settings) for _ in range(2))
        self.twins = nn.ModuleList(nn.Sequential(x, ValueHead(x.features).linear) for x in bodies)

    def forward(self, inputs: Sequence[Tensor], raw_action: Tensor) -> Tensor:
        """[rows, 2]."""
        options = [one_hot(raw_action[:, k].long(), n) for k, n in enumerate(self._counts)]
        parts = (self.encoder(inputs)[0], *options, raw_action[:, len(options) :])
        rows = torch.cat([part.float() for part in parts], 1)
        return torch.cat([twin(rows) for twin in self.twins], 1)


class ImplicitQNetwork(ActorCritic, ActionValueNetwork):
    """An `ActorCritic`, so that whatever starts from one of those can start from this."""

    critic: ActionCritics

    def __init__(
        self, group: AgentGroup, spec: EnvSpec, settings: PolicySettings, dtype: torch.dtype
    ) -> None:
        super().__init__(group, spec, settings, dtype)
        if isinstance(self.action_head, ItemHead):
            raise SetupError("IQL cannot value the pick of an item. Clone the data with algo=bc.")
        # Without memory, vectors pass through, to meet the action in the critics' first layer.
        items = settings.set_hidden or settings.hidden[:1] * 2
        hidden = settings.hidden[:1] if self.memory_size else []
        encoder = self.make_trunk(hidden=hidden, public_hidden=[], set_hidden=items)
        self.critic = ActionCritics(encoder, group, settings)

    def numpy_form(self) -> NumpyForm | None:
        return super().numpy_form()

    def value_weights(self) -> list[Tensor]:
        heads = (self.value_head, *(twin.get_submodule("1") for twin in self.critic.twins))
        return [weight for head in heads for weight in head.parameters()]
