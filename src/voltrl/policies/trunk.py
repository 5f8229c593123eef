"""From prepared inputs to the features that the heads read."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from voltrl.policies.encoders import Encoder, OwnEncoder
from voltrl.settings import PolicySettings, SetupError


class RecurrentCore(nn.Module):
    """A GRU or an LSTM whose whole memory is one vector of `size` numbers."""

    def __init__(self, kind: str, inputs: int, features: int) -> None:
        super().__init__()
        self.cell = (nn.LSTMCell if kind == "lstm" else nn.GRUCell)(inputs, features)
        self.features = features
        self.size = features * (2 if kind == "lstm" else 1)
        for weight in self.cell.parameters():
            (nn.init.orthogonal_ if weight.ndim > 1 else nn.init.zeros_)(weight)

    def forward(
        self, inputs: Tensor, rnn_state: Tensor, episode_start: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Run along sequences, of which the longest come first.

        Args:
            inputs: [rows, inputs]: every sequence's first row, then every second row, and so on.
            rnn_state: [sequences, size], before the first rows.
            episode_start: for each of those steps, a flag per row: true to clear the memory first.

        Returns:
            Features [rows, features], and the memory of the longest sequences at their ends.
        """
        outputs = []
        for rows, clear in zip(
            inputs.split([flags.shape[0] for flags in episode_start]), episode_start, strict=True
        ):
            rnn_state = rnn_state[: rows.shape[0]].masked_fill(clear[:, None], 0)
            if not isinstance(self.cell.weight_ih, nn.Parameter):
                rnn_state = self._spelled_out(rows, rnn_state)
            elif isinstance(self.cell, nn.LSTMCell):
                rnn_state = torch.cat(self.cell(rows, rnn_state.chunk(2, -1)), -1)
            else:
                rnn_state = self.cell(rows, rnn_state)
            outputs.append(rnn_state[:, : self.features])
        return torch.cat(outputs), rnn_state

    def _spelled_out(self, rows: Tensor, rnn_state: Tensor) -> Tensor:
        """For weights that `vmap` has batched, since it cannot batch torch's own cells."""
        cell = self.cell
        new = nn.functional.linear(rows, cell.weight_ih, cell.bias_ih)
        old = nn.functional.linear(rnn_state[:, : self.features], cell.weight_hh, cell.bias_hh)
        if isinstance(cell, nn.LSTMCell):
            write, keep, content, show = (new + old).chunk(4, 1)
            kept = keep.sigmoid() * rnn_state[:, self.features :]
            state = kept + write.sigmoid() * content.tanh()
            return torch.cat([show.sigmoid() * state.tanh(), state], 1)
        gated = 2 * self.features
        reset, keep = (new + old)[:, :gated].sigmoid().chunk(2, 1)
        return torch.lerp((new[:, gated:] + reset * old[:, gated:]).tanh(), rnn_state, keep)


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
            narrower = replace(settings, hidden=settings.public_hidden)
            self.public_encoder = Encoder([(public,)], narrower)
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

    def forward(self, inputs: Sequence[Tensor], *memory: Any) -> tuple[Tensor, Tensor | None]:
        """Features, and the `rnn_state` afterwards. `memory` is as `RecurrentCore` takes it."""
        rnn_state = None
        features = whole = _encode(self.encoder, inputs)
        if self.public_encoder is not None:
            features = _encode(self.public_encoder, [inputs[0][:, : self._public]])
        if self.core is not None:
            features, rnn_state = self.core(features, *memory)
        return features if self.public_encoder is None else features * whole, rnn_state


def _encode(encoder: nn.Module, inputs: Sequence[Tensor]) -> Tensor:
    # Only encoders run in low precision, and they do so wherever the policy is used: otherwise
    # acting and learning would disagree about an action's probability.
    example = inputs[0]
    if example.dtype == torch.float32:
        return encoder(inputs)
    with torch.autocast(example.device.type, example.dtype, cache_enabled=False):
        return encoder(inputs).float()
