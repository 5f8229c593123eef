"""Figures from `info`."""

import csv
from pathlib import Path

import gymnasium
import pytest
from harness import evaluate, learn, logged
from tiny_parallel import Swap
from tiny_users import Cue, Reporting

import voltrl
from voltrl.cli import main
from voltrl.settings import SetupError

pytestmark = pytest.mark.slow


def vector(mode):
    return gymnasium.vector.SyncVectorEnv([Reporting] * 8, autoreset_mode=mode)


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (Reporting, {}),
        (Reporting, {"algo": "appo", "workers": 2}),
        (Reporting, {"algo": "es", "workers": 0}),
        *((vector(mode), {}) for mode in gymnasium.vector.AutoresetMode),
    ],
)
def test_the_last_steps_numbers_are_averaged_and_the_named_ones_summed(env, options):
    settings = {"env.info_sums": ["cost"], "env.score": "info/is_success"}
    run = learn(env, 512, settings=settings, **options)
    # Half of each environment's episodes are odd ones, and only those have `rare`.
    wanted = {"cost": 2, "time": 4, "is_success": 0.5, "rare": 3, "deep/weight": 7}
    for stage in ("train", "eval"):
        assert {key: logged(run.dir, f"{stage}/info/{key}")[-1][1] for key in wanted} == wanted
    found = voltrl.evaluate(run.policy, env, 16)
    assert {key[5:]: x for key, x in found.items() if key.startswith("info/")} == wanted
    assert run.score == found["score"] == 0.5


def test_they_reach_eval_the_report_and_a_plot(capsys):
    run = learn(Reporting, 256, settings={"env.max_episode_steps": 3})
    assert evaluate(capsys, run.dir)["info/time"] == 3
    main(["report", "run", "--metric", "train/info/cost"])
    assert [
        row["iqm"] for row in csv.DictReader(Path("report/table.csv").read_text().splitlines())
    ] == ["0.5"]
    figure = run.plot("eval/info/time", "train/return")
    assert (figure.axes[0].lines[0].get_xydata().tolist(), len(figure.axes)) == ([[256, 3]], 4)


def test_several_agents_figures_are_averaged():
    class Told(Swap):
        def step(self, actions):
            *rest, _ = super().step(actions)
            return *rest, {agent: {"rank": n} for n, agent in enumerate(self.possible_agents)} | {
                "turn": 1
            }

    assert logged(learn(Told, 256).dir, "train/info/rank") == [(256, 0.5)]


def test_made_up_keys_do_not_flood_the_log():
    class Chatty(Cue):
        def info(self):
            return {f"object {self.np_random.integers(10**6)}": 1 for _ in range(5)} | {"z": 1}

    run = learn(Chatty, 256, settings={"env.score": "info/z"})
    assert (run.dir / "metrics.csv").read_text().count("train/info/") == 100


@pytest.mark.parametrize(
    ("score", "said"),
    [("info/is_sucess", "Did you mean info/is_success"), ("is_success", "or info/is_success")],
)
def test_a_score_that_is_not_there_is_refused_before_anything_is_saved(score, said):
    with pytest.raises(SetupError, match=said):
        learn(Reporting, settings={"env.score": score})
    assert list(Path().rglob("*.ckpt")) == []
