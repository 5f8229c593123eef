"""Rows of which many are the same."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Repeated:
    """Stands for `table[index]`, such as what all the agents of a world see, without making it."""

    table: Tensor
    index: Tensor

    def index_select(self, dim: int, rows: Tensor) -> "Repeated":
        return Repeated(self.table, self.index.index_select(dim, rows))

    def through(self, network: Callable[[Tensor], Tensor]) -> Tensor:
        """`network(table[index])`, worked out once for each row that is used."""
        used, places = self.index.unique(return_inverse=True)
        return network(self.table.index_select(0, used)).index_select(0, places)
