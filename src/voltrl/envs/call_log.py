"""Moved to `voltrl.envs.curriculum`."""

from voltrl.envs.curriculum import CallLog as CallLog
