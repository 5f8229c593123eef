"""The interquartile mean of runs' scores, and its interval (Agarwal et al., arXiv:2108.13264)."""

import numpy as np

_BATCHES, _RESAMPLES_IN_A_BATCH = 10, 200


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Over the last axis, without the lowest and the highest quarter, each rounded down."""
    return _middle(np.sort(scores)).mean(-1)


def bootstrap_interval(scores: np.ndarray) -> np.ndarray:
    """[2, ...]: the 95% percentile interval of that, by resampling the runs. NaN for one run."""
    runs = scores.shape[-1]
    if runs == 1:
        return np.full((2, *scores.shape[:-1]), np.nan)
    # A resample of ranks is one set of weights for all the points of a curve, so no array has to
    # hold points x resamples x runs.
    ordered, random, means = np.sort(scores), np.random.default_rng(0), []
    for _ in range(_BATCHES):
        ranks = _middle(np.sort(random.integers(runs, size=(_RESAMPLES_IN_A_BATCH, runs))))
        counts = np.stack([np.bincount(row, minlength=runs) for row in ranks], 1)
        means.append(ordered @ counts / ranks.shape[1])
    return np.percentile(np.concatenate(means, -1), [2.5, 97.5], axis=-1)


def _middle(ordered: np.ndarray) -> np.ndarray:
    runs = ordered.shape[-1]
    return ordered[..., runs // 4 : runs - runs // 4]
