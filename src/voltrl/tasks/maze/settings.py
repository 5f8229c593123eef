"""Settings of the maze."""

from dataclasses import dataclass

from voltrl.settings.envs import EnvSettings
from voltrl.utils.errors import SetupError


@dataclass(kw_only=True)
class MazeSettings(EnvSettings):
    """A maze in which moving right pays, and leads into a trap."""

    adapter = "voltrl.tasks.maze.env.MazeEnv"
    family = "maze"

    max_episode_steps: int | None = 200

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_episode_steps is None:
            raise SetupError("The maze has no end of its own. Set env.max_episode_steps=200.")
