"""What each probe of a batch is worth."""

import torch
from torch import Tensor

from voltrl.acting.probing import Result
from voltrl.objectives import search
from voltrl.settings import ESSettings


def fitness_of(
    probes: list[Result], novelty: Tensor, omega: float, algo: ESSettings
) -> tuple[list[int], Tensor]:
    """The places of the probes to learn from, and their worth. `omega` is novelty's share."""
    figures = [(probe.reward - algo.alive_bonus * probe.length, probe.entropy) for probe in probes]
    returns, entropy = torch.tensor(figures, dtype=torch.float64).T.contiguous()

    def shaped(scores: Tensor) -> Tensor:
        spread = search.standardized(scores)
        return search.standardized(search.ranks(spread)) if algo.shaping == "rank" else spread

    fitness = (1 - omega) * shaped(returns) + omega * shaped(novelty)
    fitness += algo.entropy_weight * shaped(entropy)
    if algo.top_k is None:
        return list(range(len(probes))), _without_even_pairs(fitness, algo.mirrored)
    kept = search.best(fitness, algo.top_k, together=1 + algo.mirrored)
    return kept.tolist(), _without_even_pairs(search.standardized(fitness[kept]), algo.mirrored)


def _without_even_pairs(fitness: Tensor, mirrored: bool) -> Tensor:
    """All 0 if no pair's twins differ, since their terms then cancel but for rounding and age."""
    return torch.zeros_like(fitness) if mirrored and fitness[::2].equal(fitness[1::2]) else fitness
