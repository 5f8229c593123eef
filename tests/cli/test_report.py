import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from harness import QUICK, TRAIN_PY, logged, python, summary
from hypothesis import given, strategies as st
from PIL import Image
from scipy.stats import trim_mean

from voltrl.cli import main
from voltrl.runs.comparing import bootstrap_interval, interquartile_mean

pytestmark = pytest.mark.slow


def write_run(folder, scores, status="finished", **settings):
    Path(folder).mkdir(parents=True)
    Path(folder, "summary.json").write_text(json.dumps({"status": status}))
    config = {"name": "a", "seed": folder, "env": {"id": "E"}, **settings}
    Path(folder, "config.yaml").write_text(yaml.safe_dump(config))
    rows = (f"{100 * n},{n},{score}\n{100 * n},{n}," for n, score in enumerate(scores, 1))
    Path(folder, "metrics.csv").write_text("env_steps,wall_seconds,eval/score\n" + "\n".join(rows))


def read(name):
    with Path("report", name).open(newline="") as file:
        return list(csv.DictReader(file))


@given(st.lists(st.floats(-1e3, 1e3), min_size=2, max_size=12).map(np.array))
def test_the_interquartile_mean_is_scipys_and_its_interval_lies_among_the_scores(scores):
    assert interquartile_mean(scores) == pytest.approx(trim_mean(scores, 0.25), abs=1e-9)
    low, high = bootstrap_interval(scores)
    assert scores.min() - 1e-9 <= low <= high <= scores.max() + 1e-9


def test_the_interval_covers_the_truth_about_as_often_as_it_says():
    low, high = bootstrap_interval(np.random.default_rng(1).normal(size=(300, 20)))
    assert 0.9 < ((low < 0) & (high > 0)).mean() < 0.99


def test_groups_are_ranked_and_labelled_by_what_tells_them_apart():
    for seed, last in enumerate([-50, 2, 3, 7, 90]):
        write_run(f"runs/slow{seed}", [0, last], algo={"lr": 1, "follows": 1, "same": 0})
    # One stopped early at its goal, and so counts as staying there.
    for seed, scores in enumerate([[10], [0, 20, 30]]):
        write_run(f"runs/fast{seed}", scores, algo={"lr": "=2", "follows": 2, "same": 0})
    shutil.copytree("runs/slow4", "runs/slow4-again")
    main(["report", "runs", "--lowest"])
    assert [row["runs"] for row in read("table.csv")] == ["5", "2"]
    main(["report", "runs", "runs/slow0"])
    table = [(r["group"], r["runs"], float(r["iqm"]), r["algo.lr"]) for r in read("table.csv")]
    assert [row[1:] for row in table] == [("2", 20, "'=2"), ("5", 4, "1")]
    assert [row[0].count("algo.") for row in table] == [1, 1]
    points = [
        r for r in read("curves.csv") if (r["group"], r["axis"]) == (table[0][0], "env_steps")
    ]
    assert [(float(r["x"]), float(r["iqm"])) for r in points] == [(100, 5), (200, 15), (300, 20)]
    assert Path("report/curves.pdf").read_bytes().startswith(b"%PDF")
    assert Image.open("report/curves.png").width == 1350


def test_a_label_leaves_out_a_setting_that_its_runs_do_not_have():
    write_run("runs/0", [3], replay={"alpha": 1})
    write_run("runs/1", [2], replay={"alpha": None})
    write_run("runs/2", [1], name="b")
    write_run("runs/3", [0], replay={"alpha": 0})
    main(["report", "runs"])
    labels = ["a, replay.alpha=1", "a, replay.alpha=None", "b", "a, replay.alpha=0"]
    assert [row["group"] for row in read("table.csv")] == labels


def test_a_curve_ends_where_an_unfinished_run_does():
    write_run("runs/0", [1, 2, 3])
    write_run("runs/1", [3, 4], status="interrupted")
    main(["report", "runs"])
    assert [float(r["iqm"]) for r in read("curves.csv") if r["axis"] == "env_steps"] == [2, 3]
    assert read("table.csv")[0]["unfinished"] == "1"


def test_runs_without_a_result_are_counted_and_a_stub_gives_way_to_its_rerun(capsys):
    write_run("runs/0", [1], status="interrupted", seed=0)
    write_run("runs/1", [1, 99], seed=0)
    write_run("runs/2", [], status="failed")
    write_run("runs/3", [], status="failed", name="b")
    main(["report", "runs"])
    (row,) = read("table.csv")
    assert (row["runs"], row["unfinished"], row["no_result"], row["iqm"]) == ("1", "0", "1", "99.0")
    assert "Take care" in capsys.readouterr().out


def test_a_curve_that_one_late_run_cuts_short_is_explained(capsys):
    write_run("runs/0", [1, 2, 3, 4])
    main(["report", "runs"])
    assert "train/return" not in capsys.readouterr().out
    write_run("runs/1", ["", "", "", 4])
    main(["report", "runs"])
    assert "--metric train/return" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "advice"),
    [(["nowhere"], "no run in nowhere"), (["runs", "--metric", "eval/scor"], "mean eval/score?")],
)
def test_mistakes_are_explained(words, advice, capsys):
    write_run("runs/0", [1])
    with pytest.raises(SystemExit):
        main(["report", *words])
    assert advice in capsys.readouterr().err


def test_repeating_a_multirun_finishes_only_what_is_unfinished():
    command = (TRAIN_PY, "--multirun", *QUICK, "total_steps=512", "run_dir=study")
    python(*command, "seed=0")
    (first,) = Path("study").glob("*/seed0")
    before = (first / "metrics.csv").stat().st_mtime_ns
    assert "is finished" in python(*command, "seed=0,1").stdout
    assert (first / "metrics.csv").stat().st_mtime_ns == before
    main(["report", "study"])
    (row,) = read("table.csv")
    scores = [summary(run)["eval_score"] for run in Path("study").glob("*/seed*")]
    assert (row["group"], row["runs"], float(row["iqm"])) == ("ppo-cartpole", "2", np.mean(scores))
    assert 0 < logged(first, "wall_seconds")[-1][1] <= summary(first)["wall_seconds"]


def test_swept_budgets_get_folders_of_their_own_and_a_failed_job_holds_up_no_other(monkeypatch):
    jobs = []
    monkeypatch.setattr("voltrl.cli.train._fit_in_new_process", lambda j, *_: jobs.append(j) or 2)
    with pytest.raises(SystemExit, match="2"):
        main(["train", "-m", "env=cartpole", "total_steps=100,200", "run_dir=study"])
    assert len({job["run_dir"] for job in jobs}) == 2
