"""Fading an exploration bonus out, since a lasting one lures an agent from what it has found."""

import math

import torch
from torch import Tensor, nn

from voltrl.learning.batch import TrainBatch
from voltrl.objectives.ranks import copy_from_first_rank, sum_over_ranks
from voltrl.settings import Range


class Fading(nn.Module):
    """Counts the *finds*: rewards that beat the first batch's best. So many halve the bonus."""

    def __init__(self, halved_after: float | None) -> None:
        super().__init__()
        Range(above=0).require("fade_after", halved_after)
        self._halved_after = halved_after or math.inf
        self.first_best: Tensor = nn.Buffer(torch.tensor(-math.inf, dtype=torch.float64))
        self.finds: Tensor = nn.Buffer(torch.zeros((), dtype=torch.float64))

    def forward(self, bonus: Tensor) -> Tensor:
        return bonus / (1 + self.finds / self._halved_after)

    def update(self, batch: TrainBatch) -> None:
        reward = batch.steps["reward"].double().masked_fill(~batch.valid, -math.inf)
        copy_from_first_rank([best := reward.max()])
        self.first_best = best.where(self.first_best == -math.inf, self.first_best)
        self.finds = self.finds + sum_over_ranks((reward > self.first_best).sum())
