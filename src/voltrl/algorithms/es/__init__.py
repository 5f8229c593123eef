"""Evolution strategies."""

from voltrl.algorithms.es.settings import ARSSettings, ESSettings, OpenAIESSettings
from voltrl.plugins import Plugin

PLUGIN = Plugin(algos={"es": ESSettings, "openai_es": OpenAIESSettings, "ars": ARSSettings})
