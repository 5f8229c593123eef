"""RICE-N, the game of climate and trade between regions (Zhang et al., arXiv:2208.07004)."""

from voltrl.tasks.rice.protocol import Choice, Protocol

__all__ = ["Choice", "Protocol"]
