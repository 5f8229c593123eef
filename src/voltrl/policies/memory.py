"""Recurrent cores."""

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

    def forward(self, inputs: Tensor, memory: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        """Run along sequences.

        Args:
            inputs: [sequences, rows, inputs].
            memory: [sequences, size], before the first row.
            first: [sequences, rows] bool, true where the memory is cleared before the row.

        Returns:
            Features [sequences, rows, features], and the memory after the last row.
        """
        outputs = []
        for row, clear in zip(inputs.unbind(1), first[..., None].unbind(1), strict=True):
            memory = memory.masked_fill(clear, 0)
            if isinstance(self.cell, nn.LSTMCell):
                memory = torch.cat(self.cell(row, memory.chunk(2, -1)), -1)
            else:
                memory = self.cell(row, memory)
            outputs.append(memory[:, : self.features])
        return torch.stack(outputs, 1), memory
