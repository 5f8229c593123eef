"""Learning from data sets: cloning, IQL, mixing, and going on from a clone."""

from pathlib import Path

import numpy as np
import pytest
import torch
from faults import stop_at
from harness import evaluate, logged, python, refusal, summary, tiny, train
from lightning.pytorch import Trainer

import voltrl
from voltrl.algorithms.iql.iql import expectile_loss, imitation_weights
from voltrl.cli import main
from voltrl.data.dataset import load_dataset
from voltrl.learning.transition_batch import Drawn, joined
from voltrl.policies.stored import read_checkpoint
from voltrl.settings import IQLSettings, SetupError

SMALL = {"policy.hidden": [32], "trainer.enable_progress_bar": False, "algo.lr": 0.01, "threads": 1}


def offline(algo, dataset, updates, env=None, settings=(), **options):
    settings = SMALL | dict(settings)
    return voltrl.train(
        env, algo, dataset=dataset, total_updates=updates, settings=settings, **options
    )


def two_steps(count=400, unit=1):
    """At 0, action 1 leads to 1, where action 1 pays 10. Action 0 pays 1 and ends the episode."""
    rows, random = [], np.random.default_rng(0)
    while len(rows) < count:
        for state, action in enumerate((random.random(2) < 0.3).tolist()):
            is_over = state == 1 or not action
            rows.append((state, int(action), unit * (10 * state if action else 1), is_over, False))
            if is_over:
                break
    keys = ("observations", "actions", "rewards", "terminals", "timeouts")
    return dict(zip(keys, map(np.array, zip(*rows, strict=True)), strict=True))


def test_the_losses_of_iql():
    assert expectile_loss(torch.tensor([2.0, -2]), 0.75).tolist() == [3, 1]
    weights = imitation_weights(torch.tensor([5.0, 7]), np.log(3) / 2)
    assert weights.tolist() == pytest.approx([0.5, 1.5])


@pytest.mark.parametrize("unit", [1, 1e4])
def test_iql_joins_rare_steps_into_a_better_policy_than_was_recorded(unit):
    run = offline(
        "iql", two_steps(unit=unit), 200, settings={"algo.expectile": 0.99, "algo.gamma": 0.5}
    )
    assert run.policy.predict([0, 1])[0].tolist() == [1, 1]
    assert run.policy.value([0, 1]) == pytest.approx([5 * unit, 10 * unit], rel=0.15)
    assert (run.score, summary(run.dir)["updates"]) == (None, 200)


def test_a_clone_copies_the_data_and_reports_its_loss_on_other_episodes():
    # Each episode has an observation of its own, so those that are held out cannot be learned.
    arrays = {
        "observations": np.arange(40),
        "actions": np.random.default_rng(0).integers(2, size=40),
    }
    run = offline("bc", arrays, 200)
    is_right = run.policy.predict(arrays["observations"])[0] == arrays["actions"]
    assert np.delete(is_right, [2, 12, 22, 32]).all()
    assert logged(run.dir, "learn/cross_entropy")[-1][1] < 0.02
    chances = run.policy.log_prob(np.arange(2, 40, 10), arrays["actions"][2::10])
    assert logged(run.dir, "held_out/cross_entropy")[-1][1] == pytest.approx(
        -chances.mean(), rel=0.15
    )


class Remembers:
    def predict(self, observation, state=None, episode_start=None):
        cue = int(observation[0] > 0) if episode_start[0] else state
        return cue, cue


@pytest.mark.parametrize("algo", ["bc", "iql"])
def test_a_memory_learns_from_whole_episodes(algo):
    voltrl.collect(Remembers() if algo == "bc" else "random", tiny("Recall"), 60, "set")
    settings = {"policy": "gru", "policy.memory_size": 16, "eval.episodes": 20}
    assert offline(algo, "set", 150, tiny("Recall"), settings).score == 1


