"""Replay a reference file through the real environment, and print the worst differences.

    python scripts/parity.py driving TRACE.npz SCENE

It exits with status 1 if any is past its tolerance.
"""

import argparse
from pathlib import Path

from parity_driving import compare_driving

from voltrl.settings import SetupError


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    tasks = parser.add_subparsers(required=True, metavar="TASK")
    driving = tasks.add_parser("driving", help="episodes that were run in Nocturne")
    driving.add_argument("trace", type=Path)
    driving.add_argument("scene", type=Path)
    driving.set_defaults(compare=compare_driving)
    arguments = vars(parser.parse_args())
    try:
        differences = arguments.pop("compare")(**arguments)
    except (SetupError, OSError) as error:
        parser.exit(2, f"Error: {error}\n")
    for name, (worst, tolerance) in differences.items():
        verdict = "ok" if worst <= tolerance else "FAILED"
        print(f"{name:48}{worst:10.3g}   at most {tolerance:<8g}{verdict}")
    raise SystemExit(not all(worst <= tolerance for worst, tolerance in differences.values()))


if __name__ == "__main__":
    main()
