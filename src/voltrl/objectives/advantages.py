"""Advantages and value targets for sequences of decisions.

Every argument is [sequences, steps]. The step after a decision is its successor, unless the
decision is `terminated`. A step that is not `valid` holds no decision: it is padding, or it only
lends its value to the step before it, as the last observation before a time limit does.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad


def gae(
    reward: Tensor, value: Tensor, terminated: Tensor, valid: Tensor, gamma: float, decay: float
) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimates (arXiv:1506.02438, eq. 16), and their value targets."""
    error, discount = _td_errors(reward, value, terminated, valid, gamma)
    advantage = _sum_backwards(error, discount * decay)
    return advantage, value + advantage


def vtrace(
    reward: Tensor,
    value: Tensor,
    terminated: Tensor,
    valid: Tensor,
    ratio: Tensor,
    gamma: float,
    decay: float,
) -> tuple[Tensor, Tensor]:
    """V-trace (arXiv:1802.01561, eq. 1 and remark 2) with both of its caps at 1.

    Args:
        ratio: each action's probability now, over its probability when it was taken.

    Returns:
        Advantages, not yet weighted by the capped ratio, and value targets.
        Where every ratio is 1, both equal `gae`'s.
    """
    assert ratio.shape == reward.shape
    error, discount = _td_errors(reward, value, terminated, valid, gamma)
    weight = torch.where(valid, ratio.clamp(max=1), 0)
    correction = _sum_backwards(weight * error, discount * decay * weight)
    return error + discount * decay * successor(correction), value + correction


def n_step_target(
    reward: Tensor, valid: Tensor, terminated: Tensor, value: Tensor, gamma: float
) -> Tensor:
    """The discounted sum of up to n rewards, and of the value after the last of them.

    Args:
        reward, valid: [batch, n]. The valid steps come first.
        terminated: [batch], whether the last valid step ended in a termination.
        value: [batch], the value of the state after the last valid step.
    """
    assert reward.shape == valid.shape and terminated.shape == value.shape == reward.shape[:1]
    discounts = gamma ** torch.arange(reward.shape[1] + 1, device=reward.device)
    later = value.masked_fill(terminated, 0) * discounts[valid.sum(1)]
    return torch.addmv(later, reward.where(valid, 0), discounts[:-1].to(reward.dtype))


def traced_target(
    reward: Tensor,
    valid: Tensor,
    terminated: Tensor,
    value: Tensor,
    gamma: float,
    between: tuple[Tensor, Tensor, Tensor],
) -> Tensor:
    """`n_step_target` for the greedy policy, from another's actions (arXiv:1606.02647, eq. 3).

    Args:
        between: three tensors [batch, n - 1], for the steps after the first: the best action's
            value, the taken action's shortfall from it, and the trace. At a trace of 0 the sum
            ends with the best value. At 1 it goes on, and the shortfall is added to the reward.
    """
    later = valid[:, 1:]
    best, shortfall = (part.where(later, 0) for part in between[:2])
    reach = pad(between[2].where(later, 1).cumprod(1), (1, 0), value=1)
    ended = (reach[:, :-1] - reach[:, 1:]) * best
    reward = reach * (reward + pad(shortfall, (1, 0))) + pad(ended, (1, 0))
    return n_step_target(reward, valid, terminated, reach[:, -1] * value, gamma)


def _td_errors(
    reward: Tensor, value: Tensor, terminated: Tensor, valid: Tensor, gamma: float
) -> tuple[Tensor, Tensor]:
    assert reward.shape == value.shape == terminated.shape == valid.shape
    goes_on = valid & ~terminated
    # Selecting, not multiplying: steps that hold no decision may hold anything.
    error = reward + gamma * torch.where(goes_on, successor(value), 0) - value
    return torch.where(valid, error, 0), gamma * goes_on


def successor(steps: Tensor) -> Tensor:
    return pad(steps[:, 1:], (0, 1))


def _sum_backwards(term: Tensor, factor: Tensor) -> Tensor:
    """total[t] = term[t] + factor[t] * total[t + 1], in steps that double their reach."""
    reach = 1
    while reach < term.shape[1]:
        term = term + factor * pad(term[:, reach:], (0, reach))
        factor = factor * pad(factor[:, reach:], (0, reach))
        reach *= 2
    return term
