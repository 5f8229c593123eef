"""What release 0.1.0 offered keeps working, and what it stored opens whole."""

import json
import shutil
import tarfile
from importlib import import_module
from io import BytesIO
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
from harness import evaluate, steps_logged, summary
from lightning.pytorch import Trainer
from released import program, record

import voltrl
from voltrl.cli import main
from voltrl.cli.train import compose_or_sweep
from voltrl.runs import defaults
from voltrl.settings import APPOSettings, GymSettings, PolicySettings, RolloutSettings
from voltrl.settings.defaults import defaults_of, flatten
from voltrl.tasks.bridge.files import read_deals

ARCHIVE = Path(__file__).with_name("0.1.0.tar.xz")
with tarfile.open(ARCHIVE) as _archive:
    FACTS = json.load(_archive.extractfile("./facts.json"))
    CONTINUED = _archive.extractfile("./continued.pt").read()
RUNS = FACTS["runs"]


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(ARCHIVE, folder, filter="data")
    return folder


@pytest.fixture
def _stored(unpacked):
    shutil.copytree(unpacked, ".", dirs_exist_ok=True)


def assert_scores_as_it_did(capsys, run, figures):
    found = evaluate(capsys, run, "--episodes", 2)
    for name, figure in figures.items():
        near = pytest.approx(figure, rel=1e-3, abs=1e-4) if isinstance(figure, float) else figure
        assert found[name] == near, name


def folders():
    return sorted(file.parent for file in Path().rglob("summary.json"))


@pytest.mark.slow
@pytest.mark.usefixtures("_stored")
@pytest.mark.parametrize("name", RUNS)
def test_a_run_evaluates_and_goes_on_to_the_weights_that_the_release_reached(name, capsys):
    run, before = RUNS[name], folders()
    folder = Path(run["folder"])
    assert_scores_as_it_did(capsys, folder, run["eval"])
    rows = steps_logged(folder)
    main(run["command"])
    assert f"Continuing {folder}" in capsys.readouterr().out
    assert folders() == before
    assert steps_logged(folder)[: len(rows)] == rows
    weights = torch.load(BytesIO(CONTINUED))[name]
    # Processors round differently.
    torch.testing.assert_close(voltrl.load(folder).state_dict(), weights, rtol=1e-3, atol=1e-4)
    assert set(record.columns(folder)) >= set(run["columns"])
    end = summary(folder)
    assert end.keys() >= run["end"].keys()
    for key in ("status", "run_id", "env_steps", "episodes", "stopped_by"):
        assert end[key] == run["end"][key]
    assert len(list(folder.glob("checkpoints/best-*"))) == 1


@pytest.mark.usefixtures("_stored")
@pytest.mark.parametrize("name", FACTS["others"])
def test_a_registrys_model_a_submission_and_a_lone_checkpoint_score_as_they_did(name, capsys):
    assert_scores_as_it_did(capsys, name, FACTS["others"][name])


@pytest.mark.usefixtures("_stored")
def test_a_registry_reports_and_deals_are_read(capsys):
    main(["registry", "show", "bidder"])
    shown = json.loads(capsys.readouterr().out)
    assert (shown["version"], shown["algorithm"], shown["env_steps"]) == (1, "BC", 128)
    assert read_deals(Path("deals.npy")).shape == (2, 2, 4)
    main(["report", "lightning_logs", "sweep"])
    assert "ppo-cartpole" in capsys.readouterr().out


@pytest.mark.usefixtures("_stored")
def test_a_plain_trainer_continues_its_checkpoint():
    model = voltrl.APPO(APPOSettings(epochs=1), PolicySettings(hidden=[8]))
    data = voltrl.RolloutDataModule(GymSettings("CartPole-v1", 2), RolloutSettings(16), workers=0)
    trainer = Trainer(callbacks=[voltrl.Budget(64)], logger=False, enable_checkpointing=False)
    trainer.fit(model, data, ckpt_path="plain.ckpt")
    assert (model.progress.env_steps, model.progress.updates) == (64, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "part",
    [
        program.train_each_algorithm,
        program.train_on_a_protocol,
        program.describe_each_environment,
        program.use_the_commands,
    ],
)
def test_a_program_that_was_written_for_it_runs(part):
    part()


def test_that_program_uses_every_exported_name():
    source = Path(program.__file__).read_text().partition("HOOKS = ")[2]
    exported = {path.partition(":")[2].partition(".")[0] for path in FACTS["interface"]["names"]}
    assert [name for name in exported if name not in source] == []


def test_every_name_is_there_with_its_parameters_in_their_order():
    for path, parameters in FACTS["interface"]["names"].items():
        assert record.parameters(resolve_name(path))[: len(parameters)] == parameters, path
        package, _, name = path.partition(":")
        assert name.partition(".")[0] in import_module(package).__all__


def test_every_command_has_its_options_and_every_group_its_choices():
    now = record.interface()
    for command, options in FACTS["interface"]["options"].items():
        assert set(now["options"][command]) >= set(options) != set()
    assert set(now["groups"]) >= set(FACTS["interface"]["groups"])


def test_every_setting_can_still_be_set():
    released = dict(defaults._table()["plain"])
    (config,) = compose_or_sweep(["algo=a2c_per"])
    common = {key for key in released.pop("common") if not key.startswith("trainer.")}
    assert common - flatten(config).keys() == {"teacher"}
    for name, values in released.items():
        keys = {key.partition(".")[2] for key in values}
        assert keys <= defaults_of(getattr(voltrl.settings, name)).keys()
