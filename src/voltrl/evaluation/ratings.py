"""Elo ratings from the results of all pairs of players (Bradley and Terry's model)."""

from itertools import permutations

import numpy as np
import torch
from torch.distributions import Binomial

_ELO = 400 / np.log(10)
_RESAMPLES, _NEWTON_STEPS = 1000, 30


def ratings(wins: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """[..., players]: the likeliest ratings, with a mean of 0.

    Args:
        wins: [..., players, players], how often the row's player has beaten the column's.
        draws: likewise, and symmetric.
    """
    others = 1 - np.eye(wins.shape[-1])
    # One made-up draw for each pair keeps the rating of an unbeaten player finite.
    points = wins + (draws + others) / 2
    games, strength = points + points.swapaxes(-1, -2), np.zeros(wins.shape[:-1])
    for _ in range(_NEWTON_STEPS):
        chance = 1 / (1 + np.exp(strength[..., None, :] - strength[..., :, None]))
        weight = games * chance * (1 - chance)
        # Adding 1 to every entry fixes the mean, which the games leave open.
        curvature = (1 - others) * weight.sum(-1, keepdims=True) - weight + 1
        slope = (points - games * chance).sum(-1, keepdims=True)
        strength += np.linalg.solve(curvature, slope)[..., 0].clip(-1, 1)
    return _ELO * (strength - strength.mean(-1, keepdims=True))


def intervals(wins: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """[2, players]: the ratings' 95% intervals, from resampling each pair's games."""
    random, upper = np.random.default_rng(0), np.triu_indices(len(wins), 1)
    counts = np.stack([wins[upper], wins.T[upper], draws[upper]], -1)
    # Without the added halves, a pair whose games all ended alike would seem certain.
    chances = (counts + 0.5) / (counts + 0.5).sum(-1, keepdims=True)
    drawn = random.multinomial(counts.sum(-1).astype(int), chances, (_RESAMPLES, len(counts)))
    won, lost, level = tables = np.zeros((3, _RESAMPLES, *wins.shape))
    tables[..., *upper] = np.moveaxis(drawn, -1, 0)
    resampled = ratings(won + lost.swapaxes(1, 2), level + level.swapaxes(1, 2))
    low, high = np.percentile(resampled, [2.5, 97.5], axis=0)
    return np.stack([np.minimum(low, own := ratings(wins, draws)), np.maximum(high, own)])


def beats(wins: np.ndarray) -> set[tuple[int, int]]:
    """The pairs whose first player is better, by an exact sign test. Draws favour neither."""
    pairs = permutations(range(len(wins)), 2)
    return {pair for pair in pairs if _chance_of_lead(wins[pair], wins.T[pair]) < 0.025}


def _chance_of_lead(won: int, lost: int) -> float:
    """How often one of two equal players would lose no more of these games."""
    losses = torch.arange(lost + 1, dtype=torch.float64)
    fair = Binomial(int(won + lost), losses.new_tensor(0.5))
    return float(fair.log_prob(losses).exp().sum())


def circles(beaten: set[tuple[int, int]]) -> list[tuple[int, int, int]]:
    """The trios of which each beats the next, and the last the first."""
    onward = ((a, b, c) for a, b in sorted(beaten) for via, c in sorted(beaten) if via == b)
    return [(a, b, c) for a, b, c in onward if (c, a) in beaten and a < min(b, c)]
