"""The part of a replay buffer that is on a device: its observations and actions."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.replay.storage import Storage
from voltrl.utils.devices import DEVICE_KEYS, map_tensors, to_device


class DeviceRows:
    """The `DEVICE_KEYS` of up to `capacity` rows. Its memory doubles whenever it is full."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self._capacity, self._device, self._size = capacity, device, 0
        self._columns: dict[str, Any] = {}

    def put(self, indices: Tensor, rows: TensorDict) -> None:
        """The indices are on the host."""
        new = rows.select(*DEVICE_KEYS, strict=False).to_dict()
        new = map_tensors(lambda tensor: to_device(tensor, self._device), new)
        if (needed := int(indices.max()) + 1) > self._size:
            self._size = min(self._capacity, max(needed, 2 * self._size))
            kept = self._columns or map_tensors(lambda tensor: tensor[:0], new)
            self._columns = map_tensors(self._grown, kept)
        places = to_device(indices, self._device)
        map_tensors(
            lambda column, values: column.index_copy_(0, places, values), self._columns, new
        )

    def get(self, indices: Tensor, keys: tuple[str, ...] | None = None) -> dict[str, Any]:
        places = to_device(indices, self._device)
        wanted = {key: part for key, part in self._columns.items() if keys is None or key in keys}
        return map_tensors(lambda column: column.index_select(0, places), wanted)

    def _grown(self, column: Tensor) -> Tensor:
        grown = column.new_empty(self._size, *column.shape[1:])
        grown[: len(column)] = column
        return grown


class DeviceStorage(Storage):
    """It keeps stacks whole, since finding the frames that they share needs them on the host."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        super().__init__(capacity, None)
        self._on_device = DeviceRows(capacity, device)

    def extend(self, rows: TensorDict) -> np.ndarray:
        indices = super().extend(rows.exclude(*DEVICE_KEYS))
        self._on_device.put(torch.from_numpy(indices), rows)
        return indices

    def get(self, indices: np.ndarray, keys: tuple[str, ...] | None = None) -> TensorDict:
        return (
            super().get(indices, keys).update(self._on_device.get(torch.from_numpy(indices), keys))
        )

    def pack(self, numbers: range) -> dict[str, Any]:
        packed, indices = super().pack(numbers), torch.tensor(numbers) % self.capacity
        rows = TensorDict(self._on_device.get(indices))
        for key, values in rows.items(include_nested=True, leaves_only=True):
            path = key if isinstance(key, tuple) else (key,)
            packed["columns"].append({"key": path, "values": values.cpu()})
        return packed
