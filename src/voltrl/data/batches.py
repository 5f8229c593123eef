"""The dataloader of every DataModule."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Generic, TypeVar

Batch = TypeVar("Batch")


class Batches(Generic[Batch]):
    """Makes each batch when it is asked for, until `make` raises StopIteration.

    It has a length because Lightning reads one batch ahead from an iterable without one, which
    would silently make on-policy data an update old.
    """

    def __init__(self, make: Callable[[], Batch], length: int) -> None:
        self._make, self._length = make, length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Batch]:
        with suppress(StopIteration):
            for _ in range(self._length):
                yield self._make()
