"""TorchRL's specs for a layout."""

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torchrl.data import Bounded, Categorical, Composite, TensorSpec, Unbounded

from voltrl.envs import spaces
from voltrl.envs.layout import Layout


def view_spec(layout: Layout, num_envs: int) -> Composite:
    """What an environment shows before each step."""
    spec = Composite(
        {key: _observation(space, num_envs) for key, space in layout.world.items()},
        shape=[num_envs],
    )
    for name, group in layout.groups.items():
        slots = (num_envs, group.agents)
        spec[name] = Composite(
            observation=_observation(group.observation, *slots),
            clear_memory=_flags(*slots),
            shape=slots,
        )
        if group.masked:
            spec[name, "action_mask"] = _flags(*slots, sum(spaces.choice_counts(group.action)))
        if group.takes_turns:
            spec[name, "acts"] = _flags(*slots)
    return spec


def action_spec(layout: Layout, num_envs: int) -> Composite:
    spec = Composite(shape=[num_envs])
    for name, group in layout.groups.items():
        slots = (num_envs, group.agents)
        spec[name] = Composite(action=_action(group.action, *slots), shape=slots)
    return spec


def outcome_spec(layout: Layout, num_envs: int) -> Composite:
    """What only a step produces. TorchRL calls this the reward spec."""
    spec = Composite(shape=[num_envs])
    for metric in layout.metrics:
        spec["metrics", metric] = Unbounded([num_envs])
    for name, group in layout.groups.items():
        slots = (num_envs, group.agents)
        spec[name] = Composite(
            reward=Unbounded(slots),
            terminated=_flags(*slots),
            truncated=_flags(*slots),
            shape=slots,
        )
    return spec


def done_spec(num_envs: int) -> Composite:
    return Composite(done=_flags(num_envs), terminated=_flags(num_envs), shape=[num_envs])


def _flags(*shape: int) -> TensorSpec:
    return Categorical(2, shape, dtype=torch.bool)


def _observation(space: Space, *batch: int) -> TensorSpec:
    entries = spaces.children(space)
    if entries is not None:
        return Composite({k: _observation(v, *batch) for k, v in entries.items()}, shape=batch)
    dtype = getattr(torch, spaces.storage_dtype(space).name)
    return Unbounded(space.shape, dtype=dtype).expand(*batch, *(space.shape or ()))


def _action(space: Space, *batch: int) -> TensorSpec:
    shape = (*batch, *(space.shape or ()))
    if isinstance(space, Box):
        low, high = torch.tensor(space.low), torch.tensor(space.high)
    else:
        low = torch.tensor(np.broadcast_to(getattr(space, "start", 0), space.shape or ())).long()
        high = low + torch.tensor(spaces.choice_counts(space)).reshape(low.shape) - 1
    return Bounded(low.expand(shape), high.expand(shape), shape, dtype=low.dtype)
