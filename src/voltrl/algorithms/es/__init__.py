"""Evolution strategies."""

from voltrl.algorithms.es.settings import ARSSettings, DFDSettings, ESSettings, OpenAIESSettings
from voltrl.plugins import Plugin

PLUGIN = Plugin(
    algos={"es": ESSettings, "dfd": DFDSettings, "openai_es": OpenAIESSettings, "ars": ARSSettings}
)
