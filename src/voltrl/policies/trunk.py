"""From prepared inputs to the features that the heads read."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from voltrl.policies.encoders import Encoder
from voltrl.policies.memory import RecurrentCore
from voltrl.policies.own_encoder import OwnEncoder
from voltrl.settings import PolicySettings, SetupError


class Trunk(nn.Module):
    """An encoder, and the memory after it if there is one.

    Under `public_hidden`, the memory follows a second encoder instead, which sees only the first
    `public` numbers of the observation. The two branches' features are then multiplied.
    """

    def __init__(
        self, shapes: Sequence[tuple[int, ...]], public: int, settings: PolicySettings
    ) -> None:
        super().__init__()
        self.encoder = (OwnEncoder if settings.has_own_encoder else Encoder)(shapes, settings)
        self.public_encoder = self.core = None
        self._public = public
        if settings.public_hidden:
            self.public_encoder = Encoder(
                [(public,)], replace(settings, hidden=settings.public_hidden)
            )
        remembered = (self.public_encoder or self.encoder).features
        if settings.recurrent != "none":
            self.core = RecurrentCore(settings.recurrent, remembered, settings.memory_size)
        self.features = self.core.features if self.core else remembered
        self.memory_size = self.core.size if self.core else 0
        if settings.public_hidden and self.features != self.encoder.features:
            name = "policy.memory_size" if self.core else "policy.public_hidden's last width"
            raise SetupError(
                f"The two branches are multiplied, and have {self.encoder.features} and "
                f"{self.features} features. Set {name} to {self.encoder.features}."
            )

    def forward(
        self, inputs: Sequence[Tensor], memory: Tensor | None, first: Sequence[Tensor] | None
    ) -> tuple[Tensor, Tensor | None]:
        features = whole = _encode(self.encoder, inputs)
        if self.public_encoder is not None:
            features = _encode(self.public_encoder, [inputs[0][:, : self._public]])
        if self.core is not None:
            features, memory = self.core(features, memory, first)
        return features if self.public_encoder is None else features * whole, memory


def _encode(encoder: nn.Module, inputs: Sequence[Tensor]) -> Tensor:
    # Only encoders run in low precision, and they do so wherever the policy is used: otherwise
    # acting and learning would disagree about an action's probability.
    example = inputs[0]
    if example.dtype == torch.float32:
        return encoder(inputs)
    with torch.autocast(example.device.type, example.dtype, cache_enabled=False):
        return encoder(inputs).float()
