"""From the returns of perturbations to a step: fitness, its gradient, and the step's length."""

import math
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from voltrl.algorithms.es.collector import EpisodeResult
from voltrl.algorithms.es.settings import ESSettings

# Sums of the same float32 rewards in another order can differ by this share.
_ROUNDING = 1e-7


def standardized(scores: Tensor) -> Tensor:
    """The scores with mean 0 and deviation 1, or zeros if they are all equal."""
    deviation = scores.std(correction=0)
    if deviation <= _ROUNDING * scores.abs().max():
        return torch.zeros_like(scores)
    return (scores - scores.mean()) / deviation


def ranks(scores: Tensor) -> Tensor:
    """Each score's rank, from 0 for the lowest. Equal scores share their mean rank."""
    ordered = scores.sort().values
    below, up_to = (torch.searchsorted(ordered, scores, side=side) for side in ("left", "right"))
    return (below + up_to - 1).to(scores.dtype) / 2


def best(scores: Tensor, count: int, together: int) -> Tensor:
    """The indices of the `count` best groups of `together` neighbours, by their highest score."""
    runs = torch.arange(len(scores)).view(-1, together)
    return runs[scores[runs].amax(1).argsort(descending=True, stable=True)[:count]].flatten()


def delayed_sum(fitness: Tensor, offsets: Tensor) -> Tensor:
    """The sum of F·λ/‖λ‖² (Allen, Raisbeck and Lee, 2023), in which far weights count for less.

    Args:
        fitness: [perturbations].
        offsets: [perturbations, weights], from the present weights to those that were played.
    """
    assert fitness.shape == offsets.shape[:1]
    return (fitness / offsets.square().sum(1)) @ offsets


def distances(ours: Tensor, theirs: Tensor, power: int) -> Tensor:
    """[ours, theirs]: the mean over states of the sum of |difference| to the `power`.

    Both are [policies, states, numbers]. For probabilities and power 1, this is twice the total
    variation. For Gaussians' means and deviations and power 2, it is the squared 2-Wasserstein.
    """
    exactly = "donot_use_mm_for_euclid_dist"
    norms = torch.cdist(ours.flatten(1), theirs.flatten(1), power, exactly)
    return norms**power / ours.shape[1]


def fitness_of(
    results: list[EpisodeResult], novelty: Tensor, omega: float, algo: ESSettings
) -> tuple[list[int], Tensor]:
    """The indices of the results to learn from, and their fitness. `omega` is novelty's share."""
    pairs = [(each.reward - algo.alive_bonus * each.length, each.entropy) for each in results]
    returns, entropy = torch.tensor(pairs, dtype=torch.float64).T.contiguous()

    def shaped(scores: Tensor) -> Tensor:
        spread = standardized(scores)
        return standardized(ranks(spread)) if algo.shaping == "rank" else spread

    fitness = (1 - omega) * shaped(returns) + omega * shaped(novelty)
    fitness += algo.entropy_weight * shaped(entropy)
    if algo.top_k is None:
        return list(range(len(results))), _without_even_pairs(fitness, algo.mirrored)
    kept = best(fitness, algo.top_k, together=1 + algo.mirrored)
    return kept.tolist(), _without_even_pairs(standardized(fitness[kept]), algo.mirrored)


def _without_even_pairs(fitness: Tensor, mirrored: bool) -> Tensor:
    """The fitness, or zeros if every antithetic pair tied, since only rounding would be left."""
    return torch.zeros_like(fitness) if mirrored and fitness[::2].equal(fitness[1::2]) else fitness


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
            norm = torch.nn.utils.get_total_norm([weight.grad for weight in weights])
            rate = (length / norm.double()).where(norm > 0, 0).float()
            for weight in weights:
                weight.addcmul_(weight.grad, rate, value=-1)


@dataclass
class Omega:
    """The weight of exploration. It rises while the return stalls, and falls while it improves."""

    lowest: float
    highest: float
    value: float
    recent: list[float] = field(default_factory=list)
    algo: ESSettings = field(default_factory=ESSettings)

    @property
    def step_factor(self) -> float:
        span, shortest = self.highest - self.lowest, self.algo.shortest_step
        return shortest + (1 - shortest) * (self.value - self.lowest) / (span or 1)

    def adapt(self, running_return: float) -> None:
        algo = self.algo
        self.recent = [*self.recent, running_return][-algo.omega_window :]
        mean = sum(self.recent) / len(self.recent)
        bar = mean * algo.omega_improvement if mean >= 0 else mean / algo.omega_improvement
        moved = self.value + (-algo.omega_fall if running_return > bar else algo.omega_rise)
        self.value = min(max(moved, self.lowest), self.highest)

    def state_dict(self) -> dict[str, Any]:
        return {name: copy(x) for name, x in vars(self).items() if name != "algo"}
