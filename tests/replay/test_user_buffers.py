"""Learning from a TorchRL buffer that is given as `replay_buffer=`."""

from pathlib import Path

import numpy as np
import pytest
import torch
from harness import python, tiny
from replay.buffer_runs import assert_climbs_the_ladder, data_for, learn, torchrl_buffer
from tensordict import TensorDict
from tiny_games import RelaySettings
from torchrl import data as torchrl
from torchrl.envs import GymEnv, MultiStepTransform, RewardScaling

import voltrl
from voltrl.replay.torchrl_buffers import restore_items, saved_items
from voltrl.settings import SetupError


def prioritized(capacity=1000):
    pytest.importorskip("torchrl._torchrl", exc_type=ImportError)
    storage = torchrl.LazyTensorStorage(capacity)
    return torchrl.TensorDictPrioritizedReplayBuffer(
        alpha=0.5, beta=1, storage=storage, batch_size=32
    )


def on_disk(capacity=1000):
    return torchrl.TensorDictReplayBuffer(
        storage=torchrl.LazyMemmapStorage(capacity), batch_size=32
    )


def plain(capacity=1000):
    return torchrl.ReplayBuffer(storage=torchrl.ListStorage(capacity))


def in_slices(capacity=1000):
    sampler = torchrl.SliceSampler(num_slices=4, strict_length=False, end_key=("next", "done"))
    return torchrl_buffer(capacity, sampler=sampler)


KINDS = [torchrl_buffer, prioritized, on_disk, plain, in_slices]


def stored(buffer):
    return torch.stack([buffer.storage[n] for n in range(len(buffer))]).to_tensordict()


def holding(steps, **options):
    buffer = torchrl_buffer(**options)
    buffer.extend(steps)
    return buffer


@pytest.mark.parametrize("kind", ["DQN", "SAC", "A2CPER"])
def test_every_step_is_stored_with_its_true_values(kind):
    buffer = torchrl_buffer()
    data = data_for(kind, tiny("Ladder", continuous=kind == "SAC"), replay_buffer=buffer)
    assert learn(kind, data, 192).progress.updates and data.replay_buffer is buffer
    steps = buffer[:]
    assert_climbs_the_ladder(steps[steps["collector", "mask"]] if kind == "A2CPER" else steps)
    assert kind == "A2CPER" or len(buffer) == 192


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "values"), [("truncated", [2, 4]), ("terminated", [0, 2])])
@pytest.mark.parametrize("kind", ["DQN", "A2CPER"])
def test_values_are_learned_from_its_samples_and_only_a_time_limit_bootstraps(kind, ending, values):
    buffer = torchrl_buffer(transform=RewardScaling(0, 2, in_keys=[("next", "reward")]))
    data = data_for(kind, tiny("Fork", ending=ending), replay_buffer=buffer)
    algo = {"gamma": 0.5, "lr": 0.03, "lr_schedule": "linear"} | (
        {"tau": 0.5} if kind == "DQN" else {}
    )
    assert learn(kind, data, 1024, **algo).policy.value([0, 1]) == pytest.approx(values, abs=0.15)


