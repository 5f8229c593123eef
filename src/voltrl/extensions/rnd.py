"""Random network distillation (arXiv:1810.12894)."""

import torch
from torch import Tensor, nn

from voltrl import Extension, Network, Policy, PolicyOutput, TrainBatch, sum_over_ranks
from voltrl.learning.fading import Fading
from voltrl.settings import Range


class RND(Extension):
    """Pays for reaching observations on which a predictor cannot yet imitate a fixed network.

    The bonus is `weight` times that error, over the root mean square of all the errors so far. The
    latest batch's mean is taken off, or an agent would earn most by never ending its episode.
    """

    def __init__(self, weight: float = 0.01, lr: float = 6e-4, fade_after: int | None = 50) -> None:
        super().__init__()
        Range(at_least=0).require("RND's weight", weight)
        Range(at_least=0).require("RND's lr", lr)
        self.weight, self.lr, self.fade_after = weight, lr, fade_after

    def setup(self, policy: Policy) -> None:
        self.errors = {name: _Error(own, self.fade_after) for name, own in policy.networks.items()}
        self.groups = nn.ModuleList(self.errors.values())

    def reward(self, group: str, batch: TrainBatch) -> Tensor:
        model = self.errors[group]
        # This is 0 for the first batch, before the errors have a scale.
        scale = (model.totals[0] / model.totals[2].clamp(min=1e-30)).sqrt()
        error = model(batch.inputs()).view_as(batch.valid) - model.mean
        return model.fading(self.weight * scale) * batch.successor(error)

    def loss(self, group: str, batch: TrainBatch, indices: Tensor, output: PolicyOutput) -> Tensor:
        return self.errors[group](batch.inputs(indices))

    def update(self, group: str, batch: TrainBatch) -> None:
        model = self.errors[group]
        error = model(batch.inputs(batch.decisions)).double()
        sums = sum_over_ranks(torch.stack([torch.ones_like(error), error, error**2]).sum(1))
        model.totals = model.totals + sums
        model.mean = (sums[1] / sums[0]).where(sums[0] > 0, model.mean)
        model.fading.update(batch)


class _Error(nn.Module):
    def __init__(self, network: Network, fade_after: int | None) -> None:
        super().__init__()
        self.target, self.predictor = (network.make_trunk(recurrent=False) for _ in range(2))
        self.head = nn.Linear(self.predictor.features, self.target.features)
        self.target.requires_grad_(False)
        self.fading = Fading(fade_after)
        self.totals: Tensor = nn.Buffer(torch.zeros(3, dtype=torch.float64))
        self.mean: Tensor = nn.Buffer(torch.zeros((), dtype=torch.float64))

    def forward(self, inputs: list[Tensor]) -> Tensor:
        return (self.head(self.predictor(inputs)[0]) - self.target(inputs)[0]).square().mean(1)
