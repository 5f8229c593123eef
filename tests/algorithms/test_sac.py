import gymnasium
import numpy as np
import pytest
import torch
from harness import Trained, logged, parallel, replaying
from hypothesis import given, strategies as st
from torch.distributions import Normal, TanhTransform, TransformedDistribution

import voltrl
from voltrl.algorithms.sac.network import SquashedGaussians


@pytest.mark.slow
@given(st.floats(-2, 2), st.floats(-3, 0.5))
def test_densities_and_entropy_are_those_of_torchs_squashed_normal(mean, log_std):
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(20_000, 2, generator=generator, dtype=torch.float64).clamp(-2.9, 2.9)
    ours = SquashedGaussians(torch.full_like(noise, mean), torch.full_like(noise, log_std))
    theirs = TransformedDistribution(Normal(ours.mean, ours.log_std.exp()), TanhTransform())
    action, log_prob = ours.with_log_prob(noise)
    torch.testing.assert_close(log_prob, theirs.log_prob(action).sum(1))
    torch.testing.assert_close(ours.log_prob(action), log_prob)
    assert ours.entropy()[0].item() == pytest.approx(-log_prob.mean().item(), abs=0.06)


@pytest.mark.slow
@pytest.mark.parametrize("target", [pytest.param(-1.0, marks=pytest.mark.exhaustive), 0.2])
def test_the_entropy_settles_on_its_target_around_the_best_action(target):
    settings = {"env.kwargs.space": "box", "algo.gamma": 0, "algo.target_entropy": target}
    settings |= {"algo.temperature_lr": 0.1, "algo.actor_every": 1}
    run = replaying("tiny_envs:Aim-v0", "sac", 500, settings)
    assert logged(run.dir, "learn/entropy")[-1][1] == pytest.approx(target, abs=0.1)
    seen = np.random.default_rng(0).normal(5, 3, (2000, 1))
    actions = run.policy.predict(seen, deterministic=False)[0]
    assert -run.policy.log_prob(seen, actions).mean() / 2 == pytest.approx(target, abs=0.15)
    assert run.policy.predict(seen[0])[0] == pytest.approx([0.25, -25], rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("n_step", [pytest.param(1, marks=pytest.mark.exhaustive), 3])
def test_a_value_includes_the_entropy_that_is_still_to_come(n_step):
    settings = {"env.kwargs.continuous": True, "algo.gamma": 0.5, "algo.tau": 0.5}
    settings |= {"algo.initial_temperature": 1, "algo.temperature_lr": 0, "algo.n_step": n_step}
    settings |= {"algo.normalize_rewards": False, "env.max_episode_steps": 5}
    run = replaying("tiny_envs:Constant-v0", "sac", 300, settings)
    # The widest that a squashed normal gets is an entropy of 0.68.
    assert run.policy.value(np.ones(1)) == pytest.approx((1 + 0.5 * 0.68) / 0.5, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["mlp", "crossq", "simba"])
def test_every_form_learns_a_dict_action_from_a_picture_and_a_vector(form):
    settings = {"algo.critic_form": form, "algo.gamma": 0.5, "policy.conv": [[4, 4, 4]]}
    run = replaying("tiny_envs:Steer-v0", "sac", 250, settings | {"policy.conv_features": 16})
    assert run.score > 1.4
    assert voltrl.evaluate(run, episodes=20)["return_mean"] > 1.4


@pytest.mark.slow
def test_a_central_critic_values_what_only_the_state_shows():
    run = replaying(parallel("SecretPush"), "sac", 200, {"policy.critic": "central"})
    values = run.policy.value(np.zeros((2, 1)), world=np.array([1, 0]))
    assert values == pytest.approx([0, 1], abs=0.1)


@pytest.mark.parametrize(("env", "cautious"), [("Constant", 0), ("Drift", 1)])
def test_it_turns_to_the_lower_critic_only_where_episodes_terminate(env, cautious):
    settings = {"env.kwargs.continuous": True, "env.max_episode_steps": 9}
    run = replaying(f"tiny_envs:{env}-v0", "sac_wide", 1, settings | {"replay.warmup": 999})
    assert run.policy.groups[0].has_terminated == cautious


class Unrewarded(gymnasium.Wrapper):
    def step(self, action):
        observation, _, *rest = self.env.step(action)
        return observation, 0.0, *rest


@pytest.mark.parametrize(("wrappers", "expected"), [([], 0), ([Unrewarded], 0.78)])
def test_noise_lasts_only_while_the_rewards_are_all_alike(wrappers, expected):
    seen = Trained()
    settings = {"env.wrappers": wrappers, "eval.episodes": 1, "workers": 0}
    voltrl.train("Pendulum-v1", "sac", 1600, callbacks=[seen], settings=settings)
    each = [rollout.groups["agents"].steps for rollout in seen.rollouts[1:]]
    actions = torch.cat([steps["raw_action"][:, :32, 0] for steps in each])
    found = torch.corrcoef(torch.stack([actions[:, 1:].flatten(), actions[:, :-1].flatten()]))
    assert found[0, 1] == pytest.approx(expected, abs=0.1)
