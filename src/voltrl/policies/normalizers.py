"""Running statistics of observations and of returns.

They change only when the learner calls `update`, never in a forward pass, so acting and
evaluating cannot move them.
"""

import numpy as np
import torch
from torch import Tensor, nn

from voltrl.objectives.moments import Moments, merge


class Normalizer(nn.Module):
    """Standardises by all the samples seen so far.

    Args:
        shape: of one sample.
        min_std: keeps a number that has hardly varied from being blown up when it does.
        initial_std: used until the first update.
    """

    samples: Tensor
    mean: Tensor
    variance: Tensor
    shift: Tensor
    scale: Tensor

    def __init__(self, shape: tuple[int, ...], min_std: float, initial_std: float = 1.0) -> None:
        super().__init__()
        self.min_std = min_std
        for name, size in {"samples": (), "mean": shape, "variance": shape}.items():
            self.register_buffer(name, torch.zeros(size, dtype=torch.float64))
        self.register_buffer("shift", torch.zeros(shape))
        self.register_buffer("scale", torch.full(shape, 1 / initial_std))

    def update(self, batch: Moments) -> None:
        seen = Moments(self.samples, self.mean, self.variance)
        # In place, since a traced pass holds on to these buffers.
        for old, new in zip(seen, merge(seen, batch), strict=True):
            old.copy_(new)
        self._apply_unless(batch.samples == 0)

    @property
    def root_mean_square(self) -> Tensor:
        return (self.variance + self.mean.square()).sqrt()

    def update_gradually(self, batch: Moments, most: float) -> None:
        """Update, moving the mean by at most `most` deviations and the deviation by that share."""
        is_new, mean, variance = self.samples == 0, self.mean.clone(), self.variance.clone()
        std, factor = 1 / self.scale.double(), 1 + most
        self.update(batch)
        near = self.mean.clamp(mean - most * std, mean + most * std)
        self.mean.copy_(self.mean.where(is_new, near))
        # A variance of 0 starts from the value that stood in for it, or the scale would jump.
        least = variance.where((variance > 0) | (self.variance == 0), std.square())
        near = self.variance.clamp(least / factor**2, (factor * std).square().maximum(least))
        self.variance.copy_(self.variance.where(is_new, near))
        self._apply_unless(batch.samples == 0)

    def _apply_unless(self, is_empty: Tensor) -> None:
        before = [(applied, applied.clone()) for applied in (self.shift, self.scale)]
        self._apply_statistics()
        # An empty batch changes nothing. Asking whether it is one would make the host wait.
        for applied, old in before:
            applied.copy_(old.where(is_empty, applied))

    def _apply_statistics(self) -> None:
        self.shift.copy_(self.mean)
        self.scale.copy_(1 / self.variance.sqrt().clamp(min=self.min_std))

    def forward(self, raw: Tensor) -> Tensor:
        return (raw - self.shift) * self.scale

    def restore(self, standardized: Tensor) -> Tensor:
        return standardized / self.scale + self.shift


class ScaleFreeNormalizer(Normalizer):
    """Standardises numbers of any size. `min_std` applies only to one that has never varied.

    Args:
        low, high: the bounds of one sample. If they are far from -1 and 1, they stand in for the
            statistics until the first update.
        precision: the share of a number that is lost when it is stored.
    """

    def __init__(self, low: np.ndarray, high: np.ndarray, min_std: float, precision: float) -> None:
        super().__init__(low.shape, min_std)
        self._precision = max(precision, 1e-13)
        with np.errstate(all="ignore"):
            centre, half = low / 2 + high / 2, high / 2 - low / 2
            far = (half > 100) | (half < 0.01) | (abs(centre) > 10 * half)
            known = far & (half > 1e-30) & (abs(centre) + half < 1e15)
            self.shift.copy_(torch.tensor(np.where(known, centre, 0)))
            self.scale.copy_(torch.tensor(np.where(known, 1 / half, 1)))

    def forward(self, raw: Tensor) -> Tensor:
        centred = raw - self.shift
        if raw.dtype == torch.float64:
            # Also subtract the part of the mean that float32 has rounded off.
            centred = centred - (self.mean - self.mean.float())
        return centred * self.scale

    def _apply_statistics(self) -> None:
        # The floor keeps rounding errors from being blown up.
        std = self.variance.sqrt().maximum(self._precision * self.mean.abs()).clamp(min=1e-30)
        self.shift.copy_(self.mean)
        self.scale.copy_(1 / std.where(self.variance > 0, std.clamp(min=self.min_std)))


