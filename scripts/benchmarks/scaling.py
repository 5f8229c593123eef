"""What an update costs in time and in bytes, and what `torch.compile` does to that."""

import argparse
import json
from collections.abc import Iterator

from benchmarks.measuring import HERE, Result, output

_WITH_GRADIENTS = ("appo pong", "mappo driving", "a2c_per bridge", "a2c rice")
_BYTES_PER_SECOND = 10e9 / 8


def scaling(options: argparse.Namespace) -> Iterator[Result]:
    for workload in (*_WITH_GRADIENTS, "es walker2d"):
        cost = _costs(workload)
        acting, learning = cost["acting"], cost["learning"]
        # A ring all-reduce sends each gradient about twice.
        wire = 2 * cost["steps"] * cost["gradient_bytes"] / _BYTES_PER_SECOND
        yield Result(
            f"Scaling: {workload}",
            f"acting {acting * 1000:.0f} ms, learning {learning * 1000:.1f} ms in "
            f"{cost['steps']:.1f} steps; weights {cost['weight_bytes'] / 1e3:,.0f} kB, "
            f"rollout {cost['rollout_bytes'] / 1e3:,.0f} kB; "
            f"one learner thread keeps up with {acting / learning:.1f} workers; "
            f"all-reduce at 10 Gb/s adds {wire / learning:.0%} to learning",
        )


def compiling(options: argparse.Namespace) -> Iterator[Result]:
    for workload in _WITH_GRADIENTS:
        plain, compiled = _costs(workload), _costs(f"{workload} compiled")
        acting, learning = (compiled[part] / plain[part] for part in ("acting", "learning"))
        yield Result(
            f"Compiled: {workload}",
            f"acting takes {acting:.2f} times as long, and learning {learning:.2f}; "
            f"compiling adds {compiled['starting'] - plain['starting']:.0f} s",
        )


def _costs(words: str) -> dict[str, float]:
    return json.loads(output(HERE / "update_costs.py", *words.split()).splitlines()[-1])
