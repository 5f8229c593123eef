"""Reading recorded data: where episodes end, which spaces they have, and what is refused."""

import json
from pathlib import Path

import h5py
import minari
import numpy as np
import pytest
import tiny_envs
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from harness import shared_file
from hypothesis import given, strategies as st
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

import voltrl
from voltrl.data.dataset import load_dataset
from voltrl.replay.datasets import buffer as buffers, flat
from voltrl.settings import SetupError


def counting(terminals, timeouts, **more):
    """Step n shows n and earns 10 n."""
    numbers = np.arange(len(terminals), dtype=np.float32)
    arrays = {"observations": numbers[:, None], "actions": numbers.astype(int) % 2}
    return arrays | {"rewards": 10 * numbers, "terminals": terminals, "timeouts": timeouts} | more


def windows(source, n_step=3):
    """For each transition's first observation: its rewards, and what it bootstraps from."""
    buffer = load_dataset(source, None, 8)
    found = buffer.storage.windows(np.arange(len(buffer)), n_step).steps
    return {
        float(own["observation"][0]): (
            own["reward"][own["valid"]].tolist(),
            None if (own["terminated"] & own["valid"]).any() else float(own["observation"][-1]),
        )
        for own in found
    }


def spec(observation, action, **more):
    return voltrl.EnvSpec({"agents": voltrl.AgentGroup(observation, action, **more)})


ENDINGS = ([0, 1, 0, 0, 0, 0, 0], [0, 0, 0, 0, 1, 0, 0])
WITHOUT_LAST = {0: ([0, 10], None), 1: ([10], None), 2: ([20, 30], 4), 3: ([30], 4), 5: ([50], 6)}


def test_a_time_limit_bootstraps_and_no_window_joins_two_episodes():
    assert windows(counting(*ENDINGS)) == WITHOUT_LAST
    following = np.float32([[1], [np.nan], [3], [4], [4.5], [6], [6.5]])
    assert windows(counting(*ENDINGS, next_observations=following)) == {
        **{0: ([0, 10], None), 1: ([10], None)},
        **{2: ([20, 30, 40], 4.5), 3: ([30, 40], 4.5), 4: ([40], 4.5)},
        **{5: ([50, 60], 6.5), 6: ([60], 6.5)},
    }


@given(st.lists(st.sampled_from("...tc"), min_size=2, max_size=20), st.integers(1, 200))
def test_shuffled_or_read_in_any_blocks_the_transitions_are_the_same(endings, block_bytes):
    terminals, timeouts = (np.array(endings) == kind for kind in "tc")
    following = (np.arange(len(endings)) + np.where(terminals | timeouts, 0.5, 1))[:, None]
    arrays = counting(terminals, timeouts, next_observations=following)
    expected = {
        n: ([10 * n], None if terminals[n] else following[n, 0]) for n in range(len(endings))
    }
    order = np.random.default_rng(block_bytes).permutation(len(endings))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flat, "_BYTES_PER_BLOCK", block_bytes)
        assert windows(arrays, 1) == expected
        assert windows({key: x[order] for key, x in arrays.items()}, 1) == expected


def test_a_reset_that_was_logged_as_the_next_observation_is_not_bootstrapped_from():
    following = np.arange(1.0, 8)[:, None]
    assert windows(counting(*ENDINGS, next_observations=following)) == WITHOUT_LAST


def test_a_state_that_only_ends_episodes_belongs_to_the_space():
    arrays = {"observations": [0, 1], "next_observations": [1, 5], "terminals": [0, 1]}
    assert load_dataset(arrays | {"actions": [0, 1]}, None, 8).group.observation == Discrete(6)


def test_a_policy_may_act_in_any_space_that_holds_its_data():
    seen, wide = Box(-np.inf, np.inf, (2,)), Dict(move=Discrete(3), force=Box(-1, 1, (1,)))
    narrow = spec(seen, Dict(move=Discrete(2), force=Box(0, 1, (1,))), inferred=True)
    narrow.require_compatible(spec(MultiBinary(2), wide))
    with pytest.raises(SetupError, match="with this environment given"):
        spec(seen, wide, inferred=True).require_compatible(narrow)


def test_d3rlpys_early_flag_ends_no_episode():
    arrays = counting([0, 1, 1, 0, 0], [0] * 5, episode_terminals=[0, 0, 1, 0, 1])
    assert windows(arrays) == {
        0: ([0, 10, 20], None),
        1: ([10, 20], None),
        2: ([20], None),
        3: ([30], 4),
    }


