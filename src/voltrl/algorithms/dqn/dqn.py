"""Deep Q-learning."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from voltrl.algorithms.dqn.network import QNetwork
from voltrl.algorithms.dqn.settings import DQNSettings
from voltrl.data.buffered import ReplayRollout
from voltrl.learning.fine_tuning import Pretrained
from voltrl.learning.off_policy import OffPolicyAlgorithm
from voltrl.learning.transition_batch import StepsBetween, TransitionBatch
from voltrl.objectives import losses
from voltrl.policies.items import ItemHead
from voltrl.settings import SetupError
from voltrl.settings.policy import OffPolicyNetworkSettings
from voltrl.utils.flat import Flat

# An actor's logits become values at this scale, and its action is held this far above the others.
# The critic's typical reward is 0.1.
_VALUE_OF_A_LOGIT, _MARGIN = 0.02, 0.05


class DQN(OffPolicyAlgorithm):
    """Q-learning with Rainbow's double, dueling and n-step forms (arXiv:1710.02298).

    The more that an exploring action among a target's later steps has lost against the best one,
    the less the later rewards count. From twice the rewards' root mean square on, the sum ends
    there. A mask limits the random action, the greedy one and the one to bootstrap from, unless the
    last observation before a time limit has none. Several choices are valued as the mean of their
    chosen options (arXiv:2210.12566), and each explores by itself.

    It logs `learn/epsilon`, and what `SAC` does of its critics and its buffer.
    """

    algo: DQNSettings
    network_class = QNetwork

    def __init__(
        self, algo: DQNSettings | None = None, policy: OffPolicyNetworkSettings | None = None
    ) -> None:
        super().__init__(algo or DQNSettings(), policy)
        if (critic := self.policy_settings.critic) not in ("auto", "shared"):
            raise SetupError(
                f"DQN acts on its own values, so policy.critic={critic} is not possible. "
                "Set policy.critic=auto, or choose algo=mappo."
            )
        self.policy_settings = replace(self.policy_settings, critic="shared")

    def compute_loss(self, batch: TransitionBatch) -> tuple[Tensor, Tensor]:
        algo, critic = self.algo, batch.network.critic
        # An option's value needs no mask, unless that decides whether an absent item is allowed.
        picks_item = isinstance(getattr(critic, "head", None), ItemHead)
        masks = (batch.mask, batch.next_mask) if picks_item else (None, None)
        with torch.no_grad():
            chooser = critic if algo.double else batch.target
            best = chooser(batch.next_inputs, batch.next_mask).argmax(2)
            target = self._target(batch, _chosen(batch.target(batch.next_inputs, masks[1]), best))
            if algo.action_gap:
                target -= algo.action_gap * _best_and_shortfall(batch.target, batch)[1]
        options = critic(batch.inputs, masks[0] if batch.anchor is None else batch.mask)
        q = _chosen(options, batch.raw_action)
        loss = losses.value_loss(q, q, target, None, algo.huber_delta)
        self.record(value_loss=loss, q=q / batch.network.rewards.scale)
        if batch.anchor is not None:
            loss = loss + batch.anchor.weight * _margin_loss(options, batch.anchor.raw_action)
        return (batch.weights * loss).mean(), (q - target).abs()

    def _target(self, batch: TransitionBatch, next_value: Tensor) -> Tensor:
        if batch.between is None:
            return batch.td_target(next_value, self.gamma)
        best, widened = _best_and_shortfall(batch.target, batch.between)
        # The action gap has widened each shortfall by the inverse of this factor.
        shortfall = (1 - self.algo.action_gap) * widened
        return batch.corrected_target(next_value, self.gamma, best, shortfall)

    @property
    def reads_steps_between(self) -> bool:
        return self.algo.correct_returns

    def network_args(self) -> dict[str, Any]:
        return {"dueling": self.algo.dueling}

    @classmethod
    def fine_tuning_defaults(cls, source: Pretrained) -> Flat:
        defaults = super().fine_tuning_defaults(source)
        if (epsilon := source.weights.get("groups.0.epsilon")) is not None:
            defaults["algo.initial_epsilon"] = round(float(epsilon), 6)
        elif source.gives_only_an_actor(cls.network_class):
            defaults["algo.initial_epsilon"] = DQNSettings.final_epsilon
        return defaults

    def start_from(self, source: Pretrained) -> None:
        super().start_from(source)
        for network in self.networks.values() if source.gives_only_an_actor(QNetwork) else ():
            self.convert_values(network, torch.tensor(_VALUE_OF_A_LOGIT))
        self._set_epsilon()

    def on_train_start(self) -> None:
        super().on_train_start()
        if (spec := self.data.env_spec).state is not None and spec.has_one_agent:
            self.warn_once("DQN acts on its own values, so it ignores what only a critic may see.")
        self._set_epsilon()

    def training_step(self, rollout: ReplayRollout, batch_idx: int) -> None:  # type: ignore[override]
        self.record(epsilon=self._epsilon())
        super().training_step(rollout, batch_idx)
        self._set_epsilon()

    def _epsilon(self) -> Tensor:
        algo = self.algo
        ends = (algo.initial_epsilon, algo.final_epsilon)
        return torch.tensor(np.interp(self.progress.env_steps, (0, algo.epsilon_steps), ends))

    def _set_epsilon(self) -> None:
        for network in self.policy.networks.values():
            network.get_buffer("epsilon").fill_(float(self._epsilon()))


def _best_and_shortfall(
    critic: nn.Module, steps: TransitionBatch | StepsBetween
) -> tuple[Tensor, Tensor]:
    """The value of each step's best allowed action, and how far the taken one's is below it."""
    q = critic(steps.inputs, steps.mask)
    best = q.amax(2).mean(1)
    return best, best - _chosen(q, steps.raw_action)


def _margin_loss(q: Tensor, raw_action: Tensor) -> Tensor:
    """How far any other option comes within a margin of this action's value (arXiv:1704.03732)."""
    others = torch.arange(q.shape[2], device=q.device) != raw_action[..., None]
    return (q + _MARGIN * others).amax(2).mean(1) - _chosen(q, raw_action)


def _chosen(q: Tensor, raw_action: Tensor) -> Tensor:
    return q.gather(2, raw_action[..., None]).mean((1, 2))
