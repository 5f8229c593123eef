"""Means and variances that can be merged across batches and ranks."""

from typing import NamedTuple

import torch
from torch import Tensor

from voltrl.objectives.ranks import sum_over_ranks


class Moments(NamedTuple):
    """Float64 statistics of `count` samples. The variance is the population's."""

    samples: Tensor
    mean: Tensor
    variance: Tensor


def moments_of(batch: Tensor, pooled: bool = False, counted: Tensor | None = None) -> Moments:
    """The moments along the first dimension, of this batch or `pooled` over all ranks' batches.

    If `counted` is given, only the samples that it flags are included.
    """
    batch = batch if batch.dtype == torch.float64 else batch.float()
    if counted is None:
        samples = batch.new_full((), len(batch), dtype=torch.float64)
        mean = batch.sum(0) / samples.clamp(min=1)
        squares = (batch - mean).square_().sum(0).double()
    else:
        samples, counted = counted.sum().double(), counted.view(-1, *[1] * (batch.ndim - 1))
        mean = batch.where(counted, 0).sum(0) / samples.clamp(min=1)
        squares = (batch - mean).where(counted, 0).square_().sum(0).double()
    total = sum_over_ranks(samples.clone(), pooled)
    pooled_mean = sum_over_ranks(mean.double() * samples, pooled) / total.clamp(min=1)
    pooled_squares = sum_over_ranks(squares + samples * (mean - pooled_mean).square(), pooled)
    return Moments(total, pooled_mean, pooled_squares / total.clamp(min=1))


def moments_by(numbers: Tensor, kind: Tensor, kinds: int, pooled: bool = False) -> Moments:
    """The moments [kinds] of the flat `numbers`, for each `kind` by itself."""

    def totals(terms: Tensor) -> Tensor:
        return sum_over_ranks(terms.new_zeros(kinds).index_add_(0, kind, terms), pooled)

    numbers = numbers.double()
    samples = totals(torch.ones_like(numbers))
    mean = totals(numbers) / samples.clamp(min=1)
    return Moments(samples, mean, totals((numbers - mean[kind]).square()) / samples.clamp(min=1))


def merge(a: Moments, b: Moments) -> Moments:
    """The moments of two sets of samples put together."""
    samples = a.samples + b.samples
    share = b.samples / samples.clamp(min=1)
    gap = b.mean - a.mean
    variance = torch.lerp(a.variance, b.variance, share) + share * (1 - share) * gap.square()
    return Moments(samples, a.mean + share * gap, variance)
