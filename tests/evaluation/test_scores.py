"""Scores that are neither lucky nor padded, from evaluations that leave training alone."""

import shutil
from pathlib import Path
from statistics import fmean

import gymnasium
import numpy as np
import pytest
import torch
from harness import evaluate, fresh_policy, logged, refusal, summary
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from tensordict import TensorDict
from tiny_scores import GlobalDraws, HigherWins, Lottery, Noise, NumberedSettings

import voltrl
from voltrl import settings as kinds
from voltrl.collectors.monitor import join_episodes
from voltrl.data.progress import Progress
from voltrl.evaluation.episodes import Evaluator, Place
from voltrl.evaluation.metrics import summarize
from voltrl.learning.scoring import confirmed_score
from voltrl.settings import (
    EvalSettings,
    GymSettings,
    PettingZooSettings,
    RolloutSettings,
    SetupError,
)

NAN = float("nan")
TINY = {"env.num_envs": 2, "rollout.steps": 16, "trainer.enable_progress_bar": False}


def train(env, steps=32, run_dir="run", settings=(), **more):
    return voltrl.train(env, "a2c", steps, run_dir=run_dir, settings=TINY | dict(settings), **more)


def fit(model, data, steps, *callbacks):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    trainer = Trainer(
        callbacks=[voltrl.Budget(steps), *callbacks],
        **{"accelerator": "cpu", "max_epochs": -1, "enable_checkpointing": False, **quiet},
    )
    trainer.fit(model, data)
    return model


def stops(mean, spread, tries, settings, seed):
    """Whether any of so many confirmations of a target of 1 passes."""
    draws = np.random.default_rng(seed)

    def play(_):
        return TensorDict({"return": draws.normal(mean, spread, settings.episodes)}, [20])

    found = (confirmed_score(play, settings, 1, k + 1, "return", ()) for k in range(tries))
    return any(score is not None for score in found)


@pytest.mark.parametrize("confirming", ["auto", 40])
def test_many_tries_do_not_confirm_a_policy_just_below_the_target(confirming):
    settings = EvalSettings(episodes=20, confirm_episodes=confirming)
    assert sum(stops(0.9, 3, 60, settings, seed) for seed in range(20)) <= 2
    assert all(stops(3, 3, 5, settings, seed) for seed in range(5))
    assert stops(1, 0, 1, settings, 0)


@pytest.mark.slow
def test_luck_neither_stops_a_run_nor_names_its_checkpoints():
    run = train(Noise, 1280, stop_at_score=1, settings={"eval.every_steps": 32})
    scores = sorted(score for _, score in logged(run.dir, "eval/score"))
    assert summary(run.dir)["stopped_by"] == "total_steps"
    assert scores[-3] > 1
    # The standard errors are 0.39 and 0.55.
    assert abs(run.score) < 1
    named = [float(file.stem.partition("=")[2]) for file in run.dir.glob("checkpoints/best-*")]
    assert len(named) == 3
    assert fmean(named) < 1.1 < fmean(scores[-3:])


@pytest.mark.parametrize("confirming", [0, 4])
def test_the_score_of_a_stopped_run_took_no_part_in_stopping_it(monkeypatch, confirming):
    def paying(*returns):
        rounds = iter(returns)
        return lambda *_: TensorDict({"return": torch.full([2], next(rounds)).double()}, [2])

    data = voltrl.RolloutDataModule
    monkeypatch.setattr(data, "evaluate", paying(3, 20, 21))
    monkeypatch.setattr(data, "evaluate_further", paying(12, 2, 11, 11))
    monkeypatch.setattr(data, "evaluate_afresh", paying(9))
    settings = {"eval.every_steps": 32, "eval.confirm_episodes": confirming}
    run = train(Noise, 320, stop_at_score=10, settings=settings | {"checkpoint.keep_best": 0})
    expected = [3, 20, 9] if confirming else [3, 9]
    assert [score for _, score in logged(run.dir, "eval/score")] == expected
    assert (run.score, summary(run.dir)["stopped_by"]) == (9, "stop_at_score")


