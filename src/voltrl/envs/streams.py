"""Moved to `voltrl.envs.seeds`."""

from voltrl.envs.seeds import shared_generators_apart as shared_generators_apart
