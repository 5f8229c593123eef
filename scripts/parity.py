"""Replay a reference file through the real environment, and print the worst differences.

    python scripts/parity.py driving TRACE.npz SCENE
    python scripts/parity.py bridge AUCTIONS.jsonl
    python scripts/parity.py rice TRACE.npz REGIONS_DIR

It exits with status 1 if any is past its tolerance.
"""

import argparse
from importlib import import_module
from pathlib import Path

from voltrl.settings import SetupError


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    tasks = parser.add_subparsers(dest="task", required=True, metavar="TASK")
    driving = tasks.add_parser("driving", help="episodes that were run in Nocturne")
    driving.add_argument("trace", type=Path)
    driving.add_argument("scene", type=Path)
    bridge = tasks.add_parser("bridge", help="auctions that were bid in OpenSpiel")
    bridge.add_argument("auctions", type=Path)
    rice = tasks.add_parser("rice", help="an episode of the competition's RICE-N")
    rice.add_argument("trace", type=Path)
    rice.add_argument("regions", type=Path)
    arguments = vars(parser.parse_args(words))
    try:
        differences = import_module(f"parity_{arguments.pop('task')}").compare(**arguments)
    except (SetupError, OSError) as error:
        parser.exit(2, f"Error: {error}\n")
    for name, (worst, tolerance) in differences.items():
        verdict = "ok" if worst <= tolerance else "FAILED"
        print(f"{name:48}{worst:10.3g}   at most {tolerance:<8g}{verdict}")
    raise SystemExit(not all(worst <= tolerance for worst, tolerance in differences.values()))


if __name__ == "__main__":
    main()
