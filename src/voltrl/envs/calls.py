"""Moved to `voltrl.envs.curriculum`."""

from voltrl.envs.curriculum import EnvCall as EnvCall
