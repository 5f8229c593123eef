"""The settings that algorithms share, and their schedules."""

from dataclasses import dataclass, field, fields
from itertools import pairwise
from typing import Annotated, ClassVar, Literal

import numpy as np

from voltrl.settings.data import DataSettings, TransitionDataSettings
from voltrl.settings.envs import EnvSettings
from voltrl.settings.policy import OffPolicyNetworkSettings, PolicySettings
from voltrl.settings.ranges import Fraction, NonNegative, Positive, PositiveInt, Range, Settings
from voltrl.utils.errors import SetupError
from voltrl.utils.imports import Entries, read_entries

Schedule = Literal["constant", "linear", "auto"] | list[list[float]]
"""`linear` falls from 1 to 0 at `total_steps`, and so does `auto` if there is such a limit. A list
holds [env_steps, factor] points.
"""


def check_schedule(name: str, schedule: Schedule) -> None:
    if schedule in ("constant", "linear", "auto"):
        return
    if (
        isinstance(schedule, str)
        or not schedule
        or not all(len(point) == 2 and 0 <= point[1] < np.inf for point in schedule)
        or any(earlier[0] >= later[0] for earlier, later in pairwise(schedule))
    ):
        raise SetupError(
            f"{name}={schedule} is not a schedule. Use constant, linear, auto, or [env_steps, "
            "factor] points with rising steps and no negative factor, as in [[0,1],[1000000,0.1]]."
        )


def schedule_factor(schedule: Schedule, env_steps: int, total_steps: int | None) -> float:
    """The factor now: linear between points, and level before the first and after the last."""
    if schedule == "constant" or (schedule == "auto" and total_steps is None):
        return 1.0
    if schedule == "linear" or schedule == "auto":
        assert total_steps is not None
        return max(0.0, 1 - env_steps / total_steps)
    steps, factors = zip(*schedule, strict=True)
    return float(np.interp(env_steps, steps, factors))


def describe_new_budget(
    schedules: dict[str, Schedule], env_steps: int, before: int | None, now: int | None
) -> str:
    """What a change of `total_steps` does to the schedules of a run that has come so far."""
    linear = [name for name, schedule in schedules.items() if schedule in ("linear", "auto")]
    effect = "No schedule depends on it"
    if linear and before and now:
        was, becomes = (schedule_factor("linear", env_steps, total) for total in (before, now))
        effect = (
            f"The factor of {' and '.join(linear)} goes from {was:.2g} to {becomes:.2g}, and "
            "falls to 0 at the new end"
        )
    return f"total_steps={now} (it was {before}). {effect}."


@dataclass
class AlgoSettings(Settings, prefix="algo."):
    """What every algorithm's settings declare."""

    module: ClassVar[str]
    """Import path of the LightningModule that takes these settings."""
    data: ClassVar[str] = "voltrl.RolloutDataModule"
    """Import path of the DataModule that feeds it."""
    data_settings: ClassVar[type[DataSettings]] = DataSettings
    """Lists that DataModule's arguments, which the command line takes at its top level."""
    policy_settings: ClassVar[type[PolicySettings]] = PolicySettings
    """A subclass of those gives the networks other defaults."""
    family: ClassVar[str]
    """The name under which tuned settings for this kind of algorithm are kept."""

    @classmethod
    def env_defaults(cls, env: type[EnvSettings]) -> dict[str, int]:
        """The defaults of `env.` that it changes, by their dotted keys."""
        return {}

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


@dataclass(kw_only=True)
class GradientSettings(AlgoSettings):
    """What the algorithms that follow a loss's gradient share."""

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
        return [path for path, _ in read_entries("algo.extensions", self.extensions)]


@dataclass(kw_only=True)
class ActorCriticSettings(GradientSettings):
    """What the algorithms that learn from advantages share."""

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
    """Standardise each agent's by themselves, for agents whose rewards differ much in size."""
    min_advantage_std: Positive = 1e-8
    """Divide them by at least this, so that a batch in which nothing happened stays quiet."""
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
    data_settings: ClassVar[type[DataSettings]] = TransitionDataSettings
    policy_settings: ClassVar[type[PolicySettings]] = OffPolicyNetworkSettings

    optimizer: Literal["adam", "soap"] = "soap"
    lr: NonNegative = 3e-3
    lr_schedule: Schedule = "auto"
    max_grad_norm: Positive | None = None
    gamma: Fraction = 0.99
    """Discount per decision."""
    n_step: Annotated[int, Range(at_least=1, at_most=1000)] = 3
    """A target sums this many rewards before it bootstraps, or fewer if the episode ends."""
    tau: Annotated[float, Range(above=0, at_most=1)] = 0.02
    """The share of the way that the target network moves to the trained one. 1 copies it."""
    target_every: PositiveInt = 1
    """It does so after every so many updates."""
    reward_clip: Positive | None = None
    """The learner sees rewards cut to this size. Reported returns stay raw."""
    normalize_rewards: bool = True
    """Scale the rewards by their root mean square so far, so that their units do not matter."""

    @classmethod
    def env_defaults(cls, env: type[EnvSettings]) -> dict[str, int]:
        # With more, the first episodes last through much of the learning, and poor habits settle.
        changed = {"env.num_envs": 2} if env.num_envs == EnvSettings.num_envs else {}
        # An update is here a single gradient step.
        return changed | ({"env.pool_every": 2500} if hasattr(env, "pool_every") else {})
