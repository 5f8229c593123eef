"""Measure voltrl against its targets. Run it on a quiet machine.

    python scripts/benchmark.py [NAME ...] [--seeds 0 1 2] [--repeats 3] [--data DIR]

It prints a Markdown table, and exits with status 1 if a target is missed.
"""

import argparse
from pathlib import Path

import psutil
from benchmarks import a2c, appo, es, faults, mappo, rice, scaling
from benchmarks.measuring import ROOT

BENCHMARKS = {
    measure.__name__: measure
    for measure in (
        *(appo.pong, appo.nature, appo.cartpole),
        *(mappo.simulator, mappo.generated_driving, mappo.real_driving),
        *(mappo.navigation, mappo.simple_spread),
        *(a2c.bridge_simulator, a2c.bridge, a2c.replay),
        *(rice.rice_simulator, rice.rice),
        *(es.hopper, es.hopper_peers, es.swimmer, es.walker2d, es.es_speed, es.delay, es.maze),
        *(faults.kills, faults.endurance, scaling.scaling),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help=f"of {', '.join(BENCHMARKS)} (default: all)")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="for learning")
    parser.add_argument("--repeats", type=int, default=3, help="of each speed comparison")
    parser.add_argument(
        "--data",
        type=Path,
        default=ROOT.parent / "shared" / "data",
        help="the folder of real inputs, which docs/benchmarks.md describes",
    )
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"{unknown.pop()} is not a benchmark. Choose from: {', '.join(BENCHMARKS)}.")
    process = psutil.Process()
    if hasattr(process, "cpu_affinity"):
        # The targets are for two cores, and every child inherits this.
        process.cpu_affinity(process.cpu_affinity()[:2])

    print("| Measure | Median (each run) | Target |\n|---|---|---|")
    all_met = True
    for benchmark in options.names or BENCHMARKS:
        for name, measured, target, met in BENCHMARKS[benchmark](options):
            print(f"| {name} | {measured} | {target}{'' if met else ': **missed**'} |", flush=True)
            all_met &= met
    raise SystemExit(not all_met)


if __name__ == "__main__":
    main()
