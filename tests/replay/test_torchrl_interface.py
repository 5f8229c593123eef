"""voltrl's own buffers, as a TorchRL user who takes one out of a DataModule finds them."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from harness import tiny
from hypothesis import given, strategies as st
from lightning.pytorch.callbacks import LambdaCallback
from replay.buffer_runs import assert_climbs_the_ladder, data_for, learn
from tensordict import TensorDict
from tiny_games import RelaySettings
from torchrl.data import TensorDictReplayBuffer
from torchrl.envs import RewardScaling

import voltrl
from voltrl.settings import SetupError, TransitionSettings


def own_buffer(**settings):
    group = voltrl.AgentGroup(Box(-np.inf, np.inf, (1,)), Discrete(2))
    return voltrl.TransitionBuffer(TransitionSettings(warmup=1, **settings), group, seed=0)


def transitions(seen, terminated=None):
    """Each pays what it saw, and leads to 1 more."""
    seen = torch.tensor(seen).float()[:, None]
    ends = seen < 0 if terminated is None else torch.tensor(terminated)[:, None]
    after = {"observation": seen + 1, "reward": seen, "terminated": ends}
    return TensorDict(
        {"observation": seen, "action": seen[:, 0].long() % 2, "next": after}, len(seen)
    )


def appending(transform, **options):
    def append(trainer, model, stage):
        trainer.datamodule.replay_buffer.append_transform(transform, **options)

    return [LambdaCallback(setup=append)]


@pytest.mark.parametrize("kind", ["DQN", "SAC"])
def test_transitions_have_torchrls_keys_and_true_values(kind):
    data = data_for(kind, tiny("Ladder", continuous=kind == "SAC"), {"capacity": 200})
    assert data.replay_buffer is None
    learn(kind, data, 320)
    buffer = data.replay_buffer
    assert isinstance(buffer, TensorDictReplayBuffer) and len(buffer[:]) == len(buffer) > 150
    with pytest.warns(UserWarning, match="conflicting batch_sizes"):
        large = buffer.sample(500)
    for steps, size in [(buffer.sample(), 128), (next(iter(buffer)), 128), (large, 500)]:
        assert steps.shape == (size,)
        assert_climbs_the_ladder(steps)
    assert_climbs_the_ladder(buffer[:])
    assert (buffer[large["index"]] == large.exclude("index", "priority_weight")).all()
    assert (buffer[-1] == buffer[len(buffer) - 1]).all()
    with pytest.raises(IndexError):
        buffer[len(buffer)]


def test_sequences_have_torchrls_keys_and_a_mask():
    data = data_for("A2CPER", tiny("Ladder"))
    learn("A2CPER", data, 192)
    buffer = data.replay_buffer
    assert isinstance(buffer, TensorDictReplayBuffer) and buffer.sample().shape == (32, 4)
    stored = buffer[:]
    assert_climbs_the_ladder(stored[stored["collector", "mask"]])
    again, mask = buffer[buffer.extend(stored.clone())], stored["collector", "mask"]
    assert torch.equal(again["collector", "mask"], mask) and (again[mask] == stored[mask]).all()
    with pytest.raises(SetupError, match=r"Give \[sequences, steps\]"):
        buffer.extend(transitions([1]))
    with pytest.raises(SetupError, match="goes on after its episode"):
        buffer.extend(stored.exclude("collector"))


def test_several_groups_have_a_dict_of_buffers():
    data = data_for("DQN", RelaySettings(num_envs=8))
    learn("DQN", data, 64)
    assert data.replay_buffer.keys() == data.env_spec.groups.keys()
    assert all(len(buffer.sample()) == 128 for buffer in data.replay_buffer.values())


def test_transitions_that_follow_on_are_linked_for_targets_of_several_steps():
    buffer = own_buffer()
    given = transitions([0, 1, 2, 3, 4, 7], [False, False, True, False, False, False])
    index = buffer.replay_buffer.extend(given.clone())
    assert (buffer.replay_buffer[index].select(*given.keys(True, True)) == given).all()
    sample = buffer.sample(3)
    seen = sample.steps["observation"][:128, 0].tolist()
    sums = dict(zip(seen, sample.reward.sum(1).tolist(), strict=True))
    assert sums == {0: 3, 1: 3, 2: 2, 3: 7, 4: 4, 7: 7}


@given(st.lists(st.lists(st.sampled_from("ctj"), min_size=1, max_size=12), min_size=1, max_size=6))
def test_the_indices_have_no_gaps_while_the_ring_turns(batches):
    buffer, rows, seen = own_buffer(capacity=9).replay_buffer, [], 0
    for batch in batches:
        shown = []
        # Each step continues, terminates or jumps. A last observation takes a row of its own.
        for kind in [*batch[:-1], "t" if batch[-1] == "t" else "j"]:
            shown.append(seen)
            rows += [seen, *[None] * (kind == "j")]
            seen += 5 if kind == "j" else 1
        buffer.extend(transitions(shown, [kind == "t" for kind in batch]))
        stored = buffer[:]
        assert sorted(stored["observation"][:, 0].tolist()) == [
            x for x in rows[-9:] if x is not None
        ]
        assert torch.equal(stored["next", "observation"], stored["observation"] + 1)


def test_priorities_are_updated_in_both_of_torchrls_ways():
    buffer = own_buffer(alpha=1, min_priority=1, batch_size=4000).replay_buffer
    index = buffer.extend(transitions([0, 10, 20]))
    buffer.update_priority(index[1], 2)
    buffer.update_tensordict_priority(TensorDict(index=index[2:], td_error=[[5.0]], batch_size=1))
    shares = (buffer.sample()["observation"][:, 0] // 10).long().bincount() / 4000
    assert shares.tolist() == pytest.approx([0.1, 0.3, 0.6], abs=0.03)


def test_it_is_copied_dumped_and_emptied_as_torchrls_are(tmp_path):
    buffer, loaded, restored = (own_buffer(alpha=1, capacity=8).replay_buffer for _ in range(3))
    index = buffer.extend(transitions(range(12), [n % 3 == 2 for n in range(12)]))
    buffer.update_priority(index[-1], 9)
    buffer.dumps(tmp_path / "buffer")
    loaded.loads(tmp_path / "buffer")
    restored.load_state_dict(buffer.state_dict())
    first, *others = (
        x.sample().exclude("index") for x in [buffer, deepcopy(buffer), loaded, restored]
    )
    assert all((first == other).all() for other in others)
    buffer.empty()
    buffer.add(transitions([40])[0])
    assert len(buffer) == 1 and buffer.sample()["observation"].unique().tolist() == [40]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (
            transitions([1]).exclude(("next", "terminated")),
            r"need the entry \('next', 'terminated'\)",
        ),
        (transitions([1]).set("observation", torch.zeros(1, 3)), r"shape \(3,\) under observation"),
        (transitions([1]).set("action", torch.tensor([0.5])), "under action"),
        (transitions([1, 2]).view(1, 2), "Flatten them"),
    ],
)
def test_steps_that_do_not_fit_are_refused(given, words):
    with pytest.raises(SetupError, match=words):
        own_buffer().replay_buffer.extend(given)


def test_a_transform_that_ends_an_episode_cuts_the_target_short():
    buffer = own_buffer()
    buffer.replay_buffer.extend(transitions(range(4)))
    buffer.replay_buffer.append_transform(
        lambda steps: steps.set(("next", "terminated"), steps["observation"] == 1)
    )
    sample = buffer.sample(3)
    found = zip(sample.reward.sum(1).tolist(), sample.terminated.tolist(), strict=True)
    found = dict(zip(sample.steps["observation"][:128, 0].tolist(), found, strict=True))
    assert found == {0: (1, True), 1: (1, True), 2: (5, False), 3: (3, False)}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["DQN", "SAC", "A2CPER"])
def test_a_transform_that_changes_nothing_changes_no_weight(kind):
    env = tiny("Ladder", continuous=kind != "DQN")
    ways = [(), appending(lambda steps: steps)]
    plain, transformed = (learn(kind, data_for(kind, env), 192, callbacks=way) for way in ways)
    torch.testing.assert_close(plain.state_dict(), transformed.state_dict(), rtol=0, atol=0)


class Bonus(voltrl.Extension):
    def reward(self, group, batch):
        return torch.ones_like(batch.steps["reward"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "invert", "algo", "value"),
    [
        ("DQN", False, {"tau": 0.5}, 6),
        ("DQN", True, {"tau": 0.5}, 6),
        ("DQN", False, {"tau": 0.5, "extensions": [Bonus()]}, 8),
        ("A2CPER", False, {}, 6),
    ],
)
def test_a_transformed_reward_counts_at_every_step_of_a_target(kind, invert, algo, value):
    env = tiny("Constant", continuous=False)
    env.max_episode_steps = 5
    data = data_for(kind, env, {"batch_size": 8, **({"ratio": 8} if kind == "A2CPER" else {})})
    tripling = appending(RewardScaling(0, 3, in_keys=[("next", "reward")]), invert=invert)
    model = learn(kind, data, 768, None, tripling, gamma=0.5, lr=0.05, lr_schedule="linear", **algo)
    assert model.policy.value(np.ones(1)) == pytest.approx(value, abs=0.15)


def test_a_buffer_taken_out_before_fitting_gets_the_algorithms_own_settings():
    data = voltrl.TransitionDataModule(tiny("Ladder", continuous=True), workers=0)
    data.setup("fit")
    buffer = data.replay_buffer
    learn("SAC", data, 1)
    assert data.replay_buffer is buffer and len(buffer) and buffer.sampler.settings.recency == 1


class Relabels(voltrl.TransitionBuffer):
    def sample(self, n_step):
        sample = super().sample(n_step)
        return sample._replace(reward=torch.full_like(sample.reward, -7))


def test_an_extension_sees_the_rewards_that_a_subclass_has_relabelled():
    seen = []

    class Watch(voltrl.Extension):
        def reward(self, group, batch):
            seen.extend(batch.steps["reward"][batch.valid].tolist())
            return torch.zeros_like(batch.steps["reward"])

    data = data_for("DQN", tiny("Ladder"), {"buffer": f"{__name__}.Relabels"})
    learn("DQN", data, 64, extensions=[Watch()])
    assert set(seen) == {-7}
