"""A batch of scenes in play, as padded tables that compiled code can go over in one call."""

from typing import NamedTuple

import numpy as np

from voltrl.tasks.driving.geometry import GOAL, VEHICLE
from voltrl.tasks.driving.roads import POINT, STRETCH
from voltrl.tasks.driving.scene import SAMPLES, WARM_UP, Scene
from voltrl.tasks.driving.tracking import SIGHTING

_COUNTED = ("controlled", "vehicles", "edges", "stretches", "stop_signs")
COUNTS = np.dtype([(name, "i8") for name in ("sample", *_COUNTED)])
"""A scene's clock, and how many rows of each table it fills."""


class Worlds(NamedTuple):
    """Each table is [scenes, rows, ...]. The controlled vehicles are the first rows."""

    counts: np.ndarray
    vehicles: np.ndarray
    tracks: np.ndarray
    valid: np.ndarray
    stretches: np.ndarray
    points: np.ndarray
    stop_signs: np.ndarray
    sightings: np.ndarray
    """[scenes, vehicles, the controlled ones that remember them]"""

    @classmethod
    def empty(cls, scenes: int, slots: int, remembering: bool = False) -> "Worlds":
        return cls(
            np.zeros(scenes, COUNTS),
            np.zeros((scenes, slots), VEHICLE),
            np.zeros((scenes, slots, SAMPLES, 4)),
            np.zeros((scenes, slots, SAMPLES), bool),
            np.zeros((scenes, 1), STRETCH),
            np.zeros((scenes, 1), POINT),
            np.zeros((scenes, 1, 2)),
            np.zeros((scenes, slots, slots * remembering), SIGHTING),
        )

    def with_roads(self, index: int, scene: Scene, edges_only: bool) -> "Worlds":
        roads, counts = scene.recording.roads, self.counts[index]
        stretches = roads.stretches[: roads.edge_stretches if edges_only else None]
        points = roads.points[: roads.edge_points if edges_only else None]
        counts["edges"], counts["stretches"] = roads.edge_stretches, len(stretches)
        counts["stop_signs"] = len(roads.stop_signs)
        return self._with(index, stretches=stretches, points=points, stop_signs=roads.stop_signs)

    def with_traffic(self, index: int, scene: Scene, controlled: np.ndarray) -> "Worlds":
        """Begin an episode, in which the vehicles with these numbers are controlled."""
        recording, counts = scene.recording, self.counts[index]
        replaying = np.ones(len(scene.goals), bool)
        replaying[controlled] = False
        order = np.hstack([controlled, np.flatnonzero(replaying)])
        tracks, goals = recording.tracks[order], scene.goals[order]
        x, y, heading, speed = tracks[:, WARM_UP].T
        vehicles = np.zeros(len(order), VEHICLE)
        columns = {
            **{"x": x, "y": y, "heading": heading, "cos": np.cos(heading), "sin": np.sin(heading)},
            **dict(zip(("length", "width"), recording.sizes[order].T, strict=True)),
            **dict(zip(GOAL, goals.T, strict=True)),
            "speed": speed,
            "first_distance": np.hypot(goals[:, 0] - x, goals[:, 1] - y),
            "present": True,
        }
        for name, column in columns.items():
            vehicles[name] = column
        counts["sample"], counts["controlled"] = WARM_UP, len(controlled)
        counts["vehicles"] = len(order)
        unseen = np.zeros((len(order), self.sightings.shape[2]), SIGHTING)
        valid = recording.valid[order]
        return self._with(index, vehicles=vehicles, tracks=tracks, valid=valid, sightings=unseen)

    def _with(self, index: int, **contents: np.ndarray) -> "Worlds":
        """Fill in one scene's rows, widening a table that is too narrow for them."""
        tables = {}
        for name, rows in contents.items():
            table = old = getattr(self, name)
            if len(rows) > old.shape[1]:
                table = np.zeros((len(old), len(rows) * 5 // 4, *old.shape[2:]), old.dtype)
                table[:, : old.shape[1]] = old
            table[index, : len(rows)] = rows
            tables[name] = table
        return self._replace(**tables)
