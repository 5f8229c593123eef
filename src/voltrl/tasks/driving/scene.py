"""From a recording of traffic to the start of an episode: who exists, and who may be controlled."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from voltrl.tasks.driving.geometry import (
    VEHICLE,
    Roads,
    boxes_touch,
    mirrored_roads,
    place,
    touches_edge,
)
from voltrl.utils.compiling import compiled

DT = 0.1
SAMPLES = 91
WARM_UP = 10
"""The sample from which vehicles are controlled."""

_SHRUNK_FOR_FEASIBILITY = (0.3, 0.1)
_AT_GOAL = 0.5
_LONGEST_SHIFT = 20


class Recording(NamedTuple):
    """Logged traffic. It has only the vehicles that are valid at sample 0, as in Nocturne."""

    tracks: np.ndarray
    """[vehicles, SAMPLES, 4]: x, y, heading, speed."""
    valid: np.ndarray
    """[vehicles, SAMPLES]"""
    sizes: np.ndarray
    """[vehicles, 2]: length, width."""
    goal_positions: np.ndarray
    """[vehicles, 2]"""
    objects: np.ndarray
    """[vehicles]: each vehicle's index in the file's list of objects."""
    roads: Roads
    origin: np.ndarray
    """The file's coordinates of the point (0, 0)."""


class Scene(NamedTuple):
    """A recording that is ready to be played, with the vehicles that survive the warm-up.

    A parked vehicle's track is its drift from where it starts, and is valid throughout.
    """

    recording: Recording
    goals: np.ndarray
    """[vehicles, 4], as in a track."""
    controllable: np.ndarray
    """The indices of the vehicles that may be controlled."""


def set_up(recording: Recording) -> Scene:
    """Apply Nocturne's rules for which vehicles exist, and which of them may be controlled."""
    tracks, valid, sizes, goal_positions, objects, roads, origin = recording
    last_valid = SAMPLES - 1 - valid[:, ::-1].argmax(1)
    goals = np.hstack([goal_positions, tracks[np.arange(len(tracks)), last_valid, 2:]])
    to_goal = np.linalg.norm(tracks[..., :2] - goal_positions[:, None], axis=-1)
    moving = (valid & ((tracks[..., 3] > 0.05) | (to_goal > 0.2))).any(1)
    tracks = np.where(moving[:, None, None], tracks, _drift(tracks[:, 0]))
    valid = valid | ~moving[:, None]

    at_start = valid & (np.arange(SAMPLES) == WARM_UP)
    crashed = meets_edge(tracks, at_start, sizes, roads) | meetings(tracks, at_start, sizes).any(1)
    kept = ~moving | (valid[:, WARM_UP] & ~crashed & (to_goal[:, WARM_UP] >= _AT_GOAL))
    judged = valid & (moving & kept)[:, None] & (np.arange(SAMPLES) < SAMPLES - 1)
    infeasible = meets_edge(tracks, judged, sizes * _SHRUNK_FOR_FEASIBILITY, roads)
    survivors = Recording(
        tracks[kept], valid[kept], sizes[kept], goal_positions[kept], objects[kept], roads, origin
    )
    return Scene(survivors, goals[kept], np.flatnonzero((moving & ~infeasible)[kept]))


def mirrored(scene: Scene) -> Scene:
    """The scene with left and right swapped."""
    recording, flip = scene.recording, np.array([1, -1, -1, 1])
    recording = recording._replace(
        tracks=recording.tracks * flip,
        goal_positions=recording.goal_positions * flip[:2],
        roads=mirrored_roads(recording.roads),
    )
    return Scene(recording, scene.goals * flip, scene.controllable)