def save_h5(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


@pytest.mark.parametrize(
    ("name", "save"), [("a.npz", np.savez), ("b.npz", np.savez_compressed), ("c.H5", save_h5)]
)
def test_files_read_as_their_arrays_do(name, save, monkeypatch):
    monkeypatch.setattr(flat, "_BYTES_PER_BLOCK", 70)
    save(name, **counting(*ENDINGS))
    assert windows(name) == WITHOUT_LAST
    Path(name).write_bytes(Path(name).read_bytes()[:200])
    with pytest.raises(SetupError, match=f"dataset={name} cannot be read"):
        windows(name)


def test_a_set_that_is_large_for_the_memory_goes_to_disk(monkeypatch):
    monkeypatch.setattr(buffers, "free_memory", lambda: 100)
    monkeypatch.setattr(buffers, "user_cache_dir", lambda *_, **__: ".")
    assert windows(counting(*ENDINGS)) == WITHOUT_LAST
    column = load_dataset(counting(*ENDINGS), None, 8).storage.ring.columns["observation",]
    assert isinstance(column.base, np.memmap)


def test_a_torchrl_buffer_with_one_hot_actions():
    shown = torch.arange(4.0)[:, None]
    after = {"observation": shown + 1, "reward": 10 * shown, "terminated": shown == 1}
    steps = {"observation": shown, "action": torch.eye(3).long()[[0, 2, 1, 2]]}
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(9))
    buffer.extend(TensorDict(steps | {"next": after | {"done": shown == 1}}, 4))
    assert windows(buffer) == {0: ([0, 10], None), 1: ([10], None), 2: ([20, 30], 4), 3: ([30], 4)}
    assert load_dataset(buffer, None, 8).replay_buffer[:]["action"].tolist() == [0, 2, 1, 2]


def test_spaces_come_from_the_data():
    arrays = {"observations/cell": [0, 4], "observations/frame": np.zeros((2, 3, 3), np.uint8)}
    group = load_dataset(arrays | {"actions": [[-1.0, 3], [2.5, 5]]}, None, 8).group
    assert group.observation == Dict(cell=Discrete(5), frame=Box(0, 255, (3, 3), np.uint8))
    assert group.action == Box(np.float32([-1, 3]), np.float32([2.5, 5]))
    with pytest.raises(SetupError, match="only whole numbers, stored as floats"):
        load_dataset(arrays | {"actions": [0.0, 1.0]}, None, 8)
    masks = {"actions": [0, 1], "action_masks": [[1, 0, 1], [0, 1, 0]]}
    group = load_dataset(arrays | masks, None, 8).group
    assert (group.action, group.masked) == (Discrete(3), True)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"observations": [[0], [np.nan], [2]]}, "observations has nan at row 1"),
        ({"observations": np.zeros((3, 2))}, r"observations has float64 rows of shape \(2,\)"),
        ({"observations": np.zeros((4, 1))}, "observations has 4 rows, and actions has 3"),
        ({"observations": [[0], [1, 2], [3]]}, "observations is not one array"),
        ({"observations": {"a": [1, 2, 3]}}, "observations has several parts"),
        ({"rewards": [0, 0, 1e300]}, r"rewards has 1e\+300 at row 2"),
        ({"actions": [0, 1, 2]}, r"actions has 2 at row 2. Give only values of Discrete\(2\)"),
        ({"actions": [0, 0.5, 1]}, "actions has 0.5 at row 1"),
        ({"terminals": [0, 2, 0]}, "terminals has 2 at row 1"),
        ({"action_masks": [[1, 1], [1, 0], [1, 0]]}, "actions has 1 at row 1. Its mask forbids"),
        ({"next_observations": [[1], [np.inf], [3]]}, "next_observations has inf at row 1"),
    ],
)
def test_wrong_data_are_refused_with_the_key_and_the_row(change, said):
    env = spec(Box(-9, 9, (1,)), Discrete(2), masked="action_masks" in change)
    with pytest.raises(SetupError, match=said):
        load_dataset(counting([0] * 3, [0] * 3) | change, env, 8)


def test_continuous_actions_must_lie_within_the_environments_bounds():
    env, arrays = spec(Box(-9, 9, (1,)), Box(0, 4, (1,))), counting([0, 0, 1], [0] * 3)
    buffer = load_dataset(arrays | {"actions": [0, 3, 4.000001]}, env, 8)
    assert buffer.storage.ring.columns["raw_action",][:3, 0] == pytest.approx([-1, 0.5, 1])
    with pytest.raises(SetupError, match=r"actions has 4\.1 at row 2"):
        load_dataset(arrays | {"actions": [0, 3, 4.1]}, env, 8)


