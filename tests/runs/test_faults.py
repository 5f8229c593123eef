"""Real processes, and what happens to them on a cluster."""

import os
import resource
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch
from harness import (
    QUICK,
    TRAIN_PY,
    assert_all_end,
    python,
    running,
    steps_logged,
    summary,
    train,
    wait_for,
)
from interpreters import TEMPLATE

import voltrl
from voltrl.policies.stored import read_checkpoint
from voltrl.settings import SetupError

pytestmark = pytest.mark.slow

RUN, LAST = Path("run"), Path("run/checkpoints/last.ckpt")
ENDLESS = (TRAIN_PY, "run_dir=run", "total_steps=100000000")
ACCIDENT = ("algo=appo", "env=gym", "env.id=tiny_envs:Accident-v0", "rollout.steps=32")
ACCIDENT += ("algo.epochs=1", "eval.episodes=1")


def saved_steps():
    return read_checkpoint(RUN)["voltrl"]["progress"]["env_steps"]


def is_rank(process):
    return any(end.status == psutil.CONN_ESTABLISHED for end in process.net_connections("tcp"))


def assert_it_continues(*settings):
    end = saved_steps() + 512
    train(*settings, f"total_steps={end}")
    assert summary(RUN)["status"] == "finished"
    assert steps_logged(RUN) == list(range(256, end + 1, 256))
    assert list(RUN.rglob("*.partial")) == []


@pytest.mark.parametrize(
    ("number", "target", "machine"),
    [
        (signal.SIGINT, "all", ["workers=1"]),
        (signal.SIGUSR1, "worker", ["workers=1"]),
        (signal.SIGTERM, "all", ["workers=1", "devices=2", "accelerator=cpu"]),
        (signal.SIGUSR1, "rank", ["devices=2", "accelerator=cpu"]),
    ],
)
def test_a_signal_saves_the_update_in_hand(number, target, machine):
    settings = (*QUICK, "eval.every_steps=10000000")
    with running(*ENDLESS, *settings, *machine) as learner:
        rows = RUN / "metrics.csv"
        wait_for(lambda: rows.exists() and rows.read_text().count("\n") > 2, learner)
        family = learner.children(recursive=True)
        if target == "all":
            os.killpg(learner.pid, number)
        else:
            # A worker's parent is the server that it was forked from.
            (one,) = (
                member
                for member in family
                if member.name() != TEMPLATE
                and (member.ppid() != learner.pid if target == "worker" else is_rank(member))
            )
            one.send_signal(number)
        assert learner.wait(40) == 128 + number
        assert_all_end(family)
    assert summary(RUN)["status"] == "interrupted"
    assert "Traceback" not in Path("output").read_text()
    before = steps_logged(RUN)
    assert before[-1] == saved_steps()
    train(*settings, f"total_steps={before[-1] + 256}")
    assert steps_logged(RUN) == [*before, before[-1] + 256]


@pytest.mark.parametrize("workers", [pytest.param(0, marks=pytest.mark.exhaustive), 1])
def test_a_signal_ends_a_run_that_is_stuck(workers):
    settings = (*ACCIDENT, "env.kwargs.how=hang", f"workers={workers}", "eval.every_steps=2560")
    with running(*ENDLESS, *settings) as learner:
        wait_for(LAST.exists, learner)
        Path("accident").touch()
        wait_for(lambda: not Path("accident").exists(), learner)
        time.sleep(1)
        learner.terminate()
        assert learner.wait(40) == 128 + signal.SIGTERM
    assert summary(RUN)["status"] == "interrupted"
    if workers:
        assert saved_steps() == steps_logged(RUN)[-1]
    assert_it_continues(*settings)


def test_a_live_run_keeps_its_folder_and_a_killed_one_leaves_it_and_no_worker(capsys):
    settings = (*ACCIDENT, "env.kwargs.how=hang", "eval.every_steps=512")
    with running(*ENDLESS, *settings, "workers=2") as learner:
        wait_for(LAST.exists, learner)
        Path("accident").touch()
        wait_for(lambda: not Path("accident").exists(), learner)
        with pytest.raises(SystemExit):
            train(*settings)
        assert "Another command is training in run" in capsys.readouterr().err
        family = learner.children(recursive=True)
        learner.kill()
        assert_all_end(family)
    assert summary(RUN)["status"] == "interrupted"
    assert_it_continues(*settings, "workers=0")


def test_a_kill_in_mid_save_leaves_the_checkpoint_before():
    killing = "trainer.plugins=[{class_path:faults.KilledInMidSave}]"
    assert python(*ENDLESS, *QUICK, killing, check=False).returncode == -signal.SIGKILL
    assert LAST.with_name(".last.ckpt.partial").stat().st_size > 0
    assert saved_steps() == 512
    assert_it_continues(*QUICK)


def test_a_disk_that_takes_no_more_stops_the_run_with_a_word():
    # Without -B, the limit would cut short the bytecode of a module that is first imported late.
    # Python keeps such a file, and that import then fails for everyone who shares the packages.
    with running("-B", *ENDLESS, *QUICK) as learner:
        wait_for(LAST.exists, learner)
        learner.rlimit(resource.RLIMIT_FSIZE, (LAST.stat().st_size // 2,) * 2)
        assert learner.wait(60) == 2
    assert "Free some space. To go on from" in Path("output").read_text()
    assert "Traceback" not in Path("output").read_text()
    assert_it_continues(*QUICK)


@pytest.mark.parametrize(
    ("how", "workers", "cause"),
    [
        ("void", 0, "gave NaN or infinity in its reward"),
        ("void", 1, "gave NaN or infinity in its reward"),
        ("huge", 0, "loss became NaN or infinite after 512 steps"),
    ],
)
def test_a_number_that_is_not_finite_is_named_and_never_saved(how, workers, cause, capsys):
    settings = (*ACCIDENT, f"env.kwargs.how={how}", f"workers={workers}")
    settings += ("policy.normalize_values=false", "algo.reward_scale=10")
    train(*settings, "total_steps=512")
    good = LAST.read_bytes()
    Path("accident").touch()
    with pytest.raises(SystemExit):
        train(*settings, "total_steps=2048", "checkpoint.every_seconds=0.001")
    assert cause in capsys.readouterr().err
    assert summary(RUN)["status"] == "failed"
    assert LAST.read_bytes() == good
    assert_it_continues(*settings)


def test_a_damaged_or_newer_checkpoint_is_named_as_such(capsys):
    train(*QUICK, "total_steps=256")
    whole, checkpoint = LAST.read_bytes(), read_checkpoint(RUN)
    weight = checkpoint["state_dict"]["policy.groups.0.action_head.linear.weight"]
    flipped = bytearray(whole)
    flipped[whole.index(weight.numpy().tobytes())] ^= 1
    for content in (b"", whole[: len(whole) // 2], flipped):
        LAST.write_bytes(content)
        with pytest.raises(SetupError, match=r"last\.ckpt cannot be read .* damaged"):
            voltrl.load(RUN)
    checkpoint["voltrl"]["format"] += 1
    torch.save(checkpoint, LAST)
    with pytest.raises(SystemExit):
        train(*QUICK, "total_steps=512")
    assert "Upgrade voltrl" in capsys.readouterr().err
