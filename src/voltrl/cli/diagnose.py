"""Say why a run's policy is not better, and what to try."""

import argparse
import json
from pathlib import Path

from voltrl.runs.diagnosis import diagnose
from voltrl.runs.stored import read_run
from voltrl.utils.printing import wrapped


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="voltrl diagnose", description=__doc__)
    parser.add_argument("run", type=Path, help="a run folder")
    parser.add_argument("--json", action="store_true", help="print the findings as a JSON list")
    options = parser.parse_args(arguments)
    findings = diagnose(folder := options.run.expanduser())
    if options.json:
        print(json.dumps(findings))
        return
    for finding in findings:
        parts = (wrapped(f"  {finding['evidence']}"), wrapped(f"  {finding['advice']}"))
        print(finding["kind"], *parts, sep="\n")
    if not findings:
        print("Nothing is amiss.")
    if "final" not in read_run(folder).summary.get("surveys", {}):
        print("The run has no survey of its trained policy, so some checks were left out.")
