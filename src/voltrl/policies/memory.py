"""Recurrent cores."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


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
        self, inputs: Tensor, memory: Tensor, first: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Run along sequences, of which the longest come first.

        Args:
            inputs: [rows, inputs]: every sequence's first row, then every second row, and so on.
            memory: [sequences, size], before the first rows.
            first: for each of those steps, a flag per row: true where the memory is cleared first.

        Returns:
            Features [rows, features], and the memory of the longest sequences at their ends.
        """
        outputs = []
        for rows, clear in zip(
            inputs.split([flags.shape[0] for flags in first]), first, strict=True
        ):
            memory = memory[: rows.shape[0]].masked_fill(clear[:, None], 0)
            if not isinstance(self.cell.weight_ih, nn.Parameter):
                memory = self._spelled_out(rows, memory)
            elif isinstance(self.cell, nn.LSTMCell):
                memory = torch.cat(self.cell(rows, memory.chunk(2, -1)), -1)
            else:
                memory = self.cell(rows, memory)
            outputs.append(memory[:, : self.features])
        return torch.cat(outputs), memory

    def _spelled_out(self, rows: Tensor, memory: Tensor) -> Tensor:
        """For a population's weights, since `vmap` cannot batch torch's own cells."""
        cell = self.cell
        new = nn.functional.linear(rows, cell.weight_ih, cell.bias_ih)
        old = nn.functional.linear(memory[:, : self.features], cell.weight_hh, cell.bias_hh)
        if isinstance(cell, nn.LSTMCell):
            write, keep, content, show = (new + old).chunk(4, 1)
            state = keep.sigmoid() * memory[:, self.features :] + write.sigmoid() * content.tanh()
            return torch.cat([show.sigmoid() * state.tanh(), state], 1)
        gated = 2 * self.features
        reset, keep = (new + old)[:, :gated].sigmoid().chunk(2, 1)
        return torch.lerp((new[:, gated:] + reset * old[:, gated:]).tanh(), memory, keep)
