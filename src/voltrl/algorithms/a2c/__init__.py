"""Advantage actor-critic, on fresh rollouts or on prioritized replay."""

from voltrl.algorithms.a2c.settings import A2CPERSettings, A2CSettings
from voltrl.plugins import Plugin

PLUGIN = Plugin(algos={"a2c": A2CSettings, "a2c_per": A2CPERSettings})
