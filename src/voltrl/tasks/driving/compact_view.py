"""A short observation: the vehicle and its goal, the nearest visible vehicles, and rangefinders.

Vehicles are seen only in the cone and when not hidden, as in the full observation. Road edges are
known all round, as from a map. Every vector is (ahead, left) of the vehicle's own heading.
"""

import math

import numpy as np

from voltrl.tasks.driving import sight
from voltrl.tasks.driving.geometry import norm, ray_to_box, reach, seen_from, turned_back, wrap
from voltrl.tasks.driving.motion import Worlds
from voltrl.tasks.driving.scene import DT, SAMPLES
from voltrl.utils.compiling import Record, compiled, inner

_TO_THE_LEFT = np.array([4, 11, 20, 32, 48, 68, 90, 115])
RAY_ANGLES = np.radians([0, 180, *_TO_THE_LEFT, *-_TO_THE_LEFT, 150, -150])
RAY_COS, RAY_SIN = np.cos(RAY_ANGLES).astype("f4"), np.sin(RAY_ANGLES).astype("f4")
RAYS, RAY_RANGE = len(RAY_ANGLES), 30.0

MOST_VEHICLES, ROW = 5, 7
VEHICLES = 20
VEHICLE_RAYS = VEHICLES + MOST_VEHICLES * ROW
EDGE_RAYS = VEHICLE_RAYS + RAYS
SIZE = EDGE_RAYS + RAYS


@compiled
def observe(worlds: Worlds, scenes: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` [scenes, slots, SIZE] for the scenes with these numbers."""
    all_shadows = np.empty(worlds.vehicles.shape[1], sight.SHADOW)
    for scene in scenes:
        counts = worlds.counts[scene]
        vehicles = worlds.vehicles[scene, : counts.vehicles]
        edges = worlds.stretches[scene, : counts.edges]
        for slot, row in enumerate(out[scene]):
            if slot >= counts.controlled or not vehicles[slot].present:
                row.fill(-1)
                continue
            row.fill(0)
            car = vehicles[slot]
            eye = sight.eye_of(car)
            shadows = all_shadows[: sight.cast_shadows(eye, vehicles, slot, all_shadows)]
            write_own(car, DT * (SAMPLES - 1 - counts.sample), row)
            _write_vehicles(car, eye, vehicles, shadows, row)
            write_edges(car, edges, row[EDGE_RAYS:])
            for ray in range(RAYS):
                for at in (VEHICLE_RAYS + ray, EDGE_RAYS + ray):
                    row[at] = _closeness(row[at])


@inner
def _closeness(inverse_distance: float) -> float:
    """A ray's reading: 1 at the vehicle's centre, a half at 4 m, and 0 at the end of the range."""
    beyond = max(inverse_distance - 1 / RAY_RANGE, 0.0)
    return beyond / (beyond + 1 / 4 - 1 / RAY_RANGE)


@inner
def squashed(metres: float, scale: float) -> float:
    """Squash a number to between -1 and 1, most finely near 0, where a metre matters most."""
    return metres / (abs(metres) + scale)


@inner
def write_own(car: Record, seconds_left: float, out: np.ndarray) -> None:
    """Write the features of the vehicle itself and of its goal."""
    ahead, left = seen_from(car, car.goal_x, car.goal_y)
    distance = norm(ahead, left)
    turn = wrap(car.goal_heading - car.heading)
    _, off_goal_line = turned_back(ahead, left, math.cos(turn), math.sin(turn))
    features = (
        *(car.length, car.width, car.speed, car.acceleration, car.steering, car.head, seconds_left),
        *(distance, squashed(ahead, 3.0), squashed(left, 1.0), math.atan2(left, abs(ahead) + 1)),
        *(turn, squashed(turn, 0.3), squashed(off_goal_line, 2.0)),
        *(car.goal_speed, squashed(car.goal_speed - car.speed, 2.0), squashed(car.speed, 1.0)),
        # What it would take to get there: by one arc, with the right speed, and in time.
        squashed(2 * left / (distance**2 + 1), 0.05),
        squashed((car.goal_speed**2 - car.speed * abs(car.speed)) / (2 * distance + 1), 2.0),
        squashed(distance / (seconds_left + DT) - car.speed, 4.0),
    )
    for at, feature in enumerate(features):
        out[at] = feature


@inner
def _write_vehicles(
    car: Record, eye: sight.Eye, vehicles: np.ndarray, shadows: np.ndarray, out: np.ndarray
) -> None:
    at = VEHICLES
    for row, shadow in enumerate(shadows):
        if at == VEHICLE_RAYS:
            return
        if not sight.sees_vehicle(eye, vehicles, shadows, row):
            continue
        other = vehicles[shadow.vehicle]
        ahead, left = seen_from(car, other.x, other.y)
        cos, sin = turned_back(other.cos, other.sin, car.cos, car.sin)
        out[at] = 8 / (8 + shadow.distance)
        out[at + 1], out[at + 2] = squashed(ahead, 15.0), squashed(left, 4.0)
        out[at + 3] = squashed(other.speed * cos - car.speed, 6.0)
        out[at + 4], out[at + 5], out[at + 6] = squashed(other.speed * sin, 4.0), cos, sin
        at += ROW
        cast_rays(car, other, out[VEHICLE_RAYS:])


@inner
def cast_rays(car: Record, other: Record, out: np.ndarray) -> None:
    """Raise each ray's entry to one over the distance at which it meets the other vehicle."""
    ahead, left = seen_from(car, other.x, other.y)
    for ray in range(RAYS if norm(ahead, left) - reach(other) < RAY_RANGE else 0):
        along, across = turned_back(ahead, left, RAY_COS[ray], RAY_SIN[ray])
        if abs(across) <= reach(other) and along >= -reach(other):
            dx, dy = turned_back(RAY_COS[ray], RAY_SIN[ray], car.cos, -car.sin)
            out[ray] = max(out[ray], 1 / max(ray_to_box(other, car.x, car.y, dx, dy), 1e-3))


@inner
def write_edges(car: Record, edges: np.ndarray, out: np.ndarray) -> None:
    """Raise each ray's entry to one over the distance at which it meets a road edge.

    Inverse distances need no division for each ray.
    """
    for edge in edges:
        if (edge.x - car.x) ** 2 + (edge.y - car.y) ** 2 > (RAY_RANGE + edge.radius) ** 2:
            continue
        start, end = seen_from(car, edge.x0, edge.y0), seen_from(car, edge.x1, edge.y1)
        area = start[0] * end[1] - start[1] * end[0]
        if area < 0:
            start, end = end, start
        x0, y0 = np.float32(start[0]), np.float32(start[1])
        x1, y1 = np.float32(end[0]), np.float32(end[1])
        per_area = np.float32(1 / max(abs(area), 1e-6))
        for ray in range(RAYS):
            past_start = x0 * RAY_SIN[ray] - y0 * RAY_COS[ray]
            before_end = y1 * RAY_COS[ray] - x1 * RAY_SIN[ray]
            inverse = (past_start + before_end) * per_area
            hits = (past_start >= 0) & (before_end >= 0) & (inverse > out[ray])
            out[ray] = inverse if hits else out[ray]
