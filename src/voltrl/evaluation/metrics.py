"""Summing up the metrics of episodes."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from tensordict import TensorDict

from voltrl.envs.env_spec import FLAG, INFO, WEIGHT
from voltrl.utils.errors import SetupError, suggest

VERSUS = "_vs_"


def flags_in(episodes: Mapping[str, ArrayLike]) -> list[str]:
    """The figures of `info` that are booleans, or that are 1 wherever they are given."""
    marked = {name.removeprefix(FLAG) for name in episodes if name.startswith(FLAG)}
    flags = marked - episodes.keys()
    for name in (name for name in episodes if name.startswith(INFO)):
        values = np.asarray(episodes[name], float)
        given = values[~np.isnan(values)]
        if name in marked:
            # The share of several agents lies between false and true.
            flags.update([name] * bool(((given >= 0) & (given <= 1)).all()))
        elif len(given) and (given == 1).all():
            flags.add(name)
    return sorted(flags)


def means(episodes: Mapping[str, ArrayLike]) -> dict[str, float]:
    """Each metric's mean over the episodes that have it, weighted if the metric has weights.

    A flag is false in the episodes that lack it.
    """
    result, columns = {}, _completed(episodes)
    for name, values in sorted(columns.items()):
        if name.startswith(INFO) or not name.endswith(WEIGHT):
            weights = 1 if name.startswith(INFO) else columns.get(name + WEIGHT, 1)
            total = (counted := np.where(np.isnan(values), 0, weights)).sum()
            result[name] = float(np.nansum(values * counted) / total) if total else math.nan
    return result


def summarize(episodes: TensorDict, score: str, flags: Collection[str] = ()) -> dict[str, float]:
    """Each metric's mean, and the `score`. `flags` names metrics known to be booleans.

    The return, and returns and scores against opponents, also get a `_sem`: NaN for one episode.
    """
    columns = _columns(episodes, score, flags)
    metrics = means(columns)
    for name, column in columns.items():
        if name == "return" or name.startswith((f"return{VERSUS}", score + VERSUS)):
            metrics[f"{name}_sem"] = _standard_error(column) if len(column) > 1 else math.nan
    return {**dict(sorted(metrics.items())), "score": metrics[score]}


def score_and_error(
    episodes: TensorDict, score: str, flags: Collection[str] = ()
) -> tuple[float, float]:
    """The score's mean and its standard error, which is 0 for one episode."""
    columns = _columns(episodes, score, flags)
    given = columns[score][~np.isnan(columns[score])]
    return means(columns)[score], _standard_error(given) if len(given) > 1 else 0.0


def scores_of(episodes: TensorDict, score: str) -> np.ndarray:
    """Each episode's score."""
    return _columns(episodes, score, ())[score]


def require_score(score: str, episodes: Mapping[str, ArrayLike]) -> None:
    """Refuse a score that some episodes lack, since its mean would leave out the failures."""
    columns = _completed(episodes)
    if score not in columns:
        raise SetupError(
            f"env.score={score} is in no episode's last info. Give it at every ending. "
            f"{suggest(score, columns)}"
        )
    if score.startswith(INFO) and np.isnan(columns[score]).any():
        raise SetupError(
            f"env.score={score} is missing from the last info of some episodes, and its mean would "
            "leave them out. Give it in every info, or add it up with env.info_sums."
        )


def _columns(episodes: TensorDict, score: str, flags: Collection[str]) -> dict[str, np.ndarray]:
    given = {str(name): column.numpy() for name, column in episodes.items()}
    known = {*flags, *flags_in(given)}
    if score in known:
        returns = (name for name in given if name.startswith(f"return{VERSUS}"))
        known.update(score + name.removeprefix("return") for name in returns)
    columns = _completed(given | {FLAG + name: np.ones(len(episodes)) for name in known})
    require_score(score, columns)
    return columns


def _completed(episodes: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
    """The columns with 0 for each missing flag, and without the markers of the flags."""
    columns = {name: np.asarray(column, float) for name, column in episodes.items()}
    for name in flags_in(columns):
        missing = name not in columns
        columns[name] = (
            np.zeros_like(columns[FLAG + name]) if missing else np.nan_to_num(columns[name])
        )
    return {name: column for name, column in columns.items() if not name.startswith(FLAG)}


def _standard_error(column: np.ndarray) -> float:
    return float(np.std(column, ddof=1)) / len(column) ** 0.5


def without_nan(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """The metrics with None for NaN and infinity, which JSON cannot hold."""
    return {
        name: None if isinstance(metric, float) and not math.isfinite(metric) else metric
        for name, metric in metrics.items()
    }