def test_a_fixed_list_is_played_once_however_it_is_shared_out():
    env = NumberedSettings()
    policy = fresh_policy(env)
    parts = [
        Evaluator(env, range(40 + first, 40 + end), EvalSettings(), 16, first)
        for first, end in [(0, 3), (3, 12), (12, 16)]
    ]

    def numbers(episodes, *place):
        played = join_episodes([each.play(policy, episodes, (), Place(*place)) for each in parts])
        return sorted((played["return"].int() - 40).remainder(11).tolist()) if len(played) else []

    assert numbers(100) == numbers(11) == list(range(11))
    assert numbers(4) == [0, 1, 2, 3]
    assert numbers(4, 4) == [4, 5, 6, 7]
    assert numbers(4, 4, 4) == [0, 8, 9, 10]
    assert numbers(4, 4, 8) == [1, 2, 3]
    assert numbers(4, 4, 11) == []
    found = voltrl.evaluate(policy, env, 100)
    assert (found["episodes"], found["return_mean"]) == (11, 5)
    assert found["return_sem"] == pytest.approx(1)


@pytest.mark.slow
def test_workers_play_a_fixed_list_once():
    data = voltrl.RolloutDataModule(
        NumberedSettings(), RolloutSettings(2), EvalSettings(episodes=30), workers=2
    )
    logs = fit(voltrl.A2C(), data, 16).trainer.callback_metrics
    assert (logs["eval/return"], logs["eval/return_sem"]) == pytest.approx((5, 1))


@pytest.mark.parametrize("flag", [True, np.True_, 1, np.float32(1)])
def test_a_flag_that_is_given_only_when_true_becomes_a_rate(flag):
    env = GymSettings("tiny_scores:Lottery", kwargs={"flag": flag})
    found = voltrl.evaluate(fresh_policy(env), env, 100)
    assert 0 < found["info/won"] == found["return_mean"] < 0.5
    assert found["info/prize"] == 7
    assert not any(name.startswith("flag") for name in found)


def test_a_flag_is_false_for_a_rank_a_window_or_an_evaluation_that_never_had_it():
    progress = Progress()
    progress.add(1, {"return": [0.0] * 4})
    progress.add(1, {"return": [0.0] * 6, "info/won": [1.0]})
    assert progress.recent_means()["info/won"] == 0.1
    progress.add(1, {"return": [0.0] * 40})
    assert progress.recent_means() == {"info/won": 0, "return": 0}
    assert summarize(TensorDict({"return": [0.0]}, [1]), "info/won", progress.flags)["score"] == 0
    mixed = {"return": [0.0] * 4, "info/a": [1, 0, NAN, NAN], "flag/info/a": [1, 1, NAN, NAN]}
    assert summarize(TensorDict(mixed, [4]), "info/a")["score"] == 0.25


def test_a_score_that_only_some_episodes_have_is_refused():
    with pytest.raises(SetupError, match="missing from the last info of some episodes"):
        train(Lottery, settings={"env.score": "info/prize"})


@pytest.mark.slow
def test_a_policy_draws_with_itself_and_its_opponents_are_pinned(capsys):
    old = train(HigherWins, run_dir="old")
    for deterministic, decided in [(None, True), (False, True), (True, False)]:
        found = voltrl.evaluate(old, None, 400, deterministic, settings={"env.rival": "old"})
        assert abs(found["return_mean"]) <= 3 * found["return_sem"]
        assert (found["win_rate_vs_rival"] > 0.3) == decided
    assert found["rival"] == str(old.dir)

    shutil.copytree("old", "rival")
    before = PettingZooSettings("tiny_scores:HigherWins", opponents=["rival"]).fingerprints()
    delete = LambdaCallback(on_train_start=lambda *_: shutil.rmtree("rival"))
    players = {"env.rival": "rival", "env.opponents": ["rival"]}
    new = train(HigherWins, run_dir="new", settings=players, callbacks=[delete])
    train(HigherWins, run_dir="rival", seed=1)
    assert list(before) == ["env.opponents"]
    assert before["env.opponents"] != new.env.fingerprints()["env.opponents"]
    with pytest.raises(SetupError, match="has changed since this run played it"):
        voltrl.evaluate(new)
    assert "has changed since" in refusal(capsys, "eval", "new")
    assert evaluate(capsys, "new", "env.rival=rival")["rival"] == str(Path("rival").absolute())


