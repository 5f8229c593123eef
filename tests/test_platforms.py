"""What differs on Windows, macOS and later Pythons. These run on each, and imitate the others."""

import argparse
import sys
from pathlib import Path
from threading import Timer

import pytest
from harness import QUICK, TESTS, assert_all_end, running, steps_logged, summary, train, wait_for
from hydra._internal.utils import get_args_parser

from voltrl.runs.files import replacing
from voltrl.runs.publishing import drafting, publish
from voltrl.utils.players import is_function
from voltrl.utils.references import locate
from voltrl.utils.workarounds import hydras_help_unchecked

# Nothing in it imports torch.
STUCK_WORKER = """
import ctypes, multiprocessing, signal, sys, time
from pathlib import Path

if "without_posix" in sys.argv:
    import without_posix
    without_posix.hide()
from voltrl.collectors.workers.launching import end_with

def work():
    if hasattr(signal, "SIGIO"):
        signal.signal(signal.SIGIO, signal.SIG_IGN)  # As on macOS.
    end_with(multiprocessing.parent_process())
    library = ctypes.PyDLL if "with_the_gil" in sys.argv else ctypes.CDLL
    sleep = library("kernel32").Sleep if sys.platform == "win32" else library(None).sleep
    Path("stuck").touch()
    sleep(600_000)

if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=work).start()
    time.sleep(600)
"""


def kill_and_expect_no_orphan(learner):
    family = learner.children(recursive=True)
    learner.kill()
    try:
        assert_all_end(family)
    except AssertionError:
        for member in family:
            if member.is_running():
                member.kill()
        raise


@pytest.mark.slow
@pytest.mark.parametrize("how", ["with_the_gil", "without_posix"])
def test_a_worker_stuck_in_compiled_code_ends_with_its_learner(how):
    Path("learner.py").write_text(STUCK_WORKER)
    with running("learner.py", how, fresh=True) as learner:
        wait_for(Path("stuck").exists, learner)
        kill_and_expect_no_orphan(learner)


@pytest.mark.slow
def test_without_posix_a_run_trains_with_a_worker_and_continues_after_a_kill():
    run, command = Path("run"), (TESTS / "without_posix.py", "train", "run_dir=run", *QUICK)
    with running(*command, "workers=1", "total_steps=100000000") as learner:
        wait_for((run / "checkpoints/last.ckpt").exists, learner, seconds=300)
        assert any("spawn_main" in " ".join(c.cmdline()) for c in learner.children(recursive=True))
        kill_and_expect_no_orphan(learner)
    end = steps_logged(run)[-1] + 256
    train(*QUICK, "workers=0", f"total_steps={end}")
    assert summary(run)["status"] == "finished"
    assert steps_logged(run) == list(range(256, end + 1, 256))


@pytest.mark.skipif(sys.platform == "win32", reason="making a link takes a privilege there")
@pytest.mark.parametrize("content", ["precious", None])
def test_a_stale_draft_that_is_a_link_is_not_written_through(content):
    other, path = Path("other"), Path("summary.json")
    if content:
        other.write_text(content)
    Path(".summary.json.partial").symlink_to(other)
    with replacing(path) as file:
        file.write("new")
    assert (other.read_text() if other.exists() else None) == content
    assert path.read_text() == "new"
    assert not path.is_symlink()


def test_a_file_that_is_being_read_is_replaced():
    path = Path("last.ckpt")
    path.write_text("old")
    closing = Timer(0.3, path.open().close)
    closing.start()
    with replacing(path) as file:
        file.write("new")
    closing.join()
    assert path.read_text() == "new"


def test_a_version_is_published_once_windows_lets_go_of_it(monkeypatch):
    in_use = PermissionError()
    in_use.winerror = 5
    refusals, rename = [in_use, in_use], Path.rename

    def refuse_at_first(draft, target):
        if refusals:
            raise refusals.pop()
        return rename(draft, target)

    monkeypatch.setattr(Path, "rename", refuse_at_first)
    with drafting(Path("models/pole")) as draft:
        draft.mkdir(parents=True)
        (draft / "model.ckpt").touch()
        publish(draft)
    for name in ("models/pole@1", Path("models", "pole@latest")):
        assert locate(name) == Path("models/pole/1/model.ckpt")


@pytest.mark.parametrize("path", [r"C:\runs\a", "C:/runs/a", r"C:\a.ckpt"])
def test_a_windows_path_is_not_taken_for_a_function(path):
    assert not is_function(path)


def test_hydras_parser_is_built_where_argparse_checks_help():
    before = dict(vars(argparse.ArgumentParser))
    with hydras_help_unchecked():
        assert "--multirun" in get_args_parser().format_usage()
    assert vars(argparse.ArgumentParser) == before