def test_terminations_alone_do_not_say_where_episodes_end():
    del (arrays := counting([0, 1, 0], [0] * 3))["timeouts"]
    with pytest.raises(SetupError, match=r"it has terminals, but no timeouts"):
        load_dataset(arrays, None, 8).require("episode ends")
    assert load_dataset(arrays, None, 8, "new/folder").episode_lengths.tolist() == [2, 1]


class Bomb:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_no_file_runs_code_or_reads_another():
    np.savez("a.npz", **counting(*ENDINGS), infos=np.array([Bomb()]))
    assert windows("a.npz") == WITHOUT_LAST
    np.savez("b.npz", **counting(*ENDINGS) | {"rewards": np.array([Bomb()] * 7)})
    with pytest.raises(SetupError, match="rewards holds object"):
        windows("b.npz")
    save_h5("c.h5", **counting(*ENDINGS) | {"rewards": h5py.ExternalLink("other.h5", "x")})
    with pytest.raises(SetupError, match="rewards points elsewhere"):
        windows("c.h5")
    metadata = voltrl.collect("random", "CartPole-v1", 1, "set") / "data" / "metadata.json"
    stored = json.loads(metadata.read_text())
    del stored["action_space"]
    metadata.write_text(json.dumps(stored))
    with pytest.raises(SetupError, match="does not store its spaces"):
        windows("set")
    assert not Path("ran").exists()


def test_an_unknown_id_is_not_downloaded(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", "sets")
    with pytest.raises(SetupError, match="run: minari download mine/pole-v0"):
        load_dataset("mine/pole-v0", None, 8)
    voltrl.collect("random", "CartPole-v1", 3, "sets/mine/pole-v0")
    assert len(load_dataset("mine/pole-v0", None, 8).episode_rows) == 3


def test_minari_opens_what_was_collected_and_the_actions_replay_to_it():
    def push_right(observation, mask):
        return 1

    dataset = minari.MinariDataset(voltrl.collect(push_right, "CartPole-v1", 11, "set") / "data")
    env = dataset.recover_environment()
    assert dataset.total_episodes == 11
    for episode in dataset.iterate_episodes():
        env.reset()
        env.unwrapped.state = episode.observations[0].astype(float)
        seen, _, terminated, *_ = zip(*map(env.step, episode.actions), strict=True)
        np.testing.assert_allclose(seen, episode.observations[1:], atol=1e-4)
        assert episode.terminations.tolist() == list(terminated)
        assert not episode.truncations.any()
    with pytest.raises(SetupError, match="set exists already"):
        voltrl.collect("random", "CartPole-v1", 1, "set")


def test_images_masks_and_nested_observations_are_kept_exactly():
    class Noise(tiny_envs.Mixed):
        observation_space = Dict(frame=Box(0, 255, (32, 32, 3), np.uint8), step=Discrete(5))

        def observe(self):
            frame = np.random.default_rng(self.t).integers(256, size=(32, 32, 3), dtype=np.uint8)
            return {"frame": frame, "step": self.t}

    steps = load_dataset(voltrl.collect("random", Noise, 3, "set"), None, 8).replay_buffer[:]
    assert steps["next", "truncated"].flatten().tolist() == [False, False, False, True] * 3
    assert steps["action_mask"].tolist() == [[True, True, False]] * 12
    for step in steps["next"]:
        made = np.random.default_rng(int(step["step"])).integers(256, size=(32, 32, 3), dtype="u1")
        assert np.array_equal(step["frame"], made)


@pytest.mark.parametrize(
    ("name", "episodes", "transitions", "terminations"),
    [
        ("pendulum_random.h5", 500, 99_000, 0),
        ("cartpole_replay.h5", 1582, 99_866 - 134, 1582 - 134),
        ("minari/D4RL/door/human-v2", 25, 6729, 0),
    ],
)
def test_real_sets(name, episodes, transitions, terminations):
    buffer = load_dataset(shared_file(f"recorded/{name}"), None, 8)
    ended = buffer.storage.ring.columns["terminated",][: buffer.storage.ring.added]
    assert (len(buffer.episode_rows), len(buffer), ended.sum()) == (
        episodes,
        transitions,
        terminations,
    )
