"""Settings of APPO and MAPPO."""

from dataclasses import dataclass
from typing import Annotated

from voltrl.settings.algorithms import ActorCriticSettings
from voltrl.settings.ranges import Positive, PositiveInt, Range


@dataclass
class APPOSettings(ActorCriticSettings):
    """PPO with acting and learning overlapped, so that samples may be a few updates old."""

    module = "voltrl.APPO"
    family = "ppo"

    epochs: PositiveInt = 4
    """Passes over each rollout."""
    minibatch_size: PositiveInt = 256
    """Decisions per gradient step on each rank. With memory, a step takes whole chunks."""
    chunk_length: PositiveInt = 16
    """Decisions in a row that a recurrent policy's gradient reaches back through."""
    max_importance_weight: Annotated[float, Range(at_least=1)] = 2.0
    """Cap on the weight that makes up for a sample's age under `gae`. V-trace's cap is 1."""
    value_clip: Positive | None = None
    """How far a value may move in one update, in the units that the critic predicts."""


@dataclass
class MAPPOSettings(APPOSettings):
    """PPO with one actor per group of like agents, and a critic that sees them all.

    The defaults are those of MAPPO's authors, but for fewer and smaller steps.
    """

    module = "voltrl.MAPPO"
    family = "mappo"

    lr: float = 5e-4
    epochs: int = 5
    minibatch_size: int = 512
    chunk_length: int = 10
    value_weight: float = 1.0
    value_clip: float | None = 0.2
    huber_delta: float | None = 10.0
    entropy_weight: float = 0.01
    max_grad_norm: float | None = 10.0
    """Longer gradients are scaled down to this length, for each actor and critic by itself."""
