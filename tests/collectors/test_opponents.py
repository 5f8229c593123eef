from pathlib import Path

import numpy as np
import pytest
import torch
from harness import evaluate, fit, fresh_policy, logged, parallel, play, train
from pettingzoo.classic import tictactoe_v3

from voltrl.collectors.opponents import OpponentPool, OpponentWrapper
from voltrl.collectors.rollouts import RolloutCollector
from voltrl.envs.adapters.common import sides_of
from voltrl.envs.making import make_env
from voltrl.evaluation.episodes import Evaluator
from voltrl.evaluation.metrics import summarize
from voltrl.policies.stored import policy_weights, read_checkpoint
from voltrl.settings import EvalSettings, PettingZooSettings, PongDuelSettings, SetupError

ID = "pettingzoo.classic.tictactoe_v3"
COMMAND = ("algo=a2c", "env=pettingzoo", f"env.id={ID}")


def tictactoe(**settings):
    return PettingZooSettings(ID, **settings)


def preferring(order):
    """A policy that all but surely takes the first free square in this order."""
    policy = fresh_policy(tictactoe())
    policy.groups[0].action_head.linear.bias.data[list(order)] = -50 * torch.arange(9.0)
    return policy


def test_a_turn_based_game_is_passed_on_unchanged():
    squares = [0, 3, 1, 4, 2]
    steps = play(make_env(tictactoe(), [0]), np.repeat(squares, 2).reshape(5, 1, 2))[0]
    game = tictactoe_v3.env()
    game.reset()
    for turn, step in enumerate(steps):
        mover = step["agents"][turn % 2]
        assert step["agents", "active_mask"].tolist() == [turn % 2 == 0, turn % 2 == 1]
        assert np.array_equal(mover["observation", "observation"], game.last()[0]["observation"])
        assert np.array_equal(mover["action_mask"], game.last()[0]["action_mask"])
        game.step(squares[turn])
    assert steps["next", "agents", "reward"].tolist() == [[0, 0]] * 4 + [[1, -1]]
    assert steps["next", "done"].tolist() == [0, 0, 0, 0, 1]


def test_the_loser_is_charged_on_its_own_last_move():
    rows = (
        RolloutCollector(tictactoe(), [0], 7, preferring(range(9)))
        .collect(0)
        .groups["agents"]
        .steps
    )
    first, second = (rows["reward"][slot, rows["valid"][slot]].tolist() for slot in (0, 1))
    assert (first, second) == ([0, 0, 0, 1], [0, 0, -1])


def test_against_a_rival_only_the_learners_moves_are_kept_and_sides_alternate():
    env = tictactoe(opponents=["tiny_opponents:last_free"])
    rollout = RolloutCollector(env, [0], 10, preferring(range(9))).collect(0)
    rows = rollout.groups["agents"].steps
    moves = [rows["raw_action"][slot, rows["valid"][slot], 0].tolist() for slot in (0, 1)]
    # Each fills its own row, so whoever begins wins.
    assert moves == [[0, 1, 2], [0, 1]]
    assert rollout.episodes["return"].tolist() == [1, -1]


@pytest.mark.slow
def test_each_rival_gets_its_own_figures():
    env = tictactoe(other_rivals=["tiny_opponents:first_free"])
    played = Evaluator(env, range(50), EvalSettings()).play(
        preferring([4, 3, 5, 0, 1, 2, 6, 7, 8]), 100
    )
    found = summarize(played, "return")
    # The middle row is done in time if it begins; otherwise the top row is done first.
    assert found["win_rate_vs_first_free"] == found["loss_rate_vs_first_free"] == 0.5
    assert found["return_vs_first_free_sem"] == pytest.approx(99**-0.5)
    assert found["score"] == found["return_vs_rival"] > 0.2


@pytest.mark.slow
def test_two_random_players_score_as_is_known():
    env = tictactoe()
    evaluator = Evaluator(env, range(100), EvalSettings(deterministic=False))
    found = summarize(evaluator.play(fresh_policy(env), 600), "return")
    # Of random games, 8 in 63 are drawn.
    assert found["win_rate_vs_rival"] == pytest.approx(55 / 126, abs=0.06)
    assert found["loss_rate_vs_rival"] == pytest.approx(55 / 126, abs=0.06)


