"""The compact observation of a driver who remembers, and so knows of vehicles outside the cone.

It lists the vehicles that threaten most, and its rangefinders measure from the vehicle's outline.

A remembered vehicle is assumed to keep its speed and heading. The sweeping head leaves only a wedge
of 1 rad behind unseen. So apart from the road edges and the time that is left, the driver knows
nothing that Nocturne's cone could not have shown.
"""

import math

import numpy as np

from voltrl.tasks.driving import compact_view, sight
from voltrl.tasks.driving.compact_view import RAY_COS, RAY_RANGE, RAY_SIN, RAYS, squashed
from voltrl.tasks.driving.geometry import VEHICLE, norm, seen_from, turned_back, wrap
from voltrl.tasks.driving.motion import Worlds
from voltrl.tasks.driving.scene import DT, SAMPLES
from voltrl.utils.compiling import Record, compiled, inner

MOST_VEHICLES, ROW = 4, 11
ROUTE = compact_view.VEHICLES
VEHICLES = ROUTE + 6
VEHICLE_RAYS = VEHICLES + MOST_VEHICLES * ROW
EDGE_RAYS = VEHICLE_RAYS + RAYS
SIZE = EDGE_RAYS + RAYS

_SECONDS_AHEAD = np.linspace(0, 3, 13)
# When threats are ranked, a gap that is a second away counts as this many metres wider.
_METRES_PER_SECOND = 0.7
_LENGTHWISE_WEIGHT = 0.4


