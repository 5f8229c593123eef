"""Nocturne's observation. Directions are relative to the vehicle's heading, not to its head."""

import math

import numpy as np
from gymnasium.spaces import Box, Dict
from torch import Tensor

from voltrl.envs.spaces import PaddedSequence
from voltrl.tasks.driving import sight
from voltrl.tasks.driving.geometry import norm, turned_back, wrap
from voltrl.tasks.driving.motion import Worlds
from voltrl.utils.compiling import Record, compiled, inner

VEHICLES, MOST_VEHICLES = 10, 16
POINTS, MOST_POINTS = 218, 1000
SIGNS, MOST_SIGNS = 13_458, 4
"""Each block's offset and number of rows. The block of traffic lights, before the signs, is 0."""
ROW, SIGN_ROW = 13, 3
SIZE = 13_470

_TYPE_VEHICLE = 1
FOUND = np.dtype([("distance", "f4"), ("slope", "f4"), ("point", "i4"), ("kind", "i4")])
# Real maps have 1,000 points in the nearest of these rings, and then the rest is never looked at.
_RINGS = (20.0, 28.0, 40.0, 56.0, sight.RADIUS)
_BUCKETS = 2048
_SETS = {
    "vehicles": (VEHICLES, MOST_VEHICLES, ROW),
    "road_points": (POINTS, MOST_POINTS, ROW),
    "stop_signs": (SIGNS, MOST_SIGNS, SIGN_ROW),
}


def sets_space() -> Dict:
    """The space of `as_sets`. Nocturne's rows begin with a 1, as a padded sequence's items do."""
    sets = {
        name: PaddedSequence(Box(-np.inf, np.inf, (width - 1,)), True, rows)
        for name, (_, rows, width) in _SETS.items()
    }
    return Dict({"own": Box(-np.inf, np.inf, (VEHICLES,)), **sets})


def as_sets(observations: Tensor) -> dict[str, Tensor]:
    """Split observations [..., SIZE] into their blocks, without copying."""
    sets = {
        name: observations[..., first : first + rows * width].unflatten(-1, (rows, width))
        for name, (first, rows, width) in _SETS.items()
    }
    return {"own": observations[..., :VEHICLES], **sets}


