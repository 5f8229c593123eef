"""Why a run's policy is not better. This imports no torch, and runs nothing from the folder."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from voltrl.runs.diagnosis.checks import CHECKS, Finding
from voltrl.runs.diagnosis.evidence import Evidence
from voltrl.utils.printing import printable


def diagnose(folder: Path) -> list[Finding]:
    """The findings, with likely causes before their symptoms. A healthy run has none."""
    run = Evidence(folder)
    return [
        Finding(kind=check.__name__, evidence=printable(found[0]), advice=printable(found[1]))
        for check in CHECKS
        if (found := check(run))
    ]


def in_lines(findings: Iterable[Finding]) -> Iterator[str]:
    return (f"Finding {x['kind']}: {x['evidence']} {x['advice']}" for x in findings)
