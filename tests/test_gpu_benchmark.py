import sys
from argparse import Namespace
from contextlib import closing
from pathlib import Path

import benchmark
import psutil
import pytest
import torch
from benchmarks import gpu, page
from benchmarks.command_server import CommandFailed, CommandHung, CommandServer
from benchmarks.measuring import Result
from interpreters import starting_quickly


@pytest.fixture
def command(monkeypatch, tmp_path):
    """Runs the script on benchmarks that do nothing. Gives the cores that each one had."""
    process, had = psutil.Process(), {}
    monkeypatch.setattr(page, "PAGE", tmp_path / "page.md")
    monkeypatch.setattr(gpu, "machine", lambda: "a stand-in")
    monkeypatch.setattr(psutil.Process, "cpu_affinity", _affinity(list(range(16))))
    page.PAGE.write_text("<!-- gpu --><!-- end -->")

    def stand_in(name):
        def measure(options):
            had[name] = len(process.cpu_affinity())
            yield Result(name, "1")

        return measure

    def run(*words, has_gpu):
        monkeypatch.setattr(benchmark, "BENCHMARKS", {n: stand_in(n) for n in ("pong", "gpu")})
        monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
        monkeypatch.setattr(sys, "argv", ["benchmark.py", *words])
        with pytest.raises(SystemExit):
            benchmark.main()
        return had

    return run


def _affinity(cores):
    def cpu_affinity(self, given=None):
        cores[:] = given or cores
        return list(cores)

    return cpu_affinity


def test_with_a_gpu_it_is_among_the_defaults_and_has_every_core(command):
    assert command(has_gpu=True) == {"pong": 2, "gpu": 16}
    assert "benchmark.py gpu`, on a stand-in." in page.PAGE.read_text()


def test_without_a_gpu_it_is_refused_or_left_out(command, capsys):
    assert command("gpu", has_gpu=False) == {}
    assert "add --rehearse" in capsys.readouterr().err
    assert command(has_gpu=False) == {"pong": 2}


@pytest.mark.parametrize("has_gpu", [False, True])
def test_a_rehearsal_writes_nothing(command, has_gpu):
    assert command("gpu", "--rehearse", "--write", has_gpu=has_gpu) == {"gpu": 16}
    assert page.PAGE.read_text() == "<!-- gpu --><!-- end -->"


def test_cases_that_time_does_not_allow_are_reported_as_missed():
    _, speed, pong, *cases = gpu.gpu(Namespace(rehearse=True, minutes=0, seeds=[0]))
    assert {(mark.measured, mark.met) for mark in (speed, pong)} == {("no time left", False)}
    assert {(case.measured, case.met) for case in cases} == {("no time left for training", False)}
    assert len(cases) == 32


@pytest.mark.slow
def test_a_failing_case_shows_its_traceback_and_the_next_goes_on(monkeypatch, capsys):
    # Less than a rollout, which is too little to time.
    good = gpu.Workload("good", "algo=a2c env=cartpole workers=0", 1, 0, moves=True)
    bad = good._replace(name="bad", settings="algo=a2c env=nowhere")
    monkeypatch.setattr(gpu, "WORKLOADS", (bad, good))
    monkeypatch.setattr(gpu, "MARKS", ())
    monkeypatch.setattr(gpu, "PRECISIONS", ["32-true"])
    with starting_quickly():
        _, first, second = gpu.gpu(Namespace(rehearse=True, minutes=30))
    assert (first.measured, first.met) == ("training failed", False)
    assert second.met
    assert "steps per second on cpu" in second.measured
    assert "Traceback" in capsys.readouterr().err


@pytest.mark.slow
def test_a_command_that_hangs_or_crashes_costs_only_its_process():
    Path("stuck.py").write_text("import time\ntime.sleep(1000)")
    Path("crash.py").write_text("import os\nos._exit(3)")
    with starting_quickly(), closing(CommandServer(Path("log"))) as server:
        server.run("--help", seconds=300)
        with pytest.raises(CommandHung, match="most recent call first"):
            server.run("check", "env=gym", "env.id=stuck:Any-v0", seconds=1)
        with pytest.raises(CommandFailed, match="status 3"):
            server.run("check", "env=gym", "env.id=crash:Any-v0", seconds=300)
        assert "usage" in server.run("--help", seconds=300)
