from math import pi

import numpy as np
import pytest
import torch
from harness import play
from tiny_scenes import car, road, simulator

from voltrl.tasks.driving import motion
from voltrl.tasks.driving.geometry import VEHICLE, place


def episode(env, *first_actions):
    """One episode's steps, in which slot 0 begins with these actions and all else do nothing."""
    actions = np.tile(motion.DO_NOTHING, (80, 1, env.env_spec.groups["agents"].agents, 1))
    actions[: len(first_actions), 0, 0] = np.reshape(first_actions, (-1, 3))
    steps = play(env, actions)[0]
    return steps[: steps["next", "done"].nonzero()[0, 0] + 1]


def figures(steps):
    return {name: float(figure) for name, figure in steps[-1]["next", "metrics"].items()}


@pytest.mark.parametrize(
    ("length", "start", "action", "steps", "end"),
    [
        (2, (1, 1, pi / 4, 10), (0, 0), 100, (71.710678, 71.710678, 0.785398, 10)),
        (2, (1, 1, pi / 4, 0), (2, 0), 100, (71.710678, 71.710678, 0.785398, 20)),
        (2, (1, 1, pi / 4, 10), (-2, 0), 100, (1, 1, 0.785398, -10)),
        (2, (1, 1, pi / 4, 2), (0, pi / 18), 1, (1.128455, 1.153295, 0.802963, 2)),
        (4.5, (0, 0, 0, 10), (2, 0.7), 1, (0.930821, 0.392010, 0.174227, 10.2)),
        (4.5, (0, 0, 3.1, 8), (-3, 0.35), 1, (-0.777436, -0.108713, -3.120543, 7.7)),
        (4.5, (0, 0, 0, 0.1), (-3, -0.7), 1, (-0.004608, 0.001941, 0.000863, -0.2)),
    ],
)
def test_the_bicycle_moves_as_nocturnes(length, start, action, steps, end):
    (vehicle,) = np.zeros(1, VEHICLE)
    vehicle["length"], vehicle["speed"] = length, start[3]
    place(vehicle, *map(float, start[:3]))
    for _ in range(steps):
        motion.drive(vehicle, *map(float, action))
    assert [vehicle[key] for key in ("x", "y", "heading", "speed")] == pytest.approx(end, abs=1e-6)


def test_the_corners_of_the_action_grid():
    steps = episode(simulator([car(0, 0, speed=5)], observation="full"), (0, 0, 0), (5, 20, 4))
    last_actions = steps["next", "agents", "observation"][:3, 0, 7:10]
    np.testing.assert_allclose(last_actions, [[-3, -0.7, -1.6], [2, 0.7, 1.6], [0, 0, 0]], 1e-6)


def test_a_head_that_may_not_turn_looks_ahead():
    env = simulator([car(0, 0, speed=5)], observation="full", turn_head=False)
    assert env.env_spec.groups["agents"].action.nvec.tolist() == [6, 21, 1]
    assert episode(env, (3, 10, 0))["next", "agents", "observation"][0, 0, 9] == 0


def test_who_is_controlled():
    cars = [
        car(0, 0, speed=5),
        car(0, 10),  # Parked.
        car(0, 20, speed=5, kind="cyclist"),
        car(0, 30, speed=5, valid=range(1, 91)),  # Comes late.
        car(0, 40, speed=5, valid=range(10)),  # Has gone.
        car(0, 50, speed=4, valid=range(12)),  # 0.4 from its goal.
        car(0, 60, speed=5),  # These two have crashed.
        car(3, 60, speed=5),
        car(0, 70, speed=5),  # Its log crosses an edge.
        car(0, 80, speed=0.04),  # Slow, but 0.36 from its goal at first and 0.32 from it now.
        car(0, 90, speed=0.07),
    ]
    playing = simulator(cars, [road("road_edge", (20, 65), (20, 75))]).episodes[0]
    objects = playing.scene.recording.objects
    assert objects.tolist() == [0, 1, 8, 10]
    assert objects[playing.controlled].tolist() == [0, 10]


