"""Summing up the figures of episodes."""

import math
from collections.abc import Mapping
from typing import Any

from tensordict import TensorDict


def summarize(episodes: TensorDict, score: str) -> dict[str, float]:
    """Each figure's mean; the `score`; and `return_sem`, which is NaN for a single episode."""
    means = {name: float(figures.nanmean()) for name, figures in sorted(episodes.items())}
    returns = episodes["return"]
    sem = float(returns.std()) / math.sqrt(len(returns)) if len(returns) > 1 else math.nan
    return {**means, "return_sem": sem, "score": means[score]}


def without_nan(figures: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no word for NaN or infinity, so those become null."""
    return {
        name: None if isinstance(figure, float) and not math.isfinite(figure) else figure
        for name, figure in figures.items()
    }
