"""Summing up the figures of episodes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from tensordict import TensorDict

from voltrl.envs.layout import WEIGHT


def means(episodes: Mapping[str, ArrayLike]) -> dict[str, float]:
    """Each figure's mean over the episodes that have it, by the weights that it comes with."""
    result = {}
    for name in sorted(name for name in episodes if not name.endswith(WEIGHT)):
        figures = np.asarray(episodes[name], float)
        weights = np.where(np.isnan(figures), 0, episodes.get(name + WEIGHT, 1))
        total = weights.sum()
        result[name] = float(np.nansum(figures * weights) / total) if total else math.nan
    return result


def summarize(episodes: TensorDict, score: str) -> dict[str, float]:
    """Each figure's mean; the `score`; and `return_sem`, which is NaN for a single episode."""
    figures = means({name: column.numpy() for name, column in episodes.items()})
    returns = episodes["return"]
    sem = float(returns.std()) / math.sqrt(len(returns)) if len(returns) > 1 else math.nan
    return {**figures, "return_sem": sem, "score": figures[score]}


def without_nan(figures: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no word for NaN or infinity, so those become null."""
    return {
        name: None if isinstance(figure, float) and not math.isfinite(figure) else figure
        for name, figure in figures.items()
    }
