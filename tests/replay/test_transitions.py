import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit
from harness import fresh_policy, parallel
from hypothesis import given, strategies as st
from tensordict import TensorDict
from tiny_envs import Alternating
from tiny_games import Chaos, ChaosSettings, decisions_by_hand

from voltrl import AgentGroup, Trajectories, TransitionBuffer
from voltrl.collectors.rollouts import RolloutCollector
from voltrl.envs.detecting import as_env_settings
from voltrl.objectives.advantages import n_step_target
from voltrl.replay.ring import Ring, unpack
from voltrl.settings import AtariSettings, GymSettings, TransitionSettings

LONE = AgentGroup(Box(-np.inf, np.inf, (1,)), Discrete(2))
GOES_ON, NEW = torch.tensor([False]), torch.tensor([True])


def buffer_for(group=LONE, **settings):
    return TransitionBuffer(TransitionSettings(**{"warmup": 1, **settings}), group, seed=0)


def line(first, count, ending=None):
    """One agent's decisions, which show `first` and up and are paid 1, and the step after them."""
    shown = torch.arange(first, first + count + 1.0)[None]
    valid, last = shown < first + count, shown == first + count - 1
    steps = {
        "observation": shown[..., None],
        "reward": valid.float(),
        "valid": valid,
        "filled": valid | (ending != "terminated"),
        **{name: last & (ending == name) for name in ("terminated", "truncated")},
    }
    return Trajectories(TensorDict(steps, shown.shape))


def drawn(buffer, n_step):
    """For each decision's observation: its rewards, and what it bootstraps from, if anything."""
    sample = buffer.sample(n_step)
    now, later = sample.steps["observation"][:, 0].view(2, -1).tolist()
    return {
        shown: (sample.reward[row][sample.valid[row]].tolist(), None if ended else later[row])
        for row, (shown, ended) in enumerate(zip(now, sample.terminated, strict=True))
    }


def fill(buffer, env, steps, rollouts, seeds=(0, 1)):
    collector = RolloutCollector(env, seeds, steps, fresh_policy(env, conv=[[1, 8, 8]]))
    collected = [collector.collect(0) for _ in range(rollouts)]
    collector.close()
    for rollout in collected:
        buffer.add(rollout.groups["agents"], rollout.restarted)
    return collected


def restored(buffer, share=None):
    copy = TransitionBuffer(buffer.settings, buffer.group, seed=1)
    copy.load_state_dict(buffer.state_dict(), buffer.parts(), share)
    return copy


@pytest.mark.parametrize(
    ("ending", "targets"),
    [("terminated", [14.25, 1.75, 1.5, 1]), ("truncated", [14.25, 14.25, 26.5, 51])],
)
def test_three_step_targets_stop_at_a_termination_and_bootstrap_at_a_time_limit(ending, targets):
    buffer = buffer_for()
    buffer.add(line(0, 4, ending), NEW)
    buffer.add(line(10, 3), GOES_ON)
    sample = buffer.sample(3)
    found = n_step_target(
        sample.reward, sample.valid, sample.terminated, torch.full([128], 100.0), gamma=0.5
    )
    by_step = dict(zip(sample.steps["observation"][:128, 0].tolist(), found.tolist(), strict=True))
    assert [by_step[step] for step in range(4)] == targets


@pytest.mark.slow
@given(st.integers(0, 10**6), st.integers(1, 7), st.integers(1, 5), st.sampled_from([0, 0.5]))
def test_transitions_follow_each_agents_own_decisions_across_rollouts(seed, steps, n_step, alpha):
    buffer = buffer_for(AgentGroup(LONE.observation, Discrete(2), 3), batch_size=1500, alpha=alpha)
    fill(buffer, ChaosSettings(), steps, math.ceil(20 / steps), seeds=[seed, seed + 1])
    known = {}
    for env, agent in np.ndindex(2, 3):
        known |= {x[0]: x[2:] for x in decisions_by_hand(Chaos.diary, env, agent)}
    found = drawn(buffer, n_step)
    # Each agent's newest decision may still wait for the next rollout.
    assert found.keys() <= known.keys() and len(found) == len(buffer) >= len(known) - 6
    for first, transition in found.items():
        rewards, at = [], first
        while len(rewards) < n_step and at in found:
            reward, at = known[at]
            rewards.append(reward)
        assert transition == (rewards, at)


