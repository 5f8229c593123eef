"""SOAP, an optimiser that learns several times as much as Adam from each rollout.

A layer with more than 64 inputs learns at `lr * sqrt(64 / inputs)`, so that a network can be
widened at the same rate. Weights outside a matrix learn at half the rate. The cost grows with the
square of a layer's width, which `max_precondition_dim` limits.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

# A layer with more inputs gets a lower rate, or each step would move its outputs further.
_FULL_RATE_INPUTS = 64
# At the full rate, a Gaussian policy's noise shrinks before it has explored.
_VECTOR_RATE = 0.5
_STEPS_BETWEEN_REFRESHES = 20
_BETAS = (0.9, 0.99)
_EPS = 1e-8

State = dict[str, Any]


class Layer(NamedTuple):
    """Weights that an optimiser moves together, with their gradients and its state for them."""

    weights: list[Tensor]
    grads: list[Tensor | None]
    state: State


class SOAP(torch.optim.Optimizer):
    """Adam along the eigenvectors of the covariance of each layer's gradients (arXiv:2409.11321).

    Each parameter group is one layer, as `layers` gives them. Its weight and bias make up one
    matrix, so that the rotation also centres the layer's inputs.

    Args:
        max_dim: a longer side of a matrix is not rotated, since that costs its length squared.
    """

    # GradScaler then hands over `found_inf`, in place of reading it before every step.
    _step_supports_amp_scaling = True

    def __init__(self, groups: list[dict[str, Any]], lr: float, max_dim: int) -> None:
        super().__init__(groups, {"lr": lr, "max_dim": max_dim})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure and closure()
        with torch.no_grad():
            kept = self._drop_overflow()
            groups = [g for g in self.param_groups if any(w.grad is not None for w in g["params"])]
            rates = self.begin_step(groups)
            each = (group["params"] for group in groups)
            descend([Layer(x, [w.grad for w in x], self.state[x[0]]) for x in each], rates)
            self.end_step(groups)
            for weight, before, skips in kept:
                weight.copy_(before.where(skips, weight))
        return loss

    def state_of(self, group: dict[str, Any]) -> State:
        """A layer's moments, covariances and bases, which are made at their first use."""
        first = group["params"][0]
        if not (state := self.state[first]):
            is_matrix = first.ndim > 1
            rows = len(first) if is_matrix else 1
            shape = (rows, sum(weight.numel() for weight in group["params"]) // rows)
            state.update(_initial_state(first.new_zeros(shape), group["max_dim"] * is_matrix))
        return state

    def begin_step(self, groups: list[dict[str, Any]]) -> list[float]:
        """Count a step of these layers, and return their rates for `descend`."""
        rates = []
        for group in groups:
            state = self.state_of(group)
            state["count"] += 1
            rates.append(_unbiased(group["lr"], state["count"]))
        return rates

    def end_step(self, groups: list[dict[str, Any]]) -> None:
        """Refresh the bases that are due. That is more often at first, as covariances change."""
        for state in (self.state[group["params"][0]] for group in groups):
            count = state["count"]
            early = count < _STEPS_BETWEEN_REFRESHES and count.bit_count() == 1
            if early or count % _STEPS_BETWEEN_REFRESHES == 0:
                _refresh(state)

    def _drop_overflow(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Under a GradScaler, zero the gradients if they overflowed.

        Returns each weight, its present value, and whether that is to be restored after the step.
        """
        if (found := getattr(self, "found_inf", None)) is None:
            return []
        skips, scale = found > 0, getattr(self, "grad_scale", None)
        weights = [w for group in self.param_groups for w in group["params"] if w.grad is not None]
        for weight in weights:
            weight.grad.div_(1 if scale is None else scale).masked_fill_(skips, 0)
        return [(weight, weight.clone(), skips) for weight in weights]


def descend(layers: list[Layer], rates: Sequence[float | Tensor]) -> None:
    """The part of a step that is only tensor operations, and can therefore be fused."""
    vectors = []
    for layer, rate in zip(layers, rates, strict=True):
        if layer.weights[0].ndim > 1:
            _descend_matrix(layer, rate)
        else:
            vectors.append((layer, rate))
    if vectors:
        _descend_vectors(vectors)


def _descend_vectors(vectors: list[tuple[Layer, Any]]) -> None:
    """Take an Adam step on all the vectors at once. They are small, and are not rotated."""
    grads = [cast(Tensor, layer.grads[0]).reshape(1, -1) for layer, _ in vectors]
    means, squares = ([layer.state[name] for layer, _ in vectors] for name in ("mean", "square"))
    torch._foreach_lerp_(means, grads, 1 - _BETAS[0])
    torch._foreach_lerp_(squares, torch._foreach_mul(grads, grads), 1 - _BETAS[1])
    sizes = torch._foreach_sqrt(squares)
    torch._foreach_add_(sizes, _EPS)
    for (layer, rate), update in zip(vectors, torch._foreach_div(means, sizes), strict=True):
        _subtract(layer.weights[0], update, rate)


def _descend_matrix(layer: Layer, rate: float | Tensor) -> None:
    weights, state, rows = layer.weights, layer.state, len(layer.weights[0])
    pairs = zip(weights, layer.grads, strict=True)
    grads = (torch.zeros_like(weight) if grad is None else grad for weight, grad in pairs)
    grad = torch.cat([part.reshape(rows, -1) for part in grads], 1)
    left, right = state.get("left_basis"), state.get("right_basis")

    rotated = grad if left is None else left.T @ grad
    rotated = rotated if right is None else rotated @ right
    mean = state["mean"].lerp_(rotated, 1 - _BETAS[0])
    square = state["square"].lerp_(rotated * rotated, 1 - _BETAS[1])
    update = mean / square.sqrt().add_(_EPS)
    update = update if left is None else left @ update
    update = update if right is None else update @ right.T

    parts = update.split_with_sizes([weight.numel() // rows for weight in weights], 1)
    for weight, part in zip(weights, parts, strict=True):
        _subtract(weight, part, rate)

    if left is not None:
        state["left"].addmm_(grad, grad.T, beta=_BETAS[1])
    if right is not None:
        state["right"].addmm_(grad.T, grad, beta=_BETAS[1])


def _subtract(weight: Tensor, update: Tensor, rate: float | Tensor) -> None:
    if isinstance(rate, Tensor):
        weight.sub_(rate * update.view_as(weight))
    else:
        weight.sub_(update.view_as(weight), alpha=rate)


def layers(module: nn.Module) -> Iterator[list[nn.Parameter]]:
    """The module's trained weights: each matrix or kernel with its bias, and the rest singly."""
    left = dict.fromkeys(x for x in module.parameters() if x.requires_grad and x.numel())
    for part in module.modules():
        own = [x for x in part.parameters(recurse=False) if x in left]
        for weight in own:
            del left[weight]
        if isinstance(part, nn.Linear | nn.Conv2d) and len(own) == 2 and own[0].ndim > 1:
            yield own
        else:
            yield from ([weight] for weight in own)


def rate_factor(weight: Tensor) -> float:
    """The share of the learning rate that suits the layer which begins with this weight."""
    if weight.ndim < 2:
        return _VECTOR_RATE
    return min(1, math.sqrt(_FULL_RATE_INPUTS / math.prod(weight.shape[1:])))


def _unbiased(lr: float, count: int) -> float:
    """The rate that makes up for the moments having started at 0."""
    return lr * math.sqrt(1 - _BETAS[1] ** count) / (1 - _BETAS[0] ** count)


def _initial_state(grad: Tensor, max_dim: int) -> State:
    state: State = {"count": 0, "mean": torch.zeros_like(grad), "square": torch.zeros_like(grad)}
    for side, size in zip(("left", "right"), grad.shape, strict=True):
        if 1 < size <= max_dim:
            state[side] = grad.new_zeros(size, size)
            state[f"{side}_basis"] = torch.eye(size, dtype=grad.dtype, device=grad.device)
    return state


def _refresh(state: State) -> None:
    """One step of orthogonal iteration on each side, with Adam's moments carried over."""
    for side in (side for side in ("left", "right") if side in state):
        covariance, old = state[side], state[f"{side}_basis"]
        # A little of the old basis is added, so that directions without gradient stay as they are.
        image = torch.addmm(old, covariance / (covariance.trace() + 1e-30), old, beta=1e-7)
        largest_first = (image * old).sum(0).argsort(descending=True, stable=True)
        new = torch.linalg.qr(image[:, largest_first]).Q.contiguous()
        change = old.T @ new
        # The state is changed in place, since a fused step holds on to its tensors.
        old.copy_(new)
        for name, weights in {"mean": change, "square": change.square()}.items():
            moment = state[name]
            moment.copy_(weights.T @ moment if side == "left" else moment @ weights)
