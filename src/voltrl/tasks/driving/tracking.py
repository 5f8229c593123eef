"""A driver's memory of the vehicles that have been in its view cone."""

import numpy as np

from voltrl.tasks.driving import sight
from voltrl.tasks.driving.scene import DT
from voltrl.utils.compiling import Record, inner

SIGHTING = np.dtype([*((n, "f8") for n in ("x", "y", "cos", "sin", "speed")), ("sample", "i8")])
"""Where one vehicle last saw another, and when. Sample 0 means never."""

SWEEP = (0.0, 1.6, -1.6)
"""Nocturne's head angles that between them leave only a wedge behind the vehicle unseen."""
_STEPS_REMEMBERED = 2 * len(SWEEP)


@inner
def look(
    vehicles: np.ndarray, own: int, now: int, shadows: np.ndarray, sightings: np.ndarray
) -> None:
    """Bring `sightings` [vehicles] up to date. `shadows` is room to work in."""
    eye = sight.eye_of(vehicles[own])
    shadows = shadows[: sight.cast_shadows(eye, vehicles, own, shadows)]
    for row, shadow in enumerate(shadows):
        if sight.sees_vehicle(eye, vehicles, shadows, row):
            other, seen = vehicles[shadow.vehicle], sightings[shadow.vehicle]
            seen.x, seen.y, seen.cos, seen.sin = other.x, other.y, other.cos, other.sin
            seen.speed, seen.sample = other.speed, now


@inner
def is_remembered(seen: Record, now: int) -> bool:
    return seen.sample > 0 and now - seen.sample < _STEPS_REMEMBERED


@inner
def position(seen: Record, now: int) -> tuple[float, float]:
    """By dead reckoning: as if it had kept its speed and heading."""
    travelled = seen.speed * DT * (now - seen.sample)
    return seen.x + travelled * seen.cos, seen.y + travelled * seen.sin
