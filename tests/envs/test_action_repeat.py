"""`env.action_repeat`, and DeepMind Control."""

from typing import ClassVar

import envpool
import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import SyncVectorEnv
from harness import fit, logged, parallel, play, summary, tiny, train
from hypothesis import given, strategies as st
from torchrl.collectors import Collector
from torchrl.envs.utils import check_env_specs

from voltrl.collectors.monitor import EpisodeStats
from voltrl.envs.making import make_env
from voltrl.settings import DMCSettings, EnvPoolSettings, GymSettings, SetupError


class Ticks(gymnasium.Env):
    """Shows its step, and pays that times the action. Its seed says how long episodes last."""

    observation_space, action_space = Box(0, 99, (1,)), Discrete(3)
    calls: ClassVar[list] = []

    def reset(self, *, seed=None, options=None):
        self.length, self.t = self.length if seed is None else seed % 7 + 1, 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.t < self.length
        self.t += 1
        self.calls.append(action)
        ended, shown = self.t == self.length, np.full(1, self.t, np.float32)
        return shown, float(self.t * action), ended, False, {"length": self.length, "one": 1}


gymnasium.register("Ticks-v0", Ticks)


def vector_of_ticks(num_envs):
    return SyncVectorEnv([Ticks] * num_envs)


def by_hand(length, repeat, limit, actions):
    """Each decision's last observation, reward, steps and ending."""
    t = 0
    for action in actions:
        first, t = t, min(t + repeat, length, limit)
        ending = "terminated" if t == length else "truncated" if t == limit else None
        yield t, action * sum(range(first + 1, t + 1)), t - first, ending
        t *= not ending


@pytest.mark.parametrize("name", ["Ticks-v0", f"{__name__}:vector_of_ticks"])
@given(st.integers(2, 5), st.integers(1, 8), st.integers(0, 6))
def test_each_copy_holds_its_action_until_its_own_episode_ends(name, repeat, limit, seed):
    options = {"action_repeat": repeat, "max_episode_steps": limit, "info_sums": ["one"]}
    env = make_env(GymSettings(name, 3, **options), [seed, seed + 1, seed + 2])
    lengths = [each.unwrapped.length for each in env.simulators()]
    actions = np.random.default_rng(seed).integers(3, size=(9, 3, 1))
    steps = play(env, actions)
    after = steps["next", "agents"][..., 0]
    for n, length in enumerate(lengths):
        shown, rewards, repeats, endings = zip(
            *by_hand(length, repeat, limit, actions[:, n, 0]), strict=True
        )
        assert after["observation"][n, :, 0].tolist() == list(shown)
        assert after["reward"][n].tolist() == list(rewards)
        assert steps["next", "repeats"][n].tolist() == list(repeats)
        assert after["terminated"][n].tolist() == [x == "terminated" for x in endings]
        assert steps["next", "done"][n].tolist() == [x is not None for x in endings]
        starts = [0, *(t * (not x) for t, x in zip(shown, endings, strict=True))]
        assert steps["agents", "observation"][n, :, 0, 0].tolist() == starts[:-1]
    sources, episodes = EpisodeStats(env.env_spec, env.info_stats).add(steps)
    assert episodes["info/length"].tolist() == [lengths[n] for n in sources]
    lasted = [min(lengths[n], limit) for n in sources]
    assert episodes["length"].tolist() == episodes["info/one"].tolist() == lasted


def test_a_budget_counts_the_environments_own_steps():
    Ticks.calls.clear()
    run = train(
        *("algo=ppo", "env=gym", "env.id=Ticks-v0", "env.action_repeat=3", "workers=0"),
        *("rollout.steps=8", "total_steps=400", "eval.episodes=1", "checkpoint.keep_best=0"),
        "eval.surveys=false",
    )
    evaluated = int(logged(run, "eval/length")[-1][1])
    # The evaluation goes on to the end of a stretch of 16 decisions.
    assert evaluated <= len(Ticks.calls) - summary(run)["env_steps"] <= 16 * 3


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (tiny("OneLegal"), "action masks"),
        (parallel("Savable"), "several agents"),
        (GymSettings("tiny_tensors:Lab"), "cannot wait"),
    ],
)
def test_what_cannot_hold_an_action_is_refused(env, cause):
    env.action_repeat = 2
    with pytest.raises(SetupError, match=cause):
        make_env(env, [0, 1])


def test_a_pool_that_cannot_rest_gives_whole_episodes():
    env = make_env(EnvPoolSettings("CartPole-v1", action_repeat=4), range(5))
    _, episodes = EpisodeStats(env.env_spec).add(play(env, np.ones((12, 5, 1), int)))
    # Pushed one way, the pole falls within 8 to 11 steps, each of which pays 1.
    assert len(episodes) >= 20 and episodes["return"].equal(episodes["length"])
    assert set(episodes["length"].tolist()) <= {8, 9, 10, 11}


def test_a_collector_of_the_users_counts_the_steps_too():
    def collector(env, policy):
        return Collector(env, policy, frames_per_batch=8)

    run = fit(
        EnvPoolSettings("Pendulum-v1", 2, action_repeat=2),
        1,
        steps=4,
        data={"collector": collector},
    )
    assert run.model.progress.env_steps == 16


def test_deepmind_control_is_envpools_task_with_each_action_taken_twice():
    env = make_env(DMCSettings("ball_in_cup-catch", max_episode_steps=7), [3, 4])
    actions = np.random.default_rng(0).uniform(-1, 1, (4, 2, 1, 2))
    steps = play(env, actions)
    pool = envpool.make_gymnasium("BallInCupCatch-v1", num_envs=2, seed=[3, 4])
    pool.reset()
    for action in actions.repeat(2, 0)[:7]:
        seen, *_ = pool.step(action[:, 0])
    last = steps["next", "agents"][:, -1, 0]
    wanted = np.hstack([seen["position"], seen["velocity"]])
    np.testing.assert_allclose(last["observation"], wanted, rtol=1e-6)
    assert last["truncated"].all() and not last["terminated"].any()
    assert steps["next", "repeats"][0].tolist() == [2, 2, 2, 1]
    check_env_specs(env)
    with pytest.raises(SetupError, match="DOMAIN-TASK"):
        make_env(DMCSettings("Pong-v5"), [0])
