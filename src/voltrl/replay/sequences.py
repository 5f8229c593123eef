"""Stores sequences in a `WindowBuffer`, and draws them by priority."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.collectors.trajectories import Trajectories
from voltrl.envs.env_spec import AgentGroup
from voltrl.replay.buffer import ReplayBuffer, ReplaySample
from voltrl.replay.ring import Ring
from voltrl.replay.samplers import SequenceSampler
from voltrl.replay.storage import SequenceStorage, WindowBuffer
from voltrl.replay.windows import TorchRLFormat, sample_windows, take_windows
from voltrl.settings import ReplaySettings
from voltrl.utils.devices import DEVICE_KEYS, on_host


class SequenceBuffer(ReplayBuffer):
    """The default `ReplayBuffer`. Its sequences are in the TorchRL buffer `replay_buffer`."""

    def __init__(self, settings: ReplaySettings, group: AgentGroup, seed: int) -> None:
        super().__init__(settings, group, seed)
        self.format = TorchRLFormat(group)
        self.storage = SequenceStorage(
            Ring(settings.capacity), self.format, settings.sequence_length
        )
        self._sampler = SequenceSampler(settings)
        self.replay_buffer = WindowBuffer(self.storage, self._sampler, settings.batch_size, seed)
        self._no_items: TensorDict | None = None

    def __len__(self) -> int:
        return len(self.storage)

    def move_to(self, device: torch.device) -> None:
        self.storage.ring.keep_on(device, DEVICE_KEYS)

    def add(self, items: Trajectories, priorities: Tensor) -> None:
        if self._no_items is None:
            self._no_items = items.steps[:0].clone()
        if len(items.steps) and len(self.replay_buffer.transform):
            index = self.replay_buffer.extend(self.format.to_torchrl(items))
            self.update_priority(index, priorities)
        else:
            self._append(items, priorities)

    def sample(self) -> ReplaySample:
        if not len(self):
            return empty_sample(self._no_items)
        if len(self.replay_buffer.transform):
            sizes = (self.settings.batch_size, self.settings.sequence_length)
            return trimmed(*sample_windows(self.replay_buffer, self.format, *sizes))
        index, weights = self.replay_buffer.draw()
        return trimmed(Trajectories(self.storage.ring.get(index.numpy())), index, weights)

    def update_priority(self, indices: Tensor, priorities: Tensor) -> None:
        self.replay_buffer.update_priority(indices, priorities)

    def state_dict(self) -> dict[str, Any]:
        random = self.replay_buffer.generator.get_state()
        state = {"random": random, "added": self.storage.ring.added}
        if len(self):
            stored = self.storage.windows(np.arange(len(self)))
            tables = {"rows": stored.steps, "terminal_obs": stored.terminal_obs}
            state |= on_host(TensorDict(tables).to_dict()) | self._sampler.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any], share: slice | None = None) -> None:
        if share is None:
            self.replay_buffer.empty()
            self.replay_buffer.generator.set_state(state["random"])
        if "rows" not in state:
            return
        steps = TensorDict(self.as_collected(state["rows"]), state["rows"]["valid"].shape)
        stored = Trajectories(steps)
        if "terminal_obs" in state:
            stored.terminal_obs = TensorDict(state["terminal_obs"]).auto_batch_size_(1)
        # Writing the rows before the oldest a second time puts the ring's cursor back where it was.
        for part in [share] if share else [slice(None), slice(state["added"] % len(steps))]:
            index = torch.arange(len(steps))[part]
            self._append(take_windows(stored, index), state["priorities"][index])

    def _append(self, items: Trajectories, priorities: Tensor) -> None:
        if len(items.steps) > self.settings.capacity:
            latest = torch.arange(len(items.steps))[-self.settings.capacity :]
            items, priorities = take_windows(items, latest), priorities[latest]
        self.update_priority(torch.from_numpy(self.storage.append(items)), priorities)


def trimmed(windows: Trajectories, index: Tensor, weights: Tensor) -> ReplaySample:
    """A sample without the columns that are padding in all its sequences."""
    longest = int(windows.steps["filled"].sum(1).max())
    return ReplaySample(Trajectories(windows.steps[:, :longest]), index, weights)


def empty_sample(no_items: TensorDict | None) -> ReplaySample:
    return ReplaySample(Trajectories(no_items), torch.zeros(0, dtype=torch.long), torch.zeros(0))
