"""Encoders and trunks, which turn prepared inputs into one vector of features.

A user's encoder gets vectors normalised or one-hot as [rows, size], images as [rows, channels,
height, width], and sequences as [rows, 1 + numbers, env.max_items], where the first number is 1 for
an item and 0 for padding. A central critic's copy also gets the state's arrays and the agent's
one-hot number, so write `forward(self, *arrays)`.

By default each image goes through a CNN and all else through one MLP, and the outputs are joined. A
Box is an image if it holds bytes or has three or more dimensions, and is large enough for the
kernels; its channels may come first or last. Each item of a Sequence goes through a small MLP, and
the maximum and the mean of the results, with the number of items, join the main MLP's inputs.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch._C._functorch import is_batchedtensor
from torch.nn.functional import linear, pad
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy

from voltrl.policies.inputs import conv_output_size, covered_size
from voltrl.policies.memories import make_core
from voltrl.policies.normalizers import VirtualBatchNorm
from voltrl.settings import PolicySettings, SetupError
from voltrl.utils.devices import has_fixed_shapes
from voltrl.utils.imports import import_class
from voltrl.utils.memory import Need, out_of_memory, require_memory

# The rows with which a user's encoder is tried. They are enough for dropout to show.
_PROBE_ROWS = 32
_ITEM_FEATURES = 16
_WORTH_CHECKING = 10**7
_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "gelu": nn.GELU}


@dataclass(frozen=True)
class Repeated:
    """Stands for `table[index]`, such as what all the agents of a world see, without making it."""

    table: Tensor
    index: Tensor

    def index_select(self, dim: int, rows: Tensor) -> "Repeated":
        return Repeated(self.table, self.index.index_select(dim, rows))

    def whole(self) -> Tensor:
        return self.table.index_select(0, self.index)

    def through(self, network: Callable[[Tensor], Tensor]) -> Tensor:
        """`network(table[index])`, worked out once for each row that is used."""
        if has_fixed_shapes(self.index):
            if len(self.index) < len(self.table):
                return network(self.whole())
            return network(self.table).index_select(0, self.index)
        used, places = self.index.unique(return_inverse=True)
        return network(self.table.index_select(0, used)).index_select(0, places)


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
        """The output for the concatenated parts. Repeated rows pass the first layer only once."""
        plain = [part for part in parts if isinstance(part, Tensor)]
        if len(plain) == len(parts):
            return self(side_by_side(plain))
        if not len(self):
            return side_by_side([_through(self, part) for part in parts])
        first, *others = cast(list[nn.Linear], list(self))
        widths = [(part if isinstance(part, Tensor) else part.table).shape[1] for part in parts]
        # Round the bias as `round_for_acting` does, or workers would add in another precision.
        features: Tensor = first.bias.to(plain[0].dtype)
        for part, weight in zip(parts, first.weight.split(widths, 1), strict=True):
            features = features + _through(partial(linear, weight=weight), part)
        for layer in others:
            features = layer(features)
        return features


class CNN(nn.Module):
    """Convolutions and one dense layer, over images [rows, height, width, channels]."""

    def __init__(self, shape: tuple[int, ...], settings: PolicySettings) -> None:
        super().__init__()
        *sides, channels = shape
        padded = [
            covered_size(side, settings.conv) if settings.conv_padding else side for side in sides
        ]
        self._padding = (0, 0, 0, padded[1] - sides[1], 0, padded[0] - sides[0])
        self.convolutions = nn.Sequential()
        for filters, kernel, stride in settings.conv:
            layer = _initialized(nn.Conv2d(channels, filters, kernel, stride))
            layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
            norm = [VirtualBatchNorm(filters)] if settings.batch_norm else []
            self.convolutions.extend([layer, *norm, nn.ReLU(inplace=True)])
            channels = filters
        flat = channels * math.prod(conv_output_size(side, settings.conv) for side in padded)
        self.dense = MLP([flat, settings.conv_features], "relu", settings)
        self.features = self.dense.features

    def forward(self, images: Tensor) -> Tensor:
        images = pad(images, self._padding) if any(self._padding) else images
        # Both permutations only relabel: in memory the channels stay last throughout.
        maps = self.convolutions(images.permute(0, 3, 1, 2))
        return self.dense(maps.permute(0, 2, 3, 1).flatten(1))


class SetEncoder(nn.Module):
    """Deep Sets (arXiv:1703.06114): an MLP on each item, pooled without regard to their order.

    It takes [rows, items, 1 + numbers], where the first number says whether the item is there.
    """

    def __init__(self, shape: tuple[int, ...], settings: PolicySettings) -> None:
        super().__init__()
        hidden = settings.set_hidden or settings.hidden[:1] * 2 or [_ITEM_FEATURES]
        widths = [shape[1] - 1, *hidden]
        self.items = MLP(widths, "relu", replace(settings, batch_norm=False))
        self.features = 2 * self.items.features + 1

    def forward(self, sets: Tensor) -> Tensor:
        if may_skip_padding(sets):
            # Drop the items that are padding in every row, which are often most of them.
            sets = sets[:, : max(1, int(sets[..., 0].any(0).sum()))]
        present = sets[..., :1]
        each, count = self.items(sets[..., 1:]) * present, present.sum(1)
        pooled = [each.amax(1), each.sum(1) / count.clamp(min=1), (1 + count).log()]
        return torch.cat(pooled, 1).to(sets.dtype)


def may_skip_padding(sets: Tensor) -> bool:
    """Whether shapes may follow from how many items there are."""
    return not (has_fixed_shapes(sets) or torch.compiler.is_exporting() or is_batchedtensor(sets))


class Encoder(nn.Module):
    """One CNN per image, and one MLP over all the vectors and pooled sets, side by side.

    It takes as many inputs as it was given shapes, and ignores any after those.
    """

    def __init__(self, shapes: Sequence[tuple[int, ...]], settings: PolicySettings) -> None:
        super().__init__()
        self._images = [index for index, shape in enumerate(shapes) if len(shape) > 2]
        self._sets = [index for index, shape in enumerate(shapes) if len(shape) == 2]
        self._vectors = [index for index, shape in enumerate(shapes) if len(shape) == 1]
        kind = Impala if settings.encoder == "impala" else CNN
        branches: list[CNN | Impala | MLP] = [kind(shapes[i], settings) for i in self._images]
        pools = [SetEncoder(shapes[index], settings) for index in self._sets]
        if sizes := [*(shapes[index][0] for index in self._vectors), *(x.features for x in pools)]:
            branches.append(MLP([sum(sizes), *settings.hidden], settings.activation, settings))
        self.pools = nn.ModuleList(pools)
        self.branches = nn.ModuleList(branches)
        self.features = sum(branch.features for branch in branches)

    def forward(self, inputs: Sequence[Tensor | Repeated]) -> Tensor:
        parts = [_through(self.branches[k], inputs[index]) for k, index in enumerate(self._images)]
        vectors = [inputs[index] for index in self._vectors]
        vectors += [_through(self.pools[k], inputs[index]) for k, index in enumerate(self._sets)]
        if vectors:
            parts.append(cast(MLP, self.branches[-1]).on_parts(vectors))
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


class Impala(nn.Module):
    """IMPALA's residual network (arXiv:1802.01561). Any batch norm comes before each layer."""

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


