"""Asynchronous proximal policy optimisation, and its form for several agents."""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from voltrl import PolicyOutput, TrainBatch
from voltrl.algorithms.ppo.settings import APPOSettings, MAPPOSettings
from voltrl.learning.actor_critic import ActorCriticAlgorithm
from voltrl.objectives import losses
from voltrl.settings import PolicySettings


class Targets(NamedTuple):
    """What is fixed through an update, each [agents, steps]. Values are in the critic's units."""

    log_prob: Tensor
    value: Tensor
    value_target: Tensor
    advantage: Tensor


class APPO(ActorCriticAlgorithm):
    """PPO (arXiv:1707.06347) for samples that older weights may have collected.

    It separates the two jobs of PPO's old policy (arXiv:2110.00641). The ratio is clipped against
    the policy at the start of the update, and a capped importance weight makes up for the gap
    between that and the policy that acted. With fresh samples the weight is 1, and this is PPO.
    """

    algo: APPOSettings

    def __init__(
        self, algo: APPOSettings | None = None, policy: PolicySettings | None = None
    ) -> None:
        super().__init__(algo or APPOSettings(), policy)

    def learn(self, batches: list[TrainBatch]) -> None:
        targets = {batch.group: self._targets(batch) for batch in batches}
        for _ in range(self.algo.epochs):
            for minibatch in self.minibatches(batches, self.algo.minibatch_size):
                group_losses = [
                    self._loss(targets[batch.group], indices, output)
                    for batch, indices, output in minibatch.groups
                ]
                self.optimize(self.mean_loss(minibatch, group_losses))

    def _targets(self, batch: TrainBatch) -> Targets:
        algo, valid = self.algo, batch.valid
        old = batch.evaluate_actions(algo.minibatch_size)
        value, advantage, target = self.compute_advantages(batch, old)
        ratio = (old.log_prob - batch.steps["log_prob"]).exp()
        weight = ratio.clamp(max=1 if algo.advantage == "vtrace" else algo.max_importance_weight)
        # The weight is positive, so it can be folded into the advantage before the clipping.
        advantage = weight * self.normalize_advantages(advantage, batch)
        self.update_value_norm(batch, target)
        self.record(
            explained_variance=losses.explained_variance(value[valid], target[valid]),
            behavior_ratio_error=(ratio[valid] - 1).abs(),
        )
        in_critics_units = batch.network.value_head.normalizer
        return Targets(old.log_prob, in_critics_units(value), in_critics_units(target), advantage)

    def _loss(self, targets: Targets, indices: Tensor, new: PolicyOutput) -> Tensor:
        old = Targets(*(whole.take(indices) for whole in targets))
        value_loss = losses.value_loss(
            new.value, old.value, old.value_target, self.algo.value_clip, self.algo.huber_delta
        )
        log_ratio = new.log_prob - old.log_prob
        return self.compute_loss(log_ratio, old.advantage, value_loss, new.entropy)

    def compute_loss(
        self, log_ratio: Tensor, advantage: Tensor, value_loss: Tensor, entropy: Tensor
    ) -> Tensor:
        """For each decision: the clipped objective, the value loss and the entropy bonus."""
        policy_loss = losses.clipped_policy_loss(log_ratio, advantage, self.scheduled_clip())
        self.record_losses(policy_loss, value_loss, entropy, log_ratio)
        return policy_loss + self.algo.value_weight * value_loss - self.weighted_entropy(entropy)


class MAPPO(APPO):
    """PPO whose critic sees more than its actors do (arXiv:2103.01955).

    The update is `APPO`'s. Like agents share an actor and a critic, and each agent is valued for
    its own rewards. Here `policy.critic="auto"` means central, and "separate" makes this IPPO.
    """

    def __init__(
        self, algo: MAPPOSettings | None = None, policy: PolicySettings | None = None
    ) -> None:
        policy = policy or PolicySettings()
        if policy.critic == "auto":
            policy = replace(policy, critic="central")
        super().__init__(algo or MAPPOSettings(), policy)

    def grad_clip_groups(self) -> list[list[Tensor]]:
        # Adam treats each weight alone, so this equals the paper's optimiser for each network.
        return [part for each in self.policy.networks.values() for part in each.parameter_groups()]
