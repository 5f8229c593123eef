from pathlib import Path

import numpy as np
import pytest
import torch
from harness import fresh_policy, parity_failures, shared_file
from hypothesis import given, settings, strategies as st
from tiny_rice import lowest_allowed, small, step

from voltrl.collectors.rollouts import RolloutCollector
from voltrl.learning.batch import TrainBatch
from voltrl.settings import RiceSettings, SetupError
from voltrl.tasks.rice.economy import Economy, anchors_of, hypervolume
from voltrl.tasks.rice.files import read_world
from voltrl.tasks.rice.world import World, synthetic_world


@pytest.mark.parametrize("name", ["off_random", "off_extreme", "on_random", "on_sparse"])
def test_it_repeats_the_competitions_episodes(capsys, name):
    trace, regions = shared_file(f"rice/ref_{name}.npz"), shared_file("rice/region_yamls")
    assert parity_failures(capsys, "rice", trace, regions) == []


def test_parity_notices_a_single_other_bid(capsys):
    trace = dict(np.load(shared_file("rice/ref_off_random.npz")))
    trace["actions"][0, 3, 31] = 9 * (trace["actions"][0, 3, 31] < 5)
    np.savez("changed.npz", **trace)
    failures = parity_failures(capsys, "rice", "changed.npz", shared_file("rice/region_yamls"))
    assert any(line.startswith("scaled_imports") for line in failures)


def test_the_anchors_are_the_published_ones():
    anchors = anchors_of(read_world(shared_file("rice/region_yamls")))
    assert anchors == pytest.approx((7.0067387, 1.2506777, 606.57275, 9673.5322), rel=1e-5)


def test_a_period_by_hand():
    own = {"productivity": 8, "capital": 1, "labor": 1000, "air_temperature": 0, "intensity": 1}
    values = synthetic_world(2, 0).values | {k: np.full(2, float(v)) for k, v in own.items()}
    economy = Economy(World(values | {"utility_curvature": np.full(2, 2.0)}, True))
    before = economy.start(1) | {"tariffs": torch.full((1, 2, 2), 0.75)}
    chosen = {
        "savings": [0.375, 0.5],
        "max_export_limit": [0.5, 0.9],
        "desired_imports": [[0.9, 0.9], [0.125, 0.9]],
    }
    state = economy.play(1, before, {name: torch.tensor([v]) for name, v in chosen.items()})
    found = {name: value[0].numpy() for name, value in state.items()}
    # Each makes 8. The second has only 4 left to export, and the first is asked for 1.
    assert found["scaled_imports"].tolist() == [[0, 4], [1, 0]]
    assert found["current_balance"].tolist() == [-15, 15]
    assert found["consumption"] == pytest.approx([(2 / 2 + 1 / 2) ** 2, (0.5 / 2) ** 2])
    assert found["reward"] == pytest.approx([1 - 1 / 3.25, 1 - 1 / 1.0625])
    assert found["capital"] == pytest.approx([0.9**5 + 15, 0.9**5 + 20])
    assert found["carbon_mass"][0] == pytest.approx(0.88 * 851 + 0.196 * 460 + 1.36388 * 18.6)


