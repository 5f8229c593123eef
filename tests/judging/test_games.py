import json
from io import StringIO

import numpy as np
import pytest
from harness import learn, refusal
from tiny_bridge import pbn, write

import voltrl
from voltrl.cli import main
from voltrl.evaluation import ratings

FROZEN = {"algo.lr": 0, "rollout.steps": 1, "algo.epochs": 1, "eval.episodes": 2}


def always(option, name):
    logits = [[each, 30 * (each == option)] for each in range(3)]
    learn("tiny_faults:Roshambo", 8, name, FROZEN | {"policy.initial_logits": logits})


def tournament(capsys, *words):
    capsys.readouterr()
    main(["tournament", *words])
    return " ".join(capsys.readouterr().out.split())


def play(capsys, monkeypatch, typed, *words):
    capsys.readouterr()
    monkeypatch.setattr("sys.stdin", StringIO("\n".join(typed) + "\n"))
    main(["play", "run", *words])
    return capsys.readouterr().out


def test_three_wins_in_four_are_191_points_of_elo():
    wins = np.array([[0, 3000], [1000, 0]])
    assert np.diff(ratings.ratings(wins, 0 * wins)) == pytest.approx(-400 * np.log10(3), abs=0.2)


def test_the_intervals_cover_the_true_ratings_about_as_often_as_they_say():
    true, random, covered = np.array([-150, 0, 150]), np.random.default_rng(0), []
    for _ in range(25):
        won = np.triu(random.binomial(60, 1 / (1 + 10 ** ((true - true[:, None]) / 400))), 1)
        low, high = ratings.intervals(won + np.triu(60 - won, 1).T, 0 * won)
        covered += [*((low <= true) & (true <= high))]
        assert (high - low).max() < 130
    assert np.mean(covered) > 0.85


@pytest.mark.parametrize(
    ("won", "lost", "is_clear"),
    # The critical values of a printed table of the sign test, at 5% on two sides.
    [(0, 0, 0), (2, 0, 0), (5, 0, 0), (6, 0, 1), (14, 6, 0), (15, 5, 1), (60, 40, 0), (61, 39, 1)],
)
def test_a_lead_counts_only_where_equal_players_would_seldom_have_it(won, lost, is_clear):
    assert ratings.beats(np.array([[0, won], [lost, 0]])) == ({(0, 1)} if is_clear else set())


def test_a_tournament_finds_a_circle_and_plays_both_sides_equally(capsys):
    for option, name in [(0, "rock"), (1, "paper"), (2, "scissors"), (0, "stone")]:
        always(option, name)
    said = tournament(capsys, "rock", "paper", "scissors", "--games", "10")
    assert "rock beats scissors, which beats paper, which beats rock" in said
    found = json.loads(
        tournament(capsys, "rock", "stone", "env.kwargs.home=true", "--games=14", "--json")
    )
    assert (found["wins"], found["beats"]) == ([[0, 7], [7, 0]], [])
    assert "numbered_every_steps" in refusal(capsys, "tournament", "rock")


def test_the_later_checkpoints_of_self_play_are_rated_higher(capsys):
    quick = {"algo.optimizer": "adam", "algo.lr": 0.01, "checkpoint.numbered_every_steps": 256}
    learn("tiny_scores:HigherWins", settings=quick)
    said = tournament(capsys, "run", "--most", "2", "--games", "200")
    assert "1 256 steps" in said
    assert "The later checkpoint is better in 1 of 1 pairings, and the earlier in 0" in said


def test_a_person_sees_the_board_and_is_asked_again_after_a_wrong_move(capsys, monkeypatch):
    lowest_first = {"policy.initial_logits": [[0, 80], [8, 0]]}
    learn("pettingzoo.classic.tictactoe_v3", 8, settings=FROZEN | lowest_first)
    said = play(capsys, monkeypatch, ["2", "2", "nine", "", " 4 ", "6"])
    assert "O 1 X\n3 4 5\n6 7 8\nLegal moves: 1 3 4 5 6 7 8" in said
    assert "'2' is not a legal move" in said
    assert "'nine' is not a move" in said
    assert "You win" in said
    assert "You lose" in play(capsys, monkeypatch, ["8", "7"], "--seat", "1")
    assert play(capsys, monkeypatch, ["q"]).endswith("Stopped.\n")


def test_a_move_made_at_the_same_time_is_shown_only_after_the_persons(capsys, monkeypatch):
    always(0, "run")
    said = play(capsys, monkeypatch, ["1"], "--seat", "1")
    assert said.index("Your move") < said.index("The policy plays 0") < said.index("You win")


@pytest.mark.slow
def test_a_person_bids_one_hand_of_bridge_and_sees_no_other_until_the_end(capsys, monkeypatch):
    passing = {"policy.initial_logits": [[0, 50], [1, 0]], "env.num_envs": 2, "tuned": "none"}
    voltrl.train("bridge", total_steps=2, run_dir="run", settings=FROZEN | passing)
    said = play(capsys, monkeypatch, ["x", "8s", "7 s"], f"env.eval_deals={write(pbn())}")
    before, _, after = said.rpartition("Your move")
    assert before.count("AKQJT98765432") == 1
    assert "'x' is not a legal move" in before
    # The policy passes the board out, and a grand slam's 1,510 points are 17 IMPs.
    assert "7S by N, 13 tricks, NS +1510" in after
    assert "IMPs to you: +17" in after


def test_a_task_for_one_agent_has_neither_a_tournament_nor_a_game(capsys):
    learn("tiny_users:Cue", 512, settings={"checkpoint.numbered_every_steps": 256})
    assert "voltrl compare" in refusal(capsys, "tournament", "run")
    assert "several agents" in refusal(capsys, "play", "run")
