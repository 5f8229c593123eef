"""What the adapters of outside libraries share."""

import re
from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import gymnasium
import numpy as np
import torch
from gymnasium import Space

from voltrl.envs.contract import Tree
from voltrl.envs.env_spec import AGENTS, ROOT_KEYS
from voltrl.envs.spaces import to_tensors
from voltrl.settings import EnvSettings, SetupError
from voltrl.settings.importing import checking_arguments

Agent = TypeVar("Agent", bound=Hashable)

_KEEP_STATISTICS = ("NormalizeObservation", "NormalizeReward", "VecNorm", "VecNormV2")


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
    stems = [_stem(team[0]) for team in teams]
    return {
        stem
        if stem and stem not in ROOT_KEYS and stems.count(stem) == 1
        else f"group_{index}": team
        for index, (stem, team) in enumerate(zip(stems, teams, strict=True))
    }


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


def refuse_running_statistics(layer: object) -> None:
    """For each wrapper or transform of an environment, whoever put it there."""
    if any(kind.__name__ in _KEEP_STATISTICS for kind in type(layer).__mro__):
        raise SetupError(
            f"{type(layer).__name__} would keep other statistics in each copy, and none in a "
            "checkpoint. Drop it: policy.normalize_vectors and policy.normalize_values do its job."
        )


def checking_kwargs(env: EnvSettings) -> AbstractContextManager[None]:
    """To go around the call that makes an environment."""
    fix = "Set its arguments as env.kwargs.NAME=VALUE."
    if env.render:
        fix = "It can be recorded only if it takes render_mode='rgb_array'."
    return checking_arguments(f"env.id={env.id}", fix)
