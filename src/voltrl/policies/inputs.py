"""From each array of an observation to what an encoder takes."""

import math

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from torch import Tensor, nn

from voltrl.envs.spaces import choice_counts
from voltrl.objectives.moments import Moments, moments_of
from voltrl.policies.normalizers import Normalizer
from voltrl.settings import PolicySettings, SetupError

_MAX_DEVIATIONS = 10.0
# A prime, so that the samples do not fall on the same steps of every rollout.
_FRAMES_PER_SAMPLE = 13


class Input(nn.Module):
    """Takes a batch [rows, *space.shape] and gives [rows, *self.shape].

    Whatever acts counts rows by `shape[0]`, since `len` would fix the batch's size in an export.
    """

    shape: tuple[int, ...]

    def moments(self, raw: Tensor, rows: Tensor, pooled: bool) -> Moments | None:
        """What these rows of a batch add to its `normalizer`, if it keeps statistics."""
        return None


class OneHotInput(Input):
    positions: Tensor

    def __init__(self, space: Discrete | MultiDiscrete) -> None:
        super().__init__()
        counts = choice_counts(space)
        self.shape = (sum(counts),)
        positions = np.cumsum([0, *counts[:-1]]) - np.ravel(space.start)
        self.register_buffer("positions", torch.as_tensor(positions), persistent=False)

    def forward(self, raw: Tensor, dtype: torch.dtype) -> Tensor:
        ones = raw.reshape(raw.shape[0], len(self.positions)) + self.positions
        return raw.new_zeros((raw.shape[0], *self.shape), dtype=dtype).scatter(1, ones, 1)


class VectorInput(Input):
    def __init__(self, space: Space, normalize: bool) -> None:
        super().__init__()
        self.shape = (math.prod(space.shape or ()),)
        self.normalizer = None
        if normalize and isinstance(space, Box):
            self.normalizer = Normalizer(self.shape, min_std=1e-4, initial_std=_full_scale(space))

    def forward(self, raw: Tensor, dtype: torch.dtype) -> Tensor:
        flat = raw.reshape(raw.shape[0], *self.shape)
        if self.normalizer is not None:
            flat = self.normalizer(flat).clamp(-_MAX_DEVIATIONS, _MAX_DEVIATIONS)
        return flat.to(dtype)

    def moments(self, raw: Tensor, rows: Tensor, pooled: bool) -> Moments | None:
        if self.normalizer is None:
            return None
        return moments_of(raw.reshape(raw.shape[0], *self.shape)[rows], pooled)


class ImageInput(Input):
    """Gives [rows, height, width, channels], the order in which convolutions run fastest."""

    def __init__(self, space: Box, normalize: bool, min_std: float) -> None:
        super().__init__()
        self._stacked = _as_stack(space.shape)
        before, height, width, after = self._stacked
        self.shape = (height, width, before * after)
        self._normalize = normalize
        scale = _full_scale(space)
        self.normalizer = Normalizer(self.shape if normalize else (), min_std * scale, scale)

    def forward(self, raw: Tensor, dtype: torch.dtype) -> Tensor:
        pixels = self._channels_last(raw).to(dtype, copy=True)
        if self._normalize:
            pixels -= self.normalizer.shift.to(dtype)
        return pixels.mul_(self.normalizer.scale.to(dtype))

    def moments(self, raw: Tensor, rows: Tensor, pooled: bool) -> Moments | None:
        if not self._normalize:
            return None
        # Neighbouring frames are much alike, and counting them all would slow the learner.
        frames = self._channels_last(raw.index_select(0, rows[::_FRAMES_PER_SAMPLE]))
        return moments_of(frames, pooled)

    def _channels_last(self, raw: Tensor) -> Tensor:
        frames = raw.reshape(raw.shape[0], *self._stacked)
        return frames.permute(0, 2, 3, 1, 4).reshape(raw.shape[0], *self.shape).contiguous()


def make_input(space: Space, settings: PolicySettings) -> Input:
    if isinstance(space, Discrete | MultiDiscrete):
        return OneHotInput(space)
    if isinstance(space, Box) and is_image(space, settings):
        return ImageInput(space, settings.normalize_pixels, settings.min_pixel_std)
    return VectorInput(space, settings.normalize_vectors)


def is_image(space: Space, settings: PolicySettings) -> bool:
    """Whether this array is to go through a CNN."""
    if not isinstance(space, Box) or settings.encoder == "mlp" or not 2 <= len(space.shape) <= 5:
        return False
    if settings.encoder == "impala":
        return True
    _, height, width, _ = _as_stack(space.shape)
    fits = conv_output_size(min(height, width), settings.conv) >= 1
    if settings.encoder == "cnn" and not fits:
        raise SetupError(
            f"policy.conv={settings.conv} shrinks a {height}x{width} image to nothing. "
            "Use smaller kernels and strides, as in [[32,3,1]], or policy.encoder=mlp."
        )
    # A matrix of floats is more often a table than a picture.
    picture = space.dtype == np.uint8 or len(space.shape) > 2
    return (fits or settings.has_own_encoder) and (picture or settings.encoder == "cnn")


def conv_output_size(size: int, layers: list[list[int]]) -> int:
    for _, kernel, stride in layers:
        size = (size - kernel) // stride + 1
    return size


def _as_stack(shape: tuple[int, ...]) -> tuple[int, ...]:
    """An image's shape as (channels before, height, width, channels after)."""
    if len(shape) == 2:
        return (1, *shape, 1)
    if len(shape) == 3:
        return (1, *shape) if shape[2] < shape[0] else (*shape, 1)
    before, *rest = _as_stack(shape[1:])
    return (shape[0] * before, *rest)


def _full_scale(space: Box) -> float:
    """The largest value, if the space looks like one of pixels or bytes; otherwise 1."""
    high = float(space.high.max())
    return high if 1 < high <= 255 and (space.dtype == np.uint8 or high == 255) else 1.0