@settings(max_examples=15)
@given(st.integers(0, 9999), st.integers(2, 6), st.sampled_from([2, 10]))
def test_trade_makes_nothing_and_worlds_do_not_mix(seed, regions, levels):
    env, alone = (small(worlds, regions, world_seed=seed, levels=levels) for worlds in (3, 1))
    random = torch.Generator().manual_seed(seed)
    for _ in range(4):
        action = torch.randint(levels, (3, regions, 3 + 2 * regions), generator=random)
        env.step_envs({"agents": action})
        alone.step_envs({"agents": action[2:]})
        state = env.state
        assert all(value.isfinite().all() for value in state.values())
        spare = state["gross_output"] - state["investment"]
        assert (state["scaled_imports"].sum(1) <= spare * 1.0001).all()
        assert (state["current_balance"].sum(1).abs() < 1e-2).all()
    torch.testing.assert_close(alone.state["reward"][0], state["reward"][2], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("regions", [2, 27, 270])
def test_a_synthetic_world_has_the_real_totals(regions):
    env = small(regions=regions)
    start = env.state
    step(env)
    production = env.state["production"]
    totals = [start["labor"], start["capital"], production, start["intensity"] * production]
    assert [float(part.sum()) for part in totals] == pytest.approx([7763, 60, 85.4, 35.8], 1e-4)
    assert "synthetic" in env.env_spec.label
    assert small(regions=regions, world_seed=1).anchors != env.anchors


def test_an_accepted_offer_binds_both_and_a_refused_one_neither():
    env = small(negotiation=True)
    offers = [[[9, 9], [4, 7], [8, 8]], [[0, 0]] * 3, [[0, 0]] * 3]
    step(env, proposal=offers)
    outcome = step(env, evaluation=[[1, 0, 0], [1, 0, 0], [0, 1, 1]])
    assert not outcome["agents"]["reward"].any()
    assert lowest_allowed(env, "mitigation_rate") == [4, 7, 0]
    with pytest.raises(SetupError, match="mitigation_rate breaks the limits of Bilateral"):
        step(env, mitigation_rate=[4, 6, 0])
    step(env, mitigation_rate=[4, 7, 0])
    assert env.state["mitigation_rate"][0].tolist() == pytest.approx([0.4, 0.7, 0])


def test_a_club_binds_its_members_to_mitigate_and_to_tax_lower_clubs():
    env = small(protocol="club")
    step(env, joining=[7, 3, 0])
    assert lowest_allowed(env, "mitigation_rate") == [7, 3, 0]
    assert lowest_allowed(env, "tariffs") == [[0, 4, 7], [0, 0, 3], [0, 0, 0]]


def test_a_floor_between_levels_is_not_undercut():
    floors = torch.tensor([0.25, 0.3, 0.7, -0.2])
    assert small().protocol.at_least(floors).int().argmax(1).tolist() == [3, 3, 7, 0]


def test_heads_that_a_stage_ignores_stay_out_of_the_loss():
    env = RiceSettings(num_regions=3, negotiation=True)
    policy = fresh_policy(env)
    network = policy.groups[0]
    sequences = RolloutCollector(env, [0, 1], 3, policy).collect(0).groups["agents"]
    scores = TrainBatch("agents", sequences, network).evaluate_with_grad()
    uniform = [6 * np.log(10), 3 * np.log(2)]
    assert scores.entropy[0, :2].tolist() == pytest.approx(uniform, rel=1e-3)
    (scores.log_prob + scores.entropy)[:, 0].sum().backward()
    moved = network.action_head.linear.bias.grad.nonzero()[:, 0]
    assert moved.tolist() == list(range(90, 150))


def test_what_all_regions_see_is_stored_and_encoded_once_per_world():
    env = RiceSettings(num_regions=12)
    policy = fresh_policy(env)
    network = policy.groups[0]
    sequences = RolloutCollector(env, [0, 1], 5, policy).collect(0).groups["agents"]
    assert sequences.global_obs["shared"].shape == (2 * 6, 12**2 + 10 * 12 + 8)
    seen = sequences.observations()
    inputs = network.prepare(seen)
    assert len(inputs[1].table) == 2 * 6
    seen["shared"] = seen["shared"][seen.pop("state_index")]
    found = []
    for way in (inputs, network.prepare(seen)):
        distribution, _, value, _ = network(way)
        loss = distribution.entropy().sum() + value.sum()
        found.append(
            (distribution.log_probs, torch.autograd.grad(loss, list(network.parameters())))
        )
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


def test_it_keeps_every_tensor_on_the_device_that_it_is_moved_to():
    env = small(2)
    action = env.full_action_spec["agents", "action"].zero().to("meta")
    env.run_on(torch.device("meta"))
    outcome, view = env.step_envs({"agents": action}), env.observe()
    found = [*env.state.values(), *outcome["metrics"].values(), view["agents"]["observation"]]
    assert {tensor.device.type for tensor in (*found, env.episode_steps)} == {"meta"}


def test_hypervolume_by_hand():
    points = [(0.5, 0.8), (0.9, 0.4), (0.4, 0.7), (-0.1, 1.0), (1.0, -0.2)]
    assert hypervolume(points) == pytest.approx(0.9 * 0.4 + 0.5 * 0.4)


@pytest.mark.parametrize(
    ("method", "complaint"),
    [
        ("allowed(self, state): return {'saving': None}", "Mine limits saving. Use one of"),
        ("allowed(self, state): return {'savings': state['capital']}", r"shape \[1, 3, 10\]"),
        ("terms(self): return {'capital': ()}", "already has a capital"),
        ("stages(self): return {'savings': Choice((), 2)}", "named as an economic choice"),
        ("stages(self): return (", "Cannot run the protocol in .*mine.py, line 3"),
        (
            "stages(self): return {'vote': Choice((), 2)}\n"
            "    def negotiate(self, stage, chosen, state): return {'capital': chosen}",
            "Mine sets capital",
        ),
    ],
)
def test_a_faulty_protocol_is_refused_at_the_start(method, complaint):
    source = f"from voltrl.tasks.rice import *\nclass Mine(Protocol):\n    def {method}"
    Path("mine.py").write_text(source)
    with pytest.raises(SetupError, match=complaint):
        step(small(protocol="mine.py:Mine"))
