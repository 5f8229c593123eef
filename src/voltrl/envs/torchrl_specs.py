"""An `EnvSpec` as TorchRL's specs, which its checks, collectors and random actions rely on."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import Bounded, Categorical, Composite, TensorSpec, Unbounded
from torchrl.envs import EnvBase

from voltrl.envs import spaces
from voltrl.envs.env_spec import EnvSpec


def set_specs(env: EnvBase, spec: EnvSpec, repeats: bool, blind: bool) -> None:
    """Describe to TorchRL what an environment shows, what it takes and what a step gives.

    `repeats` and `blind` say whether a step's outcome has those entries.
    """
    batch = list(env.batch_size)
    shown, taken, given = (Composite(shape=batch) for _ in range(3))
    shown.update({key: _shown_spec(space, *batch) for key, space in spec.global_spaces.items()})
    given.update({("metrics", metric): Unbounded(batch) for metric in spec.metrics})
    if repeats:
        given["repeats"] = Unbounded(batch, dtype=torch.int64)
    endings = ["terminated", "truncated", *(["blind"] if blind else [])]
    for name, group in spec.groups.items():
        slots = (*batch, group.agents)
        own = {"observation": _shown_spec(group.observation, *slots), "reset_rnn": _flags(*slots)}
        if group.masked:
            own["action_mask"] = _flags(*slots, sum(spaces.choice_counts(group.action)))
        if group.takes_turns:
            own["active_mask"] = _flags(*slots)
        shown[name] = Composite(own, shape=slots)
        taken[name] = Composite(action=_action_spec(group.action, *slots), shape=slots)
        given[name] = Composite({key: _flags(*slots) for key in endings}, shape=slots)
        given[name, "reward"] = Unbounded(slots)
    env.full_observation_spec, env.full_action_spec, env.full_reward_spec = shown, taken, given
    env.full_done_spec = Composite(done=_flags(*batch), terminated=_flags(*batch), shape=batch)


def legal_actions(action: Space, group: TensorDict) -> dict[spaces.Path, Tensor]:
    """Replacements for a group's random actions, where TorchRL's spec allows too much."""
    scores: Iterator[Tensor] = iter(())
    if (mask := group.get("action_mask", None)) is not None:
        noise = torch.rand(mask.shape).masked_fill(~mask, -1)
        scores = iter(noise.split(spaces.choice_counts(action), -1))
    legal = {}
    for path, space in spaces.leaves(action, ("action",)):
        if mask is not None and (counts := spaces.choice_counts(space)):
            first = torch.tensor(spaces.lowest(space).astype(np.int64))
            options = torch.stack([next(scores).argmax(-1) for _ in counts], -1)
            legal[path] = first + options.view(*group.shape, *first.shape)
        elif _is_unbounded(space):
            legal[path] = group[path].clamp(torch.tensor(space.low), torch.tensor(space.high))
    return legal


def _is_unbounded(space: Any) -> bool:
    return isinstance(space, Box) and space.dtype.kind == "f" and not space.is_bounded()


def _flags(*shape: int) -> TensorSpec:
    return Categorical(2, shape, dtype=torch.bool)


def _shown_spec(space: Space, *batch: int) -> TensorSpec:
    entries = spaces.children(space)
    if entries is not None:
        return Composite({k: _shown_spec(v, *batch) for k, v in entries.items()}, shape=batch)
    dtype = getattr(torch, spaces.storage_dtype(space).name)
    return Unbounded(space.shape, dtype=dtype).expand(*batch, *(space.shape or ()))


def _action_spec(space: Space, *batch: int) -> TensorSpec:
    if (entries := spaces.children(space)) is not None:
        return Composite({k: _action_spec(v, *batch) for k, v in entries.items()}, shape=batch)
    shape = (*batch, *(space.shape or ()))
    if isinstance(space, Discrete) and space.start == 0:
        return Categorical(int(space.n), shape)
    if isinstance(space, Box) and _is_unbounded(space):
        # TorchRL would sample NaN between infinite bounds.
        return Unbounded(shape, dtype=getattr(torch, space.dtype.name))
    if isinstance(space, Box):
        dtype = space.dtype if space.dtype.kind == "f" else np.int64
        most = space.high if space.dtype != np.uint64 else space.high.clip(max=2**63 - 1)
        low, high = (torch.tensor(np.asarray(bound).astype(dtype)) for bound in (space.low, most))
    else:
        low = torch.tensor(spaces.lowest(space).astype(np.int64))
        high = low + torch.tensor(spaces.choice_counts(space)).reshape(low.shape) - 1
    return Bounded(low.expand(shape), high.expand(shape), shape, dtype=low.dtype)
