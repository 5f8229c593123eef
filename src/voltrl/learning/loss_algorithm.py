"""Any TorchRL `LossModule` as a LightningModule."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.optim import Optimizer
from torchrl.modules import AdditiveGaussianModule, EGreedyModule, OrnsteinUhlenbeckProcessModule
from torchrl.objectives import A2CLoss, LossModule, PPOLoss, ReinforceLoss
from torchrl.objectives.utils import TargetNetUpdater

from voltrl.data.collector import CollectorDataModule, valid_rows
from voltrl.learning.metrics import StepCountingModule
from voltrl.learning.preflight import compute_dtype
from voltrl.objectives.ranks import count_over_ranks, sum_over_ranks
from voltrl.settings import Range, SetupError

_ON_POLICY = (A2CLoss, PPOLoss, ReinforceLoss)
_ANNEALED = (AdditiveGaussianModule, EGreedyModule, OrnsteinUhlenbeckProcessModule)


class LossAlgorithm(StepCountingModule):
    """Minimises the sum of the loss's outputs whose names begin with `loss`, with Adam.

    Args:
        loss_module: any of TorchRL's losses.
        policy: what the collector acts with. It is saved, and its exploration is annealed.
        target_updater: stepped after each gradient step. A loss with target networks needs one.
        lr: the learning rate.
        epochs: passes over each batch.
        minibatch_size: steps in each gradient step. By default that is the whole batch, in order.
        max_grad_norm: clip the gradient to this length.
    """

    def __init__(
        self,
        loss_module: LossModule,
        policy: nn.Module,
        target_updater: TargetNetUpdater | None = None,
        lr: float = 3e-4,
        *,
        epochs: int = 1,
        minibatch_size: int | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__()
        _require_kinds(loss_module, policy, target_updater)
        Range(at_least=0).require("lr", lr)
        sizes = {"epochs": epochs, "minibatch_size": minibatch_size, "max_grad_norm": max_grad_norm}
        for name, size in sizes.items():
            Range(above=0).require(name, size)
        self.loss_module, self.policy, self.target_updater = loss_module, policy, target_updater
        self.lr, self.epochs, self.minibatch_size = lr, epochs, minibatch_size
        self.max_grad_norm = max_grad_norm
        self._steps_seen = 0

    def setup(self, stage: str) -> None:
        compute_dtype(self.trainer)
        # A loss makes these on first use, and a checkpoint that has them is loaded before that.
        for name in ("value_estimator", "target_entropy"):
            with suppress(NotImplementedError):
                getattr(self.loss_module, name, None)
        if self._data is not None:
            self.progress = self._data.progress
        super().setup(stage)

    def configure_optimizers(self) -> Optimizer:
        return torch.optim.Adam(self._trained(), self.lr)

    def training_step(self, batch: TensorDictBase, batch_idx: int) -> None:
        if not isinstance(batch, TensorDictBase):
            raise SetupError(
                f"LossAlgorithm learns from TensorDicts, and got a {type(batch).__name__}. "
                "Use a voltrl.CollectorDataModule."
            )
        self._add_advantages(batch)
        for minibatch in self._minibatches(batch):
            outputs = self.loss_module(minibatch)
            self._descend(outputs)
            if self._data is not None:
                self._data.update_priority(minibatch)
        self._pool_batch_statistics()
        self.progress.updates += 1
        new_steps, self._steps_seen = (
            self.progress.env_steps - self._steps_seen,
            self.progress.env_steps,
        )
        if new_steps:
            self._anneal_exploration(new_steps)
        if new_steps or self._data is None:
            self._log(outputs)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        # Clipping waits for this hook, since under 16-mixed the gradients are only now unscaled.
        if self.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(self._trained(), self.max_grad_norm)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        updater = self.target_updater and self.target_updater.state_dict()
        checkpoint["LossAlgorithm"] = {"target_updater": updater, "steps_seen": self._steps_seen}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        state = checkpoint["LossAlgorithm"]
        self._steps_seen = state["steps_seen"]
        if self.target_updater is not None:
            self.target_updater.load_state_dict(state["target_updater"])

    @property
    def _data(self) -> CollectorDataModule | None:
        data = getattr(self.trainer, "datamodule", None)
        return data if isinstance(data, CollectorDataModule) else None

    def _trained(self) -> list[nn.Parameter]:
        return [weight for weight in self.loss_module.parameters() if weight.requires_grad]

    @torch.no_grad()
    def _add_advantages(self, batch: TensorDictBase) -> None:
        """Estimate advantages while the steps are in order. The loss would use shuffled ones."""
        loss = self.loss_module
        if (
            not isinstance(loss, _ON_POLICY)
            or batch.get(loss.tensor_keys.advantage, None) is not None
        ):
            return
        if self._data is not None and self._data.replay_buffer is not None:
            raise SetupError(
                f"{type(loss).__name__} needs advantages, and a replay buffer's sample "
                "has lost the order of its steps. Drop the buffer, and set epochs and "
                "minibatch_size on LossAlgorithm."
            )
        loss.value_estimator(batch)

    def _minibatches(self, batch: TensorDictBase) -> Iterator[TensorDictBase]:
        if self.minibatch_size is None:
            yield from (batch.copy() for _ in range(self.epochs))
            return
        rows = valid_rows(batch)
        # Every rank must take as many gradient steps.
        total = count_over_ranks(len(rows), self.device) // self.trainer.world_size
        for _ in range(self.epochs):
            order = torch.randperm(len(rows), device=self.device)
            for indices in order.tensor_split(max(1, total // self.minibatch_size)):
                yield rows[indices]

    def _descend(self, outputs: TensorDictBase) -> None:
        loss = sum(x.mean() for name, x in outputs.items() if name.startswith("loss"))
        if not isinstance(loss, Tensor):
            raise SetupError(
                f"{type(self.loss_module).__name__} gives {sorted(outputs.keys())}. Begin the name "
                "of each output that is to be minimised with `loss`."
            )
        if self.trainer.world_size > 1:
            # DDP waits for a gradient of every weight, and a loss need not use them all.
            loss = loss + 0 * sum(
                weight.sum() for weight in self.parameters() if weight.requires_grad
            )
        optimizer = self.optimizers()
        assert isinstance(optimizer, Optimizer)
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()
        if self.target_updater is not None:
            self.target_updater.step()

    def _pool_batch_statistics(self) -> None:
        """Average BatchNorm's buffers, which DDP syncs only under automatic optimisation."""
        for name, buffer in self.named_buffers() if self.trainer.world_size > 1 else ():
            if name.endswith(("running_mean", "running_var")):
                sum_over_ranks(buffer).div_(self.trainer.world_size)

    def _anneal_exploration(self, steps: int) -> None:
        for module in self.policy.modules():
            if isinstance(module, _ANNEALED):
                module.step(steps)

    def _log(self, outputs: TensorDictBase) -> None:
        row = {
            f"learn/{name}": float(x.detach().float().mean())
            for name, x in outputs.items()
            if isinstance(x, Tensor)
        }
        if unsound := [k for k, x in row.items() if k.startswith("learn/loss") and x * 0 != 0]:
            raise SetupError(f"{unsound[0]} became NaN or infinite. Start anew with a lower lr.")
        row |= {f"train/{name}": mean for name, mean in self.progress.recent_means().items()}
        self.log_metrics(row | {"episodes": self.progress.episodes})


def _require_kinds(loss_module: object, policy: object, target_updater: object) -> None:
    wanted = {
        "loss_module": (loss_module, LossModule, "one of torchrl.objectives, such as SACLoss"),
        "policy": (policy, nn.Module, "the module that the collector acts with"),
        "target_updater": (target_updater, TargetNetUpdater | None, "a SoftUpdate or a HardUpdate"),
    }
    for name, (given, kind, advice) in wanted.items():
        if not isinstance(given, kind):
            raise SetupError(f"{name} cannot be a {type(given).__name__}. Give {advice}.")
    assert isinstance(loss_module, LossModule)
    targets = [name for name, _ in loss_module.named_children() if name.startswith("target_")]
    if targets and target_updater is None:
        raise SetupError(
            f"{type(loss_module).__name__} has {targets[0]}, which would never move. Pass "
            "target_updater=torchrl.objectives.SoftUpdate(loss_module, tau=0.005)."
        )
