"""Moved."""

from voltrl.policies.network import ActorCritic  # noqa: F401