class PeakScaler(Normalizer):
    """Divides bytes by their full scale, or by less if they never get near it, as labels do not.

    Its samples are the largest value of each batch.
    """

    def __init__(self, full_scale: float) -> None:
        super().__init__((), 1, full_scale)
        self._full_scale = full_scale

    def _apply_statistics(self) -> None:
        # Loaded weights may be used to a larger full scale than this space has.
        most = (1 / self.scale).round().clamp(min=self._full_scale)
        self.scale.copy_(1 / (2 * self.mean).clamp(min=1).minimum(most))


class ValueHead(nn.Module):
    """Predicts standardised returns, and keeps its predictions when the statistics move.

    This is PopArt (arXiv:1602.07714).
    """

    reward_scale: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.linear = nn.Linear(features, 1)
        # A random critic's advantages are noise, which a policy follows until the first reward.
        nn.init.zeros_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)
        self.normalizer = Normalizer((), min_std=1e-2)
        # The learner's factor on rewards, kept so that values can be given in raw units.
        self.register_buffer("reward_scale", torch.ones(()))

    def forward(self, features: Tensor) -> Tensor:
        return self.linear(features).squeeze(-1)

    @torch.no_grad()
    def update(self, returns: Moments) -> None:
        # For a head that has learned nothing, the mean return is a better guess than 0.
        is_new = (self.normalizer.samples == 0) & ~self.linear.weight.any()
        old_bias = self.normalizer.restore(self.linear.bias)
        old_weight = self.linear.weight / self.normalizer.scale
        self.normalizer.update(returns)
        self.linear.bias.copy_(self.linear.bias.where(is_new, self.normalizer(old_bias)))
        self.linear.weight.copy_(old_weight * self.normalizer.scale)

    @torch.no_grad()
    def scale_values(self, factor: Tensor | float) -> None:
        """Multiply the head's predictions and its statistics by a factor."""
        normalizer = self.normalizer
        normalizer.mean *= factor
        normalizer.variance *= factor**2
        normalizer.shift *= factor
        normalizer.scale /= factor

    @torch.no_grad()
    def drop_statistics(self) -> None:
        """Fold the statistics into the weights, so that the head predicts unscaled returns."""
        self.linear.bias.copy_(self.normalizer.restore(self.linear.bias))
        self.linear.weight /= self.normalizer.scale
        for buffer in self.normalizer.buffers():
            buffer.zero_()
        self.normalizer.scale.fill_(1)


class RewardNormalizer(Normalizer):
    """Scales the rewards so far to a fixed root mean square, without shifting them."""

    # The root mean square of the scaled rewards. A constant reward of this size has the value 10
    # at a discount of 0.99, which is small enough for a new network to reach quickly.
    _SIZE = 0.1

    def __init__(self) -> None:
        super().__init__((), min_std=0)

    def fitting_scale(self) -> Tensor:
        size = self.root_mean_square
        return (self._SIZE / size).where(size > 1e-30, 1).float()

    def _apply_statistics(self) -> None:
        self.scale.copy_(self.fitting_scale())


class VirtualBatchNorm(nn.Module):
    """Batch norm over [rows, features, ...], by the statistics of a reference batch."""

    shift: Tensor
    scale: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(features))
        self.bias = nn.Parameter(torch.zeros(features))
        self.register_buffer("shift", torch.zeros(features))
        self.register_buffer("scale", torch.ones(features))
        self.keeps_outputs = False
        """Whether the next `set_from` makes up for the new statistics with the weights."""

    def forward(self, batch: Tensor) -> Tensor:
        shape = (-1, *[1] * (batch.ndim - 2))
        factor = self.scale * self.weight
        offset = self.bias - self.shift * factor
        return torch.addcmul(offset.view(shape), batch, factor.view(shape))

    def set_from(self, reference: Tensor) -> None:
        variance, mean = torch.var_mean(reference.transpose(0, 1).flatten(1), 1, correction=0)
        scale = (variance + 1e-5).rsqrt()
        if self.keeps_outputs:
            self.bias.data += (mean - self.shift) * self.scale * self.weight.data
            self.weight.data *= self.scale / scale
            self.keeps_outputs = False
        self.shift.copy_(mean)
        self.scale.copy_(scale)
