"""Writing a benchmark's results into docs/figures/, and into its place in docs/benchmarks.md."""

import argparse
import csv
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
_SUITES = ("dmc",)


def row(result: Result) -> str:
    name, measured, target, met = result
    return f"| {name} | {measured} | {target}{'' if met else ': **missed**'} |"


def write(
    name: str, results: list[Result], options: argparse.Namespace, trained: Trained, machine: str
) -> None:
    """Write the benchmark's CSV file, and renew its table and its curves if the docs have them."""
    flags = f" --slower {options.slower:g}" * (options.slower != 1) + " --at-once" * trained.at_once
    method = f"`benchmark.py {name}{flags}`, on {machine}"
    if seeds := sorted(trained.seeds):
        is_a_run = len(seeds) > 2 and seeds[-1] - seeds[0] == len(seeds) - 1
        listed = f"{seeds[0]} to {seeds[-1]}" if is_a_run else ", ".join(map(str, seeds))
        method += f", with seed{'s' * (len(seeds) > 1)} {listed}"
    commands = (each.replace(str(options.data), "DATA") for each in trained.commands)
    temporary = rf"{re.escape(tempfile.gettempdir())}/\w+/"
    publish(name, results, method, [re.sub(temporary, "", each) for each in commands])
    if trained.folders and (figure := PAGE.parent / "curves" / f"{name}.png").exists():
        metric = _TRAINING_METRICS.get(name, "train/return")
        figure.write_bytes(_curves(trained.folders, metric, name))


def publish(name: str, results: list[Result], method: str, commands: list[str]) -> None:
    """The page's `<!-- name: PATTERN -->` asks for a table of the measures that match."""
    (folder := PAGE.parent / "figures").mkdir(exist_ok=True)
    with (folder / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
        rows = [("Measure", "Median (each run)", "Target", "Met")]
        rows += [
            (*each[:3], ("yes" if each.met else "no") if each.target else "") for each in results
        ]
        rows += [("Method", method.replace("`", ""), "", "")]
        rows += [("Command", command, "", "") for command in commands]
        csv.writer(file, lineterminator="\n").writerows(rows)

    def table(found: re.Match[str]) -> str:
        shown = (each for each in results if re.search(found["pattern"] or "", each.name))
        lines = [f"| {each.name} | {_with_range(each.measured)} |" for each in shown]
        column = "Value" if "with seed " in method else "Median (range)"
        header = f"| [Measure](figures/{name}.csv) | {column} |\n|---|---|"
        return "\n\n".join(
            [found["start"], "\n".join([header, *lines]), f"{method}.", "<!-- end -->"]
        )

    block = rf"(?s)(?P<start><!-- {name}(: (?P<pattern>[^\n]*))? -->).*?<!-- end -->"
    PAGE.write_text(re.sub(block, table, PAGE.read_text("utf-8")), "utf-8")


def _with_range(measured: str) -> str:
    """Put the lowest and the highest in place of the list of runs that `spread` has made."""

    def ends(found: re.Match[str]) -> str:
        each = sorted(found[1].split("; "), key=lambda text: float(re.sub("[,%]", "", text)))
        return "(all)" if each[0] == each[-1] else f"({each[0]} to {each[-1]})"

    return re.sub(r"\(((?:[-+\d,.%]+; )+[-+\d,.%]+)\)", ends, measured)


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
    name = re.sub(r"\(R\)| Processor.*", "", model[1] if model else platform.processor())
    return f"{cores} of {name} {has} bf16"


def is_fastest() -> bool:
    """Whether this is the kind of machine that targets in seconds are set for."""
    return "AMD EPYC" in machine() and "with bf16" in machine()
