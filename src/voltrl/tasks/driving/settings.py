"""Settings of driving."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

from voltrl.settings.envs import EnvSettings
from voltrl.settings.ranges import Fraction, NonNegative, NonNegativeInt, PositiveInt
from voltrl.tasks.driving.folders import scenes_digest
from voltrl.utils.errors import SetupError
from voltrl.utils.references import absolute

Observation = Literal["compact", "tracked", "full", "sets", "summary"]


@dataclass(kw_only=True)
class DrivingSettings(EnvSettings):
    """Many vehicles, each driving to its own goal under Nocturne's rules."""

    adapter = "voltrl.tasks.driving.DrivingEnv"
    family = "driving"
    extra = "driving"
    space_settings = ("observation", "turn_head")

    scenes: str | None = None
    """A Nocturne or GPUDrive scene file, or a folder of them; null generates scenes."""
    eval_scenes: str | None = None
    """The file or folder to evaluate on; null holds out about a tenth of `scenes`."""
    generated_share: Fraction = 0.0
    """The share of training's scenes that are generated although `scenes` is given."""
    episodes_per_scene: PositiveInt = 8
    """Training plays this many episodes for each scene that it reads or makes, which is slow."""
    max_vehicles: PositiveInt = 20
    """At most this many are controlled, drawn anew for each episode. The rest replay their log."""
    observation: Observation = "compact"
    """`tracked` also remembers vehicles that have left the view cone. `full` is Nocturne's, of
    13,470 numbers, and `sets` is the same, split up for the set encoder. `summary` has the features
    of `tracked`, worked out from `full` alone.
    """
    turn_head: bool = True
    """The policy turns the head. Otherwise it looks ahead, or under `tracked` sweeps round."""
    remove_at_goal: bool = True
    """A vehicle leaves the scene when it reaches its goal."""
    remove_on_collision: bool = True
    """A vehicle leaves the scene when it hits another or a road edge."""
    collision_penalty: NonNegative = 0.0
    """Taken from the reward of each step that ends in a collision. A goal pays 8."""
    shaping: Literal["bonus", "penalty", "none"] = "bonus"
    """Pay for being close to the goal's place, speed and heading; charge for being far; or not."""
    team_reward: bool = False
    """Pay each vehicle in the scene the sum of all their rewards."""
    baseline: bool = False
    """Also report what doing nothing achieves. Evaluation sets this for itself."""
    scene_pool: NonNegativeInt = 0
    """Draw each episode from this many of the latest scenes. With 0, a scene's come in a row."""
    log_reward: NonNegative = 0.0
    """Paid for each step at the logged position, and half of it at 2 m from there."""
    mirror: bool = False
    """Play half of training's episodes with left and right swapped."""
    stagger: bool = False
    """In training, start each controlled vehicle between 1 s earlier and 2 s later in its log."""
    eval_vehicles: PositiveInt | None = None
    """Evaluation's `max_vehicles`; null takes training's."""
    hold_out: bool = True
    """Keep evaluation's scenes out of training. Otherwise a null `eval_scenes` takes `scenes`."""
    max_eval_scenes: PositiveInt = 500
    """Evaluation has at most this many scenes from files, since it reads them all to count them."""
    checked_mb: NonNegativeInt = 256
    """How much of `scenes`, unpacked, is read before training to find a damaged file."""
    evaluating: bool = False
    """Go through `scenes` in order. Evaluation sets this for itself."""
    trained_on: str | None = None
    """Training's `scenes`, whose held-out part is to be played. Evaluation sets this for itself."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.id:
            raise SetupError(
                f"env={self.family} has no id. To choose scenes, set env.scenes={self.id}."
            )
        self.scenes, self.eval_scenes = absolute(self.scenes), absolute(self.eval_scenes)

    def for_eval(self) -> Self:
        scenes, trained_on = self.eval_scenes or self.scenes, self.trained_on
        if self.eval_scenes or not self.hold_out:
            trained_on = None
        elif not self.evaluating:
            trained_on = self.scenes
        each_once = replace(self, generated_share=0.0, episodes_per_scene=1, scene_pool=0)
        each_once = replace(each_once, scenes=scenes, eval_scenes=None, trained_on=trained_on)
        each_once = replace(each_once, mirror=False, stagger=False, evaluating=True)
        vehicles = self.eval_vehicles or self.max_vehicles
        return replace(each_once, max_vehicles=vehicles, eval_vehicles=None)

    def fingerprints(self) -> dict[str, str]:
        named = {"env.scenes": self.scenes, "env.eval_scenes": self.eval_scenes}
        return {key: scenes_digest(Path(path)) for key, path in named.items() if path}

    def evaluations(self) -> list[Self]:
        rates = replace(self.for_eval(), baseline=True)
        if not (self.remove_at_goal or self.remove_on_collision):
            return [rates]
        # The distance from the log is defined with nobody removed.
        return [rates, replace(rates, remove_at_goal=False, remove_on_collision=False)]


@dataclass(kw_only=True)
class NocturneSettings(DrivingSettings):
    """Driving as in Nocturne's paper, with its whole observation and the turning head."""

    family = "nocturne"

    observation: Observation = "sets"


@dataclass(kw_only=True)
class NocturneSummarySettings(DrivingSettings):
    """Nocturne's own task, with each observation summed up in 110 numbers for the policy."""

    family = "nocturne_summary"

    observation: Observation = "summary"
