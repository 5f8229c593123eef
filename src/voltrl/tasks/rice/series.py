"""An episode as the competition's 35 series, and as files."""

import csv
from collections.abc import Sequence
from io import BytesIO, StringIO

import numpy as np
import torch

from voltrl.tasks.rice.bilateral import Bilateral
from voltrl.tasks.rice.economy import State

Series = dict[str, np.ndarray]
"""Each has a row for the start, and one for each step."""

_GLOBAL = ("temperature", "carbon_mass", "exogenous_emissions", "land_emissions")
_COUNTERS = ("timestep", "activity_timestep", "stage")
_PER_REGION = "_all_regions"
_MOST_REGIONS_IN_PAIRS = 50
"""More would be millions of lines."""
_LAYERS = {
    "global_temperature": ("air", "ocean"),
    "global_carbon_mass": ("air", "upper_ocean", "deep_ocean"),
}


def series_of(states: Sequence[State]) -> Series:
    """Of the first world. A protocol's own terms come on top of the 35."""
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
