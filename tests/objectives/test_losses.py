import math

import pytest
import torch
from torch import tensor

from voltrl.objectives import losses


def test_the_clip_removes_gains_and_never_losses():
    log_ratio = tensor([1.5, 1.5, 0.5, 0.5]).log().requires_grad_()
    loss = losses.clipped_policy_loss(log_ratio, tensor([2.0, -2, 2, -2]), clip=0.2)
    assert loss.tolist() == pytest.approx([-2.4, 3, -1, 1.6])
    loss.sum().backward()
    assert log_ratio.grad.tolist() == pytest.approx([0, 3, -1, 0])


@pytest.mark.parametrize(("clip", "expected"), [(None, [0.125, 1.125]), (0.2, [0.32, 1.125])])
def test_the_value_clip_takes_the_worse_error(clip, expected):
    loss = losses.value_loss(tensor([0.5, -0.5]), torch.zeros(2), torch.ones(2), clip)
    assert loss.tolist() == pytest.approx(expected)


def test_hubers_loss_is_square_for_small_errors_and_straight_for_large_ones():
    value, target = tensor([0.5, 0.5, 0]), tensor([1.0, 30, -12])
    loss = losses.value_loss(value, torch.zeros(3), target, clip=0.2, huber_delta=10)
    assert loss.tolist() == pytest.approx([0.32, 10 * (29.8 - 5), 10 * (12 - 5)])


def test_the_kl_estimate_averages_to_the_true_divergence():
    old, new = tensor([0.2, 0.8]), tensor([0.5, 0.5])
    estimate = (old * losses.approximate_kl((new / old).log())).sum()
    assert estimate == pytest.approx(0.2 * math.log(0.4) + 0.8 * math.log(1.6))


def test_explained_variance():
    target = tensor([1.0, 2, 3])
    assert losses.explained_variance(target / 2, target) == pytest.approx(0.75)
    assert losses.explained_variance(torch.zeros(3), target) == 0
    assert losses.explained_variance(target, torch.ones(3)).isnan()
