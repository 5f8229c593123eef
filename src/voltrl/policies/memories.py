"""Recurrent cores, which carry a memory from one decision to the next."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from voltrl.settings import PolicySettings

_SIGNALS, _GAIN = 6, 3
# With fewer polynomials for each step, the middle of the window is blurred.
_ORDER_PER_STEP = 1.6


def make_core(inputs: int, settings: PolicySettings) -> "RecurrentCore | LegendreMemory":
    if settings.recurrent == "lmu":
        return LegendreMemory(inputs, settings.memory_size, settings.memory_steps)
    return RecurrentCore(settings.recurrent, inputs, settings.memory_size)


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
        """One step of the cell in plain operations, since `vmap` cannot batch torch's cells."""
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


class LegendreMemory(nn.Module):
    """A Legendre memory unit (Voelker and others, NeurIPS 2019), without nonlinear feedback.

    It holds the last `steps` values of a few random mixtures of its inputs, as the coefficients of
    polynomials. Only the reading is learned: a gradient that is cut off after one chunk would take
    whatever is needed later than that for noise, and learn not to write it.
    """

    decay: Tensor
    intake: Tensor

    def __init__(self, inputs: int, features: int, steps: int) -> None:
        super().__init__()
        order = math.ceil(_ORDER_PER_STEP * steps)
        self.features, self.size = features, _SIGNALS * order
        self.write: Tensor = nn.Buffer(nn.init.orthogonal_(torch.empty(inputs, _SIGNALS), _GAIN))
        self.present = nn.Linear(inputs, features)
        self.past = nn.Linear(self.size, features, bias=False)
        for layer in (self.present, self.past):
            nn.init.orthogonal_(layer.weight)
        nn.init.zeros_(self.present.bias)
        for name, matrix in zip(("decay", "intake"), _window(order, steps), strict=True):
            self.register_buffer(name, torch.tensor(matrix, dtype=torch.float32), persistent=False)

    def forward(
        self, inputs: Tensor, rnn_state: Tensor, episode_start: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """As `RecurrentCore.forward`."""
        states, order = [], self.intake.shape[0]
        news = (inputs.detach() @ self.write)[..., None] * self.intake
        for new, clear in zip(
            news.split([flags.shape[0] for flags in episode_start]), episode_start, strict=True
        ):
            before = rnn_state[: new.shape[0]].masked_fill(clear[:, None], 0)
            rnn_state = (before.view(-1, _SIGNALS, order) @ self.decay + new).flatten(1)
            states.append(rnn_state)
        return nn.functional.gelu(self.present(inputs) + self.past(torch.cat(states))), rnn_state


def _window(order: int, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """One step of a sliding window in orthonormal Legendre polynomials, with the input held.

    Returns:
        The matrix that multiplies a row of coefficients, and what an input of 1 adds to the row.
    """
    degree = np.arange(order)
    size, gap = np.sqrt(2 * degree + 1), degree[:, None] - degree
    system = np.zeros((order + 1, order + 1))
    system[:-1, :-1] = -np.outer(size, size) * np.where(gap >= 0, 1, (-1.0) ** gap)
    system[:-1, -1] = size
    step = torch.from_numpy(system / steps).matrix_exp().numpy()
    # With this factor, white noise gives coefficients of its own size.
    return step[:-1, :-1].T.copy(), step[:-1, -1] * math.sqrt(steps)
