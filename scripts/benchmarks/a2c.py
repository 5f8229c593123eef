"""The bridge simulator's speed, and A2C on bridge."""

import argparse
from collections.abc import Iterator

from benchmarks.measuring import HERE, Result, at_least, output, runs, spread

OPENSPIELS_CALLS_PER_SECOND = 349_000
"""On solved deals, on the kind of machine that the targets were set for."""


def bridge_simulator(options: argparse.Namespace) -> Iterator[Result]:
    rates = [float(output(HERE / "bridge_speed.py")) for _ in range(options.repeats)]
    yield at_least("Bridge: calls per CPU-second", rates, ",.0f", 2 * OPENSPIELS_CALLS_PER_SECOND)


def bridge(options: argparse.Namespace) -> Iterator[Result]:
    found = _played(options, "algo=a2c_per", "max_seconds=900")
    against_rival = [each["imps_vs_rival"] for each in found]
    errors = [each["imps_vs_rival"] / each["imps_vs_rival_sem"] for each in found]
    yield at_least("Bridge: IMPs against all-pass", [e["imps_vs_pass"] for e in found], "+.2f", 4)
    yield Result("Bridge: IMPs against the rules", spread(against_rival, "+.2f"))
    yield at_least("Bridge: that, in standard errors", errors, "+.1f", 2)
    yield Result("Bridge: seconds", spread([each["seconds"] for each in found], ".0f"))
    yield Result("Bridge: steps", spread([each["steps"] for each in found], ",.0f"))


def replay(options: argparse.Namespace) -> Iterator[Result]:
    kinds = {
        "prioritized replay": ("algo=a2c_per",),
        "uniform replay": ("algo=a2c_per", "replay.alpha=0"),
        "plain A2C": ("algo=a2c",),
    }
    for kind, settings in kinds.items():
        found = _played(options, *settings, "total_steps=2000000")
        for key, rival in {"imps_vs_pass": "all-pass", "imps_vs_rival": "the rules"}.items():
            imps = spread([each[key] for each in found], "+.2f")
            yield Result(f"Bridge, 2M steps, {kind}: IMPs against {rival}", imps)


def _played(options: argparse.Namespace, *settings: str) -> list[dict[str, float]]:
    folder = options.data / "bridge"
    files = {"deals": folder / "dds_train_80k.npy", "eval_deals": folder / "dds_eval_10k.npy"}
    if not all(file.exists() for file in files.values()):
        raise SystemExit(f"The bridge benchmarks need {' and '.join(map(str, files.values()))}.")
    deals = [f"env.{key}='{file}'" for key, file in files.items()]
    trained = runs(options.seeds, "env=bridge", *deals, *settings)
    return [run.evaluate(5000) | {"seconds": run.seconds, "steps": run.steps} for run in trained]
