import numpy as np
import pytest
import torch
import vmas
from gymnasium.spaces import Discrete
from harness import fresh_policy, parallel, play
from mpe2 import simple_spread_v3
from pettingzoo.classic.tictactoe import tictactoe

from voltrl.collectors.rollouts import RolloutCollector
from voltrl.envs.adapters.common import group_by_spaces
from voltrl.envs.detecting import as_env_settings
from voltrl.envs.making import make_env
from voltrl.settings import PettingZooSettings, PongDuelSettings, SetupError, VmasSettings


def test_a_pettingzoo_environment_is_passed_on_unchanged():
    actions = np.random.default_rng(0).integers(5, size=(30, 2, 3))
    ours = play(make_env(PettingZooSettings("mpe2.simple_spread_v3"), [5, 6]), actions)[1]
    env = simple_spread_v3.parallel_env()
    seen, _ = env.reset(seed=6)
    for step, moves in zip(ours, actions[:, 1], strict=True):
        assert np.array_equal(step["agents", "observation"], list(seen.values()))
        assert np.array_equal(step["state"], env.state())
        seen, *outcome, _ = env.step(dict(zip(env.agents, moves, strict=True)))
        after = step["next", "agents"]
        assert np.array_equal(after["observation"], list(seen.values()))
        for key, by_agent in zip(("reward", "terminated", "truncated"), outcome, strict=True):
            assert after[key].tolist() == pytest.approx(list(by_agent.values()))
        if not env.agents:
            seen, _ = env.reset()
    assert ours["next", "agents", "truncated"].all(1).nonzero().tolist() == [[24]]


def test_an_agent_that_joins_late_decides_only_from_then_on():
    env = parallel("Latecomer")
    rollout = RolloutCollector(env, [0], 6, fresh_policy(env)).collect(0)
    rows = rollout.groups["agents"].steps
    assert rows["observation"][0, rows["valid"][0], 0].tolist() == [0, 1, 2, 0, 1, 2]
    assert rows["observation"][1, rows["valid"][1], 0].tolist() == [1, 2, 1, 2]
    assert not rows["terminated"].any()
    assert rollout.episodes["return"].tolist() == [2.5, 2.5]


def test_a_group_that_joins_late_may_bring_masks():
    env = parallel("MaskedLatecomer")
    rows = RolloutCollector(env, [0], 30, fresh_policy(env)).collect(0).groups["b"].steps
    assert rows["raw_action"][rows["valid"]].flatten().tolist() == [2] * 20


def test_groups_are_named_after_their_agents_where_that_is_clear():
    small, large = (Discrete(2), Discrete(2)), (Discrete(2), Discrete(3))
    assert group_by_spaces({"x_0": small, "y_0": small}) == {"agents": ["x_0", "y_0"]}
    assert group_by_spaces({"x_0": small, "y1": large, "x_1": small}) == {
        "x": ["x_0", "x_1"],
        "y": ["y1"],
    }
    assert list(group_by_spaces({"x_0": small, "x_1": large})) == ["group_0", "group_1"]
    assert list(group_by_spaces({"state": small, 7: large})) == ["group_0", "group_1"]


def test_vmas_is_passed_on_unchanged_and_its_time_outs_are_truncations():
    actions = torch.rand(5, 2, 4, 2) * 2 - 1
    ours = play(make_env(VmasSettings("navigation", max_episode_steps=4), [7, 8]), actions)
    world = vmas.make_env("navigation", 2, seed=7)
    for step, moves in zip(ours.unbind(1)[:4], actions, strict=False):
        seen, rewards, _, _ = world.step(list(moves.unbind(1)))
        torch.testing.assert_close(step["next", "agents", "observation"], torch.stack(seen, 1))
        torch.testing.assert_close(step["next", "agents", "reward"], torch.stack(rewards, 1))
    assert ours["next", "agents", "truncated"].all(2).tolist() == [[0, 0, 0, 1, 0]] * 2
    assert not ours["next", "agents", "terminated"].any()


