"""A policy as a module in TorchRL's rollouts and collectors."""

import pickle
from contextlib import closing
from functools import partial

import pytest
import torch
from gymnasium.spaces import Box, Discrete
from harness import fresh_policy
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, InitTracker, ParallelEnv, SerialEnv, TransformedEnv

import voltrl
from voltrl.envs.making import make_env
from voltrl.settings import GymSettings, PolicySettings, SetupError, VmasSettings

CARTPOLE = GymSettings("CartPole-v1", max_episode_steps=5)
cartpole = partial(GymEnv, "CartPole-v1", max_episode_steps=5)
forked = partial(ParallelEnv, mp_start_method="fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*InitTracker")


def assert_remembers_as_predict_does(policy, steps, home=()):
    """The steps are [envs, time], and pass the end of an episode."""
    state, done = None, steps["next", "done"]
    assert done[:, :-1].any()
    for step in steps.unbind(1):
        before, after = step[*home, "recurrent_state"], step[*home, "next_recurrent_state"]
        assert torch.equal(step["next", *home, "recurrent_state"], after)
        torch.testing.assert_close(before, torch.zeros_like(before) if state is None else state)
        _, found = policy.predict(step[*home, "observation"].numpy(), before.flatten(0, -2).numpy())
        torch.testing.assert_close(after, torch.tensor(found).view_as(after))
        state = after * ~step["next", "done"].view(-1, *[1] * (after.ndim - 1))


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("batch", [None, SerialEnv, pytest.param(forked, marks=pytest.mark.slow)])
def test_one_module_keeps_the_memories_of_two_environments_apart(batch, tracked):
    policy = fresh_policy(CARTPOLE, recurrent="gru")
    module, env = policy.as_tensordict_module(), batch(2, cartpole) if batch else cartpole()
    env = TransformedEnv(env, InitTracker()) if tracked else env
    if isinstance(env, ParallelEnv):
        with closing(env), pytest.raises(SetupError, match="Wrap it"):
            env.rollout(8, module)
        return
    rollout = env.rollout(8, module, break_when_any_done=False)
    assert_remembers_as_predict_does(policy, rollout.reshape(-1, 8))
    replayed = module(rollout.clone())["next", "recurrent_state"]
    torch.testing.assert_close(replayed, rollout["next_recurrent_state"])
    collector, batches = Collector(env, module, frames_per_batch=4, total_frames=24), []
    for steps in collector:
        batches.append(steps.clone().reshape(-1, steps.shape[-1]))
        cartpole().rollout(500, module)
    collector.shutdown()
    assert_remembers_as_predict_does(policy, torch.cat(batches, 1))
    assert "action" in pickle.loads(pickle.dumps(module))(cartpole().reset())


def test_a_memory_in_our_environments_is_not_disturbed_by_another_of_them():
    module, found = fresh_policy(CARTPOLE, recurrent="gru").as_tensordict_module(None, True), []
    for disturbed in (False, True):
        collector = Collector(make_env(CARTPOLE, [0, 1]), module, frames_per_batch=4)
        collector.next()
        if disturbed:
            make_env(CARTPOLE, [2, 3]).rollout(3, module)
        found.append(collector.next()["agents", "rnn_state"])
    assert found[0].any() and torch.equal(*found)


def test_a_loop_of_ones_own_over_two_environments_needs_an_init_tracker():
    module = fresh_policy(CARTPOLE, recurrent="gru").as_tensordict_module()
    envs = [cartpole(categorical_action_encoding=True) for _ in range(2)]
    first, second = (env.step_and_maybe_reset(module(env.reset()))[1] for env in envs)
    module(second)
    with pytest.raises(SetupError, match="InitTracker"):
        module(first)


@pytest.mark.slow
@pytest.mark.parametrize("continuous", [True, False])
def test_a_policy_of_several_agents_acts_in_torchrls_vmas(continuous):
    pytest.importorskip("vmas")
    from torchrl.envs import VmasEnv

    settings = VmasSettings("navigation", continuous_actions=continuous)
    policy = fresh_policy(settings, critic="central", recurrent="gru")
    env = VmasEnv("navigation", num_envs=3, max_steps=3, continuous_actions=continuous)
    module = policy.as_tensordict_module(deterministic=True)
    rollout = env.rollout(5, module, break_when_any_done=False)
    for steps in (rollout, Collector(env, module, frames_per_batch=15).next()):
        assert_remembers_as_predict_does(policy, steps, ("agents",))
        first = steps["agents"][:, 0]
        assert (first["action"].numpy() == policy.predict(first["observation"].numpy())[0]).all()


def test_mistakes_are_refused():
    policy = fresh_policy(CARTPOLE)
    images = voltrl.EnvSpec({"agents": voltrl.AgentGroup(Box(0, 1, (8, 8, 3)), Discrete(2))})
    seeing = voltrl.Policy(images, PolicySettings()).as_tensordict_module()
    for mistake, said in [
        (lambda: seeing(TensorDict(observation=torch.zeros(3, 8, 8))), r"have \(3, 8, 8\)"),
        (lambda: GymEnv("Pendulum-v1").rollout(3, policy.as_tensordict_module()), r"shape \(4,\)"),
        (lambda: cartpole().rollout(3, policy), r"as_tensordict_module\(\)"),
        (lambda: Collector(cartpole(), policy, frames_per_batch=4).next(), "as_tensordict_module"),
        (lambda: policy.as_tensordict_module(env="CartPole-v1"), "Give a TorchRL environment"),
        (lambda: policy.as_tensordict_module()(torch.zeros(4)), "takes a TensorDict"),
    ]:
        with pytest.raises(SetupError, match=said):
            mistake()
