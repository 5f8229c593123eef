"""TorchRL samplers for voltrl's storages. They draw uniformly or by priority, on the CPU.

TorchRL's `PrioritizedSampler` is compiled for one series of torch releases, so these use their own
sum tree.
"""

from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrl.data.replay_buffers import Sampler

from voltrl.replay.storage import SavedAsState, SequenceStorage, TransitionStorage
from voltrl.settings import ReplaySettings, TransitionSettings

# Summing a whole level is faster than indexing into it, up to this many nodes per changed leaf.
_NODES_PER_LEAF = 8


class SumTree:
    """Finds items in proportion to their priorities (arXiv:1511.05952, appendix B.2.1)."""

    def __init__(self, capacity: int, dtype: type[np.floating]) -> None:
        depth = (capacity - 1).bit_length()
        # From the leaves to the root. A walk is many small calls, which cost less in NumPy.
        self._levels = [np.zeros(2**n, dtype) for n in range(depth, -1, -1)]

    @property
    def priorities(self) -> np.ndarray:
        return self._levels[0]

    def find(self, shares: np.ndarray) -> np.ndarray:
        """The items at these shares of the total. Rounding can lead to one whose priority is 0."""
        *levels, root = self._levels
        mass, nodes = shares * root, np.zeros(len(shares), np.int64)
        for level in reversed(levels):
            nodes += nodes
            left = level.take(nodes)
            goes_right = mass > left
            left *= goes_right
            mass -= left
            nodes += goes_right
        return nodes

    def set(self, leaves: np.ndarray, priorities: np.ndarray | float) -> None:
        children, *levels = self._levels
        children[leaves] = priorities
        # Summed anew, never adjusted: the tree then depends on its leaves and not on their history.
        for height, level in enumerate(levels, 1):
            if len(level) <= _NODES_PER_LEAF * len(leaves):
                np.add(children[::2], children[1::2], out=level)
            else:
                nodes = leaves >> height
                left = nodes + nodes
                level[nodes] = children.take(left) + children.take(left + 1)
            children = level


class WindowSampler(SavedAsState, Sampler):
    """Draws an item with a chance proportional to `(priority + min_priority) ** alpha`.

    A new item gets the highest priority so far, so that it is soon drawn and rated. The importance
    weights are divided by the largest in their batch. TorchRL divides by the largest in the buffer,
    with which one tiny priority makes them all tiny.
    """

    def __init__(self, settings: Any) -> None:
        self.settings = settings
        self._empty()

    def sample(self, storage: Any, batch_size: int) -> tuple[Tensor, dict[str, Tensor]]:
        if not len(storage):
            raise RuntimeError("Cannot sample from an empty storage.")
        index, weights = self._draw(storage, batch_size)
        return torch.from_numpy(index), {"priority_weight": weights}

    def update_priority(self, index: Any, priority: Any, *, storage: Any = None) -> None:
        index = torch.as_tensor(index).cpu().reshape(-1)
        if len(index):
            priority = torch.as_tensor(priority).detach().cpu().reshape(-1).expand(len(index))
            # An update that overflowed is skipped or stops the run, and must not spoil the tree.
            self._set(storage, index, priority.nan_to_num(0, 0, 0))

    @abstractmethod
    def _draw(self, storage: Any, batch_size: int) -> tuple[np.ndarray, Tensor]:
        """The indices of a batch of items, drawn with replacement, and their importance weights."""

    @abstractmethod
    def _set(self, storage: Any, index: Tensor, priority: Tensor) -> None:
        """Give these items these finite priorities."""


class TransitionSampler(WindowSampler):
    """Draws rows of the ring, and rejects those that are no transitions, and some by `recency`."""

    settings: TransitionSettings

    def mark_update(self, index: Any, *, storage: Any = None) -> None:
        if self._tree:
            written = storage.last_written
            self._tree.set(written[storage.index_of(written) < 0], 0)
            self._tree.set(storage.rows_of(np.ravel(index)), self.highest)

    def state_dict(self) -> dict[str, Any]:
        if not self._tree:
            return {"highest": self.highest}
        odds = np.trim_zeros(self._tree.priorities, "b")
        return {"highest": self.highest, "priorities": torch.from_numpy(odds.copy())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.highest = state["highest"]
        if self._tree and "priorities" in state:
            self._tree.set(np.arange(len(state["priorities"])), state["priorities"].numpy())

    def _empty(self) -> None:
        self._tree = SumTree(self.settings.capacity, np.float64) if self.settings.alpha else None
        self.highest = 1.0
        """The highest leaf that the tree has had."""

    def _draw(self, storage: TransitionStorage, batch_size: int) -> tuple[np.ndarray, Tensor]:
        ring, recency = storage.ring, self.settings.recency
        stored, rows = len(ring), np.zeros(0, np.int64)
        while len(rows) < batch_size:
            # Some draws are rejected. Drawing extra ones usually fills the batch in one pass.
            shape = (2, int(1.2 * batch_size * (1 + recency)))
            shares, luck = torch.rand(shape, generator=self._rng, dtype=torch.float64).numpy()
            drawn = self._tree.find(shares) if self._tree else (shares * stored).astype(np.int64)
            drawn = drawn.clip(max=stored - 1)
            accepted = storage.index_of(drawn) >= 0
            if recency:
                accepted &= luck < (((drawn - ring.oldest) % stored + 1) / stored) ** recency
            rows = np.concatenate([rows, drawn[accepted]])
        rows, weights = rows[:batch_size], np.ones(batch_size, np.float32)
        if self._tree:
            odds = self._tree.priorities.take(rows)
            weights[:] = (odds.min() / odds) ** self.settings.beta
        return storage.index_of(rows), torch.from_numpy(weights)

    def _set(self, storage: TransitionStorage, index: Tensor, priority: Tensor) -> None:
        if self._tree:
            odds = (priority.double().numpy() + self.settings.min_priority) ** self.settings.alpha
            self._tree.set(storage.rows_of(index.numpy()), odds)
            self.highest = max(self.highest, float(odds.max()))


class SequenceSampler(WindowSampler):
    """Uses its generator and rounds as TorchRL's sampler does, so a seed gives the same draws."""

    settings: ReplaySettings

    def mark_update(self, index: Any, *, storage: Any = None) -> None:
        highest = float(self._priorities[: len(storage)].max()) or 1.0
        self.update_priority(index, highest, storage=storage)

    def state_dict(self) -> dict[str, Any]:
        stored = np.count_nonzero(self._tree.priorities)
        return {"priorities": self._priorities[:stored].clone()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.update_priority(torch.arange(len(state["priorities"])), state["priorities"])

    def _empty(self) -> None:
        self._tree = SumTree(self.settings.capacity, np.float32)
        self._priorities = torch.zeros(self.settings.capacity)
        """As they were given, which is how they are saved. The tree has only their powers."""

    def _draw(self, storage: SequenceStorage, batch_size: int) -> tuple[np.ndarray, Tensor]:
        found = self._tree.find(torch.rand(batch_size, generator=self._rng).numpy())
        odds = self._tree.priorities[: len(storage)]
        index = np.minimum(found, len(odds) - 1)
        weights = torch.from_numpy(odds.take(index) / odds.min()).pow(-self.settings.beta)
        return index, weights / weights.max()

    def _set(self, storage: SequenceStorage, index: Tensor, priority: Tensor) -> None:
        self._priorities[index] = priority.float()
        # In float32 a power rounds by its place in the batch, which a restore would change.
        odds = (
            self._priorities[index].double() + self.settings.min_priority
        ) ** self.settings.alpha
        self._tree.set(index.numpy(), odds.float().numpy())
