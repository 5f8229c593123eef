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
class WorkerSettings:
    """When a worker is replaced, and where Ray's run."""

    timeout: float = 300.0
    """A worker that keeps the learner waiting this many seconds for a rollout counts as hung."""
    restarts: int = 3
    """How often each worker may be replaced within one command."""
    ray_address: str | None = None
    """Under `backend=ray`, a cluster's host:port, or `auto`. null starts a Ray on this machine."""

    def __post_init__(self) -> None:
        require_range("worker.", self, "timeout", at_least=2)
        require_range("worker.", self, "restarts", at_least=0)


@dataclass
class ReplaySettings:
    """The replay buffer of each group on each rank. Sizes are in sequences."""

    sequence_length: int = 16
    """The most decisions in a sequence. One also ends with its agent's episode."""
    capacity: int = 2000
    """When it is full, the oldest sequences go first."""
    warmup: int = 200
    """Learning starts once this many are stored."""
    batch_size: int = 32
    """Sequences per update."""
    ratio: float = 4.0
    """Sequences trained on for each one that is collected."""
    alpha: float = 0.8
    """A sequence is drawn in proportion to its priority to this power. 0 is uniform replay."""
    beta: float = 0.6
    """How fully the importance weights make up for that: not at all at 0, and wholly at 1."""
    min_priority: float = 0.01
    """Added to each priority, which is a mean absolute advantage in the critic's units."""
    sync_every: int = 5
    """The actors get new weights with their next rollout once this many updates have passed."""

    def __post_init__(self) -> None:
        require_range("replay.", self, "sequence_length", "capacity", "batch_size", at_least=1)
        require_range("replay.", self, "sync_every", at_least=1)
        require_range("replay.", self, "warmup", at_least=1, at_most=self.capacity)
        require_range("replay.", self, "ratio", "min_priority", above=0)
        require_range("replay.", self, "alpha", "beta", at_least=0, at_most=1)


@dataclass
class EvalSettings:
    """The evaluations made during training and at its end."""

    every_steps: int = 50_000
    """Environment steps between evaluations, rounded up to whole rollouts. This is one epoch."""
    episodes: int = 10
    """Episodes per evaluation, over all ranks."""
    confirm_episodes: int = 0
    """An evaluation plays on to this many episodes while its score is at `stop_at_score`."""
    at_start: bool = False
    """Also evaluate before any training."""
    min_train_return: float | None = None
    """Save time by skipping evaluations while `train/return` is below this. The last is kept."""
    deterministic: bool = True
    """Take the likeliest action instead of sampling one."""
    max_episode_steps: int = 30_000
    """Cut an episode here and score it as it stands, since a greedy policy can loop for ever."""

    def __post_init__(self) -> None:
        require_range("eval.", self, "every_steps", "episodes", "max_episode_steps", at_least=1)
        require_range("eval.", self, "confirm_episodes", at_least=0)
