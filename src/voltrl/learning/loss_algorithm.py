"""Any TorchRL `LossModule` as a LightningModule."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, cast

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.optim import Optimizer
from torchrl.modules import (
    AdditiveGaussianModule,
    EGreedyModule,
    GRUModule,
    LSTMModule,
    OrnsteinUhlenbeckProcessModule,
)
from torchrl.objectives import A2CLoss, CQLLoss, LossModule, PPOLoss, ReinforceLoss
from torchrl.objectives.utils import TargetNetUpdater

from voltrl.collectors.direct import PolicyCollector
from voltrl.data.collector import CollectorDataModule, valid_rows
from voltrl.learning.metrics import StepCountingModule
from voltrl.learning.preflight import compute_dtype
from voltrl.objectives.ranks import count_over_ranks, sum_over_ranks
from voltrl.settings import Range, SetupError

_ON_POLICY = (A2CLoss, PPOLoss, ReinforceLoss)
_RECURRENT = (GRUModule, LSTMModule)
_ANNEALED = (AdditiveGaussianModule, EGreedyModule, OrnsteinUhlenbeckProcessModule)


class LossAlgorithm(StepCountingModule):
    """Minimises the sum of the loss's outputs whose names begin with `loss`, with Adam.

    The policy, the collector and the updater must belong to the loss; to collect with a fixed
    policy, freeze it with `requires_grad_(False)`. For an on-policy loss, the loss's value
    estimator first computes the whole batch's advantages, so it takes no buffer, whose samples have
    lost their order. With a `GRUModule` or an `LSTMModule`, a minibatch holds consecutive steps.
    CQL's cloning loss is left out, as an alternative to its `loss_actor`.

    A loss's `td_error` becomes the priority in a prioritized buffer. Its outputs are logged as
    `learn/<name>`, and recent episodes' mean return as `train/return`.

    Args:
        loss_module: any of TorchRL's losses.
        policy: what the collector acts with. It is saved, and its exploration is annealed.
        target_updater: stepped after each gradient step. A loss with target networks needs one.
        lr: the learning rate.
        epochs: passes over each batch.
        minibatch_size: steps in each gradient step. By default that is the whole batch, in order.
        max_grad_norm: clip the gradient to this length.
        loss_keys: the outputs to sum, in place of those whose names begin with `loss`.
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
        loss_keys: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        _require_kinds(loss_module, policy, target_updater)
        Range(at_least=0).require("lr", lr)
        sizes = {"epochs": epochs, "minibatch_size": minibatch_size, "max_grad_norm": max_grad_norm}
        for name, size in sizes.items():
            Range(above=0).require(name, size)
        self.loss_module, self.policy, self.target_updater = loss_module, policy, target_updater
        self.lr, self.epochs, self.minibatch_size = lr, epochs, minibatch_size
        self.max_grad_norm, self.loss_keys = max_grad_norm, loss_keys
        self._is_recurrent = any(isinstance(part, _RECURRENT) for part in _networks(loss_module))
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

    def on_train_start(self) -> None:
        collector = self._data and self._data.collector
        acting = getattr(collector, "policy", None)
        # A collector with workers or another device acts with copies, which it keeps up to date.
        is_local = hasattr(collector, "env") and getattr(collector, "policy_device", None) is None
        # voltrl's own collector acts with a policy that was trained before, and stays as it is.
        is_local &= not isinstance(collector, PolicyCollector)
        if is_local and isinstance(acting, nn.Module) and _is_apart(acting, self.loss_module):
            raise SetupError(
                "The collector's policy has none of the loss's weights, so it would never improve. "
                "Give the collector the policy that LossAlgorithm is given."
            )

    def configure_optimizers(self) -> Optimizer:
        return torch.optim.Adam(self._trained(), self.lr)

    def training_step(self, batch: TensorDictBase, batch_idx: int) -> None:
        if not isinstance(batch, TensorDictBase):
            raise SetupError(
                f"LossAlgorithm learns from TensorDicts, and got a {type(batch).__name__}. "
                "Use a voltrl.CollectorDataModule."
            )
        self._add_advantages(batch)
        self._match_precision(batch)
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
        if self._is_recurrent:
            # torch cannot vectorise a recurrent layer over the present and the next steps.
            loss.value_estimator.deactivate_vmap = True
        loss.value_estimator(batch)

    @torch.no_grad()
    def _match_precision(self, batch: TensorDictBase) -> None:
        """Add autocast's rounding to the stored log-probabilities, so that ratios start at 1."""
        loss = self.loss_module
        if self.trainer.precision == "32-true" or not isinstance(loss, PPOLoss):
            return
        keys, actor = loss.tensor_keys, loss.actor_network
        recorded, action = batch.get(keys.sample_log_prob, None), batch.get(keys.action, None)
        if isinstance(recorded, Tensor) and isinstance(action, Tensor) and not self._is_recurrent:
            rounded = actor.get_dist(batch.copy()).log_prob(action)
            with torch.autocast(self.device.type, enabled=False):
                exact = actor.get_dist(batch.copy()).log_prob(action)
            batch[keys.sample_log_prob] = recorded + (rounded - exact).view_as(recorded)

    def _minibatches(self, batch: TensorDictBase) -> Iterator[TensorDictBase]:
        if self.minibatch_size is None:
            yield from (batch.copy() for _ in range(self.epochs))
            return
        rows = valid_rows(batch)
        # Every rank must take as many gradient steps.
        total = count_over_ranks(len(rows), self.device) // self.trainer.world_size
        count = max(1, total // self.minibatch_size)
        if self._is_recurrent:
            yield from self._stretches(batch, rows, count)
            return
        for _ in range(self.epochs):
            for indices in torch.randperm(len(rows), device=self.device).tensor_split(count):
                yield rows[indices]

    def _stretches(
        self, batch: TensorDictBase, rows: TensorDictBase, count: int
    ) -> Iterator[TensorDictBase]:
        """Minibatches of consecutive steps, which a recurrent module reads as sequences."""
        if batch.ndim > 1 and (("collector", "mask") in batch.keys(True) or len(batch) < count):
            raise SetupError(
                "A recurrent loss needs whole rows of unpadded steps in each minibatch. Raise "
                f"minibatch_size to at least {batch.shape[-1]}, and leave out split_trajs."
            )
        for _ in range(self.epochs):
            if batch.ndim > 1:
                parts = torch.randperm(len(batch), device=self.device).tensor_split(count)
            else:
                stretches = torch.arange(len(rows), device=self.device).tensor_split(count)
                parts = tuple(stretches[n] for n in torch.randperm(count))
            yield from (batch[indices] for indices in parts)

    def _descend(self, outputs: TensorDictBase) -> None:
        offered = sorted(outputs.keys())
        usual = [name for name in offered if name.startswith("loss")]
        if isinstance(self.loss_module, CQLLoss):
            # CQL's second actor loss is a warm-up in place of `loss_actor`, and not beside it.
            usual = [name for name in usual if not name.startswith("loss_actor_")]
        names = usual if self.loss_keys is None else self.loss_keys
        if not names or not set(names) <= set(offered):
            raise SetupError(
                f"{type(self.loss_module).__name__} gives {offered}. Name those that are to be "
                "minimised, as a list in loss_keys."
            )
        loss = cast(Tensor, sum(x.mean() for name, x in outputs.items() if name in names))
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


def _networks(loss: LossModule) -> Iterator[nn.Module]:
    """The modules of a loss's networks, which TorchRL keeps out of its registered children."""
    networks = (x for x in (*vars(loss).values(), loss) if isinstance(x, nn.Module))
    return (part for network in networks for part in network.modules())


def _is_apart(policy: nn.Module, loss: LossModule) -> bool:
    """Whether the policy has weights to train, and the loss trains none of them."""
    trained = {id(weight) for weight in policy.parameters() if weight.requires_grad}
    return bool(trained) and trained.isdisjoint(map(id, loss.parameters()))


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
    if _is_apart(cast(nn.Module, policy), loss_module):
        raise SetupError(
            "policy has none of the loss's weights, so it would never improve. Give the network "
            "that the loss was made with, or freeze a fixed policy with requires_grad_(False)."
        )
    if getattr(target_updater, "loss_module", loss_module) is not loss_module:
        raise SetupError("target_updater was made for another loss. Make it for loss_module.")
    targets = [name for name, _ in loss_module.named_children() if name.startswith("target_")]
    if targets and target_updater is None:
        raise SetupError(
            f"{type(loss_module).__name__} has {targets[0]}, which would never move. Pass "
            "target_updater=torchrl.objectives.SoftUpdate(loss_module, tau=0.005)."
        )
