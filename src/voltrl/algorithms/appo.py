"""Asynchronous proximal policy optimisation."""

import math
import time
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer

from voltrl.acting.sampler import Rollout
from voltrl.algorithms.base import Algorithm
from voltrl.algorithms.experience import Experience, Scores
from voltrl.data.ranks import sum_over_ranks
from voltrl.objectives import advantages, losses
from voltrl.objectives.moments import moments_of
from voltrl.settings import APPOSettings, PolicySettings


class Targets(NamedTuple):
    """What stays fixed through an update, each [slots, rows]. Values are in the critic's units."""

    log_prob: Tensor
    value: Tensor
    value_target: Tensor
    advantage: Tensor


class APPO(Algorithm):
    """PPO (arXiv:1707.06347) for samples that older weights may have collected.

    It separates the two jobs of PPO's old policy (arXiv:2110.00641). The ratio is clipped against
    the policy at the start of the update, and a capped importance weight makes up for the gap
    between that and the policy that acted. With fresh samples the weight is 1, and this is PPO.

    Args:
        algo: the settings of the update.
        policy: the settings of the networks.
    """

    def __init__(
        self, algo: APPOSettings | None = None, policy: PolicySettings | None = None
    ) -> None:
        self.algo = algo or APPOSettings()
        super().__init__(self.algo, policy)
        self._figures: dict[str, list[Tensor]] = defaultdict(list)

    def configure_optimizers(self) -> Optimizer:
        scales_loss = getattr(self.trainer.precision_plugin, "scaler", None) is not None
        # A fused step would unscale float16 gradients by itself, after they had been clipped.
        return torch.optim.Adam(self.parameters(), self.algo.lr, eps=1e-5, fused=not scales_loss)

    def on_train_start(self) -> None:
        self._clipped_together = self.clipped_together()
        for network in self.policy.networks.values():
            network.value_head.reward_scale.fill_(self.algo.reward_scale)

    def training_step(self, rollout: Rollout, batch_idx: int) -> None:
        metrics = self._lag(rollout)
        groups = [
            Experience(sequences, self.policy.networks[name], self.algo.chunk_length)
            for name, sequences in rollout.groups.items()
        ]
        if self.progress.env_steps >= self.policy_settings.normalizer_warmup_steps:
            # The policy chooses its own precision, and the losses need float32.
            with torch.autocast(self.device.type, enabled=False):
                metrics |= self._update(groups)
        # Only now, so that the update saw each observation just as the actor did.
        for group in groups:
            group.network.update_normalizers(group.seen, group.decisions, sum_over_ranks)
        self.progress.updates += 1
        self.finish_step(rollout.env_steps, rollout.episodes, metrics)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        limit = self.algo.max_grad_norm or math.inf
        norms = [clip_grad_norm_(part, limit, foreach=True) for part in self._clipped_together]
        self._note(grad_norm=torch.stack(norms).norm())

    def clipped_together(self) -> list[list[Tensor]]:
        """The sets of weights whose gradients `max_grad_norm` limits, each set by itself."""
        return [list(self.parameters())]

    def _update(self, groups: list[Experience]) -> dict[str, float]:
        algo, ranks = self.algo, self.trainer.world_size
        targets = [self._targets(group) for group in groups]

        # Counting over all ranks makes them take equal numbers of steps, and gives every decision
        # the same weight, however unevenly the decisions fall among ranks and minibatches.
        own = torch.tensor(sum(len(group.decisions) for group in groups), device=self.device)
        per_rank = int(sum_over_ranks(own)) / ranks
        count = math.ceil(per_rank / algo.minibatch_size)

        optimizer = self.optimizers()
        assert isinstance(optimizer, Optimizer)
        lr = self.scheduled(algo.lr, algo.lr_schedule)
        for parameters in optimizer.param_groups:
            parameters["lr"] = lr
        shuffling = torch.Generator().manual_seed(
            hash((self.data.seed, self.global_rank, self.progress.updates))
        )
        for _ in range(algo.epochs if count else 0):
            passes = (group.minibatches(count, shuffling) for group in groups)
            for shares in zip(*passes, strict=True):
                loss = torch.stack(list(map(self._summed_loss, shares, targets))).sum()
                optimizer.zero_grad()
                self.manual_backward(loss * (count / per_rank))
                optimizer.step()

        figures, self._figures = self._figures, defaultdict(list)
        means = {name: float(torch.hstack(parts).float().mean()) for name, parts in figures.items()}
        return {"learn/lr": lr, **{f"learn/{name}": mean for name, mean in means.items()}}

    def _targets(self, group: Experience) -> Targets:
        algo, rows, valid = self.algo, group.rows, group.valid
        critic = group.network.value_head
        now = group.score_all(algo.minibatch_size)
        value = critic.normalizer.restore(now.value)
        drift = now.log_prob - rows["log_prob"]
        ratio = drift.exp()

        reward = rows["reward"]
        if algo.reward_clip is not None:
            reward = reward.clamp(-algo.reward_clip, algo.reward_clip)
        outcome = (reward * algo.reward_scale, value, rows["terminated"], valid)
        if algo.advantage == "vtrace":
            advantage, target = advantages.vtrace(*outcome, ratio, algo.gamma, algo.gae_lambda)
            weight = ratio.clamp(max=1)
        else:
            advantage, target = advantages.gae(*outcome, algo.gamma, algo.gae_lambda)
            weight = ratio.clamp(max=algo.max_importance_weight)

        if algo.normalize_advantages:
            _, mean, variance = moments_of(advantage[valid], sum_over_ranks)
            advantage = (advantage - mean) / variance.sqrt().clamp(min=algo.min_advantage_std)
        if self.policy_settings.normalize_values:
            critic.update(moments_of(target[valid], sum_over_ranks))
        self._note(
            explained_variance=losses.explained_variance(value[valid], target[valid]),
            behavior_ratio_error=(ratio[valid] - 1).abs(),
        )
        # The weight is positive, so it can be folded into the advantage before the clipping.
        return Targets(
            now.log_prob, critic.normalizer(value), critic.normalizer(target), weight * advantage
        )

    def _summed_loss(self, share: tuple[Tensor, Scores], targets: Targets) -> Tensor:
        algo = self.algo
        numbers, scores = share
        clip = self.scheduled(algo.clip, algo.clip_schedule)
        entropy_weight = self.scheduled(algo.entropy_weight, algo.entropy_schedule)
        old = Targets(*(rows.take(numbers) for rows in targets))

        log_ratio = scores.log_prob - old.log_prob
        policy_loss = losses.clipped_policy_loss(log_ratio, old.advantage, clip)
        value_loss = losses.value_loss(
            scores.value, old.value, old.value_target, algo.value_clip, algo.huber_delta
        )
        loss = torch.add(policy_loss, value_loss, alpha=algo.value_weight)
        if entropy_weight:
            loss = loss - entropy_weight * scores.entropy

        log_ratio = log_ratio.detach()
        self._note(
            policy_loss=policy_loss,
            value_loss=value_loss,
            entropy=scores.entropy,
            kl=losses.approximate_kl(log_ratio),
            clip_fraction=log_ratio.expm1().abs() > clip,
        )
        return loss.sum()

    def _note(self, **figures: Tensor) -> None:
        for name, figure in figures.items():
            self._figures[name].append(figure.detach())

    def _lag(self, rollout: Rollout) -> dict[str, float]:
        """How old the samples are, as learning from them begins."""
        made_with = [part.rows["version"][part.rows["valid"]] for part in rollout.groups.values()]
        updates = self.version - torch.cat(made_with).double()
        now = time.time()
        return {
            "lag/updates": float(updates.mean()),
            "lag/updates_max": max(updates.tolist(), default=0),
            "lag/seconds": now - (rollout.began_at + rollout.ended_at) / 2,
            "lag/seconds_max": now - rollout.began_at,
        }
