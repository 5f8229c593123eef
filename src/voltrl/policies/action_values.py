"""Moved."""

from voltrl.policies.network import ActionValueNetwork  # noqa: F401
