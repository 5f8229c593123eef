"""Advantage actor-critic."""

import math

import torch
from torch import Tensor

from voltrl.acting.sampler import Rollout
from voltrl.algorithms.actor_critic import ActorCriticAlgorithm
from voltrl.algorithms.experience import Experience
from voltrl.objectives import losses
from voltrl.settings import A2CSettings, PolicySettings

# The clip leaves a bad action's ratio unbounded, so one old sample could swamp a whole batch.
_LARGEST_LOG_RATIO = math.log(20)


class A2C(ActorCriticAlgorithm):
    """One gradient step on each rollout (arXiv:1602.01783).

    Its objective is PPO's, against the policy that acted. On fresh samples every ratio is 1, so
    nothing is clipped, and that is the plain policy gradient.

    Args:
        algo: the settings of the update.
        policy: the settings of the networks.
    """

    def __init__(
        self, algo: A2CSettings | None = None, policy: PolicySettings | None = None
    ) -> None:
        super().__init__(algo or A2CSettings(), policy)

    def training_step(self, rollout: Rollout, batch_idx: int) -> None:
        metrics, groups = self.lag(rollout), self.experience(rollout.groups)
        if self.warmed_up:
            with self.without_autocast():
                self.update(groups, [torch.ones_like(group.valid) for group in groups])
            metrics |= self.noted()
        self.update_normalizers(groups)
        self.progress.updates += 1
        self.finish_step(rollout.env_steps, rollout.episodes, metrics)

    def update(self, groups: list[Experience], weights: list[Tensor]) -> list[Tensor]:
        """Take one step on the weighted losses. Returns each group's advantages."""
        sums, advantages, targets = zip(*map(self._summed_loss, groups, weights), strict=True)
        if per_rank := self.decisions_per_rank(groups):
            self.descend(torch.stack(sums).sum() / per_rank)
        # This changes the critic's weights, which the gradient needed as they were.
        for group, target in zip(groups, targets, strict=True):
            self.rescale_critic(group, target)
        return list(advantages)

    def _summed_loss(self, group: Experience, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, and the advantages and value targets behind it."""
        valid, now = group.valid, group.score_whole()
        value, advantage, target = self.estimate(group, now)
        self.note(explained_variance=losses.explained_variance(value[valid], target[valid]))
        predicted, wanted = now.value[valid], group.network.value_head.normalizer(target[valid])
        loss = self.decision_losses(
            (now.log_prob - group.rows["log_prob"])[valid].clamp(max=_LARGEST_LOG_RATIO),
            self.standardized(advantage, group)[valid],
            losses.value_loss(predicted, predicted, wanted, None, self.algo.huber_delta),
            now.entropy[valid],
        )
        return (weight[valid] * loss).sum(), advantage, target
