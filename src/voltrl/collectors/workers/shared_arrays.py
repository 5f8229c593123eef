"""The memory through which observations reach the learner's process, and actions come back."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from voltrl.envs import spaces
from voltrl.envs.contract import Tree
from voltrl.envs.env_spec import EnvSpec
from voltrl.utils.devices import as_bytes


class Array(NamedTuple):
    """The shape is that for one environment."""

    path: spaces.Path
    shape: tuple[int, ...]
    dtype: torch.dtype


class SharedArrays:
    """Arrays [envs, ...] that lie end to end in one block of shared memory, and so move as one."""

    def __init__(self, arrays: list[Array], envs: int) -> None:
        # The widest numbers first, so that each array begins at a multiple of its own width.
        self.arrays = sorted(arrays, key=lambda array: -array.dtype.itemsize)
        self._envs = envs
        self._sizes = [envs * math.prod(x.shape) * x.dtype.itemsize for x in self.arrays]
        self._block = torch.zeros(sum(self._sizes), dtype=torch.uint8).share_memory_()

    def rows(self, rows: slice) -> dict[spaces.Path, np.ndarray]:
        """Some environments' part of each array, in the shared memory itself."""
        return {path: view[rows].numpy() for path, view in self._views(self._block).items()}

    def upload(self, device: torch.device) -> Tree:
        """A copy. The block must stay as it is until something has been read from the device."""
        return nested(self._views(self._block.to(device, non_blocking=True, copy=True)))

    def download(self, tree: Tree) -> None:
        parts = (spaces.pick(tree, array.path).to(array.dtype) for array in self.arrays)
        self._block.copy_(as_bytes(list(parts)))

    def pin(self) -> None:
        """So that CUDA copies it directly, and not through a buffer of its own."""
        block, runtime = self._block, torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(block.data_ptr(), block.nbytes, 0))

    def unpin(self) -> None:
        torch.cuda.cudart().cudaHostUnregister(self._block.data_ptr())

    def _views(self, block: Tensor) -> dict[spaces.Path, Tensor]:
        parts = zip(self.arrays, block.split(self._sizes), strict=True)
        return {x.path: part.view(x.dtype).view(self._envs, *x.shape) for x, part in parts}


def shown_arrays(spec: EnvSpec) -> list[Array]:
    """Those that a policy and its critic are shown, in the types in which they are stored."""
    found = [
        Array(path, leaf.shape, _torch_type(spaces.storage_dtype(leaf)))
        for key, space in spec.global_spaces.items()
        for path, leaf in spaces.leaves(space, (key,))
    ]
    for name, group in spec.groups.items():
        for path, leaf in spaces.leaves(group.observation, (name, "observation")):
            dtype = _torch_type(spaces.storage_dtype(leaf))
            found.append(Array(path, (group.agents, *leaf.shape), dtype))
        flags: dict[str, tuple[int, ...]] = {"reset_rnn": ()}
        flags |= {"active_mask": ()} if group.takes_turns else {}
        flags |= {"action_mask": (sum(spaces.choice_counts(group.action)),)} if group.masked else {}
        found += [Array((name, k), (group.agents, *x), torch.bool) for k, x in flags.items()]
    return found


def answer_arrays(spec: EnvSpec, has_memory: dict[str, bool]) -> list[Array]:
    """Those that `needed_at_once` gives."""
    found = []
    for name, group in spec.groups.items():
        for path, leaf in spaces.leaves(group.action, (name, "action")):
            continuous = isinstance(leaf, Box) and leaf.dtype.kind == "f"
            dtype = torch.float64 if leaf.dtype == np.float64 else torch.float32
            found.append(
                Array(path, (group.agents, *leaf.shape), dtype if continuous else torch.int64)
            )
        if has_memory[name]:
            found.append(Array((name, "episode_start"), (group.agents,), torch.bool))
    return found


def nested(flat: dict[spaces.Path, Any]) -> Tree:
    tree: Tree = {}
    for (*outer, key), value in flat.items():
        owner = tree
        for name in outer:
            owner = owner.setdefault(name, {})
        owner[key] = value
    return tree


def _torch_type(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)
