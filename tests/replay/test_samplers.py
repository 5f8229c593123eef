import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from torchrl.data import LazyTensorStorage, PrioritizedSampler, ReplayBuffer

from voltrl.replay.samplers import SequenceSampler
from voltrl.settings import ReplaySettings

# Few changes in a large tree are summed node by node, and the rest level by level.
CASES = {
    "capacity": st.sampled_from([1, 2, 3, 64, 65, 1000, 5000]),
    "share": st.sampled_from([0.1, 0.7, 1]),
    "changes": st.lists(st.integers(1, 100), max_size=4),
    "seed": st.integers(0, 2**31),
}


def by_priority(capacity, beta):
    """Its floor is too small to change a priority."""
    settings = {"alpha": 1, "beta": beta, "min_priority": 1e-300, "warmup": 1}
    return SequenceSampler(ReplaySettings(capacity=capacity, **settings))


def filled(sampler, capacity, share, seed):
    generator = torch.Generator().manual_seed(seed)
    buffer = ReplayBuffer(storage=LazyTensorStorage(capacity), sampler=sampler, generator=generator)
    buffer.extend(torch.arange(max(1, int(capacity * share))))
    return buffer


def batches_of_places(stored, changes, random):
    """All of them, and then some, with repeats."""
    return [np.arange(stored), *(random.integers(stored, size=count) for count in changes)]


def draw(buffer):
    places, info = buffer.sample(256, return_info=True)
    return places.tolist(), (info["priority_weight"] / info["priority_weight"].max()).tolist()


@given(**CASES)
def test_draws_are_those_of_a_search_in_the_running_sums(capacity, share, changes, seed):
    buffer = filled(by_priority(capacity, 0.4), capacity, share, seed)
    random, twin = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    priorities = np.zeros(len(buffer))
    for places in batches_of_places(len(buffer), changes, random):
        # Whole numbers, whose sums are exact in any order.
        priorities[places] = random.integers(1, 1000, len(places))
        buffer.update_priority(torch.tensor(places), torch.tensor(priorities[places]).float())
        mass = torch.rand(256, generator=twin) * priorities.sum()
        expected = priorities.cumsum().searchsorted(mass.numpy())
        found, weights = draw(buffer)
        assert found == expected.tolist()
        drawn = priorities[expected]
        assert weights == pytest.approx((drawn.min() / drawn) ** 0.4, rel=1e-5)


@given(**CASES)
def test_it_rounds_as_torchrls_sampler_does(capacity, share, changes, seed):
    pytest.importorskip("torchrl._torchrl", exc_type=ImportError)
    samplers = by_priority(capacity, 0.6), PrioritizedSampler(capacity, 1, 0.6, eps=0)
    ours, theirs = (filled(sampler, capacity, share, seed) for sampler in samplers)
    random = np.random.default_rng(seed)
    for places in batches_of_places(len(ours), changes, random):
        priorities = torch.tensor(random.lognormal(0, 3, len(places))).float()
        for buffer in (ours, theirs):
            buffer.update_priority(torch.tensor(places), priorities)
        assert draw(ours) == draw(theirs)


def test_rounding_never_draws_an_empty_place(monkeypatch):
    # The total rounds up to 2**24 + 4, which leaves 4 to be found in an item of 3.
    buffer = filled(by_priority(4, 1), 4, 0.75, 0)
    buffer.update_priority(torch.arange(3), torch.tensor([2.0**23, 2**23, 3]))
    monkeypatch.setattr(torch, "rand", lambda size, generator: torch.ones(size))
    places, _ = buffer.sampler.sample(buffer.storage, 1)
    assert places.tolist() == [2]
