"""Any PettingZoo environment."""

import pkgutil
from collections.abc import Mapping, Sequence
from copy import deepcopy
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from voltrl.envs import spaces
from voltrl.envs.adapting import checked_frame, checking_kwargs, group_by_spaces, sides_of
from voltrl.envs.contract import BatchedEnv, Tree
from voltrl.envs.env_spec import AgentGroup, EnvSpec
from voltrl.envs.saving import from_stored, offers_state, to_stored
from voltrl.settings import PettingZooSettings, SetupError
from voltrl.settings.checks import missing_extra, suggest
from voltrl.settings.importing import factories, find_object, import_object
from voltrl.settings.memory import within_memory


class PettingZooEnv(BatchedEnv):
    """Steps its environments one after another. Each possible agent has a slot of its own."""

    def __init__(self, settings: PettingZooSettings, seeds: Sequence[int]) -> None:
        envs = [_make(settings) for _ in within_memory(seeds, settings)]
        starts = [env.reset(seed=seed) for env, seed in zip(envs, seeds, strict=True)]
        first = envs[0]
        own = {
            agent: (first.observation_space(agent), first.action_space(agent))
            for agent in first.possible_agents
        }
        teams = group_by_spaces(own)
        groups = {
            name: AgentGroup(
                *own[team[0]],
                agents=len(team),
                masked=_is_masked(
                    *own[team[0]], [a for a in team if a in first.agents], starts[0][1]
                ),
                takes_turns=True,
                sides=sides_of(team, own),
            )
            for name, team in teams.items()
        }
        state = _state_space(first) if settings.use_state else None
        super().__init__(EnvSpec(groups, state=state), len(seeds), settings.max_episode_steps)
        self.steps_per_second = getattr(first, "metadata", {}).get("render_fps", 30)
        if isinstance(first, OneAtATime) and all(group.sides for group in groups.values()):
            self.default_opponent = "random"
        self._id = settings.id
        self._envs = envs
        # A wrapper of the user's may have a state of its own, and so must offer the whole.
        self._games = [env if settings.wrappers else getattr(env, "unwrapped", env) for env in envs]
        self._teams = teams
        self._group_of = {agent: groups[name] for name, team in teams.items() for agent in team}
        # An agent that has not appeared yet must still show something that is in its space.
        stand_ins = {agent: _any_member(space) for agent, (space, _) in own.items()}
        self._observations = [dict(stand_ins) for _ in envs]
        self._masks: list[dict[Any, np.ndarray]] = [{} for _ in envs]
        self._live: list[set[Any]] = [set() for _ in envs]
        for index, (observations, infos) in enumerate(starts):
            self._read(index, observations, infos, ended=set())

    def observe(self) -> Tree:
        view: Tree = {}
        for name, team in self._teams.items():
            group, slots = self.env_spec.groups[name], (self.num_envs, len(team))
            each = [seen[agent] for seen in self._observations for agent in team]
            view[name] = {
                "observation": spaces.stack(group.observation, each, slots),
                "active_mask": torch.tensor(
                    [[agent in live for agent in team] for live in self._live]
                ),
            }
            if group.masked:
                anything = np.ones(sum(spaces.choice_counts(group.action)), bool)
                masks = [[own.get(agent, anything) for agent in team] for own in self._masks]
                view[name]["action_mask"] = torch.from_numpy(np.array(masks))
        if self.shows_own_state:
            assert self.env_spec.state is not None
            states = [env.state() for env in self._envs]
            view["state"] = spaces.stack(self.env_spec.state, states, (self.num_envs,))
        return view

    def step_envs(self, actions: dict[str, Tensor]) -> Tree:
        chosen: dict[Any, Any] = {}
        for name, team in self._teams.items():
            space, batch = self.env_spec.groups[name].action, actions[name].numpy().swapaxes(0, 1)
            each = batch.tolist() if isinstance(space, Discrete) else batch.astype(space.dtype)
            chosen.update(zip(team, each, strict=True))
        results = []
        for index, (env, live) in enumerate(zip(self._envs, self._live, strict=True)):
            moves = {agent: chosen[agent][index] for agent in env.agents if agent in live}
            observations, reward, terminated, truncated, infos = env.step(moves)
            results.append({"reward": reward, "terminated": terminated, "truncated": truncated})
            ended = {agent for flags in (terminated, truncated) for agent in flags if flags[agent]}
            self._read(index, observations, infos, ended)
        outcome: Tree = {"done": torch.tensor([not live for live in self._live])}
        for name, team in self._teams.items():
            outcome[name] = {}
            for key, dtype in {"reward": "f4", "terminated": "?", "truncated": "?"}.items():
                table = [[np.asarray(own[key].get(a, 0)).item() for a in team] for own in results]
                outcome[name][key] = torch.from_numpy(np.array(table, dtype))
        return outcome

    def reset_envs(self, which: Tensor) -> None:
        for index in which.nonzero()[:, 0].tolist():
            observations, infos = self._envs[index].reset()
            self._read(index, observations, infos, ended=set())

    def save_simulation(self) -> Tree | None:
        if not offers_state(self._games[0]):
            return None
        states = [game.state_dict() for game in self._games]
        return to_stored([states, self._observations, self._masks, self._live])

    def load_simulation(self, saved: Tree) -> None:
        states, self._observations, self._masks, self._live = from_stored(saved)
        for game, state in zip(self._games, states, strict=True):
            game.load_state_dict(state)

    def render(self) -> np.ndarray:
        return checked_frame(self._id, self._envs[0].render)

    def close_envs(self) -> None:
        for env in self._envs:
            env.close()

    def _read(self, index: int, observations: Mapping, infos: Mapping, ended: set[Any]) -> None:
        live = self._live[index] = set(self._envs[index].agents) - ended
        if strangers := live - self._group_of.keys():
            raise SetupError(f"{self._id} brought in {strangers.pop()}. Add it to possible_agents.")
        self._observations[index].update(observations)
        for agent in live:
            group, seen = self._group_of[agent], self._observations[index][agent]
            given = seen.get("action_mask") if isinstance(seen, Mapping) else None
            given = infos.get(agent, {}).get("action_mask") if given is None else given
            expected = group.masked and (given is not None or agent in self._masks[index])
            mask = spaces.checked_mask(self._id, given, group.action, expected)
            if mask is not None:
                self._masks[index][agent] = mask


