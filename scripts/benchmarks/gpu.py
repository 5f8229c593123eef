"""Every algorithm on CUDA, in every precision: whether it works, and how fast it is."""

import argparse
import json
import math
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import gpu_marks
from benchmarks.command_server import CommandFailed, CommandHung, CommandServer
from benchmarks.measuring import Result, Run, note
from voltrl.utils.machine import usable_cores


class Workload(NamedTuple):
    name: str
    settings: str
    first_steps: int
    """Enough for an update."""
    timed_steps: int
    """How many the continued run adds, or two rollouts. A rehearsal adds `first_steps`."""
    mixes_precision: bool = True
    moves: bool = False
    """Whether its float32 run also continues on the CPU, and then on CUDA again."""


WORKLOADS = (
    Workload("APPO, CartPole", "algo=appo env=cartpole workers=0", 4096, 16_384, moves=True),
    Workload("A2C, CartPole", "algo=a2c env=cartpole workers=0", 4096, 32_768),
    Workload("ES, maze", "algo=es env=maze workers=0", 17_600, 88_000, False, moves=True),
    Workload("SAC, Pendulum", "algo=sac env=gym env.id=Pendulum-v1 workers=0", 2688, 1024),
    Workload("DQN, CartPole", "algo=dqn env=cartpole workers=0", 2688, 2048),
    Workload("A2C-PER, bridge", "algo=a2c_per env=bridge workers=0", 16_384, 65_536),
    Workload("BC, bridge", "algo=bc env=bridge workers=0", 16_384, 65_536),
    Workload("MAPPO, driving", "algo=mappo env=driving workers=0", 2560, 12_800),
    Workload("A2C, RICE-N on the GPU", "algo=a2c env=rice env.device=learner", 480, 960),
    Workload(
        "MAPPO, VMAS on the GPU",
        "algo=mappo env=vmas env.id=balance env.device=learner env.num_envs=64 rollout.steps=16",
        1024,
        4096,
    ),
    Workload(
        "APPO, Pong, workers", "algo=appo env=pong policy.normalizer_warmup_steps=0", 2048, 20_480
    ),
    # CUDA has a GRU kernel of its own, which the compiler may be unable to trace.
    Workload(
        "PPO with a GRU, compiled",
        "algo=ppo env=cartpole policy=gru compile=true algo.chunk_length=2",
        4096,
        4096,
        mixes_precision=False,
    ),
)
MARKS = (gpu_marks.beside_rsl_rl, gpu_marks.pong)
PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")
_EPISODES, _EPISODE_STEPS = 2, 100
_SHARED = (
    "stop_at_score=null trainer.enable_progress_bar=false eval.at_start=false "
    f"eval.every_steps=1000000 eval.episodes={_EPISODES} eval.max_episode_steps={_EPISODE_STEPS}"
)
# Of the whole time, so that a command that hangs leaves most of it to the others.
_SHARE_PER_COMMAND = 0.25


def gpu(options: argparse.Namespace) -> Iterator[Result]:
    deadline = time.monotonic() + 60 * options.minutes
    # By precision, so that every algorithm has had a turn if time runs out.
    waiting = [
        (workload, precision)
        for precision in PRECISIONS
        for workload in WORKLOADS
        if workload.mixes_precision or precision == "32-true"
    ]
    yield Result("GPU: device", "none: this is a rehearsal" if options.rehearse else machine())
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(CommandServer(Path(scratch, "log"))) as server,
    ):

        def seconds() -> float:
            return min(_SHARE_PER_COMMAND * 60 * options.minutes, deadline - time.monotonic())

        for mark in MARKS:
            yield from mark(options, Path(scratch), seconds)
        while waiting:
            workload, precision = waiting.pop(0)
            folder = Path(scratch, str(len(waiting)))
            case = Case(workload, precision, folder, server, options, deadline)
            yield case.result()
            if case.hung:
                # It is likely to hang in its other precisions too, so those go last.
                waiting.sort(key=lambda each: each[0] == workload)


def machine() -> str:
    return f"{torch.cuda.get_device_name()} with {usable_cores()} cores, torch {torch.__version__}"


