import json
from pathlib import Path

import pytest
import torch
from faults import Killed, stop_at
from harness import QUICK, evaluate, running, summary, train

import voltrl
from voltrl.cli import main
from voltrl.policies.stored import read_checkpoint
from voltrl.settings import BridgeSettings, SetupError
from voltrl.utils.references import locate, versions_of

NAMED = (*QUICK, "registry.name=pole", "registry.every_updates=2", "total_steps=1280")
WRITER = """
import sys
from pathlib import Path
from voltrl.runs.publishing import drafting, publish

for number in range(300):
    with drafting(Path("models/m")) as draft:
        draft.mkdir(parents=True)
        (draft / "model.ckpt").write_text(f"{sys.argv[1]} {number}")
        publish(draft)
"""


def printed(capsys, *arguments):
    capsys.readouterr()
    main(["registry", *arguments])
    return capsys.readouterr().out


@pytest.mark.slow
def test_versions_are_stored_once_each_and_serve_wherever_a_run_does(capsys):
    with pytest.raises(Killed):
        train(*NAMED, "eval.every_steps=768", stop_at("on_train_batch_end", 1024, kill=True))
    run = train(*NAMED, "eval.every_steps=768")
    shown = [json.loads(printed(capsys, "show", name)) for name in ("pole@1", "pole@2", "pole")]
    assert [(each["version"], each["env_steps"]) for each in shown] == [
        (1, 512),
        (2, 1024),
        (3, 1280),
    ]
    assert shown[-1]["eval_score"] == summary(run)["eval_score"]
    assert [line.split()[0] for line in printed(capsys, "list").splitlines()] == ["model", "pole@3"]
    assert len(printed(capsys, "list", "pole").splitlines()) == 4

    assert read_checkpoint("pole@2")["voltrl"]["progress"]["env_steps"] == 1024
    assert evaluate(capsys, "pole@latest", "--episodes", 2) == evaluate(
        capsys, run, "--episodes", 2
    )
    assert BridgeSettings(rival="pole@1").rival == str(locate("pole@1").absolute())

    Path("model_registry").rename("shared")
    again = ("run_dir=again", "init_from=pole@latest", "registry.dir=shared", "algo.lr=0")
    train(*NAMED, *again, "total_steps=1")
    weights = [voltrl.load(f"shared/pole@{n}").groups[0].trunks.state_dict() for n in (3, 4)]
    torch.testing.assert_close(*weights)


@pytest.mark.slow
def test_two_writers_lose_nothing_and_share_no_number():
    with running("-c", WRITER, "a") as a, running("-c", WRITER, "b") as b:
        assert (a.wait(200), b.wait(200)) == (0, 0)
    assert versions_of(Path("models/m")) == list(range(1, 601))
    assert len({file.read_text() for file in Path("models/m").glob("*/*")}) == 600
    assert len(list(Path("models/m").iterdir())) == 600


@pytest.mark.parametrize(
    ("name", "advice"),
    [("pol@1", "Did you mean pole"), ("pole@9", "Use 2 to 2"), ("else/pole@2", "VOLTRL_REGISTRY")],
)
def test_a_version_that_is_not_there_is_explained(name, advice):
    for folder in ("2", ".draft-0"):
        Path("model_registry/pole", folder).mkdir(parents=True)
        Path("model_registry/pole", folder, "model.ckpt").touch()
    with pytest.raises(SetupError, match=advice):
        voltrl.load(name)


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting", ["registry.name=../up", "registry.every_updates=5", "registry.artifacts=true"]
)
def test_unworkable_settings_are_refused_and_leave_no_folder(setting, capsys):
    with pytest.raises(SystemExit):
        train(*QUICK, setting)
    assert "registry.name" in capsys.readouterr().err
    assert list(Path().iterdir()) == []
