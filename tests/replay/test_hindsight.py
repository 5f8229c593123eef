"""Goals, rewards and endings under hindsight, against values that are worked out by hand."""

import threading
from contextlib import ExitStack

import gymnasium
import numpy as np
import pytest
import torch
from benchmarks.puzzles import FlipBits
from harness import replaying

import voltrl
from voltrl.data.dataset import load_dataset
from voltrl.data.goals import goal_rules
from voltrl.envs.detecting import as_env_settings
from voltrl.objectives.advantages import n_step_target
from voltrl.replay.datasets.recording import map_arrays
from voltrl.replay.hindsight import GoalRules, Hindsight
from voltrl.settings import SetupError, TransitionSettings


def is_there(achieved, desired):
    return (achieved == desired)[:, 0]


def cost(achieved, desired):
    return is_there(achieved, desired) - 1.0


def walk(last_reward, terminates, goal):
    """One episode through the places 0, 1, 2 and 3."""

    def shown(first):
        places = np.arange(first, first + 3.0)[:, None]
        return {"achieved_goal": places, "desired_goal": np.full((3, 1), goal, float)}

    ends = {"terminals": [0, 0, terminates], "timeouts": [0, 0, not terminates]}
    arrays = {"observations": shown(0), "next_observations": shown(1), "actions": [1, 1, 1]}
    return arrays | ends | {"rewards": [-1, -1, last_reward]}


def targets(arrays, terminated, n_step=3):
    """By place and goal: the target at a discount of 1/2, if a place p is worth 100 (p + 1)."""
    buffer = load_dataset(arrays, None, 64)
    buffer.use_hindsight(Hindsight(GoalRules(cost, terminated), share=1))
    sample = buffer.sample_batches(n_step, 4)
    now, later = sample.steps["observation"].view(4, 2, 64).transpose(0, 1).reshape(2, -1)
    between = buffer.steps_between(sample)["observation", "desired_goal"].view(256, -1)
    assert torch.equal(now["desired_goal"], later["desired_goal"])
    assert (between == now["desired_goal"]).all()
    value = 100 * (later["achieved_goal"][:, 0].float() + 1)
    found = n_step_target(sample.reward, sample.valid, sample.terminated, value, 0.5)
    places, goals = (now[key][:, 0].tolist() for key in ("achieved_goal", "desired_goal"))
    return set(zip(places, goals, found.tolist(), strict=True))


ENDING_AT_THE_GOAL = {(0, 1, 0), (0, 2, -1), (0, 3, -1.5), (1, 2, 0), (1, 3, -1), (2, 3, 0)}


def test_a_window_ends_where_its_new_goal_is_reached():
    assert targets(walk(-1, False, goal=9), is_there) == ENDING_AT_THE_GOAL


def test_without_a_rule_goals_end_episodes_once_one_has_been_seen_to():
    assert targets(walk(0, True, goal=3), None) == ENDING_AT_THE_GOAL


GOING_ON = {(0, 1, 49.25), (0, 2, 48.75), (0, 3, 48.5), (1, 2, 99.5), (1, 3, 99), (2, 3, 200)}


def test_where_goals_end_nothing_every_reward_is_new_and_a_time_limit_bootstraps():
    assert targets(walk(-1, False, goal=9), None) == GOING_ON


def test_a_step_that_ended_at_the_old_goal_bootstraps_from_its_last_observation():
    def only_the_old_goal_ends(achieved, desired):
        return is_there(achieved, desired) & (desired[:, 0] == 3)

    others = {each for each in GOING_ON if each[1] != 3}
    found = targets(walk(0, True, goal=3), only_the_old_goal_ends)
    assert found == others | {(0, 3, -1.5), (1, 3, -1), (2, 3, 0)}


def test_a_crash_keeps_its_penalty_and_its_end():
    found = targets(walk(-6, True, goal=9), None)
    assert found == {(0, 1, -2), (0, 2, -2.5), (0, 3, -2.75), (1, 2, -3), (1, 3, -3.5), (2, 3, -5)}


def test_a_real_success_that_earns_more_than_the_rule_gives_is_refused():
    with pytest.raises(SetupError, match="gives 0 for a success that earned 10"):
        targets(walk(10, True, goal=3), is_there)


def test_episodes_in_which_nothing_moves_are_kept_to_two_fifths_of_a_batch():
    moving, still = walk(-1, False, goal=9), walk(-1, False, goal=9)
    for key in ("observations", "next_observations"):
        still[key]["achieved_goal"][:] = 7
    buffer = load_dataset(map_arrays(lambda *x: np.concatenate(x), moving, *[still] * 3), None, 100)
    buffer.use_hindsight(hindsight := Hindsight(GoalRules(cost, None), share=1))
    assert (buffer.sample(1).steps["observation", "achieved_goal"][:100] == 7).sum() == 40
    assert hindsight.best_reward == 0


class ForOneGoal(FlipBits):
    def compute_reward(self, achieved, desired, info):
        return float(np.array_equal(achieved, desired)) - 1


def test_a_method_that_takes_one_goal_is_not_given_a_batch():
    with ExitStack() as closing:
        rules = goal_rules(as_env_settings(ForOneGoal), TransitionSettings(), closing)
    assert rules.reward(np.eye(2), np.array([[1, 0], [1, 0]])).tolist() == [0, -1]


def test_an_instance_that_cannot_be_copied_lends_its_own_method(capsys):
    (env := ForOneGoal(4)).lock = threading.Lock()
    voltrl.train(env, "dqn", 64, settings={"eval.episodes": 1, "replay.warmup": 16})
    assert "Hindsight: 80%" in capsys.readouterr().out


def doubled(env):
    return gymnasium.wrappers.TransformReward(env, lambda reward: 2 * reward)


def test_rewards_that_compute_reward_does_not_give_turn_hindsight_off_or_refuse_it(caplog):
    settings = {"env.wrappers": [doubled], "workers": 0, "eval.episodes": 1}
    voltrl.train(FlipBits, "dqn", 1, settings=settings)
    assert (
        "Hindsight is off, since compute_reward gives -1 for a step that earned -2" in caplog.text
    )
    with pytest.raises(SetupError, match="Hindsight is not possible, since compute_reward gives"):
        voltrl.train(FlipBits, "dqn", 1, settings=settings | {"replay.hindsight": 0.5})
    with pytest.raises(SetupError, match="achieved_goal and a desired_goal"):
        voltrl.train("CartPole-v1", "dqn", 1, settings={"replay.hindsight": 0.5, "workers": 0})


@pytest.mark.slow
def test_dqn_flips_bits_by_default():
    settings = {"env.kwargs.bits": 8, "env.score": "info/is_success", "policy.hidden": [128]}
    settings |= {"replay.batch_size": 128, "algo.epsilon_steps": 1000}
    assert replaying(FlipBits, "dqn", 600, settings).score > 0.8
