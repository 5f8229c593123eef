"""Many sets of weights for one policy, run in one batched pass."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.fx.experimental.proxy_tensor import make_fx

from voltrl.policies.heads import Categoricals, Gaussians, Mixed
from voltrl.policies.network import Network
from voltrl.policies.normalizers import VirtualBatchNorm
from voltrl.policies.policy import Policy

Named = dict[tuple[str, str], Tensor]
"""Tensors by their group, and their name in its network."""


def actor_weights(policy: Policy) -> Named:
    """All the weights but the value head's. The policy's critic must be `shared`."""
    return {
        (group, name): weight
        for group, network in policy.networks.items()
        for name, weight in network.named_parameters()
        if not name.startswith("value_head.")
    }


def actor_statistics(policy: Policy) -> Named:
    """The normalisers' shifts and scales. They change with each version, but get no noise."""
    return {
        (group, name): buffer
        for group, network in policy.networks.items()
        for name, buffer in network.named_buffers()
        if name.endswith((".shift", ".scale")) and not name.startswith("value_head.")
    }


def as_vector(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def noise(seed: int, size: int) -> Tensor:
    """A perturbation's noise. It is drawn by NumPy, whose numbers are alike on all processors."""
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(size, np.float32))


@torch.no_grad()
def set_batch_norms(network: Network, observations: Mapping[str, Any]) -> None:
    """Set each virtual batch norm from the activations that these observations give it."""
    hooks = [
        layer.register_forward_pre_hook(lambda norm, batch: norm.set_from(*batch))
        for layer in network.modules()
        if isinstance(layer, VirtualBatchNorm)
    ]
    inputs = network.prepare(observations)
    blank = inputs[0].new_zeros(len(inputs[0]), network.memory_size)
    network.act(inputs, None, *((blank, [blank[:, 0].bool()]) if network.memory_size else ()))
    for hook in hooks:
        hook.remove()


class Variants:
    """The policy with some of its tensors replaced, in a different way by each row of `table`.

    Args:
        policy: supplies the tensors that are not replaced.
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

    def act(
        self, group: str, rows: Mapping[str, Any]
    ) -> tuple[Categoricals | Gaussians | Mixed, Tensor | None]:
        """The action distributions of all rows, variant after variant, and the memory afterwards.

        Args:
            group: the group whose network acts.
            rows: each [variants, rows, ...]: `observation`, and where they apply `shared`,
                `action_mask` and `rnn_state`.
        """
        if group not in self._passes:
            whole = partial(self._pass, group)
            self._passes[group] = make_fx(lambda each: whole(each))(rows) if self._traced else whole
        found = self._passes[group](rows)
        rnn_state = found.pop("rnn_state", None)
        flat = {name: part.flatten(0, 1) for name, part in found.items()}
        if "logits" not in flat:
            return Gaussians(**flat), rnn_state
        choices = Categoricals(flat.pop("logits"))
        return Mixed(choices, Gaussians(**flat)) if flat else choices, rnn_state

    def _pass(self, group: str, rows: Mapping[str, Any]) -> dict[str, Tensor]:
        def one(tensors: dict[str, Tensor], own: Mapping[str, Any]) -> dict[str, Tensor]:
            return functional_call(self._networks[group], tensors, (own,), tie_weights=False)

        return vmap(one)(self._tensors[group], rows)


class _Acting(nn.Module):
    """`Network.act` from raw rows to plain tensors, which is what `vmap` can call."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, rows: Mapping[str, Any]) -> dict[str, Tensor]:
        inputs, before = self.network.prepare(rows), rows.get("rnn_state")
        memory = () if before is None else (before, [torch.zeros_like(before[:, 0]).bool()])
        found, rnn_state = self.network.act(inputs, rows.get("action_mask"), *memory)
        plain = {} if rnn_state is None else {"rnn_state": rnn_state}
        for part in (found.choices, found.numbers) if isinstance(found, Mixed) else [found]:
            if isinstance(part, Categoricals):
                plain["logits"] = part.log_probs
            else:
                assert isinstance(part, Gaussians)
                plain |= {"mean": part.mean, "log_std": part.log_std.expand_as(part.mean)}
        return plain
