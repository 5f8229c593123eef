"""The default network."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from voltrl.envs.env_spec import AgentGroup, EnvSpec
from voltrl.policies.encoders import side_by_side
from voltrl.policies.network import Distribution, Network
from voltrl.policies.normalizers import ValueHead
from voltrl.policies.trunk import Trunk
from voltrl.settings import PolicySettings


class ActorCritic(Network):
    """An encoder, a memory and an action head, with a critic that is shared or has its own."""

    def __init__(
        self, group: AgentGroup, spec: EnvSpec, settings: PolicySettings, dtype: torch.dtype
    ) -> None:
        super().__init__(group, spec, settings, dtype)
        self._trunks = [self.make_trunk()]
        if not (settings.critic == "shared" or (settings.critic == "auto" and self.sees_images)):
            self._trunks.append(self.make_trunk(critic=True))
        self.trunks = nn.ModuleList(self._trunks)
        """The actor's, then the critic's if it has its own."""
        self.memory_size = sum(trunk.memory_size for trunk in self._trunks)
        self.action_head = self.make_action_head(self._trunks[0].features)
        self.value_head = ValueHead(self._trunks[-1].features)

    def act(
        self, inputs: Sequence[Tensor], mask: Tensor | None = None, *memory: Any
    ) -> tuple[Distribution, Tensor | None]:
        # A separate critic runs only if it has a memory to keep up to date, and all that it sees.
        whole = self.memory_size and len(inputs) == len(self.inputs)
        features, rnn_state = self._run(self._trunks[: None if whole else 1], inputs, *memory)
        return self.action_head(features[0], mask), rnn_state

    def forward(
        self, inputs: Sequence[Tensor], mask: Tensor | None = None, *memory: Any
    ) -> tuple[Distribution, Tensor | None, Tensor, Tensor]:
        """Values are in the units that the critic predicts, and features are the actor's."""
        features, rnn_state = self._run(self._trunks, inputs, *memory)
        distribution = self.action_head(features[0], mask)
        return distribution, rnn_state, self.value_head(features[-1]), features[0]

    def value(self, inputs: Sequence[Tensor], *memory: Any) -> Tensor:
        _, _, value, _ = self(inputs, None, *memory)
        return self.value_head.normalizer.restore(value) / self.value_head.reward_scale

    def parameter_groups(self) -> list[list[Tensor]]:
        if len(self._trunks) == 1:
            return super().parameter_groups()
        pairs = zip(self._trunks, (self.action_head, self.value_head), strict=True)
        return [[*trunk.parameters(), *head.parameters()] for trunk, head in pairs]

    def critic_names(self, names: Iterable[str]) -> list[str]:
        """Those of these keys of a `state_dict` that acting does not depend on."""
        actors = tuple(f"inputs.{place}." for place in range(self._actor_arrays))
        critics = ("trunks.1.", "value_head.", "inputs.")
        return [name for name in names if name.startswith(critics) and not name.startswith(actors)]

    def _run(self, trunks: list[Trunk], inputs: Any, *memory: Any) -> tuple[Any, Tensor | None]:
        if not self.memory_size:
            return [trunk(inputs)[0] for trunk in trunks], None
        before, episode_start = memory[0].chunk(len(self._trunks), -1), memory[1]
        shares = zip(trunks, before, strict=False)
        features, after = zip(*(t(inputs, own, episode_start) for t, own in shares), strict=True)
        return features, side_by_side([*after, *before[len(after) :]])
