import numpy as np
import pytest
import torch
from harness import fresh_policy, tiny
from tiny_games import ChaosSettings, RelaySettings
from torchrl.collectors import Collector

from voltrl import Policy
from voltrl.algorithms.dqn.network import QNetwork
from voltrl.algorithms.sac.network import SoftActorCritic
from voltrl.collectors.direct import DirectCollector
from voltrl.collectors.rollouts import RolloutCollector
from voltrl.collectors.supplied import LoggedActor
from voltrl.envs.making import make_env
from voltrl.policies.actor import Actor, NoiseCorrelation, restore_generator
from voltrl.settings import GymSettings, PolicySettings

SMALL = [
    (GymSettings("CartPole-v1", max_episode_steps=7), {}),
    (GymSettings("Pendulum-v1"), {"activation": "relu", "hidden": [5], "initial_std": 2}),
    (GymSettings("Pendulum-v1"), {"normalize_vectors": False, "hidden": []}),
    (GymSettings("Taxi-v4"), {}),
    (tiny("Aim", space="box"), {}),
    (tiny("Aim", space="discrete"), {"critic": "shared"}),
    (GymSettings("CartPole-v1"), {"layer_norm": True, "activation": "gelu"}),
]
OTHERS = [
    (GymSettings("CartPole-v1"), {"hidden": [512, 512]}),
    (tiny("Mixed"), {"recurrent": "gru", "conv": [[8, 4, 2]]}),
    (ChaosSettings(), {}),
]


def policy_for(settings, options):
    """Far from how a new one starts, which is the same everywhere."""
    torch.manual_seed(0)
    policy = fresh_policy(settings, **options)
    for name, tensor in policy.state_dict().items():
        if name.endswith(("weight", "bias", "shift")):
            tensor.add_(torch.randn_like(tensor) / 4)
        elif name.endswith("scale"):
            tensor.mul_(3)
    return policy


def rollout(settings, policy, steps, deterministic, by_torchrl=False, correlation=0.0):
    env = make_env(settings, range(4))
    env.use_global_state(central=False)
    actor = Actor(policy, env, 0, deterministic)
    actor.noise_correlation = correlation
    if not by_torchrl:
        return DirectCollector(env, actor, steps).next(), actor
    module = LoggedActor(actor, env)
    options = {"use_buffers": False, "auto_register_policy_transforms": False}
    return Collector(env, module, frames_per_batch=4 * steps, **options).next(), actor


@pytest.mark.parametrize(("settings", "options"), SMALL + OTHERS)
def test_a_rollout_is_what_torchrls_collector_gives(settings, options):
    policy = policy_for(settings, options)
    ours, actor = rollout(settings, policy, 12, True)
    theirs, _ = rollout(settings, policy, 12, True, by_torchrl=True)
    torch.testing.assert_close(ours.to_dict(), theirs.to_dict(), atol=2e-4, rtol=1e-4)
    assert ours.names == theirs.names
    assert bool(actor.numpy_forms()) == ((settings, options) in SMALL)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("env_id", "network"),
    [("Pendulum-v1", SoftActorCritic), ("Acrobot-v1", QNetwork), ("Taxi-v4", QNetwork)],
)
def test_numpy_acts_as_an_off_policy_network_does(env_id, network, deterministic, monkeypatch):
    settings = GymSettings(env_id, max_episode_steps=5)
    options = PolicySettings(hidden=[8, 8], layer_norm=True, activation="gelu")
    policy = Policy(make_env(settings, [0]).env_spec, options, network=network)
    for name, tensor in policy.state_dict().items():
        if name.endswith(("weight", "bias")):
            tensor.add_(torch.randn_like(tensor) / 4)
        elif name.endswith("epsilon"):
            tensor.fill_(0.5)
    ours, actor = rollout(settings, policy, 12, deterministic)
    assert actor.numpy_forms()
    monkeypatch.setattr("voltrl.policies.numpy_acting._MOST_WORK", 0)
    theirs, _ = rollout(settings, policy, 12, deterministic)
    torch.testing.assert_close(ours.to_dict(), theirs.to_dict(), atol=2e-4, rtol=1e-3)


def test_actions_are_drawn_as_often_as_the_policy_says():
    settings = tiny("Aim", space="discrete")
    policy = fresh_policy(settings)
    head, chances = policy.groups[0].action_head.linear, torch.tensor([0.1, 0.3, 0.6])
    head.weight.data.zero_(), head.bias.data.copy_(chances.log())
    steps = rollout(settings, policy, 1000, False)[0]["agents"]
    raw = steps["raw_action"].flatten()
    torch.testing.assert_close(raw.bincount() / 4000, chances, atol=0.02, rtol=0)
    torch.testing.assert_close(steps["log_prob"].flatten(), chances.log()[raw])


@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize("correlation", [0, 0.8])
def test_correlated_noise_keeps_its_spread(layer_norm, correlation):
    settings = GymSettings("Pendulum-v1")
    policy = fresh_policy(settings, initial_std=0.5, layer_norm=layer_norm)
    policy.groups[0].action_head.linear.weight.data.zero_()
    steps, _ = rollout(settings, policy, 800, False, correlation=correlation)
    noise = steps["agents", "raw_action"].view(4, 800).numpy()
    assert noise.std() == pytest.approx(0.5, abs=0.04)
    found = np.corrcoef(noise[:, 1:].ravel(), noise[:, :-1].ravel())[0, 1]
    assert found == pytest.approx(correlation, abs=0.05)
    expected = torch.distributions.Normal(0, 0.5).log_prob(torch.from_numpy(noise))
    torch.testing.assert_close(steps["agents", "log_prob"].view(4, 800), expected)


def test_the_correlation_falls_to_zero_and_stays_there():
    assert [NoiseCorrelation(0.8, 4).after(n) for n in (0, 2, 4, 9)] == [0.8, 0.4, 0, 0]


@pytest.mark.parametrize("steps", [1, 5, 60])
def test_returns_are_summed_across_rollouts(steps):
    env = tiny("Counter")
    source = RolloutCollector(env, range(4), steps, fresh_policy(env))
    episodes = torch.cat([source.collect(0).episodes for _ in range(60 // steps)])
    length = episodes["length"]
    assert length.max() > 5
    assert 200 < length.sum() <= 240
    assert torch.equal(episodes["return"], length * (length + 1) / 2)


def test_the_return_is_averaged_over_the_agents_of_all_groups():
    episodes = (
        RolloutCollector(RelaySettings(), range(16), 6, fresh_policy(RelaySettings()))
        .collect(0)
        .episodes
    )
    assert len(episodes) == 32
    expected = (episodes["return/caller"] + 2 * episodes["return/answerers"]) / 3
    torch.testing.assert_close(episodes["return"], expected)
    assert torch.equal(episodes["all_right"] == 1, episodes["return"] == 1)
    assert 0 < episodes["all_right"].sum() < 32


def draws_after(state):
    generator = torch.Generator().manual_seed(0)
    restore_generator(generator, state)
    return torch.rand(4, generator=generator).tolist()


def test_a_state_of_the_same_kind_goes_on_exactly():
    source = torch.Generator().manual_seed(7)
    torch.rand(3, generator=source)
    assert draws_after(source.get_state()) == torch.rand(4, generator=source).tolist()


def test_the_state_of_another_kind_of_device_seeds_a_stream_of_its_own():
    # CUDA's is a seed and an offset, of eight bytes each.
    early, late = (torch.tensor([0, offset]).view(torch.uint8) for offset in (4, 8))
    assert draws_after(early) == draws_after(early) != draws_after(late)
