import sys
from types import SimpleNamespace

import pytest
import tiny_robots
import torch
from harness import logged, play, refusal, train
from tiny_robots import EVENTS, Cfg, DirectRLEnv, ManagerBasedRlEnv, ManiSkillVectorEnv, Reach

import voltrl
from voltrl.envs.adapters import robots
from voltrl.envs.making import make_env
from voltrl.settings import IsaacLabSettings, MjlabSettings, SetupError
from voltrl.utils.exiting import CLOSED_LAST

BRIEF = ("algo=ppo", "env.num_envs=4", "rollout.steps=16", "total_steps=128", "eval.every_steps=64")
KINDS = {"mjlab": MjlabSettings(id="Push"), "isaaclab": IsaacLabSettings(id="Isaac-Push")}


@pytest.fixture(autouse=True)
def _libraries(monkeypatch):
    tiny_robots.install(monkeypatch)
    with CLOSED_LAST:
        yield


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
    around = [("launched", "cpu"), ("made", 4), ("ended the process", 0)]
    assert (around if kind == "isaaclab" else [("made", 4)]) == EVENTS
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


def test_isaac_sim_is_told_that_a_command_has_failed(capsys):
    refusal(capsys, "train", "env=isaaclab", "env.id=Isaac-Push", *BRIEF, "algo=dqn")
    assert EVENTS[-1] == ("ended the process", 2)


def test_a_trained_policy_is_evaluated_on_the_gpu_if_there_is_one(monkeypatch):
    run = train("env=maniskill", "env.id=Reach-v1", *BRIEF, "env.num_envs=1")
    cuda = SimpleNamespace(is_available=lambda: True)
    monkeypatch.setattr(robots, "torch", SimpleNamespace(cuda=cuda, device=torch.device))
    assert voltrl.evaluate(run, episodes=2)["length"] == 8
    assert EVENTS[-1] == ("made", 1, "physx_cuda:0")


def test_a_tasks_own_clock_counts_only_training_and_goes_on_in_a_continued_run():
    words = ("env=mjlab", "env.id=Push", *BRIEF, "env.num_envs=1", "rollout.steps=96")
    train(*words, "total_steps=192", "eval.every_steps=96")
    run = train(*words, "total_steps=288", "eval.every_steps=96")
    # Each rollout has 32 episodes of 3 steps, whose ends lie 49.5 steps into it on average.
    clocks = [value for _, value in logged(run, "train/info/clock")]
    assert clocks == [49.5, 96 + 49.5, 192 + 49.5]


def test_a_further_group_must_be_given_to_the_actor_or_the_critic(monkeypatch, capsys):
    groups = ManagerBasedRlEnv.single_observation_space.spaces
    monkeypatch.setitem(groups, "privileged", groups["critic"])
    said = refusal(capsys, "train", "env=mjlab", "env.id=Push", *BRIEF)
    assert "env.critic_only=[privileged]" in said


@pytest.mark.parametrize(("named", "seen"), [([], {"actor", "camera"}), (["camera"], {"actor"})])
def test_the_critics_group_stays_hidden_whichever_others_are_named(monkeypatch, named, seen):
    groups, reset = ManagerBasedRlEnv.single_observation_space.spaces, ManagerBasedRlEnv.reset

    def with_a_camera(self, **arguments):
        shown, infos = reset(self, **arguments)
        return shown | {"camera": shown["critic"]}, infos

    monkeypatch.setitem(groups, "camera", groups["critic"])
    monkeypatch.setattr(ManagerBasedRlEnv, "reset", with_a_camera)
    spec = make_env(MjlabSettings(id="Push", critic_only=named), [0, 1]).env_spec
    assert spec.groups["agents"].observation.keys() == seen
    assert spec.state.keys() == {"critic", *named}


def test_players_are_compared_in_one_isaac_lab_and_a_second_is_refused():
    env = IsaacLabSettings(id="Isaac-Push", num_envs=2)
    found = voltrl.compare({"one": "random", "other": "random"}, env, episodes=4)
    assert [each["length"] for each in found.values()] == [3.5, 3.5]
    with pytest.raises(SetupError, match="only once in a process"):
        voltrl.evaluate("random", env)
    assert EVENTS == [("launched", "cpu"), ("made", 2)]


@pytest.mark.parametrize(
    ("usual", "given", "asked"), [(1, {}, True), (2, {}, False), (1, {"frame_stack": 4}, False)]
)
def test_isaac_lab_gives_last_observations_unless_that_would_repeat_frames(
    monkeypatch, usual, given, asked
):
    (cfg := Cfg()).frame_stack = usual
    monkeypatch.setattr(sys.modules["isaaclab_tasks.utils"], "parse_env_cfg", lambda *_, **__: cfg)
    make_env(IsaacLabSettings(id="Isaac-Push", kwargs=given, single_instance=False), [0, 1])
    assert cfg.compute_final_obs == asked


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
