"""A ring of rows in memory, on disk or on a device, which holds each frame of a stack once.

An array counts as a stack if it has at least 1 KB and its first axis is at most 16 long, or else
its last axis is, unless that has three colours. What agents share is stored for each of them,
unless it is a stack.
"""

import math
import tempfile
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.settings import SetupError
from voltrl.utils.devices import CPU, move, to_device

Key = tuple[str, ...]
Allocate = Callable[[tuple[int, ...], np.dtype], np.ndarray]

# A smaller array is stored whole, since looking for its frames would cost more than it saves.
_WORTH_SPLITTING = 1024
# An axis that is longer than this is taken for a side of a picture, and not for a stack of frames.
_DEEPEST_STACK = 16
_COLOURS = 3
# Frames get their memory in about this many blocks, each of at least so many frames.
_BLOCKS, _LEAST_BLOCK = 64, 256


def frame_count(shape: tuple[int, ...], dtype: np.dtype) -> int:
    """Into how many frames an array of one row is split, or 0 if it is stored as it is."""
    if len(shape) < 2 or math.prod(shape) * dtype.itemsize < _WORTH_SPLITTING:
        return 0
    return 1 if (axis := _stack_axis(shape)) is None else shape[axis]


def _stack_axis(shape: tuple[int, ...]) -> int | None:
    if shape[0] <= _DEEPEST_STACK:
        return 0
    return -1 if len(shape) > 2 and _COLOURS != shape[-1] <= _DEEPEST_STACK else None


