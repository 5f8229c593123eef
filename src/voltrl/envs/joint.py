"""A state for a central critic, made of every agent's observation."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, MultiBinary, MultiDiscrete
from torch import Tensor

from voltrl.envs import spaces
from voltrl.utils.devices import to_device


def joint_space(observation: Space, agents: int) -> Space:
    """One group's part of the state."""
    return Dict(observations=_stacked(observation, agents), present=MultiBinary(agents))


def joint_state(space: Space, observations: Any, present: Tensor) -> dict[str, Any]:
    """One group's part, from observations [envs, agents, ...] and flags [envs, agents].

    What an absent agent shows is blanked, since it may be stale or anything at all.
    """
    return {"observations": _blanked(space, observations, present), "present": present.byte()}


def _stacked(space: Space, agents: int) -> Space:
    entries = spaces.children(space)
    if entries is not None:
        return Dict({key: _stacked(entry, agents) for key, entry in entries.items()})
    shape = _stacked_shape(space, agents)

    def repeated(array: Any) -> np.ndarray:
        return np.stack([array] * agents).reshape(shape)

    if isinstance(space, Box):
        return Box(repeated(space.low), repeated(space.high), dtype=space.dtype.type)
    if isinstance(space, MultiBinary):
        return MultiBinary(shape)
    counts = np.reshape(spaces.choice_counts(space), space.shape or ())
    return MultiDiscrete(repeated(counts), start=repeated(getattr(space, "start", 0)))


def _stacked_shape(space: Space, agents: int) -> tuple[int, ...]:
    """Vectors go end to end, so that their stack is not taken for an image."""
    shape = space.shape or (1,)
    return (agents * shape[0],) if len(shape) == 1 else (agents, *shape)


def _blanked(space: Space, observations: Mapping[str, Any] | Tensor, present: Tensor) -> Any:
    if not isinstance(observations, Tensor):
        entries = spaces.children(space) or {}
        return {key: _blanked(entry, observations[key], present) for key, entry in entries.items()}
    envs, agents = present.shape
    blank = observations.new_zeros(())
    if np.any(start := getattr(space, "start", 0)):
        blank = to_device(torch.tensor(start, dtype=blank.dtype), blank.device)
    shown = present.view(envs, agents, *[1] * (observations.ndim - 2))
    return torch.where(shown, observations, blank).reshape(envs, *_stacked_shape(space, agents))
