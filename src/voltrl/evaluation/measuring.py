"""Moved."""

from voltrl.evaluation.episodes import TRAINED_ON, measure, require_same_rivals  # noqa: F401
