"""Adds `algo=reinforce`, `env=gridworld` and the command `voltrl gridworld`."""

from pathlib import Path

from voltrl import Plugin
from voltrl_example.settings import GridworldSettings, ReinforceSettings

PLUGIN = Plugin(
    algos={"reinforce": ReinforceSettings},
    envs={"gridworld": GridworldSettings},
    commands={"gridworld": ("print a policy's move in each cell", "voltrl_example.command:main")},
    configs=Path(__file__).parent / "configs",
)
