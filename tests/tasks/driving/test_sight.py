"""The compiled geometry, beside answers by hand and beside slow ways of finding the same."""

from math import atan2, hypot, pi

import numpy as np
import pytest
from tiny_scenes import car, road, simulator

from voltrl.tasks.driving import compact_view, full_view, sight
from voltrl.tasks.driving.geometry import VEHICLE, boxes_touch, place, segment_touches

pytestmark = pytest.mark.slow

SEEDS = range(20)


def first_view(cars, roads=(), observation="full"):
    env = simulator(cars, roads, observation=observation)
    return env.reset()["agents", "observation"][0, 0].numpy()


def filled(view, offset, count, width=13):
    rows = view[offset : offset + count * width].reshape(count, width)
    return rows[rows[:, 0] == 1]


def random_boxes(random, count, spread):
    boxes = np.zeros(count, VEHICLE)
    boxes["present"] = True
    boxes["length"], boxes["width"] = random.uniform((3, 1), (9, 3), (count, 2)).T
    for box in boxes:
        place(box, *random.uniform(-spread, spread, 2), random.uniform(-pi, pi))
    return boxes


def outline(box, per_side=1):
    corners = np.array([1 + 1j, -1 + 1j, -1 - 1j, 1 - 1j, 1 + 1j]) / 2
    unit = np.interp(np.arange(4 * per_side + 1) / per_side, np.arange(5), corners)
    own = unit.real * box["length"] + 1j * unit.imag * box["width"]
    return complex(box["x"], box["y"]) + own * np.exp(1j * box["heading"])


def inside(box, points):
    own = (points - complex(box["x"], box["y"])) * np.exp(-1j * box["heading"])
    return ((2 * abs(own.real) <= box["length"]) & (2 * abs(own.imag) <= box["width"])).any()


def distances_along(directions, box):
    """From the origin to the box along each ray, by solving for each of its sides."""
    start, side = outline(box)[:-1, None], np.diff(outline(box))[:, None]
    across = (directions.conj() * side).imag
    distance, share = (start.conj() * side).imag / across, (start.conj() * directions).imag / across
    return np.where((distance > 0) & (share >= 0) & (share <= 1), distance, np.inf).min(0)


@pytest.mark.parametrize("seed", SEEDS)
def test_touching_agrees_with_points_along_the_outlines(seed):
    random = np.random.default_rng(seed)
    for a, b in random_boxes(random, 30, 3.5).reshape(-1, 2):
        expected = inside(a, outline(b, 2000)) or inside(b, outline(a, 2000))
        assert boxes_touch(a, b) == boxes_touch(b, a) == expected
        x0, y0, x1, y1 = random.uniform(-6, 6, 4)
        along = np.linspace(complex(x0, y0), complex(x1, y1), 5000)
        assert segment_touches(a, x0, y0, x1, y1) == inside(a, along)


@pytest.mark.parametrize("seed", SEEDS)
def test_who_is_seen_agrees_with_a_dense_fan_of_rays(seed):
    boxes = random_boxes(np.random.default_rng(seed), 120, 85)
    # Boxes that overlap have crashed, and one may then show through the middle of the other.
    apart = [sum(boxes_touch(box, other) for other in boxes) == 1 for box in boxes]
    boxes = boxes[np.array(apart) & [not inside(box, np.zeros(1)) for box in boxes]]
    eye, shadows = sight.Eye(0.0, 0.0, 1.0, 0.0), np.empty(len(boxes), sight.SHADOW)
    shadows = shadows[: sight.cast_shadows(eye, boxes, -1, shadows)]
    rows = [row for row in range(len(shadows)) if sight.sees_vehicle(eye, boxes, shadows, row)]
    fan = np.exp(1j * np.linspace(-1.05, 1.05, 10_001))
    distances = np.array([distances_along(fan, box) for box in boxes])
    hit = set(distances.argmin(0)[distances.min(0) <= 80])
    seen = set(shadows["vehicle"][rows])
    # The fan can miss a sliver.
    assert hit <= seen
    assert len(seen - hit) <= 1 < len(shadows) - len(seen)


