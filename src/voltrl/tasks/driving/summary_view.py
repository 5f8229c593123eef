"""Nocturne's observation, summed up in the features of the tracked one.

Each summary is worked out from one full observation and nothing else. So the driver has no memory,
no map and no clock, and knows only what lies in the cone.
"""

import math

import numpy as np

from voltrl.tasks.driving import full_view, sight, tracked_view
from voltrl.tasks.driving.compact_view import RAY_RANGE
from voltrl.tasks.driving.full_view import MOST_POINTS, MOST_VEHICLES, POINTS, ROW, VEHICLES
from voltrl.tasks.driving.geometry import EDGE, STRETCH, VEHICLE, place
from voltrl.tasks.driving.motion import Worlds
from voltrl.tasks.driving.scene import DT, SAMPLES, WARM_UP
from voltrl.utils.compiling import Record, compiled, inner

SIZE = tracked_view.SIZE

_EPISODE_SECONDS = DT * (SAMPLES - 1 - WARM_UP)


@compiled
def observe(worlds: Worlds, scenes: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` [scenes, slots, SIZE] for the scenes with these numbers."""
    shadows = np.empty(worlds.vehicles.shape[1], sight.SHADOW)
    found = np.empty(worlds.points.shape[1], full_view.FOUND)
    full = np.empty(full_view.SIZE, np.float32)
    for scene in scenes:
        for slot, row in enumerate(out[scene]):
            if slot >= worlds.counts[scene].controlled or not worlds.vehicles[scene, slot].present:
                row.fill(-1)
                continue
            full_view.write(worlds, scene, slot, shadows, found, full)
            summarize(full, row)


@compiled
def summarize(full: np.ndarray, out: np.ndarray) -> None:
    """Rebuild what one full observation shows, with its driver at the origin, and describe that."""
    car, others = np.zeros(1, VEHICLE)[0], np.empty(MOST_VEHICLES, VEHICLE)
    edges = np.empty(MOST_POINTS, STRETCH)
    _read_own(full, car)
    others = others[: _read_vehicles(car, full[VEHICLES:], others)]
    edges = edges[: _read_edges(full[POINTS:], edges)]
    # The time that is left is not shown, so a steady change to the goal's speed stands in for it.
    seconds = min(2 * full[3] / (abs(car.speed) + car.goal_speed + 0.1), _EPISODE_SECONDS)
    tracked_view.describe(car, seconds, others, edges, np.empty(MOST_VEHICLES), out)


@inner
def _cartesian(length: float, angle: float) -> tuple[float, float]:
    return length * math.cos(angle), length * math.sin(angle)


@inner
def _read_own(own: np.ndarray, car: Record) -> None:
    place(car, 0.0, 0.0, 0.0)
    car.length, car.width, car.speed = own[0], own[1], own[2]
    car.goal_x, car.goal_y = _cartesian(own[3], own[4])
    car.goal_heading, car.goal_speed = own[5], own[6] + own[2]
    car.acceleration, car.steering, car.head = own[7], own[8], own[9]


@inner
def _read_vehicles(car: Record, rows: np.ndarray, out: np.ndarray) -> int:
    """Fill `out` with the vehicles in sight, and count them."""
    for count in range(MOST_VEHICLES):
        row, other = rows[count * ROW :], out[count]
        if not row[0]:
            return count
        x, y = _cartesian(row[1], row[2])
        place(other, x, y, row[5])
        other.length, other.width = row[3], row[4]
        ahead, left = _cartesian(row[7], row[6])
        other.speed = (ahead + car.speed) * other.cos + left * other.sin
    return MOST_VEHICLES


@inner
def _read_edges(rows: np.ndarray, out: np.ndarray) -> int:
    """Fill `out` with a segment for each point of a road edge within range, and count them."""
    count = 0
    for at in range(0, MOST_POINTS * ROW, ROW):
        if not rows[at] or rows[at + 1] > RAY_RANGE:
            break
        if rows[at + 5 + EDGE]:
            edge, (x, y) = out[count], _cartesian(rows[at + 1], rows[at + 2])
            dx, dy = _cartesian(rows[at + 3], rows[at + 4])
            edge.x, edge.y, edge.radius = x, y, rows[at + 3]
            edge.x0, edge.y0, edge.x1, edge.y1 = x, y, x + dx, y + dy
            count += 1
    return count
