import pytest
import torch
from harness import fresh_policy, tiny
from tiny_games import RelaySettings

from voltrl.collectors.rollouts import RolloutCollector


@pytest.mark.parametrize("steps", [1, 5, 60])
def test_returns_are_summed_across_rollouts(steps):
    env = tiny("Counter")
    source = RolloutCollector(env, range(4), steps, fresh_policy(env))
    episodes = torch.cat([source.collect(0).episodes for _ in range(60 // steps)])
    length = episodes["length"]
    assert length.max() > 5
    assert 200 < length.sum() <= 240
    assert torch.equal(episodes["return"], length * (length + 1) / 2)


def test_the_return_is_averaged_over_the_agents_of_all_groups():
    episodes = (
        RolloutCollector(RelaySettings(), range(16), 6, fresh_policy(RelaySettings()))
        .collect(0)
        .episodes
    )
    assert len(episodes) == 32
    expected = (episodes["return/caller"] + 2 * episodes["return/answerers"]) / 3
    torch.testing.assert_close(episodes["return"], expected)
    assert torch.equal(episodes["all_right"] == 1, episodes["return"] == 1)
    assert 0 < episodes["all_right"].sum() < 32
