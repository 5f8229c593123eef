"""The speed of RICE-N, and A2C on its calibrated world."""

import argparse
from collections.abc import Iterator

import numpy as np

from benchmarks.measuring import HERE, Result, at_least, at_most, output, runs, spread

_SECONDS_AND_RETURNS = {"none": (120, 6.10), "bilateral": (300, 5.9), "club": (300, 5.9)}


def rice_simulator(options: argparse.Namespace) -> Iterator[Result]:
    for protocol in ("none", "bilateral"):
        name = f"RICE-N, protocol {protocol}"
        small, large = (
            np.array([_costs(protocol, regions) for _ in range(options.repeats)]).T
            for regions in (27, 270)
        )
        yield at_least(f"{name}: steps per CPU-second", list(small[0]), ",.0f", 50_000)
        growth = float(large[2, 0] / small[2, 0])
        yield at_most(
            f"{name}: time, 270 regions over 27", list(small[0] / large[0]), ".0f", growth
        )
        yield at_most(f"{name}: memory, likewise", list(large[1] / small[1]), ".0f", growth)


def rice(options: argparse.Namespace) -> Iterator[Result]:
    regions = options.data / "rice" / "region_yamls"
    if not regions.is_dir():
        raise SystemExit(f"The RICE-N benchmark needs {regions}.")
    for protocol, (seconds, target) in _SECONDS_AND_RETURNS.items():
        settings = (
            f"env.regions='{regions}'",
            f"env.protocol={protocol}",
            f"max_seconds={seconds}",
        )
        trained = runs(options.seeds, "algo=a2c", "env=rice", *settings)
        found = [run.evaluate(1) | {"seconds": run.seconds} for run in trained]
        name = f"RICE-N, protocol {protocol}"
        returns = [each["return_mean"] for each in found]
        wanted = f"at least {target:.3f} on every seed"
        yield Result(f"{name}: return", spread(returns, ".3f"), wanted, min(returns) >= target)
        for figure, words, style in (
            ("seconds", "seconds", ".0f"),
            ("mitigation", "mitigation", ".2f"),
            ("temperature_rise", "warming, °C", ".2f"),
        ):
            yield Result(f"{name}: {words}", spread([each[figure] for each in found], style))


def _costs(protocol: str, regions: int) -> list[float]:
    # 256 large worlds would take 15 GB.
    worlds = 256 if regions == 27 else 8
    return [
        float(word) for word in output(HERE / "rice_speed.py", protocol, regions, worlds).split()
    ]
