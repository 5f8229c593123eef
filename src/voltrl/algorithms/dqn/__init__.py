"""Deep Q-learning, for choices among options."""

from voltrl.algorithms.dqn.settings import DQNSettings
from voltrl.plugins import Plugin

PLUGIN = Plugin(algos={"dqn": DQNSettings})
