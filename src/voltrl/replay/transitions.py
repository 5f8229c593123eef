"""A buffer of single decisions, from which n-step transitions are drawn."""

import uuid
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn.functional import pad

from voltrl.collectors.trajectories import Trajectories, take_rows
from voltrl.envs.env_spec import GLOBAL_KEYS, AgentGroup
from voltrl.replay.device_rows import DeviceStorage
from voltrl.replay.storage import Storage, unpack
from voltrl.replay.sum_tree import SumTree
from voltrl.settings import TransitionSettings
from voltrl.utils.devices import CPU, move

_SHOWN = ("observation", *GLOBAL_KEYS, "agent", "action_mask", "raw_action", "version")
_OUTCOME = ("reward", "terminated", "truncated", "valid")
# Saving and loading take this much memory beside the buffer.
_BYTES_PER_PART = 2**26
_ROWS_PER_LOAD = 512

Part = Callable[[], dict[str, Any]]


class Transitions(NamedTuple):
    """Some decisions, each with up to n steps of what followed it."""

    steps: TensorDict
    """[2 * batch]: the decisions as in `Trajectories.steps`, and then the steps to bootstrap from.
    After a termination, that one is only a stand-in.
    """
    reward: Tensor
    """[batch, n]."""
    valid: Tensor
    """[batch, n]: which of those count. An episode's end or the newest step may cut them short."""
    terminated: Tensor
    """[batch]: whether the last of those ended in a termination."""
    indices: Tensor
    """[batch, n + 1]: where each step lies in the buffer, the decision's own first."""
    weights: Tensor
    """[batch]: importance weights, of which the largest is 1."""


