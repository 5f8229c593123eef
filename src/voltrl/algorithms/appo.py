"""Asynchronous proximal policy optimisation."""

from functools import partial
from typing import NamedTuple

from torch import Tensor

from voltrl.acting.sampler import Rollout
from voltrl.algorithms.actor_critic import ActorCriticAlgorithm
from voltrl.algorithms.experience import Experience, Scores
from voltrl.objectives import losses
from voltrl.settings import APPOSettings, PolicySettings


class Targets(NamedTuple):
    """What stays fixed through an update, each [slots, rows]. Values are in the critic's units."""

    log_prob: Tensor
    value: Tensor
    value_target: Tensor
    advantage: Tensor


class APPO(ActorCriticAlgorithm):
    """PPO (arXiv:1707.06347) for samples that older weights may have collected.

    It separates the two jobs of PPO's old policy (arXiv:2110.00641). The ratio is clipped against
    the policy at the start of the update, and a capped importance weight makes up for the gap
    between that and the policy that acted. With fresh samples the weight is 1, and this is PPO.

    Args:
        algo: the settings of the update.
        policy: the settings of the networks.
    """

    algo: APPOSettings

    def __init__(
        self, algo: APPOSettings | None = None, policy: PolicySettings | None = None
    ) -> None:
        super().__init__(algo or APPOSettings(), policy)

    def training_step(self, rollout: Rollout, batch_idx: int) -> None:
        metrics = self.lag(rollout)
        groups = self.experience(rollout.groups, self.algo.chunk_length)
        if self.warmed_up:
            with self.without_autocast():
                self._update(groups)
            metrics |= self.noted()
        self.update_normalizers(groups)
        self.progress.updates += 1
        self.finish_step(rollout.env_steps, rollout.episodes, metrics)

    def _update(self, groups: list[Experience]) -> None:
        targets = [self._targets(group) for group in groups]
        self.descend_in_minibatches(
            groups, self.algo.minibatch_size, self.algo.epochs, partial(self._summed_loss, targets)
        )

    def _targets(self, group: Experience) -> Targets:
        algo, valid = self.algo, group.valid
        now = group.score_all(algo.minibatch_size)
        value, advantage, target = self.estimate(group, now)
        ratio = (now.log_prob - group.rows["log_prob"]).exp()
        weight = ratio.clamp(max=1 if algo.advantage == "vtrace" else algo.max_importance_weight)
        # The weight is positive, so it can be folded into the advantage before the clipping.
        advantage = weight * self.standardized(advantage, group)
        self.rescale_critic(group, target)
        self.note(
            explained_variance=losses.explained_variance(value[valid], target[valid]),
            behavior_ratio_error=(ratio[valid] - 1).abs(),
        )
        in_critics_units = group.network.value_head.normalizer
        return Targets(now.log_prob, in_critics_units(value), in_critics_units(target), advantage)

    def _summed_loss(
        self, targets: list[Targets], group: int, numbers: Tensor, scores: Scores
    ) -> Tensor:
        old = Targets(*(rows.take(numbers) for rows in targets[group]))
        value_loss = losses.value_loss(
            scores.value, old.value, old.value_target, self.algo.value_clip, self.algo.huber_delta
        )
        log_ratio = scores.log_prob - old.log_prob
        return self.decision_losses(log_ratio, old.advantage, value_loss, scores.entropy).sum()
