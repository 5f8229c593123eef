"""The settings that algorithms share, and their schedules."""

from dataclasses import dataclass, field, fields
from typing import Annotated, Any, ClassVar, Literal

from voltrl.settings.data import DatasetSettings, DataSettings, TransitionDataSettings
from voltrl.settings.envs import EnvSettings
from voltrl.settings.policy import OffPolicyNetworkSettings, PolicySettings
from voltrl.settings.ranges import (
    Fraction,
    NonNegative,
    NonNegativeInt,
    Positive,
    PositiveInt,
    Range,
    Settings,
)
from voltrl.utils.imports import Entries, entry_paths
from voltrl.utils.schedules import Schedule, check_schedule

_DISCOUNTS = [0.9, 0.95, 0.98, 0.99, 0.995, 0.999]


@dataclass
class AlgoSettings(Settings, prefix="algo."):
    """What every algorithm's settings declare."""

    module: ClassVar[str]
    """Import path of the LightningModule that takes these settings."""
    data: ClassVar[str] = "voltrl.RolloutDataModule"
    """Import path of the DataModule that feeds it."""
    data_settings: ClassVar[type] = DataSettings
    """Lists that DataModule's arguments, which the command line takes at its top level."""
    policy_settings: ClassVar[type[PolicySettings]] = PolicySettings
    """The class of the `policy.` settings. A subclass gives the networks other defaults."""
    family: ClassVar[str]
    """The name under which tuned settings for this kind of algorithm are kept."""
    search_space: ClassVar[dict[str, list[Any]]] = {}
    """The values that `voltrl tune` tries for each setting, in their order."""

    @classmethod
    def env_defaults(cls, env: type[EnvSettings]) -> dict[str, int]:
        """The defaults that it changes for this kind of environment, by their dotted keys."""
        return {}

    @classmethod
    def with_dataset(cls) -> type["AlgoSettings"]:
        """The class to use in this one's place when `dataset` is given."""
        return cls

    def schedules(self) -> dict[str, Schedule]:
        names = (each.name for each in fields(self) if each.name.endswith("_schedule"))
        return {f"algo.{name}": getattr(self, name) for name in names}

    def user_code(self) -> list[str]:
        """What these settings import."""
        return []

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, schedule in self.schedules().items():
            check_schedule(name, schedule)


class FromDataset:
    """The first base of the settings of an algorithm that learns from a data set alone."""

    data: ClassVar[str] = "voltrl.DatasetDataModule"
    data_settings: ClassVar[type] = DatasetSettings
    policy_settings: ClassVar[type[PolicySettings]] = OffPolicyNetworkSettings

    @classmethod
    def env_defaults(cls, env: type[EnvSettings]) -> dict[str, Any]:
        # Choosing a checkpoint by its evaluation would be a hidden use of the environment.
        return {"total_steps": None, "total_updates": 10_000, "checkpoint.keep_best": 0}


@dataclass(kw_only=True)
class GradientSettings(AlgoSettings):
    """What the algorithms that follow a loss's gradient share."""

    search_space: ClassVar = {"algo.lr": [1e-4, 3e-4, 1e-3, 2e-3, 4e-3, 8e-3]}

    lr: NonNegative = 3e-4
    """The optimiser's learning rate."""
    lr_schedule: Schedule = "constant"
    """Factor on `lr`: constant, linear (to 0 at `total_steps`), auto (linear if that is set), or
    [[env_steps, factor], ...].
    """
    max_grad_norm: Positive | None = 0.5
    """Longer gradients are scaled down to this length."""
    extensions: Entries = field(default_factory=list)
    """Extra losses and rewards. Each is an import path, or {path: IMPORT_PATH, ARGUMENT: VALUE}."""
    optimizer: Literal["adam", "soap"] = "adam"
    """SOAP is Adam along each layer's own axes. A step costs more, and gains much more."""
    max_precondition_dim: PositiveInt = 400
    """SOAP treats a layer's inputs as Adam does if they are more than this, and its outputs too."""

    def user_code(self) -> list[str]:
        return entry_paths("algo.extensions", self.extensions)


