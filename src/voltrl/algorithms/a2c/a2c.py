"""Advantage actor-critic, on fresh rollouts and on prioritized replay."""

import math

import torch
from torch import Tensor

from voltrl.algorithms.a2c.settings import A2CPERSettings, A2CSettings
from voltrl.data.buffered import ReplayRollout
from voltrl.learning.actor_critic import ActorCriticAlgorithm
from voltrl.learning.batch import Minibatch, PolicyOutput, TrainBatch
from voltrl.objectives import losses
from voltrl.replay.buffer import PriorityUpdates, ReplayBuffer
from voltrl.settings import PolicySettings
from voltrl.utils.devices import CPU, move, to_device

# The clip leaves a bad action's ratio unbounded, so one old sample could swamp a whole batch.
_LARGEST_LOG_RATIO = math.log(20)


class A2C(ActorCriticAlgorithm):
    """One gradient step on each rollout (arXiv:1602.01783).

    Its objective is PPO's, against the policy that acted. On fresh samples every ratio is 1, so
    nothing is clipped, and that is the plain policy gradient.

    A sample whose ratio is above 20 gives no policy gradient, so that one old sample cannot swamp a
    batch. With a memory, the gradient flows through the whole rollout.

    It logs PPO's losses. Its `learn/kl` and `learn/clip_fraction` compare with the policy that
    acted.
    """

    def __init__(
        self, algo: A2CSettings | None = None, policy: PolicySettings | None = None
    ) -> None:
        super().__init__(algo or A2CSettings(), policy)

    def learn(self, batches: list[TrainBatch]) -> None:
        self.update(batches, [torch.ones_like(batch.valid) for batch in batches])

    def update(self, groups: list[TrainBatch], weights: list[Tensor]) -> list[Tensor]:
        """Take one step on the groups' weighted losses. Returns each one's advantages."""
        advantages, targets, decisions, group_losses = [], [], [], []
        for batch, weight in zip(groups, weights, strict=True):
            own, whole = batch.at_decisions, batch.evaluate_with_grad()
            value, advantage, target = self.compute_advantages(batch, whole)
            self.record(explained_variance=losses.explained_variance(own(value), own(target)))

            output = PolicyOutput(*map(own, whole))
            wanted = batch.network.value_head.normalizer(own(target))
            loss = self.compute_loss(
                (output.log_prob - own(batch.steps["log_prob"])).clamp(max=_LARGEST_LOG_RATIO),
                own(self.normalize_advantages(advantage, batch)),
                losses.value_loss(output.value, output.value, wanted, None, self.algo.huber_delta),
                output.entropy,
            )
            group_losses.append(own(weight) * loss)
            decisions.append((batch, batch.decisions, output))
            advantages.append(advantage)
            targets.append(target)

        if per_rank := self.decisions_per_rank(groups):
            minibatch = Minibatch([], 1 / per_rank, decisions)
            self.optimize(self.mean_loss(minibatch, group_losses))
        # The value normaliser rescales the critic's weights, so it must wait for the gradient step.
        for batch, target in zip(groups, targets, strict=True):
            self.update_value_norm(batch, target)
        return advantages

    def compute_loss(
        self, log_ratio: Tensor, advantage: Tensor, value_loss: Tensor, entropy: Tensor
    ) -> Tensor:
        """For each decision: the policy gradient, the value loss and the entropy bonus."""
        policy_loss = losses.clipped_policy_loss(log_ratio, advantage, self.scheduled_clip())
        self.record_losses(policy_loss, value_loss, entropy, log_ratio)
        return policy_loss + self.algo.value_weight * value_loss - self.weighted_entropy(entropy)


class A2CPER(A2C):
    """`A2C`'s update on sequences drawn by priority (arXiv:1511.05952).

    One `training_step` stores a rollout, and makes as many updates as `replay.ratio` allows for it.

    A priority is computed when its sequence is stored, and again whenever it is drawn. Importance
    weights are divided by the batch's largest. It also logs `updates`, the stored
    `replay/sequences`, and the samples' `learn/replay_age` in updates and `learn/replay_weight`.
    """

    def __init__(
        self, algo: A2CPERSettings | None = None, policy: PolicySettings | None = None
    ) -> None:
        super().__init__(algo or A2CPERSettings(), policy)

    def training_step(self, rollout: ReplayRollout, batch_idx: int) -> None:  # type: ignore[override]
        metrics, buffers = self.lag(rollout), rollout.buffers
        with self.without_autocast():
            self._store(rollout)
            with PriorityUpdates() as priorities:
                for _ in range(rollout.updates if self.warmed_up else 0):
                    self._replay(buffers, priorities)
        metrics["replay/sequences"] = sum(map(len, buffers.values()))
        self.finish_step(rollout.env_steps, rollout.episodes, metrics | self.pop_metrics())

    @torch.no_grad()
    def _store(self, rollout: ReplayRollout) -> None:
        batches = self.make_batches(rollout.groups)
        priorities = {
            batch.group: _priorities(
                batch, self.compute_advantages(batch, batch.evaluate_with_grad())[1]
            )
            for batch in batches
        }
        for name, own in move(priorities, CPU).items():
            rollout.buffers[name].add(rollout.groups[name], own)
        self.update_normalizers(batches)

    def _replay(self, buffers: dict[str, ReplayBuffer], priorities: PriorityUpdates) -> None:
        samples = {name: buffer.sample() for name, buffer in buffers.items()}
        batches = self.make_batches({name: sample.items for name, sample in samples.items()})
        weights = [
            to_device(samples[batch.group].weights, self.device)[:, None].expand_as(batch.valid)
            for batch in batches
        ]
        for batch, advantage in zip(batches, self.update(batches, weights), strict=True):
            sample = samples[batch.group]
            priorities.put(buffers[batch.group], sample.indices, _priorities(batch, advantage))
            age = self.version - batch.at_decisions(batch.steps["version"])
            self.record(replay_age=age, replay_weight=sample.weights)
        self.progress.updates += 1


def _priorities(batch: TrainBatch, advantage: Tensor) -> Tensor:
    """Each sequence's mean absolute advantage, in the critic's units so that a floor can suit."""
    sizes = torch.where(batch.valid, advantage.abs(), 0) * batch.network.value_head.normalizer.scale
    return sizes.sum(1) / batch.valid.sum(1)