class TransitionBuffer:
    """The decisions of one group of agents, on one rank. `replay.buffer` names a subclass.

    Each observation is stored once, and each decision has a link to its agent's next one. Rewards
    are summed along those links when a batch is drawn. TorchRL's `MultiStepTransform` would
    bootstrap past a termination.
    """

    def __init__(self, settings: TransitionSettings, group: AgentGroup, seed: int) -> None:
        self.settings, self.group = settings, group
        folder = None if settings.memmap_dir is None else Path(settings.memmap_dir).expanduser()
        self.storage = Storage(settings.capacity, folder)
        self._generator = torch.Generator().manual_seed(seed)
        self._next = np.empty(settings.capacity, np.int64)
        """Each row's successor, or the row itself if it has none."""
        self._complete = np.zeros(settings.capacity, bool)
        """The decisions that have a successor or need none. Only these are drawn."""
        self._tree = SumTree(settings.capacity, np.float64) if settings.alpha else None
        self._highest = 1.0
        self._latest: dict[int, int] = {}
        """The number of the latest row of each slot, which is one agent of one environment."""
        self._open = torch.zeros(0, dtype=torch.bool)
        """The slots whose latest row waits for a successor."""
        self._length = 0
        self._parts: dict[str, range] = {}

    def __len__(self) -> int:
        return self._length

    def move_to(self, device: torch.device) -> None:
        """Called before anything is stored, if the environments are on that device."""
        if self.settings.memmap_dir is None:
            self.storage = DeviceStorage(self.settings.capacity, device)

    def add(self, trajectories: Trajectories, restarted: Tensor) -> None:
        """Store a rollout. `restarted` flags the environments that do not go on from the last."""
        if not isinstance(self.storage, DeviceStorage):
            trajectories = Trajectories(*move((trajectories.steps, trajectories.global_obs), CPU))
        steps, new = trajectories.steps, restarted.repeat_interleave(self.group.agents)
        was_open = self._open & ~new if self._open.shape == new.shape else torch.zeros_like(new)
        goes_on = steps["valid"] & ~steps["terminated"]
        # The observation at which the rollout stopped will come again, as the next one's first.
        kept = steps["valid"] | pad(goes_on & steps["truncated"], (1, -1))
        # For each row, and for the one that will come after the last: whether it is a successor.
        follows = torch.cat([was_open[:, None], goes_on], 1)
        self._open = follows.gather(1, kept.sum(1, keepdim=True))[:, 0]

        slot, column = kept.nonzero(as_tuple=True)
        flat = steps.select(*_SHOWN, *_OUTCOME, "state_index", strict=False).reshape(-1)
        rows = take_rows(flat, slot * kept.shape[1] + column)
        if trajectories.global_obs is not None:
            rows.update(take_rows(trajectories.global_obs, rows.pop("state_index")))
        self._append(rows.update({"slot": slot, "follows": follows[slot, column]}))

    def sample(self, n_step: int) -> Transitions:
        """A batch, drawn with replacement. The buffer must not be empty."""
        indices = [self._draw()]
        for _ in range(n_step):
            indices.append(self._next.take(indices[-1]))
        path, columns = np.stack(indices, 1), self.storage.columns
        decisions = path[:, :-1]
        valid = self._complete.take(decisions)
        valid[:, 1:] &= decisions[:, 1:] != decisions[:, :-1]
        reward = np.where(valid, columns["reward",].take(decisions), np.float32(0))
        terminated = (columns["terminated",].take(decisions) & valid).any(1)
        weights = np.ones(len(path), np.float32)
        if self._tree:
            priorities = self._tree.priorities.take(indices[0])
            weights[:] = (priorities.min() / priorities) ** self.settings.beta
        steps = self.storage.get(np.concatenate([indices[0], indices[-1]]), _SHOWN)
        return Transitions(
            steps, *map(torch.from_numpy, (reward, valid, terminated, path, weights))
        )

    def steps_between(self, sample: Transitions) -> TensorDict:
        """[batch * (n - 1)]: the steps after each decision and before its bootstrap, in order."""
        return self.storage.get(sample.indices[:, 1:-1].flatten().numpy(), _SHOWN)

    def trajectories(self, sample: Transitions) -> Trajectories:
        """[batch, n + 1]: the sample with all the steps between, as an extension takes it."""
        steps = self.storage.get(sample.indices.flatten().numpy()).view(sample.indices.shape)
        valid = pad(sample.valid, (0, 1))
        filled = valid | pad(valid & ~steps["terminated"], (1, -1))
        return Trajectories(steps.update({"valid": valid, "filled": filled}))

    def update_priority(self, indices: Tensor, errors: Tensor) -> None:
        """Called after learning from a sample, with its decisions' absolute TD errors."""
        if self._tree:
            floored = errors.double().cpu().numpy() + self.settings.min_priority
            # An update that overflowed is skipped or stops the run, and must not spoil the tree.
            floored[~np.isfinite(floored)] = self.settings.min_priority
            priorities = floored**self.settings.alpha
            self._tree.set(indices.numpy(), priorities)
            self._highest = max(self._highest, float(priorities.max()))

    def parts(self) -> dict[str, Part]:
        """All the rows, in pieces that never change and so need to be written only once."""
        storage = self.storage
        self._parts = {name: p for name, p in self._parts.items() if p.stop > storage.oldest}
        first = max([storage.oldest, *(part.stop for part in self._parts.values())])
        if new := range(first, storage.added):
            sample = storage.get(np.array([first % storage.capacity]))
            count = max(1, _BYTES_PER_PART // sample.bytes())
            # A name that no other file has, not even that of a run which died while it saved.
            self._parts |= {uuid.uuid4().hex: new[n : n + count] for n in range(0, len(new), count)}
        live = {
            name: range(max(p.start, storage.oldest), p.stop) for name, p in self._parts.items()
        }
        return {name: partial(storage.pack, numbers) for name, numbers in live.items()}

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain data. It has the names of the `parts`, and not their content."""
        state = {"parts": [*self.parts()], "open": self._open, "highest": self._highest}
        if self._tree:
            stored = self._tree.priorities[: min(self.storage.added, self.storage.capacity)]
            state["priorities"] = torch.from_numpy(stored.copy())
        return state | {"random": self._generator.get_state()}

    def load_state_dict(
        self, state: dict[str, Any], parts: dict[str, Part], share: slice | None = None
    ) -> None:
        """If the number of ranks has changed, it adds a `share` of each earlier rank's slots."""
        self._latest, self._highest = {}, max(self._highest, state["highest"])
        for name in state["parts"]:
            packed = parts[name]()
            if share is None:
                self.storage.added = packed["first"]
                self._parts[name] = range(packed["first"], packed["first"] + packed["count"])
            for first in range(0, packed["count"], _ROWS_PER_LOAD):
                rows = unpack(packed, slice(first, first + _ROWS_PER_LOAD))
                self._append(rows[rows["slot"] % share.step == share.start] if share else rows)
        if share is None:
            self._open = state["open"]
            self._generator.set_state(state["random"])
            if self._tree and "priorities" in state:
                self._tree.set(np.arange(len(state["priorities"])), state["priorities"].numpy())

    def _append(self, rows: TensorDict) -> None:
        storage, capacity = self.storage, self.storage.capacity
        if len(rows) > capacity:
            for piece in rows.split(capacity):
                self._append(piece)
        elif len(rows):
            first, indices = storage.added, storage.extend(rows)
            self._length -= int(self._complete[indices].sum())
            self._next[indices], self._complete[indices] = indices, False
            before = self._predecessors(rows["slot"].tolist(), first)
            linked = rows["follows"].numpy() & (before >= storage.oldest)
            self._next[before[linked] % capacity] = indices[linked]
            ended = (rows["valid"] & rows["terminated"]).numpy()
            completed = np.concatenate([before[linked] % capacity, indices[ended]])
            self._complete[completed] = True
            self._length += len(completed)
            if self._tree:
                self._tree.set(indices, 0)
                # The highest so far, so that each is soon drawn and rated.
                self._tree.set(completed, self._highest)

    def _predecessors(self, slots: Iterable[int], first: int) -> np.ndarray:
        """For each new row, the number of its slot's row before it, or -1."""
        before = []
        for number, slot in enumerate(slots, first):
            before.append(self._latest.get(slot, -1))
            self._latest[slot] = number
        return np.array(before)

    def _draw(self) -> np.ndarray:
        assert len(self)
        storage, size, recency = self.storage, self.settings.batch_size, self.settings.recency
        stored, found = storage.added - storage.oldest, np.zeros(0, np.int64)
        while len(found) < size:
            # Usually enough, although some are rejected.
            shape = (2, int(1.2 * size * (1 + recency)))
            shares, luck = torch.rand(shape, generator=self._generator, dtype=torch.float64).numpy()
            drawn = self._tree.find(shares) if self._tree else (shares * stored).astype(np.int64)
            drawn = drawn.clip(max=stored - 1)
            accepted = self._complete.take(drawn)
            if recency:
                accepted &= luck < (((drawn - storage.oldest) % stored + 1) / stored) ** recency
            found = np.concatenate([found, drawn[accepted]])
        return found[:size]
