"""Settings of the networks."""

import math
import re
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal

from voltrl.settings.envs import Arguments
from voltrl.settings.ranges import NonNegativeInt, Positive, PositiveInt, Range, Settings
from voltrl.utils.errors import SetupError, suggest

_ENCODERS = ("auto", "mlp", "cnn", "impala")


@dataclass(kw_only=True)
class PolicySettings(Settings, prefix="policy."):
    """The network of each group of agents: normaliser, encoder, memory, action head, critic."""

    encoder: str = "auto"
    """mlp, cnn, impala, or the import path of your own module. `auto` gives images a CNN and all
    else an MLP, for each entry of a dict observation.
    """
    encoder_kwargs: Arguments = field(default_factory=dict)
    """Arguments for your own encoder."""
    hidden: list[int] = field(default_factory=lambda: [64, 64])
    """Widths of the MLP's layers."""
    activation: Literal["tanh", "relu", "elu", "gelu"] = "tanh"
    """The MLP's activation. The CNN uses ReLU."""
    conv: list[list[int]] = field(default_factory=lambda: [[32, 8, 4], [64, 4, 2], [64, 3, 1]])
    """The CNN's layers, each as [channels, kernel size, stride]."""
    impala_channels: list[int] = field(default_factory=lambda: [16, 32, 32])
    """Under `encoder=impala`, the width of each stage."""
    conv_features: PositiveInt = 512
    """Width of the linear layer that ends the CNN."""
    layer_norm: bool = False
    """Follow each of the encoders' linear layers with a LayerNorm."""
    batch_norm: bool = False
    """Virtual batch norm in the encoders, for an algorithm that sets it from a reference batch."""
    recurrent: Literal["none", "gru", "lstm", "lmu"] = "none"
    """The memory that follows the encoder. `lmu` holds a fixed window of the past in detail."""
    memory_size: PositiveInt = 64
    """Width of that memory."""
    memory_steps: Annotated[int, Range(at_least=1, at_most=1000)] = 80
    """The decisions in that window."""
    public_hidden: list[int] = field(default_factory=list)
    """Widths of a second MLP, over the public part of the observation. If there are any, the memory
    follows this one alone, and what comes out multiplies the encoder's features.
    """
    critic: Literal["auto", "shared", "separate", "central"] = "auto"
    """A `separate` critic has its own encoder and memory. A `central` one also sees the state, or
    else all agents' observations. `auto` shares only a CNN, unless the algorithm has a choice
    or a lone agent has a state.
    """
    initial_std: Positive | None = 1.0
    """Starting noise of Box actions, in half-widths of the bounds where there are bounds. null
    keeps that of `init_from`, and is the default there.
    """
    initial_logits: list[list[float]] = field(default_factory=list)
    """Where discrete actions start, as [option, logit] points with straight lines between. With
    [dimension, option, logit] points, each dimension of the action has its own.
    """
    normalize_vectors: bool = True
    """Standardise each number of an observation, images aside, by its running statistics."""
    normalize_pixels: bool = False
    """Standardise each pixel by its running statistics. Otherwise bytes are scaled to 0 to 1."""
    min_pixel_std: Positive = 0.04
    """The least deviation that a pixel is divided by, as a share of full brightness."""
    normalize_values: bool = True
    """Let the critic predict standardised returns."""
    normalizer_warmup_steps: NonNegativeInt = 0
    """Environment steps spent on observation statistics alone, before the first update."""
    conv_padding: bool = True
    """Pad an image's bottom and right, where the CNN's strides would leave pixels unread."""
    observation_clip: Positive = 10.0
    """A standardised number is cut to this many deviations."""
    set_hidden: list[int] = field(default_factory=list)
    """Widths of the MLP that each item of a sequence goes through; or two of the first `hidden`."""
    set_items: PositiveInt | None = None
    """Read only every n-th item of a sequence that has room for more than this many."""
    choose_from: str = "auto"
    """The Sequence whose items a Discrete action picks among: `observation`, or a Dict's key, or
    `none`. `auto` takes the only Sequence, if there are as many options as `env.max_items`.
    """
    softsign_gains: list[float] = field(default_factory=list)
    """For each gain, also show each number of a vector as softsign(gain * number / its deviation).
    [3,15] helps where an error must be brought close to 0.
    """
    compare_goals: bool = False
    """Also show how far each number of an observation's `desired_goal` is from `achieved_goal`."""

    rescale_inputs: ClassVar[bool] = True
    """Whether the normalisers follow the scale of any observation, however large or small."""

    @property
    def has_own_encoder(self) -> bool:
        return self.encoder not in _ENCODERS

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.has_own_encoder and not re.search("[.:#]", self.encoder):
            raise SetupError(
                f"policy.encoder={self.encoder} is unknown. {suggest(self.encoder, _ENCODERS)} "
                "Write your own as my_module.MyEncoder."
            )
        if self.encoder_kwargs and not self.has_own_encoder:
            raise SetupError("policy.encoder_kwargs are for your own. Name it in policy.encoder.")
        for name in ("hidden", "public_hidden", "set_hidden", "impala_channels"):
            if min(widths := getattr(self, name), default=1) < 1:
                raise SetupError(f"policy.{name}={widths} needs positive widths, as in [64,64].")
        if not all(0 < gain < math.inf for gain in self.softsign_gains):
            raise SetupError(
                f"policy.softsign_gains={self.softsign_gains} needs positive numbers, as in [3,15]."
            )
        points = self.initial_logits
        if not all(math.isfinite(number) for point in points for number in point):
            raise SetupError(f"policy.initial_logits={points} needs finite numbers, such as -10.")
        if set(map(len, points)) not in (set(), {2}, {3}) or points != sorted(points):
            raise SetupError(
                f"policy.initial_logits={points} needs [option, logit] points with rising "
                "options, as in [[0,2],[1,0]], or rising [dimension, option, logit] points."
            )
        if not self.conv or any(len(layer) != 3 or min(layer) < 1 for layer in self.conv):
            raise SetupError(
                f"policy.conv={self.conv} needs a positive [channels, kernel size, stride] "
                "for each layer, as in [[16,8,4],[32,4,2]]."
            )


@dataclass
class OffPolicyNetworkSettings(PolicySettings):
    """The network of each group of agents, with defaults under which bootstrapping is stable."""

    hidden: list[int] = field(default_factory=lambda: [128, 128])
    activation: Literal["tanh", "relu", "elu", "gelu"] = "relu"
    layer_norm: bool = True
    compare_goals: bool = True


@dataclass
class FixedScalePolicySettings(PolicySettings):
    """The settings of a stored policy whose weights were trained with inputs at fixed scales.

    Only bytes are scaled in an image, and a vector's number is divided by at least 1e-4.
    """

    rescale_inputs: ClassVar[bool] = False
