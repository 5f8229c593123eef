"""The tensors that an update records, and their means."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from voltrl.policies.compiling import Function, compiled, pad_rows, padded_size
from voltrl.utils.devices import CPU, move


class Summary(NamedTuple):
    mean: float
    size: float
    non_finite: float


class Records:
    """Keeps recorded tensors on their device until all their means are read, in one copy."""

    def __init__(self) -> None:
        self._kept: dict[str, list[Tensor]] = defaultdict(list)
        self._traced: list[dict[str, Tensor]] = []

    def add(self, metrics: dict[str, Tensor]) -> None:
        if torch.compiler.is_compiling():
            # A compiled graph would otherwise depend on the lengths of the lists in `_kept`.
            self._traced.append({name: values.detach() for name, values in metrics.items()})
            return
        for name, values in metrics.items():
            self._kept[name].append(values.detach())

    def pop(self, may_overflow: Collection[str]) -> dict[str, Summary]:
        """Summarise and clear the records. For those that `may_overflow`, skip what is infinite."""
        kept, self._kept = self._kept, defaultdict(list)
        found, sizes = {}, {}
        for name, parts in kept.items():
            whole = torch.cat([part.flatten() for part in parts]).float()
            # Finite numbers give 0 and the others NaN, several times as fast as `isfinite`.
            bad = (whole * 0).isnan()
            mean = (
                whole.masked_fill(bad, torch.nan).nanmean()
                if name in may_overflow
                else whole.mean()
            )
            found[name], sizes[name] = (mean, bad.sum()), len(whole)
        read = move(found, CPU).items()
        return {name: Summary(float(mean), sizes[name], float(bad)) for name, (mean, bad) in read}

    def compiled(self, function: Function, device: torch.device, by_row: bool) -> Function:
        """See `GradientAlgorithm.compiled`."""

        def with_records(*arguments: Any) -> tuple[Any, list[dict[str, Tensor]]]:
            self._traced = []
            return function(*arguments), self._traced

        whole = compiled(with_records, device)

        def run(*arguments: Any) -> Any:
            if not by_row:
                found, records = whole(*arguments)
            elif rows := len(tree_leaves(arguments)[0]):
                size = (padded_size(rows),)
                padded = whole(*tree_map_only(Tensor, pad_rows, arguments))
                found, records = tree_map_only(
                    Tensor, lambda x: x[:rows] if x.shape[:1] == size else x, padded
                )
            else:
                return function(*arguments)
            for metrics in records:
                self.add(metrics)
            return found

        return cast(Function, run)
