"""Action heads.

A head draws a raw action, which is what the learner evaluates: option numbers counted from 0, or an
unclipped Gaussian sample. `to_action` turns that into a member of the action space.

The bounds loss of a Box is the squared distance by which the mean exceeds its bounds, in half
widths. Among n options, each allowed one whose probability is below 0.04 / n adds 0.1 / n times the
square of that gap in log-probability, since the entropy bonus has almost no gradient there.
"""

import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from tensordict import TensorDict
from torch import Generator, Tensor, nn

from voltrl.envs.spaces import Path, choice_counts, leaves, lowest, pick
from voltrl.settings import PolicySettings, SetupError

# Finite, so that a forbidden option adds 0 to the entropy and not 0 times infinity.
FORBIDDEN = -1e30
# Environments often write the largest float where they mean "no bound".
LARGEST_REAL_BOUND = 1e15
_LOG_SQRT_TAU = math.log(math.tau) / 2
# A choice's options are out of bounds below this share of an even chance. The weight is small,
# so that an option which is clearly worse can still be pushed somewhat further down.
_LEAST_SHARE, _SHORTFALL_WEIGHT = 0.04, 0.1


class Categoricals:
    """Independent choices among options, from logits [rows, choices, options]."""

    def __init__(self, logits: Tensor) -> None:
        self.log_probs = _along_options(torch.log_softmax, logits)

    def mode(self) -> Tensor:
        return self.log_probs.argmax(-1)

    def sample(self, generator: Generator | None) -> Tensor:
        draws = self.log_probs.new_empty(*self.log_probs.shape[:-1], 1)
        return self.from_noise(draws.uniform_(generator=generator))

    def from_noise(self, noise: Tensor) -> Tensor:
        """The sample that uniform draws [rows, choices, 1] lead to."""
        # One draw per choice, which is several times cheaper than `torch.multinomial`. It is
        # above 0 and at most the total, so it cannot land on an option that has no chance.
        total = _along_options(torch.cumsum, self._probs())
        return (total < (1 - noise) * total[..., -1:]).sum(-1)

    def log_prob(self, raw: Tensor) -> Tensor:
        return self.log_probs.gather(-1, raw[..., None]).sum((-2, -1))

    def entropy(self) -> Tensor:
        return -(self._probs() * self.log_probs).sum((-2, -1))

    def out_of_bounds(self) -> Tensor:
        options = self.log_probs.shape[-1]
        shortfall = (math.log(_LEAST_SHARE / options) - self.log_probs).relu()
        shortfall = shortfall.where(self.log_probs > FORBIDDEN / 2, 0)
        return shortfall.square().sum((-2, -1)) * (_SHORTFALL_WEIGHT / options)

    def _probs(self) -> Tensor:
        # `exp` is ten times slower on the huge negative numbers of forbidden options.
        return _along_options(torch.softmax, self.log_probs)


