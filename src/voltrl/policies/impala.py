"""The residual network of IMPALA (arXiv:1802.01561)."""

import math
from collections.abc import Callable

from torch import Tensor, nn

from voltrl.policies.normalizers import VirtualBatchNorm
from voltrl.settings import PolicySettings


class Impala(nn.Module):
    """Takes [rows, height, width, channels]. Any batch norm comes before each layer."""

    def __init__(self, shape: tuple[int, ...], settings: PolicySettings) -> None:
        super().__init__()
        norm: Callable[[int], nn.Module] = VirtualBatchNorm if settings.batch_norm else nn.Identity
        *sides, channels = shape
        self.layers = nn.Sequential()
        for width in settings.impala_channels:
            entry = [norm(channels), _convolution(channels, width), nn.MaxPool2d(3, 2, padding=1)]
            self.layers.extend([*entry, _Residual(width, norm), _Residual(width, norm)])
            sides, channels = [math.ceil(side / 2) for side in sides], width
        flat, self.features = channels * math.prod(sides), settings.conv_features
        self.layers.extend([nn.ReLU(), nn.Flatten(), norm(flat), nn.Linear(flat, self.features)])
        if settings.layer_norm:
            self.layers.append(nn.LayerNorm(self.features))

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images.permute(0, 3, 1, 2)).relu()


class _Residual(nn.Sequential):
    def __init__(self, width: int, norm: Callable[[int], nn.Module]) -> None:
        super().__init__()
        for _ in range(2):
            self.extend([norm(width), nn.ReLU(), _convolution(width, width)])

    def forward(self, maps: Tensor) -> Tensor:
        return maps + super().forward(maps)


def _convolution(channels: int, width: int) -> nn.Conv2d:
    return nn.Conv2d(channels, width, 3, padding=1)
