"""Proximal policy optimisation: APPO, and MAPPO for several agents."""

from voltrl.algorithms.ppo.settings import APPOSettings, MAPPOSettings
from voltrl.plugins import Plugin

PLUGIN = Plugin(algos={"appo": APPOSettings, "mappo": MAPPOSettings})
