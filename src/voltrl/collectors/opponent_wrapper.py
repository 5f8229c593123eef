"""Moved."""

from voltrl.collectors.opponents import OpponentWrapper  # noqa: F401
