"""From each array of an observation to what an encoder takes."""

import math

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from torch import Tensor, nn
from torch.nn.functional import softsign

from voltrl.envs.spaces import PaddedSequence, choice_counts, storage_dtype
from voltrl.objectives.moments import Moments, moments_of
from voltrl.policies.normalizers import Normalizer, PeakScaler, ScaleFreeNormalizer
from voltrl.settings import PolicySettings, SetupError

_MIN_STD = 1e-4
_LARGEST_PIXEL = 2**32
# A prime, so that the samples do not fall on the same steps of every rollout.
_FRAMES_PER_SAMPLE = 13


class Input(nn.Module):
    """Prepares one array of an observation: from [rows, *space.shape] to [rows, *self.shape].

    Code that acts counts rows by `shape[0]`, since `len` would fix the batch size in an export.
    """

    shape: tuple[int, ...]

    def __init__(self, clip: float = math.inf) -> None:
        super().__init__()
        self.clip = clip

    def moments(self, raw: Tensor, rows: Tensor, pooled: bool) -> Moments | None:
        """The moments of these rows for the `normalizer`, or None if it keeps no statistics."""
        return None

    def _standardized(self, normalizer: Normalizer | None, numbers: Tensor) -> Tensor:
        if normalizer is None:
            return numbers
        exact = isinstance(normalizer, ScaleFreeNormalizer)
        standardized = normalizer(numbers if exact else numbers.float())
        return standardized.float().clamp(-self.clip, self.clip)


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
    def __init__(self, space: Space, settings: PolicySettings) -> None:
        super().__init__(settings.observation_clip)
        self._size = math.prod(space.shape or ())
        self.shape = (self._size,)
        self.normalizer = _normalizer(space, settings) if isinstance(space, Box) else None

    def forward(self, raw: Tensor, dtype: torch.dtype) -> Tensor:
        return self._standardized(self.normalizer, raw.reshape(raw.shape[0], self._size)).to(dtype)

    def moments(self, raw: Tensor, rows: Tensor, pooled: bool) -> Moments | None:
        return _moments(self.normalizer, raw.reshape(raw.shape[0], self._size)[rows], pooled)


class SoftsignInput(VectorInput):
    """Gives the vector, and then a copy for each gain that resolves small numbers more finely.

    A distance that ranges over 100 m may have to be brought within 1 m. Standardised, that is too
    small a difference for a network to find soon.
    """

    def __init__(self, space: Box, settings: PolicySettings) -> None:
        super().__init__(space, settings)
        self._gains = settings.softsign_gains
        self.shape = (self._size * (1 + len(self._gains)),)

    def forward(self, raw: Tensor, dtype: torch.dtype) -> Tensor:
        numbers = raw.reshape(raw.shape[0], self._size)
        # Not centred, since it is 0 that means "there" or "straight ahead".
        scaled = numbers if self.normalizer is None else numbers * self.normalizer.scale
        scaled = scaled.clamp(-self.clip, self.clip).float()
        copies = (2 * softsign(gain * scaled).to(dtype) for gain in self._gains)
        return torch.cat([super().forward(raw, dtype), *copies], 1)


class SetInput(Input):
    """Takes a `PaddedSequence`, and standardises each number over all the items."""

    def __init__(self, space: PaddedSequence, settings: PolicySettings) -> None:
        super().__init__(settings.observation_clip)
        self._stride = math.ceil(space.shape[0] / (settings.set_items or space.shape[0]))
        self.shape = (math.ceil(space.shape[0] / self._stride), space.shape[1])
        self.normalizer = _normalizer(Box(-np.inf, np.inf, (space.shape[1] - 1,)), settings)

    def forward(self, raw: Tensor, dtype: torch.dtype) -> Tensor:
        raw = raw[:, :: self._stride]
        present = (raw[..., :1] > 0).to(raw.dtype)
        numbers = self._standardized(self.normalizer, raw[..., 1:])
        return torch.cat([present, numbers * present], -1).to(dtype)

    def moments(self, raw: Tensor, rows: Tensor, pooled: bool) -> Moments | None:
        items = raw[:, :: self._stride][rows]
        if items.is_cpu:
            return _moments(self.normalizer, items[items[..., 0] > 0][:, 1:], pooled)
        items = items.flatten(0, 1)
        return _moments(self.normalizer, items[:, 1:], pooled, items[:, 0] > 0)