def test_each_agent_keeps_the_shared_observation_of_its_own_step():
    buffer = buffer_for(AgentGroup(LONE.observation, Discrete(2), 3))
    fill(buffer, ChaosSettings(), 3, 5)
    steps = buffer.sample(2).steps
    assert torch.equal(steps["observation"][:, 0], steps["shared"][:, 0] + steps["agent"])


def test_a_new_worker_does_not_continue_the_lost_ones_episode():
    buffer = buffer_for()
    buffer.add(line(0, 3), NEW)
    buffer.add(line(50, 2), NEW)
    assert drawn(buffer, 3) == {0: ([1, 1], 2), 1: ([1], 2), 50: ([1], 51)}


def test_the_oldest_go_first_and_leave_no_link_behind():
    buffer = buffer_for(capacity=4)
    for first, count in [(0, 3), (3, 3), (6, 9)]:
        buffer.add(line(first, count), GOES_ON)
        newest = first + count - 1
        wanted = {n: ([1] * (newest - n), newest) for n in range(max(0, newest - 3), newest)}
        assert drawn(buffer, 5) == wanted and len(buffer) == len(wanted)


def vector_of(mode):
    return lambda: SyncVectorEnv([lambda: TimeLimit(Alternating(), 5)] * 2, autoreset_mode=mode)


@pytest.mark.parametrize("steps", [5, 7])
@pytest.mark.parametrize(
    "env",
    [
        GymSettings("tiny_envs:Alternating-v0", 2, max_episode_steps=5),
        lambda: TimeLimit(Alternating(), 5),
        *map(vector_of, AutoresetMode),
        parallel("Alternating", 2),
    ],
)
def test_the_last_step_before_a_time_limit_has_its_own_mask(env, steps):
    buffer = buffer_for()
    fill(buffer, as_env_settings(env), steps, 3)
    shown = buffer.sample(1).steps
    assert 5 in shown["observation"]
    assert torch.equal(shown["action_mask"], shown["observation"] % 2 == torch.arange(2))


def test_draws_and_weights_follow_the_priorities():
    buffer = buffer_for(batch_size=20_000, alpha=0.5, beta=1, min_priority=1)
    buffer.add(line(0, 3, "terminated"), NEW)
    buffer.update_priority(torch.arange(3), torch.tensor([0.0, 3, 8]))
    # A new one gets the highest so far.
    buffer.add(line(3, 1, "terminated"), GOES_ON)
    sample = buffer.sample(1)
    shares = sample.indices[:, 0].bincount() / 20_000
    assert shares.tolist() == pytest.approx([1 / 9, 2 / 9, 3 / 9, 3 / 9], abs=0.01)
    torch.testing.assert_close(sample.weights, 1 / torch.tensor([1, 2, 3, 3])[sample.indices[:, 0]])


def test_transitions_that_were_never_rated_are_drawn_before_those_with_small_errors():
    buffer = buffer_for(batch_size=2000, alpha=1)
    buffer.add(line(0, 2, "terminated"), NEW)
    buffer.update_priority(torch.tensor([0]), torch.tensor([0.01]))
    assert buffer.sample(1).indices[:, 0].float().mean() > 0.95


def test_a_stack_with_its_frames_last_is_stored_once_too():
    film, ring = torch.randint(256, (30, 30, 259), dtype=torch.uint8), Ring(256, share_frames=True)
    ring.extend(TensorDict(x=film.unfold(2, 4, 1).permute(2, 0, 1, 3), batch_size=256))
    assert torch.equal(ring.get(np.array([7]))["x"][0], film[..., 7:11])
    assert ring.frame_bytes == 512 * 900


