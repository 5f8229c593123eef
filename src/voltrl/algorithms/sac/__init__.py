"""Soft actor-critic, for continuous actions."""

from voltrl.algorithms.sac.settings import SACSettings
from voltrl.plugins import Plugin

PLUGIN = Plugin(algos={"sac": SACSettings})