@compiled
def observe(worlds: Worlds, scenes: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` [scenes, slots, SIZE] for the scenes with these numbers."""
    shadows = np.empty(worlds.vehicles.shape[1], sight.SHADOW)
    found = np.empty(worlds.points.shape[1], FOUND)
    for scene in scenes:
        for slot, row in enumerate(out[scene]):
            if slot >= worlds.counts[scene].controlled or not worlds.vehicles[scene, slot].present:
                row.fill(-1)
                continue
            write(worlds, scene, slot, shadows, found, row)


@compiled
def write(
    worlds: Worlds, scene: int, slot: int, shadows: np.ndarray, found: np.ndarray, out: np.ndarray
) -> None:
    """Write one vehicle's observation. `shadows` and `found` are scratch space."""
    counts, points = worlds.counts[scene], worlds.points[scene]
    vehicles = worlds.vehicles[scene, : counts.vehicles]
    stretches = worlds.stretches[scene, : counts.stretches]
    car = vehicles[slot]
    eye = sight.eye_of(car)
    shadows = shadows[: sight.cast_shadows(eye, vehicles, slot, shadows)]
    out.fill(0)
    _write_own(car, out)
    _write_vehicles(car, eye, vehicles, shadows, out[VEHICLES:])
    count = _find_points(eye, vehicles, shadows, stretches, points, found)
    _write_points(car, points, _nearest_first(found[:count]), out[POINTS:])
    _write_signs(car, eye, worlds.stop_signs[scene, : counts.stop_signs], out[SIGNS:])


@inner
def _bearing(car: Record, dx: float, dy: float) -> float:
    """The direction of a vector, relative to the vehicle's heading."""
    return wrap((math.atan2(dy, dx) if dx or dy else 0.0) - car.heading)


@inner
def _write_own(car: Record, out: np.ndarray) -> None:
    dx, dy = car.goal_x - car.x, car.goal_y - car.y
    out[0], out[1], out[2] = car.length, car.width, car.speed
    out[3], out[4] = norm(dx, dy), _bearing(car, dx, dy)
    out[5], out[6] = wrap(car.goal_heading - car.heading), car.goal_speed - car.speed
    out[7], out[8], out[9] = car.acceleration, car.steering, car.head


@inner
def _write_vehicles(
    car: Record, eye: sight.Eye, vehicles: np.ndarray, shadows: np.ndarray, out: np.ndarray
) -> None:
    at = 0
    for row, shadow in enumerate(shadows):
        if at < MOST_VEHICLES * ROW and sight.sees_vehicle(eye, vehicles, shadows, row):
            other = vehicles[shadow.vehicle]
            vx = other.speed * other.cos - car.speed * car.cos
            vy = other.speed * other.sin - car.speed * car.sin
            out[at], out[at + 1] = 1, shadow.distance
            out[at + 2] = _bearing(car, other.x - car.x, other.y - car.y)
            out[at + 3], out[at + 4] = other.length, other.width
            out[at + 5] = wrap(other.heading - car.heading)
            out[at + 6], out[at + 7] = _bearing(car, vx, vy), norm(vx, vy)
            out[at + 8 + _TYPE_VEHICLE] = 1
            at += ROW


@compiled
def _find_points(
    eye: sight.Eye,
    vehicles: np.ndarray,
    shadows: np.ndarray,
    stretches: np.ndarray,
    points: np.ndarray,
    found: np.ndarray,
) -> int:
    """Fill `found` with visible road points, and count them. It has the nearest `MOST_POINTS`."""
    candidates = [
        (norm(stretch.x - eye.x, stretch.y - eye.y), index)
        for index, stretch in enumerate(stretches)
        if sight.may_be_in_cone(eye, stretch.x, stretch.y, stretch.radius)
    ]
    depths = np.empty((sight.SECTORS + 1, 2))
    sight.map_depths(shadows, depths)
    count, nearest = 0, 0.0
    for furthest in _RINGS:
        blockers = shadows[shadows["near"] <= furthest]
        for away, index in candidates:
            stretch = stretches[index]
            if away - stretch.radius <= furthest and away + stretch.radius > nearest:
                ring = (nearest, furthest)
                count = _add_points(
                    eye, vehicles, blockers, depths, stretch, points, ring, found, count
                )
        if count >= MOST_POINTS:
            break
        nearest = furthest
    return count


@inner
def _add_points(
    eye: sight.Eye,
    vehicles: np.ndarray,
    shadows: np.ndarray,
    depths: np.ndarray,
    stretch: Record,
    points: np.ndarray,
    ring: tuple[float, float],
    found: np.ndarray,
    count: int,
) -> int:
    """Append to `found` a stretch's visible points within a ring, and return the new count."""
    for number in range(stretch.first, stretch.first + stretch.count):
        dx, dy = points[number].x - eye.x, points[number].y - eye.y
        ahead, left = turned_back(dx, dy, eye.cos, eye.sin)
        squared = dx * dx + dy * dy
        if (ring[0] ** 2 < squared) & (squared <= ring[1] ** 2) & sight.is_in_opening(ahead, left):
            distance, slope = math.sqrt(squared), left / ahead
            sector = sight.sector_of(slope)
            if distance < depths[sector, 0] or not (
                distance > depths[sector, 1]
                or sight.is_hidden(eye, vehicles, shadows, dx, dy, slope)
            ):
                entry = found[count]
                entry.distance, entry.slope = distance, slope
                entry.point, entry.kind = number, stretch.kind
                count += 1
    return count


@compiled
def _nearest_first(found: np.ndarray) -> np.ndarray:
    """The nearest points in order. A general sort would take as long as the whole observation."""
    starts, scale = np.zeros(_BUCKETS + 2, np.int32), _BUCKETS / sight.RADIUS
    for entry in found:
        starts[int(entry.distance * scale) + 1] += 1
    starts = starts.cumsum()
    ordered, ends = np.empty_like(found), starts.copy()
    for entry in found:
        bucket = int(entry.distance * scale)
        row = ends[bucket]
        ends[bucket] += 1
        while row > starts[bucket] and ordered[row - 1].distance > entry.distance:
            ordered[row] = ordered[row - 1]
            row -= 1
        ordered[row] = entry
    return ordered[:MOST_POINTS]


@inner
def _write_points(car: Record, points: np.ndarray, found: np.ndarray, out: np.ndarray) -> None:
    for row, entry in enumerate(found):
        point, at = points[entry.point], row * ROW
        out[at], out[at + 1] = 1, entry.distance
        out[at + 2] = car.head + sight.angle_of(entry.slope)
        out[at + 3], out[at + 4] = point.step, wrap(point.direction - car.heading)
        out[at + 5 + entry.kind] = 1


@compiled
def _write_signs(car: Record, eye: sight.Eye, signs: np.ndarray, out: np.ndarray) -> None:
    at = 0
    for index in np.argsort((signs[:, 0] - car.x) ** 2 + (signs[:, 1] - car.y) ** 2):
        x, y = signs[index, 0], signs[index, 1]
        if at < MOST_SIGNS * SIGN_ROW and sight.sees_stop_sign(eye, x, y):
            out[at], out[at + 1] = 1, norm(x - car.x, y - car.y)
            out[at + 2] = _bearing(car, x - car.x, y - car.y)
            at += SIGN_ROW
