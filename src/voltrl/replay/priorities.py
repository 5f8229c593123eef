"""Giving buffers the priorities that a learner has worked out."""

from typing import Any, Self

from torch import Tensor

from voltrl.utils.devices import CPU, move


class PriorityUpdates:
    """Those on the CPU are passed on at once, and those on a device when the `with` block ends.

    Reading them from a device after each update would make the host wait for every one.
    """

    def __init__(self) -> None:
        self._buffers: list[Any] = []
        self._pending: list[tuple[Tensor, Tensor]] = []

    def __enter__(self) -> Self:
        return self

    def put(self, buffer: Any, indices: Tensor, priorities: Tensor) -> None:
        if priorities.is_cpu:
            buffer.update_priority(indices, priorities)
        else:
            self._buffers.append(buffer)
            self._pending.append((indices, priorities))

    def __exit__(self, kind: type | None, *_: Any) -> None:
        if kind is None:
            for buffer, update in zip(self._buffers, move(self._pending, CPU), strict=True):
                buffer.update_priority(*update)
