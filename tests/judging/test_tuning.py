import json
import signal
from pathlib import Path

import pytest
from harness import refusal, running, summary, wait_for
from optuna.distributions import FloatDistribution
from optuna.samplers import GridSampler
from tiny_users import Cue

import voltrl
from voltrl.cli import main
from voltrl.plugins import offered
from voltrl.runs.building import completed
from voltrl.runs.comparing import group_runs, read_runs
from voltrl.runs.resolver import resolve_call
from voltrl.runs.search.searching import _best_of
from voltrl.runs.search.space import Space
from voltrl.settings import SetupError
from voltrl.utils.flat import flatten

QUICK = {"rollout.steps": 32, "eval.episodes": 8, "eval.surveys": False}
WORDS = ("algo=ppo", "env=gym", "env.id=tiny_faults:Fragile", "rollout.steps=32", "run_dir=search")


@pytest.mark.parametrize("algo", offered("algos"))
def test_each_algorithms_space_has_its_defaults_and_only_valid_values(algo):
    data = {"dataset": "data.npz"} if algo == "iql" else {}
    start = flatten(resolve_call({"algo": algo, "env": "cartpole"}, data).config)
    usual = offered("algos")[algo].search_space
    space = Space.around(usual, start, {"algo.gamma"})
    left_out = {"algo.gamma", *["replay.updates_per_step"] * bool(data)}
    assert space.distributions.keys() == usual.keys() - left_out
    assert space.settings(space.drawn(start)) == {key: start[key] for key in space.distributions}
    for end in (0, -1):
        ends = {key: values[end] for key, values in usual.items() if key in start}
        completed(resolve_call({"algo": algo, "env": "cartpole"}, data | ends))


def test_a_range_has_the_default_only_if_that_lies_in_it():
    space = Space({"a": FloatDistribution(1, 2), "b": FloatDistribution(1, 2), "c": [3, 1, 2]})
    assert space.drawn({"a": 1.5, "b": "auto", "c": 3}) == {"a": 1.5, "c": 2}


@pytest.mark.slow
def test_several_good_runs_outweigh_a_lucky_one():
    runs = [(0, 900), (1, 500), (2, 450), (3, 0), (4, 10), (5, 20), (2, 430), (6, 999), (6, None)]
    trials = [
        {"settings": {"n": n} if n else {}, "score": score, "error": score is None or None}
        for n, score in runs
    ]
    # With the typical 20, they average 260 and 300. The defaults and a failure never win.
    assert _best_of(trials) == 2
    assert _best_of(trials[:6]) == 1


def test_a_search_outlasts_failures_confirms_its_winner_and_can_be_extended(capsys):
    class Local(Cue):
        def __init__(self, fault="none"):
            from tiny_faults import Fragile

            self.pay, self.fault = (3 if fault == "rich" else 1), fault
            self.answer = Fragile.answer.__get__(self) if fault in ("nan", "crash") else self.answer

    space = {"env.kwargs.fault": ["crash", "nan", "rich"]}

    def tune(trials, **more):
        sampler = GridSampler({"env.kwargs.fault": [0, 1, 2]}, seed=0)
        sampler.after_trial = lambda *_: None
        options = {"space": space, "seeds": 5, "jobs": 1, "sampler": sampler} | more
        return voltrl.tune(Local, "ppo", trials, 768, run_dir="s", settings=QUICK, **options)

    found = tune(4)
    assert found.trials[0] == {"settings": {}, "score": 4, "error": None}
    errors = {x["settings"]["env.kwargs.fault"]: x["error"] for x in found.trials[1:]}
    assert "status 3" in errors["crash"]
    assert "NaN" in errors["nan"]
    assert found.settings == {"env.kwargs.fault": "rich"}
    assert (found.scores, found.difference) == ({"winner": [12] * 5, "defaults": [4] * 5}, 8)
    assert "Use: env.kwargs.fault=rich" in capsys.readouterr().out
    labels = [group.label for group in group_runs(read_runs([Path("s/confirmed")], "eval/score"))]
    assert labels == [f"trial-{1 + [*errors].index('rich')}", "defaults"]

    before = {file: file.stat().st_mtime_ns for file in Path("s").rglob("*.json")}
    assert tune(4) == found
    assert before == {file: file.stat().st_mtime_ns for file in Path("s").rglob("*.json")}
    with pytest.raises(SetupError, match="differs in seed"):
        tune(4, seed=1)


@pytest.mark.slow
def test_an_interrupted_search_goes_on_and_says_that_the_defaults_are_as_good(capsys):
    words = ["tune", *WORDS, "total_steps=1024", "algo.lr=tag(log,interval(0.005,0.01))"]
    words += ["--trials=4", "--seeds=2", "--jobs=1"]
    with running("-m", "voltrl", *words) as process:
        wait_for(Path("search/trials/1/summary.json").exists, process)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    first = summary(Path("search/trials/0"))
    main(words)
    assert "the defaults are as good" in capsys.readouterr().out
    (result,) = (json.loads(file.read_text()) for file in Path("search").glob("result-*"))
    assert ([x["score"] for x in result["trials"]], result["settings"]) == ([4] * 4, {})
    assert summary(Path("search/trials/0")) == first


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["algo.lrr=1,2"], "Did you mean algo.lr?"),
        (["algo.epochs=1,many"], "algo.epochs cannot take many"),
        (["algo.lr=tag(log,interval(0,1))"], "cannot try"),
        (["seed=1,2"], "gives each trial its seed"),
        (["devices=2"], "devices=1"),
        (["--trials=1"], "trials"),
        pytest.param(["env.kwargs.nothing=1"], "could not start", marks=pytest.mark.slow),
    ],
)
def test_a_search_that_cannot_work_is_refused_and_leaves_nothing(words, cause, capsys):
    assert cause in refusal(capsys, "tune", *WORDS, "--jobs=1", *words)
    assert not list(Path().iterdir())


def test_a_folder_with_other_files_is_left_alone(capsys):
    Path("search/trials").mkdir(parents=True)
    assert "is no search" in refusal(capsys, "tune", *WORDS)
    assert "voltrl tune" in refusal(capsys, "train", "-m", "hydra/sweeper=optuna", *WORDS)
