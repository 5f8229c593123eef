import pytest
import torch
from harness import fresh_policy, tiny
from hypothesis import given
from hypothesis import strategies as st
from tiny_games import Chaos, ChaosSettings

from voltrl.acting import sampler
from voltrl.acting.cutting import Cutter
from voltrl.acting.sampler import Sampler


def decisions_by_hand(diary, env, agent):
    """(observation, first, reward, successor or None) of each decision whose outcome is known."""
    decisions, pending, blank = [], None, True
    for step in diary:
        before, after = (
            step[when]["observation"][env, agent].item() for when in ("before", "after")
        )
        blank |= bool(step["before"]["clear_memory"][env, agent])
        if step["before"]["acts"][env, agent]:
            if pending:
                decisions.append((*pending, before))
            pending, blank = [before, blank, 0], False
        if pending:
            pending[2] += step["reward"][env, agent].item()
            if step["terminated"][env, agent] or step["truncated"][env, agent] or step["done"][env]:
                bootstraps = step["truncated"][env, agent] and not step["terminated"][env, agent]
                decisions.append((*pending, after if bootstraps else None))
                pending = None
        blank |= bool(step["done"][env])
    if pending and step["after"]["acts"][env, agent]:
        decisions.append((*pending, after))
    return decisions


def decisions_packed(rollouts, slot):
    decisions = []
    for rollout in rollouts:
        rows = rollout.groups["agents"].rows[slot]
        seen = rows["observation"][:, 0].tolist()
        for at in rows["valid"].nonzero()[:, 0].tolist():
            ends = rows["terminated"][at]
            assert ends or rows["filled"][at + 1]
            successor = None if ends else seen[at + 1]
            decisions.append(
                (seen[at], bool(rows["first"][at]), rows["reward"][at].item(), successor)
            )
    return decisions


@pytest.mark.slow
@given(st.integers(0, 9999), st.integers(1, 12))
def test_each_agent_gets_its_own_decisions_wherever_rollouts_are_cut(seed, steps):
    policy = fresh_policy(ChaosSettings(), recurrent="gru", hidden=[4], memory_size=2)
    source = Sampler(ChaosSettings(), [seed, 0], steps, policy)
    rollouts = [source.collect(version) for version in range(36 // steps)]
    for slot in range(6):
        assert decisions_packed(rollouts, slot) == decisions_by_hand(Chaos.diary, *divmod(slot, 3))
    for rollout in rollouts:
        seen = rollout.groups["agents"].seen()
        assert torch.equal(seen["shared"][seen["moment"]], seen["observation"] // 10 * 10)


@pytest.mark.slow
@given(st.integers(0, 9999), st.integers(1, 12), st.integers(1, 4))
def test_sequences_for_replay_are_in_order_and_end_on_the_true_next_state(seed, steps, length):
    policy = fresh_policy(ChaosSettings(), recurrent="gru", hidden=[4], memory_size=2)
    source, cutter = Sampler(ChaosSettings(), [seed, 0], steps, policy), Cutter(length)
    found = []
    for version in range(36 // steps):
        rollout = source.collect(version)
        cut = rollout.groups["agents"] = cutter(rollout.groups["agents"])
        found += [decisions_packed([rollout], number) for number in range(len(cut.rows))]
        seen = cut.seen()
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
        Sampler(ChaosSettings(), [seed], steps, policy).collect(0)
        for seed, steps in [(1, 3), (2, 20)]
    ]
    joined = sampler.join(parts)
    assert joined.env_steps == 23
    for slot in range(6):
        assert decisions_packed([joined], slot) == decisions_packed([parts[slot // 3]], slot % 3)
    seen = joined.groups["agents"].seen()
    assert torch.equal(seen["shared"][seen["moment"]], seen["observation"] // 10 * 10)
    assert len(joined.groups["agents"].world) < joined.groups["agents"].rows["filled"].sum()


def test_a_decision_that_waits_keeps_the_version_that_made_it():
    source = Sampler(ChaosSettings(), [3, 4], 1, fresh_policy(ChaosSettings()))
    made_at = {}
    for version in range(30):
        rows = source.collect(version).groups["agents"].rows
        made_at |= dict.fromkeys(
            Chaos.diary[-1]["before"]["observation"].flatten().tolist(), version
        )
        for row in rows[rows["valid"]]:
            assert row["version"] == made_at[row["observation"].item()]


@pytest.mark.parametrize("steps", [1, 7])
def test_no_transition_crosses_a_reset(steps):
    env = tiny("Counter")
    source = Sampler(env, range(8), steps, fresh_policy(env))
    for _ in range(10):
        rows = source.collect(0).groups["agents"].rows
        assert rows["valid"].sum() == 8 * steps
        seen = rows["observation"]
        slot, at = (rows["valid"] & ~rows["terminated"]).nonzero(as_tuple=True)
        assert (seen[slot, at + 1] - seen[slot, at] == torch.tensor([0, 1])).all()
        assert torch.equal(rows["reward"][rows["valid"]], seen[rows["valid"]][:, 1] + 1)
