"""Drawing a data set's decisions for cloning: singly, or with memory in whole episodes."""

import math

import numpy as np
import torch

from voltrl.collectors.trajectories import Trajectories
from voltrl.replay.datasets.buffer import RecordedBuffer
from voltrl.replay.storage import DECISION

# A longer episode is cut into pieces, each of which starts with an empty memory.
_LONGEST = 1000


class Episodes:
    """The episodes of a data set that `chosen` flags, for a network with this `memory_size`."""

    def __init__(self, buffer: RecordedBuffer, chosen: np.ndarray, memory_size: int) -> None:
        self._ring, self._memory_size = buffer.storage.ring, memory_size
        self._firsts, self._lengths = buffer.episode_rows[chosen], buffer.episode_lengths[chosen]
        if memory_size:
            pieces = -(-self._lengths // _LONGEST)
            offsets = (
                np.arange(pieces.sum()) - (pieces.cumsum() - pieces).repeat(pieces)
            ) * _LONGEST
            self._firsts = self._firsts.repeat(pieces) + offsets
            self._lengths = np.minimum(self._lengths.repeat(pieces) - offsets, _LONGEST)
        self._totals = self._lengths.cumsum()

    def __len__(self) -> int:
        return int(self._lengths.sum())

    def draw(self, decisions: int, random: np.random.Generator) -> Trajectories:
        """At least so many decisions, with replacement. Every decision has the same chance."""
        if not self._memory_size:
            numbers = random.integers(len(self), size=decisions)
            episodes = self._totals.searchsorted(numbers, "right")
            before = self._totals[episodes] - self._lengths[episodes]
            return self._read(self._firsts[episodes] + numbers - before, np.ones(decisions, int))
        picked, count = np.zeros(0, int), math.ceil(decisions / self._lengths.mean())
        while self._lengths[picked].sum() < decisions:
            picked = np.append(picked, random.integers(len(self._lengths), size=count))
        picked = picked[: self._lengths[picked].cumsum().searchsorted(decisions) + 1]
        return self._read(self._firsts[picked], self._lengths[picked])

    def _read(self, firsts: np.ndarray, lengths: np.ndarray) -> Trajectories:
        columns = np.arange(lengths.max())
        rows = firsts[:, None] + np.minimum(columns, lengths[:, None] - 1)
        steps = self._ring.get(rows.ravel(), DECISION).view(rows.shape)
        steps["valid"] = steps["filled"] = torch.from_numpy(columns < lengths[:, None])
        if self._memory_size:
            steps["rnn_state"] = torch.zeros(*rows.shape, self._memory_size)
        return Trajectories(steps)
