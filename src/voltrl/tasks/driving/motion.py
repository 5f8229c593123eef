"""One step: moving, colliding, reaching goals, being paid and being removed."""

import math
from typing import NamedTuple

import numpy as np

from voltrl.tasks.driving.geometry import boxes_touch, norm, place, wrap
from voltrl.tasks.driving.roads import touches_edge
from voltrl.tasks.driving.scene import DT, SAMPLES, WARM_UP
from voltrl.tasks.driving.tracking import SWEEP
from voltrl.tasks.driving.world import Worlds
from voltrl.utils.compiling import Record, compiled, inner

ACTION_GRID = (6, 21, 5)
"""Accelerations, steering angles and head angles."""
DO_NOTHING = (3, 10, 2)

HIT_VEHICLE, HIT_EDGE = 1, 2
_GOAL_BONUS = 8.0
_SHAPING = 0.02
_METRES_TO_HALF_PAY = 2.0


class Rules(NamedTuple):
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
    """The controlled vehicles as they would end the episode. The scene is left as it was."""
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
    """A kinematic bicycle about the box's centre, whose wheelbase is its length."""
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
    for index, other in enumerate(vehicles):
        if other.present and index != own and boxes_touch(vehicles[own], other):
            return HIT_VEHICLE
    return 0


@inner
def _judge(car: Record, rules: Rules) -> None:
    distance = norm(car.goal_x - car.x, car.goal_y - car.y)
    speed_gap = abs(car.speed - car.goal_speed)
    heading_gap = abs(wrap(car.heading - car.goal_heading))
    car.at_goal = distance < 1 and speed_gap < 1 and heading_gap < 0.3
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
