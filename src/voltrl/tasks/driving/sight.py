"""What lies in a vehicle's view cone, what hides what, and what a driver remembers.

The cone is narrower than a half turn, so a direction within it is given by its slope: left divided
by ahead, relative to where the head points. That saves an arctangent for every corner.
"""

import math
from typing import NamedTuple

import numpy as np

from voltrl.tasks.driving.geometry import norm, ray_to_box, reach, turned_back
from voltrl.tasks.driving.scene import DT
from voltrl.utils.compiling import Record, inner

RADIUS = 80.0
HALF_OPENING = 1.05
_BORDER = math.tan(HALF_OPENING)
_BORDER_COS, _BORDER_SIN = math.cos(HALF_OPENING), math.sin(HALF_OPENING)
_HAIR = 1e-7
_SIGN_RADIUS = 2.0

SHADOW = np.dtype([("vehicle", "i8"), *((n, "f8") for n in ("distance", "near", "low", "high"))])
"""A vehicle in the cone.

It has the `distance` of the vehicle's centre, a bound that no part is nearer than, and the `low`
and `high` slopes between which the vehicle lies.
"""

SECTORS = 256
"""The number of sectors, of equal width in slope, into which the cone is cut."""
_SECTOR_SLOPES = (np.arange(SECTORS + 1) + 0.5) * 2 * _BORDER / SECTORS - _BORDER
_SECTOR_ANGLES = np.arctan(_SECTOR_SLOPES)


class Eye(NamedTuple):
    """The cone's tip, and the direction in which it points."""

    x: float
    y: float
    cos: float
    sin: float


@inner
def eye_of(car: Record) -> Eye:
    return Eye(car.x, car.y, math.cos(car.heading + car.head), math.sin(car.heading + car.head))


@inner
def may_be_in_cone(eye: Eye, x: float, y: float, radius: float) -> bool:
    """A quick test of a circle, which is false only if all of the circle is outside the cone."""
    ahead, left = turned_back(x - eye.x, y - eye.y, eye.cos, eye.sin)
    beside = abs(left) * _BORDER_COS - ahead * _BORDER_SIN
    return beside <= radius and ahead * ahead + left * left <= (RADIUS + radius) ** 2


@inner
def cast_shadows(eye: Eye, vehicles: np.ndarray, own: int, shadows: np.ndarray) -> int:
    """Fill `shadows` with the other vehicles in the cone, nearest first, and count them."""
    count = 0
    for index, other in enumerate(vehicles):
        if index == own or not (
            other.present and may_be_in_cone(eye, other.x, other.y, reach(other))
        ):
            continue
        low, high = _slopes_of_box(eye, other)
        if low > high:
            continue
        distance, row = norm(other.x - eye.x, other.y - eye.y), count
        while row and shadows[row - 1].distance > distance:
            shadows[row] = shadows[row - 1]
            row -= 1
        shadow = shadows[row]
        shadow.vehicle, shadow.distance, shadow.near = index, distance, distance - reach(other)
        shadow.low, shadow.high = low, high
        count += 1
    return count


@inner
def sees_vehicle(eye: Eye, vehicles: np.ndarray, shadows: np.ndarray, row: int) -> bool:
    """Whether any part of the vehicle in this row of `shadows` is visible.

    A ray sweeps across it from the right, and leaps over each vehicle that stands in front.
    """
    target = shadows[row]
    box = vehicles[target.vehicle]
    slope = min(target.low + _HAIR, (target.low + target.high) / 2)
    while slope <= target.high:
        dx, dy = eye.cos - slope * eye.sin, eye.sin + slope * eye.cos
        depth, past = ray_to_box(box, eye.x, eye.y, dx, dy), -math.inf
        for other in shadows:
            if (
                other.low <= slope <= other.high
                and other.high > past
                and ray_to_box(vehicles[other.vehicle], eye.x, eye.y, dx, dy) < depth
            ):
                past = other.high
        if past == -math.inf:
            return True
        slope = past + _HAIR
    return False


@inner
def is_in_opening(ahead: float, left: float) -> bool:
    return abs(left) <= _BORDER * ahead


@inner
def sector_of(slope: float) -> int:
    return max(int((slope + _BORDER) * (SECTORS / 2 / _BORDER)), 0)


@inner
def angle_of(slope: float) -> float:
    """A slope's arctangent to within 1e-6, from a table, since `math.atan` is far slower."""
    sector = sector_of(slope)
    middle = _SECTOR_SLOPES[sector]
    return _SECTOR_ANGLES[sector] + (slope - middle) / (1 + slope * middle)


@inner
def map_depths(shadows: np.ndarray, depths: np.ndarray) -> None:
    """Fill `depths` [SECTORS + 1, 2] with how far all is visible, and from where all is hidden.

    That settles most road points without a test against any vehicle.
    """
    depths.fill(math.inf)
    for shadow in shadows:
        first, last = sector_of(shadow.low), sector_of(shadow.high)
        for sector in range(first, last + 1):
            depths[sector, 0] = min(depths[sector, 0], shadow.near)
            if first < sector < last:
                depths[sector, 1] = min(depths[sector, 1], 2 * shadow.distance - shadow.near)


