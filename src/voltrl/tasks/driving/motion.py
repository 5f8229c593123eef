"""A batch of scenes in play, and its step: moving, colliding, reaching goals and being paid."""

import math
from typing import NamedTuple

import numpy as np

from voltrl.tasks.driving.geometry import (
    GOAL,
    POINT,
    STRETCH,
    VEHICLE,
    boxes_touch,
    norm,
    place,
    touches_edge,
    wrap,
)
from voltrl.tasks.driving.scene import DT, SAMPLES, WARM_UP, Scene
from voltrl.tasks.driving.sight import SIGHTING, SWEEP
from voltrl.utils.compiling import Record, compiled, inner

_COUNTED = ("controlled", "vehicles", "edges", "stretches", "stop_signs")
COUNTS = np.dtype([(name, "i8") for name in ("sample", *_COUNTED)])
"""A scene's current sample, and how many rows of each table the scene fills."""


class Worlds(NamedTuple):
    """A batch of scenes, as padded tables that compiled code can go over in one call.

    Each table is [scenes, rows, ...]. A scene's controlled vehicles are its first rows.
    """

    counts: np.ndarray
    vehicles: np.ndarray
    tracks: np.ndarray
    valid: np.ndarray
    stretches: np.ndarray
    points: np.ndarray
    stop_signs: np.ndarray
    sightings: np.ndarray
    """[scenes, vehicles, slots]: where each controlled vehicle last saw each vehicle."""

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
        """Put a scene's roads in place `index`. Use the result, since a table may have grown."""
        roads, counts = scene.recording.roads, self.counts[index]
        stretches = roads.stretches[: roads.edge_stretches if edges_only else None]
        points = roads.points[: roads.edge_points if edges_only else None]
        counts["edges"], counts["stretches"] = roads.edge_stretches, len(stretches)
        counts["stop_signs"] = len(roads.stop_signs)
        return self._with(index, stretches=stretches, points=points, stop_signs=roads.stop_signs)

    def with_traffic(self, index: int, scene: Scene, controlled: np.ndarray) -> "Worlds":
        """Begin an episode in place `index`, with these of the scene's vehicles controlled."""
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


ACTION_GRID = (6, 21, 5)
"""The numbers of accelerations, steering angles and head angles."""
DO_NOTHING = (3, 10, 2)

GOAL_METRES, GOAL_SPEED, GOAL_RADIANS = 1.0, 1.0, 0.3
"""How near to its goal's place, speed and heading a vehicle must come."""

HIT_VEHICLE, HIT_EDGE = 1, 2
_GOAL_BONUS = 8.0
_SHAPING = 0.02
_METRES_TO_HALF_PAY = 2.0


class Rules(NamedTuple):
    """The settings that a step depends on, in a form that Numba takes."""

    remove_at_goal: bool
    remove_on_collision: bool
    collision_penalty: float
    shaped: bool
    shaping_is_bonus: bool
    turn_head: bool
    sweep_head: bool
    log_reward: float


@compiled
def step(worlds: Worlds, actions: np.ndarray, rules: Rules) -> np.ndarray:
    """Advance every scene by actions [scenes, slots, 3], and say which episodes are over."""
    done = np.empty(len(actions), np.bool_)
    for scene in range(len(actions)):
        done[scene] = _step_scene(worlds, scene, actions[scene], rules)
    return done


@compiled
def after_doing_nothing(worlds: Worlds, scene: int, rules: Rules, most_steps: int) -> np.ndarray:
    """The controlled vehicles as they would end the episode by coasting. Nothing is changed."""
    counts, vehicles = worlds.counts[scene], worlds.vehicles[scene]
    sample, before = counts.sample, vehicles.copy()
    actions = np.empty((counts.controlled, 3), np.int64)
    actions[:, 0], actions[:, 1], actions[:, 2] = DO_NOTHING
    for _ in range(most_steps):
        if _step_scene(worlds, scene, actions, rules):
            break
    after = vehicles[: counts.controlled].copy()
    counts.sample = sample
    for index in range(len(before)):
        vehicles[index] = before[index]
    return after