def test_recency_favours_the_newest_also_once_the_ring_has_turned():
    buffer = buffer_for(capacity=4, batch_size=20_000, recency=1)
    buffer.add(line(0, 6, "terminated"), NEW)
    shares = buffer.sample(1).steps["observation"][:20_000, 0].long().bincount() / 20_000
    assert shares.tolist() == pytest.approx([0, 0, 0.1, 0.2, 0.3, 0.4], abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("on_disk", [False, True])
def test_each_frame_of_a_game_is_stored_once_and_comes_back_in_its_stacks(on_disk, tmp_path):
    env = AtariSettings("pong", max_episode_steps=90)
    buffer = buffer_for(capacity=1024, memmap_dir=str(tmp_path) if on_disk else None)
    rollouts = fill(buffer, env, 64, 4)
    given = torch.cat(
        [x.groups["agents"].steps[x.groups["agents"].steps["valid"]] for x in rollouts]
    )
    stored = buffer.storage.ring.get(np.arange(buffer.storage.ring.added))
    assert torch.equal(stored["observation"][stored["valid"]], given["observation"])
    assert buffer.storage.ring.frame_bytes <= 2 * 256 * 84 * 84
    assert isinstance(buffer.storage.ring.columns["reward",].base, np.memmap) == on_disk
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
@given(
    st.integers(0, 10**6), st.sampled_from([(3, 20, 20), (40, 40, 3), (20, 20, 4), (2, 600), (5,)])
)
def test_any_arrays_come_back_as_they_were_while_old_blocks_are_freed(seed, shape):
    random, ring, rows = np.random.default_rng(seed), Ring(100, share_frames=True), []
    # One that never changes, among ones that repeat now and then.
    kinds = torch.from_numpy(random.integers(0, 256, (400, *shape), np.uint8))
    for _ in range(60):
        rows.extend(kinds[[0, *random.integers(0, 400, random.integers(1, 60))]])
        ring.extend(
            TensorDict(x=torch.stack(rows[ring.added :]), batch_size=len(rows) - ring.added)
        )
    live = range(ring.oldest, ring.added)
    wanted = torch.stack(rows[-100:])
    assert torch.equal(ring.get(np.array(live) % 100)["x"], wanted)
    assert torch.equal(unpack(ring.pack(live), slice(None))["x"], wanted)
    assert ring.frame_bytes <= (100 + 5 * 256) * math.prod(shape)


@pytest.mark.parametrize("alpha", [0, 0.7])
def test_a_restored_buffer_goes_on_as_the_first_does(alpha):
    buffer = buffer_for(capacity=10, alpha=alpha)
    for first in range(0, 24, 4):
        buffer.add(line(first, 4), GOES_ON)
        buffer.update_priority(buffer.sample(1).indices[:3, 0], torch.tensor([5.0, 1, 2]))
        buffer.parts()
    copy = restored(buffer)
    for each in (buffer, copy):
        each.add(line(24, 2, "truncated"), GOES_ON)
    assert len(copy) == len(buffer) == 9
    # A restored buffer may number its items in another order.
    ours, theirs = (each.sample(3)._replace(indices=None) for each in (buffer, copy))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_only_new_rows_make_new_parts_and_overwritten_parts_go():
    buffer, listed = buffer_for(capacity=10), []
    for first in range(0, 16, 4):
        buffer.add(line(first, 4), GOES_ON)
        listed.append(buffer.parts())
    assert [len(parts) for parts in listed] == [1, 2, 3, 3]
    assert [*listed[3]][:2] == [*listed[2]][1:]
    newest = unpack([*listed[3].values()][-1](), slice(None))
    assert newest["observation"][:, 0].tolist() == [12, 13, 14, 15]


def test_shares_for_more_ranks_hold_every_transition_once():
    buffer = buffer_for(AgentGroup(LONE.observation, Discrete(2), 3), batch_size=1500)
    fill(buffer, ChaosSettings(), 4, 5)
    shares = [drawn(restored(buffer, slice(rank, None, 2)), 3) for rank in range(2)]
    assert shares[0] | shares[1] == drawn(buffer, 3)
    assert sum(map(len, shares)) == len(buffer)


def test_batches_drawn_together_are_those_drawn_one_by_one():
    one, other = (buffer_for(batch_size=5, recency=1.0) for _ in range(2))
    for buffer in (one, other):
        buffer.add(line(0, 7, "terminated"), NEW)
        buffer.add(line(10, 9, "truncated"), NEW)
    apart, together = [one.sample(3) for _ in range(4)], other.sample_batches(3, 4)
    for name in ("steps", "reward", "valid", "terminated", "indices", "weights"):
        assert (torch.cat([getattr(x, name) for x in apart]) == getattr(together, name)).all()
    assert other.batches_at_once(3) > 1 == buffer_for(alpha=0.5).batches_at_once(3)
