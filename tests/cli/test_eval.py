import json
from pathlib import Path

import pytest
import torch
from harness import QUICK, evaluate, fit, python, tiny, train
from tiny_games import RelaySettings

from voltrl.policies.stored import read_checkpoint


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit):
        evaluate(capsys, *arguments)
    return capsys.readouterr().err


@pytest.mark.slow
def test_a_new_process_prints_one_json_object(capsys):
    run = train(*QUICK, "total_steps=512")
    printed = json.loads(python("-m", "voltrl", "eval", run, "--episodes", 7, "--json").stdout)
    assert printed == evaluate(capsys, run / "checkpoints/last.ckpt", "--episodes", 7)
    assert printed["episodes"] == 7
    assert printed["return_mean"] == printed["length"] > printed["return_sem"] > 0
    assert evaluate(capsys, run, "--episodes", 7, "--sample") != printed
    assert evaluate(capsys, run, "--episodes", 7, "--seed", 1) != printed
    assert evaluate(capsys, run, "--episodes", 1)["return_sem"] is None


@pytest.mark.slow
def test_the_environment_can_be_changed_but_not_its_spaces(capsys):
    run = train(*QUICK, "total_steps=1")
    assert evaluate(capsys, run, "env.max_episode_steps=3")["return_mean"] == 3
    assert evaluate(capsys, run, "+env.kwargs.sutton_barto_reward=true")["return_mean"] <= 0
    assert "keep the spaces" in refusal(capsys, run, "env.id=Acrobot-v1")
    assert "Did you mean env.num_envs?" in refusal(capsys, run, "env.num_env=3")
    assert "env.KEY=VALUE" in refusal(capsys, run, "algo.lr=3")
    assert "no checkpoint at" in refusal(capsys, run.parent)


def test_a_class_from_outside_is_imported_only_on_trust(capsys):
    fit(RelaySettings(), 1).trainer.save_checkpoint("relay.ckpt")
    assert "--trust" in refusal(capsys, "relay.ckpt")
    figures = evaluate(capsys, "relay.ckpt", "--trust")
    assert figures["score"] == figures["all_right"]


@pytest.mark.slow
def test_stored_arguments_are_only_ever_data(capsys):
    run = train(
        "algo=ppo",
        "env=gym",
        "env.id=tiny_envs:Sloppy-v0",
        "+env.kwargs.tag='007'",
        "total_steps=1",
    )
    assert evaluate(capsys, run) == evaluate(capsys, run) != evaluate(capsys, run, "--seed", 1)
    checkpoint = read_checkpoint(run)
    Path("marker.py").write_text("open('imported', 'w').close()\nclass Marker: pass")
    for arguments in ({"class_path": "marker.Marker"}, {"size": {"class_path": "marker.Marker"}}):
        checkpoint["voltrl"]["env"]["init_args"]["kwargs"] = arguments
        torch.save(checkpoint, "changed.ckpt")
        assert "unexpected keyword argument" in refusal(capsys, "changed.ckpt")
    assert not Path("imported").exists()


def test_an_argument_that_could_not_be_stored_is_asked_for(capsys):
    fit(tiny("SeedLog", folder=Path.cwd()), 1).trainer.save_checkpoint("run.ckpt")
    assert "env.kwargs.folder=VALUE" in refusal(capsys, "run.ckpt")
    assert evaluate(capsys, "run.ckpt", "env.kwargs.folder=.")["length"] == 5
