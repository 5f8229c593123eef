import pytest
import torch
from gymnasium.spaces import Discrete
from tensordict import TensorDict

from voltrl import AgentGroup
from voltrl.collectors.trajectories import Trajectories
from voltrl.replay.sequences import SequenceBuffer
from voltrl.settings import ReplaySettings


def buffer(capacity=3, **settings):
    settings = {"alpha": 0.5, "beta": 0.5, "min_priority": 1, "batch_size": 20_000, **settings}
    group = AgentGroup(Discrete(2), Discrete(2))
    return SequenceBuffer(ReplaySettings(capacity=capacity, warmup=1, **settings), group, seed=0)


def named(names):
    flags = {"valid": names >= 0, "filled": names >= 0, "terminated": names < 0}
    return {"name": names, "observation": names, **flags}


def add(to, priorities):
    """One sequence per entry, whose every row holds its key."""
    names = torch.tensor(list(priorities))[:, None].repeat(1, 2)
    to.add(
        Trajectories(TensorDict(named(names), names.shape)),
        torch.tensor(list(priorities.values())).float(),
    )
    return to


def odds_and_weights(source):
    draw = source.sample()
    names = draw.items.steps["name"][:, 0]
    odds = {name: float((names == name).float().mean()) for name in names.unique().tolist()}
    return odds, {name: float(draw.weights[names == name].unique()) for name in odds}


def restored(source):
    torch.save(source.state_dict(), "buffer.pt")
    copy = buffer()
    copy.load_state_dict(torch.load("buffer.pt", weights_only=True))
    return copy


@pytest.mark.parametrize("restore", [False, True])
def test_odds_and_weights_are_those_worked_by_hand(restore):
    # With the floor of 1, the square roots of the priorities are 1, 4 and 9.
    source = add(buffer(), {10: 0, 11: 15, 12: 80})
    odds, weights = odds_and_weights(restored(source) if restore else source)
    assert odds == pytest.approx({10: 1 / 14, 11: 4 / 14, 12: 9 / 14}, abs=0.01)
    assert weights == pytest.approx({10: 1, 11: 1 / 2, 12: 1 / 3})


def test_a_new_priority_takes_effect():
    source = add(buffer(), {10: 0, 11: 15})
    source.update_priority(torch.tensor([1]), torch.tensor([0.0]))
    odds, weights = odds_and_weights(restored(source))
    assert (odds, weights) == (pytest.approx({10: 0.5, 11: 0.5}, abs=0.01), {10: 1, 11: 1})


def test_one_tiny_priority_does_not_shrink_the_weights_of_the_rest():
    source = add(buffer(min_priority=1e-12, batch_size=8), {10: 0, 11: 1, 12: 1})
    assert source.sample().weights.tolist() == [1] * 8


def test_the_oldest_go_first_also_after_restores():
    source = add(add(buffer(), {10: 1, 11: 1}), {12: 1, 13: 1})
    copy = restored(restored(source))
    for each in (source, copy):
        assert set(odds_and_weights(add(each, {14: 3}))[0]) == {12, 13, 14}
    assert torch.equal(source.sample().indices, copy.sample().indices)
    assert set(odds_and_weights(add(source, dict.fromkeys(range(7), 1)))[0]) == {4, 5, 6}


def test_a_file_of_format_1_draws_what_it_drew_under_torchrls_sampler():
    names = torch.tensor([[13, 13], [11, 11], [12, 12]])
    source = buffer(batch_size=12)
    source.load_state_dict(
        {
            "random": torch.Generator().manual_seed(5).get_state(),
            "added": 4,
            "rows": named(names),
            "priorities": torch.tensor([8.0, 15, 24]),
        }
    )
    drawn = add(source, {14: 3}).sample().items.steps["name"][:, 0]
    assert drawn.tolist() == [12, 13, 12, 12, 12, 13, 13, 12, 13, 12, 12, 12]