@pytest.mark.slow
def test_dqn_learns_to_act_from_it():
    data = data_for("DQN", tiny("Ladder"), replay_buffer=torchrl_buffer())
    model = learn("DQN", data, 1024, gamma=0.5, lr=0.02, tau=0.5, n_step=1)
    # Step 2 is the only one at which the better paid action loses, since it ends the episode.
    assert model.policy.predict(np.float32([[2]]))[0].tolist() == [0]
    assert model.progress.eval_score >= 100


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The Budget is already spent", "ignore:SliceSampler")
@pytest.mark.parametrize(("kind", "make"), [*(("DQN", x) for x in KINDS), ("A2CPER", prioritized)])
def test_a_continued_run_has_the_buffer_as_it_was(kind, make):
    first, second = make(50), make(50)
    model = learn(kind, data_for(kind, tiny("Ladder"), replay_buffer=first), 256)
    model.trainer.save_checkpoint("model.ckpt")
    torch.load("model.ckpt", weights_only=True)
    data = data_for(kind, tiny("Ladder"), replay_buffer=second)
    learn(kind, data, 256, "model.ckpt")
    assert len(second) == 50 and (stored(first) == stored(second)).all()
    assert second.write_count % 50 == first.write_count % 50
    if make is prioritized:
        before, after = (
            x.sampler.state_dict()["_sum_tree"][torch.arange(50)] for x in (first, second)
        )
        assert len(before.unique()) > 5
        torch.testing.assert_close(before, after)
    with pytest.raises(SetupError, match="Give one again, as replay_buffer="):
        learn(kind, data_for(kind, tiny("Ladder")), 320, "model.ckpt")


@pytest.mark.slow
def test_a_run_folder_keeps_it_once_and_not_in_every_checkpoint():
    settings = {"replay.warmup": 16, "rollout.steps": 16, "eval.episodes": 1, "workers": 0}
    for steps in (64, 96):
        buffer = torchrl_buffer()
        voltrl.train(
            "Ladder-v0", "dqn", steps, run_dir="run", settings=settings, replay_buffer=buffer
        )
        assert len(buffer) == steps
    folder = Path("run/checkpoints")
    assert [file.name for file in folder.glob("replay-*")] == ["replay-96-rank0.pt"]
    saved = [torch.load(file)["TransitionDataModule"] for file in folder.glob("*.ckpt")]
    assert len(saved) > 1 and not any("replay" in state for state in saved)


@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_a_storage_of_two_dimensions_is_restored_oldest_first_with_its_priorities():
    pytest.importorskip("torchrl._torchrl", exc_type=ImportError)
    first, second = (
        torchrl.TensorDictPrioritizedReplayBuffer(
            alpha=1, beta=1, storage=torchrl.LazyTensorStorage(8, ndim=2)
        )
        for _ in range(2)
    )
    for steps in torch.arange(1.0, 13).view(2, 6).split(2, 1):
        index = first.extend(TensorDict(step=steps, batch_size=steps.shape))
        first.update_priority(index, steps.T.flatten())
    restore_items(second, saved_items(first))
    assert second[:]["step"].tolist() == [[3, 4, 5, 6], [9, 10, 11, 12]]
    sample = second.sample(200)
    torch.testing.assert_close(sample["priority_weight"], 3 / sample["step"])


def test_a_buffer_that_torchrl_filled_is_learned_from_and_keeps_its_layout():
    # TorchRL gives the action as one-hot.
    recorded = GymEnv("Ladder-v0").rollout(100, break_when_any_done=False)
    buffer = holding(recorded)
    data = data_for("DQN", tiny("Ladder"), {"warmup": 100}, replay_buffer=buffer)
    assert learn("DQN", data, 64).progress.updates == 16
    steps = buffer[:].clone()
    assert len(steps) == 164 and steps["action"].sum(1).eq(1).all()
    assert_climbs_the_ladder(steps.set("action", steps["action"].long().argmax(1)))


def test_hindsight_finds_whole_episodes_also_once_its_buffer_is_full():
    def reached(steps):
        return (steps["next", "achieved_goal"] == steps["desired_goal"]).float()

    storage = torchrl.LazyTensorStorage(100)
    buffer = torchrl.HERReplayBuffer(reached, her_ratio=1.0, storage=storage, batch_size=64)
    data = data_for("DQN", tiny("Errand"), replay_buffer=buffer)
    data.rollout.steps = 3
    assert learn("DQN", data, 240).progress.updates
    sample = buffer.sample()
    assert set((sample["desired_goal"] - sample["achieved_goal"]).flatten().tolist()) == {
        0,
        1,
        2,
        3,
    }
    assert torch.equal(sample["next", "achieved_goal"], sample["achieved_goal"] + 1)


