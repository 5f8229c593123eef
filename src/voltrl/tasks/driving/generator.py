"""Synthetic scenes: a random road layout, and traffic whose logs cross paths but never touch."""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from voltrl.tasks.driving.geometry import EDGE, LANE, index_roads
from voltrl.tasks.driving.scene import DT, SAMPLES, Recording, Scene, meetings, meets_edge, set_up

# Road layouts, in which a point is the complex number x + iy

HALF_LENGTH = 160.0
_X = np.linspace(-HALF_LENGTH, HALF_LENGTH, 321)
_ROUTES_PER_LANE = 4


class Route(NamedTuple):
    """A way through a layout, whose middle is where it meets the other routes."""

    points: np.ndarray
    top_speed: float


class RoadLayout(NamedTuple):
    edges: list[np.ndarray]
    lanes: list[np.ndarray]
    routes: list[Route]
    kerbs: list[np.ndarray]
    """Lines along which vehicles may be parked."""


def straight(random: Generator) -> RoadLayout:
    """A straight road of up to three lanes each way, at times with a barrier or parking."""
    width, top_speed = random.uniform(3.2, 4.0), random.uniform(7, 24)
    forward, back = random.integers(1, 4), random.integers(0, 3)
    middle = random.uniform(0.6, 2) if back and random.random() < 0.3 else 0.0
    layout = RoadLayout([], [], [], [])
    for count, way in ((forward, 1), (back, -1)):
        offsets = -middle - width * (np.arange(count) + 0.5)
        parking = 2.6 if random.random() < 0.4 else 0.0
        border = -middle - width * count - random.uniform(0.2, 0.8) - parking
        layout.edges.append(way * (_X + 1j * border))
        layout.edges.extend([way * (_X - 1j * (middle - 0.4))] if middle else [])
        layout.kerbs.extend([way * (_X + 1j * (border + 1.4))] if parking else [])
        layout.lanes.extend(way * (_X + 1j * offset) for offset in offsets)
        routes = _along_lanes(random, offsets, top_speed)
        layout.routes.extend(Route(way * points, speed) for points, speed in routes)
    return layout


def curved(random: Generator) -> RoadLayout:
    return _bent(straight(random), random, sharpest=1 / random.uniform(35, 150))


def merge(random: Generator) -> RoadLayout:
    """A ramp that runs beside the road for a while, and then ends."""
    width, top_speed = random.uniform(3.3, 4.0), random.uniform(8, 20)
    offsets = width * np.arange(random.integers(1, 4))
    margin, joins, ends = width / 2 + 0.5, random.uniform(-45, -15), random.uniform(20, 45)
    before = np.maximum(joins - _X, 0)
    ramp = -width - random.uniform(0.1, 0.4) * (np.hypot(before, 25) - 25)
    apart = ramp + margin < -margin
    edges = [
        _X + 1j * (offsets[-1] + margin),
        _X + 1j * (ramp * (1 - _ease(ends - 10, 35)) - margin * (1 + 0.1 * (before > 0))),
        np.hstack([(_X - 1j * margin)[apart], (_X + 1j * (ramp + margin))[apart][::-1]]),
    ]
    merging = [
        Route(_X + 1j * ramp * (1 - _ease(random.uniform(joins, ends - 20), 35)), top_speed)
        for _ in range(_ROUTES_PER_LANE + 2)
    ]
    lanes = [*(_X + 1j * offset for offset in offsets), merging[0].points]
    layout = RoadLayout(edges, lanes, _along_lanes(random, offsets, top_speed) + merging, [])
    return _bent(layout, random, sharpest=1 / 250)


def crossing(random: Generator) -> RoadLayout:
    """Two roads of one or two lanes each way, from which vehicles go on or turn either way."""
    width, top_speed = random.uniform(3.3, 4.0), random.uniform(7, 15)
    offsets = width * (np.arange(random.integers(1, 3)) + 0.5)
    parking = 2.6 if random.random() < 0.3 else 0.0
    border = offsets[-1] + width / 2 + random.uniform(0.3, 0.8) + parking
    box = border + random.uniform(2, 9)
    layout = RoadLayout([], [], [], [])
    # Each arm's traffic is laid out heading along +x, and then turned into place.
    for arm in (1, 1j, -1, -1j):
        layout.edges.append(arm * _turn(border, box, -1j))
        layout.lanes.extend(arm * (_X - 1j * offset) for offset in offsets)
        layout.routes.extend(Route(arm * (_X - 1j * offset), top_speed) for offset in offsets)
        for offset, way in ((offsets[-1], -1j), (offsets[0], 1j)):
            layout.routes.append(Route(arm * _turn(offset, box, way), random.uniform(5, 8)))
        for sign in (1, -1) if parking else ():
            layout.kerbs.append(arm * (_X[-box - 5 > _X] + 1j * sign * (border - 1.4)))
    skew = random.uniform(-0.6, 0.6)
    return _mapped(layout, lambda points: points + skew * points.imag)


