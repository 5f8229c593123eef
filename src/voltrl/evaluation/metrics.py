"""Summing up the metrics of episodes."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from tensordict import TensorDict

from voltrl.envs.env_spec import INFO, WEIGHT
from voltrl.settings.checks import SetupError, suggest

VERSUS = "_vs_"


def means(episodes: Mapping[str, ArrayLike]) -> dict[str, float]:
    """Each metric's mean over the episodes that have it, by the weights that it comes with."""
    result = {}
    for name in sorted(
        name for name in episodes if name.startswith(INFO) or not name.endswith(WEIGHT)
    ):
        values = np.asarray(episodes[name], float)
        weights = np.where(
            np.isnan(values), 0, 1 if name.startswith(INFO) else episodes.get(name + WEIGHT, 1)
        )
        total = weights.sum()
        result[name] = float(np.nansum(values * weights) / total) if total else math.nan
    return result


def summarize(episodes: TensorDict, score: str) -> dict[str, float]:
    """Each metric's mean, and the `score`.

    The return, and returns and scores against opponents, also get a `_sem`: NaN for one episode.
    """
    metrics = means({name: column.numpy() for name, column in episodes.items()})
    for name, column in episodes.items():
        if name == "return" or name.startswith((f"return{VERSUS}", score + VERSUS)):
            many = len(column) > 1
            metrics[f"{name}_sem"] = float(column.std()) / len(column) ** 0.5 if many else math.nan
    return {**dict(sorted(metrics.items())), "score": metrics[require_reported(score, metrics)]}


def require_reported(score: str, names: Iterable[str]) -> str:
    if score not in (known := set(names)):
        raise SetupError(
            f"env.score={score} is in no episode's last info. Give it at every ending. "
            f"{suggest(score, known)}"
        )
    return score


def without_nan(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no word for NaN or infinity, so those become null."""
    return {
        name: None if isinstance(metric, float) and not math.isfinite(metric) else metric
        for name, metric in metrics.items()
    }
