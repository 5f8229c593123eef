"""The description of an environment from which policies and TorchRL's specs are built."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, MultiBinary, MultiDiscrete
from torch import Tensor

from voltrl.envs import spaces
from voltrl.envs.spaces import PaddedSequence, space_from_plain, space_to_plain
from voltrl.settings import SetupError
from voltrl.utils.devices import to_device

# A collector keeps each step as TensorDicts of its own, whatever the number of environments.
_PYTHON_PER_STEP = 6_000
# A reward, a log-probability and some flags.
_OUTCOME = 11
AGENTS = "agents"
"""The name of the only group in most environments."""

GLOBAL_KEYS = ("shared", "state")
"""What an environment shows once, rather than once per agent."""

WEIGHT = "/weight"
"""A metric called `<name>/weight` says how much an episode counts in the mean of `<name>`."""

INFO = "info/"
"""How the name of a metric begins that comes from an environment's `info`."""

FLAG = "flag/"
"""`flag/info/<key>` marks that figure as a boolean, which is false wherever it is missing."""

ROOT_KEYS = {*GLOBAL_KEYS, "done", "terminated", "metrics", "next"}


@dataclass(frozen=True)
class AgentGroup:
    """Agents that have the same spaces, and so share a network."""

    observation: Space
    action: Space
    agents: int = 1
    masked: bool = False
    """The group shows an `action_mask`."""
    takes_turns: bool = False
    """The group shows `active_mask`, because its agents wait for their turn, leave or join late."""
    sides: tuple[int, ...] = ()
    """In a game of two sides, each agent's: 0 or 1."""
    public: int = 0
    """How many numbers at the start of a flat observation are known to every player."""

    def __post_init__(self) -> None:
        spaces.check_observation_space(self.observation)
        spaces.check_action_space(self.action)
        if self.masked and not spaces.choice_counts(self.action):
            raise SetupError(
                "Continuous actions cannot be masked. Remove the environment's action mask."
            )


@dataclass(frozen=True)
class EnvSpec:
    """The groups of an environment, and what it shows at the root."""

    groups: dict[str, AgentGroup]
    shared: Space | None = None
    """An observation that all agents get besides their own."""
    state: Space | None = None
    """What only a critic may see."""
    metrics: tuple[str, ...] = ()
    """Metrics that the environment reports when an episode ends."""
    score: str = "return"
    """The metric that ranks policies: `return`, `length`, one of the metrics, or `info/KEY`."""
    zero_sum_metrics: tuple[str, ...] = ()
    """Those metrics that are side 0's, and whose negatives are side 1's."""
    joint_state: bool = False
    """The state is not the environment's own, but all its agents' observations."""
    label: str = ""
    """What must be said beside any metric from this environment, such as that it is synthetic.
    A run is not continued once it has changed.
    """

    def __post_init__(self) -> None:
        for space in self.global_spaces.values():
            spaces.check_observation_space(space)
        if taken := ROOT_KEYS.intersection(self.groups):
            raise SetupError(f"A group of agents cannot be called {taken.pop()!r}. Rename it.")
        known = ("return", "length", *self.metrics)
        if self.score not in known and not self.score.startswith(INFO):
            raise SetupError(
                f"The score {self.score!r} is not reported. Use one of {', '.join(known)}; or "
                f"{INFO}{self.score}, if it is in the environment's info."
            )

    @property
    def global_spaces(self) -> dict[str, Space]:
        return {key: space for key in GLOBAL_KEYS if (space := getattr(self, key)) is not None}

    def actor_arrays(self, group: AgentGroup) -> list[tuple[spaces.Path, Any]]:
        """The space of each array that one of the group's agents sees, with the keys to it."""
        shared = () if self.shared is None else spaces.leaves(self.shared, ("shared",))
        return [*spaces.leaves(group.observation, ("observation",)), *shared]

    @property
    def has_one_agent(self) -> bool:
        return sum(group.agents for group in self.groups.values()) == 1

    def for_critic(self, central: bool) -> "EnvSpec":
        """This spec with a state exactly if a critic has use for one."""
        if not central:
            return replace(self, state=None, joint_state=False)
        if self.state is not None or self.has_one_agent:
            return self
        parts = {name: joint_space(g.observation, g.agents) for name, g in self.groups.items()}
        return replace(self, state=Dict(parts), joint_state=True)

    def require_compatible(self, other: "EnvSpec") -> None:
        """Refuse an environment that a policy made for this spec could not act in."""
        for name in self.groups | other.groups:
            ours, theirs = (spec._interface(name) for spec in (self, other))
            if ours != theirs:
                raise SetupError(
                    f"The policy was trained on {ours}, and this environment has {theirs}. "
                    "Change only settings that keep the spaces as they were."
                )

    def _interface(self, name: str) -> dict[str, Any]:
        if name not in self.groups:
            return {}
        group = self.groups[name]
        arrays = {".".join(path): _needed_of(space) for path, space in self.actor_arrays(group)}
        return {**arrays, "action": _stored(group.action)}

    def to_plain(self) -> dict[str, Any]:
        groups = {name: _to_plain(group) for name, group in self.groups.items()}
        return {**_to_plain(self), "groups": groups}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "EnvSpec":
        groups = {name: AgentGroup(**_from_plain(group)) for name, group in plain["groups"].items()}
        return cls(groups, **_from_plain({k: v for k, v in plain.items() if k != "groups"}))


def _needed_of(observation: Space) -> Any:
    """A policy has its own statistics of a Box, so only the shape has to agree."""
    if isinstance(observation, PaddedSequence):
        return ("any number", *observation.shape[1:])
    return observation.shape if isinstance(observation, Box) else _stored(observation)


def _stored(space: Space) -> Space:
    """As a checkpoint gives it back. Gymnasium takes MultiBinary(3) and ([3]) to differ."""
    return space_from_plain(space_to_plain(space))


def _to_plain(description: AgentGroup | EnvSpec) -> dict[str, Any]:
    values = {field.name: getattr(description, field.name) for field in fields(description)}
    return {k: space_to_plain(v) if isinstance(v, Space) else v for k, v in values.items()}


def _from_plain(plain: Mapping[str, Any]) -> dict[str, Any]:
    makers: dict[type, Any] = {dict: space_from_plain, list: tuple}
    return {k: makers[type(v)](v) if type(v) in makers else v for k, v in plain.items()}


def space_bytes(space: Space | None) -> int:
    arrays = () if space is None else spaces.leaves(space)
    return sum(math.prod(a.shape) * spaces.storage_dtype(a).itemsize for _, a in arrays)


def decision_bytes(group: AgentGroup) -> int:
    options = sum(spaces.choice_counts(group.action)) if group.masked else 0
    return space_bytes(group.observation) + options + space_bytes(group.action) + _OUTCOME


def rollout_bytes(spec: EnvSpec, envs: int, steps: int) -> int:
    """While a collector stacks it: the steps, and a stack that has what they show twice over."""
    step = 3 * space_bytes(spec.shared) + sum(
        group.agents * (2 * decision_bytes(group) + space_bytes(group.observation))
        for group in spec.groups.values()
    )
    return steps * (envs * step + _PYTHON_PER_STEP)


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
