"""A data set in a buffer of transitions."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from platformdirs import user_cache_dir
from tensordict import TensorDict

from voltrl.collectors.trajectories import Trajectories
from voltrl.envs.env_spec import AgentGroup, decision_bytes
from voltrl.policies.heads import make_head
from voltrl.replay.datasets.checking import checked
from voltrl.replay.datasets.recording import Block, Recording, arrays_in, map_arrays
from voltrl.replay.hindsight import Hindsight
from voltrl.replay.transitions import TransitionBuffer
from voltrl.settings import PolicySettings, SetupError, TransitionSettings
from voltrl.utils.memory import free_memory

# A data set that would take more than this share of the free memory is kept on disk.
_MOST_MEMORY = 0.25
_SURVEYED_BYTES = 2**26


class RecordedBuffer(TransitionBuffer):
    """Holds every step of a recording, each episode in successive rows.

    An episode that was cut off bootstraps from its last observation. If that was not recorded, the
    last step stands in for it, and is no transition itself.

    Args:
        recording, group: the steps, and the spaces that they must fit.
        batch_size: the transitions in a sample.
        folder: where to keep the rows on disk. By default only a large data set goes there.
    """

    def __init__(
        self, recording: Recording, group: AgentGroup, batch_size: int, folder: str | None = None
    ) -> None:
        rows = max(2, recording.steps + recording.cut_offs)
        if folder is None and rows * decision_bytes(group) > _MOST_MEMORY * free_memory():
            folder = user_cache_dir("voltrl", ensure_exists=True)
        settings = TransitionSettings(rows, warmup=1, batch_size=batch_size, memmap_dir=folder)
        super().__init__(settings, group, seed=0)
        self._folder = folder
        self._name, self.lacks = recording.name, recording.lacks
        with torch.random.fork_rng(devices=[]):
            self._head = make_head(1, group.action, PolicySettings())
        digest, starts, acted = hashlib.sha256(), [], []
        self._begins = True
        """Whether the next row is the first of an episode."""
        for block in recording.blocks():
            new, has_action = self._rows_of(checked(block, group, recording))
            self._store(new)
            if self.storage.ring.added > rows:
                raise recording.error("it has more steps than its metadata says. Correct that.")
            for _, column in arrays_in(new.steps.numpy(), ""):
                digest.update(column.tobytes())
            starts.append(new.steps["episode_start"].numpy())
            acted.append(has_action)
        if not len(self):
            raise recording.error(
                "every episode is cut off at its first step. Add next_observations."
            )
        self.digest = digest.hexdigest()[:16]
        self.episode_rows = np.flatnonzero(np.concatenate(starts))
        """Each episode's first row."""
        self.episode_lengths = np.add.reduceat(np.concatenate(acted), self.episode_rows, dtype=int)
        """How many actions each episode has."""

    def require(self, *parts: str) -> None:
        """Refuse a data set that lacks any of these parts; see `Recording.lacks`."""
        for part in (part for part in parts if part in self.lacks):
            raise SetupError(f"dataset={self._name}: {self.lacks[part]}")

    def use_hindsight(self, hindsight: Hindsight) -> None:
        ring = self.storage.ring
        reward, ended, valid = (
            ring.columns[k,][: ring.added] for k in ("reward", "terminated", "valid")
        )
        hindsight.observe(reward[valid], ended[valid])
        if ended.any():
            # The goal that a terminating step achieved is in its last observation.
            self.require("last observations")
        self.hindsight = hindsight

    def seed(self, *key: int) -> None:
        self.replay_buffer.generator.manual_seed(hash(key))

    def overview(self) -> Trajectories:
        """Transitions from all parts of the data, for statistics."""
        count = min(len(self), max(1, _SURVEYED_BYTES // decision_bytes(self.group)))
        return self.as_decisions(
            torch.linspace(0, len(self) - 1, count, dtype=torch.float64).long()
        )

    def _store(self, rows: Trajectories) -> None:
        try:
            if self._folder is not None:
                Path(self._folder).expanduser().mkdir(parents=True, exist_ok=True)
            self.storage.append(rows)
        except OSError as error:
            raise SetupError(
                f"Cannot keep the data set in {self._folder}: {error.strerror}. "
                "Name another folder as replay.memmap_dir."
            ) from error

    def _rows_of(self, block: Block) -> tuple[Trajectories, np.ndarray]:
        """The block's rows, and which of them have a recorded action."""
        cut, last = block.ends & ~block.terminated, block.last_observations
        # A last observation gets a row of its own, after the step that led to it.
        source = np.repeat(np.arange(len(cut)), 1 + cut * (last is not None))
        closing = np.append(False, source[1:] == source[:-1])
        valid = ~cut if last is None else ~closing

        def with_last(steps: np.ndarray, lasts: np.ndarray | None = None) -> np.ndarray:
            rows = steps[source]
            if lasts is not None and last is not None:
                rows[closing] = lasts[cut[block.ends]]
            return rows

        terminated = block.terminated[source]
        over = terminated | ~valid
        starts, self._begins = np.append(self._begins, over[:-1]), bool(over[-1])
        columns: dict[str, Any] = {
            "observation": map_arrays(with_last, block.observations, *[last] * (last is not None)),
            "reward": block.rewards[source],
            "terminated": terminated,
            "truncated": valid & np.append(~valid[1:] & ~starts[1:], False),
            "valid": valid,
            "episode_start": starts,
            "follows": ~starts,
            **dict.fromkeys(("slot", "agent", "version"), np.zeros(len(source), np.int64)),
        }
        if block.masks is not None:
            columns["action_mask"] = with_last(block.masks, block.last_masks)
        steps = TensorDict(map_arrays(torch.from_numpy, columns), len(source))
        actions = map_arrays(lambda x: torch.from_numpy(x[source]), block.actions)
        raw = self._head.to_raw(actions)
        steps["raw_action"] = raw.float() if raw.is_floating_point() else raw.long()
        terminal_obs = None
        if last is not None and (ended := block.terminated[block.ends]).any():
            seen = map_arrays(lambda x: torch.from_numpy(x[ended]), last)
            terminal_obs = TensorDict({"observation": seen}, int(ended.sum()))
        return Trajectories(steps, None, terminal_obs), ~closing
