"""Moved."""

from voltrl.policies.encoders import Trunk  # noqa: F401
