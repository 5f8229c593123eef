"""What an update costs in time and in bytes."""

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


def _costs(words: str) -> dict[str, float]:
    return json.loads(output(HERE / "update_costs.py", *words.split()).splitlines()[-1])
