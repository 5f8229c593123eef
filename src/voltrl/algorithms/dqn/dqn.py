"""Deep Q-learning."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from voltrl.algorithms.dqn.network import QNetwork
from voltrl.algorithms.dqn.settings import DQNSettings
from voltrl.data.transitions import TransitionRollout
from voltrl.learning.fine_tuning import Pretrained
from voltrl.learning.off_policy import OffPolicyAlgorithm, StepsBetween, TransitionBatch
from voltrl.objectives import losses
from voltrl.settings import SetupError
from voltrl.settings.defaults import Flat
from voltrl.settings.policy import OffPolicyNetworkSettings


class DQN(OffPolicyAlgorithm):
    """Q-learning with Rainbow's double, dueling and n-step forms (arXiv:1710.02298)."""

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
        return self.compiled(self._td_loss)(batch)

    def _td_loss(self, batch: TransitionBatch) -> tuple[Tensor, Tensor]:
        algo, critic = self.algo, batch.network.critic
        with torch.no_grad():
            chooser = critic if algo.double else batch.target
            if (between := batch.between) is not None:
                # The action gap has widened each shortfall by the inverse of this factor.
                batch = batch.with_bonus((1 - algo.action_gap) * _shortfall(batch.target, between))
            best = chooser(batch.next_inputs, batch.next_mask).argmax(2)
            target = batch.td_target(_chosen(batch.target(batch.next_inputs), best), algo.gamma)
            if algo.action_gap:
                target -= algo.action_gap * _shortfall(batch.target, batch)
        q = _chosen(critic(batch.inputs), batch.raw_action)
        loss = losses.value_loss(q, q, target, None, algo.huber_delta)
        self.record(value_loss=loss, q=q / batch.network.rewards.scale)
        return (batch.weights * loss).mean(), (q - target).abs()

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
        return defaults

    def start_from(self, source: Pretrained) -> None:
        super().start_from(source)
        self._set_epsilon()

    def on_train_start(self) -> None:
        super().on_train_start()
        if (spec := self.data.env_spec).state is not None and spec.has_one_agent:
            self.warn_once("DQN acts on its own values, so it ignores what only a critic may see.")
        self._set_epsilon()

    def training_step(self, rollout: TransitionRollout, batch_idx: int) -> None:  # type: ignore[override]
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


def _shortfall(critic: nn.Module, steps: TransitionBatch | StepsBetween) -> Tensor:
    """By how much the value of each step's action is below that of the best allowed one."""
    q = critic(steps.inputs, steps.mask)
    return q.amax(2).mean(1) - _chosen(q, steps.raw_action)


def _chosen(q: Tensor, raw_action: Tensor) -> Tensor:
    return q.gather(2, raw_action[..., None]).mean((1, 2))
