import pytest
import torch
from torch import cosine_similarity

from voltrl.algorithms.es import search

SIZE, PROBES, SIGMA = 20, 20_000, 0.02


def test_shaping_by_hand():
    scores = torch.tensor([5.0, 1, 5, 9])
    assert search.standardized(scores).tolist() == pytest.approx([0, -(2**0.5), 0, 2**0.5])
    assert search.ranks(scores).tolist() == [1.5, 0, 1.5, 3]
    assert search.best(torch.tensor([4, 4, 0, 9, 5, 1]), 2, together=2).tolist() == [2, 3, 4, 5]


def test_scores_that_differ_by_rounding_are_equal():
    scores = torch.tensor([0.1 + 0.2, 0.3, 0.3], dtype=torch.float64)
    assert not search.standardized(scores).any()


def test_on_a_linear_objective_fresh_probes_give_its_gradient_over_the_size():
    slope, offsets = torch.randn(SIZE), SIGMA * torch.randn(PROBES, SIZE)
    estimate = search.delayed_sum(offsets @ slope, offsets) / PROBES
    assert (estimate * SIZE - slope).norm() < 0.06 * slope.norm()


@pytest.mark.parametrize(("age", "alignment"), [(1, 0.95), (3, 0.5), (10, 0.1)])
def test_with_half_the_probes_old_the_estimate_still_points_uphill(age, alignment):
    for _ in range(10):
        slope, heading = torch.randn(2, SIZE)
        # The weights have gone straight on since, in DSGD's shortest steps at the defaults.
        offsets = SIGMA * torch.randn(PROBES, SIZE)
        offsets[::2] -= age * 0.115 * SIGMA * SIZE**0.5 * heading / heading.norm()
        estimate = search.delayed_sum(search.standardized(offsets @ slope), offsets)
        assert cosine_similarity(estimate, slope, 0) > alignment


def test_distances_by_hand():
    ours = torch.tensor([[[1.0, 0], [0.5, 0.5]]])
    theirs = torch.tensor([[[0.0, 1], [0.5, 0.5]], [[1, 0], [0.5, 2.5]]])
    assert search.distances(ours, theirs, 1).tolist() == [[1, 1]]
    assert search.distances(ours, theirs, 2)[0].tolist() == pytest.approx([1, 2])
