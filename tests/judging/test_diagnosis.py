import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from harness import learn, refusal, summary
from tiny_faults import Harvest, Roshambo, Stale
from tiny_users import Cue, OnlyOne
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

import voltrl
from voltrl.cli import main
from voltrl.evaluation.survey import Survey
from voltrl.runs.diagnosis import diagnose
from voltrl.runs.diagnosis.evidence import Evidence
from voltrl.settings import SetupError

PLATEAU = np.minimum(np.linspace(0, 30, 40), 10)


def kinds(findings):
    return [finding["kind"] for finding in findings]


def made_up(returns, unit=1, columns=(), final=(), random=(), score=None, **algo):
    """A run with these training returns. Random play scores 0, and episodes deviate by 1."""
    folder, score = Path(f"run{unit}"), unit * (returns[-1] if score is None else score)
    steps = 1000 * np.arange(1, len(returns) + 1)
    table = {"env_steps": steps, "wall_seconds": steps, "episodes": steps / 20}
    table |= {"train/return": unit * np.array(returns), **dict(columns)}
    table |= {"eval/score": [*[""] * (len(steps) - 1), score]}
    rows = [table, *zip(*table.values(), strict=True)]
    folder.mkdir()
    (folder / "metrics.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))
    (folder / "config.yaml").write_text(yaml.safe_dump({"algo": algo, "eval": {"episodes": 10}}))
    (folder / "defaults.json").write_text(json.dumps({"plain": {"algo.lr": 0.004}}))
    both = {"steps": 2000, "episodes": 100, "score_std": unit, "even_entropy": 0.69}
    both |= {"least_reward": -unit, "most_reward": unit}
    surveys = {
        "random": Survey(score=0, **both | dict(random)),
        "final": Survey(score=score, **both | dict(final)),
    }
    record = {
        "format": 2,
        "status": "finished",
        "surveys": {k: asdict(x) for k, x in surveys.items()},
    }
    (folder / "summary.json").write_text(json.dumps(record))
    return diagnose(folder)


CASES = {
    "": lambda unit: made_up(PLATEAU, unit),
    "still_improving": lambda unit: made_up(np.linspace(0, 10, 40), unit),
    "got_worse": lambda unit: made_up([*PLATEAU, 8, 6, 4, 4], unit),
    "greedy_is_worse": lambda unit: made_up(PLATEAU, unit, score=2),
    "no_better_than_random": lambda unit: made_up(0.1 * np.sin(range(40)), unit),
    "actions_saturated": lambda unit: made_up(PLATEAU, unit, final={"at_bounds": 0.97}),
    "discount_too_short": lambda unit: made_up(PLATEAU, unit, final={"delay": 60}, gamma=0.9),
    "values_diverged": lambda unit: made_up(
        PLATEAU, unit, {"learn/q": unit * np.geomspace(1, 1e3, 40)}, gamma=0.99
    ),
    "entropy_collapsed": lambda unit: made_up(
        PLATEAU, unit, {"learn/entropy": 0.69 * 0.5 ** np.arange(40)}, lr=0.1
    ),
}


@pytest.mark.parametrize("kind", CASES)
def test_a_course_of_learning_gets_its_one_finding_in_any_units(kind):
    for unit in (1e-9, 1, 1e9):
        assert kinds(CASES[kind](unit)) == kind.split()


def test_the_evidence_has_the_runs_figures_and_the_advice_a_setting():
    (finding,) = made_up([*PLATEAU, 8, 6, 4, 4], lr=0.1)
    assert finding["evidence"].endswith("and is 4 at 44,000.")
    assert "algo.lr=0.004" in finding["advice"]


def test_noise_on_a_plateau_is_seldom_a_finding():
    random = np.random.default_rng(0)
    noisy = (PLATEAU / 4 + random.normal(size=40) / 50**0.5 for _ in range(20))
    assert not any(made_up(each.tolist(), unit) for unit, each in enumerate(noisy, 1))


def test_a_healthy_run_shows_random_play_and_has_no_finding(capsys):
    run = learn(Cue)
    assert summary(run.dir)["random_score"] == pytest.approx(2, abs=0.3)
    said = capsys.readouterr()
    assert "where random play scores" in said.out
    assert "evaluation score 4" in said.out
    assert "training return" in said.err
    assert run.diagnose() == []
    assert "Finding" not in said.out
    (_, line) = run.plot().axes[0].lines
    assert line.get_ydata()[0] == summary(run.dir)["random_score"]
    main(["diagnose", "run"])
    assert capsys.readouterr().out == "Nothing is amiss.\n"
    assert "holds no run" in refusal(capsys, "diagnose", ".")


@pytest.mark.parametrize("env", [Cue, OnlyOne])
def test_the_surveys_change_nothing_in_training(env):
    often = {"eval.every_steps": 256, "env.num_envs": 1 if env is OnlyOne else 8}
    runs = [learn(env, 768, f"{x}", often | {"eval.surveys": x}) for x in (True, False)]
    torch.testing.assert_close(*(run.policy.state_dict() for run in runs), rtol=0, atol=0)
    assert runs[0].score == runs[1].score
    assert [list(summary(run.dir)["surveys"]) for run in runs] == [["random", "final"], []]


def test_an_extended_run_keeps_its_random_line():
    before = summary(learn(Cue, 256).dir)["surveys"]
    after = summary(learn(Cue, 1536).dir)["surveys"]
    assert after["random"] == before["random"]
    assert after["final"]["score"] == 4


def test_a_survey_measures_the_delay_of_a_reward_and_the_run_ends_with_the_finding(capsys):
    blind = {"algo.lr": 0, "policy.initial_logits": [[0, 9], [1, 0]]}
    run = learn(Harvest, 1024, settings=blind | {"algo.gamma": 0.8, "env.kwargs.pay": 1e-4})
    seen = summary(run.dir)["surveys"]["random"]
    assert seen["delay"] == 40
    assert seen["discounted"] == pytest.approx(seen["score"] * 0.8**39, rel=0.2)
    (line,) = (x for x in capsys.readouterr().out.splitlines() if "discount_too_short" in x)
    assert "algo.gamma=0.99," in line
    main(["diagnose", "run", "--json"])
    assert json.loads(capsys.readouterr().out) == run.diagnose()


def test_faults_in_an_environment_are_named():
    assert kinds(learn(Cue, 256, "unpaid", {"env.kwargs.pay": 0}).diagnose()) == ["no_reward"]
    assert "constant_observation" in kinds(learn(Stale, 512).diagnose())


def test_self_play_that_sums_to_nothing_is_no_finding():
    assert learn("tiny_faults:Roshambo", 512).diagnose() == []


def test_two_agents_that_earn_apart_are_not_taken_for_opponents():
    class Apart(Roshambo):
        def step(self, actions):
            seen, _, *rest = super().step(actions)
            return seen, {agent: action - 1 for agent, action in actions.items()}, *rest

    surveys = summary(learn(Apart, 256).dir)["surveys"]
    assert not surveys["random"]["is_opposed"]


def test_a_small_reward_now_in_place_of_a_large_one_later_is_the_discounts_fault():
    quick = {"delay": 1, "score_std": 0}
    findings = made_up(PLATEAU, final=quick, random={"delay": 20, "best_score": 30}, gamma=0.8)
    assert kinds(findings) == ["discount_too_short"]


def test_a_curriculum_that_gets_harder_is_no_finding():
    assert made_up([*PLATEAU, 8, 6, 4, 4], final={"has_curriculum": True}) == []


def test_a_run_that_ended_on_nan_has_diverged():
    with pytest.raises(SetupError, match="NaN"):
        learn(Cue, settings={"algo.lr": 1e30, "algo.optimizer": "adam"})
    assert "values_diverged" in kinds(diagnose(Path("run")))


def test_damaged_surveys_are_refused_by_name():
    made_up(PLATEAU)
    Path("run1/summary.json").write_text('{"format": 2, "surveys": {"random": {"score": "<b>"}}}')
    with pytest.raises(SetupError, match="surveys in"):
        diagnose(Path("run1"))


def test_an_environment_that_fails_under_the_survey_still_trains(caplog):
    class Choosy(Cue):
        def reset(self, *, seed=None, options=None):
            assert seed is None or seed < 2**30 - 9 or seed >= 2**30
            return super().reset(seed=seed)

    assert summary(voltrl.train(Choosy, total_steps=1).dir)["random_score"] is None
    assert "survey of random play is left out" in caplog.text


def test_a_setting_that_a_buffer_has_forced_is_not_taken_for_a_change():
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100), batch_size=8)
    quick = {"eval.episodes": 1, "eval.surveys": False, "workers": 0}
    run = voltrl.train("CartPole-v1", "dqn", 64, replay_buffer=buffer, settings=quick)
    assert Evidence(run.dir).changed("algo.n_step", "eval.episodes") == {"eval.episodes": 10}