@inner
def drive(car: Record, acceleration: float, steering: float) -> None:
    """Move a vehicle as a kinematic bicycle about its centre, whose wheelbase is its length."""
    travelled = (car.speed + acceleration * DT / 2) * DT
    tangent = math.tan(steering)
    cos_slip = 1 / norm(1.0, tangent / 2)
    ahead, left = travelled * cos_slip, travelled * cos_slip * tangent / 2
    x, y = car.x + ahead * car.cos - left * car.sin, car.y + ahead * car.sin + left * car.cos
    place(car, x, y, wrap(car.heading + ahead * tangent / car.length))
    car.speed += acceleration * DT
    car.acceleration, car.steering = acceleration, steering


@compiled
def _step_scene(worlds: Worlds, scene: int, actions: np.ndarray, rules: Rules) -> bool:
    """Advance one scene, and return whether its episode is over."""
    counts, tracks, valid = worlds.counts[scene], worlds.tracks[scene], worlds.valid[scene]
    vehicles = worlds.vehicles[scene, : counts.vehicles]
    edges, points = worlds.stretches[scene, : counts.edges], worlds.points[scene]
    counts.sample = now = min(counts.sample + 1, SAMPLES - 1)
    for index, car in enumerate(vehicles):
        if index >= counts.controlled:
            car.present, car.speed = valid[index, now], tracks[index, now, 3]
            car.x, car.y = tracks[index, now, 0], tracks[index, now, 1]
            if car.heading != tracks[index, now, 2]:
                place(car, car.x, car.y, tracks[index, now, 2])
        elif car.present and not car.leaving:
            drive(car, actions[index, 0] - 3.0, 0.07 * (actions[index, 1] - 10))
            car.head = 0.8 * (actions[index, 2] - 2) if rules.turn_head else 0.0
            if rules.sweep_head:
                car.head = SWEEP[(now - WARM_UP) % len(SWEEP)]
        else:
            car.present, car.leaving, car.reward = False, False, 0.0

    anyone_left = False
    for index, car in enumerate(vehicles[: counts.controlled]):
        if not car.present:
            continue
        car.collision = HIT_EDGE if touches_edge(car, edges, points) else _hit(vehicles, index)
        _judge(car, rules)
        if valid[index, now]:
            car.last_strayed = norm(car.x - tracks[index, now, 0], car.y - tracks[index, now, 1])
            car.strayed += car.last_strayed
            car.compared += 1
            # A bonus, since a charge for straying would pay a vehicle to leave early.
            car.reward += rules.log_reward / (1 + car.last_strayed / _METRES_TO_HALF_PAY)
        anyone_left |= not car.leaving
    return now == SAMPLES - 1 or not anyone_left


@inner
def _hit(vehicles: np.ndarray, own: int) -> int:
    """`HIT_VEHICLE` if vehicle `own` touches another, and otherwise 0."""
    for index, other in enumerate(vehicles):
        if other.present and index != own and boxes_touch(vehicles[own], other):
            return HIT_VEHICLE
    return 0


@inner
def _judge(car: Record, rules: Rules) -> None:
    """Set a vehicle's reward for the step, and whether it has arrived, crashed or is leaving."""
    distance = norm(car.goal_x - car.x, car.goal_y - car.y)
    speed_gap = abs(car.speed - car.goal_speed)
    heading_gap = abs(wrap(car.heading - car.goal_heading))
    car.at_goal = distance < GOAL_METRES and speed_gap < GOAL_SPEED and heading_gap < GOAL_RADIANS
    hit = car.collision != 0
    gaps = distance / car.first_distance + speed_gap / 40 + heading_gap / math.tau
    car.reward = (
        _GOAL_BONUS * car.at_goal
        + _SHAPING * rules.shaped * (3 * rules.shaping_is_bonus - gaps)
        - rules.collision_penalty * hit
    )
    car.arrived |= car.at_goal
    car.crashed |= hit
    car.leaving = (car.at_goal and rules.remove_at_goal) or (hit and rules.remove_on_collision)
