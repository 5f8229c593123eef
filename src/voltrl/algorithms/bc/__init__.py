"""Behaviour cloning."""

from voltrl.algorithms.bc.settings import BCSettings
from voltrl.plugins import Plugin

PLUGIN = Plugin(algos={"bc": BCSettings})