@pytest.mark.parametrize("algo", ["bc", "iql"])
def test_nested_observations_with_images_and_masks(algo):
    def brighter(observation, mask):
        return int(observation["picture"][0, 4, 0] > 0)

    voltrl.collect(brighter if algo == "bc" else "random", tiny("Mixed"), 30, "set")
    run = offline(algo, "set", 60, settings={"policy.conv": [[4, 4, 4]], "policy.conv_features": 8})
    assert voltrl.evaluate(run, tiny("Mixed"), 10)["return_mean"] == 4


@pytest.mark.slow
def test_a_policy_without_an_environment_is_exported(capsys):
    main(["export", str(offline("iql", two_steps(), 1).dir)])
    assert "It agrees on 100.0% of 256 decisions" in capsys.readouterr().out


@pytest.mark.parametrize("algo", ["bc", "iql"])
def test_the_commands_go_on_exactly_and_notice_other_data(algo, capsys):
    np.savez("data.npz", **two_steps())
    command = (f"algo={algo}", "dataset=data.npz", "policy.hidden=[8]", "eval.every_steps=10")
    train(*command, "total_updates=20", "run_dir=unbroken")
    with pytest.raises(SystemExit):
        train(*command, "total_updates=20", stop_at("on_train_batch_end", 10))
    assert summary(Path("run"))["env_steps"] < 20
    train(*command, "total_updates=20")
    continued, unbroken = (read_checkpoint(run)["state_dict"] for run in ("run", "unbroken"))
    torch.testing.assert_close(continued, unbroken, rtol=0, atol=0)
    np.savez("data.npz", **two_steps(300))
    assert "another dataset" in refusal(capsys, "resume", "unbroken", "total_updates=30")
    assert "as env.id=ID" in refusal(capsys, "eval", "run")


def test_what_a_run_on_a_data_set_cannot_do(capsys):
    np.savez("data.npz", **two_steps())
    np.savez("bare.npz", observations=[0, 1], actions=[0, 1])
    for words, said in {
        "algo=iql env=cartpole": "Name them as dataset=",
        "algo=iql dataset=data.npz total_steps=5": "budget is total_updates",
        "algo=iql dataset=bare.npz": "has no rewards",
        "algo=iql dataset=data.npz env=cartpole": "observations has int64 rows of shape ()",
        "algo=dqn dataset=data.npz": "needs an environment",
        "algo=ppo env=cartpole dataset=data.npz": "does not apply to the chosen algo",
    }.items():
        assert said in refusal(capsys, "train", *words.split())


def test_a_plain_trainer_takes_a_data_set():
    model = voltrl.IQL(IQLSettings(lr=0.01))
    options = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu"}
    trainer = Trainer(callbacks=[voltrl.Budget(total_updates=30)], max_epochs=-1, **options)
    trainer.fit(model, voltrl.DatasetDataModule(two_steps()))
    assert trainer.global_step == 30


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["iql", pytest.param("bc", marks=pytest.mark.exhaustive)])
def test_two_ranks_share_the_updates(algo):
    np.savez("data.npz", **two_steps())
    settings = ("dataset=data.npz", "total_updates=100", "algo.lr=0.01", "policy.hidden=[16]")
    python("-m", "voltrl", "train", f"algo={algo}", *settings, "devices=2", "run_dir=run")
    assert (read_checkpoint("run")["global_step"], summary(Path("run"))["updates"]) == (100, 100)
    assert voltrl.load("run").predict(1)[0] == (algo == "iql")


def test_two_samples_with_their_histories_are_joined_row_by_row():
    def drawn(first, size):
        numbers = np.arange(first, first + 30.0)
        arrays = {"observations": numbers, "actions": numbers / 2, "rewards": numbers}
        buffer = load_dataset(arrays | {"terminals": [0] * 30, "timeouts": [0] * 30}, None, size)
        sample, history = buffer.sample_chunks(2, 4, 0)
        outcome = (sample.reward, sample.valid, sample.terminated, sample.weights)
        return Drawn(sample.steps.to_dict(), *outcome, None, history)

    both = joined(drawn(0, 8), drawn(100, 12))
    now, later = both.steps["observation"].chunk(2)
    assert (now[:, 0] >= 100).tolist() == [False] * 8 + [True] * 12
    assert torch.equal(now[:, 0].float(), both.reward[:, 0])
    remembered = both.history.steps["observation"]
    assert torch.equal(remembered[both.history.places[:, 0]], now)
    assert torch.equal(remembered[both.history.places[:, -1]], later)