class OwnEncoder(nn.Module):
    """A user's encoder, made as `cls(shapes, **encoder_kwargs)` and given one tensor per shape.

    The tensors are normalised vectors [rows, size], images [rows, channels, height, width], and
    padded sequences [rows, 1 + numbers, items].
    """

    def __init__(self, shapes: Sequence[tuple[int, ...]], settings: PolicySettings) -> None:
        super().__init__()
        self._count = len(shapes)
        kind = import_class(settings.encoder, nn.Module)
        shown = [(shape[-1], *shape[:-1]) for shape in shapes]
        generator = torch.Generator().manual_seed(0)
        probe = [torch.rand(_PROBE_ROWS, *shape, generator=generator) for shape in shapes]
        culprit = f"policy.encoder={settings.encoder} with policy.encoder_kwargs"

        def require_room(_: nn.Module, __: str, weight: nn.Parameter) -> None:
            # A layer registers a weight before it writes to it, which is when the memory is taken.
            if not is_lazy(weight) and weight.nbytes > _WORTH_CHECKING:
                require_memory(Need(weight.nbytes, {culprit: 1}))

        try:
            with register_module_parameter_registration_hook(require_room):
                self.network = kind(shown, **settings.encoder_kwargs)
            with torch.no_grad():
                found, again = (self([rows.clone() for rows in probe]) for _ in range(2))
        except (TypeError, RuntimeError) as error:
            raise out_of_memory(error, "policy.encoder_kwargs") or SetupError(
                f"policy.encoder={settings.encoder}: {error}\nIt is made as cls(shapes, "
                f"**policy.encoder_kwargs) with shapes={shown}, and called with a batch of each."
            ) from error
        if not isinstance(found, Tensor) or found.ndim != 2 or len(found) != _PROBE_ROWS:
            raise SetupError(f"policy.encoder={settings.encoder} must give [rows, features].")
        batch_norm = any(isinstance(layer, _BatchNorm) for layer in self.network.modules())
        if batch_norm or not found.allclose(again, equal_nan=True):
            raise SetupError(
                f"With the {'batch norm' if batch_norm else 'dropout or noise'} in "
                f"{settings.encoder}, acting and learning would disagree about an action's "
                "probability. Set dropout to 0, and use LayerNorm."
            )
        self.features = found.shape[1]

    def forward(self, inputs: Sequence[Tensor | Repeated]) -> Tensor:
        whole = (x.whole() if isinstance(x, Repeated) else x for x in inputs[: self._count])
        return self.network(*(rows.movedim(-1, 1) for rows in whole))


