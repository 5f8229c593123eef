"""What an update costs in time and in bytes, and so where more workers or ranks stop paying."""

import argparse
from collections.abc import Iterator

from benchmarks.measuring import HERE, Result, output

_WORKLOADS = ("appo pong", "mappo driving", "a2c_per bridge", "a2c rice", "es walker2d")


def scaling(options: argparse.Namespace) -> Iterator[Result]:
    for workload in _WORKLOADS:
        printed = output(HERE / "update_costs.py", *workload.split())
        yield Result(f"Scaling: {workload}", printed.splitlines()[-1])
