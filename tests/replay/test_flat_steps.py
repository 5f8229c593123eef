"""The flat steps that TorchRL gets from voltrl's collectors and buffers."""

from contextlib import closing

import pytest
import torch
from harness import fresh_policy, tiny
from replay.buffer_runs import assert_climbs_the_ladder, data_for, learn, torchrl_buffer
from tiny_games import RelaySettings
from torchrl.data import SliceSampler
from torchrl.modules import MLP, QValueActor
from torchrl.objectives import DQNLoss

import voltrl
from voltrl.collectors.rollouts import RolloutCollector
from voltrl.envs.making import make_env
from voltrl.settings import GymSettings, SetupError, VmasSettings

IDS = ("collector", "traj_ids")


def assert_ids_mark_stretches(steps, key="observation"):
    """Rows with one id are next to each other and unbroken, and endings are among them."""
    ids = steps[IDS]
    same = ids[1:] == ids[:-1]
    assert torch.equal(steps[key][1:][same], steps["next", key][:-1][same])
    assert len(ids.unique()) == len(ids.unique_consecutive()) < len(ids) / 2
    assert not steps["next", "done"][:-1][same].any() and steps["next", "done"][1:][same].any()


def test_a_users_buffer_has_an_id_for_each_unbroken_stretch_also_after_resuming():
    model = learn("DQN", data_for("DQN", tiny("Errand", 3), replay_buffer=torchrl_buffer()), 48)
    model.trainer.save_checkpoint("model.ckpt")
    buffer = torchrl_buffer(sampler=SliceSampler(slice_len=4))
    learn("DQN", data_for("DQN", tiny("Errand", 3), replay_buffer=buffer), 96, "model.ckpt")
    assert len(buffer) == 96
    assert_ids_mark_stretches(buffer[:], "achieved_goal")


@pytest.mark.parametrize("envs", [1, 3])
def test_only_a_single_agents_stretch_goes_on_into_the_next_rollout(envs):
    buffer = torchrl_buffer()
    env = GymSettings("Pendulum-v1", envs)
    learn("SAC", data_for("SAC", env, {"warmup": 99}, replay_buffer=buffer), 16 * envs)
    lengths = buffer[:][IDS].unique_consecutive(return_counts=True)[1]
    assert lengths.tolist() == ([16] if envs == 1 else [8] * 6)


@pytest.mark.parametrize("capacity", [1000, 70])
def test_the_rows_of_our_buffer_have_such_ids_too(capacity):
    data = data_for("DQN", tiny("Errand", 3), {"capacity": capacity})
    learn("DQN", data, 240)
    assert_ids_mark_stretches(data.replay_buffer[:], "achieved_goal")
    with pytest.raises(SetupError, match=r"extend one with replay_buffer\[:\]"):
        data.replay_buffer.set_sampler(SliceSampler(slice_len=4))


@pytest.mark.filterwarnings("ignore:No target network updater")
def test_agent_steps_fit_our_buffer_a_users_buffer_and_a_torchrl_loss():
    data = data_for("DQN", tiny("Ladder", 8))
    learn("DQN", data, 64)
    batch, buffer = data.collector.next(), data.replay_buffer
    data.collector.shutdown()
    with pytest.raises(SetupError, match=r"voltrl\.agent_steps"):
        buffer.extend(batch)
    steps = voltrl.agent_steps(batch)
    assert_ids_mark_stretches(steps)
    assert torch.equal(steps["log_prob"], batch["agents", "log_prob"].flatten())
    same = steps.exclude("log_prob", "collector")
    assert (same == buffer[buffer.extend(steps)].exclude("version", "collector")).all()

    own = torchrl_buffer()
    own.extend(steps)
    learn("DQN", data_for("DQN", tiny("Ladder", 8), replay_buffer=own), 128)
    assert_climbs_the_ladder(own[:])
    assert_ids_mark_stretches(own[:])
    loss = DQNLoss(QValueActor(MLP(1, 2), action_space="categorical"), action_space="categorical")
    assert loss(steps)["loss"] > 0


def test_agent_steps_put_a_dicts_entries_at_the_root():
    steps = voltrl.agent_steps(make_env(tiny("Errand"), [0, 1]).rollout(3))
    assert torch.equal(steps["next", "achieved_goal"], steps["achieved_goal"] + 1)


@pytest.mark.slow
def test_each_agent_has_rows_and_ids_of_its_own():
    pytest.importorskip("vmas")
    env = VmasSettings("navigation", max_episode_steps=3)
    policy = fresh_policy(env, critic="central")
    with closing(RolloutCollector(env, [0, 1], 6, policy)) as source:
        batch = source.torchrl_collector.next()
    steps = voltrl.agent_steps(batch)
    assert_ids_mark_stretches(steps)
    third = steps[steps["agent"] == 2]
    assert torch.equal(
        third["next", "reward"], batch["next", "agents", "reward"][..., 2].view(-1, 1)
    )
    assert (third["state"] == batch["state"].flatten(0, 1)).all()


def test_agent_steps_refuses_turns_and_other_batches():
    batch = (env := make_env(RelaySettings(), [0])).rollout(2)
    for given, group, said in [
        (batch, next(iter(env.env_spec.groups)), "take turns"),
        (batch, "nobody", "Pass one of"),
        (batch["next"], "agents", "takes a batch from"),
    ]:
        with pytest.raises(SetupError, match=said):
            voltrl.agent_steps(given, group)