def test_the_full_view_by_hand():
    cars = [
        car(0, 0, pi / 2, speed=2),
        car(0, 10, 0, length=6),
        car(0, 20),  # Hidden by the one before.
        car(-8, 6, pi / 2, speed=5),
        car(0, -10),  # Behind.
        car(40, 75),  # Too far.
    ]
    roads = [
        road("lane", (3, 4), (3, 5), (0, 15), (20, 0)),
        road("driveway", (-1, 2)),
        road("stop_sign", (0, 30)),
    ]
    view = first_view(cars, roads)
    assert view.shape == (13_470,)
    assert view[:10] == pytest.approx([4, 2, 2, 16, 0, 0, 0, 0, 0, 0], abs=1e-5)
    vehicles = sorted(filled(view, 10, 16).tolist(), key=lambda row: row[3])
    vehicles[1][6] = abs(vehicles[1][6])
    expected = [
        [1, 10, atan2(8, 6), 4, 2, 0, 0, 3, 0, 1, 0, 0, 0],
        [1, 10, 0, 6, 2, -pi / 2, pi, 2, 0, 1, 0, 0, 0],
    ]
    np.testing.assert_allclose(vehicles, expected, atol=1e-5)
    expected = [
        [1, hypot(1, 2), atan2(1, 2), 0, -pi / 2, *np.eye(8)[7]],
        [1, 5, -atan2(3, 4), 1, 0, *np.eye(8)[1]],
        [1, hypot(3, 5), -atan2(3, 5), hypot(3, 10), atan2(3, 10), *np.eye(8)[1]],
    ]
    np.testing.assert_allclose(filled(view, 218, 1000), expected, atol=1e-5)
    np.testing.assert_allclose(filled(view, 13_458, 4, 3), [[1, 30, 0]], atol=1e-5)


def test_the_sets_are_the_blocks_of_the_full_view():
    cars = [car(0, 0, speed=2), car(10, 3), car(20, -9)]
    roads = [road("lane", (4, -1), (5, -1), (6, -1)), road("stop_sign", (30, 0))]
    view, sets = first_view(cars, roads), first_view(cars, roads, "sets")
    blocks = {
        "vehicles": filled(view, 10, 16),
        "road_points": filled(view, 218, 1000),
        "stop_signs": filled(view, 13_458, 4, 3),
    }
    assert [len(rows) for rows in blocks.values()] == [2, 3, 1]
    np.testing.assert_array_equal(sets["own"], view[:10])
    for name, rows in blocks.items():
        np.testing.assert_array_equal(sets[name][: len(rows)], rows)
        assert not sets[name][len(rows) :].any()


def test_the_nearest_thousand_road_points_come_in_order():
    points = np.random.default_rng(0).uniform(-60, 60, (9000, 2))
    view = first_view([car(0, 0, speed=2)], [road("lane", *points)])
    in_cone = points[np.abs(np.arctan2(points[:, 1], points[:, 0])) <= 1.05]
    expected = np.sort(np.hypot(*in_cone.T))[:1000]
    np.testing.assert_allclose(filled(view, full_view.POINTS, 1000)[:, 1], expected, 1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_which_road_points_are_seen_agrees_with_a_ray_to_each(seed):
    random = np.random.default_rng(seed)
    boxes = random_boxes(random, 40, 60)
    boxes = boxes[np.hypot(boxes["x"], boxes["y"]) > 10]
    parked = [car(*box[["x", "y", "heading"]], 0, box["length"], box["width"]) for box in boxes]
    points = random.uniform(-80, 80, (3000, 2))
    view = first_view([car(0, 0, speed=2), *parked], [road("lane", *points)])
    points = points @ [1, 1j]
    free = np.min([distances_along(points, box) for box in boxes], 0) > 1
    expected = points[free & (abs(np.angle(points)) <= 1.05) & (abs(points) <= 80)]
    _, distance, bearing = filled(view, full_view.POINTS, 1000)[:, :3].T
    found = distance * np.exp(1j * bearing)
    np.testing.assert_allclose(found, expected[abs(expected).argsort()], atol=1e-4)


def test_the_compact_view_ranges_edges_and_visible_vehicles_only():
    edge = road("road_edge", *((x, 4) for x in range(-50, 50)))
    alone, behind, ahead, hidden = (
        first_view([car(0, 0, speed=2), *others], [edge], "compact")
        for others in ([], [car(-10, 0)], [car(6, 0)], [car(6, 0), car(14, 0)])
    )
    assert np.array_equal(alone, behind)
    assert np.array_equal(ahead, hidden)
    # A rangefinder reads a half at 4 m.
    (left,) = np.flatnonzero(np.isclose(compact_view.RAY_ANGLES, pi / 2))
    edges = alone[compact_view.EDGE_RAYS :]
    assert edges[left] == edges.max() == pytest.approx(0.5)
    assert not edges[compact_view.RAY_ANGLES <= 0].any()
    assert (alone[compact_view.VEHICLE_RAYS], ahead[compact_view.VEHICLE_RAYS]) == (0, 0.5)


@pytest.mark.parametrize("observation", ["compact", "tracked", "full", "summary"])
def test_turning_the_whole_scene_changes_nothing(observation):
    def view(angle):
        def at(x, y):
            turned = complex(x, y) * np.exp(1j * angle)
            return turned.real, turned.imag

        cars = [car(0, 0, 0.1 + angle, 3), car(*at(12, 3), 1 + angle, 2), car(*at(20, -6), angle)]
        edge = road("road_edge", *(at(x, -9 + x / 9) for x in range(-20, 20)), at(-50, -50))
        return first_view(cars, [edge], observation)

    np.testing.assert_allclose(view(0), view(2), atol=1e-4)