def option_at(odds: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """For each row of odds, the option at a share in (0, 1] of their total."""
    total = odds.cumsum(1)
    return (total >= shares * total[:, -1:]).argmax(1)


def _along_options(operation: Callable[[Tensor, int], Tensor], grid: Tensor) -> Tensor:
    """Apply an operation along the options, without copying a grid that is stored transposed."""
    return operation(grid, 2) if grid.is_contiguous() else operation(grid.mT, 1).mT


class Gaussians:
    """Independent normal variables, from means [rows, size] and logs of their deviations.

    If some variables have bounds of zero width, `free` [size] flags the others. Only free variables
    count in a density or an entropy.
    """

    def __init__(
        self,
        mean: Tensor,
        log_std: Tensor,
        limit: Tensor | float = math.inf,
        free: Tensor | None = None,
    ) -> None:
        self.mean, self.log_std, self._limit, self.free = mean, log_std, limit, free

    def mode(self) -> Tensor:
        return self.mean

    def sample(self, generator: Generator | None) -> Tensor:
        return self.from_noise(torch.empty_like(self.mean).normal_(generator=generator))

    def from_noise(self, noise: Tensor) -> Tensor:
        """The sample that standard normal draws lead to."""
        return torch.addcmul(self.mean, noise, self.log_std.exp())

    def log_prob(self, raw: Tensor) -> Tensor:
        deviations = (raw - self.mean) / self.log_std.exp()
        return -self.total(deviations.square() / 2 + self.log_std + _LOG_SQRT_TAU)

    def entropy(self) -> Tensor:
        return self.total(self.log_std + _LOG_SQRT_TAU + 0.5).expand(len(self.mean))

    def out_of_bounds(self) -> Tensor:
        return self.total((self.mean.abs() - self._limit).relu().square())

    def total(self, terms: Tensor) -> Tensor:
        """The sum of [..., size] over the free variables."""
        return (terms if self.free is None else terms * self.free).sum(-1)


class Mixed:
    """Choices and normal variables together. A raw action has the options' numbers first."""

    def __init__(self, choices: Categoricals, numbers: Gaussians) -> None:
        self.choices, self.numbers = choices, numbers

    def mode(self) -> Tensor:
        return torch.cat([self.choices.mode().float(), self.numbers.mode()], 1)

    def sample(self, generator: Generator | None) -> Tensor:
        options = self.choices.sample(generator).float()
        return torch.cat([options, self.numbers.sample(generator)], 1)

    def log_prob(self, raw: Tensor) -> Tensor:
        count = self.choices.log_probs.shape[1]
        return self.choices.log_prob(raw[:, :count].long()) + self.numbers.log_prob(raw[:, count:])

    def entropy(self) -> Tensor:
        return self.choices.entropy() + self.numbers.entropy()

    def out_of_bounds(self) -> Tensor:
        return self.choices.out_of_bounds() + self.numbers.out_of_bounds()


class DiscreteHead(nn.Module):
    """Discrete, MultiDiscrete and MultiBinary actions, all choices in one batched operation."""

    start: Tensor
    source: Tensor
    exists: Tensor

    def __init__(self, features: int, space: Space, initial_logits: list[list[float]]) -> None:
        super().__init__()
        # The counts must be readable even while the weights are being sized on the meta device.
        counts = torch.tensor(choice_counts(space), device="cpu")
        exists = torch.arange(int(counts.max()), device="cpu") < counts[:, None]
        self.shape = space.shape or ()
        self.linear = small_linear(features, int(counts.sum()))
        if initial_logits:
            logits = _interpolated(initial_logits, counts.tolist())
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
        return Categoricals(self.logits(features, mask))

    def logits(self, features: Tensor, mask: Tensor | None) -> Tensor:
        """Logits [rows, choices, options]. A masked or absent option has `FORBIDDEN` or less."""
        weight: Tensor = self.linear.weight
        bias: Tensor = self.linear.bias
        if self._rearranged:
            # Absent options rank below masked ones, so even an empty mask cannot leave the space.
            weight, bias = weight[self.source], bias[self.source].where(self.exists, 2 * FORBIDDEN)
            if mask is not None:
                # `index_select` takes three times as long on booleans.
                mask = mask.gather(1, self.source.expand(mask.shape[0], -1)) | ~self.exists
        logits = nn.functional.linear(features, weight, bias)
        if mask is not None:
            logits = torch.where(mask, logits, FORBIDDEN)
        logits = logits.view(logits.shape[0], *self._grid)
        return logits.mT if self._transposed else logits

    def to_action(self, raw: Tensor) -> Tensor:
        return (raw + self.start).view((raw.shape[0], *self.shape))

    def to_raw(self, action: Tensor) -> Tensor:
        return action.reshape(len(action), len(self.start)) - self.start


def _interpolated(points: list[list[float]], counts: list[int]) -> np.ndarray:
    """The logits of all dimensions in a row, from `PolicySettings.initial_logits`."""
    if any(point[0] not in range(len(counts)) for point in points if len(point) == 3):
        raise SetupError(
            f"policy.initial_logits={points} names a dimension that the action lacks. "
            f"Number them from 0 to {len(counts) - 1}."
        )
    logits = []
    for dimension, count in enumerate(counts):
        own = [point[-2:] for point in points if point[:-2] in ([], [dimension])]
        logits.append(np.interp(np.arange(count), *np.transpose(own or [[0, 0]])))
    return np.concatenate(logits)


class BoxHead(nn.Module):
    """A Gaussian in units where the bounds are -1 and 1. Actions are clipped; raw ones are not."""

    low: Tensor
    high: Tensor
    centre: Tensor
    half_width: Tensor
    limit: Tensor
    free: Tensor | None

    def __init__(self, features: int, space: Box, initial_std: float) -> None:
        super().__init__()
        self.shape = space.shape
        low, high = torch.tensor(space.low).flatten(), torch.tensor(space.high).flatten()
        self.linear = small_linear(features, len(low))
        self.log_std = nn.Parameter(torch.full((len(low),), math.log(initial_std)))
        bounded = torch.maximum(low.abs(), high.abs()) < LARGEST_REAL_BOUND
        centre = torch.where(bounded, low / 2 + high / 2, torch.zeros_like(low).clamp(low, high))
        half_width = torch.where(bounded, high / 2 - low / 2, 1)
        constants = {"low": low, "high": high, "centre": centre, "half_width": half_width}
        constants["limit"] = torch.where(bounded, 1, math.inf)
        for name, constant in constants.items():
            self.register_buffer(name, constant, persistent=False)
        any_fixed = np.any(space.low == space.high)
        self.register_buffer("free", low < high if any_fixed else None, persistent=False)

    def forward(self, features: Tensor, mask: None) -> Gaussians:
        return Gaussians(self.linear(features), self.log_std, self.limit, self.free)

    def to_action(self, raw: Tensor) -> Tensor:
        action = torch.addcmul(self.centre, raw.to(self.centre.dtype), self.half_width)
        return action.clamp_(self.low, self.high).view((raw.shape[0], *self.shape))

    def to_raw(self, action: Tensor) -> Tensor:
        flat = action.reshape(len(action), len(self.low))
        return ((flat - self.centre) / self.half_width).where(self.half_width > 0, 0).float()


class CompositeHead(nn.Module):
    """Dict and Tuple actions and Boxes of integers: one head for all their choices, and one for all
    their other numbers. An action of several parts is a TensorDict.
    """

    def __init__(self, features: int, space: Space, settings: PolicySettings) -> None:
        super().__init__()
        self._space = space
        self._chosen = [pair for pair in leaves(space) if choice_counts(pair[1])]
        self._drawn = [pair for pair in leaves(space) if not choice_counts(pair[1])]
        self.choices = self.numbers = None
        if self._chosen:
            start = np.hstack([lowest(part).ravel().astype(np.int64) for _, part in self._chosen])
            options = MultiDiscrete(choice_counts(space), start=start)
            self.choices = DiscreteHead(features, options, settings.initial_logits)
        if self._drawn:
            low, high = np.hstack([_bounds(part) for _, part in self._drawn])
            self.numbers = BoxHead(
                features, Box(low, high, dtype=np.float64), settings.initial_std or 1.0
            )

    def forward(self, features: Tensor, mask: Tensor | None) -> Categoricals | Gaussians | Mixed:
        if self.choices is None or self.numbers is None:
            return cast(nn.Module, self.choices or self.numbers)(features, mask)
        return Mixed(self.choices(features, mask), self.numbers(features, None))

    def parts(self, raw: Tensor) -> dict[Path, Tensor]:
        """Each array of the action, by the keys that lead to it."""
        count, found = 0 if self.choices is None else self.choices.shape[0], {}
        shares = [
            (self.choices, self._chosen, raw[:, :count].long()),
            (self.numbers, self._drawn, raw[:, count:]),
        ]
        for head, arrays, own in (share for share in shares if share[0] is not None):
            columns = (
                cast(BoxHead, head).to_action(own).split([math.prod(a.shape) for _, a in arrays], 1)
            )
            for (path, array), flat in zip(arrays, columns, strict=True):
                if array.dtype.kind != "f":
                    flat = (flat.round() if flat.is_floating_point() else flat).long()
                elif array.dtype != np.float64:
                    flat = flat.float()
                found[path] = flat.reshape((raw.shape[0], *array.shape))
        return {path: found[path] for path, _ in leaves(self._space)}

    def to_action(self, raw: Tensor) -> Any:
        parts = self.parts(raw)
        return parts[()] if () in parts else TensorDict(parts, raw.shape[:1])

    def to_raw(self, action: Any) -> Tensor:
        found = []
        for head, arrays in ((self.choices, self._chosen), (self.numbers, self._drawn)):
            if head is not None:
                flat = [pick(action, path).reshape(-1, math.prod(a.shape)) for path, a in arrays]
                found.append(head.to_raw(torch.cat(flat, 1)))
        return torch.cat(found, 1)


ActionHead = DiscreteHead | BoxHead | CompositeHead


def make_head(features: int, space: Space, settings: PolicySettings) -> ActionHead:
    if isinstance(space, Discrete | MultiDiscrete | MultiBinary):
        return DiscreteHead(features, space, settings.initial_logits)
    if isinstance(space, Box) and space.dtype in (np.float32, np.float64):
        return BoxHead(features, space, settings.initial_std or 1.0)
    return CompositeHead(features, space, settings)


def _bounds(space: Box) -> np.ndarray:
    """Low and high bounds [2, numbers]. Integers are limited to what float64 holds exactly."""
    bounds = np.stack([np.ravel(space.low), np.ravel(space.high)]).astype(float)
    return bounds if space.dtype.kind == "f" else bounds.clip(-(2**53), 2**53)


def small_linear(features: int, outputs: int) -> nn.Linear:
    """A layer that starts near zero, so that the first policy favours no action anywhere."""
    linear = nn.Linear(features, outputs)
    nn.init.orthogonal_(linear.weight, 0.01)
    nn.init.zeros_(linear.bias)
    return linear
