"""Asynchronous proximal policy optimisation, and its form for several agents."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

from torch import Tensor

from voltrl import Minibatch, PolicyOutput, TrainBatch
from voltrl.algorithms.ppo.self_imitation import Replayed, SelfImitation
from voltrl.algorithms.ppo.settings import APPOSettings, MAPPOSettings
from voltrl.data.base import DataModule
from voltrl.envs.env_spec import decision_bytes
from voltrl.envs.spaces import continuous_size
from voltrl.learning.actor_critic import ActorCriticAlgorithm
from voltrl.learning.algorithm import require_settings
from voltrl.objectives import losses
from voltrl.objectives.ranks import gather
from voltrl.policies.actor import NoiseCorrelation
from voltrl.policies.sizes import PolicySize
from voltrl.settings import PolicySettings, SetupError
from voltrl.utils.memory import Need, blame

_ENTROPY_WEIGHT = 0.005


class Targets(NamedTuple):
    """What an update holds fixed, each [agents, steps]. Values are in the critic's units."""

    log_prob: Tensor
    value: Tensor
    value_target: Tensor
    advantage: Tensor


class APPO(ActorCriticAlgorithm):
    """PPO (arXiv:1707.06347) for samples that older weights may have collected.

    It separates the two jobs of PPO's old policy (arXiv:2110.00641). The ratio is clipped against
    the policy at the start of the update, and a capped importance weight makes up for the gap
    between that and the policy that acted. With fresh samples the weight is 1, and this is PPO.

    In a turn-based game, a decision whose outcome is not yet known waits for the next rollout.
    """

    algo: APPOSettings

    def __init__(
        self, algo: APPOSettings | None = None, policy: PolicySettings | None = None
    ) -> None:
        super().__init__(algo or APPOSettings(), policy)
        if self.algo.sil_weight and self.policy_settings.recurrent != "none":
            raise SetupError(
                "Self-imitation replays single decisions, without the memory that led to them. "
                "Set algo.sil_weight=0, or policy.recurrent=none."
            )
        self.sil: dict[str, SelfImitation] = defaultdict(partial(SelfImitation, self.algo))
        """Each group's buffer for self-imitation, if that is on."""

    @property
    def noise_correlation(self) -> NoiseCorrelation:
        return NoiseCorrelation(self.algo.noise_correlation, self.algo.correlated_rollouts)

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.algo.entropy_weight == "auto":
            # Each number's noise earns the bonus, while the advantages are shared out among them.
            numbers = (continuous_size(x.action) for x in self.data.env_spec.groups.values())
            self.algo = replace(self.algo, entropy_weight=_ENTROPY_WEIGHT / max(1, *numbers))

    def learn(self, batches: list[TrainBatch]) -> None:
        targets = {batch.group: self._targets(batch) for batch in batches}
        for _ in range(self.algo.epochs):
            for minibatch in self.minibatches(
                batches, cast(int, self.algo.minibatch_size), targets
            ):
                self.minimize(self._loss, minibatch, self._replayed(batches))

    def _targets(self, batch: TrainBatch) -> Targets:
        algo, own = self.algo, batch.at_decisions
        old = batch.evaluate_actions(cast(int, algo.minibatch_size))
        batch.measures_bounds = bool(algo.bounds_weight)
        value, advantage, target = self.compute_advantages(batch, old)
        ratio = (old.log_prob - batch.steps["log_prob"]).exp()
        weight = ratio.clamp(max=1 if algo.advantage == "vtrace" else algo.max_importance_weight)
        # The weight is positive, so it can be folded into the advantage before the clipping.
        advantage = weight * self.normalize_advantages(advantage, batch)
        if algo.sil_weight:
            self.sil[batch.group].add(batch, self.scaled_rewards(batch), value)
        self.update_value_norm(batch, target)
        self.record(
            explained_variance=losses.explained_variance(own(value), own(target)),
            behavior_ratio_error=(own(ratio) - 1).abs(),
        )
        in_critics_units = batch.network.value_head.normalizer
        return Targets(old.log_prob, in_critics_units(value), in_critics_units(target), advantage)

    def _loss(self, minibatch: Minibatch, replayed: list[Replayed]) -> Tensor:
        pairs = zip(minibatch.targets, minibatch.groups, strict=True)
        group_losses = [self._loss_against(old, new) for old, (_, _, new) in pairs]
        loss = self.mean_loss(minibatch, group_losses)
        for sample in replayed:
            self.record(sil_loss=(imitation := sample.loss()))
            loss = loss + self.algo.sil_weight * imitation
        return loss

    def _loss_against(self, old: Targets, new: PolicyOutput) -> Tensor:
        value_loss = losses.value_loss(
            new.value, old.value, old.value_target, self.algo.value_clip, self.algo.huber_delta
        )
        log_ratio = new.log_prob - old.log_prob
        loss = self.compute_loss(log_ratio, old.advantage, value_loss, new.entropy)
        if self.algo.bounds_weight and new.out_of_bounds.requires_grad:
            loss = loss + self.algo.bounds_weight * new.out_of_bounds
        return loss

    def compute_loss(
        self, log_ratio: Tensor, advantage: Tensor, value_loss: Tensor, entropy: Tensor
    ) -> Tensor:
        """For each decision: the clipped objective, the value loss and the entropy bonus."""
        policy_loss = losses.clipped_policy_loss(log_ratio, advantage, self.scheduled_clip())
        self.record_losses(policy_loss, value_loss, entropy, log_ratio)
        return policy_loss + self.algo.value_weight * value_loss - self.weighted_entropy(entropy)

    def _replayed(self, batches: list[TrainBatch]) -> list[Replayed]:
        """A sample for self-imitation from each group that has anything to imitate."""
        kept = ((self.sil.get(batch.group), batch.network) for batch in batches)
        return [
            own.sample(network, self.sampling_generator(self.device))
            for own, network in kept
            if own
        ]

    def update_needs(self, data: DataModule, size: PolicySize) -> list[Need]:
        needs = super().update_needs(data, size)
        if self.algo.sil_weight:
            kept = sum(map(decision_bytes, data.env_spec.groups.values()))
            counts = {"sil_capacity": kept, "sil_batch_size": sum(size.activations.values())}
            for name, each in counts.items():
                bytes_ = getattr(self.algo, name) * each
                needs.append(Need(bytes_, blame("algo.", self.algo, name), "device"))
        return needs

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if self.algo.sil_weight:
            checkpoint["sil"] = gather({name: own.state_dict() for name, own in self.sil.items()})

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if self.algo.sil_weight and (ranks := checkpoint.get("sil")):
            for name, state in ranks[self.global_rank % len(ranks)].items():
                self.sil[name].load_state_dict(state)


class MAPPO(APPO):
    """PPO whose critic sees more than its actors do (arXiv:2103.01955).

    The update is `APPO`'s. Like agents share an actor and a critic, and each agent is valued for
    its own rewards. Here `policy.critic="auto"` means central, and "separate" makes this IPPO.
    """

    def __init__(
        self, algo: MAPPOSettings | None = None, policy: PolicySettings | None = None
    ) -> None:
        require_settings(type(self), algo, policy)
        policy = policy or PolicySettings()
        if policy.critic == "auto":
            policy = replace(policy, critic="central")
        super().__init__(algo or MAPPOSettings(), policy)

    def grad_clip_groups(self) -> list[list[Tensor]]:
        # Adam treats each weight alone, so this equals the paper's optimiser for each network.
        return [part for each in self.policy.networks.values() for part in each.parameter_groups()]
