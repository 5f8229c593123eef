"""Implicit Q-learning, from recorded data."""

from voltrl.algorithms.iql.settings import IQLSettings
from voltrl.plugins import Plugin

PLUGIN = Plugin(algos={"iql": IQLSettings})
