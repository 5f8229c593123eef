"""Parts that a user might bring, each with one habit."""

import gymnasium
import torch
from torchrl.envs import GymEnv, VecNormV2

import voltrl


class Plain(torch.nn.Linear):
    def __init__(self, shapes):
        super().__init__(shapes[0][0], 8)


class Dropping(Plain):
    def forward(self, rows):
        return torch.nn.functional.dropout(super().forward(rows), 0.1, self.training)


class BatchNormed(torch.nn.BatchNorm1d):
    def __init__(self, shapes):
        super().__init__(shapes[0][0])


class Counting(Plain):
    def forward(self, rows):
        return super().forward(rows.view(len(rows), -1))


class TwoRates(voltrl.APPO):
    def configure_optimizers(self):
        first, *others = self.parameters()
        return torch.optim.Adam([{"params": [first], "lr": 1e-7}, {"params": others, "lr": 1e-2}])


def normalized_gym():
    return gymnasium.wrappers.NormalizeReward(gymnasium.make("CartPole-v1"))


def normalized_torchrl():
    return GymEnv("CartPole-v1").append_transform(VecNormV2(["observation"]))
