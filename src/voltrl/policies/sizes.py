"""The bytes that a policy will take, found without allocating them."""

import math
from dataclasses import replace
from typing import NamedTuple, cast

import torch
from torch import nn

from voltrl.envs import spaces
from voltrl.envs.env_spec import EnvSpec, decision_bytes
from voltrl.policies.encoders import Trunk
from voltrl.policies.network import ActorCritic
from voltrl.policies.policy import Policy
from voltrl.settings import PolicySettings
from voltrl.utils.memory import Blame, blame

_WIDTHS = (
    "hidden",
    "public_hidden",
    "memory_size",
    "memory_steps",
    "conv",
    "conv_features",
    "impala_channels",
)


class PolicySize(NamedTuple):
    blame: Blame
    weights: int
    widest: int
    """The largest output of one of an actor's layers, for one decision."""
    inputs: dict[str, int]
    """For each group, the bytes of one decision's record and of its prepared inputs."""
    activations: dict[str, int]
    """For each group, the bytes that one decision keeps for the backward pass."""


def policy_size(
    spec: EnvSpec, settings: PolicySettings, dtype: torch.dtype, own_network: bool = False
) -> PolicySize:
    suspects = blame("policy.", settings, *_WIDTHS, "encoder_kwargs")
    if settings.has_own_encoder or own_network:
        # A user's code may load files, draw numbers or cache tensors, so a tiny MLP stands in.
        least: dict = {"hidden": [1], "public_hidden": [], "encoder_kwargs": {}}
        settings = replace(settings, encoder="mlp", critic="shared", **least)
    widest, inputs, activations = 0, dict.fromkeys(spec.groups, 0), dict.fromkeys(spec.groups, 0)
    try:
        with torch.device("meta"), torch.no_grad():
            policy = Policy(spec, settings, dtype)
            for name, network in policy.networks.items():
                assert isinstance(network, ActorCritic)
                group, memory = spec.groups[name], 4 * network.memory_size
                # An image that agents share is convolved once for them all.
                outputs = _outputs(network, group.agents if policy.env_spec.global_spaces else 1)
                actor = (*network.trunks[0].modules(), *network.action_head.modules())
                widest = max(widest, *(outputs.get(layer, 0) for layer in actor))
                seen = sum(math.prod(array.shape) for _, array in spaces.leaves(group.observation))
                inputs[name] = decision_bytes(group) + seen * dtype.itemsize + memory
                # The entropy makes two more float32 arrays of the size of the head's output.
                entropy = 8 * sum(spaces.choice_counts(group.action))
                activations[name] = sum(outputs.values()) + memory + entropy
        weights = sum(weight.nbytes for weight in policy.parameters())
    except (RuntimeError, TypeError) as error:
        if "overflow" not in str(error).lower():
            raise
        weights = 2**63
    return PolicySize(suspects, weights, widest, inputs, activations)


def _outputs(network: ActorCritic, sharers: int) -> dict[nn.Module, int]:
    """The bytes that each layer gives for one decision."""
    counts: dict[nn.Module, int] = {}
    for layer in network.modules():
        if isinstance(layer, nn.Linear):
            counts[layer] = layer.out_features
        elif isinstance(layer, nn.Conv2d):
            layer.register_forward_hook(
                lambda conv, _, maps: counts.update({conv: maps.numel() // sharers})
            )
    rows = [torch.empty(1, *shape) for shape in network.input_shapes]
    for trunk in network.trunks:
        cast(Trunk, trunk).encoder(rows)
    return {layer: count * network.compute_dtype.itemsize for layer, count in counts.items()}
