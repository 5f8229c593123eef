"""A report as one web page, which needs no other file and runs no script."""

import base64
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby, islice
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from voltrl.runs import curves
from voltrl.runs.comparing import Group, chances
from voltrl.runs.diagnosis import Finding, diagnose
from voltrl.runs.metric_reading import AXES
from voltrl.utils.errors import SetupError
from voltrl.utils.imports import untagged
from voltrl.utils.printing import as_text

# Reading a run's metrics again for each check is slow, and nobody reads so many findings.
_MOST_DIAGNOSED = 200


def page(
    groups: Sequence[Group],
    rows: Sequence[Mapping[str, Any]],
    metric: str,
    notes: Sequence[str],
    clips: Mapping[str, tuple[bytes, str]],
) -> bytes:
    """The page's HTML.

    Args:
        groups, rows: each group, and its row of the table.
        metric: the name of what is compared.
        notes: the sentences that stand below the table.
        clips: for an environment, a GIF and the run that it shows.
    """
    runs = (run for group in groups for run in (*group.runs, *group.no_result))
    findings = {run: _findings(run.folder) for run in islice(runs, _MOST_DIAGNOSED)}
    sections = []
    for name, pairs in groupby(zip(groups, rows, strict=True), lambda pair: pair[0].environment):
        own, own_rows = zip(*pairs, strict=True)
        drawn = [group for group in own if group.runs][: curves.MOST_CURVES]
        styles = {id(group): curves.style_of(number) for number, group in enumerate(drawn)}
        gif, shown = clips.get(name, (b"", ""))
        sections.append(
            {
                "name": untagged(name).removeprefix("__main__:"),
                "figures": [
                    _embedded("svg+xml", curves.panel(drawn, metric, x)) for x in AXES if drawn
                ],
                "chances": chances(drawn),
                "groups": [
                    _shown(group, row, styles.get(id(group)), findings)
                    for group, row in zip(own, own_rows, strict=True)
                ],
                "clip": gif and _embedded("gif", gif),
                "clip_of": shown,
            }
        )
    templates = Environment(
        loader=PackageLoader("voltrl.runs", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["text"] = as_text
    text = templates.get_template("page.html").render(metric=metric, sections=sections, notes=notes)
    return text.encode(errors="replace")


def _findings(folder: Any) -> list[Finding]:
    try:
        return diagnose(folder)
    except SetupError as error:
        return [Finding(kind="unreadable", evidence=str(error), advice="")]


def _shown(
    group: Group, row: Mapping[str, Any], style: Any, findings: Mapping[Any, list[Finding]]
) -> dict[str, Any]:
    """A group's part of the page. Each kind of finding is spelt out for its first run."""
    diagnosed = [run for run in (*group.runs, *group.no_result) if run in findings]
    by_kind = defaultdict(list)
    for run in diagnosed:
        for finding in findings[run]:
            by_kind[finding["kind"]].append({**finding, "folder": run.folder})
    return {
        "row": row,
        "style": style,
        "settings": group.settings,
        "diagnosed": len(diagnosed),
        "findings": list(by_kind.values()),
    }


def _embedded(kind: str, content: bytes) -> str:
    # Within an `img`, an SVG can neither run a script nor load a file.
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