@dataclass(kw_only=True)
class ActorCriticSettings(GradientSettings):
    """What the algorithms that learn from advantages share."""

    search_space: ClassVar = GradientSettings.search_space | {
        "algo.gamma": _DISCOUNTS,
        "algo.gae_lambda": [0.7, 0.8, 0.9, 0.95, 1.0],
        "algo.entropy_weight": [0.0, 0.001, 0.005, 0.02, 0.05],
        "rollout.steps": [8, 16, 32, 64, 128, 256],
    }

    gamma: Fraction = 0.99
    """Discount per decision."""
    advantage: Literal["gae", "vtrace"] = "gae"
    """`vtrace` also corrects the value targets for the samples' age."""
    gae_lambda: Fraction = 0.95
    """Decay of the advantage's trace, under either estimator."""
    center_across_envs: bool = False
    """Take from each advantage the mean, over the environments, of that agent's at that step. Where
    episodes go in step, this removes what the critic has not yet learned about the time left.
    """
    normalize_advantages: bool = True
    """Standardise the advantages of each batch of experience."""
    advantages_per_agent: bool = False
    """Standardise each agent's advantages separately, for rewards that differ much in size."""
    min_advantage_std: Positive = 1e-8
    """Divide advantages by at least this, so that a batch without events is not magnified."""
    clip: Positive = 0.2
    """How far from 1 an action's probability ratio may move before there is no more to gain."""
    clip_schedule: Schedule = "constant"
    """Factor on `clip`."""
    value_weight: NonNegative = 0.5
    """Weight of the value loss, which is half the squared error."""
    huber_delta: Positive | None = None
    """Past this size, an error adds to the value loss in proportion and not by its square."""
    entropy_weight: NonNegative = 0.0
    """Weight of the entropy bonus."""
    entropy_schedule: Schedule = "constant"
    """Factor on `entropy_weight`."""
    reward_clip: Positive | None = None
    """The learner sees rewards cut to this size. Reported returns stay raw."""
    reward_scale: Positive = 1.0
    """The learner sees rewards multiplied by this, after any clipping."""
    min_relative_advantage_std: NonNegative = 0.0
    """Divide advantages by at least this share of the deviation of all returns so far. Once a task
    is mastered, they are only the critic's errors, and at full size they would undo the policy.
    """
    critic_lr_factor: Positive = 1.0
    """A critic that shares no layer with its actor learns at this many times `lr`."""


@dataclass(kw_only=True)
class OffPolicySettings(GradientSettings):
    """What the algorithms that learn action values from a buffer of transitions share."""

    data = "voltrl.TransitionDataModule"
    data_settings: ClassVar[type] = TransitionDataSettings
    policy_settings: ClassVar[type[PolicySettings]] = OffPolicyNetworkSettings
    search_space: ClassVar = GradientSettings.search_space | {
        "algo.gamma": ["auto" if x == 0.99 else x for x in _DISCOUNTS],
        "algo.n_step": [1, 2, 3, 5, 10],
        "algo.tau": [0.005, 0.02, 0.05, 0.2],
        "replay.updates_per_step": [0.125, 0.25, 0.5, 1.0],
    }

    optimizer: Literal["adam", "soap"] = "soap"
    lr: NonNegative = 3e-3
    lr_schedule: Schedule = "auto"
    max_grad_norm: Positive | None = None
    gamma: Fraction | Literal["auto"] = "auto"
    """Discount per decision. `auto` is 0.99, or under hindsight down to 0.95 in short episodes."""
    n_step: Annotated[int, Range(at_least=1, at_most=1000)] = 3
    """A target sums this many rewards before it bootstraps, or fewer if the episode ends."""
    chunk_length: Annotated[int, Range(at_least=1, at_most=1000)] = 8
    """With memory, the decisions in a row that are learned from. A batch is made of such chunks."""
    burn_in: Annotated[int, Range(at_least=0, at_most=1000)] = 8
    """With memory, the decisions before a chunk that are replayed only to fill the memory."""
    tau: Annotated[float, Range(above=0, at_most=1)] = 0.02
    """The share of the way that the target network moves to the trained one. 1 copies it."""
    target_every: PositiveInt = 1
    """Updates between two moves of the target network."""
    reward_clip: Positive | None = None
    """The learner sees rewards cut to this size. Reported returns stay raw."""
    normalize_rewards: bool = True
    """Scale the rewards by their root mean square so far, so that their units do not matter."""
    anchor_updates: NonNegativeInt = 0
    """Under `init_from`, the updates over which a pull towards that policy fades out. It is 5,000
    by default if the policy brings no critic.
    """

    @classmethod
    def env_defaults(cls, env: type[EnvSettings]) -> dict[str, int]:
        # With more environments, the first episodes would last through much of the learning.
        changed = {"env.num_envs": 2} if env.num_envs == EnvSettings.num_envs else {}
        # An update is here a single gradient step.
        return changed | ({"env.pool_every": 2500} if hasattr(env, "pool_every") else {})
