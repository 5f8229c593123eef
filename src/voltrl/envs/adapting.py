"""Moved to `voltrl.envs.adapters.common`."""

from voltrl.envs.adapters.common import (
    sides_of as sides_of,
    single_agent_outcome as single_agent_outcome,
    single_agent_view as single_agent_view,
)
