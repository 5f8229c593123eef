"""Vehicles that start earlier or later in their logs."""

import numpy as np
import pytest
from harness import play
from tiny_scenes import car, point, simulator

from voltrl.tasks.driving import motion
from voltrl.tasks.driving.generator import generate_scene
from voltrl.tasks.driving.scene import SAMPLES, WARM_UP, draw_shifts, meetings, meets_edge, shifted

pytestmark = pytest.mark.slow


def test_a_shifted_log_is_paced_to_end_where_and_when_it_did():
    cars = [car(0, 10 * lane, speed=10, valid=range(91 if lane < 2 else 51)) for lane in range(3)]
    cars[2]["goalPosition"] = point(41, 20)
    scene = simulator(cars).episodes[0].scene
    after = shifted(scene, np.array([20, -10, 20]))
    tracks, start = after.recording.tracks, scene.recording.tracks[0, WARM_UP, 0]
    assert tracks[:, WARM_UP, 0] - start == pytest.approx([20, -10, 20])
    assert tracks[:2, [50, 90], 0] - start == pytest.approx(np.array([[50, 80], [35, 80]]))
    assert after.goals[:, 0] - start == pytest.approx([80, 80, 41])
    # That is 60 m and 90 m in 8 s.
    assert tracks[:2, 50, 3] == pytest.approx([7.5, 11.25])
    assert after.goals[:, 3] == pytest.approx([7.5, 11.25, 7.5])
    # The third has 20 m of its log left, which takes 2.7 s.
    assert after.recording.valid[:, WARM_UP + 1 :].sum(1).tolist() == [80, 80, 27]


@pytest.mark.parametrize("seed", range(6))
def test_nobody_starts_crashed_absent_or_at_its_goal(seed):
    scene, random = generate_scene(seed), np.random.default_rng(seed)
    controlled = scene.controllable[1:]
    drawn = np.array([draw_shifts(scene, controlled, random) for _ in range(40)])
    assert (drawn.min(), drawn.max()) == (-10, 20)
    assert not np.delete(drawn, controlled, 1).any()
    for shifts in drawn:
        (tracks, valid, sizes, _, _, roads, _), goals, _ = shifted(scene, shifts)
        at_start = valid & (np.arange(SAMPLES) == WARM_UP)
        assert at_start[controlled].any(1).all()
        assert not meetings(tracks, at_start, sizes).any()
        assert not meets_edge(tracks, at_start, sizes, roads)[controlled].any()
        assert np.hypot(*(tracks[:, WARM_UP] - goals)[controlled, :2].T).min() >= 0.5


def test_training_staggers_each_episode_anew_and_continues_with_the_same_goals():
    cars = [car(0, 0, speed=10)]
    env, other = (simulator(cars, stagger=True) for _ in range(2))
    distances = set()
    for _ in range(12):
        play(env, np.tile(motion.DO_NOTHING, (1, 1, 3, 1)))
        other.load_state_dict(env.state_dict())
        assert np.array_equal(other.worlds.tracks, env.worlds.tracks)
        distances.add(round(float(env.worlds.vehicles[0, 0]["first_distance"])))
    assert len(distances) > 4
    assert distances <= set(range(60, 91))
    assert not env._settings.for_eval().stagger
