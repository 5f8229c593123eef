import sys

import pytest
import tiny_robots
import torch
from harness import logged, play, refusal, train
from tiny_robots import EVENTS, Cfg, DirectRLEnv, ManagerBasedRlEnv, ManiSkillVectorEnv, Reach

import voltrl
from voltrl.envs.making import make_env
from voltrl.settings import IsaacLabSettings, MjlabSettings

BRIEF = ("algo=ppo", "env.num_envs=4", "rollout.steps=16", "total_steps=128", "eval.every_steps=64")
KINDS = {"mjlab": MjlabSettings(id="Push"), "isaaclab": IsaacLabSettings(id="Isaac-Push")}


@pytest.fixture(autouse=True)
def _libraries(monkeypatch):
    tiny_robots.install(monkeypatch)


def test_under_maniskills_rules_the_policy_does_not_stop_short_of_success(monkeypatch):
    monkeypatch.delitem(sys.modules, "isaaclab")
    own = {"env.num_envs": 16, "rollout.steps": 16, "algo.optimizer": "adam", "workers": 0}
    run = voltrl.train(
        lambda num_envs: ManiSkillVectorEnv(Reach(num_envs)), "ppo", 6000, settings=own
    )
    found = voltrl.evaluate(run, episodes=4)
    assert (found["info/success"], found["return_mean"]) == (1, 8)
    # A batch of one would have put the real one on the CPU.
    assert min(size for _, size, _ in EVENTS) == 2


def test_maniskill_is_made_once_for_the_learners_device(capsys):
    words = ("env=maniskill", "env.id=Reach-v1", *BRIEF)
    assert "env.num_envs=1" in refusal(capsys, "train", *words)
    assert logged(train(*words, "env.num_envs=1"), "eval/length")[-1][1] == 8
    assert EVENTS == [("made", 1, "physx_cpu")]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_finite", [False, True])
def test_a_time_out_keeps_its_last_observation_unless_the_horizon_is_finite(kind, is_finite):
    own = {"is_finite_horizon": is_finite, "rewards.push.weight": 2.5}
    settings = type(KINDS[kind])(id=KINDS[kind].id, kwargs=own, single_instance=False)
    after = play(make_env(settings, [0, 1]), torch.ones(4, 2, 1, 1))["next", "agents"][0, :, 0]
    assert next(iter(after["observation"].values()))[:, 0].tolist() == [1, 2, 3, 1]
    assert after["reward"].tolist() == [2.5] * 4
    ending, other = ("terminated", "truncated") if is_finite else ("truncated", "terminated")
    assert after[ending].tolist() == [False, False, True, False]
    assert not (after[other] | after["blind"] & after[ending]).any()


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_makes_one_instance_and_logs_the_reward_terms(kind):
    run = train(f"env={kind}", f"env.id={KINDS[kind].id}", *BRIEF)
    assert [("launched", "cpu")] * (kind == "isaaclab") + [("made", 4)] == EVENTS
    # The term is the mean length of the episodes that have just ended.
    lengths = [value for _, value in logged(run, "train/length")]
    terms = [value for _, value in logged(run, "train/info/log/Episode_Reward/push")]
    assert terms[0] == pytest.approx(lengths[0])
    assert logged(run, "eval/info/log/resets")[-1][1] == 7


@pytest.mark.parametrize("make", [lambda: DirectRLEnv(Cfg()), lambda num_envs: DirectRLEnv(Cfg())])
def test_a_function_for_isaac_lab_is_called_once(make):
    voltrl.train(make, total_steps=64, settings={"rollout.steps": 16, "env.num_envs": 4})
    assert EVENTS == [("made", 4)]


def test_a_function_for_mjlab_is_taken_as_it_is():
    run = voltrl.train(lambda: ManagerBasedRlEnv(Cfg(), "cpu"), total_steps=64)
    assert run.policy.env_spec.state.keys() == {"critic"}


def test_sac_needs_only_a_bound(capsys):
    words = ("env=mjlab", "env.id=Push", *BRIEF, "algo=sac", "replay.warmup=32")
    assert "env.action_bound" in refusal(capsys, "train", *words)
    policy = voltrl.load(train(*words, "env.action_bound=2"))
    assert policy.env_spec.groups["agents"].action.high.tolist() == [2]


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("env.id=Posh", "Did you mean Push?"),
        ("env.kwargs.rewards.posh.weight=1", "Did you mean push?"),
        ("env.kwargs.rewards.push.func=os:getcwd", "takes only numbers"),
        ("env.max_episode_steps=5", "episode_length_s"),
    ],
)
def test_a_wrong_setting_is_refused(word, cause, capsys):
    assert cause in refusal(capsys, "train", "env=mjlab", "env.id=Push", *BRIEF, word)
