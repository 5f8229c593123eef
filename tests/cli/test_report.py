import csv
import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import yaml
from harness import QUICK, TRAIN_PY, logged, python, summary
from hypothesis import given, strategies as st
from PIL import Image
from scipy.stats import trim_mean

from voltrl.cli import main
from voltrl.runs.comparing import (
    bootstrap_interval,
    group_runs,
    interquartile_mean,
    read_runs,
)
from voltrl.runs.curves import figure_of
from voltrl.runs.metric_reading import read_metric
from voltrl.settings import SetupError


def write_run(folder, scores, status="finished", summary=(), **settings):
    Path(folder).mkdir(parents=True)
    Path(folder, "summary.json").write_text(
        json.dumps({"format": 2, "status": status, **dict(summary)})
    )
    config = {"name": "a", "seed": folder, "env": {"id": "E"}, **settings}
    Path(folder, "config.yaml").write_text(yaml.safe_dump(config))
    rows = (f"{100 * n},{n},{score}\n{100 * n},{n}," for n, score in enumerate(scores, 1))
    Path(folder, "metrics.csv").write_text("env_steps,wall_seconds,eval/score\n" + "\n".join(rows))


def read(name):
    with Path("report", name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def columns(*names):
    return [tuple(row[name] for name in names) for row in read("table.csv")]


def report(capsys):
    main(["report", "runs"])
    return " ".join(capsys.readouterr().out.split())


@pytest.mark.slow
@given(st.lists(st.floats(-1e3, 1e3), min_size=2, max_size=12).map(np.array))
def test_the_interquartile_mean_is_scipys_and_its_interval_lies_among_the_scores(scores):
    assert interquartile_mean(scores) == pytest.approx(trim_mean(scores, 0.25), abs=1e-9)
    low, high = bootstrap_interval(scores)
    assert scores.min() - 1e-9 <= low <= high <= scores.max() + 1e-9


def test_the_interval_covers_the_truth_about_as_often_as_it_says():
    low, high = bootstrap_interval(np.random.default_rng(1).normal(size=(300, 20)))
    assert 0.9 < ((low < 0) & (high > 0)).mean() < 0.99


@pytest.mark.slow
def test_groups_are_ranked_and_labelled_by_what_tells_them_apart():
    for seed, last in enumerate([-50, 2, 3, 7, 90]):
        write_run(f"runs/slow{seed}", [0, last], algo={"lr": 1, "follows": 1, "same": 0})
    # One stopped early at its goal, and so counts as staying there.
    for seed, scores in enumerate([[10], [0, 20, 30]]):
        write_run(f"runs/fast{seed}", scores, algo={"lr": "=2", "follows": 2, "same": 0})
    shutil.copytree("runs/slow4", "runs/slow4-again")
    main(["report", "runs", "--lowest"])
    assert columns("runs", "seeds") == [("6", "5"), ("2", "2")]
    main(["report", "runs", "runs/slow0"])
    table = [(r["group"], r["seeds"], float(r["iqm"]), r["algo.lr"]) for r in read("table.csv")]
    assert [row[1:] for row in table] == [("2", 20, "'=2"), ("5", 4, "1")]
    assert [row[0].count("algo.") for row in table] == [1, 1]
    points = [
        r for r in read("curves.csv") if (r["group"], r["axis"]) == (table[0][0], "env_steps")
    ]
    assert [(float(r["x"]), float(r["iqm"])) for r in points] == [(100, 5), (200, 15), (300, 20)]
    assert Path("report/curves.pdf").read_bytes().startswith(b"%PDF")
    assert Image.open("report/curves.png").width == 1350


@pytest.mark.slow
def test_a_label_leaves_out_a_setting_that_its_runs_do_not_have():
    write_run("runs/0", [3], replay={"alpha": 1})
    write_run("runs/1", [2], replay={"alpha": None})
    write_run("runs/2", [1], name="b")
    write_run("runs/3", [0], replay={"alpha": 0})
    main(["report", "runs"])
    labels = ["a, replay.alpha=1", "a, replay.alpha=None", "b", "a, replay.alpha=0"]
    assert [row["group"] for row in read("table.csv")] == labels


@pytest.mark.slow
def test_a_curve_ends_where_an_unfinished_run_does():
    write_run("runs/0", [1, 2, 3])
    write_run("runs/1", [3, 4], status="interrupted")
    main(["report", "runs"])
    assert [float(r["iqm"]) for r in read("curves.csv") if r["axis"] == "env_steps"] == [2, 3]
    assert read("table.csv")[0]["unfinished"] == "1"


@pytest.mark.slow
def test_every_difference_is_named_and_only_those_that_change_learning_part_runs(capsys):
    base = {"algo": {"lr": 1, "n": 1}, "worker": {"inference": "auto", "restarts": 1}}
    write_run("runs/0", [9], summary={"device": "cpu"}, **base)
    write_run("runs/1", [9], **base | {"algo": {"lr": 1.0, "n": 1}, "logger": {"kind": "wandb"}})
    write_run("runs/2", [9], summary={"device": "cuda"}, **base)
    write_run("runs/3", [8], **base | {"algo": {"lr": 2, "n": 2}})
    write_run("runs/4", [7], **base | {"worker": {"inference": "learner", "restarts": 2}})
    write_run("runs/5", [6], **base, env={"id": "E", "kwargs": {"size": None}})
    write_run("runs/6", [5], summary={"origins": {"callbacks": "Curriculum()"}}, **base)
    write_run("runs/7", [4], summary={"origins": {"env.deals (content)": "3f"}}, **base)
    write_run("runs/8", [3], summary={"versions": {"voltrl": "0.1.0"}}, **base)
    write_run("runs/9", [2], summary={"precision": "bf16-mixed"}, **base)
    printed = report(capsys)
    assert columns("seeds") == [("3",)] + [("1",)] * 7
    differences = ["algo.lr", "algo.n", "worker.inference", "env.kwargs.size", "callbacks"]
    differences += ["env.deals (content)", "voltrl version", "precision"]
    assert sorted(list(read("table.csv")[0])[-8:]) == sorted(differences)
    assert [key for key in [*differences, "device"] if key not in printed] == []
    assert ("restarts" in printed, "logger" in printed) == (False, False)


@pytest.mark.slow
def test_all_runs_are_ranked_where_the_unfinished_one_ends(capsys):
    write_run("runs/slow", [1, 2, 9], name="slow")
    write_run("runs/fast", [3, 4], name="fast", status="interrupted")
    assert "compared at 200 steps" in report(capsys)
    wanted = [("fast", "4.0", "200", ""), ("slow", "2.0", "200", "9.0")]
    assert columns("group", "iqm", "env_steps", "final_iqm") == wanted


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scores", "status", "counts"),
    [
        ([], "failed", ("1", "1")),
        ([], "finished", ("1", "0")),
        ([9], "failed", ("0", "1")),
        ([9, "nan"], "finished", ("0", "1")),
    ],
)
def test_a_group_is_not_ranked_by_its_surviving_seeds(scores, status, counts, capsys):
    write_run("runs/0", [9, 9], name="risky")
    write_run("runs/lost", scores, status, name="risky")
    write_run("runs/2", [1, 1], name="safe")
    write_run("runs/3", [], "failed", name="broken")
    assert str(Path("runs/lost")) in report(capsys)
    wanted = [("safe", "1", "1.0"), ("risky", "", "9.0"), ("broken", "", "")]
    assert (columns("group", "rank", "iqm"), columns("no_result", "failed")[1]) == (wanted, counts)


