"""Moved."""

from voltrl.policies.actor import NoiseCorrelation  # noqa: F401