def test_vmas_is_not_given_a_time_limit_of_its_own():
    with pytest.raises(SetupError, match=r"env\.max_episode_steps=3"):
        VmasSettings("navigation", kwargs={"max_steps": 3})


def test_one_vmas_batch_does_not_reseed_another():
    def starts(interfere):
        env = make_env(VmasSettings("navigation", max_episode_steps=1), [7])
        if interfere:
            make_env(VmasSettings("navigation"), [9])
        return play(env, torch.zeros(3, 1, 4, 2))["agents", "observation"][0]

    alone = starts(interfere=False)
    assert torch.equal(alone, starts(interfere=True))
    assert not torch.equal(alone[1], alone[2])


def test_each_pong_player_sees_its_own_paddle_on_the_right():
    def moved(player):
        """How much each half of that player's view changes when it alone moves."""
        actions = np.zeros((2, 20, 1, 2), int)
        actions[1, -8:, 0, player] = 2
        still, moving = (
            play(make_env(PongDuelSettings(), [0]), each)[0, -1]["next", "agents", "observation"]
            for each in actions
        )
        return [bool(half.any()) for half in (still != moving)[player, -1].chunk(2, -1)]

    assert moved(0) == moved(1) == [False, True]


def test_a_point_can_end_both_players_episodes_and_the_score_can_be_cropped_off():
    moves = np.random.default_rng(0).integers(6, size=(150, 1, 2))
    plain, changed = (
        play(make_env(PongDuelSettings(crop=on, terminal_on_reward=on), [0]), moves)[0]["next"]
        for on in (False, True)
    )
    points = plain["agents", "reward"].any(1)
    assert points.sum() >= 2
    assert not plain["agents", "terminated"].any()
    assert changed["agents", "terminated"].equal(points[:, None].expand(-1, 2))
    assert not changed["done"].any()
    # The middle of a row is blank but for the ball, unless a digit or a wall lies there.
    for steps, blank in ((plain, False), (changed, True)):
        court = steps["agents", "observation"][30:, 0, -1, :, 15:-15].median(0).values
        assert (len(court.unique()) == 1) == blank


def test_refusing_to_serve_makes_a_long_game_but_no_score():
    last = play(make_env(PongDuelSettings(), [0]), np.zeros((300, 1, 2), int))[0, -1]
    assert not last["next", "done"]
    assert last["next", "metrics", "length_in_play"] < 100


@pytest.mark.slow
def test_a_game_of_pong_gives_each_player_a_trajectory_and_is_scored_by_its_length():
    env = PongDuelSettings(frame_size=42, frame_stack=1)
    policy = fresh_policy(env, encoder="mlp")
    rollout = RolloutCollector(env, [0], 2000, policy).collect(0)
    rows, length = rollout.groups["agents"].steps, int(rollout.episodes["length"][0])
    assert rows["terminated"][:, :length].nonzero().tolist() == [[0, length - 1], [1, length - 1]]
    first, second = rows["reward"][:, :length]
    assert torch.equal(first, -second)
    assert rollout.episodes[policy.env_spec.score][0] == length
    assert max((first > 0).sum(), (second > 0).sum()) >= 21


def test_a_turn_game_may_fill_one_array_for_every_agent():
    class Reusing(tictactoe.raw_env):
        def observe(self, agent):
            seen = super().observe(agent)
            self.kept = getattr(self, "kept", seen)
            for key, array in seen.items():
                self.kept[key][:] = array
            return self.kept

    moves = np.array([0, 3, 1, 4]).repeat(2).reshape(4, 1, 2)
    reused, copied = (
        play(make_env(as_env_settings(kind), [0]), moves)["agents", "observation"]
        for kind in (Reusing, tictactoe.raw_env)
    )
    assert (reused == copied).all()
