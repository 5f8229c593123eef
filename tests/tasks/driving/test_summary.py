"""The summary knows what Nocturne's observation shows, and no more."""

import numpy as np
import pytest
from harness import play
from tiny_scenes import car, road, simulator

from voltrl.settings import DrivingSettings
from voltrl.tasks.driving import DrivingEnv, motion, summary_view, tracked_view
from voltrl.tasks.driving.compact_view import RAY_ANGLES
from voltrl.tasks.driving.tracked_view import EDGE_RAYS, ROUTE, VEHICLE_RAYS, VEHICLES

pytestmark = pytest.mark.slow

OF_THE_CLOCK = [6, 19, ROUTE, ROUTE + 2, ROUTE + 4]


def first_view(cars, roads, observation):
    return simulator(cars, roads, observation=observation).reset()["agents", "observation"][0, 0]


def test_what_lies_in_the_cone_reads_as_it_does_when_tracked():
    cars = [car(0, 0, 0.2, speed=5), car(12, 9, 1, speed=3), car(25, 2, -2.5, speed=7, length=6)]
    wall = road("road_edge", *((x, -4 - x / 20) for x in range(-30, 30)))
    summary, tracked = (first_view(cars, [wall], kind).numpy() for kind in ("summary", "tracked"))
    in_cone = abs(RAY_ANGLES) < 1
    assert tracked[VEHICLES:VEHICLE_RAYS].reshape(-1, tracked_view.ROW).any(1).sum() == 2
    assert np.count_nonzero(tracked[EDGE_RAYS:][in_cone]) >= 2
    tracked[EDGE_RAYS:] *= in_cone
    np.testing.assert_allclose(*np.delete([summary, tracked], OF_THE_CLOCK, 1), atol=1e-4)


def test_the_last_action_is_shown_and_the_time_left_is_estimated():
    env = simulator([car(0, 0, speed=5)], observation="summary")
    # 2 m/s², straight on, and the head 0.8 rad to the left.
    seen = play(env, np.tile([5, 10, 3], (2, 1, 3, 1)))[0]["agents", "observation"][1, 0]
    metres = 40 - 0.51
    assert seen[2:7].tolist() == pytest.approx([5.2, 2, 0, 0.8, 2 * metres / 10.3], abs=1e-4)


def test_a_lane_is_no_edge():
    lane = road("lane", *((10, y) for y in range(-9, 9)))
    assert not first_view([car(0, 0, speed=5)], [lane], "summary")[EDGE_RAYS:].any()


def test_each_summary_follows_from_that_steps_full_observation_alone():
    actions = np.random.default_rng(0).integers(motion.ACTION_GRID, size=(25, 1, 4, 3))

    def seen(observation):
        env = DrivingEnv(DrivingSettings(observation=observation, max_vehicles=4), [0])
        steps = play(env, actions)[0]["agents"]
        return steps["observation"][steps["active_mask"]].numpy()

    summaries, again = seen("summary"), np.empty(summary_view.SIZE, np.float32)
    assert summaries[:, VEHICLES:VEHICLE_RAYS].any() and summaries[:, EDGE_RAYS:].any()
    for full, summary in zip(seen("full"), summaries, strict=True):
        summary_view.summarize(full, again)
        np.testing.assert_array_equal(again, summary)
