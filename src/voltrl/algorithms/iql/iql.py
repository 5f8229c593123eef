"""Implicit Q-learning."""

import math

import torch
from torch import Tensor

from voltrl.algorithms.iql.network import ImplicitQNetwork
from voltrl.algorithms.iql.settings import IQLSettings
from voltrl.learning.batch import TrainBatch
from voltrl.learning.fine_tuning import Pretrained
from voltrl.learning.off_policy import OffPolicyAlgorithm
from voltrl.learning.transition_batch import Drawn, TransitionBatch
from voltrl.settings.policy import OffPolicyNetworkSettings
from voltrl.utils.flat import Flat

_LARGEST_WEIGHT = 100
_USUAL_UPDATES = 10_000


class IQL(OffPolicyAlgorithm):
    """Values only recorded actions, and imitates the better of them (arXiv:2110.06169).

    Its `beta` applies to standardised advantages, so the rewards' units do not matter. Under
    `learn/` it logs `value_loss`, `q_loss`, `policy_loss`, `entropy`, and `q` in reward units.
    """

    algo: IQLSettings
    network_class = ImplicitQNetwork

    def __init__(
        self, algo: IQLSettings | None = None, policy: OffPolicyNetworkSettings | None = None
    ) -> None:
        super().__init__(algo or IQLSettings(), policy)

    def compute_loss(self, batch: TransitionBatch) -> tuple[Tensor, Tensor]:
        network, algo = batch.network, self.algo
        distribution, _, value, _ = network(batch.inputs, batch.mask)
        with torch.no_grad():
            q = batch.target(batch.inputs, batch.raw_action).amin(1)
            target = self._target(batch)
            weight = imitation_weights(q - value, algo.beta)
        value_loss = expectile_loss(q - value, algo.expectile)
        error = network.critic(batch.inputs, batch.raw_action) - target[:, None]
        q_loss = error.square().mean(1)
        policy_loss = -weight * distribution.log_prob(batch.raw_action)
        self.record(value_loss=value_loss, q_loss=q_loss, policy_loss=policy_loss)
        self.record(q=q / network.rewards.scale, entropy=distribution.entropy())
        loss = (batch.weights * (value_loss + q_loss + policy_loss)).mean()
        return loss, error.detach().abs().mean(1)

    def choices_for(self, sample: Drawn) -> Tensor:
        """How fully targets are corrected for the data's later actions.

        Plain sums of rewards tell good actions from bad much sooner, so the correction comes in
        over the middle third of the run.
        """
        share = 3 * self.progress.updates / (self.total_steps or _USUAL_UPDATES) - 1
        return torch.full((), min(max(share, 0.0), 1.0), device=self.device)

    def _target(self, batch: TransitionBatch) -> Tensor:
        next_value = batch.network(batch.next_inputs, batch.next_mask)[2]
        if (later := batch.between) is None:
            return batch.td_target(next_value, self.gamma)
        # A plain sum of the later rewards would charge an action with the data's later mistakes.
        value = batch.network(later.inputs, later.mask)[2]
        q = batch.target(later.inputs, later.raw_action).amin(1)
        return batch.corrected_target(next_value, self.gamma, value, batch.choices * (value - q))

    @property
    def reads_steps_between(self) -> bool:
        return True

    @classmethod
    def fine_tuning_defaults(cls, source: Pretrained) -> Flat:
        # The data already hold the policy near actions that the critics know.
        return super().fine_tuning_defaults(source) | {"algo.anchor_updates": 0}

    def update_normalizers(self, groups: list[TrainBatch]) -> None:
        super().update_normalizers(groups)
        for network in self.networks.values():
            network.value_head.reward_scale.copy_(network.rewards.scale)


def expectile_loss(error: Tensor, expectile: float) -> Tensor:
    """A squared error that counts `expectile` where it is positive, and the rest of 1 elsewhere."""
    return torch.where(error > 0, expectile, 1 - expectile) * error.square()


def imitation_weights(advantage: Tensor, beta: float) -> Tensor:
    """Weights [rows] with a mean of 1, which do not depend on the rewards' units."""
    variance, mean = torch.var_mean(advantage, correction=0)
    standardized = (advantage - mean) * (variance + 1e-20).rsqrt()
    weight = (beta * standardized).clamp(max=math.log(_LARGEST_WEIGHT)).exp()
    return weight / weight.mean()
