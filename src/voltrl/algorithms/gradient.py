"""What the algorithms that follow a loss's gradient share."""

import math
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer

from voltrl.acting.packing import Sequences
from voltrl.algorithms.base import Algorithm
from voltrl.algorithms.experience import Experience, Scores
from voltrl.data.ranks import sum_over_ranks
from voltrl.settings import PolicySettings, SetupError
from voltrl.settings.algorithms import GradientSettings


class GradientAlgorithm(Algorithm):
    """Adam with a schedule and clipping, and the means of whatever is noted on the way."""

    def __init__(self, algo: GradientSettings, policy: PolicySettings | None) -> None:
        super().__init__(algo, policy)
        if self.policy_settings.batch_norm:
            raise SetupError(
                "policy.batch_norm is for algo=es. Use policy.layer_norm=true instead."
            )
        self.algo = algo
        self._figures: dict[str, list[Tensor]] = defaultdict(list)

    def configure_optimizers(self) -> Optimizer:
        scales_loss = getattr(self.trainer.precision_plugin, "scaler", None) is not None
        # A fused step would unscale float16 gradients by itself, after they had been clipped.
        return torch.optim.Adam(self.parameters(), self.algo.lr, eps=1e-5, fused=not scales_loss)

    def on_train_start(self) -> None:
        super().on_train_start()
        self._clipped_together = self.clipped_together()

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        limit = self.algo.max_grad_norm or math.inf
        norms = [clip_grad_norm_(part, limit, foreach=True) for part in self._clipped_together]
        self.note(grad_norm=torch.stack(norms).norm())

    def clipped_together(self) -> list[list[Tensor]]:
        """The sets of weights whose gradients `max_grad_norm` limits, each set by itself."""
        return [list(self.parameters())]

    def experience(self, groups: dict[str, Sequences], chunk_length: int = 1) -> list[Experience]:
        return [
            Experience(sequences.to(self.device), self.policy.networks[name], chunk_length)
            for name, sequences in groups.items()
        ]

    def descend(self, loss: Tensor) -> None:
        optimizer = self.scheduled_optimizer(self.algo.lr_schedule)
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def decisions_per_rank(self, groups: list[Experience]) -> float:
        """Dividing by this gives every decision the same weight, however they fall among ranks."""
        own = torch.tensor(sum(len(group.decisions) for group in groups), device=self.device)
        return int(sum_over_ranks(own)) / self.trainer.world_size

    def update_normalizers(self, groups: list[Experience]) -> None:
        """Only after an update, so that it sees each observation just as the actor did."""
        for group in groups:
            network = group.network
            network.add_moments(
                network.observation_moments(group.seen, group.decisions, sum_over_ranks)
            )

    def descend_in_minibatches(
        self,
        groups: list[Experience],
        size: int,
        epochs: int,
        summed_loss: Callable[[int, Tensor, Scores], Tensor],
    ) -> None:
        """`summed_loss` is given a group's place in the list, and some rows' numbers and scores."""
        # Counted over all ranks, so that they take equal numbers of steps.
        per_rank = self.decisions_per_rank(groups)
        count = math.ceil(per_rank / size)
        shuffling = torch.Generator().manual_seed(
            hash((self.data.seed, self.global_rank, self.progress.updates))
        )
        for _ in range(epochs if count else 0):
            passes = (group.minibatches(count, shuffling) for group in groups)
            for shares in zip(*passes, strict=True):
                sums = [summed_loss(place, *share) for place, share in enumerate(shares)]
                self.descend(torch.stack(sums).sum() * (count / per_rank))

    def note(self, **figures: Tensor) -> None:
        for name, figure in figures.items():
            self._figures[name].append(figure.detach())

    def noted(self) -> dict[str, float]:
        """The metrics of what was noted since the last call."""
        figures, self._figures = self._figures, defaultdict(list)
        means = {}
        for name, parts in figures.items():
            whole = torch.hstack(parts).float()
            means[name] = float(whole.mean())
            if name.endswith(("loss", "entropy")) and len(whole):
                self.require_finite(name.replace("_", " "), whole.abs().max())
        lr = self.scheduled(self._rates[0], self.algo.lr_schedule)
        return {"learn/lr": lr, **{f"learn/{name}": mean for name, mean in means.items()}}