class Trunk(nn.Module):
    """An encoder, and the memory after it if there is one.

    Under `public_hidden`, the memory follows a second encoder instead, which sees only the first
    `public` numbers of the observation. The two branches' features are then multiplied.
    """

    def __init__(
        self, shapes: Sequence[tuple[int, ...]], public: int, settings: PolicySettings
    ) -> None:
        super().__init__()
        self.encoder = (OwnEncoder if settings.has_own_encoder else Encoder)(shapes, settings)
        self.public_encoder = self.core = None
        self._public = public
        if settings.public_hidden:
            narrower = replace(settings, hidden=settings.public_hidden)
            self.public_encoder = Encoder([(public,)], narrower)
        remembered = (self.public_encoder or self.encoder).features
        if settings.recurrent != "none":
            self.core = make_core(remembered, settings)
        self.features = self.core.features if self.core else remembered
        self.memory_size = self.core.size if self.core else 0
        if settings.public_hidden and self.features != self.encoder.features:
            name = "policy.memory_size" if self.core else "policy.public_hidden's last width"
            raise SetupError(
                f"The two branches are multiplied, and have {self.encoder.features} and "
                f"{self.features} features. Set {name} to {self.encoder.features}."
            )

    def forward(self, inputs: Sequence[Tensor], *memory: Any) -> tuple[Tensor, Tensor | None]:
        """Features, and the `rnn_state` afterwards. `memory` is as `RecurrentCore` takes it."""
        if isinstance(inputs, Remembered):
            return inputs.features_of(self), None
        rnn_state = None
        features = whole = _encode(self.encoder, inputs)
        if self.public_encoder is not None:
            features = _encode(self.public_encoder, [inputs[0][:, : self._public]])
        if self.core is not None:
            features, rnn_state = self.core(features, *memory)
        return features if self.public_encoder is None else features * whole, rnn_state


class Windows:
    """Replayed sequences of one length, through which each trunk runs once.

    Args:
        inputs: every sequence's first row, then every second row, and so on.
        episode_start: [steps, sequences], true where the memory is cleared.
        burn_in: how many steps only fill the memory, without a gradient (as in R2D2).
    """

    def __init__(self, inputs: Sequence[Tensor], episode_start: Tensor, burn_in: int) -> None:
        first = burn_in * episode_start.shape[1]
        self._earlier = [x[:first] for x in inputs], episode_start[:burn_in].unbind()
        self.inputs, self._starts = [x[first:] for x in inputs], episode_start[burn_in:].unbind()
        self._found: list[tuple[Trunk, Tensor]] = []

    def features_of(self, trunk: Trunk) -> Tensor:
        """The features of the rows after the burn-in."""
        for own, features in self._found:
            if own is trunk:
                return features
        rnn_state = self.inputs[0].new_zeros(len(self._starts[0]), trunk.memory_size).float()
        if self._earlier[1]:
            with torch.no_grad():
                _, rnn_state = trunk(self._earlier[0], rnn_state, self._earlier[1])
        # The first to ask may be a target, and a later one a loss.
        with torch.enable_grad():
            features, _ = trunk(self.inputs, rnn_state, self._starts)
        self._found.append((trunk, features))
        return features


class Remembered(list):
    """The inputs of some rows of `Windows`. A trunk takes them without a memory."""

    def __init__(self, windows: Windows, rows: Tensor) -> None:
        super().__init__([x.index_select(0, rows) for x in windows.inputs])
        self._windows, self._rows = windows, rows

    def features_of(self, trunk: Trunk) -> Tensor:
        return self._windows.features_of(trunk).index_select(0, self._rows)


def _encode(encoder: nn.Module, inputs: Sequence[Tensor]) -> Tensor:
    # Only encoders run in low precision, and they do so wherever the policy is used: otherwise
    # acting and learning would disagree about an action's probability.
    example = inputs[0]
    if example.dtype == torch.float32:
        return encoder(inputs)
    with torch.autocast(example.device.type, example.dtype, cache_enabled=False):
        return encoder(inputs).float()
