import csv
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import evaluate, fit, logged, summary, tiny, train
from lightning.pytorch.callbacks import LambdaCallback
from tiny_rice import TREATY, write_world

from voltrl.cli import main
from voltrl.settings import RiceSettings

pytestmark = pytest.mark.slow

SMALL = ("algo=a2c", "env=rice", "env.num_regions=3")


def test_training_learns_and_leaves_figures_and_an_archive_that_gives_its_scores(capsys):
    run = train(*SMALL, "env.negotiation=true", "total_steps=4800")
    assert "Environment: synthetic world of 3 regions" in capsys.readouterr().out
    returns = [value for _, value in logged(run, "train/return")]
    assert returns[-1] > 1.15 * returns[0]
    with zipfile.ZipFile(run / "submission.zip") as archive:
        scores = json.loads(archive.read("submission.json"))["scores"]
        assert b"class Bilateral" in archive.read("protocol.py")
    assert evaluate(capsys, run / "submission.zip") == scores
    assert scores["label"] == summary(run)["label"] == "synthetic world of 3 regions"

    series = np.load(run / "report/episode.npz")
    assert len(series) == 35
    temperature, output = series["global_temperature"][:, 0], series["gross_output_all_regions"]
    assert temperature[-1] - temperature[0] == pytest.approx(scores["temperature_rise"], 1e-4)
    assert output[3::3].sum() == pytest.approx(scores["gross_output"], 1e-4)
    assert series["reward_all_regions"].sum() / 3 == pytest.approx(scores["return_mean"], 1e-4)
    with (run / "report/episode-regions.csv").open() as file:
        last = list(csv.DictReader(file))[-1]
    assert (last["step"], last["year"], last["region"]) == ("60", "2115", "2")
    assert float(last["gross_output_all_regions"]) == pytest.approx(output[-1, 2])

    shutil.copy(run / "submission.zip", "_$x^$.zip")
    main(["rice", "report", "run", "_$x^$.zip", "-o", "both"])
    area = json.loads(Path("both/scores.json").read_text())["hypervolume"]
    assert area == pytest.approx(scores["climate_index"] * scores["economic_index"])
    assert Path("both/plane.png").read_bytes().startswith(b"\x89PNG")


def test_an_archive_holds_its_world_and_runs_its_protocol_only_when_trusted(capsys):
    Path("treaty.py").write_text(TREATY)
    world = write_world()
    settings = (
        *SMALL[:2],
        f"env.region_defaults={world}/default.yml",
        f"env.regions={world}",
        "env.protocol=treaty.py:Treaty",
        "total_steps=1",
    )
    run = train(*settings)
    scores = evaluate(capsys, run, "--trust")
    assert scores["mitigation"] == pytest.approx(0.9)
    Path("treaty.py").write_text(TREATY.replace("0.9", "0.8"))
    with pytest.raises(SystemExit):
        train(*settings)
    assert "another env.protocol" in capsys.readouterr().err
    shutil.rmtree(world)
    for name in ("treaty.py", "treaty-ran"):
        Path(name).unlink()
    archive = (run / "submission.zip").rename("moved.zip")
    for command in (["eval"], ["rice", "report"], ["rice", "submit", "-o", "again.zip"]):
        with pytest.raises(SystemExit):
            main([*command, str(archive)])
        assert "--trust" in capsys.readouterr().err
    assert not Path("treaty-ran").exists()
    assert evaluate(capsys, archive, "--trust") == scores
    assert Path("treaty-ran").exists()

    archive.write_bytes(archive.read_bytes()[:999])
    with pytest.raises(SystemExit):
        evaluate(capsys, archive)
    assert "moved.zip is damaged" in capsys.readouterr().err


def test_an_archive_cannot_name_an_environment_that_would_import_code(capsys):
    fit(tiny("Counter"), 1).trainer.save_checkpoint("policy.ckpt")
    with zipfile.ZipFile("other.zip", "w") as archive:
        archive.write("policy.ckpt")
    with pytest.raises(SystemExit):
        evaluate(capsys, "other.zip")
    assert "--trust" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["appo", "mappo", "a2c_per"])
def test_other_algorithms_score_its_actions_as_they_were_drawn(kind):
    env = RiceSettings(num_envs=2, num_regions=12, protocol="club", max_episode_steps=6)
    algo = {"lr": 0, "advantages_per_agent": True}
    policy = {"normalize_vectors": False, "recurrent": "gru"}
    run = fit(env, 2, kind=kind, steps=6, algo=algo, policy=policy, replay={"warmup": 1})
    assert max(run.column("learn/kl")) < 1e-6


def test_a_run_that_is_continued_in_mid_episode_equals_the_unbroken_one():
    env = RiceSettings(num_envs=2, num_regions=3, negotiation=True, max_episode_steps=12)
    saving = LambdaCallback(on_train_end=lambda trainer, _: trainer.save_checkpoint("half.ckpt"))
    fit(env, 1, kind="a2c", steps=5, callbacks=[saving])
    runs = (fit(env, 3, kind="a2c", steps=5, resume=start) for start in ("half.ckpt", None))
    torch.testing.assert_close(*(run.policy.state_dict() for run in runs), rtol=0, atol=0)
