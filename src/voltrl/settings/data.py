"""Settings of collection and evaluation."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from voltrl.settings.ranges import Fraction, NonNegativeInt, Positive, PositiveInt, Range, Settings
from voltrl.utils.errors import SetupError


@dataclass
class RolloutSettings(Settings, prefix="rollout."):
    """How much experience one update gets, and how old it may be."""

    steps: PositiveInt = 128
    """Steps of each environment per update."""
    max_lag: NonNegativeInt = 1
    """Rollouts that workers may collect ahead. With one update for each, it is also their age."""


@dataclass
class WorkerSettings(Settings, prefix="worker."):
    """What a worker does, when it is replaced, and where Ray's workers run."""

    timeout: Annotated[float, Range(at_least=2)] = 300.0
    """A worker that keeps the learner waiting this many seconds for a rollout counts as hung."""
    restarts: NonNegativeInt = 3
    """How often each worker may be replaced within one command."""
    ray_address: str | None = None
    """Under `backend=ray`, a cluster's host:port, or `auto`. null starts a Ray on this machine."""
    inference: Literal["auto", "worker", "learner"] = "auto"
    """Who runs the policy. With `learner`, workers only step, and one pass acts for many of them.
    `auto` chooses that for a large network on a GPU.
    """


@dataclass
class ReplaySettings(Settings, prefix="replay."):
    """The replay buffer of each group on each rank. Sizes are in sequences."""

    sequence_length: PositiveInt = 16
    """The most decisions in a sequence. One also ends with its agent's episode."""
    capacity: PositiveInt = 2000
    """The most sequences in the buffer. When it is full, the oldest go first."""
    warmup: int = 200
    """Learning starts once this many are stored."""
    batch_size: PositiveInt = 32
    """Sequences per update."""
    ratio: Positive = 4.0
    """Sequences trained on for each one that is collected."""
    alpha: Fraction = 0.8
    """A sequence is drawn in proportion to its priority to this power. 0 is uniform replay."""
    beta: Fraction = 1.0
    """How fully importance weights undo the priorities' bias: not at all at 0, and wholly at 1."""
    min_priority: Positive = 0.01
    """Added to each priority, which is a mean absolute advantage in the critic's units."""
    sync_every: PositiveInt = 5
    """The actors get new weights with their next rollout once this many updates have passed."""
    buffer: str = "voltrl.SequenceBuffer"
    """The import path of a `ReplayBuffer`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        Range(at_least=1, at_most=self.capacity).require("replay.warmup", self.warmup)


@dataclass
class TransitionSettings(Settings, prefix="replay."):
    """The buffer of each group on each rank. Sizes are in transitions, one for each decision."""

    capacity: PositiveInt = 1_000_000
    """The most transitions in the buffer, which takes memory as it fills. The oldest go first."""
    warmup: int = 2500
    """Learning starts once this many are stored."""
    batch_size: PositiveInt = 128
    """Transitions per update."""
    updates_per_step: Positive = 0.25
    """Gradient steps for each environment step, however many environments step together."""
    alpha: Fraction = 0.0
    """A transition is drawn in proportion to its priority to this power. 0 is uniform replay."""
    beta: Fraction = 1.0
    """How fully importance weights undo the priorities' bias: not at all at 0, and wholly at 1."""
    min_priority: Positive = 1e-3
    """Added to each priority, which is an absolute TD error in the critic's units."""
    recency: Annotated[float, Range(at_least=0, at_most=4)] = 0.0
    """The n-th oldest transition's chance is multiplied by n to this power. No weight undoes it."""
    memmap_dir: str | None = None
    """A folder in which to keep the buffer on disk, and not in memory. Nothing is left there."""
    buffer: str = "voltrl.TransitionBuffer"
    """The import path of a `TransitionBuffer`."""
    dataset_share: Annotated[float, Range(above=0, at_most=0.95)] = 0.5
    """The share of each batch that comes from `dataset`."""
    hindsight: Fraction | Literal["auto"] = "auto"
    """The share of each batch that gets a goal which was reached later. `auto` is 0.8 where
    observations have `achieved_goal` and `desired_goal`, and rewards can be computed for them.
    """
    compute_reward: str | None = None
    """For an environment without that method, a function of (achieved_goal, desired_goal, info)."""
    compute_terminated: str | None = None
    """Likewise. Without one, a goal ends an episode once the best rewards have always done so."""

    def __post_init__(self) -> None:
        super().__post_init__()
        # The last observations before time limits take up room too, at worst half of it.
        if not 1 <= self.warmup <= self.capacity // 2:
            raise SetupError(
                f"replay.warmup={self.warmup} must be between 1 and half of "
                f"replay.capacity={self.capacity}. Change one of them."
            )


