"""The driving simulator's speed, and MAPPO on driving."""

import argparse
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from statistics import fmean, median

import numpy as np
import psutil
import yaml

from benchmarks.measuring import HERE, Result, Run, at_least, at_most, output, runs, spread
from voltrl.settings import DrivingSettings
from voltrl.tasks.driving.folders import scene_files
from voltrl.tasks.driving.motion import GOAL_METRES, GOAL_RADIANS, GOAL_SPEED
from voltrl.tasks.driving.reader import NobodyToControl, read_scene
from voltrl.tasks.driving.scene import SAMPLES, WARM_UP, meetings, meets_edge
from voltrl.tasks.driving.supply import SceneSupply

REAL_SCENES = ("nocturne_280", "gpudrive_402")


def simulator(options: argparse.Namespace) -> Iterator[Result]:
    files = [options.data / "driving" / f"{name}.json.gz" for name in REAL_SCENES]
    for observation, target in {"compact": 150_000, "full": 10_000}.items():
        for scenes in [[], *([file] for file in files if file.exists())]:
            command = (HERE / "driving_speed.py", observation, *scenes)
            rates = [float(output(*command)) for _ in range(options.repeats)]
            name = scenes[0].name.partition(".")[0] if scenes else "generated"
            yield at_least(f"Simulator: {observation}, {name}", rates, ",.0f", target)


def generated_driving(options: argparse.Namespace) -> Iterator[Result]:
    settings = ("algo=mappo", "env=driving", "total_steps=250000")
    found = [{"seconds": r.seconds, **r.evaluate(256)} for r in runs(options.seeds, *settings)]
    yield Result("Generated scenes: seconds", spread([each["seconds"] for each in found], ".0f"))
    yield from _rates("Generated scenes", found)


def real_driving(options: argparse.Namespace) -> Iterator[Result]:
    folder = options.data / "driving"
    if not folder.is_dir():
        yield Result("Real scenes", f"not run: {folder} is missing")
        return
    settings = ("algo=rmappo", "env=driving", f"env.scenes='{folder}'", "max_seconds=600")
    each = [
        (
            run.steps,
            run.evaluate(64),
            run.evaluate(1, f"env.scenes='{folder / 'unseen'}'"),
            run.evaluate(64, "env.scenes=null"),
        )
        for run in runs(options.seeds, *settings, "env.hold_out=false")
    ]
    steps, trained_on, unseen, generated = zip(*each, strict=True)
    yield Result("Real scenes: steps", spread(steps, ",.0f"))
    yield from _rates("Real scenes trained on", trained_on, goals=0.9, collisions=0.08)
    yield from _rates("Unseen real scene", unseen, goals=0.75)
    yield from _rates("Unseen generated scenes", generated)


def waymo(options: argparse.Namespace) -> Iterator[Result]:
    training, validation, scenes = _real_scenes(options)
    trained = list(runs(options.seeds, "algo=mappo", "env=driving", *scenes))
    found = [run.evaluate(len(scene_files(validation))) for run in trained]
    yield from _rates("Validation", found, goals=0.95, collisions=0.04, ade=3.0)
    yield Result("Validation: goals of the logs themselves", f"{_logs_arriving(validation):.1%}")
    seen = [run.evaluate(len(scene_files(training)), scenes[0]) for run in trained]
    yield from _rates("Training's scenes", seen)
    yield at_most("Seconds", [run.seconds for run in trained], ",.0f", 1200 * options.slower)
    share, growth = _reading(trained[0], scene_files(training))
    yield at_most(
        "With 10,000 files: share of that time to read and make scenes", [share], ".1%", 0.1
    )
    yield at_most("With 10,000 files: memory at the end over half-way", [growth], ".2f", 1.05)


def nocturne(options: argparse.Namespace) -> Iterator[Result]:
    yield from _nocturnes_task(options, "env=nocturne", "Nocturne's task")


def nocturne_summary(options: argparse.Namespace) -> Iterator[Result]:
    yield from _nocturnes_task(options, "env=nocturne_summary", "From the summary")


def _nocturnes_task(options: argparse.Namespace, env: str, title: str) -> Iterator[Result]:
    _, validation, scenes = _real_scenes(options)
    trained = list(runs(options.seeds, "algo=mappo", env, *scenes))
    found = [run.evaluate(len(scene_files(validation))) for run in trained]
    yield from _rates(title, found, goals=0.8)
    seconds = [run.seconds for run in trained]
    yield at_most(f"{title}: seconds", seconds, ",.0f", 3600 * options.slower)


def _real_scenes(options: argparse.Namespace) -> tuple[Path, Path, tuple[str, str]]:
    """The folders to train and to validate on, and the settings that name them."""
    training, validation = (options.data / "driving_many" / x for x in ("training", "validation"))
    return training, validation, (f"env.scenes='{training}'", f"env.eval_scenes='{validation}'")


def _logs_arriving(folder: Path) -> float:
    """The share of controllable vehicles whose own log reaches the goal without a collision."""
    arriving = []
    for file in scene_files(folder):
        try:
            recording, goals, chosen = read_scene(Path(file))
        except NobodyToControl:
            continue
        tracks, playing = recording.tracks, recording.valid & (np.arange(SAMPLES) > WARM_UP)
        x, y, heading, speed = np.moveaxis(tracks - goals[:, None], -1, 0)
        at_goal = playing & (np.hypot(x, y) < GOAL_METRES) & (abs(speed) < GOAL_SPEED)
        at_goal &= np.cos(heading) > np.cos(GOAL_RADIANS)
        playing[chosen] &= (at_goal.cumsum(1) == at_goal)[chosen]
        crashes = meetings(tracks, playing, recording.sizes).any(1)
        crashes |= meets_edge(tracks, playing, recording.sizes, recording.roads)
        arriving += (at_goal.any(1) & ~crashes)[chosen].tolist()
    return fmean(arriving)


def _reading(run: Run, files: list[str]) -> tuple[float, float]:
    """Draw as many scenes as the run did, from a folder too large for any to be read twice."""
    config = yaml.safe_load((run.folder / "config.yaml").read_text("utf-8"))
    stored = DrivingSettings(**config["data"]["init_args"]["env"]["init_args"])
    episodes, memory = int(run.steps / fmean(run.logged("train/length"))), []
    with tempfile.TemporaryDirectory() as folder:
        for number, file in zip(range(10_000), cycle(files)):
            Path(folder, f"{number}_{Path(file).name}").symlink_to(file)
        began = time.monotonic()
        supply = SceneSupply(
            replace(stored, scenes=folder, eval_scenes=None), np.random.default_rng(0)
        )
        for _ in range(2):
            for _ in range(episodes // 2):
                supply.draw()
            memory.append(psutil.Process().memory_info().rss)
        return (time.monotonic() - began) / run.seconds, memory[1] / memory[0]


def _rates(
    title: str,
    evaluations: Sequence[dict[str, float]],
    goals: float | None = None,
    collisions: float | None = None,
    ade: float | None = None,
) -> Iterator[Result]:
    measures = {
        "goal_rate": ("goals", ".1%", at_least, goals),
        "collision_rate": ("collisions", ".1%", at_most, collisions),
        "ade": ("ADE", ".1f", at_most, ade),
        "fde": ("FDE", ".1f", at_most, None),
    }
    for key, (word, style, judge, target) in measures.items():
        figures = [each[key] for each in evaluations]
        idle = median(each[f"idle_{key}"] for each in evaluations)
        name = f"{title}: {word} (doing nothing: {idle:{style}})"
        yield (
            Result(name, spread(figures, style))
            if target is None
            else judge(name, figures, style, target)
        )