class Case:
    """One workload in one precision."""

    def __init__(
        self,
        workload: Workload,
        precision: str,
        folder: Path,
        server: CommandServer,
        options: argparse.Namespace,
        deadline: float,
    ) -> None:
        self._workload, self._precision, self._run = workload, precision, Run(folder, 0, 0)
        self._server, self._options, self._deadline = server, options, deadline
        self._accelerator = "cpu" if options.rehearse else "cuda"
        self._steps = self._updates = 0
        self.hung = False

    def result(self) -> Result:
        name = f"{'Rehearsal' if self._options.rehearse else 'GPU'}: {self._workload.name}"
        name += f", {self._precision}"
        stages = {
            "training": self._begin,
            "continuing": self._continue,
            "evaluating": self._evaluate,
            "exporting": self._export,
        }
        if self._workload.moves and self._precision == "32-true":
            stages["changing device"] = self._move
        found: list[str | None] = []
        met, seconds = True, {}
        for stage, perform in stages.items():
            if (began := time.monotonic()) >= self._deadline:
                found, met = [*found, f"no time left for {stage}"], False
                break
            try:
                found.append(perform())
            except Exception as error:
                # A command's own traceback is in the text.
                cause = error if isinstance(error, CommandFailed) else traceback.format_exc()
                note(name, f"{stage} failed: {cause}")
                found, met = [*found, f"{stage} failed"], False
                self.hung = isinstance(error, CommandHung)
                if self.hung or stage == "training":
                    break
            finally:
                seconds[stage] = time.monotonic() - began
        note(name, *(f"{stage} {taken:.0f} s" for stage, taken in seconds.items()))
        return Result(name, "; ".join(filter(None, found)), "every stage works", met)

    def _begin(self) -> None:
        self._train(self._workload.first_steps, self._accelerator)

    def _continue(self) -> str:
        workload, rows_before = self._workload, len(self._run.logged("updates"))
        more = workload.first_steps if self._options.rehearse else workload.timed_steps
        # A rate needs the ends of two rollouts, whose size may follow the machine.
        rollout = int(self._run.logged("env_steps")[0])
        summary = self._train(max(more, 2 * rollout), self._accelerator)
        # From the end of its first rollout, which leaves out starting up.
        steps, seconds = (
            self._run.logged("updates", beside=column)[rows_before:]
            for column in ("env_steps", "wall_seconds")
        )
        rate = (steps[-1] - steps[0]) / (seconds[-1] - seconds[0])
        device = summary.get("device", self._accelerator)
        return f"{rate:,.0f} steps per second on {device} in {summary['precision']}"

    def _evaluate(self) -> None:
        limits = f"--episodes {_EPISODES} --max-episode-steps {_EPISODE_STEPS}".split()
        printed = self._command("eval", str(self._run.folder), *limits, "--json")
        mean = json.loads(printed.splitlines()[-1])["return_mean"]
        _require(mean is not None and math.isfinite(mean), f"its return is {mean}")

    def _export(self) -> None:
        # It fails by itself unless ONNX Runtime acts as the policy does.
        self._command("export", str(self._run.folder))

    def _move(self) -> None:
        for accelerator in ("cpu", self._accelerator):
            self._train(self._workload.first_steps, accelerator)

    def _train(self, more_steps: int, accelerator: str) -> dict[str, Any]:
        """Start or continue the run, and return its summary."""
        folder, total = self._run.folder, self._steps + more_steps
        settings = f"{self._workload.settings} {_SHARED} total_steps={total}"
        settings += f" accelerator={accelerator} precision={self._precision}"
        printed = self._command("train", *settings.split(), f"run_dir='{folder}'")
        summary = json.loads((folder / "summary.json").read_text())
        updates, device = int(self._run.logged("updates")[-1]), summary.get("device", accelerator)
        _require(summary["env_steps"] >= total, f"it stopped at {summary['env_steps']} steps")
        _require(not self._steps or "Continuing" in printed, "it started anew")
        _require(updates > self._updates, "it made no update")
        _require(device.startswith(accelerator), f"it ran on {device}")
        self._steps, self._updates = summary["env_steps"], updates
        return summary

    def _command(self, *words: str) -> str:
        longest = _SHARE_PER_COMMAND * 60 * self._options.minutes
        return self._server.run(*words, seconds=min(longest, self._deadline - time.monotonic()))


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise CommandFailed(otherwise)
