"""Earlier policies, and how unlike them a new one is.

The distance between two policies is a mean over `novelty_states` states, which come from random
play at first and later from the episodes without noise. For options it is twice the total
variation. For continuous actions it is the squared Wasserstein distance between the Gaussians,
whose deviations count only under `sample_actions`.

A full archive accepts a policy only if it is further from every member than the two closest members
are from each other. It then drops whichever of those is in the more crowded place.
"""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.algorithms.es.search import distances
from voltrl.algorithms.es.settings import ESSettings
from voltrl.algorithms.es.variants import Variants, actor_weights
from voltrl.policies.heads import Categoricals, Mixed
from voltrl.policies.policy import Policy
from voltrl.utils.devices import CPU, move

_AT_ONCE = 32

Strategies = list[tuple[Tensor, int]]
"""For each group, [policies, states, numbers] and the power that `distances` is to use."""


class Archive:
    """Holds up to `archive_size` weight vectors, and the states on which policies are compared.

    A policy's strategy is its action distribution in each of those states, with an empty memory and
    with the statistics that `policy` has at the time. A Gaussian's mean is clipped as an action is,
    and its deviation counts only if the policy samples its actions.
    """

    def __init__(self, policy: Policy, algo: ESSettings, states: dict[str, TensorDict]) -> None:
        self._policy, self._limit, self._samples = policy, algo.archive_size, algo.sample_actions
        self.states = {name: rows.clone() for name, rows in states.items() if len(rows)}
        self.vectors: list[Tensor] = []
        self._known: Strategies | None = None

    def renew(self, states: dict[str, Any], random: np.random.Generator) -> None:
        """Replace random ones of the comparison states by these."""
        for name, own in self.states.items():
            new = TensorDict(states.get(name, {})).auto_batch_size_(1)
            if new.keys() and len(new):
                own[torch.tensor(random.integers(len(own), size=len(new)))] = new
        self.forget_strategies()

    def forget_strategies(self) -> None:
        """Drop the cached strategies, which depend on the states and the policy's statistics."""
        self._known = None

    def novelty(self, vectors: Tensor) -> Tensor:
        """Each vector's distance from the nearest member, or 0 until there are two members."""
        if len(self.vectors) < 2:
            return vectors.new_zeros(len(vectors))
        return _distances(self._strategies(vectors), self._members()).amin(1)

    def offer(self, vector: Tensor) -> None:
        """Add a vector. If the archive is full, only a novel one replaces a crowded member."""
        if len(self.vectors) == self._limit:
            apart = _distances(self._members(), self._members()).fill_diagonal_(torch.inf)
            novelty, apart = move((self.novelty(vector[None]), apart), CPU)
            if novelty <= apart.min():
                return
            pair = list(divmod(int(apart.argmin()), self._limit))
            second_nearest = apart[pair].topk(2, largest=False).values[:, 1]
            del self.vectors[pair[int(second_nearest.argmin())]]
        self.vectors.append(vector)
        self._known = None

    def _members(self) -> Strategies:
        if self._known is None:
            self._known = self._strategies(torch.stack(self.vectors))
        return self._known

    @torch.no_grad()
    def _strategies(self, vectors: Tensor) -> Strategies:
        found = []
        for name, states in self.states.items():
            rows, parts = move(states, vectors.device).copy(), []
            if size := self._policy.networks[name].memory_size:
                rows["rnn_state"] = vectors.new_zeros(len(rows), size)
            for some in vectors.split(_AT_ONCE):
                variants = Variants(self._policy, actor_weights(self._policy), some)
                distribution, _ = variants.act(name, rows.expand(len(some), len(rows)).to_dict())
                numbers, power = self._numbers(name, distribution)
                parts.append(numbers.reshape(len(some), len(rows), -1))
            found.append((torch.cat(parts), power))
        return found

    def _numbers(self, group: str, distribution: Any) -> tuple[Tensor, int]:
        if isinstance(distribution, Categoricals):
            return distribution.log_probs.exp(), 1
        network, gaussians = (
            self._policy.networks[group],
            getattr(distribution, "numbers", distribution),
        )
        mean = network.to_raw(network.to_action(distribution.mode()))[:, -gaussians.mean.shape[1] :]
        parts = [mean, self._samples * gaussians.log_std.exp()]
        if isinstance(distribution, Mixed):
            parts.append(distribution.choices.log_probs.exp().flatten(1))
        return torch.cat(parts, 1), 2


def _distances(ours: Strategies, theirs: Strategies) -> Tensor:
    groups = zip(ours, theirs, strict=True)
    return torch.stack([distances(a, b, power) for (a, power), (b, _) in groups]).sum(0)
