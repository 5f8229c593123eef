"""The least bytes that an environment's steps take."""

import math

from gymnasium import Space

from voltrl.envs import spaces
from voltrl.envs.layout import Group, Layout

# A collector keeps each step as TensorDicts of its own, whatever the number of environments.
_PYTHON_PER_STEP = 6_000
# A reward, a log-probability and some flags.
_OUTCOME = 11


def space_bytes(space: Space | None) -> int:
    arrays = () if space is None else spaces.leaves(space)
    return sum(math.prod(a.shape) * spaces.storage_dtype(a).itemsize for _, a in arrays)


def decision_bytes(group: Group) -> int:
    options = sum(spaces.choice_counts(group.action)) if group.masked else 0
    return space_bytes(group.observation) + options + space_bytes(group.action) + _OUTCOME


def rollout_bytes(layout: Layout, envs: int, steps: int) -> int:
    """While a collector stacks it: the steps, and a stack that has what they show twice over."""
    step = 3 * space_bytes(layout.shared) + sum(
        group.agents * (2 * decision_bytes(group) + space_bytes(group.observation))
        for group in layout.groups.values()
    )
    return steps * (envs * step + _PYTHON_PER_STEP)
