"""A network that values each option, and acts on those values."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete
from torch import Tensor, nn

from voltrl.envs.env_spec import AgentGroup, EnvSpec
from voltrl.policies.encoders import Trunk
from voltrl.policies.heads import FORBIDDEN, Categoricals, DiscreteHead, option_at
from voltrl.policies.items import ItemHead
from voltrl.policies.network import ActionValueNetwork, NumpyForm
from voltrl.policies.normalizers import ValueHead
from voltrl.settings import PolicySettings, SetupError


class EpsilonGreedy(Categoricals):
    """For each choice, the best option; or with a chance of epsilon, any that is allowed."""

    def __init__(self, q: Tensor, epsilon: Tensor) -> None:
        self._best = q.argmax(-1, keepdim=True)
        best = torch.arange(q.shape[-1], device=q.device) == self._best
        allowed = (q > FORBIDDEN / 2) | best
        chances = torch.lerp(best.float(), allowed / allowed.sum(-1, keepdim=True), epsilon)
        self.log_probs = chances.log().clamp(min=FORBIDDEN)

    def mode(self) -> Tensor:
        return self._best[..., 0]


class QFunction(nn.Module):
    """The value of each option, as [rows, choices, options].

    The value of an action of several choices is the mean of its options' (arXiv:2210.12566).
    """

    def __init__(self, trunk: Trunk, head: DiscreteHead | ItemHead, dueling: bool) -> None:
        super().__init__()
        self.trunk, self.head = trunk, head
        # Items already share their weights, and a mean over them would change with their number.
        dueling &= not isinstance(head, ItemHead)
        self.state_value = ValueHead(trunk.features).linear if dueling else None

    def forward(self, inputs: Sequence[Tensor], mask: Tensor | None = None) -> Tensor:
        return self.of_features(self.trunk(inputs)[0], inputs, mask)

    def of_features(self, features: Tensor, inputs: Any, mask: Tensor | None) -> Tensor:
        if isinstance(self.head, ItemHead):
            return self.head.logits(features, mask, inputs)
        q = self.head.logits(features, mask)
        if self.state_value is None:
            return q
        # The mean includes masked options, so that a value does not depend on the mask.
        mean_advantage = self.head.linear(features).mean(1, keepdim=True)
        return q + (self.state_value(features) - mean_advantage)[..., None]


class QNetwork(ActionValueNetwork):
    """Acts epsilon-greedily. `epsilon` is among the weights, and so reaches workers with them."""

    critic: QFunction
    value_takes_mask = True
    actor_names = (("trunks.0.", "critic.trunk."), ("action_head.", "critic.head."))

    def __init__(
        self,
        group: AgentGroup,
        spec: EnvSpec,
        settings: PolicySettings,
        dtype: torch.dtype,
        dueling: bool = True,
    ) -> None:
        if not isinstance(group.action, Discrete | MultiDiscrete | MultiBinary):
            raise SetupError(
                f"DQN chooses among options, and the action is {group.action}. "
                "Use algo=sac for continuous actions, or algo=ppo for any."
            )
        super().__init__(group, spec, settings, dtype)
        trunk = self.make_trunk()
        head = self.make_item_head(trunk.features) or DiscreteHead(
            trunk.features, group.action, settings.initial_logits
        )
        self.critic, self.memory_size = QFunction(trunk, head, dueling), trunk.memory_size
        self.epsilon: Tensor = nn.Buffer(torch.ones(()))

    def act(
        self, inputs: Sequence[Tensor], mask: Tensor | None = None, *memory: Any
    ) -> tuple[EpsilonGreedy, Tensor | None]:
        features, rnn_state = self.critic.trunk(inputs, *memory)
        q = self.critic.of_features(features, inputs, mask)
        return EpsilonGreedy(q, self.epsilon), rnn_state

    def forward(
        self, inputs: Sequence[Tensor], mask: Tensor | None = None, *memory: Any
    ) -> tuple[EpsilonGreedy, Tensor | None, Tensor, Tensor]:
        features, rnn_state = self.critic.trunk(inputs, *memory)
        q = self.critic.of_features(features, inputs, mask)
        return EpsilonGreedy(q.detach(), self.epsilon), rnn_state, q.amax(2).mean(1), features

    def value(self, inputs: Sequence[Tensor], *memory: Any, mask: Tensor | None = None) -> Tensor:
        return self(inputs, mask, *memory)[2] / self.rewards.scale

    def numpy_form(self) -> NumpyForm:
        # The dueling term is the same for all options, and so does not change the best one.
        head, epsilon = self.critic.head, float(self.epsilon)

        def draw(q: np.ndarray, noise: np.ndarray | None) -> np.ndarray:
            best = q.argmax(1)
            if noise is None:
                return best
            allowed = q > FORBIDDEN / 2
            odds = allowed * (epsilon / np.maximum(allowed.sum(1, keepdims=True), 1))
            odds[np.arange(len(q)), best] += 1 - epsilon
            return option_at(odds, noise)

        layers = (self.critic.trunk, head.linear.weight, head.linear.bias)
        return NumpyForm(*layers, draw, lambda q: EpsilonGreedy(q[:, None], self.epsilon), head)

    def value_weights(self) -> list[Tensor]:
        layers = (self.critic.head.linear, self.critic.state_value)
        return [weight for layer in layers if layer is not None for weight in layer.parameters()]

    def to_action(self, raw: Tensor) -> Tensor:
        return self.critic.head.to_action(raw)

    def to_raw(self, action: Tensor) -> Tensor:
        return self.critic.head.to_raw(action)
