"""What the algorithms that learn from advantages share."""

import time

import torch
from torch import Tensor

from voltrl.acting.sampler import Rollout
from voltrl.algorithms.experience import Experience, Scores
from voltrl.algorithms.gradient import GradientAlgorithm
from voltrl.data.ranks import sum_over_ranks
from voltrl.objectives import advantages, losses
from voltrl.objectives.moments import moments_by, moments_of
from voltrl.settings import SetupError
from voltrl.settings.algorithms import ActorCriticSettings


class ActorCriticAlgorithm(GradientAlgorithm):
    """The parts of an update. Tensors are [slots, rows] unless they are said to be flat."""

    algo: ActorCriticSettings

    def on_train_start(self) -> None:
        if self.algo.center_across_envs and self.data.env.num_envs < 2:
            raise SetupError(
                "algo.center_across_envs=true leaves nothing to learn from one environment. "
                "Raise env.num_envs, or set it to false."
            )
        super().on_train_start()
        for network in self.policy.networks.values():
            network.value_head.reward_scale.fill_(self.algo.reward_scale)

    @torch.no_grad()
    def estimate(self, group: Experience, now: Scores) -> tuple[Tensor, Tensor, Tensor]:
        """Values, advantages and value targets, all in the units of the scaled rewards."""
        algo, rows = self.algo, group.rows
        value = group.network.value_head.normalizer.restore(now.value)
        reward = rows["reward"]
        if algo.reward_clip is not None:
            reward = reward.clamp(-algo.reward_clip, algo.reward_clip)
        outcome = (reward * algo.reward_scale, value, rows["terminated"], group.valid)
        if algo.advantage == "vtrace":
            ratio = (now.log_prob - rows["log_prob"]).exp()
            return value, *advantages.vtrace(*outcome, ratio, algo.gamma, algo.gae_lambda)
        return value, *advantages.gae(*outcome, algo.gamma, algo.gae_lambda)

    def standardized(self, advantage: Tensor, group: Experience) -> Tensor:
        valid, agent, count = group.valid, group.rows["agent"], group.network.agents
        if self.algo.center_across_envs:
            steps = valid.shape[1]
            alike = agent * steps + torch.arange(steps, device=agent.device)
            mean = moments_by(advantage[valid], alike[valid], count * steps).mean
            advantage = advantage - mean[alike].float()
        if not self.algo.normalize_advantages:
            return advantage
        if self.algo.advantages_per_agent:
            _, mean, variance = moments_by(advantage[valid], agent[valid], count, sum_over_ranks)
            mean, variance = mean[agent].float(), variance[agent].float()
        else:
            _, mean, variance = moments_of(advantage[valid], sum_over_ranks)
        return (advantage - mean) / variance.sqrt().clamp(min=self.algo.min_advantage_std)

    def rescale_critic(self, group: Experience, target: Tensor) -> None:
        if self.policy_settings.normalize_values:
            group.network.value_head.update(moments_of(target[group.valid], sum_over_ranks))

    def decision_losses(
        self, log_ratio: Tensor, advantage: Tensor, value_loss: Tensor, entropy: Tensor
    ) -> Tensor:
        """The clipped objective, the value loss and the entropy bonus together. All are flat."""
        algo = self.algo
        clip = self.scheduled(algo.clip, algo.clip_schedule)
        entropy_weight = self.scheduled(algo.entropy_weight, algo.entropy_schedule)
        policy_loss = losses.clipped_policy_loss(log_ratio, advantage, clip)
        loss = torch.add(policy_loss, value_loss, alpha=algo.value_weight)
        if entropy_weight:
            loss = loss - entropy_weight * entropy

        log_ratio = log_ratio.detach()
        self.note(
            policy_loss=policy_loss,
            value_loss=value_loss,
            entropy=entropy,
            kl=losses.approximate_kl(log_ratio),
            clip_fraction=log_ratio.expm1().abs() > clip,
        )
        return loss

    def lag(self, rollout: Rollout) -> dict[str, float]:
        """How old the samples are, as they reach the learner."""
        made_with = [part.rows["version"][part.rows["valid"]] for part in rollout.groups.values()]
        updates = self.version - torch.cat(made_with).double()
        now = time.time()
        return {
            "lag/updates": float(updates.mean()),
            "lag/updates_max": max(updates.tolist(), default=0),
            "lag/seconds": now - (rollout.began_at + rollout.ended_at) / 2,
            "lag/seconds_max": now - rollout.began_at,
        }
