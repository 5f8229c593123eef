"""TorchRL's own checks, rollouts and collector, on every adapter and task."""

from contextlib import closing

import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from harness import tiny
from tiny_envs import ACTION_SPACES
from tiny_games import RelaySettings
from tiny_users import Cue
from torchrl.collectors import Collector
from torchrl.envs import RewardSum, TransformedEnv
from torchrl.envs.utils import check_env_specs

from voltrl import settings as envs
from voltrl.envs.detecting import as_env_settings
from voltrl.envs.making import make_env
from voltrl.settings import GymSettings, SetupError


def same_step(num_envs):
    return SyncVectorEnv([Cue] * num_envs, autoreset_mode=AutoresetMode.SAME_STEP)


def next_step(num_envs):
    return RecordEpisodeStatistics(SyncVectorEnv([Cue] * num_envs))


SHORT = {"max_episode_steps": 5}
QUICK = {
    "cartpole": GymSettings("CartPole-v1", **SHORT),
    "taxi": GymSettings("Taxi-v4", **SHORT),
    "blackjack": GymSettings("Blackjack-v1"),
    "same step": as_env_settings(same_step),
    "next step": as_env_settings(next_step),
    "tensors": GymSettings("tiny_tensors:Pointing", kwargs={"discrete": True, "masked": True}),
    "torchrl": envs.TorchRLSettings("torchrl.envs:PendulumEnv", **SHORT),
    "maze": envs.MazeSettings(**SHORT),
    "rice": envs.RiceSettings(num_regions=2, negotiation=True, **SHORT),
}
SLOW = {
    "mujoco": envs.MujocoSettings("Hopper-v5", **SHORT),
    "atari": envs.AtariSettings("pong", **SHORT),
    "envpool": envs.EnvPoolSettings("Pendulum-v1", **SHORT),
    "parallel": envs.PettingZooSettings("mpe2.simple_speaker_listener_v4", **SHORT),
    "turns": envs.PettingZooSettings("pettingzoo.classic.tictactoe_v3"),
    "vmas": envs.VmasSettings("simple_tag", continuous_actions=False, **SHORT),
    "duel": envs.PongDuelSettings(**SHORT),
    "driving": envs.DrivingSettings(max_vehicles=3, **SHORT),
    "bridge": envs.BridgeSettings(duplicate=False),
}


def as_our_collector_steps(env, actions):
    view, steps = env.reset().to_dict(), []
    for action in actions.unbind(1):
        step = view | {name: view[name] | own for name, own in action.to_dict().items()}
        after, view = env.step_and_restart(step)
        steps.append(env.as_tensordict(step | {"next": after}))
    return torch.stack(steps, 1)


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW)])
def test_torchrls_collector_gets_the_same_steps_as_ours(name):
    with closing(make_env((QUICK | SLOW)[name], [1, 2])) as env:
        # The wrapper makes the collector use TorchRL's own ways of stepping and resetting.
        collector = Collector(
            TransformedEnv(env), env.rand_action, frames_per_batch=32, total_frames=32
        )
        collector.set_seed(3)
        collector.reset()
        theirs = next(iter(collector)).exclude("collector")
        assert theirs["next", "done"].any()
    with closing(make_env((QUICK | SLOW)[name], [7, 8])) as env:
        env.set_seed(3)
        ours = as_our_collector_steps(env, theirs.select(*env.action_keys))
        check_env_specs(env)
        assert env.rollout(40, break_when_all_done=True)["next", "done"][:, -1].all()
    torch.testing.assert_close(theirs.to_dict(), ours.to_dict(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "settings",
    [*(tiny("Aim", space=name) for name in ACTION_SPACES), RelaySettings()],
    ids=[*ACTION_SPACES, "relay"],
)
def test_every_action_space_keeps_torchrls_specs(settings):
    env = make_env(settings, [1, 2])
    check_env_specs(env)
    assert env.rollout(5, break_when_any_done=False).isfinite().all()


def test_random_actions_cover_all_that_the_mask_allows_and_nothing_else():
    env = make_env(GymSettings("Taxi-v4"), range(4))
    view = env.reset()
    drawn = torch.stack([env.rand_action(view)["agents", "action"] for _ in range(100)])
    assert torch.nn.functional.one_hot(drawn, 6).any(0).equal(view["agents", "action_mask"])


def test_a_collector_that_is_reset_leaves_the_simulation_as_it_was():
    env = make_env(envs.MazeSettings(max_episode_steps=3), [1, 2])
    collector = Collector(env, frames_per_batch=8, total_frames=16)
    for batch in collector:
        assert batch["agents", "reset_rnn"][..., 0].tolist() == [[1, 0, 0, 1]] * 2
        assert not batch["done"].any()
        collector.reset()


def test_transforms_apply():
    env = make_env(GymSettings("CartPole-v1", max_episode_steps=3), [1, 2])
    summed = TransformedEnv(env, RewardSum([("agents", "reward")], reset_keys=["_reset"]))
    steps = summed.rollout(5, break_when_any_done=False)
    assert steps["next", "agents", "episode_reward"][0, :, 0].tolist() == [1, 2, 3, 1, 2]


def test_a_seed_that_would_be_ignored_is_refused():
    with pytest.raises(SetupError, match="Give it a reseed method"):
        make_env(RelaySettings(), [1]).set_seed(0)
