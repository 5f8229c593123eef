"""Sorting the named agents of a multi-agent library into groups."""

import re
from collections.abc import Collection, Hashable, Mapping
from typing import TypeVar

from gymnasium import Space

from voltrl.envs.layout import AGENTS, ROOT_KEYS

Agent = TypeVar("Agent", bound=Hashable)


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
