"""What every reader of recorded data gives: blocks of successive steps, as NumPy arrays."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from voltrl.envs.env_spec import AgentGroup
from voltrl.settings import SetupError


class Block(NamedTuple):
    """Successive steps. Observations and actions are arrays, or nested dicts or tuples of them."""

    observations: Any
    actions: Any
    rewards: np.ndarray
    terminated: np.ndarray
    ends: np.ndarray
    """Flags each episode's last step. One that is not `terminated` was cut off."""
    masks: np.ndarray | None
    last_observations: Any
    """The observation after each step that `ends`, or None if those were not recorded."""
    last_masks: np.ndarray | None
    place: Callable[[int], str]
    """Where a step is in the data, such as "row 7", for an error."""


class Recording(ABC):
    """A data set that has been opened, and not yet checked."""

    name: str
    steps: int
    cut_offs: int
    """At least as many as the episodes that were cut off."""
    lacks: Mapping[str, str] = MappingProxyType({})
    """For each of "rewards", "episode ends" and "last observations" that is missing, the fix."""

    @abstractmethod
    def group(self) -> AgentGroup:
        """The spaces, for a run that has no environment to give them."""

    @abstractmethod
    def blocks(self) -> Iterator[Block]:
        """All the steps in their order, a few megabytes or an episode at a time."""

    def error(self, text: str) -> SetupError:
        return SetupError(f"dataset={self.name}: {text}")


def map_arrays(function: Callable[..., Any], tree: Any, *alike: Any) -> Any:
    if isinstance(tree, Mapping):
        return {k: map_arrays(function, x, *(each[k] for each in alike)) for k, x in tree.items()}
    if isinstance(tree, tuple):
        return tuple(map_arrays(function, *each) for each in zip(tree, *alike, strict=True))
    return function(tree, *alike)


def arrays_in(tree: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Each array, under its path from this key."""
    if not isinstance(tree, Mapping | tuple):
        yield key, tree
        return
    for name, part in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        yield from arrays_in(part, f"{key}/{name}")
