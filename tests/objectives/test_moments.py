from functools import reduce

import numpy as np
import torch
from hypothesis import given, strategies as st

from voltrl.objectives.moments import merge, moments_by, moments_of


@given(st.lists(st.integers(0, 30), min_size=1, max_size=6).filter(sum), st.floats(-1000, 1000))
def test_merged_moments_are_those_of_the_pooled_samples(sizes, offset):
    pooled = (np.random.default_rng(0).normal(size=(sum(sizes), 3)) + offset).astype(np.float32)
    merged = reduce(merge, map(moments_of, torch.from_numpy(pooled).split(sizes)))
    assert merged.samples == len(pooled)
    np.testing.assert_allclose(merged.mean, pooled.mean(0, np.float64), atol=1e-3)
    np.testing.assert_allclose(merged.variance, pooled.var(0, np.float64), atol=1e-3)


def test_moments_by_kind_by_hand():
    found = moments_by(torch.tensor([1.0, 10, 3, 30, 20]), torch.tensor([0, 2, 0, 2, 2]), 3)
    np.testing.assert_allclose(torch.stack(found), [[2, 0, 3], [2, 0, 20], [1, 0, 200 / 3]])
