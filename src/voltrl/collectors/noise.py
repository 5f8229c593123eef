"""The noise that exploration adds to a network's outputs."""

import math
from typing import NamedTuple

from torch import Generator, Tensor


class NoiseCorrelation(NamedTuple):
    """Between the Gaussian noise of one action and the next. It falls in a straight line to 0."""

    initial: float = 0
    updates: int = 1

    def after(self, updates: int) -> float:
        return self.initial * max(0, 1 - updates / self.updates)


def correlated_normal(last: Tensor, steps: int, correlation: float, generator: Generator) -> Tensor:
    """[steps, *last.shape]: standard normal draws, each correlated with the one before it.

    Each by itself is like an independent draw, so an action's probability is unchanged. Such noise
    explores further (arXiv:2312.11091).
    """
    fresh = math.sqrt(1 - correlation**2)
    noise = last.new_empty(steps, *last.shape).normal_(0, fresh, generator=generator)
    for step in noise:
        last = step.add_(last, alpha=correlation)
    return noise
