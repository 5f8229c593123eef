"""Moved to `voltrl.envs.env_spec`."""

from voltrl.envs.env_spec import joint_state as joint_state
