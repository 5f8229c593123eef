"""Soft actor-critic."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import pad

from voltrl.algorithms.sac.network import SoftActorCritic
from voltrl.algorithms.sac.settings import SACNetworkSettings, SACSettings
from voltrl.data.base import DataModule
from voltrl.learning.batch import TrainBatch
from voltrl.learning.fine_tuning import Pretrained
from voltrl.learning.off_policy import OffPolicyAlgorithm
from voltrl.learning.transition_batch import Drawn, TransitionBatch
from voltrl.objectives.ranks import copy_from_first_rank, sum_over_ranks
from voltrl.policies.actor import NoiseCorrelation
from voltrl.policies.network import ActionValueNetwork
from voltrl.policies.sizes import PolicySize
from voltrl.settings import SetupError
from voltrl.utils.flat import Flat
from voltrl.utils.memory import Need, blame

_LASTING_NOISE = 0.8
_TEMPERATURE_OF_A_CLONE = 0.003


class Noise(NamedTuple):
    """The standard normal draws of one update."""

    between: Tensor | None
    following: Tensor
    actor: Tensor | None
    """None if the actor does not learn in this update."""


class SAC(OffPolicyAlgorithm):
    """Maximises the return and the entropy, whose weight is learned (arXiv:1812.05905).

    The critics', the actor's and the temperature's losses each reach only their own weights, so
    one step on their sum trains all three.

    `policy.value` is the critics' mean for the greedy action, with every later step's entropy
    bonus. A target's later rewards come from the policy that acted then, so keep `n_step` small.

    Under `learn/` it logs `q` in reward units; `value_loss`, `policy_loss` and `dynamics_loss`; the
    `entropy` for each number of the action, and its `temperature`; and the samples' `replay_age` in
    updates and `replay_weight`. It also logs `updates` and the stored `replay/transitions`.
    """

    algo: SACSettings
    network_class = SoftActorCritic

    def __init__(
        self, algo: SACSettings | None = None, policy: SACNetworkSettings | None = None
    ) -> None:
        super().__init__(algo or SACSettings(), policy)
        if self.policy_settings.critic == "shared":
            raise SetupError("SAC's critics have their own layers. Set policy.critic=auto.")

    def choices_for(self, sample: Drawn) -> Noise:
        size, generator = len(sample.weights), self.sampling_generator(self.device)

        def noise(rows: int) -> Tensor:
            shape = (rows, sample.steps["raw_action"].shape[1])
            return torch.randn(shape, generator=generator, device=self.device)

        between = None if sample.between is None else noise(len(sample.between["raw_action"]))
        return Noise(between, noise(size), noise(size) if self._actor_learns else None)

    def compute_loss(self, batch: TransitionBatch) -> tuple[Tensor, Tensor]:
        noise: Noise = batch.choices
        loss, error, features = self.critic_loss(batch, noise.following, noise.between)
        if noise.actor is not None:
            loss = loss + self.actor_loss(batch, features, noise.actor)
        return loss, error

    def critic_loss(
        self, batch: TransitionBatch, noise: Tensor, noise_between: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The critics' loss, their absolute TD errors, and their features for the actor's loss."""
        network, critic = batch.network, batch.network.critic
        features = critic.encode(batch.inputs)
        with torch.no_grad():
            next_action, next_log_prob = network.act(batch.next_inputs)[0].with_log_prob(noise)
            if batch.between is not None:
                # The soft return has a bonus at every step, also at those that a target sums over.
                _, log_prob = network.act(batch.between.inputs)[0].with_log_prob(noise_between)
                bonus = -network.log_temperature.exp() * log_prob.view(len(noise), -1)
                batch = batch._replace(reward=batch.reward + pad(bonus, (1, 0)))
        if self.algo.critic_form == "crossq":
            next_features = critic.encode(batch.next_inputs).detach()
            # One batch, so that both halves are normalised by the same statistics.
            both = torch.cat([features, next_features]), torch.cat([batch.raw_action, next_action])
            now, later = critic.by_batch(*both).chunk(2)
        else:
            next_features = batch.target.encode(batch.next_inputs)
            now, later = (
                critic(features, batch.raw_action),
                batch.target(next_features, next_action),
            )
        with torch.no_grad():
            soft_value = self._value(network, later) - network.log_temperature.exp() * next_log_prob
            target = batch.td_target(soft_value, self.gamma)
            change = (next_features - features)[:, None]

        q, predicted = now.split([1, change.shape[2]], 2)
        error = q[..., 0] - target[:, None]
        value_loss = error.square().mean(1)
        # After a termination there is no next observation.
        dynamics_loss = (predicted - change).square().mean((1, 2)).masked_fill(batch.terminated, 0)
        self.record(value_loss=value_loss, dynamics_loss=dynamics_loss)
        self.record(q=q.detach() / network.rewards.scale)
        loss = value_loss.add(dynamics_loss, alpha=self.algo.dynamics_weight)
        return (batch.weights * loss).mean(), error.detach().abs().mean(1), features.detach()

    def actor_loss(self, batch: TransitionBatch, features: Tensor, noise: Tensor) -> Tensor:
        """The actor's loss, plus one that raises the temperature while the entropy is too low."""
        network = batch.network
        temperature = network.log_temperature.detach().exp()
        distribution = network.act(batch.inputs)[0]
        action, log_prob = distribution.with_log_prob(noise)
        # The critics pass gradients to the action, and none to their own weights.
        frozen = {name: weight.detach() for name, weight in network.critic.named_parameters()}
        value = self._value(
            network, functional_call(network.critic, frozen, (features, action), tie_weights=False)
        )
        policy_loss = temperature * log_prob - value
        if batch.anchor is not None:
            distance = distribution.total((distribution.mode() - batch.anchor.raw_action).square())
            policy_loss = policy_loss + batch.anchor.weight * distance
        free = distribution.free
        numbers = action.shape[1] if free is None else free.sum().clamp(min=1)
        entropy = -log_prob.detach() / numbers
        self.record(policy_loss=policy_loss, entropy=entropy, temperature=temperature)
        excess = entropy.mean() - self.algo.target_entropy
        if network.memory_size:
            # Chunks have padding, and hold an episode's first decisions too seldom.
            policy_loss = batch.weights * policy_loss
            excess = (batch.weights * (entropy - self.algo.target_entropy)).mean()
        return policy_loss.mean() + (network.log_temperature * excess).sum()

    def update_normalizers(self, groups: list[TrainBatch]) -> None:
        super().update_normalizers(groups)
        for batch in groups:
            count = sum_over_ranks((batch.steps["terminated"] & batch.valid).sum())
            # Under hindsight, too, the critics' mean would be far too high.
            count = count + bool(self.hindsight)
            batch.network.get_buffer("has_terminated").add_(count).clamp_(max=1)

    def finish_step(self, *arguments: Any) -> None:
        # Each rank's batch norm has seen other samples, and only the first one's is saved.
        critics = (network.critic for network in self.networks.values())
        copy_from_first_rank([x for critic in critics for x in critic.buffers()])
        super().finish_step(*arguments)

    def resting_weights(self) -> Sequence[Tensor]:
        return () if self._actor_learns else self._actor_weights

    def on_train_start(self) -> None:
        super().on_train_start()
        self._actor_weights = [
            w for name, w in self.policy.named_parameters() if ".critic." not in name
        ]

    @classmethod
    def fine_tuning_defaults(cls, source: Pretrained) -> Flat:
        own: Flat = {"algo.initial_temperature": None}
        if source.gives_only_an_actor(cls.network_class):
            own = {"algo.initial_temperature": _TEMPERATURE_OF_A_CLONE, "algo.squash_mean": False}
        return super().fine_tuning_defaults(source) | own

    @torch.no_grad()
    def start_from(self, source: Pretrained) -> None:
        super().start_from(source)
        for network in self.policy.groups:
            network.get_buffer("has_terminated").zero_()
            if self.policy_settings.initial_std:
                network.get_parameter("spread.weight").zero_()
            if temperature := self.algo.initial_temperature:
                network.get_parameter("log_temperature").fill_(math.log(temperature))

    @torch.no_grad()
    def convert_values(self, network: ActionValueNetwork, factor: Tensor) -> None:
        super().convert_values(network, factor)
        if self.algo.initial_temperature is None:
            network.get_parameter("log_temperature").add_(factor.log())

    def make_target(self, network: ActionValueNetwork) -> nn.Module:
        return nn.Module() if self.algo.critic_form == "crossq" else super().make_target(network)

    def network_args(self) -> dict[str, Any]:
        names: tuple[str, ...] = ("critic_form", "critic_hidden", "initial_temperature")
        names += ("squash_mean",) * (not self.algo.squash_mean)
        return {name: getattr(self.algo, name) for name in names}

    def lr_factors(self) -> dict[Tensor, float]:
        factor = self.algo.temperature_lr / self.algo.lr if self.algo.lr else 0
        return {each.get_parameter("log_temperature"): factor for each in self.policy.groups}

    def update_needs(self, data: DataModule, size: PolicySize) -> list[Need]:
        # Two critics, each with its weights, their gradients and the optimiser's two moments.
        weights = sum(a * b for a, b in pairwise([1, *self.algo.critic_hidden])) * 2 * 4 * 4
        wide = Need(weights, blame("algo.", self.algo, "critic_hidden"), "device")
        return [*super().update_needs(data, size), wide]

    @property
    def reads_steps_between(self) -> bool:
        return self.algo.correct_returns

    @property
    def noise_correlation(self) -> NoiseCorrelation:
        given, updates = self.algo.noise_correlation, self.algo.correlated_updates
        if given == "auto":
            return NoiseCorrelation(_LASTING_NOISE, updates, only_while_flat=True)
        return NoiseCorrelation(given, updates)

    @property
    def _actor_learns(self) -> bool:
        return not (self.progress.updates + 1) % self.algo.actor_every

    def _value(self, network: Any, outputs: Tensor) -> Tensor:
        q, pessimism = outputs[..., 0], self.algo.pessimism
        weight = network.has_terminated if pessimism is None else pessimism
        return torch.lerp(q.mean(1), q.amin(1), weight)
