"""Prioritized sampling that needs no compiled code."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrl.data.replay_buffers import Sampler, Storage

# Summing a whole level is faster than indexing into it, up to this many nodes per changed leaf.
_NODES_PER_LEAF = 8


class SumTree:
    """Finds items in proportion to their priorities (arXiv:1511.05952, appendix B.2.1)."""

    def __init__(self, capacity: int, dtype: type[np.floating]) -> None:
        depth = (capacity - 1).bit_length()
        # From the leaves to the root. A walk is many small calls, which cost less in NumPy.
        self._levels = [np.zeros(2**n, dtype) for n in range(depth, -1, -1)]
        self.priorities = self._levels[0]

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


class SumTreeSampler(Sampler):
    """Draws in proportion to priorities above 0, on the CPU.

    TorchRL's `PrioritizedSampler` loads with one torch series only. This one uses the generator
    and rounds just as that does with `alpha=1, eps=0`, so a seed gives the same draws and weights.
    Every stored item must be given a priority before the next draw.
    """

    def __init__(self, capacity: int, beta: float) -> None:
        self._beta, self._tree = beta, SumTree(capacity, np.float32)

    def sample(self, storage: Storage, batch_size: int) -> tuple[Tensor, dict[str, Tensor]]:
        found = self._tree.find(torch.rand(batch_size, generator=self._rng).numpy())
        stored = self._tree.priorities[: len(storage)]
        places = np.minimum(found, len(stored) - 1)
        weights = torch.from_numpy(stored.take(places) / stored.min()).pow(-self._beta)
        return torch.from_numpy(places), {"priority_weight": weights}

    def update_priority(
        self, index: Tensor, priority: Tensor, *, storage: Storage | None = None
    ) -> None:
        self._tree.set(index.numpy(), priority.numpy())

    def _unused(self, *_: Any) -> Any:
        raise NotImplementedError("The buffer saves the priorities, and builds the tree anew.")

    state_dict = load_state_dict = dumps = loads = _empty = _unused
