"""Steps of a set length, and the omega that sets it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

_WINDOW = 20
_IMPROVEMENT = 1.035
_FALL, _RISE = 1 / 25, 1 / 75
_SHORTEST_STEP = 0.23


class DSGD(torch.optim.Optimizer):
    """Steps against the gradient, by `lr` times the root of the number of weights."""

    def __init__(self, params: Iterable[Tensor], lr: float) -> None:
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> None:  # type: ignore[override]
        if closure is not None:
            closure()
        for group in self.param_groups:
            weights = group["params"]
            length = group["lr"] * math.sqrt(sum(weight.numel() for weight in weights))
            if norm := float(torch.nn.utils.get_total_norm([weight.grad for weight in weights])):
                for weight in weights:
                    weight.sub_(weight.grad, alpha=length / norm)


@dataclass
class Omega:
    """Rises while the running return fails to beat its recent mean, and otherwise falls."""

    lowest: float
    highest: float
    value: float
    recent: list[float] = field(default_factory=list)

    @property
    def step_factor(self) -> float:
        span = self.highest - self.lowest
        return _SHORTEST_STEP + (1 - _SHORTEST_STEP) * (self.value - self.lowest) / (span or 1)

    def adapt(self, running_return: float) -> None:
        self.recent = [*self.recent, running_return][-_WINDOW:]
        mean = sum(self.recent) / len(self.recent)
        bar = mean * _IMPROVEMENT if mean >= 0 else mean / _IMPROVEMENT
        moved = self.value + (-_FALL if running_return > bar else _RISE)
        self.value = min(max(moved, self.lowest), self.highest)
