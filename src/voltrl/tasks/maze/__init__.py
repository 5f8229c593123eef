"""A maze in which following the reward leads into a trap."""

from voltrl.plugins import Plugin
from voltrl.tasks.maze.settings import MazeSettings

PLUGIN = Plugin(envs={"maze": MazeSettings})