@compiled
def observe(worlds: Worlds, scenes: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` [scenes, slots, SIZE] for the scenes with these numbers."""
    most = worlds.vehicles.shape[1]
    shadows, believed, threats = (
        np.empty(most, sight.SHADOW),
        np.empty(most, VEHICLE),
        np.empty(most),
    )
    for scene in scenes:
        counts = worlds.counts[scene]
        vehicles, now = worlds.vehicles[scene, : counts.vehicles], counts.sample
        for slot, row in enumerate(out[scene]):
            if slot >= counts.controlled or not vehicles[slot].present:
                row.fill(-1)
                continue
            sightings = worlds.sightings[scene, :, slot]
            sight.look(vehicles, slot, now, shadows, sightings)
            others = believed[: _recall(vehicles, sightings, now, believed)]
            edges = worlds.stretches[scene, : counts.edges]
            describe(vehicles[slot], DT * (SAMPLES - 1 - now), others, edges, threats, row)


@inner
def describe(
    car: Record,
    seconds_left: float,
    others: np.ndarray,
    edges: np.ndarray,
    threats: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write the observation of a driver who knows of these things. `threats` is scratch space."""
    out.fill(0)
    compact_view.write_own(car, seconds_left, out)
    _write_route(car, seconds_left, out[ROUTE:])
    _write_threats(car, others, threats, out[VEHICLES:])
    for other in others:
        compact_view.cast_rays(car, other, out[VEHICLE_RAYS:])
    compact_view.write_edges(car, edges, out[EDGE_RAYS:])
    for ray in range(RAYS):
        for at in (VEHICLE_RAYS + ray, EDGE_RAYS + ray):
            out[at] = _closeness(car, ray, out[at])


@inner
def _recall(vehicles: np.ndarray, sightings: np.ndarray, now: int, out: np.ndarray) -> int:
    """Fill `out` with the remembered vehicles, where they are believed to be, and count them."""
    count = 0
    for index in range(len(vehicles)):
        seen, box = sightings[index], out[count]
        if sight.is_remembered(seen, now):
            box.x, box.y = sight.reckoned_position(seen, now)
            box.cos, box.sin, box.speed = seen.cos, seen.sin, seen.speed
            box.length, box.width = vehicles[index].length, vehicles[index].width
            count += 1
    return count


@inner
def _closeness(car: Record, ray: int, inverse_distance: float) -> float:
    """A ray's reading: 1 at the vehicle's outline, about a half at 2 m, and 0 beyond the range."""
    if inverse_distance <= 1 / RAY_RANGE:
        return 0.0
    outline = 0.5 / max(abs(RAY_COS[ray]) / car.length, abs(RAY_SIN[ray]) / car.width)
    gap = max(1 / inverse_distance - outline, 0.0)
    return (1 - gap / RAY_RANGE) / (1 + gap / 2)


@inner
def _write_route(car: Record, seconds_left: float, out: np.ndarray) -> None:
    """Write how a cubic spline to the goal would begin, and when the vehicle would arrive."""
    ahead, left = seen_from(car, car.goal_x, car.goal_y)
    distance, turn = norm(ahead, left), wrap(car.goal_heading - car.heading)
    seconds = seconds_left + 3 * DT
    mean_speed, end_speeds = distance / seconds, abs(car.speed) + car.goal_speed
    curvature = (6 * math.atan2(left, abs(ahead) + 0.5) - 2 * turn) / (distance + 1)
    out[0] = squashed((6 * mean_speed - 4 * car.speed - 2 * car.goal_speed) / seconds, 1.5)
    out[1] = squashed(curvature * car.length, 0.1)
    out[2] = squashed((end_speeds - 2 * mean_speed) / seconds, 0.5)
    steps = 2 * distance / (end_speeds + 0.1) / DT
    out[3], out[4] = squashed(steps, 10.0), squashed(steps - seconds_left / DT, 4.0)
    # Above 20 m/s one step is longer than the goal is wide, so a vehicle can leap over it.
    out[5] = math.sin(math.tau * steps) * min(max(end_speeds / 20 - 1, 0.0), 1.0) / (1 + steps / 10)


@inner
def _write_threats(car: Record, others: np.ndarray, threats: np.ndarray, out: np.ndarray) -> None:
    """Write the vehicles that will come closest, worst first. `threats` is scratch space."""
    for index, other in enumerate(others):
        threats[index] = _closest_approach(car, other)[0]
    for at in range(0, min(len(others), MOST_VEHICLES) * ROW, ROW):
        worst = 0
        for index in range(len(others)):
            worst = index if threats[index] < threats[worst] else worst
        other, threats[worst] = others[worst], math.inf
        gap, seconds, ahead_then, left_then = _closest_approach(car, other)
        ahead, left = seen_from(car, other.x, other.y)
        cos, sin = turned_back(other.cos, other.sin, car.cos, car.sin)
        features = (
            *(2 / (2 + gap), seconds, squashed(ahead_then, 5.0), squashed(left_then, 2.0)),
            *(squashed(ahead, 15.0), squashed(left, 4.0), cos, sin, other.length),
            *(squashed(other.speed * cos - car.speed, 6.0), squashed(other.speed * sin, 4.0)),
        )
        for place, feature in enumerate(features):
            out[at + place] = feature


@inner
def _closest_approach(car: Record, other: Record) -> tuple[float, float, float, float]:
    """The least weighted gap if both keep their course, its time, and where the other is then."""
    ahead, left = seen_from(car, other.x, other.y)
    cos, sin = turned_back(other.cos, other.sin, car.cos, car.sin)
    along = (car.length + abs(cos) * other.length + abs(sin) * other.width) / 2
    across = (car.width + abs(sin) * other.length + abs(cos) * other.width) / 2
    closest = (math.inf, 0.0, 0.0, 0.0)
    for seconds in _SECONDS_AHEAD:
        x, y = ahead + (other.speed * cos - car.speed) * seconds, left + other.speed * sin * seconds
        gap = norm(max(abs(x) - along, 0.0) * _LENGTHWISE_WEIGHT, max(abs(y) - across, 0.0))
        gap += _METRES_PER_SECOND * seconds
        if gap < closest[0]:
            closest = (gap, seconds, x, y)
    return closest
