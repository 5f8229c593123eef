"""The examples, through the very commands that docs/own.md gives."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from harness import QUICK, TESTS, evaluate, python, summary, train

import voltrl
from voltrl.cli import main
from voltrl.policies.stored import read_checkpoint
from voltrl.settings import SetupError

pytestmark = pytest.mark.slow

COMMANDS = re.findall(r"^voltrl (.*)$", (TESTS.parent / "docs/own.md").read_text(), re.MULTILINE)
# Walking straight to the end takes from 1 to `size` steps.
LEAST_SCORES = {"gym": -8, "zoo": 1, "torchrl": 0.9, "corridor": -8, "gated": -6, "decay": -6}
LEAST_SCORES["single"] = -6


@pytest.fixture(autouse=True)
def _in_a_copy_of_the_examples(monkeypatch):
    shutil.copytree(TESTS.parent / "examples", ".", dirs_exist_ok=True)
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    for name in ("own", "own_game"):
        sys.modules.pop(name, None)


def run_documented(word, *more):
    for command in (command for command in COMMANDS if word in shlex.split(command)):
        main([*shlex.split(command), *more])


@pytest.mark.parametrize("name", LEAST_SCORES)
def test_each_example_learns(name, capsys):
    run_documented(
        f"run_dir={name}",
        "eval.max_episode_steps=50",
        "rollout.steps=32",
        "algo.lr=0.003",
        "total_steps=8000",
    )
    assert summary(Path(name))["eval_score"] >= LEAST_SCORES[name]
    if name in ("gated", "corridor"):
        with pytest.raises(SystemExit):
            evaluate(capsys, name)
        assert "--trust" in capsys.readouterr().err
    if name == "gated":
        run_documented("gated")
        assert voltrl.load(name, trust=True).groups[0].action_head.linear.in_features == 16
    if name == "decay":
        assert (
            read_checkpoint(name)["optimizer_states"][0]["param_groups"][0]["weight_decay"] == 0.1
        )


def test_no_documented_command_is_left_out(capsys):
    run_documented("check")
    assert "Nothing is amiss" in capsys.readouterr().out
    assert len(COMMANDS) == len(LEAST_SCORES) + 2


def test_a_plain_trainer_learns_to_go_right():
    assert python("plain_trainer.py").stdout.split()[-1] == "1"
    with pytest.raises(SetupError, match="trust=True"):
        voltrl.load("corridor.ckpt")


@pytest.mark.parametrize(
    ("setting", "advice"),
    [
        ("policy.encoder=own.Missing", "Cannot import own.Missing"),
        ("policy.encoder=torch.nn.Linear", "cls(shapes"),
        ("policy.encoder=cnm", "Did you mean cnn"),
        ("env.wrappers=[own.Missing]", "Cannot import env.wrappers=own.Missing"),
        ("env.wrappers=[{size:3}]", "names no class"),
        ("env.wrappers=[gymnasium.wrappers.FrameStackObservation]", "stack_size"),
        ("env.wrappers=[gymnasium.wrappers.NormalizeObservation]", "policy.normalize_vectors"),
        ("env.id=tiny_parts:normalized_gym", "NormalizeReward would keep"),
        ("policy.encoder=tiny_parts.Dropping", "dropout or noise"),
        ("policy.encoder=tiny_parts.BatchNormed", "batch norm"),
        ("env.id=own_game:Agree", "env=pettingzoo"),
        ("module=own.Gated", "subclass"),
    ],
)
def test_mistakes_are_explained(setting, advice, capsys):
    with pytest.raises(SystemExit):
        train("algo=ppo", "env=cartpole", setting)
    assert advice in capsys.readouterr().err


def test_a_normaliser_inside_a_torchrl_environment_is_refused(capsys):
    with pytest.raises(SystemExit):
        train("algo=ppo", "env=torchrl", "env.id=tiny_parts:normalized_torchrl")
    assert "VecNormV2 would keep" in capsys.readouterr().err


def test_an_own_optimiser_keeps_its_rates_under_the_schedule_and_through_a_restart():
    settings = (*QUICK, "module=tiny_parts.TwoRates", "algo.lr_schedule=[[0,0.5],[9999,0.5]]")
    for steps in (256, 512):
        (optimizer,) = read_checkpoint(train(*settings, f"total_steps={steps}"))["optimizer_states"]
        assert [part["lr"] for part in optimizer["param_groups"]] == [5e-8, 5e-3]


def test_only_the_very_name_on_the_command_line_is_trusted(capsys):
    wrapper = "gymnasium.wrappers.FlattenObservation"
    run = train(*QUICK, "total_steps=1", f"env.wrappers=[{wrapper}]")
    assert evaluate(capsys, run, f"env.wrappers=[{{path:{wrapper}}}]")["length"] > 0
    with pytest.raises(SystemExit):
        evaluate(capsys, run, f"+env.kwargs.label={wrapper}s")
    assert "--trust" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "name"), [("Gym", "os:mkdir"), ("PettingZoo", "os.mkdir"), ("TorchRL", "os.mkdir")]
)
def test_a_stored_id_cannot_call_just_any_function(kind, name, capsys):
    run = train("algo=ppo", "env=cartpole", "total_steps=1")
    checkpoint = read_checkpoint(run)
    checkpoint["voltrl"]["env"] |= {
        "class_path": f"voltrl.settings.{kind}Settings",
        "init_args": {"id": name, "kwargs": {"path": "made"}},
    }
    torch.save(checkpoint, "other.ckpt")
    with pytest.raises(SystemExit):
        evaluate(capsys, "other.ckpt")
    assert "--trust" in capsys.readouterr().err
    assert not Path("made").exists()
