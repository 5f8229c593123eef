"""Settings of voltrl's own simulators."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

from voltrl.settings.checks import SetupError, require_range
from voltrl.settings.envs import EnvSettings


@dataclass
class DrivingSettings(EnvSettings):
    """Many vehicles, each driving to its own goal under Nocturne's rules."""

    adapter = "voltrl.tasks.driving.DrivingEnv"
    family = "driving"

    scenes: str | None = None
    """A Nocturne or GPUDrive scene file, or a folder of them; null generates scenes."""
    eval_scenes: str | None = None
    """The file or folder to evaluate on; null takes `scenes`."""
    generated_share: float = 0.0
    """The share of training's scenes that are generated although `scenes` is given."""
    episodes_per_scene: int = 8
    """Training plays a scene this many times in a row, since reading or making one is slow."""
    max_vehicles: int = 20
    """At most this many are controlled, drawn anew for each episode. The rest replay their log."""
    observation: Literal["compact", "full"] = "compact"
    """`full` is Nocturne's, of 13,470 numbers."""
    turn_head: bool = True
    """Otherwise the only head angle on offer is straight ahead."""
    remove_at_goal: bool = True
    """A vehicle leaves the scene when it reaches its goal."""
    remove_on_collision: bool = True
    """A vehicle leaves the scene when it hits another or a road edge."""
    collision_penalty: float = 0.0
    """Taken from the reward of each step that ends in a collision. A goal pays 8."""
    shaping: Literal["bonus", "penalty"] = "bonus"
    """Pay for being close to the goal's place, speed and heading, or charge for being far."""
    team_reward: bool = False
    """Pay each vehicle in the scene the sum of all their rewards."""
    baseline: bool = False
    """Also report what doing nothing achieves. Evaluation sets this for itself."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("env.", self, "episodes_per_scene", "max_vehicles", at_least=1)
        require_range("env.", self, "generated_share", at_least=0, at_most=1)
        require_range("env.", self, "collision_penalty", at_least=0)
        if self.id:
            raise SetupError(f"env=driving has no id. To choose scenes, set env.scenes={self.id}.")
        # So that a checkpoint finds its scenes from any folder.
        self.scenes, self.eval_scenes = (
            path and str(Path(path).expanduser().absolute())
            for path in (self.scenes, self.eval_scenes)
        )

    def held_out(self) -> Self:
        scenes = self.eval_scenes or self.scenes
        return replace(
            self, scenes=scenes, eval_scenes=None, generated_share=0.0, episodes_per_scene=1
        )

    def evaluations(self) -> list[Self]:
        rates = replace(self.held_out(), baseline=True)
        if not (self.remove_at_goal or self.remove_on_collision):
            return [rates]
        # The distance from the log is defined with nobody removed.
        return [rates, replace(rates, remove_at_goal=False, remove_on_collision=False)]
