"""Soft actor-critic."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from voltrl.algorithms.sac.network import SoftActorCritic
from voltrl.algorithms.sac.settings import SACSettings
from voltrl.collectors.noise import NoiseCorrelation
from voltrl.data.base import EnvDataModule
from voltrl.learning.off_policy import OffPolicyAlgorithm, TransitionBatch
from voltrl.policies.sizes import PolicySize
from voltrl.settings import SetupError
from voltrl.settings.memory import Need, blame
from voltrl.settings.policy import OffPolicyNetworkSettings


class SAC(OffPolicyAlgorithm):
    """Maximises the return and the entropy, whose weight is learned (arXiv:1812.05905).

    The critics', the actor's and the temperature's losses each reach only their own weights, so
    one step on their sum trains all three.
    """

    algo: SACSettings
    network_class = SoftActorCritic

    def __init__(
        self, algo: SACSettings | None = None, policy: OffPolicyNetworkSettings | None = None
    ) -> None:
        super().__init__(algo or SACSettings(), policy)
        if self.policy_settings.critic == "shared":
            raise SetupError("SAC's critics have their own layers. Set policy.critic=auto.")

    def compute_loss(self, batch: TransitionBatch) -> tuple[Tensor, Tensor]:
        network, critic = batch.network, batch.network.critic
        temperature = network.log_temperature.detach().exp()
        with torch.no_grad():
            next_action, next_log_prob = self._sample(network, batch.next_inputs, batch.raw_action)
        features = critic.encode(batch.inputs)
        if self.algo.critic_form == "crossq":
            # One batch, so that both halves are normalised by the same statistics.
            both = torch.cat([features, critic.encode(batch.next_inputs)])
            q, next_q = critic.by_batch(both, torch.cat([batch.raw_action, next_action])).chunk(2)
        else:
            q = critic(features, batch.raw_action)
            next_q = batch.target(batch.target.encode(batch.next_inputs), next_action)
        with torch.no_grad():
            soft_value = self._cautious(next_q) - temperature * next_log_prob
            target = batch.td_target(soft_value, self.algo.gamma)
        error = q - target[:, None]
        value_loss = error.square().mean(1)
        loss, error = (batch.weights * value_loss).mean(), error.detach().abs().mean(1)
        self.record(value_loss=value_loss, q=q.detach() / network.rewards.scale)
        if not self._actor_learns:
            return loss, error

        action, log_prob = self._sample(network, batch.inputs, batch.raw_action)
        with _frozen(critic):
            policy_loss = temperature * log_prob - self._cautious(critic(features.detach(), action))
        entropy = -log_prob.detach() / action.shape[1]
        temperature_loss = network.log_temperature * (entropy.mean() - self.algo.target_entropy)
        self.record(policy_loss=policy_loss, entropy=entropy, temperature=temperature)
        return loss + policy_loss.mean() + temperature_loss.sum(), error

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        if not self._actor_learns and self.trainer.world_size > 1:
            # DDP has given them gradients of 0, on which momentum would move them.
            for weight in self._actor_weights:
                weight.grad = None
        super().on_before_optimizer_step(optimizer)

    def on_train_start(self) -> None:
        super().on_train_start()
        self._actor_weights = [
            w for name, w in self.policy.named_parameters() if ".critic." not in name
        ]

    def make_target(self, network: Any) -> nn.Module:
        return nn.Module() if self.algo.critic_form == "crossq" else super().make_target(network)

    def network_args(self) -> dict[str, Any]:
        names = ("critic_form", "critic_hidden", "initial_temperature")
        return {name: getattr(self.algo, name) for name in names}

    def lr_factors(self) -> dict[Tensor, float]:
        factor = self.algo.temperature_lr / self.algo.lr if self.algo.lr else 0
        return {each.get_parameter("log_temperature"): factor for each in self.policy.groups}

    def update_needs(self, data: EnvDataModule, size: PolicySize) -> list[Need]:
        # Two critics, each with its weights, their gradients and the optimiser's two moments.
        weights = sum(a * b for a, b in pairwise([1, *self.algo.critic_hidden])) * 2 * 4 * 4
        wide = Need(weights, blame("algo.", self.algo, "critic_hidden"), "device")
        return [*super().update_needs(data, size), wide]

    @property
    def noise_correlation(self) -> NoiseCorrelation:
        return NoiseCorrelation(self.algo.noise_correlation, self.algo.correlated_updates)

    @property
    def _actor_learns(self) -> bool:
        return not (self.progress.updates + 1) % self.algo.actor_every

    def _sample(self, network: Any, inputs: list[Tensor], like: Tensor) -> tuple[Tensor, Tensor]:
        noise = torch.randn(like.shape, generator=self.sampling_generator()).to(like.device)
        return network.act(inputs)[0].with_log_prob(noise)

    def _cautious(self, q: Tensor) -> Tensor:
        return torch.lerp(q.mean(1), q.amin(1), self.algo.pessimism)


@contextmanager
def _frozen(module: nn.Module) -> Iterator[None]:
    """What it computes meanwhile has gradients for its inputs, and none for its weights."""
    trained = [weight for weight in module.parameters() if weight.requires_grad]
    for weight in trained:
        weight.requires_grad = False
    try:
        yield
    finally:
        for weight in trained:
            weight.requires_grad = True
