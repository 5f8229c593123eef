"""Moved."""

from voltrl.policies.actor import Actor, Player, restore_generator  # noqa: F401

PolicyRunner = Actor