@inner
def is_hidden(
    eye: Eye, vehicles: np.ndarray, shadows: np.ndarray, dx: float, dy: float, slope: float
) -> bool:
    """Whether the line to a point in the cone, (dx, dy) from the eye, touches a vehicle."""
    for row in range(len(shadows)):
        shadow = shadows[row]
        behind = (shadow.low <= slope) & (slope <= shadow.high)
        if behind and ray_to_box(vehicles[shadow.vehicle], eye.x, eye.y, dx, dy) <= 1:
            return True
    return False


@inner
def sees_stop_sign(eye: Eye, x: float, y: float) -> bool:
    """Whether a sign is in the cone. It is a hexagon with a corner to +y, and is never hidden."""
    if not may_be_in_cone(eye, x, y, _SIGN_RADIUS):
        return False
    low, high, previous = math.inf, -math.inf, (0.0, 0.0)
    for corner in range(7):
        angle = math.pi / 2 + corner * math.pi / 3
        dx = x + _SIGN_RADIUS * math.cos(angle) - eye.x
        dy = y + _SIGN_RADIUS * math.sin(angle) - eye.y
        point = turned_back(dx, dy, eye.cos, eye.sin)
        if corner:
            low, high = _widened(low, high, previous, point)
        previous = point
    return max(low, -_BORDER) <= min(high, _BORDER)


@inner
def _slopes_of_box(eye: Eye, box: Record) -> tuple[float, float]:
    """The range of slopes of a box's part in the cone. If it has none, low is above high."""
    x, y = turned_back(box.x - eye.x, box.y - eye.y, eye.cos, eye.sin)
    cos, sin = turned_back(box.cos / 2, box.sin / 2, eye.cos, eye.sin)
    front_x, front_y = cos * box.length, sin * box.length
    side_x, side_y = -sin * box.width, cos * box.width
    corners = (
        (x + front_x + side_x, y + front_y + side_y),
        (x - front_x + side_x, y - front_y + side_y),
        (x - front_x - side_x, y - front_y - side_y),
        (x + front_x - side_x, y + front_y - side_y),
    )
    whole = x > reach(box) and x * x + y * y < (RADIUS - reach(box)) ** 2
    low, high, previous = math.inf, -math.inf, corners[3]
    for corner in corners:
        if whole:
            slope = corner[1] / corner[0]
            low, high = min(low, slope), max(high, slope)
        else:
            low, high = _widened(low, high, previous, corner)
        previous = corner
    return max(low, -_BORDER), min(high, _BORDER)


@inner
def _widened(
    low: float, high: float, start: tuple[float, float], end: tuple[float, float]
) -> tuple[float, float]:
    """The range of slopes, widened to cover the part of a segment that is ahead and in range."""
    (x, y), dx, dy = start, end[0] - start[0], end[1] - start[1]
    squared, along = dx * dx + dy * dy, x * dx + y * dy
    discriminant = along * along - squared * (x * x + y * y - RADIUS**2)
    if discriminant <= 0 or max(x, x + dx) <= _HAIR:
        return low, high
    root = math.sqrt(discriminant)
    enters, leaves = max(0.0, (-along - root) / squared), min(1.0, (root - along) / squared)
    if x < _HAIR:
        enters = max(enters, (_HAIR - x) / dx)
    elif x + dx < _HAIR:
        leaves = min(leaves, (_HAIR - x) / dx)
    if enters > leaves:
        return low, high
    first, last = (y + enters * dy) / (x + enters * dx), (y + leaves * dy) / (x + leaves * dx)
    return min(low, first, last), max(high, first, last)


# A driver's memory of the vehicles that it has seen

SIGHTING = np.dtype([*((n, "f8") for n in ("x", "y", "cos", "sin", "speed")), ("sample", "i8")])
"""Where and when one vehicle last saw another. Sample 0 means never."""

SWEEP = (0.0, 1.6, -1.6)
"""Three of Nocturne's head angles, which together cover all but a wedge behind the vehicle."""
_STEPS_REMEMBERED = 2 * len(SWEEP)


@inner
def look(
    vehicles: np.ndarray, own: int, now: int, shadows: np.ndarray, sightings: np.ndarray
) -> None:
    """Update the `sightings` [vehicles] of vehicle `own`. `shadows` is scratch space."""
    eye = eye_of(vehicles[own])
    shadows = shadows[: cast_shadows(eye, vehicles, own, shadows)]
    for row, shadow in enumerate(shadows):
        if sees_vehicle(eye, vehicles, shadows, row):
            other, seen = vehicles[shadow.vehicle], sightings[shadow.vehicle]
            seen.x, seen.y, seen.cos, seen.sin = other.x, other.y, other.cos, other.sin
            seen.speed, seen.sample = other.speed, now


@inner
def is_remembered(seen: Record, now: int) -> bool:
    return seen.sample > 0 and now - seen.sample < _STEPS_REMEMBERED


@inner
def reckoned_position(seen: Record, now: int) -> tuple[float, float]:
    """Where a vehicle would be now, had it kept the speed and heading it was last seen with."""
    travelled = seen.speed * DT * (now - seen.sample)
    return seen.x + travelled * seen.cos, seen.y + travelled * seen.sin