def test_reaching_the_goal_pays_and_removes():
    steps = episode(simulator([car(0, 0, speed=4, valid=range(31)), car(0, 9, speed=1.5)]))
    # The first goal is 8 m away, so after 18 steps of 0.4 m it is nearer than 1 m.
    shaping = [0.02 * (0.4 * step / 8 + 2) for step in range(1, 19)]
    expected = [*shaping[:-1], shaping[-1] + 8, 0, 0]
    assert steps["next", "agents", "reward"][:20, 0].tolist() == pytest.approx(expected)
    assert steps["agents", "active_mask"].sum(0).tolist() == [18, 74, 0]
    assert steps["next", "agents", "terminated"].nonzero().tolist() == [[17, 0], [73, 1]]
    assert (steps["next", "agents", "observation"][18:, [0, 2]] == -1).all()
    assert figures(steps).items() >= {"goal_rate": 1, "collision_rate": 0, "vehicles": 2}.items()


def test_the_goal_wants_its_speed_too_and_the_log_ends_after_80_steps():
    steps = episode(simulator([car(0, 0, speed=4, valid=range(51))]), *[(5, 10, 2)] * 6)
    assert len(steps) == 80
    assert figures(steps)["goal_rate"] == 0
    assert steps[-1]["next", "agents", "terminated"][0]


@pytest.mark.parametrize(
    ("others", "roads", "length"),
    [
        ([car(14.2, 1.9)], [], 21),
        ([car(14.2, 2.1)], [], None),
        ([], [road("road_edge", (12.2, 0.9), (12.2, 5))], 21),
        ([], [road("road_edge", (12.2, 0.9), (12.3, 0.8))], 21),
        ([], [road("road_line", (12.2, -5), (12.2, 5))], None),
    ],
)
def test_vehicles_and_road_edges_are_hit_and_nothing_else(others, roads, length):
    steps = episode(simulator([car(0, 0, speed=5.01), *others], roads, collision_penalty=3))
    assert len(steps) == (length or 79)
    assert figures(steps)["collision_rate"] == bool(length)
    last = steps[-1]["next", "agents", "reward"][0]
    assert last == pytest.approx(-3 if length else 8, abs=0.06)


def test_surplus_vehicles_replay_their_logs_and_can_be_hit():
    env = simulator([car(0, 0, speed=5), car(20.5, 0, pi, 5)], max_vehicles=1)
    steps = episode(env)
    assert (len(steps), figures(steps)["collision_rate"], figures(steps)["vehicles"]) == (17, 1, 1)


def test_distances_from_the_log_are_measured_with_nobody_removed():
    settings = {"remove_at_goal": False, "remove_on_collision": False, "baseline": True}
    env = simulator([car(0, 0, speed=5, valid=range(21))], **settings)
    found = figures(episode(env, *[(5, 10, 2)] * 80))
    # At 2 m/s² it is t² ahead of a log that lasts one second.
    expected = {"ade": np.mean((np.arange(1, 11) / 10) ** 2), "fde": 1, "idle_ade": 0}
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert found["idle_goal_rate"] == 1


def test_the_baseline_gets_no_more_steps_than_the_policy():
    found = figures(episode(simulator([car(0, 0, speed=5)], baseline=True, max_episode_steps=9)))
    assert found["idle_goal_rate"] == found["goal_rate"] == 0


def test_the_options_of_the_reward():
    cars = [car(0, 0, speed=4, valid=range(31)), car(0, 9, speed=1.5)]
    plain, penalty, bare, team = (
        episode(simulator(cars, **options))["next", "agents", "reward"][:18, :2]
        for options in ({}, {"shaping": "penalty"}, {"shaping": "none"}, {"team_reward": True})
    )
    assert bare.tolist() == [[0, 0]] * 17 + [[8, 0]]
    torch.testing.assert_close(penalty, plain - 0.06)
    torch.testing.assert_close(team, plain.sum(1, keepdim=True).expand(-1, 2))


def test_the_pay_for_following_the_log_halves_at_two_metres_and_ends_with_the_log():
    cars, rushing = [car(0, 0, speed=5, valid=range(31))], [(5, 10, 2)] * 80
    plain, pulled = (
        episode(simulator(cars, log_reward=pay), *rushing)["next", "agents", "reward"][:, 0]
        for pay in (0, 0.3)
    )
    # At 2 m/s² it is t² ahead of a log that lasts two seconds.
    ahead = (torch.arange(1, 21) / 10) ** 2
    torch.testing.assert_close((pulled - plain)[:20], 0.3 / (1 + ahead / 2))
    assert pulled[20:].equal(plain[20:])
