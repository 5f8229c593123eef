"""What the adapters of outside libraries share."""

import re
from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import AbstractContextManager
from copy import copy
from typing import Any, TypeVar

import gymnasium
import numpy as np
import torch
from gymnasium import Space

from voltrl.envs.contract import Tree
from voltrl.envs.env_spec import AGENTS, ROOT_KEYS, WEIGHT
from voltrl.envs.seeds import Purpose, purpose_of
from voltrl.envs.spaces import to_tensors
from voltrl.envs.streams import own_arguments, reseed_makers
from voltrl.settings import EnvSettings, SetupError
from voltrl.utils.devices import DEVICE_KEYS
from voltrl.utils.imports import checking_arguments

Agent = TypeVar("Agent", bound=Hashable)

# Besides the keys at a step's root: what TorchRL's specs refuse, and what collectors treat apart.
_NO_GROUP_NAMES = {
    *ROOT_KEYS,
    *DEVICE_KEYS,
    *("", "shape", "device", "dtype", "space", "finite", "_reset"),
}


def group_by_spaces(agents: Mapping[Agent, tuple[Space, Space]]) -> dict[str, list[Agent]]:
    """Agents whose observation and action spaces are equal, under their first one's name.

    `adversary_0` and `adversary_1` make `adversary`, and a lone group is called `agents`.
    """
    teams: list[list[Agent]] = []
    for agent, own in agents.items():
        team = next((team for team in teams if agents[team[0]] == own), None)
        if team is None:
            teams.append(team := [])
        team.append(agent)
    if len(teams) == 1:
        return {AGENTS: teams[0]}
    return dict(zip(group_names([_stem(team[0]) for team in teams]), teams, strict=True))


def group_names(wanted: list[str]) -> list[str]:
    """Those names; but `group_<n>` for one that is there twice, or that means something else."""
    names = []
    for index, name in enumerate(wanted):
        # The metric `return/weight` would be taken for the weight of the return.
        if name in _NO_GROUP_NAMES or wanted.count(name) > 1 or f"/{name}".endswith(WEIGHT):
            name = f"group_{index}"
            while name in wanted:
                name += "_"
        names.append(name)
    return names


def sides_of(team: list[Agent], everyone: Collection[Agent]) -> tuple[int, ...]:
    """Two agents are two sides, and so are two kinds of name. Otherwise there are none."""
    kind = str if len(everyone) == 2 else _stem
    kinds = list(dict.fromkeys(map(kind, everyone)))
    return tuple(kinds.index(kind(agent)) for agent in team) if len(kinds) == 2 else ()


def _stem(agent: Hashable) -> str:
    return re.sub(r"[_ -]?\d+$", "", str(agent))


def checked_frame(name: str, render: Callable[[], Any]) -> np.ndarray:
    """What an environment's `render` gives, as RGB bytes [height, width, 3]."""
    try:
        frame = np.asarray(render())
    except NotImplementedError:
        frame = np.empty(0)
    except gymnasium.error.DependencyNotInstalled as error:
        raise SetupError(f"{name} cannot draw itself: {error}") from error
    if frame.ndim != 3 or frame.shape[2] not in (3, 4):
        raise SetupError(
            f"{name} draws no picture. Under render_mode='rgb_array', its render() must return "
            "bytes of shape [height, width, 3]."
        )
    return frame[..., :3].astype(np.uint8)


def single_agent_view(space: Space, observations: Any, num_envs: int) -> Tree:
    return {AGENTS: {"observation": to_tensors(space, observations, (num_envs, 1))}}


def single_agent_outcome(reward: Any, terminated: Any, truncated: Any) -> Tree:
    terminated, truncated = (np.array(f, bool).reshape(-1, 1) for f in (terminated, truncated))
    return {
        "done": torch.from_numpy((terminated | truncated)[:, 0]),
        AGENTS: {
            "reward": torch.from_numpy(np.array(reward, np.float32).reshape(-1, 1)),
            "terminated": torch.from_numpy(terminated),
            "truncated": torch.from_numpy(truncated),
        },
    }


def for_one_copy(settings: Any, maker: Any, seed: int) -> Any:
    """The settings, with generators of that copy's own in their arguments."""
    own = copy(settings)
    own.kwargs, own.wrappers = own_arguments(settings.kwargs), own_arguments(settings.wrappers)
    # A probe's seed is arbitrary, and the probe may be kept as the only instance.
    if purpose_of(seed) != Purpose.PROBE:
        reseed_makers([maker, own.wrappers], own.kwargs, seed)
    return own


def checking_kwargs(env: EnvSettings) -> AbstractContextManager[None]:
    """To go around the call that makes an environment."""
    fix = "Set its arguments as env.kwargs.NAME=VALUE."
    if env.render:
        fix = "It can be recorded only if it takes render_mode='rgb_array'."
    return checking_arguments(f"env.id={env.id}", fix)