def test_the_runs_own_id_is_played_with_its_arguments_and_wrappers():
    wrappers = [{"path": gymnasium.wrappers.ClipReward, "max_reward": 4}]
    kwargs = {"env.kwargs": {"mean": 5, "spread": 0}}
    run = train(Noise, settings=kwargs | {"env.wrappers": wrappers})

    def score(*arguments, **options):
        return voltrl.evaluate(*arguments, episodes=2, **options)["return_mean"]

    assert score(run) == score(run, Noise) == score(run.policy, "tiny_scores:Noise") == 4
    assert score(run, settings={"env.kwargs.mean": 3}) == 3
    assert score(run.dir, trust=True) == score(str(run.dir), Noise, trust=True) == 4
    assert score(run.dir, settings={"env.wrappers": []}) == 5
    for arguments in [(run.dir,), (voltrl.load(run.dir), Noise)]:
        with pytest.raises(SetupError, match=r"needs .*ClipReward"):
            score(*arguments)


def test_evaluate_leaves_the_callers_random_streams_as_they_were():
    policy = fresh_policy(GymSettings("tiny_scores:GlobalDraws"))
    seed_everything(5, verbose=False)
    expected = GlobalDraws().draw()
    seed_everything(5, verbose=False)
    voltrl.evaluate(policy, lambda: GlobalDraws(), 2)
    assert GlobalDraws().draw() == expected


def data_for(kind, evaluation):
    draws, rollout = GymSettings("tiny_scores:GlobalDraws", 2), RolloutSettings(8)
    if kind == "es":
        model = voltrl.ES(kinds.ESSettings(batch_size=2))
        return model, voltrl.PopulationDataModule(draws, rollout, evaluation, 0)
    if kind == "replay":
        replay = kinds.TransitionSettings(capacity=500, warmup=8, batch_size=8)
        return voltrl.DQN(), voltrl.TransitionDataModule(
            draws, rollout, replay, evaluation, workers=0
        )
    env = {
        "plain": draws,
        "shared": GymSettings("tiny_scores:SharedDraws", 2),
        "opponents": PettingZooSettings(
            "tiny_scores:HigherWins", 2, opponents=["pool", "random"], rival="random"
        ),
        "one instance": GymSettings(draws.id, 1, single_instance=True),
    }[kind]
    return voltrl.A2C(), voltrl.RolloutDataModule(env, rollout, evaluation, 0)


@pytest.mark.parametrize("kind", ["plain", "shared", "es", "replay", "opponents", "one instance"])
def test_how_often_a_run_evaluates_does_not_change_what_it_learns(kind):
    def weights(**evaluation):
        seed_everything(0, verbose=False)
        model = fit(*data_for(kind, EvalSettings(**evaluation)), 96)
        assert model.progress.updates
        return model.policy.state_dict()

    often = weights(every_steps=16, episodes=3, at_start=True, deterministic=False)
    torch.testing.assert_close(often, weights(episodes=1), rtol=0, atol=0)


@pytest.mark.parametrize(("every", "rollouts"), [("auto", 500), (50_000, 25)])
def test_only_auto_spaces_out_the_evaluations_of_one_instance(every, rollouts):
    env = GymSettings("tiny_tensors:Lab", 256, single_instance=True)
    data = voltrl.RolloutDataModule(env, RolloutSettings(8), EvalSettings(every), workers=0)
    data.setup("test")
    assert data.batches_per_epoch == rollouts
    data.close()


@pytest.mark.parametrize("name", ["rollout", "eval", "worker", "workers"])
@pytest.mark.parametrize("wrong", [{}, kinds.PolicySettings()])
def test_an_object_of_the_wrong_kind_is_refused(name, wrong):
    with pytest.raises(SetupError, match=f"^{name} cannot be"):
        voltrl.RolloutDataModule("CartPole-v1", **{name: wrong})


def test_a_score_that_a_callback_stopped_on_is_measured_again():
    stop = EarlyStopping("eval/score", mode="max", stopping_threshold=1, patience=99)
    run = train(Noise, 3200, settings={"eval.every_steps": 32}, callbacks=stop)
    (_, lucky), (steps, fresh) = logged(run.dir, "eval/score")[-2:]
    assert lucky > 1
    assert (run.score, summary(run.dir)["env_steps"]) == (fresh, steps)
    assert fresh != lucky


def test_a_lucky_score_does_not_come_back_when_a_run_is_extended():
    often = {"eval.every_steps": 32}
    run = train(Noise, 192, settings=often)
    chosen_by = {
        f"best-{steps}-score={score:.4g}" for steps, score in logged(run.dir, "eval/score")
    }
    train(Noise, 224, settings=often | {"checkpoint.keep_best": 9}, stop_at_score=run.score - 1e-9)
    assert summary(run.dir)["env_steps"] == 224
    assert chosen_by.isdisjoint(file.stem for file in run.dir.glob("checkpoints/best-*"))
