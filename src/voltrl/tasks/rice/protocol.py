"""The base class of negotiation protocols."""

from typing import NamedTuple

import torch
from torch import Tensor

from voltrl.tasks.rice.economy import State


class Choice(NamedTuple):
    """What each region chooses in a stage: an array of this shape, each entry one of `options`."""

    shape: tuple[int, ...]
    options: int


class Protocol:
    """How regions agree on limits before each period. This base class has no negotiation.

    Tensors are [worlds, regions, ...]. A `state` has the economy's series and the protocol's own
    `terms`; read it, but never change it in place. Make any new tensor on its device.

    The series have the report's names, without the prefix `global_` and the suffix `_all_regions`.
    """

    def __init__(self, regions: int, levels: int) -> None:
        self.regions = regions
        self.levels = levels
        """The number of options of each economic choice. Level k is the fraction k / levels."""

    def stages(self) -> dict[str, Choice]:
        """The steps before each period, in order, and what the regions choose in each."""
        return {}

    def terms(self) -> dict[str, tuple[int, ...]]:
        """What the protocol keeps for each region, and in what shape. It starts at 0."""
        return {}

    def negotiate(self, stage: str, chosen: Tensor, state: State) -> State:
        """The terms that change when the regions have chosen these options in a stage."""
        return {}

    def observe(self, state: State) -> list[Tensor]:
        """What each region is shown besides the economy."""
        return []

    def allowed(self, state: State) -> dict[str, Tensor]:
        """For any stage or economic choice that is limited, a flag per option.

        The economic choices are `savings`, `mitigation_rate` and `max_export_limit`, which are
        [worlds, regions, levels]; and `tariffs` and `desired_imports`, with an axis for partners.
        """
        return {}

    def fraction(self, level: Tensor) -> Tensor:
        """The fraction that each level stands for."""
        # Converting a strided slice directly is slower.
        return level.contiguous().float().div_(self.levels)

    def at_least(self, fraction: Tensor) -> Tensor:
        """Flags for the levels that stand for that fraction or more."""
        lowest = (fraction * self.levels - 1e-3).ceil().long().clamp(0, self.levels)
        table = fraction.new_ones(self.levels + 1, self.levels, dtype=torch.bool).triu()
        return table.index_select(0, lowest.flatten()).view(*lowest.shape, self.levels)
