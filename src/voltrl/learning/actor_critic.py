"""What the algorithms that learn from advantages share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from voltrl.collectors.trajectories import Trajectories
from voltrl.learning.batch import PolicyOutput, TrainBatch
from voltrl.learning.fine_tuning import OTHER_UNITS, Pretrained
from voltrl.learning.gradient import GradientAlgorithm
from voltrl.objectives import advantages, losses
from voltrl.objectives.moments import moments_by, moments_of
from voltrl.policies.normalizers import ValueHead
from voltrl.settings import SetupError
from voltrl.settings.algorithms import ActorCriticSettings


class ActorCriticAlgorithm(GradientAlgorithm):
    """Advantages and their normalisation, for a network with a `value_head`."""

    algo: ActorCriticSettings
    _scheduled: Sequence[Tensor] = ()
    """The scheduled clip and entropy weight as tensors, for a fused step."""

    def on_train_start(self) -> None:
        if self.algo.center_across_envs and self.env_data.env.num_envs < 2:
            raise SetupError(
                "algo.center_across_envs=true leaves nothing to learn from one environment. "
                "Raise env.num_envs, or set it to false."
            )
        super().on_train_start()
        for network in self.policy.networks.values():
            if not hasattr(network, "value_head"):
                raise SetupError(f"{type(network).__name__} has no critic. Subclass ActorCritic.")
            network.value_head.reward_scale.fill_(self.algo.reward_scale)

    def start_from(self, source: Pretrained) -> None:
        super().start_from(source)
        for head in (part for part in self.policy.modules() if isinstance(part, ValueHead)):
            head.scale_values(self.algo.reward_scale / float(head.reward_scale))
            head.reward_scale.fill_(self.algo.reward_scale)
            if not self.policy_settings.normalize_values:
                head.drop_statistics()

    @torch.no_grad()
    def _match_rewards(self, batch: TrainBatch) -> None:
        """Bring a loaded critic to the size of this task's rewards, once there are any."""
        head, ends = batch.network.value_head, (batch.steps["terminated"], batch.valid)
        reward, nothing = self.scaled_rewards(batch), torch.zeros_like(batch.steps["reward"])

        def size_of(steps: Tensor) -> float:
            _, mean, variance = moments_of(batch.at_decisions(steps).double(), pooled=True)
            return float(variance + mean.square()) ** 0.5

        def size_of_sums(reward: Tensor, value: Tensor) -> float:
            return size_of(advantages.gae(reward, value, *ends, self.algo.gamma, 1)[0])

        if not (earned := size_of_sums(reward, nothing)):
            return
        self.unmatched_rewards.remove(batch.group)
        output = batch.evaluate_actions(self._minibatch_size(len(batch.decisions)))
        value = head.normalizer.restore(output.value)
        # Without rewards, the advantages are minus what the critic expects to be earned.
        expected = size_of_sums(nothing, value)
        # A rollout may hold only a small part of each return.
        returns = max(earned, size_of(value))
        if expected > OTHER_UNITS * earned:
            head.scale_values(earned / expected)
            head.normalizer.samples.zero_()
        elif not 1 / OTHER_UNITS < head.normalizer.root_mean_square / returns < OTHER_UNITS:
            head.normalizer.samples.zero_()
        if not self.policy_settings.normalize_values:
            head.drop_statistics()

    def lr_factors(self) -> dict[Tensor, float]:
        parts = (network.parameter_groups() for network in self.policy.networks.values())
        critics = (weight for groups in parts for critic in groups[1:] for weight in critic)
        return dict.fromkeys(critics, self.algo.critic_lr_factor)

    def scaled_rewards(self, batch: TrainBatch) -> Tensor:
        """The rewards to learn from. They are cached, so that an extension sees each batch once."""
        if "scaled_reward" not in batch.steps:
            reward = self.compute_rewards(batch, self.algo.reward_clip)
            batch.steps["scaled_reward"] = reward * self.algo.reward_scale
        return batch.steps["scaled_reward"]

    @torch.no_grad()
    def compute_advantages(
        self, batch: TrainBatch, output: PolicyOutput
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Values, advantages and value targets, all in the units of the scaled rewards."""
        algo = self.algo
        value = batch.network.value_head.normalizer.restore(output.value)
        outcome = (self.scaled_rewards(batch), value, batch.steps["terminated"], batch.valid)
        if algo.advantage == "vtrace":
            ratio = (output.log_prob - batch.steps["log_prob"]).exp()
            return value, *advantages.vtrace(*outcome, ratio, algo.gamma, algo.gae_lambda)
        return value, *advantages.gae(*outcome, algo.gamma, algo.gae_lambda)

    def normalize_advantages(self, advantage: Tensor, batch: TrainBatch) -> Tensor:
        """Centre and scale the advantages as the settings say, over all ranks."""
        own, agent, count = batch.at_decisions, batch.steps["agent"], batch.network.group.agents
        if self.algo.center_across_envs:
            steps = agent.shape[1]
            alike = agent * steps + torch.arange(steps, device=agent.device)
            mean = moments_by(own(advantage), own(alike), count * steps).mean
            advantage = advantage - mean[alike].float()
        if not self.algo.normalize_advantages:
            return advantage
        if self.algo.advantages_per_agent:
            _, mean, variance = moments_by(own(advantage), own(agent), count, pooled=True)
            mean, variance = mean[agent].float(), variance[agent].float()
        else:
            _, mean, variance = moments_of(own(advantage), pooled=True)
        std = variance.sqrt().clamp(min=self.algo.min_advantage_std)
        if share := self.algo.min_relative_advantage_std:
            returns = batch.network.value_head.normalizer
            std = std.maximum(share * returns.variance.sqrt().to(std.dtype))
        return (advantage - mean) / std

    def update_value_norm(self, batch: TrainBatch, target: Tensor) -> None:
        """Add these value targets to the statistics by which the critic's output is scaled."""
        if self.policy_settings.normalize_values:
            batch.network.value_head.update(moments_of(batch.at_decisions(target), pooled=True))

    def make_batches(
        self, groups: dict[str, Trajectories], chunk_length: int = 1
    ) -> list[TrainBatch]:
        if self.is_fused:
            # A fused step would keep the first value of a plain number.
            numbers = (self.scheduled_clip(), self._entropy_weight)
            self._scheduled = [torch.full((), float(x), device=self.device) for x in numbers]
        batches = super().make_batches(groups, chunk_length)
        for batch in batches:
            if batch.group in self.unmatched_rewards:
                self._match_rewards(batch)
        return batches

    def scheduled_clip(self) -> Any:
        """The present clip: a number, or a tensor inside a fused step."""
        if torch.compiler.is_compiling():
            return self._scheduled[0]
        return self.scheduled(self.algo.clip, self.algo.clip_schedule)

    def weighted_entropy(self, entropy: Tensor) -> Tensor | float:
        if torch.compiler.is_compiling():
            return self._scheduled[1] * entropy
        # An entropy that is multiplied by 0 would still cost a backward pass.
        return weight * entropy if (weight := self._entropy_weight) else 0

    @property
    def _entropy_weight(self) -> float:
        return self.scheduled(self.algo.entropy_weight, self.algo.entropy_schedule)

    def record_losses(
        self, policy_loss: Tensor, value_loss: Tensor, entropy: Tensor, log_ratio: Tensor
    ) -> None:
        log_ratio = log_ratio.detach()
        clipped = log_ratio.expm1().abs() > self.scheduled_clip()
        self.record(policy_loss=policy_loss, value_loss=value_loss, entropy=entropy)
        self.record(kl=losses.approximate_kl(log_ratio), clip_fraction=clipped)
