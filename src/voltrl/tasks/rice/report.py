"""An episode as the competition's 35 series, as files, and as figures.

- episode.npz has the series and the protocol's terms, with a row for the start and for each step.
  episode-world.csv, episode-regions.csv and, up to 50 regions, episode-pairs.csv have the same.
- by-year.png plots temperature, carbon, output and mitigation.
- plane.png shows each run's two indices, and the hypervolume: the area from (0, 0) that they
  dominate. scores.json has that, and what `voltrl eval` gives for each run.
"""

import csv
from collections.abc import Sequence
from io import BytesIO, StringIO
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from voltrl.tasks.rice.bilateral import Bilateral
from voltrl.tasks.rice.economy import State, front, hypervolume
from voltrl.utils.errors import missing_extra

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Series = dict[str, np.ndarray]
"""Arrays by name, each with a row for the start and one for each step."""

_GLOBAL = ("temperature", "carbon_mass", "exogenous_emissions", "land_emissions")
_COUNTERS = ("timestep", "activity_timestep", "stage")
_PER_REGION = "_all_regions"
_MOST_REGIONS_IN_PAIRS = 50
"""The most regions for which the CSV of pairs is written. More would take millions of lines."""
_LAYERS = {
    "global_temperature": ("air", "ocean"),
    "global_carbon_mass": ("air", "upper_ocean", "deep_ocean"),
}


def series_of(states: Sequence[State]) -> Series:
    """The series of the first world in a batch. A protocol's own terms are added to the 35."""
    kept = {name: torch.stack([state[name][0] for state in states]).numpy() for name in states[0]}
    kept["future_tariffs"] = kept["tariffs"]
    rows, regions = kept["capital"].shape
    for name, shape in Bilateral(regions, 2).terms().items():
        kept.setdefault(name, np.zeros((rows, regions, *shape), np.float32))
    series = {}
    for name, values in kept.items():
        if name in _COUNTERS:
            series[name] = values.astype(np.int32)
        elif name in _GLOBAL:
            series[f"global_{name}"] = values
        else:
            series[name + _PER_REGION * (values.ndim == 2)] = values
    return series


def series_files(series: Series, years: np.ndarray) -> dict[str, bytes]:
    """`episode.npz`, and CSV files with a line for each step, each region and each pair."""
    archive = BytesIO()
    np.savez_compressed(archive, allow_pickle=False, **series)
    regions = series["tariffs"].shape[1]
    tables: dict[str, Series] = {"world": {}, "regions": {}, "pairs": {}}
    for name, values in series.items():
        if name in _LAYERS:
            tables["world"] |= {f"{name}_{n}": values[:, k] for k, n in enumerate(_LAYERS[name])}
        elif name in _COUNTERS or name.removeprefix("global_") in _GLOBAL:
            tables["world"][name] = values[:, 0]
        elif values.ndim == 2:
            tables["regions"][name] = values
        elif values.shape[1:] == (regions, regions) and regions <= _MOST_REGIONS_IN_PAIRS:
            tables["pairs"][name] = values
    files = {f"episode-{name}.csv": _csv(table, years) for name, table in tables.items() if table}
    return {"episode.npz": archive.getvalue(), **files}


def _csv(columns: Series, years: np.ndarray) -> bytes:
    step, *regions = np.indices(next(iter(columns.values())).shape)
    places = dict(zip(("region", "partner"), regions, strict=False))
    keys = {"step": step, "year": years[step], **places}
    text = StringIO()
    csv.writer(text, lineterminator="\n").writerow([*keys, *columns])
    cells = np.stack([values.ravel() for values in (keys | columns).values()], 1)
    np.savetxt(text, cells, "%.7g", ",")
    return text.getvalue().encode()


_TITLES = (
    "Air temperature (°C of warming)",
    "Carbon in the air (GtC)",
    "Gross output (trillion US$ a year)",
    "Mitigation rate (mean and range of regions)",
)


class Shown(NamedTuple):
    """A run as it is plotted: one episode, and its mean climate and economic indices."""

    label: str
    series: Series
    years: np.ndarray
    indices: tuple[float, float]


def plot_by_year(runs: Sequence[Shown]) -> bytes:
    """A PNG of each run's temperature, carbon, output and mitigation over the years."""
    figure = _new_figure(9, runs)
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
    return _as_png(figure, runs)


def plot_plane(runs: Sequence[Shown]) -> bytes:
    """A PNG of the runs' climate and economic indices, with the area that they dominate."""
    figure = _new_figure(6.5, runs)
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
    return _as_png(figure, runs)


def _new_figure(width: float, runs: Sequence[Shown]) -> "Figure":
    try:
        from matplotlib.figure import Figure
    except ModuleNotFoundError as error:
        raise missing_extra("Plotting", "plots") from error
    return Figure((width, 6 + 0.2 * len(runs)), layout="constrained")


def _as_png(figure: "Figure", runs: Sequence[Shown]) -> bytes:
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