def test_each_group_needs_a_buffer_of_its_own():
    env = RelaySettings(num_envs=8)
    with pytest.raises(SetupError, match="as a dict with the keys"):
        learn("DQN", data := data_for("DQN", env, replay_buffer=torchrl_buffer()), 64)
    buffers = {name: torchrl_buffer() for name in data.env_spec.groups}
    assert learn("DQN", data_for("DQN", env, replay_buffer=buffers), 128).progress.updates
    assert all(map(len, buffers.values()))


def test_a_buffer_smaller_than_the_warm_up_is_learned_from_once_it_is_full():
    data = voltrl.TransitionDataModule(tiny("Ladder"), workers=0, replay_buffer=torchrl_buffer(40))
    model = learn("DQN", data, 1)
    assert (model.progress.updates, model.algo.n_step) == (64, 1)


WRONG = TensorDict(observation=torch.zeros(2, 1), batch_size=2)
IN_ROWS = torchrl.LazyTensorStorage(9, ndim=2)


@pytest.mark.parametrize(
    ("kind", "make", "replay", "algo", "words"),
    [
        ("DQN", list, {}, {}, "replay_buffer cannot be a list"),
        ("DQN", torchrl_buffer, {"alpha": 0.5}, {}, "replay.alpha=0.5 is for voltrl's own"),
        ("DQN", torchrl_buffer, {"batch_size": 7}, {}, "replay.batch_size=7 is for voltrl's own"),
        ("DQN", torchrl_buffer, {}, {"n_step": 3}, "Set algo.n_step=1"),
        ("DQN", lambda: torchrl_buffer(transform=MultiStepTransform(3, 0.9)), {}, {}, "Remove it"),
        ("DQN", lambda: torchrl.ReplayBuffer(storage=IN_ROWS), {}, {}, "ndim=1"),
        ("DQN", lambda: holding(WRONG.clone()), {}, {}, r"need the entry \('next', 'reward'\)"),
        ("DQN", lambda: holding(GymEnv("CartPole-v1").rollout(3)), {}, {}, "does not fit"),
        ("A2CPER", lambda: holding(WRONG.clone()), {}, {}, "replays sequences"),
    ],
)
def test_what_cannot_work_is_refused(kind, make, replay, algo, words):
    with pytest.raises(SetupError, match=words):
        learn(kind, data_for(kind, tiny("Ladder"), replay, replay_buffer=make()), 64, **algo)


@pytest.mark.parametrize("module", [voltrl.TransitionDataModule, voltrl.ReplayDataModule])
def test_a_buffer_in_the_place_of_the_settings_is_shown_its_own_place(module):
    with pytest.raises(SetupError, match="goes in replay_buffer="):
        module("CartPole-v1", replay=torchrl_buffer())


TWO_RANKS = """
import torch
from replay import buffer_runs as runs
from voltrl.settings import GymSettings

runs.QUIET |= {"devices": 2, "strategy": "ddp"}
buffer = runs.torchrl_buffer()
model = runs.learn("DQN", runs.data_for("DQN", GymSettings("Ladder-v0"), replay_buffer=buffer), 256)
model.trainer.save_checkpoint("model.ckpt")
torch.save([model.state_dict(), buffer[:]["action"]], f"rank{model.global_rank}.pt")
"""


@pytest.mark.slow
def test_ranks_fill_buffers_of_their_own_and_one_rank_takes_both_over():
    Path("program.py").write_text(TWO_RANKS)
    python("program.py")
    (first, ours), (second, theirs) = (torch.load(f"rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert len(ours) == len(theirs) == 128 and not torch.equal(ours, theirs)
    buffer = torchrl_buffer()
    learn("DQN", data_for("DQN", tiny("Ladder"), replay_buffer=buffer), 320, "model.ckpt")
    assert len(buffer) == 320 and torch.equal(buffer[:256]["action"], torch.cat([ours, theirs]))