@dataclass
class ShortRolloutSettings(RolloutSettings):
    """How often acting and learning take turns, and how far workers may run ahead."""

    steps: PositiveInt = 32
    """Steps of each environment between two rounds of updates."""


@dataclass
class EvalSettings(Settings, prefix="eval."):
    """The evaluations made during training and at its end."""

    every_steps: PositiveInt | Literal["auto"] = "auto"
    """Environment steps between evaluations, rounded up to whole rollouts. This is one epoch.
    `auto` is 50,000, and on a GPU or in a single instance at least 4,000 of each environment.
    """
    episodes: PositiveInt = 10
    """Episodes per evaluation, over all ranks."""
    confirm_episodes: NonNegativeInt | Literal["auto"] = "auto"
    """New episodes whose mean must pass `stop_at_score` by more than luck would explain. Half as
    many more then give the run's score. `auto` is 120, or `eval.episodes` if that is more.
    """
    at_start: bool = False
    """Also evaluate before any training."""
    beside_training: bool | Literal["auto"] = "auto"
    """Evaluate in processes of their own while training goes on. `auto` does if there are fewer
    workers than cores, and no callback of yours waits for evaluations.
    """
    min_train_return: float | None = None
    """Save time by skipping evaluations while `train/return` is below this. The last is kept."""
    deterministic: bool | Literal["auto"] = "auto"
    """Take the likeliest action instead of sampling one. `auto` does, except against a stored
    policy in a game without a fixed list of episodes, where both sides sample.
    """
    max_episode_steps: PositiveInt = 30_000
    """Cut an episode here and score it as it stands, since a greedy policy can loop for ever."""
    surveys: bool = True
    """Briefly watch random play, and then the trained policy, as evidence for a diagnosis."""


@dataclass
class DataSettings:
    """The arguments that every DataModule takes, besides `env` and `seed`."""

    workers: int | Literal["auto"] = "auto"
    """Collector processes per rank. 0 collects in the learner's process."""
    backend: Literal["process", "ray"] = "process"
    """Where workers run: process or ray."""
    rollout: RolloutSettings = field(default_factory=RolloutSettings)
    eval: EvalSettings = field(default_factory=EvalSettings)
    worker: WorkerSettings = field(default_factory=WorkerSettings)


@dataclass
class ReplayDataSettings(DataSettings):
    """The arguments of `ReplayDataModule`."""

    replay: ReplaySettings = field(default_factory=ReplaySettings)


@dataclass
class TransitionDataSettings(DataSettings):
    """The arguments of `TransitionDataModule`."""

    rollout: ShortRolloutSettings = field(default_factory=ShortRolloutSettings)
    replay: TransitionSettings = field(default_factory=TransitionSettings)
    dataset: str | None = None
    """Recorded data to mix into every batch: a Minari id or folder, or an .npz or .h5 file."""


@dataclass
class DatasetReplaySettings(Settings, prefix="replay."):
    """How a data set is kept and drawn."""

    batch_size: PositiveInt = 256
    """Transitions per update on each rank."""
    memmap_dir: str | None = None
    """A folder in which to keep the data on disk. By default large ones go to the cache folder."""


@dataclass
class DatasetSettings:
    """The arguments of `DatasetDataModule`."""

    dataset: str | None = None
    """The recorded data: a Minari id or folder, or an .npz or .h5 file."""
    workers: int | Literal["auto"] = "auto"
    """Nothing is collected, so there are none."""
    replay: DatasetReplaySettings = field(default_factory=DatasetReplaySettings)
    eval: EvalSettings = field(default_factory=EvalSettings)
