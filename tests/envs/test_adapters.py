import gymnasium
import numpy as np
import pytest
import torch
from ale_py.vector_env import AtariVectorEnv
from harness import fresh_policy, parallel, play, tiny

from voltrl.collectors.rollouts import RolloutCollector
from voltrl.envs.making import make_env
from voltrl.settings import (
    AtariSettings,
    EnvPoolSettings,
    GymSettings,
    PettingZooSettings,
    SetupError,
    VmasSettings,
)


def test_a_gymnasium_environment_is_passed_on_unchanged():
    actions = np.random.default_rng(0).integers(2, size=(80, 2, 1))
    ours = play(make_env(GymSettings("CartPole-v1", max_episode_steps=18), [5, 6]), actions)[1]
    env = gymnasium.make("CartPole-v1", max_episode_steps=18)
    observation, _ = env.reset(seed=6)
    for step, action in zip(ours, actions[:, 1, 0], strict=True):
        assert step["agents", "observation"][0].tolist() == observation.tolist()
        observation, *outcome, _ = env.step(action)
        after = step["next", "agents"][0]
        assert after["observation"].tolist() == observation.tolist()
        assert [after[key] for key in ("reward", "terminated", "truncated")] == outcome
        if step["next", "done"]:
            observation, _ = env.reset()
    assert ours["next", "agents", "terminated"].any()
    assert ours["next", "agents", "truncated"].any()


def test_a_cropped_atari_frame_is_those_lines_of_the_screen():
    def frames(**settings):
        env = make_env(AtariSettings("pong", **settings), [0])
        return play(env, np.zeros((100, 1, 1), int))[0]["agents", "observation"][:, 0, -1]

    whole, court = frames(frame_size=210), frames(frame_size=160, crop_top=34, crop_bottom=16)
    assert court.shape == (100, 160, 160)
    # Widths differ, so lines are compared by their brightness.
    assert torch.allclose(court.float().mean(-1), whole[:, 34:194].float().mean(-1), atol=0.5)


@pytest.mark.slow
def test_atari_shows_the_last_frame_and_the_games_own_points():
    actions = np.random.default_rng(0).integers(6, size=(900, 2, 1))
    settings = AtariSettings("space_invaders", terminal_on_life_loss=True)
    ours = play(make_env(settings, [3, 4]), actions)
    reference = AtariVectorEnv(
        "space_invaders", 2, autoreset_mode="SameStep", reward_clipping=False
    )
    frames, _ = reference.reset(seed=np.array([3, 4]))
    for step, action in zip(ours.unbind(1), actions, strict=True):
        shown = step["agents", "observation"][:, 0].numpy()
        for stack, expected in zip(shown, frames, strict=True):
            real = expected[expected.any((1, 2))]
            assert np.array_equal(stack, np.concatenate([real[:1]] * (4 - len(real)) + [real]))
        frames, reward, over, _, info = reference.step(action[:, 0])
        assert np.array_equal(step["next", "agents", "reward"][:, 0], reward)
        assert np.array_equal(step["next", "done"], over)
        if over.any():
            assert np.array_equal(
                step["next", "agents", "observation"][over, 0], info["final_obs"][over]
            )
    assert ours["next", "agents", "reward"].max() > 1
    first_game = ours[0, : ours["next", "done"][0].nonzero()[0, 0] + 1]
    assert first_game["next", "agents", "terminated"].sum() == 3


def test_a_point_can_end_the_return_without_ending_the_game():
    env = make_env(AtariSettings("pong", terminal_on_reward=True), [3])
    after = play(env, np.zeros((200, 1, 1), int))["next"]
    assert after["agents", "terminated"].sum() > 2
    assert after["agents", "terminated"].equal(after["agents", "reward"] != 0)
    assert not after["done"].any()


def test_sticky_actions_change_the_game():
    actions = np.random.default_rng(0).integers(6, size=(60, 1, 1))
    plain, again, sticky = (
        play(make_env(AtariSettings("pong", sticky_actions=chance), [0]), actions)[
            "agents", "observation"
        ]
        for chance in (0, 0, 0.25)
    )
    assert torch.equal(plain, again)
    assert not torch.equal(plain, sticky)


def test_the_contracts_time_limit_truncates():
    env = make_env(AtariSettings("pong", max_episode_steps=3), [0])
    steps = play(env, np.zeros((7, 1, 1), int))[0]
    assert steps["next", "agents", "truncated"][:, 0].tolist() == [0, 0, 1, 0, 0, 1, 0]
    assert steps["agents", "reset_rnn"][:, 0].tolist() == [1, 0, 0, 1, 0, 0, 1]
    assert not steps["next", "terminated"].any()


def test_envpool_records_no_reset_as_a_transition():
    env = EnvPoolSettings("CartPole-v1", max_episode_steps=15)
    rollout = RolloutCollector(env, range(6), 100, fresh_policy(env)).collect(0)
    rows = rollout.groups["agents"].steps
    assert rows["reward"][rows["valid"]].tolist() == [1] * 600
    assert rollout.episodes["length"].max() == 15 > rollout.episodes["length"].min()
    slot, at = (rows["valid"] & ~rows["terminated"]).nonzero(as_tuple=True)
    before, after = rows["observation"][slot, at], rows["observation"][slot, at + 1]
    # The cart moves by its speed times the tick of 0.02 s.
    torch.testing.assert_close(after[:, 0], before[:, 0] + 0.02 * before[:, 1])


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        (tiny("EitherOr"), "OneOf.*TransformObservation"),
        (tiny("Wordy"), "Text.*TransformAction"),
        (tiny("BadMask", mask=[0, 0]), "allows nothing"),
        (tiny("BadMask", mask=[1, 1, 1]), "3 entries. Give 2"),
        (tiny("Counter", size=3), "unexpected keyword argument 'size'"),
        (GymSettings("CartPol-v1"), "Did you mean.*CartPole"),
        (GymSettings("no_such_module:Env-v0"), "No module named 'no_such_module'"),
        (AtariSettings("Breakout"), "Did you mean breakout"),
        (AtariSettings("combat"), "not the ROM of a one-player game"),
        (tiny("LateMask"), "only at times"),
        (EnvPoolSettings("Pongg-v5"), "Did you mean Pong-v5"),
        (EnvPoolSettings("Pong-v5", kwargs={"size": 3}), "size"),
        (PettingZooSettings("mpe2.simple_spread_v9"), "Did you mean mpe2.simple_spread_v"),
        (PettingZooSettings("no_such_module"), "No module named 'no_such_module'"),
        (PettingZooSettings("json"), "has no parallel_env"),
        (PettingZooSettings("builtins:object"), "has no possible_agents"),
        (parallel("Leaver", size=3), "takes no arguments. Set its arguments as"),
        (parallel("Misshapen"), r"shape \(3,\) for the space Box"),
        (PettingZooSettings("pettingzoo.sisl.pursuit_v0"), "pursuit_v0 is now deprecated"),
        (VmasSettings("navigatio"), "Did you mean navigation"),
    ],
)
def test_an_unusable_environment_is_explained(settings, advice):
    with pytest.raises(SetupError, match=advice):
        make_env(settings, [0]).rollout(2)
