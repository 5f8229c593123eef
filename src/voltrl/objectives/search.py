"""From the returns of probes to a direction in which to move the weights."""

import torch
from torch import Tensor

# Sums of the same float32 rewards in another order can differ by this share.
_ROUNDING = 1e-7


def standardized(scores: Tensor) -> Tensor:
    """With mean 0 and deviation 1, or all 0 if the scores are equal."""
    deviation = scores.std(correction=0)
    if deviation <= _ROUNDING * scores.abs().max():
        return torch.zeros_like(scores)
    return (scores - scores.mean()) / deviation


def ranks(scores: Tensor) -> Tensor:
    """Each score's place from the lowest, which is 0. Equal scores share the mean of theirs."""
    ordered = scores.sort().values
    below, up_to = (torch.searchsorted(ordered, scores, side=side) for side in ("left", "right"))
    return (below + up_to - 1).to(scores.dtype) / 2


def best(scores: Tensor, count: int, together: int) -> Tensor:
    """The places of the `count` runs of `together` neighbours with the highest single score."""
    runs = torch.arange(len(scores)).view(-1, together)
    return runs[scores[runs].amax(1).argsort(descending=True, stable=True)[:count]].flatten()


def delayed_sum(fitness: Tensor, offsets: Tensor) -> Tensor:
    """The sum of F·λ/‖λ‖² (Allen, Raisbeck and Lee, 2023), in which far probes count for less.

    Args:
        fitness: [probes].
        offsets: [probes, weights], from the present weights to those that each probe played.
    """
    assert fitness.shape == offsets.shape[:1]
    return (fitness / offsets.square().sum(1)) @ offsets


def distances(ours: Tensor, theirs: Tensor, power: int) -> Tensor:
    """[ours, theirs]: the mean over states of the sum of |difference| to the `power`.

    Both are [policies, states, numbers]. Of probabilities and with power 1, this is twice the total
    variation. Of Gaussians' means and deviations and with 2, it is the squared Wasserstein metric.
    """
    exactly = "donot_use_mm_for_euclid_dist"
    norms = torch.cdist(ours.flatten(1), theirs.flatten(1), power, exactly)
    return norms**power / ours.shape[1]
