"""Settings of APPO and MAPPO."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from voltrl.settings.algorithms import ActorCriticSettings
from voltrl.settings.envs import EnvSettings
from voltrl.settings.ranges import NonNegative, Positive, PositiveInt, Range
from voltrl.utils.schedules import Schedule


@dataclass(kw_only=True)
class APPOSettings(ActorCriticSettings):
    """PPO with acting and learning overlapped, so that samples may be a few updates old."""

    module = "voltrl.APPO"
    family = "ppo"
    search_space: ClassVar = ActorCriticSettings.search_space | {"algo.epochs": [2, 4, 8, 16]}

    optimizer: Literal["adam", "soap"] = "soap"
    lr: NonNegative = 4e-3
    lr_schedule: Schedule = "auto"
    critic_lr_factor: Positive = 3.0
    min_relative_advantage_std: NonNegative = 0.35
    gamma: float = 0.995
    gae_lambda: float = 0.9
    entropy_weight: NonNegative | Literal["auto"] = "auto"  # type: ignore[assignment]
    """Weight of the entropy bonus. `auto` is 0.005, over the count of a Box action's numbers."""
    epochs: PositiveInt = 4
    """Passes over each rollout."""
    minibatch_size: PositiveInt | Literal["auto"] = 256
    """Decisions per gradient step on each rank. With memory, a step takes whole chunks. `auto` is a
    sixteenth of the rollout, but no less than the default.
    """
    chunk_length: PositiveInt = 16
    """Decisions in a row that a recurrent policy's gradient reaches back through."""
    max_importance_weight: Annotated[float, Range(at_least=1)] = 2.0
    """Cap on the weight that makes up for a sample's age under `gae`. V-trace's cap is 1."""
    value_clip: Positive | None = None
    """How far a value may move in one update, in the units that the critic predicts."""
    noise_correlation: Annotated[float, Range(at_least=0, at_most=0.99)] = 0.8
    """The correlation of a Box action's noise between decisions, in the first rollout. Noise that
    lasts explores further, but it biases the gradient.
    """
    correlated_rollouts: PositiveInt = 30
    """The rollouts over which `noise_correlation` falls to 0."""
    bounds_weight: NonNegative = 1.0
    """The weight of the loss that holds a Box action's mean in bounds, and options' chances off 0.
    Beyond those limits every sample is the same action, so no reward could bring the policy back.
    """
    sil_weight: NonNegative = 0.0
    """The weight of self-imitation, which replays decisions that beat the critic's estimate.
    It makes the most of rare successes, but it also imitates luck. 0 turns it off.
    """
    sil_capacity: PositiveInt = 8192
    """The decisions that self-imitation keeps for each group of agents."""
    sil_batch_size: PositiveInt = 64
    """The decisions that self-imitation adds to each gradient step."""
    sil_min_return: float | None = None
    """Self-imitation keeps decisions whose discounted return beats this, or else their value."""


@dataclass(kw_only=True)
class MAPPOSettings(APPOSettings):
    """PPO with one actor per group of like agents, and a critic that sees them all.

    The defaults are those of MAPPO's authors, but for fewer and smaller steps.
    """

    module = "voltrl.MAPPO"
    family = "mappo"

    optimizer: Literal["adam", "soap"] = "adam"
    lr: float = 5e-4
    lr_schedule: Schedule = "constant"
    critic_lr_factor: float = 1.0
    min_relative_advantage_std: float = 0.0
    noise_correlation: float = 0.0
    bounds_weight: float = 0.0
    gamma: float = 0.99
    gae_lambda: float = 0.95
    epochs: int = 5
    minibatch_size: int | Literal["auto"] = 512
    chunk_length: int = 10
    value_weight: float = 1.0
    value_clip: float | None = 0.2
    huber_delta: float | None = 10.0
    entropy_weight: float | Literal["auto"] = 0.01
    max_grad_norm: float | None = 10.0
    """Longer gradients are scaled down to this length, for each actor and critic by itself."""

    @classmethod
    def env_defaults(cls, env: type[EnvSettings]) -> dict[str, int]:
        # In a batched simulator, rollouts of the usual length would leave few updates.
        return {"rollout.steps": 16} if env.num_envs >= 128 else {}
