"""Moved."""

from voltrl.evaluation.episodes import own_streams  # noqa: F401
