"""Writing a benchmark's results into its place in docs/benchmarks.md."""

import argparse
import platform
import re
import tempfile
from pathlib import Path

import psutil

from benchmarks.measuring import ROOT, Result, Trained
from voltrl.runs.comparing import group_runs, read_runs, suite_groups

PAGE = ROOT / "docs" / "benchmarks.md"
HEADER = "| Measure | Median (each run) | Target |\n|---|---|---|"
# The duel's points cancel, and leave only the fines in its return.
_TRAINING_METRICS = {"pong_duel": "train/length_in_play"}
_WITHOUT_CURVES = (
    *("replay_memory", "control", "hidden_velocities", "picking", "vmas", "dmc_more_updates"),
    *("atari", "popgym", "offline", "clones", "demonstrations", "door", "hindsight"),
    *("planted", "healthy"),
)
_SUITES = ("dmc",)


def row(result: Result) -> str:
    name, measured, target, met = result
    return f"| {name} | {measured} | {target}{'' if met else ': **missed**'} |"


def write(
    name: str, results: list[Result], options: argparse.Namespace, trained: Trained, machine: str
) -> None:
    """The page has `<!-- name -->` and `<!-- end -->` around whatever this replaces."""
    flags = f" --slower {options.slower:g}" * (options.slower != 1) + " --at-once" * trained.at_once
    method = f"`python scripts/benchmark.py {name}{flags}`, on {machine}."
    seeds = ", ".join(map(str, sorted(trained.seeds)))
    if seeds and not trained.commands:
        method += f" The seeds are {seeds}."
    if trained.commands:
        commands = (f"`{each.replace(str(options.data), 'DATA')}`" for each in trained.commands)
        method += f" With seeds {seeds}, it trains {'; '.join(commands)}."
    method = re.sub(rf"{re.escape(tempfile.gettempdir())}/\w+/", "", method)
    # Such as a map, which the page describes.
    method = re.sub(r"\[[^]]{200,}\]", "[...]", method)
    parts = [method, "\n".join([HEADER, *map(row, results)])]
    if trained.folders and name not in _WITHOUT_CURVES:
        figure = PAGE.parent / "curves" / f"{name}.png"
        metric = _TRAINING_METRICS.get(name, "train/return")
        figure.write_bytes(_curves(trained.folders, metric, name))
        parts.append(f"![Learning curves](curves/{figure.name})")
    block = "\n\n".join([f"<!-- {name} -->", *parts, "<!-- end -->"])
    page, found = re.subn(
        f"<!-- {name} -->.*?<!-- end -->", lambda _: block, PAGE.read_text("utf-8"), flags=re.DOTALL
    )
    PAGE.write_text(page if found else f"{page}\n{block}\n", "utf-8")


def _curves(folders: list[Path], of_training: str, name: str) -> bytes:
    """Of the evaluations, or of training's episodes where those would miss the learning."""
    # Only here, since `gpu` runs without matplotlib.
    from voltrl.runs.curves import draw

    runs = read_runs(folders, "eval/score")
    few = max(len(run.logged["metric"]) for run in runs) < 5
    late = any(run.settings["eval.min_train_return"] is not None for run in runs)
    metric = "eval/score"
    if few or late:
        training = read_runs(folders, of_training)
        # Self-play of a zero-sum game returns nothing, however well it is played.
        if any(run.logged["metric"].any() for run in training):
            runs, metric = training, of_training
    groups = suite_groups(runs) if name in _SUITES else group_runs(runs)
    return draw(groups, metric, log_steps=name == "choosing")["png"]


def machine() -> str:
    info = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    model = re.search(r"model name\s*: (.*)", info)
    has = "with" if "avx512_bf16" in info else "without"
    count = len(psutil.Process().cpu_affinity()) if info else 2
    cores = {1: "one core", 2: "two cores"}.get(count, f"{count} cores")
    return f"{cores} of {model[1] if model else platform.processor()} {has} AVX-512 bf16"


def is_fastest() -> bool:
    """Whether this is the kind of machine that targets in seconds are set for."""
    return "AMD EPYC" in machine() and "with AVX-512 bf16" in machine()
