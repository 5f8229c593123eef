import torch
from hypothesis import given, strategies as st
from torchrl.objectives.value.functional import (
    generalized_advantage_estimate,
    vtrace_advantage_estimate,
)

from voltrl.objectives.advantages import gae, vtrace

NAN = float("nan")


def row(*values):
    return torch.tensor([values])


def test_a_time_limit_bootstraps_and_a_termination_does_not():
    # Two decisions, the observation at a time limit, a terminated decision, then padding.
    reward, value = row(1.0, 2, NAN, 3, NAN), row(1.0, 2, 10, 4, NAN)
    terminated = row(False, False, False, True, False)
    valid = row(True, True, False, True, False)
    advantage, target = gae(reward, value, terminated, valid, gamma=0.5, decay=0.5)
    # Errors: 1 + 1 - 1 = 1, 2 + 5 - 2 = 5, and 3 - 4 = -1.
    assert advantage.tolist() == [[1 + 0.25 * 5, 5, 0, -1, 0]]
    assert target[valid].tolist() == [3.25, 7, 3]


def test_vtrace_caps_the_ratio_and_shortens_the_trace():
    reward, value, valid = row(1.0, 2, 0), row(1.0, 2, 10), row(True, True, False)
    advantage, target = vtrace(reward, value, valid & False, valid, row(3.0, 0.5, NAN), 0.5, 1)
    # v1 = 2 + 0.5 * 5, and v0 = 1 + 1 * (1 + 0.5 * 2.5).
    assert target[valid].tolist() == [3.25, 4.5]
    assert advantage[valid].tolist() == [1 + 0.5 * 4.5 - 1, 5]


def random_sequences(seed, length):
    torch.manual_seed(seed)
    reward, value = torch.randn(2, 3, length + 1)
    valid = (torch.arange(length + 1) < length).expand(3, -1)
    ours = (reward, value, torch.rand(3, length + 1) < 0.2, valid)
    ends = ours[2][:, :-1, None]
    return ours, (value[:, :-1, None], value[:, 1:, None], reward[:, :-1, None], ends, ends)


@given(st.integers(0, 999), st.integers(1, 40), st.floats(0, 1), st.floats(0, 1))
def test_gae_agrees_with_torchrl_and_with_vtrace_on_fresh_samples(seed, length, gamma, decay):
    ours, theirs = random_sequences(seed, length)
    expected = generalized_advantage_estimate(gamma, decay, *theirs)
    fresh = torch.ones_like(ours[0])
    for found in (gae(*ours, gamma, decay), vtrace(*ours, fresh, gamma, decay)):
        for part, reference in zip(found, expected, strict=True):
            torch.testing.assert_close(part[:, :-1], reference[..., 0], atol=1e-4, rtol=1e-4)


@given(st.integers(0, 999), st.integers(1, 40))
def test_vtrace_targets_agree_with_torchrl(seed, length):
    ours, theirs = random_sequences(seed, length)
    log_ratio = torch.randn(3, length + 1)
    log_pi = log_ratio[:, :-1, None]
    _, expected = vtrace_advantage_estimate(0.9, log_pi, torch.zeros_like(log_pi), *theirs)
    _, target = vtrace(*ours, log_ratio.exp(), 0.9, 1)
    torch.testing.assert_close(target[:, :-1], expected[..., 0], atol=1e-4, rtol=1e-4)
