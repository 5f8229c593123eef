"""The optimisers that `algo.optimizer` names."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from voltrl.policies.policy import Policy
from voltrl.policies.precision import has_bfloat16

_MOMENTUM = 0.95
# Five rounds of this polynomial bring every singular value near 1.
_ROUNDS = 5
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
# The root mean square of a typical Adam step, per unit of learning rate (arXiv:2502.16982).
_ADAM_STEP_SIZE = 0.2


def make_optimizer(kind: str, policy: Policy, lr: float, fused: bool) -> torch.optim.Adam:
    adam: dict[str, Any] = {"lr": lr, "eps": 1e-5, "fused": fused}
    if kind == "adam":
        return torch.optim.Adam(policy.parameters(), **adam)
    matrices: list[Tensor] = []
    others: list[Tensor] = []
    for name, weight in policy.named_parameters():
        (matrices if ".encoder." in name and weight.ndim > 1 else others).append(weight)
    return MuonAdam(matrices, others, **adam)


class MuonAdam(torch.optim.Adam):
    """Muon (Jordan et al., 2024) for `matrices`, and Adam for `others`.

    Torch's own `Muon` takes no convolutions, and would need a second optimiser for the rest.
    """

    def __init__(self, matrices: Iterable[Tensor], others: Iterable[Tensor], **adam: Any) -> None:
        super().__init__([{"params": others}, {"params": matrices}], **adam)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        matrices = self.param_groups[1]
        with torch.no_grad():
            for weight in matrices["params"]:
                state = self.state[weight]
                if not state:
                    # Adam expects a `step` in the state of every weight when it is loaded.
                    state.update(momentum=torch.zeros_like(weight), step=torch.zeros(()))
                momentum = state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
                direction = orthogonalize(weight.grad.lerp_(momentum, _MOMENTUM).flatten(1))
                size = matrices["lr"] * _ADAM_STEP_SIZE * math.sqrt(max(direction.shape))
                weight.sub_(direction.reshape(weight.shape), alpha=size)
                weight.grad = None  # Which makes Adam pass it over.
        super().step()
        return loss


def orthogonalize(matrix: Tensor) -> Tensor:
    """The matrix with its singular vectors kept and its singular values all near 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    x = matrix.bfloat16() if has_bfloat16(matrix.device.type) else matrix
    x = x / x.norm().clamp(min=1e-7)
    a, b, c = _COEFFICIENTS
    for _ in range(_ROUNDS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