@pytest.mark.slow
def test_a_repeat_is_no_further_seed_and_a_stub_gives_way_to_its_rerun(capsys):
    write_run("runs/0", [1], status="interrupted", seed=0)
    write_run("runs/1", [2, 99], seed=0)
    write_run("runs/2", [2, 99], seed="0")
    assert "is a repeat" in report(capsys)
    assert columns("runs", "seeds", "repeats", "iqm", "low") == [("3", "1", "2", "99.0", "")]


@pytest.mark.slow
def test_a_seed_with_other_results_is_not_pooled_with_its_first_run(capsys):
    for version, (seed, score) in enumerate([(0, 1), (0, 300), (1, 302), (2, 304)], 9):
        write_run(f"runs/version_{version}", [score], seed=seed)
    assert "Their code may differ" in report(capsys)
    first, second = (f"a, from {Path('runs', x)}" for x in ("version_10", "version_9"))
    assert columns("group", "seeds", "iqm") == [(first, "3", "302.0"), (second, "1", "1.0")]


@pytest.mark.slow
def test_of_groups_that_reached_the_goal_the_quicker_is_first(capsys):
    stopped = {"summary": {"stopped_by": "stop_at_score"}, "stop_at_score": 10}
    write_run("runs/0", [0, 0, 19], name="lucky", eval={"confirm_episodes": 0}, **stopped)
    write_run("runs/1", [11], name="quick", **stopped)
    write_run("runs/2", [0, 0, 0, 9], name="never", stop_at_score=10)
    assert f"before you quote it: {Path('runs/0')}." in report(capsys)
    assert columns("group", "reached_goal") == [("quick", "1"), ("lucky", "1"), ("never", "0")]


