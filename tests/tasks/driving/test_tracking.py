"""What a driver who remembers knows, and scenes seen in a mirror."""

from math import pi

import numpy as np
import pytest
from harness import play
from tiny_scenes import car, road, simulator

from voltrl.tasks.driving import compact_view, motion, tracked_view
from voltrl.tasks.driving.motion import Worlds
from voltrl.tasks.driving.scene import mirrored

pytestmark = pytest.mark.slow

AHEAD, LEFT = (np.flatnonzero(np.isclose(compact_view.RAY_ANGLES, x))[0] for x in (0, pi / 2))


def views(cars, heads, roads=(), **settings):
    """The first vehicle's, from the reset on, while all keep their course."""
    env = simulator(cars, roads, observation="tracked", **settings)
    actions = np.tile(motion.DO_NOTHING, (len(heads), 1, 3, 1))
    actions[:, 0, 0, 2] = heads
    return play(env, actions)[0]["agents", "observation"][:, 0].numpy()


def listed(seen):
    rows = seen[:, tracked_view.VEHICLES : tracked_view.VEHICLE_RAYS]
    return rows.reshape(len(seen), -1, tracked_view.ROW)


def unsquashed(number, scale):
    return number * scale / (1 - abs(number))


def test_a_vehicle_that_was_seen_once_is_followed_by_dead_reckoning_and_then_forgotten():
    # One glance to the left, at a vehicle that gains 0.3 m with each step.
    rows = listed(views([car(0, 0, speed=5), car(-2, 6, speed=8)], [4] + [2] * 8))[:, 0]
    assert rows.any(1).tolist() == [False] + [True] * 6 + [False] * 2
    assert unsquashed(rows[1:7, 4], 15) == pytest.approx(-2 + 0.3 * np.arange(1, 7), abs=1e-4)
    assert unsquashed(rows[1:7, 5], 4) == pytest.approx([6] * 6, abs=1e-4)


def test_the_sweep_shows_both_sides_but_not_what_is_right_behind_or_hidden():
    own, sides = car(0, 0, speed=5), [car(0, 6), car(0, -6)]
    alone, behind, beside, hidden = (
        views([own, *others], [0] * 4, turn_head=False)
        for others in ([], [car(-20, 0)], sides, [*sides, car(0, 12)])
    )
    assert alone[:, 5] == pytest.approx([0, 1.6, -1.6, 0])
    assert listed(beside).any(2).sum(1).tolist() == [0, 1, 2, 2]
    assert np.array_equal(alone, behind)
    assert np.array_equal(beside, hidden)


def test_a_vehicle_on_a_collision_course_comes_before_a_nearer_one():
    (rows,) = listed(views([car(0, 0, speed=10), car(6, 5), car(24, 0)], [2]))
    # The boxes meet after 20 m, which takes 2 s and so counts as a gap of 1.4 m.
    assert rows[0, :2] == pytest.approx([2 / 3.4, 2])
    assert unsquashed(rows[:2, 4], 15) == pytest.approx([24, 6], abs=1e-4)


def test_rangefinders_measure_from_the_outline():
    edge = road("road_edge", *((x, 3) for x in range(-50, 50)))
    (seen,) = views([car(0, 0, speed=2), car(6, 0)], [2], [edge])
    two_metres = pytest.approx((1 - 2 / 30) / 2)
    assert seen[tracked_view.VEHICLE_RAYS + AHEAD] == two_metres
    assert seen[tracked_view.EDGE_RAYS + LEFT] == two_metres


def test_a_new_episode_remembers_nothing():
    env = simulator([car(0, 0, speed=5), car(0, 6)], observation="tracked", turn_head=False)
    first = env.reset()["agents", "observation"].clone()
    play(env, np.tile((3, 10, 0), (3, 1, 3, 1)))
    assert env.worlds.sightings["sample"].any()
    assert env.reset()["agents", "observation"].equal(first)


def test_a_mirrored_scene_is_the_one_that_a_mirrored_file_gives():
    def scene(side):
        cars = [car(0, 0, 0.1 * side, 5), car(12, 3 * side, side, 2), car(20, -6 * side)]
        roads = [road("road_edge", *((x, side * (9 + x / 9)) for x in range(-20, 20)))]
        roads.append(road("stop_sign", (30, 2 * side)))
        return simulator(cars, roads).episodes[0].scene

    def tables(of):
        worlds = Worlds.empty(1, 3).with_roads(0, of, False).with_traffic(0, of, of.controllable)
        return [x[name] for x in worlds for name in x.dtype.names or [...]]

    for ours, theirs in zip(tables(mirrored(scene(1))), tables(scene(-1)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_training_mirrors_about_half_its_episodes_and_evaluation_none():
    env = simulator([car(0, 0, 0.5, speed=5)], mirror=True, episodes_per_scene=1)
    headings = []
    for _ in range(60):
        play(env, np.tile(motion.DO_NOTHING, (1, 1, 3, 1)))
        headings.append(float(env.worlds.vehicles[0, 0]["heading"]))
    assert np.abs(headings) == pytest.approx(0.5)
    assert 20 <= (np.array(headings) < 0).sum() <= 40
    assert not env._settings.for_eval().mirror