def _joined(frames: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Arrays of that shape, from their frames [arrays, depth, size]."""
    frames = frames.swapaxes(1, 2) if _stack_axis(shape) == -1 else frames
    return np.ascontiguousarray(frames).reshape(len(frames), *shape)


class Ring:
    """Keeps the latest `capacity` rows, as one column for each of their entries.

    Rows are numbered as they come, and a row's index is its number modulo the capacity.

    Args:
        folder: where to keep the columns as memory-mapped files, or None for memory. The files have
            no names, so none is ever left behind.
        share_frames: whether to split large arrays into frames and store each of those once.
            TorchRL's `CatFrames` rebuilds only stacks that it made itself, which those of ale-py
            and Gymnasium are not.
    """

    def __init__(
        self, capacity: int, folder: Path | None = None, share_frames: bool = False
    ) -> None:
        self.capacity, self.added, self.device = capacity, 0, CPU
        self.columns: dict[Key, np.ndarray] = {}
        """The columns on the host. That of an array split into frames holds the frames' numbers."""
        self._device_columns: dict[Key, Tensor] = {}
        self._device_keys: Collection[str] = ()
        self._frames: dict[Key, _Frames] = {}
        self._row_shape = torch.Size()
        self._on_disk, self._share_frames = folder is not None, share_frames
        self._allocate: Allocate = np.empty if folder is None else partial(_mapped_file, folder)

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    @property
    def oldest(self) -> int:
        """The number of the oldest row that has not been overwritten."""
        return max(0, self.added - self.capacity)

    @property
    def frame_bytes(self) -> int:
        return sum(frames.nbytes for frames in self._frames.values())

    def keep_on(self, device: torch.device, keys: Collection[str]) -> None:
        """Store these entries on a device, with their stacks whole. Call it before `extend`."""
        if device != CPU and not self._on_disk:
            self.device, self._device_keys = device, keys

    def clear(self) -> None:
        self.added, self.columns, self._device_columns, self._frames = 0, {}, {}, {}

    def extend(self, rows: TensorDict) -> np.ndarray:
        """Store from 1 to `capacity` rows, and return their indices."""
        entries = _by_key(rows)
        if (stored := {*self.columns, *self._device_columns}) and stored != entries.keys():
            names = sorted(".".join(key) for key in stored ^ entries.keys())
            raise SetupError(f"Only some steps of the replay buffer have {names}. All must.")
        indices = np.arange(self.added, self.added + len(rows)) % self.capacity
        self.added, self._row_shape = self.added + len(rows), rows.shape[1:]
        if on_device := {k: entries.pop(k) for k in list(entries) if k[0] in self._device_keys}:
            self._put_on_device(indices, on_device)
        for key, tensor in move(entries, CPU).items():
            values = tensor.numpy()
            if key not in self.columns:
                self._add_column(key, values.shape[1:], values.dtype)
            if key in self._frames:
                values = self._frames[key].add(values, self.oldest, self.added)
            self.columns[key][indices] = values
        return indices

    def get(self, indices: Any, keys: Collection[str] | None = None) -> TensorDict:
        """The rows at an array or a tensor of indices, with all their entries or only `keys`."""
        found = {}
        for key, column in self.columns.items():
            if keys is None or key[0] in keys:
                values = column.take(indices, 0)
                values = self._frames[key].get(values) if key in self._frames else values
                found[key] = torch.from_numpy(values)
        if self._device_columns:
            found |= self._get_from_device(indices, keys)
        return TensorDict(found, [len(indices), *self._row_shape])

    def pack(self, numbers: range) -> dict[str, Any]:
        """The rows with these numbers as data for a file, which also has each frame once."""
        indices = np.arange(numbers.start, numbers.stop) % self.capacity
        columns = []
        for key, column in self.columns.items():
            values, frames = column.take(indices, 0), dict[str, Any]()
            if key in self._frames:
                frames, values = self._frames[key].pack(values)
            columns.append({"key": key, "values": torch.from_numpy(values), **frames})
        for key, tensor in self._get_from_device(indices).items():
            columns.append({"key": key, "values": tensor.cpu()})
        return {"first": numbers.start, "count": len(numbers), "columns": columns}

    def _add_column(self, key: Key, shape: tuple[int, ...], dtype: np.dtype) -> None:
        if self._share_frames and (count := frame_count(shape, dtype)):
            # Each block on disk holds a file open, so those are sized for frames that all differ.
            frames = self.capacity * (count if self._on_disk else 1)
            block = max(frames // _BLOCKS, _LEAST_BLOCK)
            self._frames[key] = _Frames(shape, dtype, block, self._allocate)
            shape, dtype = (count,), np.dtype(np.int64)
        self.columns[key] = self._allocate((self.capacity, *shape), dtype)

    def _put_on_device(self, indices: np.ndarray, entries: dict[Key, Tensor]) -> None:
        places = to_device(torch.from_numpy(indices), self.device)
        for key, tensor in entries.items():
            values = to_device(tensor, self.device)
            if key not in self._device_columns:
                # A column that grew would be held twice while it was copied, late in a run.
                self._device_columns[key] = values.new_empty(self.capacity, *values.shape[1:])
            self._device_columns[key].index_copy_(0, places, values)

    def _get_from_device(
        self, indices: Any, keys: Collection[str] | None = None
    ) -> dict[Key, Tensor]:
        places = indices if isinstance(indices, Tensor) else torch.from_numpy(indices)
        places = to_device(places, self.device)
        return {
            key: column.index_select(0, places)
            for key, column in self._device_columns.items()
            if keys is None or key[0] in keys
        }


def unpack(packed: Mapping[str, Any], rows: slice) -> TensorDict:
    """Some of the rows that `Ring.pack` gave."""
    found = {}
    for column in packed["columns"]:
        values = column["values"][rows]
        if "frames" in column:
            values = torch.from_numpy(_joined(column["frames"][values].numpy(), column["shape"]))
        found[tuple(column["key"])] = values
    return TensorDict(found, [len(values)])


def _by_key(rows: TensorDict) -> dict[Key, Tensor]:
    entries = rows.items(include_nested=True, leaves_only=True)
    return {key if isinstance(key, tuple) else (key,): tensor for key, tensor in entries}


class _Frames:
    """The frames of one array of the rows, numbered as they come.

    They are told apart by their content, so an environment need not say how it stacks them. Since
    a row may bring any number of new ones, their memory is taken and given back in blocks.
    """

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype, block: int, allocate: Allocate
    ) -> None:
        self._shape, self._dtype, self._block, self._allocate = shape, dtype, block, allocate
        self._depth = frame_count(shape, dtype)
        self._size = math.prod(shape) // self._depth
        self._blocks: dict[int, np.ndarray] = {}
        self._needed_until: dict[int, int] = {}
        """For each block, a number past that of the last row which has a frame in it."""
        self._recent: dict[bytes, int] = {}
        """The numbers of the latest rows' frames, by their content."""
        self._count = 0

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in self._blocks.values())

    def add(self, arrays: np.ndarray, oldest_row: int, rows: int) -> np.ndarray:
        """Store the arrays' new frames, and return the numbers [arrays, depth] of all of them.

        Args:
            oldest_row: the number of the ring's oldest row. Blocks that no row needs are freed.
            rows: how many rows the ring has been given, these included.
        """
        channels_last = _stack_axis(self._shape) == -1
        frames = (np.moveaxis(arrays, -1, 1) if channels_last else arrays).reshape(-1, self._size)
        numbers, seen = np.empty(len(frames), np.int64), dict[bytes, int]()
        for place, frame in enumerate(frames):
            content = frame.tobytes()
            if (number := seen.get(content, self._recent.get(content))) is None:
                number = self._append(frame)
            numbers[place] = seen[content] = number
        self._needed_until |= dict.fromkeys(np.unique(numbers // self._block).tolist(), rows)
        for block, until in list(self._needed_until.items()):
            if until <= oldest_row and block < self._count // self._block:
                del self._blocks[block], self._needed_until[block]
        # A frame that keeps coming back is stored anew now and then, or it would hold its block.
        lately = self._count - max(self._block, 2 * len(frames))
        self._recent = {content: number for content, number in seen.items() if number >= lately}
        return numbers.reshape(len(arrays), self._depth)

    def get(self, numbers: np.ndarray) -> np.ndarray:
        frames = self._gather(numbers.ravel())
        return _joined(frames.reshape(*numbers.shape, self._size), self._shape)

    def pack(self, numbers: np.ndarray) -> tuple[dict[str, Any], np.ndarray]:
        used, places = np.unique(numbers, return_inverse=True)
        frames = torch.from_numpy(self._gather(used))
        return {"frames": frames, "shape": self._shape}, places.reshape(numbers.shape)

    def _append(self, frame: np.ndarray) -> int:
        block, place = divmod(self._count, self._block)
        if not place:
            self._blocks[block] = self._allocate((self._block, self._size), self._dtype)
        self._blocks[block][place] = frame
        self._count += 1
        return self._count - 1

    def _gather(self, numbers: np.ndarray) -> np.ndarray:
        frames = np.empty((len(numbers), self._size), self._dtype)
        for row, number in enumerate(numbers.tolist()):
            frames[row] = self._blocks[number // self._block][number % self._block]
        return frames


def _mapped_file(folder: Path, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    with tempfile.TemporaryFile(dir=folder) as file:
        # Written out, since a full disk under a sparse file kills the process without a word.
        for left in range(max(1, math.prod(shape) * dtype.itemsize), 0, -(2**24)):
            file.write(bytes(min(left, 2**24)))
        file.flush()
        return np.asarray(np.memmap(file, dtype, "r+", shape=shape))