def _normalizer(space: Box, settings: PolicySettings) -> Normalizer | None:
    if not settings.normalize_vectors:
        return None
    if not settings.rescale_inputs or space.dtype == np.uint8:
        return Normalizer((math.prod(space.shape),), _MIN_STD, _full_scale(space))
    return _scale_free(space, np.ravel(space.low), np.ravel(space.high))


def _scale_free(space: Box, low: np.ndarray, high: np.ndarray) -> ScaleFreeNormalizer:
    precision = 2 * float(np.finfo(storage_dtype(space)).eps)
    return ScaleFreeNormalizer(low.astype(float), high.astype(float), _MIN_STD, precision)


def _moments(
    normalizer: Normalizer | None, samples: Tensor, pooled: bool, counted: Tensor | None = None
) -> Moments | None:
    if normalizer is None:
        return None
    exact = isinstance(normalizer, ScaleFreeNormalizer)
    return moments_of(samples.double() if exact else samples.float(), pooled, counted)


class ImageInput(Input):
    """Gives [rows, height, width, channels], the order in which convolutions run fastest.

    Bytes are only scaled. Other numbers are standardised channel by channel, since a depth or a
    temperature often has bounds that say little about its values.
    """

    def __init__(self, space: Box, settings: PolicySettings) -> None:
        super().__init__(settings.observation_clip)
        self._stacked = _as_stack(space.shape)
        before, height, width, after = self._stacked
        self.shape = (height, width, before * after)
        self._per_pixel, full = settings.normalize_pixels, _full_scale(space)
        self.normalizer: Normalizer
        if self._per_pixel or not settings.rescale_inputs:
            wide = settings.rescale_inputs and 255 < space.high.max() < _LARGEST_PIXEL
            full = float(space.high.max()) if wide else full
            shape = self.shape if self._per_pixel else ()
            self.normalizer = Normalizer(shape, settings.min_pixel_std * full, full)
        elif space.dtype == np.uint8:
            self.normalizer = PeakScaler(full)
        else:
            low, high = (x.reshape(self._stacked) for x in (space.low, space.high))
            self.normalizer = _scale_free(space, low.min((1, 2)).ravel(), high.max((1, 2)).ravel())

    def forward(self, raw: Tensor, dtype: torch.dtype) -> Tensor:
        if isinstance(self.normalizer, ScaleFreeNormalizer):
            return self._standardized(self.normalizer, self._channels_last(raw)).to(dtype)
        pixels = self._channels_last(raw).to(dtype, copy=True)
        if self._per_pixel:
            pixels -= self.normalizer.shift.to(dtype)
        return pixels.mul_(self.normalizer.scale.to(dtype))

    def moments(self, raw: Tensor, rows: Tensor, pooled: bool) -> Moments | None:
        if type(self.normalizer) is Normalizer and not self._per_pixel:
            return None
        # Neighbouring frames are much alike, and counting them all would slow the learner.
        frames = raw.index_select(0, rows[::_FRAMES_PER_SAMPLE])
        if isinstance(self.normalizer, PeakScaler):
            return moments_of(frames.max()[None] if len(frames) else frames.flatten(), pooled)
        frames = self._channels_last(frames)
        return _moments(
            self.normalizer, frames if self._per_pixel else frames.flatten(0, 2), pooled
        )

    def _channels_last(self, raw: Tensor) -> Tensor:
        frames = raw.reshape(raw.shape[0], *self._stacked)
        return frames.permute(0, 2, 3, 1, 4).reshape(raw.shape[0], *self.shape).contiguous()


def make_input(space: Space, settings: PolicySettings) -> Input:
    if isinstance(space, Discrete | MultiDiscrete):
        return OneHotInput(space)
    if isinstance(space, PaddedSequence):
        return SetInput(space, settings)
    if isinstance(space, Box) and is_image(space, settings):
        return ImageInput(space, settings)
    if isinstance(space, Box) and settings.softsign_gains:
        return SoftsignInput(space, settings)
    return VectorInput(space, settings)


def is_image(space: Space, settings: PolicySettings) -> bool:
    """Whether this array is to go through a CNN."""
    if not isinstance(space, Box) or settings.encoder == "mlp" or not 2 <= len(space.shape) <= 5:
        return False
    if isinstance(space, PaddedSequence):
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


def covered_size(size: int, layers: list[list[int]]) -> int:
    """The least side, from this one up, of which the convolutions leave nothing over."""
    if not layers:
        return size
    (_, kernel, stride), *later = layers
    outputs = math.ceil(max(size - kernel, 0) / stride) + 1
    return (covered_size(outputs, later) - 1) * stride + kernel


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
