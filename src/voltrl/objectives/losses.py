"""Losses and diagnostics. Losses are per decision: the caller chooses how to average them."""

import torch
from torch import Tensor
from torch.nn.functional import huber_loss


def clipped_policy_loss(log_ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """The clipped surrogate objective (arXiv:1707.06347, eq. 7), to be minimised.

    Args:
        log_ratio: log of the action's probability now over that at the start of the update.
        advantage: the same shape, without gradient.
        clip: how far the ratio may move from 1.
    """
    assert log_ratio.shape == advantage.shape
    ratio = log_ratio.exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def value_loss(
    value: Tensor,
    old_value: Tensor,
    target: Tensor,
    clip: float | None,
    huber_delta: float | None = None,
) -> Tensor:
    """Half the squared error, or Huber's loss.

    With `clip`, moving further than that from `old_value` is no gain.
    """
    assert value.shape == old_value.shape == target.shape

    def penalty(prediction: Tensor) -> Tensor:
        if huber_delta is None:
            return (prediction - target).square() / 2
        return huber_loss(prediction, target, reduction="none", delta=huber_delta)

    if clip is None:
        return penalty(value)
    held = old_value + (value - old_value).clamp(-clip, clip)
    return torch.maximum(penalty(value), penalty(held))


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """An unbiased estimate of KL(old, new) that is never negative: r - 1 - log r."""
    return log_ratio.expm1() - log_ratio


def explained_variance(value: Tensor, target: Tensor) -> Tensor:
    """One number: 1 for a perfect critic, 0 for a constant one, NaN if the targets do not vary."""
    if len(target) < 2:
        return target.new_full((), torch.nan)
    spread = target.var()
    return (1 - (target - value).var() / spread).masked_fill(spread == 0, torch.nan)
