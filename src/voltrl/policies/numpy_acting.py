"""Acting with a small MLP in NumPy, whose operations cost a tenth of torch's at that size."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn

from voltrl.envs.contract import Tree
from voltrl.policies.encoders import MLP, Encoder
from voltrl.policies.heads import FORBIDDEN
from voltrl.policies.inputs import OneHotInput, VectorInput
from voltrl.policies.network import Network, NumpyForm
from voltrl.utils.workarounds import has_module_hooks

# Multiplications in one layer. Above this, NumPy is no faster, and starts threads of its own.
_MOST_WORK = 2**18

ArrayFunction = Callable[[np.ndarray], np.ndarray]


def numpy_form(network: Network, rows: int) -> NumpyForm | None:
    """The network's form, if `NumpyMLP` computes the same with it and is faster on so many rows."""
    group = network.group
    # A subclass that has no form of its own may act in another way than its base.
    if "numpy_form" not in vars(type(network)) or network.memory_size or group.takes_turns:
        return None
    if not (
        isinstance(group.observation, Box | Discrete) and isinstance(group.action, Box | Discrete)
    ):
        return None
    if (
        type(network.inputs[0]) not in (VectorInput, OneHotInput)
        or network.compute_dtype != torch.float32
    ):
        return None
    if (form := network.numpy_form()) is None or form.trunk.public_encoder is not None:
        return None
    if type(form.trunk.encoder) is not Encoder or [*map(type, form.trunk.encoder.branches)] != [
        MLP
    ]:
        return None
    layers = [*cast(MLP, form.trunk.encoder.branches[0])]
    is_small = all(rows * x.weight.numel() <= _MOST_WORK for x in layers if type(x) is nn.Linear)
    is_hooked = has_module_hooks(network)
    return form if is_small and not is_hooked and all(type(x) in _LAYERS for x in layers) else None


class NumpyMLP:
    """Acts for one group through one rollout, with the weights that its network has now.

    Args:
        noise: [steps, rows, parts], standard normal for a Box and in (0, 1] for a choice, or None
            for greedy actions.
    """

    def __init__(self, network: Any, form: NumpyForm, noise: Tensor | None) -> None:
        self._form, self._input, self._group = form, network.inputs[0], network.group
        self._outputs: list[np.ndarray] = []
        self._raw: list[np.ndarray] = []
        hidden = cast(Any, form.trunk.encoder).branches[0]
        self._layers = [*(_LAYERS[type(x)](x) for x in hidden), _linear(form)]
        self._noise = None if noise is None else noise.numpy()
        self._constants = {name: x.numpy() for name, x in form.head.named_buffers()}
        self._statistics = None
        if (normalizer := getattr(self._input, "normalizer", None)) is not None:
            shift = normalizer.shift + (normalizer.mean - normalizer.mean.float())
            self._statistics = shift.numpy(), normalizer.scale.numpy()

    def __call__(self, agents: Tree) -> np.ndarray:
        """The actions [envs, agents, ...] for the group's part of a step."""
        observation = np.asarray(agents["observation"])
        slots = observation.shape[:2]
        features = self._prepare(observation.reshape(slots[0] * slots[1], -1))
        for layer in self._layers:
            features = layer(features)
        if self._group.masked:
            allowed = np.asarray(agents["action_mask"]).reshape(features.shape)
            features = np.where(allowed, features, np.float32(FORBIDDEN))
        noise = None if self._noise is None else self._noise[len(self._raw)]
        raw, head = self._form.draw(features, noise), self._constants
        self._outputs.append(features)
        self._raw.append(raw)
        if "centre" in head:
            action = head["centre"] + raw * head["half_width"]
            action = np.minimum(np.maximum(action, head["low"]), head["high"])
        else:
            action = raw + head["start"]
        return action.reshape(*slots, *self._form.head.shape)

    def record(self) -> dict[str, Tensor]:
        """The `raw_action` and `log_prob` of all the steps, each [envs, steps, agents, ...]."""
        outputs, raw = (torch.from_numpy(np.concatenate(x)) for x in (self._outputs, self._raw))
        raw = raw.view(len(raw), -1)
        found = {"raw_action": raw, "log_prob": self._form.distribution(outputs).log_prob(raw)}
        shape = (len(self._raw), -1, self._group.agents)
        return {key: x.unflatten(0, shape).transpose(0, 1).contiguous() for key, x in found.items()}

    def _prepare(self, raw: np.ndarray) -> np.ndarray:
        if isinstance(self._input, OneHotInput):
            rows = np.zeros((len(raw), *self._input.shape), np.float32)
            rows[np.arange(len(raw)), raw[:, 0] - self._group.observation.start] = 1
            return rows
        if self._statistics is not None:
            shift, scale = self._statistics
            clip = self._input.clip
            raw = np.minimum(np.maximum((raw - shift) * scale, -clip), clip)
        return raw.astype(np.float32, copy=False)


def _linear(layer: nn.Linear | NumpyForm) -> ArrayFunction:
    weight, bias = layer.weight.detach().numpy().T.copy(), layer.bias.detach().numpy()
    return lambda rows: rows.dot(weight) + bias


def _layer_norm(layer: nn.LayerNorm) -> ArrayFunction:
    weight, bias = layer.weight.detach().numpy(), layer.bias.detach().numpy()
    # A product takes a fifth of the time of `mean`.
    averaging = np.full((len(weight), 1), 1 / len(weight), np.float32)

    def normalized(rows: np.ndarray) -> np.ndarray:
        centred = rows - rows.dot(averaging)
        return centred / np.sqrt((centred * centred).dot(averaging) + layer.eps) * weight + bias

    return normalized


def _in_torch(layer: nn.Module) -> ArrayFunction:
    return lambda rows: layer.forward(torch.from_numpy(rows)).numpy()


_LAYERS: dict[type, Callable[[Any], ArrayFunction]] = {
    nn.Linear: _linear,
    nn.LayerNorm: _layer_norm,
    nn.Tanh: lambda _: np.tanh,
    nn.ReLU: lambda _: lambda rows: np.maximum(rows, 0),
    nn.ELU: _in_torch,
    nn.GELU: _in_torch,
}
