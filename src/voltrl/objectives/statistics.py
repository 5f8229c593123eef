"""Summing up a few runs (Agarwal et al., arXiv:2108.13264)."""

import numpy as np

_RESAMPLES = 2000


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Over the last axis, without the lowest and the highest quarter, each rounded down."""
    runs = scores.shape[-1]
    return np.sort(scores)[..., runs // 4 : runs - runs // 4].mean(-1)


def bootstrap_interval(scores: np.ndarray) -> np.ndarray:
    """[2, ...]: the 95% percentile interval of that, by resampling the runs. NaN for one run."""
    runs = scores.shape[-1]
    draws = np.random.default_rng(0).integers(runs, size=(_RESAMPLES, runs))
    interval = np.percentile(interquartile_mean(scores[..., draws]), [2.5, 97.5], axis=-1)
    return interval if runs > 1 else interval * np.nan
