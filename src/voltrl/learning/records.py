"""The tensors that an update records, and their means."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from voltrl.learning.batch import without_padding
from voltrl.utils.devices import CPU, move


class Summary(NamedTuple):
    mean: float
    size: float
    non_finite: float


class Records:
    """Keeps recorded tensors on their device until all their means are read, in one copy."""

    def __init__(self) -> None:
        self._kept: dict[str, list[Tensor]] = defaultdict(list)
        self._totals: dict[tuple[str, ...], list[Tensor]] = defaultdict(list)
        self._traced: list[tuple[str, Tensor]] = []

    def add(self, metrics: dict[str, Tensor]) -> None:
        for name, values in metrics.items():
            if torch.compiler.is_compiling():
                # A traced step would otherwise depend on the lengths of the lists in `_kept`.
                self._traced.append((name, values.detach()))
            else:
                self._kept[name].append(values.detach())

    def begin_trace(self) -> None:
        self._traced = []

    def end_trace(self, real: Mapping[int, Tensor]) -> tuple[tuple[str, ...], Tensor | None]:
        """The names that a traced step has recorded, and [names, 2] their sums and sizes.

        Args:
            real: by their number of rows, the flags that tell real rows from padding.
        """
        traced, self._traced, totals = self._traced, [], []
        for _, values in traced:
            numbers = values.float()
            totals += [without_padding(x, real).sum() for x in (numbers, torch.ones_like(numbers))]
        return tuple(name for name, _ in traced), torch.stack(totals) if totals else None

    def add_totals(self, names: tuple[str, ...], totals: Tensor | None) -> None:
        """Keep what `end_trace` gave."""
        if totals is not None:
            self._totals[names].append(totals)

    def pop(self, may_overflow: Collection[str]) -> dict[str, Summary]:
        """Summarise and clear the records. For those that `may_overflow`, skip what is infinite."""
        kept, self._kept = self._kept, defaultdict(list)
        fused, self._totals = self._totals, defaultdict(list)
        found: dict[str, list[Tensor]] = {}
        for name, parts in kept.items():
            whole = torch.cat([part.flatten() for part in parts]).float()
            found[name] = [whole.sum()]
            if name in may_overflow:
                bad = ~whole.isfinite()
                found[name] = [whole.masked_fill(bad, 0).sum(), bad.sum()]
        summed = [torch.stack(each).sum(0) for each in fused.values()]
        found, summed = move((found, summed), CPU)

        totals: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
        for name, (total, *skipped) in found.items():
            size = sum(part.numel() for part in kept[name])
            totals[name] = [float(total), size, float(sum(skipped))]
        for names, numbers in zip(fused, summed, strict=True):
            for name, (total, size) in zip(names, numbers.view(-1, 2).tolist(), strict=True):
                totals[name][0] += total
                totals[name][1] += size
        return {name: _summary(*numbers) for name, numbers in totals.items()}


def _summary(total: float, size: float, skipped: float) -> Summary:
    mean = total / (size - skipped) if size > skipped else float("nan")
    return Summary(mean, size, skipped or float(total * 0 != 0))
