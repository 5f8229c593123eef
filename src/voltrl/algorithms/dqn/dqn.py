"""Deep Q-learning."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voltrl.algorithms.dqn.network import QNetwork
from voltrl.algorithms.dqn.settings import DQNSettings
from voltrl.data.transitions import TransitionRollout
from voltrl.learning.off_policy import OffPolicyAlgorithm, TransitionBatch
from voltrl.objectives import losses
from voltrl.settings import SetupError
from voltrl.settings.policy import OffPolicyNetworkSettings


class DQN(OffPolicyAlgorithm):
    """Q-learning with four of Rainbow's additions (arXiv:1710.02298)."""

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
            best = chooser(batch.next_inputs, batch.next_mask).argmax(2)
            target = batch.td_target(_chosen(batch.target(batch.next_inputs), best), algo.gamma)
            if algo.action_gap:
                old = batch.target(batch.inputs, batch.mask)
                target -= algo.action_gap * (old.amax(2).mean(1) - _chosen(old, batch.raw_action))
        q = _chosen(critic(batch.inputs), batch.raw_action)
        loss = losses.value_loss(q, q, target, None, algo.huber_delta)
        self.record(value_loss=loss, q=q / batch.network.rewards.scale)
        return (batch.weights * loss).mean(), (q - target).abs()

    def network_args(self) -> dict[str, Any]:
        return {"dueling": self.algo.dueling}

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


def _chosen(q: Tensor, raw_action: Tensor) -> Tensor:
    return q.gather(2, raw_action[..., None]).mean((1, 2))