# Turns are the hardest part, and few vehicles of a scene make one, so half the scenes have them.
LAYOUTS = (straight, crossing, curved, crossing, merge, crossing)


def _along_lanes(random: Generator, offsets: np.ndarray, top_speed: float) -> list[Route]:
    """Several routes from each lane, some of which change to a neighbouring lane."""
    routes = []
    for lane, _ in product(range(len(offsets)), range(_ROUTES_PER_LANE)):
        target = min(max(lane + random.choice([-1, 0, 0, 1]), 0), len(offsets) - 1)
        change = _ease(random.uniform(-50, 20), random.uniform(25, 55))
        across = offsets[lane] + (offsets[target] - offsets[lane]) * change
        routes.append(Route(_X + 1j * across, top_speed))
    return routes


def _ease(start: float, length: float) -> np.ndarray:
    """A smooth rise from 0 to 1 along the road, over this length from `start`."""
    share = np.clip((_X - start) / length, 0, 1)
    return share**2 * (3 - 2 * share)


def _turn(offset: float, box: float, way: complex) -> np.ndarray:
    """A path in along +x and out along `way`, `offset` to the right, that bends within the box."""
    leg = np.linspace(box, HALF_LENGTH, 150)
    coming, going = -leg[::-1] - 1j * offset, way * (leg - 1j * offset)
    corner = going[0].real + 1j * coming[-1].imag
    share = np.linspace(0, 1, 30)[1:-1]
    bend = (1 - share) ** 2 * coming[-1] + 2 * share * (1 - share) * corner + share**2 * going[0]
    return np.hstack([coming, bend, going])


