"""`EnvSpec`: an environment's agents and spaces, from which policies and buffers are built."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from torch import Tensor

from voltrl.envs import spaces
from voltrl.envs.spaces import PaddedSequence, space_from_plain, space_to_plain
from voltrl.settings import SetupError
from voltrl.utils.devices import to_device

# A collector keeps each step as TensorDicts of its own, whatever the number of environments.
_OVERHEAD_BYTES_PER_STEP = 6_000
# A reward, a log-probability and some flags.
_OUTCOME_BYTES = 11
AGENTS = "agents"
"""The name of the only group in most environments."""

GLOBAL_KEYS = ("shared", "state")
"""The entries that an environment shows once, rather than once per agent."""

ACHIEVED, DESIRED = ("observation", "achieved_goal"), ("observation", "desired_goal")
"""Where an environment with goals shows the one that it has reached, and the one that it wants."""

WEIGHT = "/weight"
"""A metric called `<name>/weight` says how much an episode counts in the mean of `<name>`."""

INFO = "info/"
"""The prefix of a metric that comes from an environment's `info`."""

FLAG = "flag/"
"""The metric `flag/info/<key>` says that `info/<key>` is a boolean, and false where it is missing.
"""

ROOT_KEYS = {*GLOBAL_KEYS, "done", "terminated", "metrics", "next"}
"""The keys at the root of a step, which therefore cannot name a group."""


@dataclass(frozen=True)
class AgentGroup:
    """Agents that have the same spaces, and so share a network."""

    observation: Space
    """One agent's observation space."""
    action: Space
    """One agent's action space."""
    agents: int = 1
    """How many agents the group has."""
    masked: bool = False
    """The group shows an `action_mask`."""
    takes_turns: bool = False
    """The group shows `active_mask`, because its agents wait for their turn, leave or join late."""
    sides: tuple[int, ...] = ()
    """In a game of two sides, each agent's side: 0 or 1."""
    public: int = 0
    """How many numbers at the start of a flat observation are known to every player."""
    inferred: bool = False
    """Whether the spaces were read off recorded data, so that the real bounds may be wider."""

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
    """The groups, by their names."""
    shared: Space | None = None
    """An observation that all agents get besides their own."""
    state: Space | None = None
    """The global state, which only a critic may see."""
    metrics: tuple[str, ...] = ()
    """Metrics that the environment reports when an episode ends."""
    score: str = "return"
    """The metric that ranks policies: `return`, `length`, one of the metrics, or `info/KEY`."""
    zero_sum_metrics: tuple[str, ...] = ()
    """The metrics that are given for side 0, and whose negatives are side 1's."""
    joint_state: bool = False
    """Whether `state` is made of all agents' observations, since the environment has none."""
    label: str = ""
    """A note shown beside this environment's metrics, such as that its world is synthetic.

    A run cannot be continued once the label has changed.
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
        """The keys and the space of each array that one of the group's agents sees."""
        shared = () if self.shared is None else spaces.leaves(self.shared, ("shared",))
        return [*spaces.leaves(group.observation, ("observation",)), *shared]

    @property
    def has_one_agent(self) -> bool:
        return sum(group.agents for group in self.groups.values()) == 1

    def for_critic(self, central: bool) -> "EnvSpec":
        """This spec with a state if a central critic can use one, and otherwise without."""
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
            fits, fix = ours == theirs, "Change only settings that keep the spaces as they were."
            if not fits and ours.keys() == theirs.keys() and self.groups[name].inferred:
                masked = self.groups[name].masked or other.groups[name].masked
                fits = _acts_within(ours.pop("action"), theirs["action"], masked) and all(
                    each in (theirs[key], _shape_of_bits(theirs[key])) for key, each in ours.items()
                )
                ours, fix = (
                    self._interface(name),
                    "Train it on its data with this environment given.",
                )
            if not fits:
                raise SetupError(
                    f"The policy was trained on {ours}, and this environment has {theirs}. {fix}"
                )

    def _interface(self, name: str) -> dict[str, Any]:
        """The parts of a group's spaces that a policy's weights depend on."""
        if name not in self.groups:
            return {}
        group = self.groups[name]
        arrays = {
            ".".join(path): _policy_interface(space) for path, space in self.actor_arrays(group)
        }
        return {**arrays, "action": _as_loaded(group.action)}

    def to_plain(self) -> dict[str, Any]:
        """This spec as lists, dicts and numbers, for a checkpoint."""
        groups = {name: _to_plain(group) for name, group in self.groups.items()}
        return {**_to_plain(self), "groups": groups}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "EnvSpec":
        groups = {name: AgentGroup(**_from_plain(group)) for name, group in plain["groups"].items()}
        return cls(groups, **_from_plain({k: v for k, v in plain.items() if k != "groups"}))


