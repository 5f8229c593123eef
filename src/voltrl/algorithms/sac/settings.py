"""Settings of SAC."""

from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal

from voltrl.settings import (
    OffPolicySettings,
    Range,
    SetupError,
    TransitionDataSettings,
    TransitionSettings,
)
from voltrl.settings.policy import OffPolicyNetworkSettings
from voltrl.settings.ranges import Fraction, NonNegative, Positive, PositiveInt

CriticForm = Literal["mlp", "crossq", "simba"]


@dataclass
class SACReplaySettings(TransitionSettings):
    """The buffer of each group on each rank. Sizes are in transitions, one for each decision."""

    recency: float = 1.0


@dataclass
class SACDataSettings(TransitionDataSettings):
    replay: SACReplaySettings = field(default_factory=SACReplaySettings)


@dataclass
class SACNetworkSettings(OffPolicyNetworkSettings):
    """The network of each group of agents. It is smooth, since the actor follows its slope."""

    activation: Literal["tanh", "relu", "elu", "gelu"] = "gelu"


@dataclass
class SACSettings(OffPolicySettings):
    """Soft actor-critic: twin critics and a learned temperature, for bounded continuous actions."""

    module = "voltrl.SAC"
    data_settings = SACDataSettings
    policy_settings = SACNetworkSettings
    family = "sac"
    search_space: ClassVar = OffPolicySettings.search_space | {
        "algo.target_entropy": [-2.0, -1.0, -0.5, 0.0]
    }

    n_step: int = 2
    correct_returns: bool = True
    """Add the entropy bonus to each of a target's later rewards, as the soft return has it."""
    critic_form: CriticForm = "mlp"
    """`mlp` is made as the actor is. `crossq` has batch norm and no target network, and `simba` has
    a residual block for each width.
    """
    critic_hidden: list[int] = field(default_factory=list)
    """The widths of each critic's layers. If empty, those of `policy.hidden`."""
    pessimism: Fraction | None = None
    """A value is the mean of the two critics' at 0, and the lower of the two at 1. null is 0 until
    an episode has terminated and 1 from then on, since optimism then leads to falls. Under
    hindsight, null is 1.
    """
    dynamics_weight: NonNegative = 0.1
    """The weight of a second loss, in which the critics predict how the observation changes."""
    squash_mean: bool = True
    """False lets the last layer give the greedy action itself, as other algorithms' actors do.
    It is the default when `init_from` names one of those.
    """
    actor_every: PositiveInt = 2
    """The actor and the temperature learn in one of so many updates."""
    initial_temperature: Positive | None = 0.1
    """The first weight of the entropy, in the units of the scaled rewards. null keeps that of
    `init_from`, and is the default there.
    """
    temperature_lr: NonNegative = 0.01
    """The learning rate of the temperature's logarithm. 0 keeps the temperature fixed."""
    target_entropy: Annotated[float, Range(at_most=0.68)] = -1.0
    """The entropy to keep for each number of the action, with its bounds at -1 and 1. Uniform noise
    has 0.69.
    """
    noise_correlation: Annotated[float, Range(at_least=0, at_most=0.99)] | Literal["auto"] = "auto"
    """The correlation of the exploring noise between decisions. Lasting noise finds rare rewards,
    but it spoils a gait. So `auto` is 0.8 after a rollout whose rewards were all equal, or else 0.
    """
    correlated_updates: PositiveInt = 5000
    """The updates over which `noise_correlation` falls to 0."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.critic_hidden, default=1) < 1:
            raise SetupError(
                f"algo.critic_hidden={self.critic_hidden} needs positive widths, as in [256,256]."
            )
