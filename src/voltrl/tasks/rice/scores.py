"""The climate and economic indices, and the area that points on their plane dominate."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from voltrl.settings import SetupError
from voltrl.tasks.rice.economy import Economy
from voltrl.tasks.rice.world import World


class Anchors(NamedTuple):
    """The temperature rises and gross outputs at which the indices are 0 and 1."""

    hottest: float
    coolest: float
    poorest: float
    richest: float

    def climate_index(self, temperature_rise: torch.Tensor) -> torch.Tensor:
        return (temperature_rise - self.hottest) / (self.coolest - self.hottest)

    def economic_index(self, gross_output: torch.Tensor) -> torch.Tensor:
        return (gross_output - self.poorest) / (self.richest - self.poorest)


def anchors_of(world: World) -> Anchors:
    """From two episodes without trade: all is saved and nothing mitigated, and the reverse."""
    economy, output = Economy(world), torch.zeros(2)
    state = start = economy.start(2)
    savings = torch.tensor([[1.0], [0.0]]).expand(2, world.regions)
    for period in range(1, world.periods + 1):
        state = economy.play(period, state, {"savings": savings, "mitigation_rate": 1 - savings})
        output += state["gross_output"].sum(1)
        if faulty := [name for name, value in state.items() if not value.isfinite().all()]:
            raise SetupError(
                f"In this world, {faulty[0]} is NaN or infinite by period {period}. "
                "Check the numbers in the files of env.regions; xalpha, for one, cannot be 1."
            )
    hottest, coolest = (state["temperature"] - start["temperature"])[:, 0].tolist()
    richest, poorest = output.tolist()
    if hottest == coolest or richest == poorest:
        raise SetupError("In this world no choice changes the outcome. Give it more periods in xN.")
    return Anchors(hottest, coolest, poorest, richest)


def front(points: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    """The (climate, economic) points above 0 that no other beats on both, best climate first."""
    kept: list[tuple[float, float]] = []
    for climate, economic in sorted(points, reverse=True):
        if climate > 0 and economic > (kept[-1][1] if kept else 0):
            kept.append((climate, economic))
    return kept


def hypervolume(points: Iterable[tuple[float, float]]) -> float:
    area = covered = 0.0
    for climate, economic in front(points):
        area, covered = area + climate * (economic - covered), economic
    return area
