"""Many sets of weights for one policy, run in one batched pass."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.fx.experimental.proxy_tensor import make_fx

from voltrl.policies.actor_critic import ActorCritic
from voltrl.policies.heads import Categoricals, Distribution, Gaussians
from voltrl.policies.policy import Policy

Named = dict[tuple[str, str], Tensor]
"""Tensors by their group, and their name in its network."""


def actor_weights(policy: Policy) -> Named:
    """Of a policy whose critic is shared."""
    return {
        (group, name): weight
        for group, network in policy.networks.items()
        for name, weight in network.named_parameters()
        if not name.startswith("value_head.")
    }


def actor_statistics(policy: Policy) -> Named:
    """What the normalisers apply. It changes from version to version, but gets no noise."""
    return {
        (group, name): buffer
        for group, network in policy.networks.items()
        for name, buffer in network.named_buffers()
        if name.endswith((".shift", ".scale")) and not name.startswith("value_head.")
    }


def as_vector(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def noise(seed: int, size: int) -> Tensor:
    """From NumPy, whose numbers do not depend on the processor."""
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(size, np.float32))


class Variants:
    """The policy with some of its tensors replaced, in a different way by each row of `table`.

    Args:
        policy: supplies the rest.
        replaced: the tensors that a row holds, one after another.
        table: [variants, numbers]. Later changes to it take effect.
        traced: record each group's operations at its first call, and from then on repeat only
            those. That is three times as fast for a small network, but fixes the shapes.
    """

    def __init__(
        self, policy: Policy, replaced: Named, table: Tensor, traced: bool = False
    ) -> None:
        self._traced = traced
        self._passes: dict[str, Callable[..., dict[str, Tensor]]] = {}
        self._networks = {group: _Acting(network) for group, network in policy.networks.items()}
        self._tensors: dict[str, dict[str, Tensor]] = {group: {} for group in policy.networks}
        columns = table.split([tensor.numel() for tensor in replaced.values()], 1)
        for ((group, name), tensor), part in zip(replaced.items(), columns, strict=True):
            self._tensors[group][f"network.{name}"] = part.view(len(table), *tensor.shape)

    def act(self, group: str, rows: Mapping[str, Any]) -> tuple[Distribution, Tensor | None]:
        """The action distributions of all rows, variant after variant, and the memory afterwards.

        Args:
            group: whose network.
            rows: each [variants, rows, ...]: `observation`, and where they apply `shared`,
                `action_mask` and `memory`.
        """
        if group not in self._passes:
            whole = partial(self._pass, group)
            self._passes[group] = make_fx(lambda each: whole(each))(rows) if self._traced else whole
        found = self._passes[group](rows)
        memory = found.pop("memory", None)
        kind: Any = Categoricals if "logits" in found else Gaussians
        return kind(**{name: part.flatten(0, 1) for name, part in found.items()}), memory

    def _pass(self, group: str, rows: Mapping[str, Any]) -> dict[str, Tensor]:
        def one(tensors: dict[str, Tensor], own: Mapping[str, Any]) -> dict[str, Tensor]:
            return functional_call(self._networks[group], tensors, (own,), tie_weights=False)

        return vmap(one)(self._tensors[group], rows)


class _Acting(nn.Module):
    """`ActorCritic.act` from raw rows to plain tensors, which is what `vmap` can call."""

    def __init__(self, network: ActorCritic) -> None:
        super().__init__()
        self.network = network

    def forward(self, rows: Mapping[str, Any]) -> dict[str, Tensor]:
        memory = rows.get("memory")
        never = None if memory is None else [torch.zeros_like(memory[:, 0], dtype=torch.bool)]
        inputs = self.network.prepare(rows)
        found, memory = self.network.act(inputs, rows.get("action_mask"), memory, never)
        after = {} if memory is None else {"memory": memory}
        if isinstance(found, Categoricals):
            return {"logits": found.log_probs, **after}
        return {"mean": found.mean, "log_std": found.log_std.expand_as(found.mean), **after}