def test_the_pool_keeps_the_latest_selves_frozen():
    policy = preferring(range(9))
    match = OpponentWrapper(
        make_env(tictactoe(), range(1, 41)), ["pool"], 1, OpponentPool(2, 10), policy
    )
    for version, square in [(0, 1), (10, 2), (15, 3), (20, 4)]:
        policy.load_state_dict(preferring(np.roll(range(9), -square)).state_dict())
        match.offer_to_pool(policy, version)
    policy.load_state_dict(preferring(range(9)).state_dict())
    match.reset_envs(torch.ones(40, dtype=torch.bool))
    with torch.no_grad():
        step = play(match, np.zeros((1, 40, 2), int))[:, 0]
    boards = step["next", "agents", "observation", "observation"][:, 0].flatten(1, 2).sum(-1)
    assert set(boards.argmax(1)[~step["agents", "active_mask"].any(1)].tolist()) == {2, 4}


@pytest.mark.parametrize("workers", [pytest.param(0, marks=pytest.mark.exhaustive), 1])
@pytest.mark.slow
def test_the_policy_that_a_run_started_from_stays_its_opponent_when_its_file_has_gone(workers):
    settings = (*COMMAND, "tuned=none", "eval.episodes=2", "env.opponents=[init_from]")
    source = train(*settings, "total_steps=256", "workers=0").rename("source")
    # Only games against an opponent have a winner.
    assert "train/win_rate" not in (source / "metrics.csv").read_text()
    # From either side, it takes the squares in their order.
    stored = torch.load(source / "checkpoints" / "last.ckpt")
    (bias,) = (x for key, x in stored["state_dict"].items() if "action_head.linear.bias" in key)
    bias.copy_(-0.3 * torch.arange(9.0))
    torch.save(stored, "start.ckpt")

    settings += ("init_from=start.ckpt", f"workers={workers}", "algo.lr=0.01")
    settings += ("algo.critic_lr_factor=1",)
    # A rate that falls to 0 at each budget would leave too little of these few steps.
    settings += ("algo.lr_schedule=constant",)
    train(*settings, "total_steps=2000")
    Path("start.ckpt").unlink()
    run = train(*settings, "total_steps=12000")
    assert logged(run, "train/win_rate")[-1][1] > 0.9
    initial = read_checkpoint(run)["RolloutDataModule"]["pool"]["initial"]
    torch.testing.assert_close(initial, policy_weights(stored), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_self_play_stops_losing_to_a_random_player(capsys):
    run = train(*COMMAND)
    (start, before), *_ = logged(run, "eval/loss_rate_vs_rival")
    assert start == 0
    assert before > 0.15
    assert evaluate(capsys, run, "--episodes", 400)["loss_rate_vs_rival"] <= 0.02


@pytest.mark.slow
def test_a_checkpoint_is_a_rival_in_training_and_in_evaluation(capsys):
    tiny = ("total_steps=1", "eval.episodes=2")
    train(*COMMAND, *tiny, "policy=gru", "policy.critic=central").rename("old")
    run = train(*COMMAND, *tiny, "env.opponents=[old,pool,self,random]", "env.other_rivals=[old]")
    found = evaluate(capsys, "old", "env.rival=old", "--episodes", 2, "--no-sample")
    # The same game twice, from either side.
    assert found["return_vs_rival"] == 0
    assert "return_vs_old" in evaluate(capsys, run, "--episodes", 2)


@pytest.mark.slow
def test_a_stored_function_is_imported_only_on_trust(capsys):
    run = train(*COMMAND, "total_steps=1", "eval.episodes=2", "env.rival=tiny_opponents:first_free")
    with pytest.raises(SystemExit):
        evaluate(capsys, run)
    assert "--trust" in capsys.readouterr().err
    trusted = evaluate(capsys, run, "--trust")
    assert trusted == evaluate(capsys, run, "env.rival=tiny_opponents:first_free")


def test_a_game_without_turns_takes_rivals_too():
    env = PongDuelSettings(opponents=["random"], frame_size=8)
    rollout = RolloutCollector(env, [0, 1], 5, fresh_policy(env)).collect(0)
    assert rollout.groups["agents"].steps["valid"].sum(1).tolist() == [5, 0, 0, 5]


def test_sides_are_two_agents_or_two_kinds_of_name():
    assert sides_of(["p_1"], ["p_0", "p_1"]) == (1,)
    assert sides_of(["red_1", "blue_0"], ["red_0", "red_1", "blue_0"]) == (0, 1)
    assert sides_of(["p_0"], ["p_0", "p_1", "p_2"]) == ()


def test_a_rival_that_cannot_play_is_refused_before_training():
    with pytest.raises(SetupError, match="Did you mean random"):
        tictactoe(rival="randon")
    with pytest.raises(SetupError, match="Cannot import the opponent"):
        fit(tictactoe(rival="tiny_opponents:nobody"), 1000)
    unlike = parallel("Unlike")
    unlike.rival = "random"
    with pytest.raises(SetupError, match="two sides"):
        fit(unlike, 1000)
