"""What a brief look at a player has shown. This imports no torch, so that a report stays small."""

from dataclasses import dataclass, field, fields
from typing import Any


@dataclass(frozen=True)
class Survey:
    """A figure is None where the play was too short to give it, or where it has no meaning."""

    steps: int = 0
    episodes: int = 0
    score_name: str = "return"
    score: float | None = None
    score_std: float | None = None
    best_score: float | None = None
    best_share: float | None = None
    """The share of the episodes that had the best score."""
    length: float | None = None
    gamma: float | None = None
    discounted: float | None = None
    """The mean of the first agent's return under that discount, which is the run's."""
    discounted_std: float | None = None
    least_reward: float | None = None
    most_reward: float | None = None
    delay: float | None = None
    """The median count of decisions that lead up to a large reward, or else to a termination."""
    at_bounds: float | None = None
    """The share of a Box action's numbers that were at a bound."""
    even_entropy: float | None = None
    """The entropy of an even choice among the allowed options."""
    action_numbers: int = 0
    """How many of an action's numbers are continuous."""
    is_frozen: bool = False
    """Whether no observation differed from the one before it in its episode."""
    constants: dict[str, float] = field(default_factory=dict)
    """The entries of small observed vectors that had only one value, with that value."""
    has_curriculum: bool = False
    """Whether the program had changed the environment in the course of the run."""
    has_rival: bool = False
    is_opposed: bool = False
    """Whether the player had both sides of a game in which one's gain is the other's loss."""

    def __post_init__(self) -> None:
        kinds: dict[object, Any] = {float | None: int | float | None, dict[str, float]: dict}
        for each in fields(self):
            if not isinstance(getattr(self, each.name), kinds.get(each.type, each.type)):
                raise TypeError(each.name)