@pytest.mark.slow
def test_no_run_below_a_folder_is_passed_over(capsys):
    write_run("runs/0", [1])
    write_run("elsewhere", [3])
    Path("runs/linked").symlink_to(Path("elsewhere").resolve())
    report(capsys)
    assert columns("seeds") == [("2",)]
    Path("runs/0/defaults.json").write_text("{}")
    Path("runs/0/summary.json").unlink()
    with pytest.raises(SystemExit):
        report(capsys)
    assert "but no summary.json" in capsys.readouterr().err


HEADER = "env_steps,wall_seconds,eval/score\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffenv_steps, wall_seconds, eval/score \r\n1, 1, 3\r\n\r\n,,\r\n2, 2, 5\r\n",
        HEADER + "2,2,5\n1,1,3\n",
        HEADER + "1,1,3\n2,2,8\n2,3,5\n",
        HEADER + "1,1,3\n2,2,5\n3,",
    ],
)
def test_metrics_are_read_as_other_programs_save_them(text):
    Path("metrics.csv").write_bytes(text.encode())
    assert read_metric(Path("metrics.csv"), "eval/score", False).values["metric"].tolist() == [3, 5]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HEADER.replace(",", ";") + "1;1;3\n", "line 1.*commas"),
        ("A title\n" + HEADER + "1,1,3\n", "line 1.*column env_steps"),
        (HEADER + "1,1,3,5\n", "line 2.*4 cells"),
        (HEADER + "1,1,3\n2,2\n", "line 3.*2 cells"),
        (HEADER + '1,1,"3,5"\n', "line 2.*3,5"),
    ],
)
def test_metrics_that_could_be_misread_are_refused(text, cause):
    Path("metrics.csv").write_text(text)
    with pytest.raises(SetupError, match=cause):
        read_metric(Path("metrics.csv"), "eval/score", True)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("summary.json", "[" * 100_000, "nested"),
        ("summary.json", '{"format": 2, "origins": [1]}', "damaged"),
        ("summary.json", '{"status": "FINISHED"}', "status 'FINISHED'"),
        ("config.yaml", "a: &a [*a]", "aliases"),
    ],
    ids=["deep", "origins", "status", "aliases"],
)
def test_a_record_that_is_no_runs_is_refused(name, text, cause):
    write_run("runs/0", [1])
    Path("runs/0", name).write_text(text)
    with pytest.raises(SetupError, match=cause):
        read_runs([Path("runs")], "eval/score")


@pytest.mark.slow
def test_names_stay_text_in_the_table_and_the_figure(capsys):
    write_run("runs/0", [2], name=" =1+1")
    write_run("runs/1", [1], name="_$x^$\x1bé曹")
    assert "\x1b" not in report(capsys)
    assert columns("group") == [("' =1+1",), ("_$x^$\x1bé曹",)]
    figure = figure_of([("m", group_runs(read_runs([Path("runs")], "eval/score")))])
    assert figure.subfigs[0].legends[0].get_texts()[1].get_text() == r"_$x^$?é\u66f9 (n=1)"


def test_an_interval_over_many_seeds_takes_little_memory():
    scores = np.random.default_rng(0).normal(size=(200, 1000))
    tracemalloc.start()
    bootstrap_interval(scores)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 50e6


@pytest.mark.slow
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


@pytest.mark.exhaustive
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


@pytest.mark.slow
def test_swept_budgets_get_folders_of_their_own_and_a_failed_job_holds_up_no_other(monkeypatch):
    jobs = []
    monkeypatch.setattr(
        "voltrl.cli.train._train_in_new_process", lambda j, *_: jobs.append(j.config) or 2
    )
    with pytest.raises(SystemExit, match="2"):
        main(["train", "-m", "env=cartpole", "total_steps=100,200", "run_dir=study"])
    assert len({job["run_dir"] for job in jobs}) == 2


def test_a_suite_pools_its_tasks_and_resamples_seeds_within_each(capsys):
    scores = {"E": (0, 0), "F": (10, 10), "G": (20, 40), "H": (900, 1000)}
    for task, each in scores.items():
        for seed, score in enumerate(each):
            write_run(f"runs/{task}{seed}", [0, score], env={"id": task}, seed=seed)
    main(["report", "runs", "--suite"])
    # The middle four are F's and G's, and only G's two seeds differ.
    wanted = ("4 tasks", "8", "20.0", "15.0", "25.0", "247.5")
    assert columns("environment", "seeds", "iqm", "low", "high", "mean") == [wanted]

    shutil.rmtree("runs/H1")
    with pytest.raises(SystemExit):
        main(["report", "runs", "--suite"])
    assert "1 of 2 seeds on H" in capsys.readouterr().err
    main(["report", "runs/E0", "runs/G0", "--suite"])
    assert columns("iqm", "low", "high") == [("10.0", "", "")]
