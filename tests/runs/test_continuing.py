"""A run that is stopped and continued, and the environment states that it stores."""

import csv
import re
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from faults import Killed, stop_at
from harness import QUICK, logged, play, sampled, steps_logged, summary, tiny, train
from hypothesis import given, strategies as st
from hypothesis.extra.numpy import arrays, scalar_dtypes
from tiny_envs import Drift

from voltrl.envs.making import make_env
from voltrl.envs.saving import from_stored, to_stored
from voltrl.policies.stored import read_checkpoint
from voltrl.settings import GymSettings, SetupError

SHORT = ("workers=0", "env.num_envs=4", "rollout.steps=8", "eval.episodes=2")
SHORT += ("eval.every_steps=96", "total_steps=352", "trainer.enable_progress_bar=false")
SHORT += ("policy.hidden=[8]",)
DRIFT = ("env=gym", "env.id=tiny_envs:Drift-v0")
REPLAY = ("algo=a2c_per", "replay.warmup=8", "replay.batch_size=8", "replay.capacity=20")
TRANSITIONS = ("replay.warmup=40", "replay.batch_size=8", "replay.capacity=150")
MEMORY = ("policy=lstm", "policy.memory_size=8")
ALGORITHMS = {
    "appo": ("algo=appo", *DRIFT, *MEMORY, "algo.lr_schedule=linear", "algo.epochs=1"),
    "mappo": ("algo=mappo", "env=pettingzoo", "env.id=tiny_parallel:Savable", "algo.epochs=1"),
    "a2c": ("algo=a2c", "env=cartpole", "eval.at_start=true"),
    "a2c_per": (*REPLAY, *DRIFT),
    "es": ("algo=es", *DRIFT, "algo.batch_size=4", "algo.archive_size=3", "algo.omega_min=0.5"),
    "dqn": ("algo=dqn", "replay.alpha=0.5", *DRIFT, *TRANSITIONS, "env.max_episode_steps=5"),
    "sac": ("algo=sac", *DRIFT, *TRANSITIONS, "env.kwargs.continuous=true"),
    "sac with memory": ("algo=sac", *DRIFT, *TRANSITIONS, "env.kwargs.continuous=true", *MEMORY),
    "bc": ("algo=bc", *DRIFT, "teacher=random"),
}
# Each stop's hook and step, and whether it is a kill or a signal.
# An epoch is three rollouts of 32 steps, and the budget ends in the middle of the fourth.
STOPS = [
    ("on_train_batch_end", 32, True),
    ("on_train_batch_start", 0, False),
    ("on_train_batch_start", 64, False),
    ("on_validation_end", 96, True),
    ("on_train_batch_end", 160, True),
    ("on_validation_batch_start", 192, False),
    ("on_train_batch_start", 320, False),
    ("on_train_end", 352, True),
]


def best_names(run):
    return sorted(file.name for file in run.glob("*/best*"))


def untimed_rows(run):
    with (run / "metrics.csv").open(newline="") as file:
        return [
            {name: cell for name, cell in row.items() if cell and not re.search("perf|sec", name)}
            for row in csv.DictReader(file)
        ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", sampled(zip(ALGORITHMS), default=zip(["appo", "a2c_per", "sac", "es"]))
)
def test_a_run_stopped_at_every_kind_of_moment_equals_the_unbroken_one(name, caplog):
    settings = (*ALGORITHMS[name], *SHORT)
    whole = train(*settings).rename("whole")
    for hook, steps, kill in STOPS:
        with pytest.raises(Killed if kill else SystemExit):
            train(*settings, stop_at(hook, steps, kill))
        assert kill or summary(Path("run"))["status"] == "interrupted"
    run = train(*settings)

    assert summary(run)["status"] == "finished"
    assert "new episodes" not in caplog.text
    ends = [read_checkpoint(folder)["state_dict"] for folder in (whole, run)]
    torch.testing.assert_close(*ends, rtol=0, atol=0)
    # The last kill loses only the row of the last epoch's timings.
    assert untimed_rows(run) == untimed_rows(whole)[:-1]
    assert [steps for steps, _ in logged(run, "eval/score")][-4:] == [96, 192, 288, 352]
    assert best_names(run) == best_names(whole) != []