@pytest.mark.parametrize("memory", [{}, {"policy": "gru"}], ids=["plain", "memory"])
def test_half_of_every_batch_is_recorded_and_has_the_same_reward_scale(memory, monkeypatch):
    arrays = {"observations": np.zeros((40, 4)), "actions": [0] * 40, "rewards": [7] * 40}
    arrays |= {"terminals": [0, 1] * 20, "timeouts": [0] * 40}
    rewards, compute_loss = [], voltrl.DQN.compute_loss

    def watching(self, batch):
        rewards.append(batch.reward[:, 0] / batch.network.rewards.scale)
        return compute_loss(self, batch)

    monkeypatch.setattr(voltrl.DQN, "compute_loss", watching)
    settings = {"replay.warmup": 16, "replay.batch_size": 16, "workers": 0, "eval.episodes": 1}
    run = voltrl.train("CartPole-v1", "dqn", 64, dataset=arrays, settings=settings | memory)
    assert torch.stack(rewards).round().tolist() == [[1] * 8 + [7] * 8] * 16
    expected = ((40 * 7**2 + 64) / 104) ** 0.5
    assert float(run.policy.groups[0].rewards.root_mean_square) == pytest.approx(expected)


def balance(observation, mask):
    return int(observation @ np.array([0.1, 0.3, 3, 1]) > 0)


@pytest.mark.slow
@pytest.mark.parametrize(("first", "then"), [("bc", "dqn"), ("iql", "ppo")])
def test_the_first_updates_keep_a_clone_that_balances(first, then):
    limit = {"env.max_episode_steps": 100}
    voltrl.collect(balance, "CartPole-v1", 20, "set", settings=limit)
    clone = offline(first, "set", 200)
    settings = limit | {"eval.at_start": True, "eval.every_steps": 1024, "workers": 0}
    settings |= {"replay.warmup": 256, "replay.batch_size": 32} if then == "dqn" else {}
    run = voltrl.train("CartPole-v1", then, 2048, init_from=clone, settings=settings)
    assert min(score for _, score in logged(run.dir, "eval/score")) > 95


def test_sac_starts_with_a_clones_actions_although_the_bounds_came_from_the_data(capsys):
    seen = np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32)
    clone = offline("bc", {"observations": seen, "actions": 1 + 0.5 * np.tanh(seen[:, :1])}, 100)
    assert evaluate(capsys, clone.dir, "env.id=Pendulum-v1", "--episodes", 1)["return_mean"] < 0
    settings = {"replay.warmup": 32, "replay.batch_size": 32, "eval.episodes": 1, "workers": 0}
    settings |= {"algo.lr_schedule": "constant"}

    def go_on(steps, run_dir, **more):
        options = {"init_from": clone.dir, "settings": settings | more, "resume": True}
        return voltrl.train("Pendulum-v1", "sac", steps, 0, run_dir, **options)

    unchanged = go_on(1, "still", **{"algo.lr": 0.0}).policy.predict(seen)[0]
    bounds = clone.policy.groups[0].group.action
    assert unchanged.clip(bounds.low, bounds.high) == pytest.approx(
        clone.policy.predict(seen)[0], abs=1e-4
    )
    go_on(64, "run")
    continued, unbroken = (go_on(128, name).policy.state_dict() for name in ("run", "unbroken"))
    torch.testing.assert_close(continued, unbroken, rtol=0, atol=0)
    with pytest.raises(SetupError, match="The policy was trained on"):
        voltrl.evaluate(clone, "MountainCarContinuous-v0")


def test_the_command_collects_a_runs_episodes(capsys):
    train("algo=ppo", "env=cartpole", "total_steps=1", "rollout.steps=2", "eval.episodes=1")
    main(["collect", "run", "--episodes", "3", "-o", "set"])
    assert "Wrote 3 episodes to set." in capsys.readouterr().out
    assert len(load_dataset("set", None, 8).episode_rows) == 3
