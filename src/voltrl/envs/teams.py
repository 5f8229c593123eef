"""Sorting the named agents of a multi-agent library into groups."""

import re
from collections.abc import Hashable, Mapping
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
    stems = [re.sub(r"[_ -]?\d+$", "", str(team[0])) for team in teams]
    return {
        stem
        if stem and stem not in ROOT_KEYS and stems.count(stem) == 1
        else f"group_{index}": team
        for index, (stem, team) in enumerate(zip(stems, teams, strict=True))
    }
