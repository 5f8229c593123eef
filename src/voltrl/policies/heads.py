"""Action heads.

A head draws a raw action, which is what the learner evaluates: option numbers counted from 0, or an
unclipped Gaussian sample. `to_action` turns that into a member of the action space.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Generator, Tensor, nn

from voltrl.envs.spaces import choice_counts

# Finite, so that a forbidden option adds 0 to the entropy and not 0 times infinity.
_FORBIDDEN = -1e30
# Environments often write the largest float where they mean "no bound".
_LARGEST_REAL_BOUND = 1e15
_LOG_SQRT_TAU = math.log(math.tau) / 2


class Categoricals:
    """Independent choices among options, from logits [rows, choices, options]."""

    def __init__(self, logits: Tensor) -> None:
        self.log_probs = _along_options(torch.log_softmax, logits)

    def mode(self) -> Tensor:
        return self.log_probs.argmax(-1)

    def sample(self, generator: Generator | None) -> Tensor:
        # One draw per choice, which is several times cheaper than `torch.multinomial`. It is
        # above 0 and at most the total, so it cannot land on an option that has no chance.
        total = _along_options(torch.cumsum, self._probs())
        draw = 1 - total.new_empty(*total.shape[:-1], 1).uniform_(generator=generator)
        return (total < draw * total[..., -1:]).sum(-1)

    def log_prob(self, raw: Tensor) -> Tensor:
        return self.log_probs.gather(-1, raw[..., None]).sum((-2, -1))

    def entropy(self) -> Tensor:
        return -(self._probs() * self.log_probs).sum((-2, -1))

    def _probs(self) -> Tensor:
        # `exp` is ten times slower on the huge negative numbers of forbidden options.
        return _along_options(torch.softmax, self.log_probs)


def _along_options(operation: Callable[[Tensor, int], Tensor], grid: Tensor) -> Tensor:
    """These operations would first copy a grid that has the choices side by side in memory."""
    return operation(grid, 2) if grid.is_contiguous() else operation(grid.mT, 1).mT


class Gaussians:
    """Independent normal variables, from means [rows, size] and logs of their deviations."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean = mean
        self.log_std = log_std

    def mode(self) -> Tensor:
        return self.mean

    def sample(self, generator: Generator | None) -> Tensor:
        noise = torch.empty_like(self.mean).normal_(generator=generator)
        return torch.addcmul(self.mean, noise, self.log_std.exp())

    def log_prob(self, raw: Tensor) -> Tensor:
        deviations = (raw - self.mean) / self.log_std.exp()
        return -(deviations.square() / 2 + self.log_std + _LOG_SQRT_TAU).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + _LOG_SQRT_TAU + 0.5).sum(-1).expand(len(self.mean))


class DiscreteHead(nn.Module):
    """Discrete, MultiDiscrete and MultiBinary actions, all choices in one batched operation."""

    start: Tensor
    source: Tensor
    exists: Tensor

    def __init__(self, features: int, space: Space, initial_logits: list[list[float]]) -> None:
        super().__init__()
        # These are read here, even while the weights are being sized on the meta device.
        counts = torch.tensor(choice_counts(space), device="cpu")
        exists = torch.arange(int(counts.max()), device="cpu") < counts[:, None]
        self.shape = space.shape or ()
        self.linear = _small_linear(features, int(counts.sum()))
        if initial_logits:
            logits = np.interp(exists.nonzero()[:, 1], *np.transpose(initial_logits))
            self.linear.bias.data.copy_(torch.from_numpy(logits))
        # The longer axis goes last in memory, where it is vectorised. That halves the time.
        self._transposed = exists.shape[0] > exists.shape[1]
        self._rearranged = self._transposed or not exists.all()
        source = exists.flatten().cumsum(0).view_as(exists) - 1
        if self._transposed:
            source, exists = source.T, exists.T
        self._grid = exists.shape
        start = torch.tensor(np.ravel(getattr(space, "start", 0))).long()
        constants = {"source": source.flatten(), "exists": exists.flatten(), "start": start}
        for name, constant in constants.items():
            self.register_buffer(name, constant, persistent=False)

    def forward(self, features: Tensor, mask: Tensor | None) -> Categoricals:
        weight: Tensor = self.linear.weight
        bias: Tensor = self.linear.bias
        if self._rearranged:
            # Lower still, so that even a mask that allows nothing cannot leave the space.
            weight, bias = weight[self.source], bias[self.source].where(self.exists, 2 * _FORBIDDEN)
            if mask is not None:
                # `index_select` takes three times as long on booleans.
                mask = mask.gather(1, self.source.expand(mask.shape[0], -1)) | ~self.exists
        logits = nn.functional.linear(features, weight, bias)
        if mask is not None:
            logits = torch.where(mask, logits, _FORBIDDEN)
        logits = logits.view(logits.shape[0], *self._grid)
        return Categoricals(logits.mT if self._transposed else logits)

    def to_action(self, raw: Tensor) -> Tensor:
        return (raw + self.start).view(raw.shape[0], *self.shape)

    def to_raw(self, action: Tensor) -> Tensor:
        return action.reshape(len(action), len(self.start)) - self.start


class BoxHead(nn.Module):
    """A Gaussian in units where the bounds are -1 and 1. Actions are clipped; raw ones are not."""

    low: Tensor
    high: Tensor
    centre: Tensor
    half_width: Tensor

    def __init__(self, features: int, space: Box, initial_std: float) -> None:
        super().__init__()
        self.shape = space.shape
        low, high = torch.tensor(space.low).flatten(), torch.tensor(space.high).flatten()
        self.linear = _small_linear(features, len(low))
        self.log_std = nn.Parameter(torch.full((len(low),), math.log(initial_std)))
        bounded = torch.maximum(low.abs(), high.abs()) < _LARGEST_REAL_BOUND
        centre = torch.where(bounded, low / 2 + high / 2, torch.zeros_like(low).clamp(low, high))
        half_width = torch.where(bounded, high / 2 - low / 2, 1)
        constants = {"low": low, "high": high, "centre": centre, "half_width": half_width}
        for name, constant in constants.items():
            self.register_buffer(name, constant, persistent=False)

    def forward(self, features: Tensor, mask: None) -> Gaussians:
        return Gaussians(self.linear(features), self.log_std)

    def to_action(self, raw: Tensor) -> Tensor:
        action = torch.addcmul(self.centre, raw.to(self.centre.dtype), self.half_width)
        return action.clamp_(self.low, self.high).view(raw.shape[0], *self.shape)

    def to_raw(self, action: Tensor) -> Tensor:
        flat = action.reshape(len(action), len(self.low))
        return ((flat - self.centre) / self.half_width).float()


def _small_linear(features: int, outputs: int) -> nn.Linear:
    """Starts near zero, so that the first policy is the same everywhere and favours nothing."""
    linear = nn.Linear(features, outputs)
    nn.init.orthogonal_(linear.weight, 0.01)
    nn.init.zeros_(linear.bias)
    return linear
