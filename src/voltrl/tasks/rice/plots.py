"""Figures of episodes."""

from collections.abc import Sequence
from io import BytesIO
from typing import NamedTuple

import numpy as np

from voltrl.tasks.rice.scores import front, hypervolume
from voltrl.tasks.rice.series import Series
from voltrl.utils.errors import missing_extra

try:
    from matplotlib.figure import Figure
except ModuleNotFoundError as error:
    raise missing_extra("Plotting", "plots") from error

_TITLES = (
    "Air temperature (°C of warming)",
    "Carbon in the air (GtC)",
    "Gross output (trillion US$ a year)",
    "Mitigation rate (mean and range of regions)",
)


class Shown(NamedTuple):
    """A run: one episode, and its mean climate and economic indices."""

    label: str
    series: Series
    years: np.ndarray
    indices: tuple[float, float]


def by_year(runs: Sequence[Shown]) -> bytes:
    figure = Figure((9, 6 + 0.2 * len(runs)), layout="constrained")
    panels = figure.subplots(2, 2, sharex=True).ravel()
    for _, series, years, _ in runs:
        rows = np.flatnonzero(series["stage"][:, 0] == 0)
        (line,) = panels[0].plot(years[rows], series["global_temperature"][rows, 0])
        panels[1].plot(years[rows], series["global_carbon_mass"][rows, 0])
        # A flow belongs to the period that it was chosen for, so it is drawn at that one's start.
        began, rates = years[rows[:-1]], series["mitigation_rate_all_regions"][rows[1:]]
        panels[2].plot(began, series["gross_output_all_regions"][rows[1:]].sum(1))
        panels[3].plot(began, rates.mean(1))
        panels[3].fill_between(
            began, rates.min(1), rates.max(1), color=line.get_color(), alpha=0.15, lw=0
        )
    for panel, title in zip(panels, _TITLES, strict=True):
        panel.set_title(title, loc="left", fontsize=11, parse_math=False)
    panels[3].set_ylim(-0.03, 1)
    for panel in panels[2:]:
        panel.set_xlabel("Year")
    return _finished(figure, runs)


def on_the_plane(runs: Sequence[Shown]) -> bytes:
    figure = Figure((6.5, 6 + 0.2 * len(runs)), layout="constrained")
    plane, points = figure.subplots(), [run.indices for run in runs]
    for point in points:
        plane.plot(*point, "o", markersize=8, markeredgecolor="white")
    covered = 0.0
    for climate, economic in front(points):
        plane.fill_between([0, climate], covered, economic, color="0.9", lw=0, zorder=0)
        covered = economic
    plane.update_datalim([(0, 0), (1, 1)])
    plane.set(xlabel="Climate index (1 is coolest)", ylabel="Economic index (1 is richest)")
    plane.set_title(f"Hypervolume {hypervolume(points):.3f}", loc="left", fontsize=11)
    plane.autoscale_view()
    return _finished(figure, runs)


def _finished(figure: Figure, runs: Sequence[Shown]) -> bytes:
    for panel in figure.axes:
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    legend = figure.legend(
        figure.axes[0].lines, [run.label for run in runs], loc="outside lower left", frameon=False
    )
    for text in legend.get_texts():
        text.set(parse_math=False, fontsize=9)
    file = BytesIO()
    figure.savefig(file, format="png", dpi=150, bbox_inches="tight")
    return file.getvalue()