def _make(settings: PettingZooSettings) -> Any:
    if find_spec("pettingzoo") is None:
        raise missing_extra("env=pettingzoo", "pettingzoo")
    found = import_object(settings.id, "env.id=", lambda: _hint(settings.id))
    make = getattr(found, "parallel_env", None) or getattr(found, "env", found)
    if not callable(make):
        raise SetupError(
            f"env.id={settings.id} has no parallel_env or env. Name a module that has, or "
            "my_module:MyEnv for a class or function that makes an environment."
        )
    arguments = {**settings.kwargs, **({"render_mode": "rgb_array"} if settings.render else {})}
    try:
        with checking_kwargs(settings):
            env = make(**arguments)
    except ImportError as error:
        raise SetupError(f"env.id={settings.id}: {error}") from error
    for wrapper in factories("env.wrappers", settings.wrappers):
        env = wrapper(env)
    if not hasattr(env, "possible_agents"):
        raise SetupError(f"env.id={settings.id} has no possible_agents. List them all there.")
    return OneAtATime(env) if hasattr(env, "agent_iter") else env


def _hint(name: str) -> str:
    """Versions are part of these names, and a library's next release often retires one."""
    package = name.rpartition(".")[0]
    if not (folders := getattr(find_object(package), "__path__", None)):
        return "Check the spelling, and install what it needs."
    modules = pkgutil.iter_modules(folders)
    others = {f"{package}.{module.name}" for module in modules if not module.ispkg} - {name}
    return f"Install what it needs, or check the name. {suggest(name, others)}"


def _is_masked(observation: Space, action: Space, present: list[Any], infos: Mapping) -> bool:
    if not present:
        # There is no telling yet, and a mask that allows everything does no harm.
        return not isinstance(action, Box)
    in_info = any(infos.get(agent, {}).get("action_mask") is not None for agent in present)
    return in_info or "action_mask" in (spaces.children(observation) or {})


def _state_space(env: Any) -> Space | None:
    try:
        space = env.state_space
        env.state()
    except (AttributeError, NotImplementedError):
        return None
    return space


def _any_member(space: Space) -> Any:
    space = deepcopy(space)
    space.seed(0)
    return space.sample()


class OneAtATime:
    """Makes a turn-based (AEC) game look like a parallel one, whose `agents` are to move now."""

    def __init__(self, game: Any) -> None:
        self._game = game

    def __getattr__(self, name: str) -> Any:
        return getattr(self._game, name)

    @property
    def unwrapped(self) -> Any:
        return getattr(self._game, "unwrapped", self._game)

    @property
    def agents(self) -> list[Any]:
        return [self._game.agent_selection] if self._game.agents else []

    def reset(self, seed: int | None = None) -> tuple[dict, dict]:
        self._game.reset(seed=seed)
        return self._observations(), dict(self._game.infos)

    def step(self, moves: dict[Any, Any]) -> tuple[dict, ...]:
        game = self._game
        game.step(moves[game.agent_selection])
        tables = (game.rewards, game.terminations, game.truncations, game.infos)
        rewards, terminated, truncated, infos = map(dict, tables)
        observations = self._observations()
        # An agent that has ended gets one more turn, only to be taken out.
        while any(game.terminations[agent] or game.truncations[agent] for agent in self.agents):
            game.step(None)
        return observations, rewards, terminated, truncated, infos

    def _observations(self) -> dict[Any, Any]:
        # Also of those who wait: a time limit may make it their last.
        return {agent: self._game.observe(agent) for agent in self._game.agents}
