"""Moved."""

from voltrl.policies.actor import _MOST_WORK  # noqa: F401
