"""Synthetic scenes: a random layout, and traffic whose logs cross paths but never touch."""

import numpy as np
from numpy.random import Generator

from voltrl.tasks.driving.layouts import LAYOUTS, Route
from voltrl.tasks.driving.roads import EDGE, LANE, index_roads
from voltrl.tasks.driving.scene import DT, SAMPLES, Recording, Scene, meetings, meets_edge, set_up

_TIMES = DT * np.arange(SAMPLES)
_KNOTS = np.linspace(0, _TIMES[-1], 4)
_BETWEEN_KNOTS = np.array([np.interp(_TIMES, _KNOTS, row) for row in np.eye(len(_KNOTS))])
_TRIES_PER_VEHICLE = 3
# Added to a box's length and width while looking for room, so that logs keep their distance.
_ROOM = (2.0, 0.5)


def generate_scene(seed: int) -> Scene:
    """The layouts take turns with the seed."""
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
    """Tracks that speed up, brake and stop, and that are near the middle at about the same time."""
    chosen = random.integers(len(routes), size=count)
    top = np.array([route.top_speed for route in routes])[chosen]
    knots = [top * np.clip(random.uniform(-0.15, 1.3, count), 0, 1)]
    # Some have waited just short of the middle, as at a stop sign, and now pull away.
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
    tracks = [np.empty((0, 4))]
    for kerb in kerbs:
        spots = np.flatnonzero((random.random(len(kerb)) < 0.05) & (np.abs(kerb) < 80))
        tracks.append(_track(kerb[spots], np.angle(np.gradient(kerb))[spots], np.zeros(len(spots))))
    return np.concatenate(tracks)[:, None].repeat(SAMPLES, 1)


def _track(position: np.ndarray, heading: np.ndarray, speed: np.ndarray) -> np.ndarray:
    return np.stack([position.real, position.imag, np.angle(np.exp(1j * heading)), speed], -1)
