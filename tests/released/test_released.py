"""What each release stored opens whole, acts as it did, and continues."""

import io
import json
import lzma
import shutil
import tarfile
from functools import cache
from pathlib import Path

import pytest
import torch
from harness import evaluate, steps_logged, summary
from lightning.pytorch import Trainer
from released import record

import voltrl
from voltrl.cli import main
from voltrl.settings import APPOSettings, GymSettings, PolicySettings, RolloutSettings
from voltrl.tasks.bridge.files import read_deals

ARCHIVES = {path.name.removesuffix(".tar.xz"): path for path in Path(__file__).parent.glob("*.xz")}
RELEASES = sorted(ARCHIVES)
NEEDING_NUMBA = ("mappo", "bc", "bidder@1")


@cache
def decompressed(release):
    return lzma.decompress(ARCHIVES[release].read_bytes())


def open_archive(release):
    return tarfile.open(fileobj=io.BytesIO(decompressed(release)))


@cache
def facts(release):
    """What `record.py` noted about the release's runs."""
    with open_archive(release) as archive:
        return json.load(archive.extractfile("./facts.json"))


def unpack(release):
    with open_archive(release) as archive:
        archive.extractall(filter="data")
    return facts(release)


def each(part):
    """Parametrize a test over one part of what every release stored."""
    cases = [
        pytest.param(release, name, marks=pytest.mark.slow if name in NEEDING_NUMBA else ())
        for release in RELEASES
        for name in facts(release)[part]
    ]
    return pytest.mark.parametrize(("release", "name"), cases)


def same_command(run):
    words = run["command"]
    return [*words, "--" * (words[0] == "fit") + f"run_dir={run['folder']}"]


def resume(run):
    raised = run["command"][-1:] if run["command"][-1].startswith("total_steps=") else []
    return ["resume", run["folder"], *raised]


def assert_scores_as_it_did(capsys, run, figures):
    found = evaluate(capsys, run, "--episodes", 2)
    for name, figure in figures.items():
        near = pytest.approx(figure, rel=1e-3, abs=1e-4) if isinstance(figure, float) else figure
        assert found[name] == near, name


def folders():
    return sorted(file.parent for file in Path().rglob("summary.json"))


@each("runs")
def test_a_run_scores_as_it_did(release, name, capsys):
    run = unpack(release)["runs"][name]
    assert_scores_as_it_did(capsys, run["folder"], run["eval"])


@pytest.mark.slow
@each("runs")
@pytest.mark.parametrize("how", [same_command, pytest.param(resume, marks=pytest.mark.exhaustive)])
def test_a_run_goes_on_to_the_weights_that_the_release_reached(release, name, how, capsys):
    run, before = unpack(release)["runs"][name], folders()
    folder = Path(run["folder"])
    rows = steps_logged(folder)
    main(how(run))
    assert f"Continuing {folder}" in capsys.readouterr().out
    assert folders() == before
    assert steps_logged(folder)[: len(rows)] == rows
    weights = torch.load("continued.pt")[name]
    # Processors round differently.
    torch.testing.assert_close(voltrl.load(folder).state_dict(), weights, rtol=1e-3, atol=1e-4)
    assert set(record.columns(folder)) >= set(run["columns"])
    end = summary(folder)
    assert end.keys() >= run["end"].keys()
    for key in ("status", "run_id", "env_steps", "episodes", "stopped_by"):
        assert end[key] == run["end"][key]
    assert len(list(folder.glob("checkpoints/best-*"))) == 1


@each("others")
def test_a_model_a_submission_and_a_lone_checkpoint_score_as_they_did(release, name, capsys):
    assert_scores_as_it_did(capsys, name, unpack(release)["others"][name])


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_a_registry_reports_and_deals_are_read(release, capsys):
    unpack(release)
    main(["registry", "show", "bidder"])
    shown = json.loads(capsys.readouterr().out)
    assert (shown["version"], shown["algorithm"], shown["env_steps"]) == (1, "BC", 128)
    assert read_deals(Path("deals.npy")).shape == (2, 2, 4)
    main(["report", "lightning_logs", "sweep"])
    assert "ppo-cartpole" in capsys.readouterr().out


@pytest.mark.parametrize("release", RELEASES)
def test_a_plain_trainer_continues_its_checkpoint(release):
    unpack(release)
    model = voltrl.APPO(APPOSettings(epochs=1), PolicySettings(hidden=[8]))
    data = voltrl.RolloutDataModule(GymSettings("CartPole-v1", 2), RolloutSettings(16), workers=0)
    trainer = Trainer(callbacks=[voltrl.Budget(64)], logger=False, enable_checkpointing=False)
    trainer.fit(model, data, ckpt_path="plain.ckpt")
    assert (model.progress.env_steps, model.progress.updates) == (64, 2)


def test_a_run_from_python_continues_with_its_objects_and_its_curriculum():
    unpack("0.2.0")
    run = record.from_python(96)
    assert steps_logged(run.dir) == [32, 64, 96]


@pytest.mark.slow
def test_a_copy_of_a_config_still_trains():
    unpack("0.2.0")
    shutil.copy("dqn/config.yaml", "mine.yaml")
    main(["fit", "--config", "mine.yaml", "--run_dir", "again"])
    assert summary(Path("again"))["env_steps"] == 128
