"""TorchRL's specs for a spec."""

from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torchrl.data import Bounded, Categorical, Composite, TensorSpec, Unbounded

from voltrl.envs import spaces
from voltrl.envs.env_spec import EnvSpec


def describe(env: Any, spec: EnvSpec) -> None:
    """Set the specs of an environment: of what it shows, what it takes and what a step gives."""
    batch = list(env.batch_size)
    shown, taken, given = (Composite(shape=batch) for _ in range(3))
    shown.update({key: _observation(space, *batch) for key, space in spec.global_spaces.items()})
    given.update({("metrics", metric): Unbounded(batch) for metric in spec.metrics})
    for name, group in spec.groups.items():
        slots = (*batch, group.agents)
        own = {"observation": _observation(group.observation, *slots), "reset_rnn": _flags(*slots)}
        if group.masked:
            own["action_mask"] = _flags(*slots, sum(spaces.choice_counts(group.action)))
        if group.takes_turns:
            own["active_mask"] = _flags(*slots)
        endings = {"terminated": _flags(*slots), "truncated": _flags(*slots)}
        shown[name] = Composite(own, shape=slots)
        taken[name] = Composite(action=_action(group.action, *slots), shape=slots)
        given[name] = Composite(reward=Unbounded(slots), **endings, shape=slots)
    env.full_observation_spec, env.full_action_spec, env.full_reward_spec = shown, taken, given
    env.full_done_spec = Composite(done=_flags(*batch), terminated=_flags(*batch), shape=batch)


def _flags(*shape: int) -> TensorSpec:
    return Categorical(2, shape, dtype=torch.bool)


def _observation(space: Space, *batch: int) -> TensorSpec:
    entries = spaces.children(space)
    if entries is not None:
        return Composite({k: _observation(v, *batch) for k, v in entries.items()}, shape=batch)
    dtype = getattr(torch, spaces.storage_dtype(space).name)
    return Unbounded(space.shape, dtype=dtype).expand(*batch, *(space.shape or ()))


def _action(space: Space, *batch: int) -> TensorSpec:
    if (entries := spaces.children(space)) is not None:
        return Composite({k: _action(v, *batch) for k, v in entries.items()}, shape=batch)
    shape = (*batch, *(space.shape or ()))
    if isinstance(space, Box):
        dtype = space.dtype if space.dtype.kind == "f" else np.int64
        most = space.high if space.dtype != np.uint64 else space.high.clip(max=2**63 - 1)
        low, high = (torch.tensor(np.asarray(bound).astype(dtype)) for bound in (space.low, most))
    else:
        low = torch.tensor(spaces.lowest(space).astype(np.int64))
        high = low + torch.tensor(spaces.choice_counts(space)).reshape(low.shape) - 1
    return Bounded(low.expand(shape), high.expand(shape), shape, dtype=low.dtype)
