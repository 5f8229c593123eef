"""What the algorithms that follow a loss's gradient share."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from voltrl.collectors.rollouts import Rollout
from voltrl.collectors.trajectories import Trajectories
from voltrl.data.base import DataModule
from voltrl.learning import soap
from voltrl.learning.algorithm import Algorithm
from voltrl.learning.batch import Minibatch, Pick, TrainBatch, padded_size, without_padding
from voltrl.learning.extension import Extensions
from voltrl.learning.fused_step import CannotFuse, FusedStep
from voltrl.learning.fusing import Fusing
from voltrl.learning.optimizer_step import clip
from voltrl.learning.records import Records
from voltrl.migrations import fuse_stored_adam, with_stored_optimizer
from voltrl.objectives.ranks import copy_from_first_rank
from voltrl.policies.sizes import PolicySize
from voltrl.settings import GradientSettings, PolicySettings, SetupError
from voltrl.utils.devices import CPU
from voltrl.utils.memory import Need, blame

_MOST_AUTO_MINIBATCHES = 16
_STEPS_ROUNDED_TO = 8


class GradientAlgorithm(Algorithm):
    """A subclass writes `learn`. It is given an optimiser, schedules, DDP and the extensions."""

    algo: GradientSettings
    can_compile = True

    def __init__(self, algo: GradientSettings, policy: PolicySettings | None = None) -> None:
        super().__init__(algo, policy)
        if self.policy_settings.batch_norm:
            raise SetupError(
                "policy.batch_norm needs a reference batch, which this algorithm does not set. "
                "Use policy.layer_norm=true instead."
            )
        self.algo, self.extensions = algo, Extensions(self.record)
        self._records = Records()
        self._generators: dict[torch.device, tuple[torch.Generator, int]] = {}
        """For each device, a generator and the version for which it was seeded."""
        self._fusing = Fusing()

    def setup(self, stage: str) -> None:
        super().setup(stage)
        # Extensions are built here so that their weights are seeded, and drawn after the policy's.
        if not self.extensions:
            self.extensions.build(self.algo.extensions, self.policy)

    def training_step(self, rollout: Rollout, batch_idx: int) -> None:
        metrics = self.lag(rollout)
        with self.without_autocast():
            length = [self.algo.chunk_length] if hasattr(self.algo, "chunk_length") else []
            batches = self.make_batches(rollout.groups, *length)
            if self.warmed_up:
                self.learn(batches)
                metrics |= self.pop_metrics()
            self.update_normalizers(batches)
        if self.algo.optimizer == "soap":
            # SOAP's matrix products round differently on ranks with other numbers of threads.
            copy_from_first_rank(list(self.parameters()))
        self.progress.updates += 1
        self.finish_step(rollout.env_steps, rollout.episodes, metrics)

    def learn(self, batches: list[TrainBatch]) -> None:
        """Learn from one rollout, which has a batch for each group of agents."""
        raise SetupError(f"{type(self).__name__} has no update. Give it a `learn` method.")

    def make_batches(
        self, groups: dict[str, Trajectories], chunk_length: int = 1
    ) -> list[TrainBatch]:
        if self.extensions and self.is_fused:
            # An extension reads whole batches, and a fused step is compiled for each shape.
            groups = {
                name: own.padded(
                    _STEPS_ROUNDED_TO * math.ceil(own.steps.shape[1] / _STEPS_ROUNDED_TO)
                )
                for name, own in groups.items()
            }
        options, networks = (chunk_length, self.device), self.policy.networks
        return [TrainBatch(name, own, networks[name], *options) for name, own in groups.items()]

    @property
    def is_fused(self) -> bool:
        """Whether this update's gradient steps are fused."""
        return self._fusing.step_for(self) is not None

    @property
    def gradient_steps_per_env_step(self) -> float:
        """The rate that the rest of the run is expected to keep."""
        return self.global_step / self.progress.env_steps

    def compute_rewards(self, batch: TrainBatch, clip: float | None = None) -> Tensor:
        """The environment's rewards, clipped to ±`clip`, plus the extensions' bonuses."""
        reward = batch.steps["reward"]
        return self.extensions.add_rewards(reward.clamp(-clip, clip) if clip else reward, batch)

    def sampling_generator(self, device: torch.device = CPU) -> torch.Generator:
        """A generator, seeded for each update so that a resumed run draws the same samples."""
        generator, version = self._generators.get(device) or (torch.Generator(device), -1)
        if version != self.version:
            generator.manual_seed(hash((self.data.seed, self.global_rank, self.version)))
            self._generators[device] = generator, self.version
        return generator

    def _minibatch_size(self, decisions: int) -> int:
        """The minibatch size for so many decisions. Without `algo.minibatch_size`, it is all."""
        size = getattr(self.algo, "minibatch_size", decisions or 1)
        if size == "auto":
            usual = getattr(type(self.algo), "minibatch_size")  # noqa: B009
            return max(
                usual if isinstance(usual, int) else 1,
                math.ceil(decisions / _MOST_AUTO_MINIBATCHES),
            )
        return size

    def minibatches(
        self, batches: list[TrainBatch], size: int, targets: Mapping[str, Any] | None = None
    ) -> Iterator[Minibatch]:
        """One shuffled epoch. `targets` has each group's tensors [agents, steps] for the loss."""
        # Decisions are counted over all ranks, so that every rank takes as many gradient steps.
        per_rank = self.decisions_per_rank(batches)
        if not (count := math.ceil(per_rank / size)):
            return
        sizes, passes = _padded_sizes([batch.longest_share(count) for batch in batches], size), []
        for batch, fixed_size in zip(batches, sizes, strict=True):
            # Chunks are sorted by their length, which the host must know.
            generator = self.sampling_generator(CPU if batch.network.memory_size else self.device)
            own = targets and targets[batch.group]
            passes.append(
                [Pick(batch, x, fixed_size, own) for x in batch.shuffled(count, generator)]
            )
        for picks in zip(*passes, strict=True):
            yield Minibatch(picks, count / per_rank)

    def mean_loss(self, minibatch: Minibatch, losses: Sequence[Tensor]) -> Tensor:
        """The mean of the groups' losses per decision, with the extensions' losses added."""
        every, real = [*losses, *self.extensions.losses(minibatch)], minibatch.real
        return (
            reduce(torch.add, (without_padding(loss, real).sum() for loss in every))
            * minibatch.weight
        )

    def minimize(self, loss_of: Callable[..., Any], *arguments: Any) -> Any:
        """Take one gradient step on `loss_of(*arguments)`, fused if the run fuses its steps.

        The function gives the loss, or the loss and then tensors that this method returns.
        """
        if (step := self._fusing.step_for(self)) is not None and self._may_pad(arguments):
            fixed = [
                x.with_fixed_shapes(self.device) if isinstance(x, Minibatch) else x
                for x in arguments
            ]
            self._prepare(step)
            try:
                loss, found = step(self._traced, loss_of, fixed)
            except CannotFuse as error:
                self._fusing.give_up(self, error)
            else:
                self._records.add_totals(*found[0])
                if loss is not None:
                    self.optimize(loss)
                return found[1]
        loss, rest = _split(loss_of(*arguments))
        self.optimize(loss)
        return rest

    def optimize(self, loss: Tensor) -> None:
        """Take one gradient step. Every rank must take as many."""
        if self.trainer.world_size > 1:
            # DDP waits for a gradient of every weight, also of a critic that nothing trains.
            loss = loss + 0 * sum(w.sum() for w in self.parameters() if w.requires_grad)
        optimizer = self.scheduled_optimizer(self.algo.lr_schedule)
        optimizer.zero_grad()
        self.manual_backward(loss)
        if (step := self._fusing.step_for(self)) is not None and step.optimizer:
            try:
                return step.apply()
            except CannotFuse as error:
                self._fusing.give_up(self, error)
        optimizer.step()

    def _may_pad(self, arguments: Sequence[Any]) -> bool:
        """Whether no loss of the user's would see padding. It might take a mean over the rows."""
        if not any(x.needs_padding for x in arguments if isinstance(x, Minibatch)):
            return True
        return all(type(x).__module__.startswith("voltrl.") for x in (self, *self.extensions))

    def _prepare(self, step: FusedStep) -> None:
        if step.optimizer:
            self.schedule_rates(self.trainer.optimizers[0], self.algo.lr_schedule)
        elif self._scaler:
            step.scale = self._scaler.scale(torch.ones((), device=self.device))

    def _traced(self, loss_of: Callable[..., Any], arguments: list[Any]) -> tuple[Tensor, Any]:
        """What a fused step computes before its backward pass."""
        self._records.begin_trace()
        # A copy, or the networks' outputs would be stored in the caller's minibatch.
        own = [Minibatch(x.parts, x.weight) if isinstance(x, Minibatch) else x for x in arguments]
        real = {n: flags for x in own if isinstance(x, Minibatch) for n, flags in x.real.items()}
        loss, rest = _split(loss_of(*own))
        return loss, (self._records.end_trace(real), rest)

    def decisions_per_rank(self, groups: list[TrainBatch]) -> float:
        return sum(batch.decisions_of_all_ranks for batch in groups) / self.trainer.world_size

    @torch.no_grad()
    def update_normalizers(self, groups: list[TrainBatch]) -> None:
        """Update the statistics. This follows learning, which must see what the actor saw."""
        for batch in groups:
            if not batch.is_sample:
                self.extensions.update(batch)
            self.add_moments(batch.network, batch.observation_moments())

    def lr_factors(self) -> dict[Tensor, float]:
        """The weights that learn at some multiple of `algo.lr`."""
        return {}

    def configure_optimizers(self) -> Optimizer:
        """Adam or SOAP, as `algo.optimizer` says. An override keeps its own rates."""
        lr, factors = self.algo.lr, self.lr_factors()
        factors = factors | {w: own / lr for w, own in self.extensions.own_rates().items() if lr}
        if self.algo.optimizer == "soap":
            layers = [
                {"params": layer, "lr": lr * factors.get(layer[0], 1) * soap.rate_factor(layer[0])}
                for layer in soap.layers(self)
            ]
            return soap.SOAP(layers, lr, self.algo.max_precondition_dim)
        by_factor = defaultdict(list)
        for weight in self.parameters():
            by_factor[factors.get(weight, 1)].append(weight)
        groups = [{"params": part, "lr": lr * factor} for factor, part in by_factor.items()]
        return torch.optim.Adam(groups, lr, eps=1e-5, fused=True)

    @property
    def _scaler(self) -> torch.amp.GradScaler | None:
        return getattr(self.trainer.precision_plugin, "scaler", None)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.algo = self._algo_settings = with_stored_optimizer(self.algo, checkpoint)
        self.schedules = self.algo.schedules()
        self._fusing.decision = checkpoint.get("fused")
        if type(self).configure_optimizers is GradientAlgorithm.configure_optimizers:
            fuse_stored_adam(checkpoint)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["fused"] = self._fusing.decision

    def on_train_start(self) -> None:
        self._fusing.begin(self)
        super().on_train_start()
        if getattr(self.algo, "minibatch_size", None) == "auto":
            # `auto` is resolved once, so that subclasses find a number and minibatches match.
            groups = self.data.env_spec.groups.values()
            size = self._minibatch_size(sum(self.data.batch_decisions(x)[0] for x in groups))
            self.algo = replace(self.algo, minibatch_size=size)  # type: ignore[call-arg]
        extensions = (list(extension.parameters()) for extension in self.extensions)
        trained = {w for part in self.trainer.optimizers[0].param_groups for w in part["params"]}
        if any(w.requires_grad and w not in trained for w in self.extensions.parameters()):
            raise SetupError(
                "The optimiser lacks an extension's weights. Give it self.parameters()."
            )
        self.clip_groups = self.grad_clip_groups() + [part for part in extensions if part]

    def teardown(self, stage: str) -> None:
        self._fusing.end()

    def finish_step(self, *arguments: Any) -> None:
        if (step := self._fusing.step_for(self)) is not None:
            step.show_gradients()
        super().finish_step(*arguments)

    def resting_weights(self) -> Sequence[Tensor]:
        """The weights that the present step's loss does not reach, and that must not move."""
        return ()

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        if self.trainer.world_size > 1:
            # DDP has given these gradients of 0, on which momentum would move them.
            for weight in self.resting_weights():
                weight.grad = None
        if self._scaler and getattr(optimizer, "_step_supports_amp_scaling", False):
            # Lightning leaves unscaling to a fused optimiser's step, which comes after clipping.
            self._scaler.unscale_(optimizer)
        limit = self.algo.max_grad_norm or math.inf
        each = ([w.grad for w in part if w.grad is not None] for part in self.clip_groups)
        norms = [clip(grads, limit) for grads in each if grads]
        if norms:
            self.record(grad_norm=norms[0] if len(norms) == 1 else torch.stack(norms).norm())

    def grad_clip_groups(self) -> list[list[Tensor]]:
        """The sets of weights whose gradients `max_grad_norm` limits, each set by itself."""
        return [[w for name, w in self.named_parameters() if not name.startswith("extensions.")]]

    def record(self, **metrics: Tensor) -> None:
        """Log each as `learn/NAME`: the mean of all that is recorded for it in this update."""
        self._records.add(metrics)

    def pop_metrics(self) -> dict[str, float]:
        """The means of what was recorded since the last call."""
        # The scaler skips a step whose gradients overflow, which is how it finds its scale.
        recorded = self._records.pop(may_overflow=["grad_norm"] if self._scaler else [])
        optimizer = self.trainer.optimizers[0]
        rate = optimizer.defaults["lr"] if isinstance(optimizer, soap.SOAP) else self._rates[0]
        means = {"learn/lr": self.scheduled(rate, self.algo.lr_schedule)}
        for name, (mean, count, non_finite) in recorded.items():
            if name == "grad_norm" and self._scaler:
                means["learn/skipped_steps"] = non_finite
                if non_finite == count:
                    continue
            means[f"learn/{name}"] = mean
            if name.endswith(("loss", "entropy")) and non_finite:
                self.require_finite(name.replace("_", " "), torch.tensor(math.nan))
        if "grad_norm" in recorded:
            for text in self.extensions.unused():
                raise SetupError(
                    f"{type(self).__name__} does not use {text}. "
                    "Take it out of algo.extensions, or choose an algorithm that does."
                )
        return means

    def lag(self, rollout: Rollout) -> dict[str, float]:
        """How old the samples are, as they reach the learner."""
        if not rollout.groups:
            return {}
        versions = [part.steps["version"][part.steps["valid"]] for part in rollout.groups.values()]
        updates, now = self.version - torch.cat(versions).double().cpu(), time.time()
        return {
            "lag/updates": float(updates.mean()),
            "lag/updates_max": float(updates.max()) if len(updates) else 0,
            "lag/seconds": now - (rollout.began_at + rollout.ended_at) / 2,
            "lag/seconds_max": now - rollout.began_at,
        }

    def update_needs(self, data: DataModule, size: PolicySize) -> list[Need]:
        batches = {name: data.batch_decisions(each) for name, each in data.env_spec.groups.items()}
        total = sum(count for count, _ in batches.values())
        minibatches = -(-total // self._minibatch_size(total)) or 1
        # The gradients, and the optimiser's two moments.
        needs = [Need(3 * size.weights, size.blame, "device")]
        for name, (count, batch) in batches.items():
            needs.append(Need(count * size.inputs[name], batch, "device"))
            if minibatches > 1:
                batch = blame("algo.", self.algo, "minibatch_size")
            activations = count // minibatches * size.activations[name]
            needs.append(Need(activations, size.blame | batch, "device"))
        return needs


def _split(found: Any) -> tuple[Tensor, tuple[Tensor, ...]]:
    """A loss function's loss, and its other results."""
    if isinstance(found, Tensor):
        return found, ()
    return found[0], tuple(part.detach() for part in found[1:])


def _padded_sizes(longest: list[int], usual: int) -> list[int]:
    """A fixed size for each group's shares. No two are equal, so a size names its padding."""
    sizes: list[int] = []
    for rows in longest:
        size = usual if 0.75 * usual < rows <= usual else padded_size(rows)
        while size in sizes:
            size += 1
        sizes.append(size)
    return sizes
