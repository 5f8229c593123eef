"""Twin critics, in three forms."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn

from voltrl.algorithms.sac.settings import CriticForm
from voltrl.policies.encoders import MLP, Trunk
from voltrl.settings import PolicySettings

_BATCH_NORM_MOMENTUM = 0.01
_EXPANSION = 2


class TwinCritics(nn.Module):
    """Two networks that value an action, and predict its effect on the `encoder`'s features."""

    def __init__(
        self,
        encoder: Trunk,
        actions: int,
        form: CriticForm,
        settings: PolicySettings,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.encoder, self._dtype = encoder, dtype
        widths = [encoder.features + actions, *settings.hidden]
        self.bodies = nn.ModuleList(_BODIES[form](widths, settings) for _ in range(2))
        self.heads = nn.ModuleList(nn.Linear(widths[-1], 1 + encoder.features) for _ in range(2))
        for weight in self.heads.parameters():
            nn.init.zeros_(weight)

    def encode(self, inputs: Sequence[Tensor]) -> Tensor:
        return self.encoder(inputs)[0]

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """[rows, 2, 1 + features]: each critic's value, and then its predicted change."""
        rows = torch.cat([features, action], 1)
        if self._dtype == torch.float32:
            hidden = [body(rows) for body in self.bodies]
        else:
            with torch.autocast(rows.device.type, self._dtype, cache_enabled=False):
                hidden = [body(rows).float() for body in self.bodies]
        return torch.stack([head(x) for head, x in zip(self.heads, hidden, strict=True)], 1)

    def by_batch(self, features: Tensor, action: Tensor) -> Tensor:
        """As `forward`, but batch norm uses these rows' statistics and adds them to its own."""
        norms = [layer for layer in self.modules() if isinstance(layer, _BatchNorm)]
        for norm in norms:
            norm.training = True
        q = self(features, action)
        for norm in norms:
            norm.training = False
        return q


def _mlp(widths: list[int], settings: PolicySettings) -> nn.Module:
    return MLP(widths, settings.activation, settings)


def _crossq(widths: list[int], settings: PolicySettings) -> nn.Module:
    """CrossQ's critic (arXiv:1902.05605), with the plain batch norm that the paper starts with."""
    plain = replace(settings, layer_norm=False)
    layers: list[nn.Module] = [_BatchNorm(widths[0])]
    for pair in pairwise(widths):
        layers += [_mlp([*pair], plain), _BatchNorm(pair[1])]
    return nn.Sequential(*layers)


def _simba(widths: list[int], settings: PolicySettings) -> nn.Module:
    """SimBa's critic (arXiv:2410.09754), with a residual block for each width."""
    layers: list[nn.Module] = []
    for number, (before, width) in enumerate(pairwise(widths)):
        layers += [nn.Linear(before, width)] if before != width or not number else []
        layers.append(_Residual(width, settings))
    return nn.Sequential(*layers, nn.LayerNorm(widths[-1]))


class _BatchNorm(nn.BatchNorm1d):
    """Batch norm that is in training mode only within `by_batch`, whatever Lightning sets."""

    def __init__(self, features: int) -> None:
        super().__init__(features, momentum=_BATCH_NORM_MOMENTUM)
        self.training = False

    def train(self, mode: bool = True) -> Self:
        return self


class _Residual(nn.Sequential):
    def __init__(self, width: int, settings: PolicySettings) -> None:
        inner = _mlp([width, _EXPANSION * width], replace(settings, layer_norm=False))
        super().__init__(nn.LayerNorm(width), inner, nn.Linear(_EXPANSION * width, width))

    def forward(self, rows: Tensor) -> Tensor:
        return rows + super().forward(rows)


_BODIES = {"mlp": _mlp, "crossq": _crossq, "simba": _simba}
