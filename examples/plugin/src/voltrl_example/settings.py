"""Every voltrl command imports this, so it names the classes that need torch by their paths."""

from dataclasses import dataclass
from typing import Annotated

from voltrl.settings import EnvSettings, GradientSettings, Range


@dataclass
class ReinforceSettings(GradientSettings):
    """REINFORCE: the policy gradient on whole returns, with no critic."""

    module = "voltrl_example.reinforce.Reinforce"
    family = "reinforce"

    gamma: Annotated[float, Range(at_least=0, at_most=1)] = 0.99
    """Discount per decision."""
    minibatch_size: Annotated[int, Range(at_least=1)] = 512
    """Decisions per gradient step."""


@dataclass
class GridworldSettings(EnvSettings):
    """Walk from a random cell to the middle of a square grid."""

    adapter = "voltrl_example.gridworld.Gridworld"
    family = "gridworld"

    max_episode_steps: int | None = 50
    size: Annotated[int, Range(at_least=2, at_most=1000)] = 7
    """Cells along each side."""
