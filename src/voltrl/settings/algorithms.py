"""Settings of each algorithm."""

from dataclasses import dataclass, fields
from typing import ClassVar, Literal

from voltrl.settings.checks import require_range
from voltrl.settings.schedules import Schedule, check_schedule


@dataclass
class AlgoSettings:
    """What every algorithm's settings declare."""

    module: ClassVar[str]
    """Import path of the LightningModule that takes these settings."""
    data: ClassVar[str]
    """Import path of the DataModule that feeds it."""
    family: ClassVar[str]
    """The name under which tuned settings for this kind of algorithm are kept."""

    def schedules(self) -> dict[str, Schedule]:
        names = (field.name for field in fields(self) if field.name.endswith("_schedule"))
        return {f"algo.{name}": getattr(self, name) for name in names}

    def __post_init__(self) -> None:
        for name, schedule in self.schedules().items():
            check_schedule(name, schedule)


@dataclass
class GradientSettings(AlgoSettings):
    """What the algorithms that follow a loss's gradient share."""

    lr: float = 3e-4
    """Adam's learning rate."""
    lr_schedule: Schedule = "constant"
    """Factor on `lr`: constant, linear (to 0 at `total_steps`), or [[env_steps, factor], ...]."""
    max_grad_norm: float | None = 0.5
    """Longer gradients are scaled down to this length."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("algo.", self, "lr", at_least=0)
        require_range("algo.", self, "max_grad_norm", above=0)


@dataclass
class ActorCriticSettings(GradientSettings):
    """What the algorithms that learn from advantages share."""

    gamma: float = 0.99
    """Discount per decision."""
    advantage: Literal["gae", "vtrace"] = "gae"
    """`vtrace` also corrects the value targets for the samples' age."""
    gae_lambda: float = 0.95
    """Decay of the advantage's trace, under either estimator."""
    center_across_envs: bool = False
    """Take from each advantage the mean, over the environments, of that agent's at that step. Where
    episodes go in step, this removes what the critic has not yet learned about the time left.
    """
    normalize_advantages: bool = True
    """Standardise the advantages of each batch of experience."""
    advantages_per_agent: bool = False
    """Standardise each agent's by themselves, for agents whose rewards differ much in size."""
    min_advantage_std: float = 1e-8
    """Divide them by at least this, so that a batch in which nothing happened stays quiet."""
    clip: float = 0.2
    """How far from 1 an action's probability ratio may move before there is no more to gain."""
    clip_schedule: Schedule = "constant"
    """Factor on `clip`."""
    value_weight: float = 0.5
    """Weight of the value loss, which is half the squared error."""
    huber_delta: float | None = None
    """Past this size, an error adds to the value loss in proportion and not by its square."""
    entropy_weight: float = 0.0
    """Weight of the entropy bonus."""
    entropy_schedule: Schedule = "constant"
    """Factor on `entropy_weight`."""
    reward_clip: float | None = None
    """The learner sees rewards cut to this size. Reported returns stay raw."""
    reward_scale: float = 1.0
    """The learner sees rewards multiplied by this, after any clipping."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("algo.", self, "gamma", "gae_lambda", at_least=0, at_most=1)
        require_range("algo.", self, "value_weight", "entropy_weight", at_least=0)
        require_range("algo.", self, "clip", "huber_delta", above=0)
        require_range("algo.", self, "reward_clip", "reward_scale", "min_advantage_std", above=0)


@dataclass
class APPOSettings(ActorCriticSettings):
    """Proximal policy optimisation, on samples that may be a few updates old."""

    module = "voltrl.APPO"
    data = "voltrl.RolloutDataModule"
    family = "ppo"

    epochs: int = 4
    """Passes over each rollout."""
    minibatch_size: int = 256
    """Decisions per gradient step on each rank. With memory, a step takes whole chunks."""
    chunk_length: int = 16
    """Decisions in a row that a recurrent policy's gradient reaches back through."""
    max_importance_weight: float = 2.0
    """Cap on the weight that makes up for a sample's age under `gae`. V-trace's cap is 1."""
    value_clip: float | None = None
    """How far a value may move in one update, in the units that the critic predicts."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("algo.", self, "epochs", "minibatch_size", "chunk_length", at_least=1)
        require_range("algo.", self, "max_importance_weight", at_least=1)
        require_range("algo.", self, "value_clip", above=0)


@dataclass
class MAPPOSettings(APPOSettings):
    """APPO's settings with the defaults of MAPPO's authors, but for fewer and smaller steps."""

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


@dataclass
class A2CSettings(ActorCriticSettings):
    """Advantage actor-critic: one gradient step on each rollout."""

    module = "voltrl.A2C"
    data = "voltrl.RolloutDataModule"
    family = "a2c"

    lr: float = 1e-3
    entropy_weight: float = 0.01


@dataclass
class A2CPERSettings(A2CSettings):
    """A2C on sequences that are drawn from a prioritized replay buffer."""

    module = "voltrl.A2CPER"
    data = "voltrl.ReplayDataModule"
    family = "a2c_per"

    advantage: Literal["gae", "vtrace"] = "vtrace"


@dataclass
class BCSettings(GradientSettings):
    """Behaviour cloning: make a teacher's actions likely."""

    module = "voltrl.BC"
    data = "voltrl.DemonstrationDataModule"
    family = "bc"

    lr: float = 1e-3
    max_grad_norm: float | None = 5.0
    minibatch_size: int = 256
    """Decisions per gradient step on each rank. With memory, a step takes whole chunks."""
    chunk_length: int = 16
    """Decisions in a row that a recurrent policy's gradient reaches back through."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("algo.", self, "minibatch_size", "chunk_length", at_least=1)
