"""Clipping and an optimiser's step, split into what the host does and what can be fused."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, Optimizer

from voltrl.learning import soap
from voltrl.learning.soap import Layer

_ADAMS_STATE = ("step", "exp_avg", "exp_avg_sq")
_OTHER_ADAMS = ("weight_decay", "amsgrad", "maximize")


def clip(grads: list[Tensor], limit: float) -> Tensor:
    """Clip as torch's `clip_grad_norm_` does, which spends most of its time grouping by device."""
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))
    if limit < math.inf:
        torch._foreach_mul_(grads, (limit / (norm + 1e-6)).clamp_(max=1))
    return norm


def can_fuse(optimizer: Optimizer) -> bool:
    """Whether `OptimizerStep` does just what this optimiser's own `step` would."""
    if type(optimizer) is not Adam:
        return type(optimizer) is soap.SOAP
    groups = optimizer.param_groups
    return all(x["fused"] and not any(x[name] for name in _OTHER_ADAMS) for x in groups)


class OptimizerStep:
    """One step of Adam or SOAP on the optimiser's own state, so that checkpoints do not change.

    A step is `begin` on the host, `descend` in the fused call, and `end` on the host.

    Args:
        clip_groups, limit: each of these sets of weights has its gradient clipped to the limit.
    """

    def __init__(self, optimizer: Optimizer, clip_groups: list[list[Tensor]], limit: float) -> None:
        self._soap = optimizer if isinstance(optimizer, soap.SOAP) else None
        self._optimizer, self._limit = optimizer, limit
        self.groups = optimizer.param_groups
        self.weights = [weight for group in self.groups for weight in group["params"]]
        place = {weight: n for n, weight in enumerate(self.weights)}
        self._clip_groups = [[place[w] for w in part if w in place] for part in clip_groups]
        self._layers = [
            (number, [place[weight] for weight in layer])
            for number, group in enumerate(self.groups)
            for layer in ([group["params"]] if self._soap else ([w] for w in group["params"]))
        ]
        """Each layer's group, and the places of its weights."""
        states = [self._state_of(number, places[0]) for number, places in self._layers]
        self._names = [list(state) for state in states]
        self.state = [tensor for state in states for tensor in state.values()]

    @property
    def constants(self) -> tuple[Any, ...]:
        """The numbers that a compiled step keeps, so that it holds only while these stay equal."""
        adams = [(group.get("betas"), group.get("eps")) for group in self.groups]
        return self._limit, self._clip_groups, self._layers, self._names, adams

    def groups_of(self, places: Sequence[int]) -> list[int]:
        """The numbers of the groups that these weights are in."""
        return sorted({number for number, own in self._layers if not set(own).isdisjoint(places)})

    def begin(self, numbers: list[int]) -> list[float]:
        """Each group's rate, for a step of the groups with these numbers."""
        rates = [group["lr"] for group in self.groups]
        if self._soap:
            own = self._soap.begin_step([self.groups[number] for number in numbers])
            for number, rate in zip(numbers, own, strict=True):
                rates[number] = rate
        return rates

    def descend(
        self, weights: list[Tensor], grads: list[Tensor | None], state: list[Tensor], rates: Tensor
    ) -> Tensor:
        """Clip the gradients and move the weights, all in place. Returns the gradient's length."""
        parts = ([x for n in part if (x := grads[n]) is not None] for part in self._clip_groups)
        norms = [clip(part, self._limit) for part in parts if part]
        tensors, layers, numbers = iter(state), [], []
        for (number, places), names in zip(self._layers, self._names, strict=True):
            own = {name: next(tensors) for name in names}
            if any(grads[n] is not None for n in places):
                layers.append(Layer([weights[n] for n in places], [grads[n] for n in places], own))
                numbers.append(number)
        if self._soap:
            soap.descend(layers, [rates[number] for number in numbers])
        else:
            _adam(layers, [self.groups[number] for number in numbers], rates[numbers])
        return torch.stack(norms).norm()

    def end(self, numbers: list[int]) -> None:
        if self._soap:
            self._soap.end_step([self.groups[number] for number in numbers])

    def _state_of(self, number: int, place: int) -> dict[str, Tensor]:
        if self._soap:
            state = self._soap.state_of(self.groups[number])
        elif not (state := self._optimizer.state[weight := self.weights[place]]):
            zeros = (weight.new_zeros(()), torch.zeros_like(weight), torch.zeros_like(weight))
            state.update(zip(_ADAMS_STATE, zeros, strict=True))
        return {name: x for name, x in sorted(state.items()) if isinstance(x, Tensor)}


def _adam(layers: list[Layer], groups: list[dict[str, Any]], rates: Tensor) -> None:
    """Adam (arXiv:1412.6980). torch's own form reads its counts on the host, or cannot be fused."""
    counts = torch.stack([layer.state["step"].add_(1) for layer in layers]).double()
    # Stacking stores the corrections, which would otherwise be worked out for every element.
    betas = counts.new_tensor([group["betas"] for group in groups])
    unbiased = 1 - betas ** counts[:, None]
    factors = torch.stack([rates / unbiased[:, 0], unbiased[:, 1].rsqrt()], 1).float()
    for ([weight], [grad], state), group, (rate, scale) in zip(
        layers, groups, factors, strict=True
    ):
        assert grad is not None
        mean = state["exp_avg"].lerp_(grad, 1 - group["betas"][0])
        square = state["exp_avg_sq"].lerp_(grad * grad, 1 - group["betas"][1])
        weight.sub_(rate * mean / (square.sqrt() * scale + group["eps"]))
