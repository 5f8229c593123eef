from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from harness import logged, replaying
from tiny_envs import BEST_ACTIONS

import voltrl
from voltrl.algorithms.dqn.settings import DQNSettings
from voltrl.learning.off_policy import TransitionBatch
from voltrl.objectives.advantages import traced_target
from voltrl.settings import PettingZooSettings


@pytest.mark.parametrize(("double", "gap", "error"), [(True, 0, 4), (False, 0, 6), (True, 0.5, 2)])
def test_the_target_is_for_the_allowed_action_that_the_right_network_prefers(double, gap, error):
    def table(*values):
        q = torch.tensor([[values]])
        return lambda inputs, mask=None: q if mask is None else q.where(mask, -1e30)

    network = SimpleNamespace(critic=table(1.0, 0.0, 9.0), rewards=SimpleNamespace(scale=1))
    yes, allowed = torch.tensor([True]), torch.tensor([[True, True, False]])
    outcome = (torch.ones(1, 1), yes[None], ~yes, torch.tensor([0.5]))
    batch = TransitionBatch(
        network, table(8.0, 12.0, 99.0), [], allowed, torch.tensor([[0]]), [], allowed, *outcome
    )
    loss, errors = voltrl.DQN(
        DQNSettings(gamma=0.5, double=double, action_gap=gap, huber_delta=None)
    ).compute_loss(batch)
    # The targets are 1 + 8 / 2 and 1 + 12 / 2, and the action's value is 1. It falls 4 short.
    assert (errors.item(), loss.item()) == (error, 0.5 * error**2 / 2)


@pytest.mark.slow
@pytest.mark.parametrize("dueling", [True, False])
def test_a_forbidden_action_is_neither_tried_nor_bootstrapped_from(dueling):
    settings = {"env.max_episode_steps": 5, "algo.gamma": 0.5, "algo.tau": 0.5, "algo.n_step": 1}
    run = replaying("tiny_envs:Alternating-v0", "dqn", 300, settings | {"algo.dueling": dueling})
    # Every allowed action costs 1, so one that was never tried would look better.
    assert logged(run.dir, "learn/q")[-1][1] == pytest.approx(-2, abs=0.05)
    assert run.policy.value(np.ones(1), action_masks=[0, 1]) == pytest.approx(-2, abs=0.1)


@pytest.mark.slow
def test_epsilon_falls_with_the_steps_and_is_spread_over_the_allowed_actions():
    settings = {"algo.epsilon_steps": 256, "algo.final_epsilon": 0.2, "algo.gamma": 0}
    settings |= {"policy.conv": [[4, 4, 4]], "policy.conv_features": 16}
    run = replaying("tiny_envs:Mixed-v0", "dqn", 128, settings)
    assert [x for _, x in logged(run.dir, "learn/epsilon")] == pytest.approx([1, 0.6, 0.2, 0.2])
    assert run.score == 4
    seen = run.policy.env_spec.groups["agents"].observation.sample()
    chances = run.policy.action_probabilities(seen, action_masks=[True, True, False])
    assert sorted(chances[:2]) == pytest.approx([0.1, 0.9]) and chances[2] == 0


@pytest.mark.slow
@pytest.mark.parametrize("space", ["discrete", "multi_discrete", "multi_binary"])
def test_it_finds_the_best_action_of_each_kind_of_choice(space):
    run = replaying("tiny_envs:Aim-v0", "dqn", 150, {"env.kwargs.space": space, "algo.gamma": 0})
    assert run.policy.predict(np.array([5.0]))[0].tolist() == BEST_ACTIONS[space]


@pytest.mark.slow
def test_masks_of_several_choices_are_obeyed():
    assert replaying("tiny_envs:OneLegal-v0", "dqn", 64).score == 5


@pytest.mark.exhaustive
def test_it_learns_to_beat_an_opponent():
    game = PettingZooSettings("pettingzoo.classic.tictactoe_v3", opponents=["random"])
    settings = {"replay.updates_per_step": 0.125, "policy.hidden": [64], "eval.episodes": 100}
    # Random play scores 0.
    assert replaying(game, "dqn", 1200, settings | {"algo.epsilon_steps": 4000}).score > 0.6


def test_a_trace_blends_the_corrected_rewards_with_the_best_value():
    reward, valid = torch.tensor([[1.0, -4, 8]] * 2), torch.tensor([[1, 1, 1], [1, 1, 0]]).bool()
    between = (torch.tensor([x] * 2) for x in ([6.0, 2.0], [4.0, 1e30], [0.5, 0.0]))
    best, shortfall, trace = between
    shortfall[0, 1], terminated = 9, torch.tensor([False, True])
    found = traced_target(reward, valid, terminated, torch.ones(2), 0.5, (best, shortfall, trace))
    # Half ends at the value 6. The other half earns -4 + 4, and then ends at 2, or is terminated.
    assert found.tolist() == [1 + 0.5 * (3 + 0.5 * 0.5 * 2), 1 + 0.5 * 3]


class Gamble(gymnasium.Env):
    """Action 1 pays `prize` at every twentieth try, and action 0 pays 70% of that on average."""

    observation_space, action_space = Discrete(1), Discrete(2)

    def __init__(self, prize):
        self.prize, self.tries = prize, 0

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        self.tries += int(action)
        share = self.tries % 20 == 10 if action else 0.7 / 20
        return 0, self.prize * share, True, False, {}


@pytest.mark.slow
@pytest.mark.parametrize(("prize", "best", "value"), [(20, 1, 1), (-20, 0, -0.7)])
def test_a_rare_prize_or_penalty_counts_at_its_mean(prize, best, value):
    settings = {"env.num_envs": 2, "rollout.steps": 64, "replay.batch_size": 512}
    settings |= {"replay.updates_per_step": 0.0625, "env.kwargs.prize": prize}
    policy = replaying(Gamble, "dqn", 200, settings).policy
    assert policy.predict(0)[0] == best
    assert policy.value(0) == pytest.approx(value, abs=0.1)


class Ledge(gymnasium.Env):
    """Action 0 pays 1, and action 1 costs 3. Neither changes anything."""

    observation_space, action_space = Discrete(1), Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, 1.0 - 4 * int(action), False, False, {}


@pytest.mark.slow
@pytest.mark.parametrize("gap", [pytest.param(0, marks=pytest.mark.exhaustive), 0.8])
def test_values_leave_out_the_cost_of_exploring(gap):
    settings = {"algo.gamma": 0.5, "algo.tau": 0.5, "algo.final_epsilon": 1.0}
    settings |= {"algo.action_gap": gap, "env.max_episode_steps": 50}
    # With the rewards of the two random actions that follow, it would be 0.29.
    assert replaying(Ledge, "dqn", 250, settings).policy.value(0) == pytest.approx(2, abs=0.05)
