import json
import sys

import gymnasium
import numpy as np
import pytest
from harness import learn, refusal
from hypothesis import given, strategies as st
from scipy import stats
from tiny_faults import Roshambo, Windfall, act
from tiny_users import Cue

import voltrl
from voltrl.cli import main
from voltrl.evaluation.differences import paired_difference
from voltrl.settings import SetupError


def wait(observation, mask):
    return 0


class Model:
    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        return int(observation[0]), None


def test_every_kind_of_player_is_evaluated():
    run = learn(Cue)
    for player in (run, run.dir, run.policy, Model(), lambda seen, mask: int(seen[0])):
        assert voltrl.evaluate(player, Cue, 20)["return_mean"] == 4
    assert voltrl.evaluate("random", Cue, 400)["return_mean"] == pytest.approx(2, abs=0.2)


def test_each_episode_is_the_same_for_all_players_however_the_earlier_ones_went(capsys):
    found = voltrl.compare({"wait": wait, "act": act, "again": wait}, Windfall, 50)
    assert found["act"]["return_sem"] > 20
    assert [x["difference"] for x in found.values()] == pytest.approx([0, 1, 0])
    assert [x["difference_sem"] for x in found.values()] == pytest.approx([0, 0, 0])
    assert found["act"].keys() >= voltrl.evaluate(act, Windfall, 2).keys()
    said = capsys.readouterr().out
    assert "act is better than wait" in said
    assert "between again and wait is within noise" in said


def test_a_rule_plays_with_the_arguments_of_the_run_beside_it():
    run = learn(Cue, 256, settings={"env.kwargs.pay": 10})
    for env in (None, Cue):
        found = voltrl.compare({"rule": Model(), "run": run}, env, 4)
        assert found["rule"]["score"] == 40


def test_runs_from_other_environments_play_in_the_first_unless_they_could_not(capsys):
    plain, rich = learn(Cue, run_dir="plain"), learn(Cue, settings={"env.kwargs.pay": 10})
    assert voltrl.compare({"plain": plain, "rich": rich}, episodes=4)["rich"]["score"] == 4
    assert "rich was trained with another env.kwargs" in capsys.readouterr().err
    wrapper = {"path": gymnasium.wrappers.ClipReward, "max_reward": 0.5}
    wrapped = learn(Cue, 256, "wrapped", {"env.wrappers": [wrapper]})
    with pytest.raises(SetupError, match=r"another env\.wrappers"):
        voltrl.compare({"plain": plain, "wrapped": wrapped})


def test_the_command_takes_runs_random_play_and_functions(capsys):
    learn("tiny_users:Cue")
    capsys.readouterr()
    main(["compare", "random", "run", "tiny_faults:act", "env.kwargs.pay=2", "--json"])
    found = json.loads(capsys.readouterr().out)
    assert (found["run"]["score"], found["run"]["verdict"]) == (8, "better")
    assert found["tiny_faults:act"]["verdict"] == "within noise"
    assert "two players" in refusal(capsys, "compare", "run")
    assert "named twice" in refusal(capsys, "compare", "run", "run")
    assert "Only a run" in refusal(capsys, "compare", "random", "tiny_faults:act")


def test_players_that_would_only_meet_themselves_are_refused():
    players = {"random": "random", "paper": act}
    with pytest.raises(SetupError, match=r"env\.rival=random"):
        voltrl.compare(players, Roshambo)
    assert voltrl.compare(players, Roshambo, 4, settings={"env.rival": "random"})["paper"]["rival"]


def test_a_received_folder_stays_off_the_path_when_another_run_is_named(monkeypatch):
    folders = [learn("CartPole-v1", 1, name).dir for name in ("theirs", "mine")]
    monkeypatch.chdir(folders[0])
    main(["compare", ".", "../mine", "--episodes=2"])
    assert str(folders[0]) not in sys.path


@given(st.integers(2, 60), st.integers(0, 1000))
def test_a_difference_has_the_interval_of_a_paired_t_test(count, seed):
    one, other = np.random.default_rng(seed).normal(size=(2, count))
    found, (low, high) = (
        paired_difference(one, other),
        stats.ttest_rel(one, other).confidence_interval(),
    )
    assert found.mean == pytest.approx((low + high) / 2)
    assert found.margin == pytest.approx((high - low) / 2, rel=0.02)


def test_a_few_pairs_that_all_differ_alike_decide_nothing():
    verdicts = [paired_difference([0.1] * count, 0).verdict for count in (2, 3, 4, 5)]
    assert verdicts == ["within noise"] * 3 + ["better"]
