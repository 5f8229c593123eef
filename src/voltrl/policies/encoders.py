"""Networks that turn prepared inputs into one vector of features."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from voltrl.policies.impala import Impala
from voltrl.policies.inputs import conv_output_size
from voltrl.policies.normalizers import VirtualBatchNorm
from voltrl.policies.repeated import Repeated
from voltrl.settings import PolicySettings

_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "gelu": nn.GELU}


class MLP(nn.Sequential):
    def __init__(self, widths: Sequence[int], activation: str, settings: PolicySettings) -> None:
        super().__init__()
        self.features = widths[-1]
        for fan_in, fan_out in pairwise(widths):
            self.append(_initialized(nn.Linear(fan_in, fan_out)))
            if settings.batch_norm:
                self.append(VirtualBatchNorm(fan_out))
            if settings.layer_norm:
                self.append(nn.LayerNorm(fan_out))
            self.append(_ACTIVATIONS[activation]())

    def on_parts(self, parts: Sequence[Tensor | Repeated]) -> Tensor:
        """As on the parts side by side, but rows that repeat go through the first layer once."""
        plain = [part for part in parts if isinstance(part, Tensor)]
        if len(plain) == len(parts):
            return self(side_by_side(plain))
        if not len(self):
            return side_by_side([_through(self, part) for part in parts])
        first, *others = cast(list[nn.Linear], list(self))
        widths = [(part if isinstance(part, Tensor) else part.table).shape[1] for part in parts]
        # As `round_for_acting` stores it, or workers would add in another precision.
        features: Tensor = first.bias.to(plain[0].dtype)
        for part, weight in zip(parts, first.weight.split(widths, 1), strict=True):
            features = features + _through(partial(linear, weight=weight), part)
        for layer in others:
            features = layer(features)
        return features


class CNN(nn.Module):
    """Takes [rows, height, width, channels]."""

    def __init__(self, shape: tuple[int, ...], settings: PolicySettings) -> None:
        super().__init__()
        *sides, channels = shape
        self.convolutions = nn.Sequential()
        for filters, kernel, stride in settings.conv:
            layer = _initialized(nn.Conv2d(channels, filters, kernel, stride))
            layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
            norm = [VirtualBatchNorm(filters)] if settings.batch_norm else []
            self.convolutions.extend([layer, *norm, nn.ReLU(inplace=True)])
            channels = filters
        flat = channels * math.prod(conv_output_size(side, settings.conv) for side in sides)
        self.dense = MLP([flat, settings.conv_features], "relu", settings)
        self.features = self.dense.features

    def forward(self, images: Tensor) -> Tensor:
        # Both permutations only relabel: in memory the channels stay last throughout.
        maps = self.convolutions(images.permute(0, 3, 1, 2))
        return self.dense(maps.permute(0, 2, 3, 1).flatten(1))


class Encoder(nn.Module):
    """One CNN per image and one MLP over all the vectors, with their features side by side.

    It takes as many inputs as it was given shapes, and ignores any after those.
    """

    def __init__(self, shapes: Sequence[tuple[int, ...]], settings: PolicySettings) -> None:
        super().__init__()
        self._images = [index for index, shape in enumerate(shapes) if len(shape) > 1]
        self._vectors = [index for index, shape in enumerate(shapes) if len(shape) == 1]
        kind = Impala if settings.encoder == "impala" else CNN
        branches: list[CNN | Impala | MLP] = [kind(shapes[i], settings) for i in self._images]
        if self._vectors:
            widths = [sum(shapes[index][0] for index in self._vectors), *settings.hidden]
            branches.append(MLP(widths, settings.activation, settings))
        self.branches = nn.ModuleList(branches)
        self.features = sum(branch.features for branch in branches)

    def forward(self, inputs: Sequence[Tensor | Repeated]) -> Tensor:
        parts = [_through(self.branches[k], inputs[index]) for k, index in enumerate(self._images)]
        if self._vectors:
            mlp = cast(MLP, self.branches[-1])
            parts.append(mlp.on_parts([inputs[index] for index in self._vectors]))
        return side_by_side(parts)


def _through(network: Callable[[Tensor], Tensor], rows: Tensor | Repeated) -> Tensor:
    return rows.through(network) if isinstance(rows, Repeated) else network(rows)


def side_by_side(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(tuple(parts), -1)


def _initialized(layer: nn.Linear | nn.Conv2d) -> nn.Linear | nn.Conv2d:
    assert layer.bias is not None
    nn.init.orthogonal_(layer.weight, math.sqrt(2))
    nn.init.zeros_(layer.bias)
    return layer
