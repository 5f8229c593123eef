"""SAC and DQN with memory, and the Legendre memory unit."""

import numpy as np
import pytest
import torch
from harness import fresh_policy, learn, replaying, tiny, train
from hypothesis import given, strategies as st
from numpy.polynomial.legendre import legval

from voltrl import TransitionBuffer
from voltrl.cli import main
from voltrl.collectors.rollouts import RolloutCollector
from voltrl.policies.encoders import Remembered, Windows
from voltrl.policies.memories import LegendreMemory
from voltrl.policies.stored import read_checkpoint
from voltrl.settings import TransitionSettings


def filled(capacity, batch_size=64):
    """A buffer whose observations are (episode, step), and the policy that acted."""
    env = tiny("Counter")
    policy = fresh_policy(env, recurrent="gru", memory_size=4, hidden=[4], normalize_vectors=False)
    settings = TransitionSettings(capacity, warmup=1, batch_size=batch_size)
    buffer = TransitionBuffer(settings, policy.env_spec.groups["agents"], seed=0)
    collector = RolloutCollector(env, [1], 7, policy)
    for _ in range(8):
        rollout = collector.collect(0)
        buffer.add(rollout.groups["agents"], rollout.restarted)
    return buffer, policy.networks["agents"]


@pytest.fixture(scope="module")
def buffers():
    return [filled(capacity, 8) for capacity in (30, 200)]


@given(st.integers(0, 1), st.integers(1, 4), st.integers(1, 4), st.integers(0, 5))
def test_each_replayed_step_remembers_its_own_past_and_no_other(buffers, which, n, length, burn_in):
    buffer, network = buffers[which]
    sample, history = buffer.sample_chunks(n, length, burn_in)
    windows = Windows(network.prepare(history.steps), history.episode_start, burn_in)
    trunk, stored = network.trunks[0], buffer.replay_buffer[:]["observation"].tolist()
    now, later = sample.steps["observation"].chunk(2)
    for shown, column in ((now, 0), (later, -1)):
        found, _ = trunk(Remembered(windows, history.places[:, column]))
        for row in (~sample.terminated | (column == 0)).nonzero()[:, 0].tolist():
            (episode, last), first = shown[row].tolist(), float(now[row - row % length, 1])
            earliest = min(step for own, step in stored if own == episode)
            steps = torch.arange(max(first - burn_in, earliest), last + 1)
            past = torch.stack([torch.full_like(steps, episode), steps], 1)
            never = torch.zeros(len(past), 1, dtype=torch.bool).unbind()
            wanted, _ = trunk(network.prepare({"observation": past}), torch.zeros(1, 4), never)
            torch.testing.assert_close(found[row], wanted[-1])


def test_weights_make_every_decision_count_alike():
    buffer, _ = filled(200, 200_000)
    sample, _ = buffer.sample_chunks(2, 4, 1)
    shares = np.bincount(sample.indices[:, 0], sample.weights) * len(buffer) / 200_000
    np.testing.assert_allclose(shares, 1, atol=0.15)
    assert len(shares) == len(buffer)


@pytest.mark.slow
def test_dqn_recalls_a_cue_and_is_exported():
    settings = {"policy.recurrent": "gru", "policy.memory_size": 8, "algo.n_step": 1}
    settings |= {"algo.chunk_length": 3, "algo.burn_in": 2, "algo.tau": 0.2}
    assert replaying("tiny_envs:Recall-v0", "dqn", 150, settings).score == 1
    main(["export", "run", "--trust"])


@pytest.mark.exhaustive
def test_sac_recalls_a_cue_and_is_exported():
    settings = {"policy.recurrent": "lmu", "policy.memory_size": 8, "policy.memory_steps": 4}
    settings |= {"algo.chunk_length": 3, "algo.burn_in": 2, "algo.tau": 0.2}
    # Without the cue, no action earns more than 0 on average.
    assert replaying("tiny_envs:RecallByPushing-v0", "sac", 400, settings).score > 0.7
    main(["export", "run", "--trust"])


def test_a_target_has_the_memory_of_the_weights_that_it_starts_from():
    brief = ("algo=dqn", "env=cartpole", "policy=lmu", "policy.memory_steps=4", "workers=0")
    brief += ("total_steps=1", "eval.episodes=1")
    train(*brief).rename("first")
    weights = read_checkpoint(train(*brief, "seed=1", "init_from=first"))["state_dict"]
    name = "trunk.core.write"
    assert weights[f"targets.0.{name}"].equal(weights[f"policy.groups.0.critic.{name}"])


def test_the_lmu_holds_its_window_as_legendre_polynomials():
    steps, core = 20, LegendreMemory(1, 2, 20)
    torch.nn.init.ones_(core.write)
    signal = torch.sin(torch.arange(60) / 4)[:, None]
    never = torch.zeros(60, 1, dtype=torch.bool).unbind()
    _, rnn_state = core(signal, torch.zeros(1, core.size), never)
    coefficients = rnn_state.detach().view(6, -1)[0].numpy() / steps**0.5
    coefficients *= np.sqrt(2 * np.arange(len(coefficients)) + 1)
    middles = 2 * (np.arange(steps) + 0.5) / steps - 1
    np.testing.assert_allclose(legval(middles, coefficients), signal[-steps:, 0], atol=0.06)


@pytest.mark.slow
def test_the_lmu_recalls_what_no_gradient_reaches_back_to():
    settings = {"policy.recurrent": "lmu", "policy.memory_steps": 4, "algo.chunk_length": 1}
    settings["algo.minibatch_size"] = 64
    assert learn("tiny_envs:Recall-v0", 3072, settings=settings).score == 1