def shifted(scene: Scene, shifts: np.ndarray) -> Scene:
    """The scene with each vehicle starting so many samples further along its log, or behind.

    Its log is slowed or hastened to end when it did. Otherwise the time that is left would say
    little about where the log is, and a policy would learn to run ahead of every log.
    """
    recording, moved = scene.recording, np.flatnonzero(shifts)
    tracks, valid, goals = recording.tracks.copy(), recording.valid.copy(), scene.goals.copy()
    last = SAMPLES - 1
    paces = 1 - shifts[moved, None] / (last - WARM_UP)
    samples = np.rint(last - paces * (last - np.arange(SAMPLES))).astype(int)
    taken = moved[:, None], samples.clip(0)
    tracks[moved], valid[moved] = tracks[taken], valid[taken]
    tracks[moved, :, 3] *= paces
    goals[moved, 3:] *= paces
    return Scene(recording._replace(tracks=tracks, valid=valid), goals, scene.controllable)


def draw_shifts(scene: Scene, controlled: np.ndarray, random: Generator) -> np.ndarray:
    """Shifts for the controlled vehicles, of which none starts crashed, absent or at its goal."""
    shifts, (_, _, sizes, _, _, roads, _) = np.zeros(len(scene.goals), int), scene.recording
    shifts[controlled] = random.integers(-WARM_UP, _LONGEST_SHIFT + 1, len(controlled))
    while True:
        trial = shifted(scene, shifts)
        tracks, valid = trial.recording.tracks, trial.recording.valid
        at_start = valid & (np.arange(SAMPLES) == WARM_UP)
        unfit = ~valid[:, WARM_UP] | meetings(tracks, at_start, sizes).any(1)
        unfit |= meets_edge(tracks, at_start & (shifts != 0)[:, None], sizes, roads)
        unfit |= np.hypot(*(tracks[:, WARM_UP, :2] - trial.goals[:, :2]).T) < _AT_GOAL
        if not shifts[unfit].any():
            return shifts
        shifts[unfit] = 0


def meets_edge(tracks: np.ndarray, when: np.ndarray, sizes: np.ndarray, roads: Roads) -> np.ndarray:
    """Whether each vehicle touches a road edge at any of the samples that `when` flags."""
    return _meets_edge(tracks, when, sizes, roads.stretches[: roads.edge_stretches], roads.points)


@compiled
def meetings(tracks: np.ndarray, when: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Whether each pair [vehicles, vehicles] touches at a sample that `when` flags for both."""
    met = np.zeros((len(tracks), len(tracks)), np.bool_)
    for sample in range(SAMPLES):
        there = np.flatnonzero(when[:, sample])
        boxes = _boxes(tracks[there, sample], sizes[there])
        for a in range(len(there)):
            for b in range(a):
                if boxes_touch(boxes[a], boxes[b]):
                    met[there[a], there[b]] = met[there[b], there[a]] = True
    return met


@compiled
def _meets_edge(
    tracks: np.ndarray, when: np.ndarray, sizes: np.ndarray, edges: np.ndarray, points: np.ndarray
) -> np.ndarray:
    met = np.zeros(len(tracks), np.bool_)
    for sample in range(SAMPLES):
        there = np.flatnonzero(when[:, sample])
        for index, box in enumerate(_boxes(tracks[there, sample], sizes[there])):
            met[there[index]] = met[there[index]] or touches_edge(box, edges, points)
    return met


@compiled
def _boxes(poses: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    boxes = np.empty(len(poses), VEHICLE)
    for index, box in enumerate(boxes):
        place(box, poses[index, 0], poses[index, 1], poses[index, 2])
        box["length"], box["width"] = sizes[index, 0], sizes[index, 1]
    return boxes


def _drift(starts: np.ndarray) -> np.ndarray:
    """The tracks of vehicles that neither steer nor accelerate."""
    _, _, heading, speed = starts.T
    rates = np.zeros_like(starts)
    rates[:, 0], rates[:, 1] = speed * np.cos(heading), speed * np.sin(heading)
    return starts[:, None] + rates[:, None] * DT * np.arange(SAMPLES)[:, None]
