"""Acting with a small MLP in NumPy, whose operations cost a tenth of torch's at this size."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn

from voltrl.envs.contract import Tree
from voltrl.policies.actor_critic import ActorCritic
from voltrl.policies.encoders import MLP, Encoder
from voltrl.policies.heads import FORBIDDEN, BoxHead, Categoricals, DiscreteHead, Gaussians
from voltrl.policies.inputs import OneHotInput, VectorInput
from voltrl.policies.network import Network

# Multiplications in one layer. Past this they are what counts, and NumPy starts threads of its own.
_MOST_WORK = 2**18
_ACTIVATIONS: dict[type, Callable[[np.ndarray], np.ndarray]] = {
    nn.Tanh: np.tanh,
    nn.ReLU: lambda x: np.maximum(x, 0),
}


def is_small_mlp(network: Network, rows: int) -> bool:
    """Whether `SmallMLP` computes just what this network does, and sooner."""
    if type(network) is not ActorCritic or network.memory_size or network.group.takes_turns:
        return False
    trunk, group = cast(Any, network.trunks[0]), network.group
    layers = [*trunk.encoder.branches[0], network.action_head] if _is_one_mlp(trunk) else [None]
    return (
        isinstance(group.observation, Box | Discrete)
        and isinstance(group.action, Box | Discrete)
        and type(network.inputs[0]) in (VectorInput, OneHotInput)
        and all(type(x) in (nn.Linear, *_ACTIVATIONS, DiscreteHead, BoxHead) for x in layers)
        and network.compute_dtype == torch.float32
        and all(x.is_cpu and rows * x.numel() <= _MOST_WORK for x in trunk.parameters())
        and not any(x._forward_hooks or x._forward_pre_hooks for x in network.modules())
    )


def _is_one_mlp(trunk: Any) -> bool:
    plain = type(trunk.encoder) is Encoder and trunk.public_encoder is None
    return plain and [type(branch) for branch in trunk.encoder.branches] == [MLP]


class SmallMLP:
    """Acts for one group through one rollout, with the weights that its network has now.

    Args:
        noise: [steps, rows, parts]. It is standard normal for a Box, and in (0, 1] for a choice.
            Without it, actions are greedy.
    """

    def __init__(self, network: Any, noise: Tensor | None) -> None:
        self._head, self._input = network.action_head, network.inputs[0]
        self._group, self._outputs, self._raw = (
            network.group,
            list[np.ndarray](),
            list[np.ndarray](),
        )
        self._layers = [_in_numpy(x) for x in network.trunks[0].encoder.branches[0]]
        self._layers.append(_in_numpy(self._head.linear))
        self._continuous = isinstance(self._head, BoxHead)
        if noise is not None and self._continuous:
            noise = noise * self._head.log_std.exp()
        self._noise = None if noise is None else noise.numpy()
        self._constants = {name: x.numpy() for name, x in self._head.named_buffers()}
        self._statistics = None
        if (normalizer := getattr(self._input, "normalizer", None)) is not None:
            shift = normalizer.shift + (normalizer.mean - normalizer.mean.float())
            self._statistics = shift.numpy(), normalizer.scale.numpy()

    def __call__(self, agents: Tree) -> Tensor:
        """The actions [envs, agents, ...] for what the group is shown."""
        shown = np.asarray(agents["observation"])
        features = self._prepare(shown.reshape(shown.shape[0] * shown.shape[1], -1))
        for layer in self._layers:
            features = layer(features)
        if self._group.masked:
            allowed = np.asarray(agents["action_mask"]).reshape(features.shape)
            features = np.where(allowed, features, np.float32(FORBIDDEN))
        raw, head = self._draw(features), self._constants
        self._outputs.append(features)
        self._raw.append(raw)
        if self._continuous:
            action = (head["centre"] + raw * head["half_width"]).clip(head["low"], head["high"])
        else:
            action = raw + head["start"]
        return torch.from_numpy(action.reshape(*shown.shape[:2], *self._head.shape))

    def record(self) -> dict[str, Tensor]:
        """The `raw_action` and `log_prob` of all those steps, each [envs, steps, agents, ...]."""
        outputs, raw = (torch.from_numpy(np.concatenate(x)) for x in (self._outputs, self._raw))
        if self._continuous:
            log_prob = Gaussians(outputs, self._head.log_std, free=self._head.free).log_prob(raw)
        else:
            log_prob = Categoricals(outputs[:, None]).log_prob(raw := raw[:, None])
        shape = (len(self._raw), -1, self._group.agents)
        found = {"raw_action": raw, "log_prob": log_prob}
        return {key: x.unflatten(0, shape).transpose(0, 1).contiguous() for key, x in found.items()}

    def _draw(self, outputs: np.ndarray) -> np.ndarray:
        if self._noise is None:
            return outputs if self._continuous else outputs.argmax(1)
        noise = self._noise[len(self._raw)]
        if self._continuous:
            return outputs + noise
        total = np.exp(outputs - outputs.max(1, keepdims=True)).cumsum(1)
        return (total >= noise * total[:, -1:]).argmax(1)

    def _prepare(self, raw: np.ndarray) -> np.ndarray:
        if isinstance(self._input, OneHotInput):
            rows = np.zeros((len(raw), *self._input.shape), np.float32)
            rows[np.arange(len(raw)), raw[:, 0] - self._group.observation.start] = 1
            return rows
        if self._statistics is not None:
            shift, scale = self._statistics
            clip = self._input.clip
            raw = np.minimum(np.maximum((raw - shift) * scale, -clip), clip)
        return raw.astype(np.float32)


def _in_numpy(layer: nn.Module) -> Callable[[np.ndarray], np.ndarray]:
    if not isinstance(layer, nn.Linear):
        return _ACTIVATIONS[type(layer)]
    weight, bias = layer.weight.detach().numpy().T.copy(), layer.bias.detach().numpy()
    return lambda rows: rows.dot(weight) + bias
