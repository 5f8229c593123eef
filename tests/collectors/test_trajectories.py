import pytest
import torch
from harness import fresh_policy, parallel, tiny
from hypothesis import given, settings, strategies as st
from tiny_games import Chaos, ChaosSettings, decisions_by_hand

from voltrl.collectors.rollouts import RolloutCollector, join
from voltrl.collectors.trajectories import TrajectoryBuilder
from voltrl.replay.buffer import SequenceSlicer
from voltrl.settings import RiceSettings


def decisions_packed(rollouts, slot):
    decisions = []
    for rollout in rollouts:
        rows = rollout.groups["agents"].steps[slot]
        seen = rows["observation"][:, 0].tolist()
        for at in rows["valid"].nonzero()[:, 0].tolist():
            ends = rows["terminated"][at]
            assert ends or rows["filled"][at + 1]
            successor = None if ends else seen[at + 1]
            decisions.append(
                (seen[at], bool(rows["episode_start"][at]), rows["reward"][at].item(), successor)
            )
    return decisions


@pytest.mark.slow
@settings(max_examples=20)
@given(st.integers(0, 9999), st.integers(1, 12))
def test_each_agent_gets_its_own_decisions_wherever_rollouts_are_cut(seed, steps):
    policy = fresh_policy(ChaosSettings(), recurrent="gru", hidden=[4], memory_size=2)
    source = RolloutCollector(ChaosSettings(), [seed, 0], steps, policy)
    rollouts = [source.collect(version) for version in range(36 // steps)]
    for slot in range(6):
        assert decisions_packed(rollouts, slot) == decisions_by_hand(Chaos.diary, *divmod(slot, 3))
    for rollout in rollouts:
        seen = rollout.groups["agents"].observations()
        assert torch.equal(seen["shared"][seen["state_index"]], seen["observation"] // 10 * 10)


@pytest.mark.slow
@settings(max_examples=20)
@given(st.integers(0, 9999), st.integers(1, 12), st.integers(1, 4))
def test_sequences_for_replay_are_in_order_and_end_on_the_true_next_state(seed, steps, length):
    policy = fresh_policy(ChaosSettings(), recurrent="gru", hidden=[4], memory_size=2)
    source, cutter = (
        RolloutCollector(ChaosSettings(), [seed, 0], steps, policy),
        SequenceSlicer(length),
    )
    found = []
    for version in range(36 // steps):
        rollout = source.collect(version)
        cut = rollout.groups["agents"] = cutter(rollout.groups["agents"])
        found += [decisions_packed([rollout], number) for number in range(len(cut.steps))]
        seen = cut.observations()
        assert torch.equal(seen["shared"], seen["observation"] // 10 * 10)
    expected = []
    for slot in range(6):
        env, agent = divmod(slot, 3)
        last_seen = {
            step["after"]["observation"][env, agent].item()
            for step in Chaos.diary
            if step["truncated"][env, agent]
        }
        sequence = []
        for decision in decisions_by_hand(Chaos.diary, env, agent):
            sequence.append(decision)
            if decision[3] in {None, *last_seen} or len(sequence) == length:
                expected.append(sequence)
                sequence = []
    assert sorted(found) == sorted(expected)


def test_joined_rollouts_keep_their_decisions_and_their_shared_observations():
    policy = fresh_policy(ChaosSettings(), recurrent="gru")
    parts = [
        RolloutCollector(ChaosSettings(), [seed], steps, policy).collect(0)
        for seed, steps in [(1, 3), (2, 20)]
    ]
    joined = join(parts)
    assert joined.env_steps == 23
    for slot in range(6):
        assert decisions_packed([joined], slot) == decisions_packed([parts[slot // 3]], slot % 3)
    seen = joined.groups["agents"].observations()
    assert torch.equal(seen["shared"][seen["state_index"]], seen["observation"] // 10 * 10)
    assert len(joined.groups["agents"].global_obs) < joined.groups["agents"].steps["filled"].sum()


def test_a_decision_that_waits_keeps_the_version_that_made_it():
    source = RolloutCollector(ChaosSettings(), [3, 4], 1, fresh_policy(ChaosSettings()))
    made_at = {}
    for version in range(30):
        rows = source.collect(version).groups["agents"].steps
        made_at |= dict.fromkeys(
            Chaos.diary[-1]["before"]["observation"].flatten().tolist(), version
        )
        for row in rows[rows["valid"]]:
            assert row["version"] == made_at[row["observation"].item()]


@pytest.mark.parametrize("steps", [1, 7])
def test_no_transition_crosses_a_reset(steps):
    env = tiny("Counter")
    source = RolloutCollector(env, range(8), steps, fresh_policy(env))
    for _ in range(10):
        rows = source.collect(0).groups["agents"].steps
        assert rows["valid"].sum() == 8 * steps
        seen = rows["observation"]
        slot, at = (rows["valid"] & ~rows["terminated"]).nonzero(as_tuple=True)
        assert (seen[slot, at + 1] - seen[slot, at] == torch.tensor([0, 1])).all()
        assert torch.equal(rows["reward"][rows["valid"]], seen[rows["valid"]][:, 1] + 1)


EVERYONE_ACTS = {
    "one agent": (tiny("Recall", 3), {"recurrent": "gru"}),
    "time limits": (tiny("Counter", 2), {}),
    "nested and masked": (tiny("Mixed", 2), {}),
    "parallel, with a state": (parallel("Secret", 2), {"critic": "central", "recurrent": "lstm"}),
    "shared": (RiceSettings(num_envs=2, num_regions=3, max_episode_steps=6), {}),
}


@pytest.mark.parametrize("name", EVERYONE_ACTS)
def test_a_reshape_gives_what_the_general_way_does(name):
    env, options = EVERYONE_ACTS[name]
    reshaped = 0
    for length in (1, 2, 3):
        source = RolloutCollector(env, range(env.num_envs), length, fresh_policy(env, **options))
        quick, general = (TrajectoryBuilder(source.env.env_spec, "agents") for _ in range(2))
        general._everyone_acts = lambda *_: False
        for version in range(12):
            steps = source.rollout()
            reshaped += quick._everyone_acts(steps["agents"], steps["next", "agents"])
            found, wanted = (with_globals(build(steps, version)) for build in (quick, general))
            assert torch.equal(found["filled"], wanted["filled"])
            torch.testing.assert_close(*(x[x["filled"]].to_dict() for x in (found, wanted)))
            assert not found[~found["filled"]]["valid"].any()
    assert reshaped > 12


def with_globals(trajectories):
    steps, table = trajectories.steps, trajectories.global_obs
    return steps if table is None else steps.update(table[steps.pop("state_index")])


def test_padding_does_not_show_what_follows_a_termination():
    env = tiny("Counter", 8)
    source = RolloutCollector(env, range(8), 1, fresh_policy(env))
    build, padded = TrajectoryBuilder(source.env.env_spec, "agents"), 0
    for _ in range(10):
        steps = source.rollout()
        after = steps["next", "agents"]
        after["observation"][after["terminated"]] = torch.nan
        found = build(steps, 0).steps
        assert found["observation"].isfinite().all()
        padded += (~found["filled"]).sum()
    assert padded
