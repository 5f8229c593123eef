import gymnasium
import numpy as np
import pytest
import torch
from harness import evaluate, logged, needs_qt, play, train

import voltrl
from voltrl.envs.making import make_env
from voltrl.settings import (
    EnvPoolSettings,
    GymSettings,
    MujocoSettings,
    ProcgenSettings,
    SetupError,
)


def test_a_hopper_trained_without_its_alive_bonus_reports_gymnasiums_own_return(capsys):
    settings = ("workers=0", "env.num_envs=4", "algo.batch_size=4", "algo.top_k=null")
    run = train("algo=es", "env=hopper", *settings, "total_steps=1000", "eval.episodes=1")
    assert "alive_bonus: 1.0" in (run / "config.yaml").read_text()
    assert logged(run, "es/probe_return")[0][1] > 3
    policy, env = voltrl.load(run), gymnasium.make("Hopper-v5", reset_noise_scale=0)
    observation, total, over = env.reset()[0], 0, False
    while not over:
        observation, reward, *ends, _ = env.step(policy.predict(observation)[0])
        total, over = total + reward, any(ends)
    found = evaluate(capsys, run, "--episodes", 1, "env.kwargs.reset_noise_scale=0")
    assert found["return_mean"] == pytest.approx(total, rel=1e-3)


@pytest.mark.parametrize("name", ["Hopper-v5", "Walker2d-v5", "Swimmer-v5", "HalfCheetah-v5"])
def test_the_planar_tasks_are_gymnasiums_own_and_go_on_from_a_saved_state(name):
    ours, theirs = (
        make_env(kind(name, max_episode_steps=40), range(3))
        for kind in (MujocoSettings, GymSettings)
    )
    actions = ours.full_action_spec["agents", "action"].rand([150])
    found, wanted = (play(env, actions[:100]) for env in (ours, theirs))
    assert wanted["next", "done"].sum() >= 6
    torch.testing.assert_close(found.to_dict(), wanted.to_dict(), rtol=1e-6, atol=1e-6)

    state, other = (
        ours.state_dict(),
        make_env(MujocoSettings(name, max_episode_steps=40), [7, 8, 9]),
    )
    for env in (ours, other):
        env.load_state_dict(state)
    later = (play(env, actions[100:]).to_dict() for env in (ours, other))
    torch.testing.assert_close(*later, rtol=0, atol=0)


@needs_qt
def test_procgen_shows_the_last_reward_of_the_same_episode():
    env = make_env(ProcgenSettings("StarpilotEasy-v0"), range(4))
    steps = play(env, np.random.default_rng(0).integers(15, size=(150, 4, 1)))
    assert steps["agents", "observation", "image"].shape[-3:] == (3, 64, 64)
    reward, done = steps["next", "agents", "reward"][..., 0], steps["next", "done"]
    assert reward.any()
    assert done.any()
    shown = steps["agents", "observation", "last_reward"][:, 1:, 0, 0]
    assert shown.equal((reward.clamp(-1, 1) * ~done)[:, :-1])


@needs_qt
def test_procgen_keeps_a_time_limit():
    steps = play(make_env(ProcgenSettings(max_episode_steps=3), [0]), np.zeros((7, 1, 1), int))
    assert steps["next", "agents", "truncated"].flatten().tolist() == [0, 0, 1, 0, 0, 1, 0]


def test_procgen_says_which_libraries_it_lacks(monkeypatch):
    monkeypatch.setattr("voltrl.envs.adapters.envpool.find_library", lambda name: None)
    with pytest.raises(SetupError, match="libqt5gui5"):
        make_env(ProcgenSettings(), [0])


@pytest.mark.parametrize(
    ("env", "wanted"),
    [
        (ProcgenSettings(), 500),
        (ProcgenSettings(num_levels=9, kwargs={"start_level": 4}), 13),
        (EnvPoolSettings("CoinrunEasy-v0", kwargs={"num_levels": 9}), 9),
        (ProcgenSettings(eval_levels="training"), 0),
    ],
)
def test_procgen_is_evaluated_on_the_levels_after_trainings(env, wanted, monkeypatch):
    def make(name, start_level=0, **_):
        raise ValueError(f"it starts at {start_level}.")

    monkeypatch.setattr("voltrl.envs.adapters.envpool.find_library", lambda name: name)
    monkeypatch.setattr("envpool.list_all_envs", lambda: [env.id])
    monkeypatch.setattr("envpool.make_gymnasium", make)
    # Twice, as a checkpoint holds evaluation's settings.
    with pytest.raises(SetupError, match=rf"it starts at {wanted}\."):
        make_env(env.for_eval().for_eval(), [0])