def _acts_within(inferred: Any, real: Any, masked: bool) -> bool:
    """Whether every action of a space that was read off data is one of the real space."""
    if isinstance(inferred, Dict) and isinstance(real, Dict) and inferred.keys() == real.keys():
        return all(_acts_within(part, real[key], masked) for key, part in inferred.items())
    if isinstance(inferred, Discrete) and isinstance(real, Discrete) and not masked:
        return real.contains(inferred.start) and real.contains(inferred.start + inferred.n - 1)
    if isinstance(inferred, Box) and isinstance(real, Box) and inferred.shape == real.shape:
        is_inside = (inferred.low >= np.float32(real.low)) & (
            inferred.high <= np.float32(real.high)
        )
        return real.dtype.kind == "f" and bool(is_inside.all())
    return inferred == real


def _shape_of_bits(interface: Any) -> Any:
    """In data, bits cannot be told from other numbers."""
    return interface.shape if isinstance(interface, MultiBinary) else None


def _policy_interface(observation: Space) -> Any:
    """What must stay the same in an observed array. A policy ignores a Box's bounds."""
    if isinstance(observation, PaddedSequence):
        return ("any number", *observation.shape[1:])
    return observation.shape if isinstance(observation, Box) else _as_loaded(observation)


def _as_loaded(space: Space) -> Space:
    """A space as a checkpoint gives it back, so that MultiBinary(3) equals MultiBinary([3])."""
    return space_from_plain(space_to_plain(space))


def _to_plain(description: AgentGroup | EnvSpec) -> dict[str, Any]:
    values = {field.name: getattr(description, field.name) for field in fields(description)}
    return {k: space_to_plain(v) if isinstance(v, Space) else v for k, v in values.items()}


def _from_plain(plain: Mapping[str, Any]) -> dict[str, Any]:
    makers: dict[type, Any] = {dict: space_from_plain, list: tuple}
    return {k: makers[type(v)](v) if type(v) in makers else v for k, v in plain.items()}


def joint_space(observation: Space, agents: int) -> Space:
    """The space of one group's part of a joint state: its observations, and who is present."""
    return Dict(observations=_stacked(observation, agents), present=MultiBinary(agents))


def joint_state(space: Space, observations: Any, present: Tensor) -> dict[str, Any]:
    """One group's part of a joint state, from its observations and flags [envs, agents].

    An absent agent's observation is blanked, since it may be stale or anything at all.
    """
    return {"observations": _blanked(space, observations, present), "present": present.byte()}


def _stacked(space: Space, agents: int) -> Space:
    """The space of several agents' observations together."""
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
    """The shape of several agents' arrays. Vectors go end to end, so as not to form an image."""
    shape = space.shape or (1,)
    return (agents * shape[0],) if len(shape) == 1 else (agents, *shape)


def _blanked(space: Space, observations: Mapping[str, Any] | Tensor, present: Tensor) -> Any:
    """The agents' observations together, with those of absent agents set to a constant."""
    if not isinstance(observations, Tensor):
        entries = spaces.children(space) or {}
        return {key: _blanked(entry, observations[key], present) for key, entry in entries.items()}
    envs, agents = present.shape
    blank = observations.new_zeros(())
    if np.any(start := getattr(space, "start", 0)):
        blank = to_device(torch.tensor(start, dtype=blank.dtype), blank.device)
    shown = present.view(envs, agents, *[1] * (observations.ndim - 2))
    return torch.where(shown, observations, blank).reshape(envs, *_stacked_shape(space, agents))


def space_bytes(space: Space | None) -> int:
    """The bytes that one value of the space takes when it is stored."""
    arrays = () if space is None else spaces.leaves(space)
    return sum(math.prod(a.shape) * spaces.storage_dtype(a).itemsize for _, a in arrays)


def decision_bytes(group: AgentGroup) -> int:
    """The bytes of one agent's step: its observation, mask, action and outcome."""
    options = sum(spaces.choice_counts(group.action)) if group.masked else 0
    return space_bytes(group.observation) + options + space_bytes(group.action) + _OUTCOME_BYTES


def rollout_bytes(spec: EnvSpec, envs: int, steps: int) -> int:
    """The peak bytes of collecting a rollout: its steps, and a stack that has each view twice."""
    step = 3 * space_bytes(spec.shared) + sum(
        group.agents * (2 * decision_bytes(group) + space_bytes(group.observation))
        for group in spec.groups.values()
    )
    return steps * (envs * step + _OVERHEAD_BYTES_PER_STEP)