def _bent(layout: RoadLayout, random: Generator, sharpest: float) -> RoadLayout:
    """The layout with its x axis wound from side to side, never so far that it turns back."""
    wavelength = min(random.uniform(25, 90), 1.1 / sharpest)
    heading = sharpest * wavelength * np.sin(_X / wavelength + random.uniform(0, 2 * np.pi))
    tangent = np.exp(1j * heading)
    axis = np.cumsum(tangent) * (_X[1] - _X[0])
    axis -= axis[len(axis) // 2]

    def wind(points: np.ndarray) -> np.ndarray:
        x = points.real
        return np.interp(x, _X, axis) + 1j * points.imag * np.interp(x, _X, tangent)

    # Nobody takes a bend at more than 3 m/s² sideways.
    routes = [Route(points, min(speed, np.sqrt(3 / sharpest))) for points, speed in layout.routes]
    return _mapped(layout._replace(routes=routes), wind)


def _mapped(layout: RoadLayout, move: Callable[[np.ndarray], np.ndarray]) -> RoadLayout:
    edges, lanes, kerbs = ([*map(move, x)] for x in (layout.edges, layout.lanes, layout.kerbs))
    return RoadLayout(edges, lanes, [Route(move(p), speed) for p, speed in layout.routes], kerbs)


# Traffic

_TIMES = DT * np.arange(SAMPLES)
_KNOTS = np.linspace(0, _TIMES[-1], 4)
_BETWEEN_KNOTS = np.array([np.interp(_TIMES, _KNOTS, row) for row in np.eye(len(_KNOTS))])
_TRIES_PER_VEHICLE = 3
# Added to a box's length and width while looking for room, so that logs keep their distance.
_ROOM = (2.0, 0.5)


def generate_scene(seed: int) -> Scene:
    """A scene with a vehicle to control. Consecutive seeds go through the layouts in turn."""
    random = np.random.default_rng(seed)
    while not len((scene := set_up(_recording(random, seed % len(LAYOUTS)))).controllable):
        pass
    return scene


def _recording(random: Generator, kind: int) -> Recording:
    layout = LAYOUTS[kind](random)
    lines = [(EDGE, line) for line in layout.edges] + [(LANE, line) for line in layout.lanes]
    roads = index_roads([(kind, np.column_stack([line.real, line.imag])) for kind, line in lines])

    wanted = int(random.integers(8, 21))
    parked = _parked(random, layout.kerbs)
    driving, valid = _driving(random, layout.routes, _TRIES_PER_VEHICLE * wanted)
    tracks = np.concatenate([parked, driving])
    valid = np.concatenate([np.ones((len(parked), SAMPLES), bool), valid])
    sizes = random.uniform((4.0, 1.8), (5.4, 2.2), (len(tracks), 2))
    lorries = (random.random(len(tracks)) < 0.06) & (np.arange(len(tracks)) >= len(parked))
    sizes[lorries] *= (1.6, 1.2)

    fits = valid[:, :30].all(1) & ~meets_edge(tracks, valid, sizes, roads)
    clashes = meetings(tracks, valid, sizes + _ROOM)
    kept = np.zeros(len(tracks), bool)
    for index in np.flatnonzero(fits):
        kept[index] = kept[len(parked) :].sum() < wanted and not (clashes[index] & kept).any()
    tracks, valid, sizes = tracks[kept], valid[kept], sizes[kept]
    goals = tracks[np.arange(len(tracks)), valid.sum(1) - 1, :2]
    return Recording(tracks, valid, sizes, goals, np.arange(len(tracks)), roads, np.zeros(2))


def _driving(random: Generator, routes: list[Route], count: int) -> tuple[np.ndarray, np.ndarray]:
    """The tracks and valid flags of vehicles that pass the middle at about the same time."""
    chosen = random.integers(len(routes), size=count)
    top = np.array([route.top_speed for route in routes])[chosen]
    knots = [top * np.clip(random.uniform(-0.15, 1.3, count), 0, 1)]
    # Some vehicles have waited just short of the middle, as at a stop sign, and now pull away.
    waited = random.random(count) < 0.25
    knots[0] = np.where(waited, random.uniform(0, 4, count), knots[0])
    top = np.where(waited, np.maximum(top, 12), top)
    for interval in np.diff(_KNOTS):
        acceleration = random.uniform(np.where(waited, 0, -2), 1.7)
        knots.append(np.clip(knots[-1] + interval * acceleration, 0, top))
    speed = np.column_stack(knots) @ _BETWEEN_KNOTS
    travelled = DT * (speed.cumsum(1) - (speed + speed[:, :1]) / 2)
    passing = random.normal(0, 22, count) - travelled[:, SAMPLES // 2]
    travelled += np.where(waited, random.uniform(-25, 0, count), passing)[:, None]

    # Like a real recording, a track may end early.
    last = np.where(random.random(count) < 0.3, random.integers(30, SAMPLES, count), SAMPLES)
    valid = np.arange(SAMPLES) <= last[:, None]
    tracks = np.empty((count, SAMPLES, 4))
    for number in np.unique(chosen):
        on, points = chosen == number, routes[number].points
        along = np.hstack([0, np.abs(np.diff(points)).cumsum()])
        along -= along[-1] / 2
        heading = np.interp(travelled[on], along, np.unwrap(np.angle(np.gradient(points))))
        aside = random.uniform(-0.3, 0.3, (on.sum(), 1))
        position = np.interp(travelled[on], along, points) + 1j * aside * np.exp(1j * heading)
        tracks[on] = _track(position, heading, speed[on])
        valid[on] &= np.abs(travelled[on]) < along[-1]
    return tracks, valid


def _parked(random: Generator, kerbs: list[np.ndarray]) -> np.ndarray:
    """The tracks of vehicles that stand at random spots along the kerbs."""
    tracks = [np.empty((0, 4))]
    for kerb in kerbs:
        spots = np.flatnonzero((random.random(len(kerb)) < 0.05) & (np.abs(kerb) < 80))
        tracks.append(_track(kerb[spots], np.angle(np.gradient(kerb))[spots], np.zeros(len(spots))))
    return np.concatenate(tracks)[:, None].repeat(SAMPLES, 1)


def _track(position: np.ndarray, heading: np.ndarray, speed: np.ndarray) -> np.ndarray:
    return np.stack([position.real, position.imag, np.angle(np.exp(1j * heading)), speed], -1)