@pytest.mark.slow
def test_a_run_killed_after_its_last_save_gives_its_best_checkpoints_the_same_scores():
    settings = (*ALGORITHMS["bc"], *SHORT)
    whole = train(*settings).rename("whole")
    with pytest.raises(Killed):
        train(*settings, stop_at("on_train_end", 352, kill=True))
    assert best_names(train(*settings)) == best_names(whole) != []


@pytest.mark.slow
def test_the_pool_and_the_buffer_go_on_where_episodes_cannot_and_workers_change(caplog):
    game = ("env=pettingzoo", "env.id=pettingzoo.classic.tictactoe_v3", "env.opponents=[pool]")
    settings = (
        *REPLAY,
        *game,
        *SHORT,
        "replay.capacity=500",
        "env.pool_every=1",
        "env.pool_size=9",
    )
    run = train(*settings, "total_steps=192")
    before = read_checkpoint(run)["ReplayDataModule"]["pool"]["members"]
    train(*settings, "total_steps=256", "workers=2")
    assert caplog.text.count("Environments start new episodes, since workers do not save") == 1
    after = read_checkpoint(run)["ReplayDataModule"]["pool"]["members"]
    assert len(after) >= len(before) > 1
    torch.testing.assert_close({place: after[place] for place in before}, before)
    sizes = [size for _, size in logged(run, "replay/sequences")]
    assert sizes == sorted(sizes)
    assert steps_logged(run) == list(range(32, 257, 32))


@pytest.mark.slow
def test_a_raised_budget_says_what_becomes_of_the_schedules(capsys):
    settings = (*QUICK, "algo.clip_schedule=constant", "algo.lr_schedule=linear", "algo.lr=0.01")
    train(*settings, "total_steps=512")
    run = train(*settings, "total_steps=2048")
    assert "algo.lr_schedule goes from 0 to 0.75" in capsys.readouterr().out
    assert dict(logged(run, "learn/lr"))[768] == pytest.approx(0.0075)


@pytest.mark.parametrize("name", ["CartPole-v1", "Acrobot-v1", "Pendulum-v1", "MountainCar-v0"])
def test_classic_control_goes_on_from_a_saved_state(name):
    first, second = (make_env(GymSettings(name, max_episode_steps=6), [seed]) for seed in (1, 2))
    actions = first.full_action_spec["agents", "action"].rand([20])
    play(first, actions[:9])
    state = first.state_dict()
    for env in (first, second):
        env.load_state_dict(state)
    torch.testing.assert_close(*(play(env, actions[9:]).to_dict() for env in (first, second)))


def test_a_wrapper_of_unknown_state_keeps_an_environment_from_being_saved():
    gymnasium.register("Stacked-v0", lambda: gymnasium.wrappers.FrameStackObservation(Drift(), 2))
    assert make_env(GymSettings("Stacked-v0"), [0]).state_dict() is None
    assert make_env(tiny("Drift"), [0]).state_dict() is not None


@given(arrays(scalar_dtypes(), st.lists(st.integers(0, 3), max_size=3).map(tuple)))
def test_stored_states_come_back_as_they_were(array):
    state = {("key", 1): [array, 2.5], "numpy": {None}}
    torch.save(to_stored(state), "state.pt")
    back = from_stored(torch.load("state.pt", weights_only=True))
    assert back["numpy"] == {None}
    assert back["key", 1][0].dtype == array.dtype
    np.testing.assert_array_equal(back["key", 1][0], array)


def test_a_state_that_would_run_code_is_refused():
    with pytest.raises(SetupError, match="holds a Drift"):
        to_stored({"self": Drift()})


def test_a_seed_gives_the_same_weights_whatever_threads_torch_had_before():
    wide = (
        "policy.hidden=[256,256]",
        "algo.extensions=[voltrl.RND]",
        "threads=1",
        "total_steps=32",
    )
    for threads in (1, 2):
        torch.set_num_threads(threads)
        train("algo=ppo", *DRIFT, *SHORT, *wide).rename(f"after {threads}")
    ours, theirs = (read_checkpoint(Path(f"after {count}"))["state_dict"] for count in (1, 2))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
