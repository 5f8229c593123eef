"""Settings of collection and evaluation."""

from dataclasses import dataclass

from voltrl.settings.checks import require_range


@dataclass
class RolloutSettings:
    """How much experience one update gets, and how old it may be."""

    steps: int = 128
    """Steps of each environment per update."""
    max_lag: int = 1
    """Rollouts that workers may collect ahead, which is also their age in updates when used."""

    def __post_init__(self) -> None:
        require_range("rollout.", self, "steps", at_least=1)
        require_range("rollout.", self, "max_lag", at_least=0)


@dataclass
class EvalSettings:
    """The evaluations made during training and at its end."""

    every_steps: int = 50_000
    """Environment steps between evaluations, rounded up to whole rollouts. This is one epoch."""
    episodes: int = 10
    """Episodes per evaluation, over all ranks."""
    min_train_return: float | None = None
    """Save time by skipping evaluations while `train/return` is below this. The last is kept."""
    deterministic: bool = True
    """Take the likeliest action instead of sampling one."""
    max_episode_steps: int = 30_000
    """Cut an episode here and score it as it stands, since a greedy policy can loop for ever."""

    def __post_init__(self) -> None:
        require_range("eval.", self, "every_steps", "episodes", "max_episode_steps", at_least=1)
