"""Killing runs at random moments, and running them for long."""

import argparse
import csv
import json
import os
import random
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from benchmarks.measuring import Result, at_most, note, train_command

_KILLS_EACH = 9
_SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGKILL, signal.SIGTERM)
# Saving after every update makes it likely that some kills land in the middle of a save.
_OFTEN = ("checkpoint.every_seconds=0.001", "eval.episodes=4")
_SERIES = {
    "appo, CartPole, 2 workers": "algo=appo env=cartpole workers=2 eval.every_steps=2048",
    "ppo, CartPole, 2 ranks": "algo=ppo env=cartpole devices=2 eval.every_steps=2048",
    "mappo, driving": "algo=mappo env=driving workers=0 env.num_envs=4 eval.every_steps=1000",
    "a2c, RICE-N": "algo=a2c env=rice env.num_regions=5 workers=0 eval.every_steps=500",
    "a2c_per, bridge with a pool": (
        "algo=a2c_per env=bridge workers=0 env.opponents=[self,pool] env.pool_every=5 "
        "env.num_envs=64 replay.capacity=2000 replay.warmup=200 eval.every_steps=8000"
    ),
    "es, maze": "algo=es env=maze stop_at_score=null eval.every_steps=20000",
    "bc, bridge": "algo=bc env=bridge workers=0 env.num_envs=64 eval.every_steps=8000",
}


def kills(options: argparse.Namespace) -> Iterator[Result]:
    draws = random.Random(options.seeds[0])
    for name, settings in _SERIES.items():
        with tempfile.TemporaryDirectory() as home:
            broken, whole = Path(home, "broken"), Path(home, "whole")
            # Schedules must not depend on where the run happens to end.
            words = (*settings.split(), *_OFTEN, "total_steps=1000000000")
            tally = Counter[str]()
            for _ in range(_KILLS_EACH):
                tally.update(_kill_once(broken, words, draws))
            ending = f"total_episodes={_progress(broken)['episodes'] + 50}"
            _finish(broken, *words, ending)
            with (broken / "metrics.csv").open(newline="") as file:
                rows = _untimed(list(csv.DictReader(file)))
            steps = [int(row["env_steps"]) for row in rows if "updates" in row]
            exact, sound = "workers=2" not in words, steps == sorted(set(steps))
            if exact:
                _finish(whole, *words, ending)
                with (whole / "metrics.csv").open(newline="") as file:
                    sound &= rows == _untimed(list(csv.DictReader(file)))
                ours, theirs = (_checkpoint(folder)["state_dict"] for folder in (broken, whole))
                sound &= all(ours[key].equal(theirs[key]) for key in ours)
            else:
                sound &= len({b - a for a, b in zip([0, *steps], steps, strict=False)}) == 1
        wanted = "equal to the unbroken run" if exact else "no row lost or doubled"
        counts = ", ".join(f"{count} {what}" for what, count in sorted(tally.items()))
        met = sound and not tally["left processes"] and not tally["late"]
        yield Result(f"Kills: {name}", f"{counts}; {'' if sound else 'not: '}{wanted}", wanted, met)


def endurance(options: argparse.Namespace) -> Iterator[Result]:
    """A usual CartPole run is 50,000 steps, and workers outrun these learners."""
    for algo, more in {"appo": (), "a2c_per": (), "es": ("algo.archive_size=20",)}.items():
        words = (f"algo={algo}", "env=cartpole", "workers=2", "total_steps=500000", *more)
        memory: list[float] = []
        files: list[float] = []
        with tempfile.TemporaryDirectory() as folder:
            learner = _start(Path(folder), words)
            while learner.poll() is None:
                with suppress(psutil.Error, OSError, ValueError):
                    steps = json.loads(Path(folder, "summary.json").read_text())["env_steps"]
                    family = [learner, *learner.children(recursive=True)]
                    if 50_000 <= steps < 500_000:
                        memory.append(sum(each.memory_info().rss for each in family) / 1e6)
                        files.append(sum(each.num_fds() for each in family))
                time.sleep(0.1)
            assert learner.returncode == 0
        for what, figures in {"memory": memory, "open files": files}.items():
            tenth = len(figures) // 10
            growth = max(figures[-tenth:]) / max(figures[:tenth])
            yield at_most(f"Endurance, {algo}: {what}, end over start", [growth], ".3f", 1.05)


def _kill_once(folder: Path, words: tuple[str, ...], draws: random.Random) -> list[str]:
    log = folder / "metrics.csv"
    before = log.stat().st_mtime_ns if log.exists() else 0
    learner, number = _start(folder, words), draws.choice(_SIGNALS)
    while not (log.exists() and log.stat().st_mtime_ns > before):
        if learner.poll() is not None:
            raise SystemExit(f"{' '.join(words)} could not be continued.")
        time.sleep(0.02)
    time.sleep(draws.uniform(0, 3))
    family = [learner, *learner.children(recursive=True)]
    (os.killpg if draws.random() < 0.5 else os.kill)(learner.pid, number)
    began, events = time.monotonic(), [number.name]
    learner.wait()
    events += ["late"] * (time.monotonic() - began > 15)
    while (left := list(filter(_alive, family))) and time.monotonic() - began < 30:
        time.sleep(0.1)
    for process in left:
        process.kill()
    events += ["left processes"] * bool(left) + ["in mid-save"] * any(folder.rglob("*.partial"))
    note(words[0], *events)
    return events


def _alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _start(folder: Path, words: tuple[str, ...]) -> psutil.Popen:
    quiet = subprocess.DEVNULL
    command = train_command(str(folder), *words)
    return psutil.Popen(command, stdout=quiet, stderr=quiet, start_new_session=True)


def _finish(folder: Path, *words: str) -> None:
    subprocess.run(train_command(str(folder), *words), check=True, capture_output=True)


def _checkpoint(folder: Path) -> dict:
    return torch.load(folder / "checkpoints" / "last.ckpt", weights_only=True)


def _progress(folder: Path) -> dict:
    return _checkpoint(folder)["voltrl"]["progress"]


def _untimed(rows: list[dict[str, str]]) -> list[dict[str, str]]:
    return [
        {k: cell for k, cell in row.items() if cell and "perf" not in k and "seconds" not in k}
        for row in rows
    ]
