"""PettingZoo's environments, both parallel and turn-based (AEC).

Agents may leave, and may join if they are in `possible_agents`. A mask is read from `action_mask`
in the observation or in the agent's `info`. An `env.max_episode_steps` beyond the game's own
`max_cycles` is refused.

Agents with equal spaces form a group, even on opposite sides. A lone group is called `agents`.
Otherwise `adversary_0` and `adversary_1` form `adversary`, and a name that would clash with
another, or with a key of voltrl's or TorchRL's, becomes `group_<n>`.
"""

import pkgutil
from collections.abc import Mapping, Sequence
from copy import deepcopy
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from voltrl.envs import spaces
from voltrl.envs.adapters.common import (
    broken_step,
    call_maker,
    checked_frame,
    checking_kwargs,
    for_one_copy,
    group_by_spaces,
    make_copies,
    reset,
    sides_of,
)
from voltrl.envs.contract import BatchedEnv, Tree
from voltrl.envs.env_spec import AgentGroup, EnvSpec
from voltrl.envs.layers import layers, refuse_running_statistics, replace_time_limits
from voltrl.envs.masks import checked_mask, last_mask
from voltrl.envs.saving import from_stored, offers_state, to_stored
from voltrl.envs.spaces import learnable
from voltrl.settings import PettingZooSettings, SetupError
from voltrl.utils.errors import missing_extra, suggest
from voltrl.utils.imports import factories, find_object, import_object

_TABLES = ("rewards", "terminations", "truncations", "infos")


class PettingZooEnv(BatchedEnv):
    """Copies of a PettingZoo environment, stepped in turn. Each possible agent has a fixed slot."""

    def __init__(self, settings: PettingZooSettings, seeds: Sequence[int]) -> None:
        envs, starts = make_copies(
            settings,
            seeds,
            lambda seed: _make(settings, seed),
            lambda env, seed: deepcopy(reset(settings.id, env, seed=seed)),
        )
        first = envs[0]
        own = {agent: _spaces(settings, first, agent) for agent in first.possible_agents}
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
        state = None if state is None else learnable(state, settings.max_items)
        super().__init__(EnvSpec(groups, state=state), len(seeds), settings.max_episode_steps)
        self.steps_per_second = getattr(first, "metadata", {}).get("render_fps", 30)
        if isinstance(first, OneAtATime) and all(group.sides for group in groups.values()):
            self.default_opponent = "random"
        self._id = settings.id
        self._envs = envs
        # A user's wrapper may have a state too, so then the outermost one must save it all.
        self._games = [env if settings.wrappers else getattr(env, "unwrapped", env) for env in envs]
        self._teams = teams
        self._group_of = {agent: groups[name] for name, team in teams.items() for agent in team}
        self._slots = {a: (name, n) for name, team in teams.items() for n, a in enumerate(team)}
        self._copy = {agent: spaces.copier(space) for agent, (space, _) in own.items()}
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
            copy = spaces.copier(self.env_spec.state)
            states = [copy(env.state()) for env in self._envs]
            view["state"] = spaces.stack(self.env_spec.state, states, (self.num_envs,))
        return view

    def step_envs(self, actions: dict[str, Tensor]) -> Tree:
        chosen: dict[Any, Any] = {}
        for name, team in self._teams.items():
            each = spaces.one_by_one(self.env_spec.groups[name].action, actions[name].flatten(0, 1))
            chosen |= {agent: each[slot :: len(team)] for slot, agent in enumerate(team)}
        results = []
        for index, (env, live) in enumerate(zip(self._envs, self._live, strict=True)):
            moves = {agent: chosen[agent][index] for agent in env.agents if agent in live}
            observations, reward, terminated, truncated, infos = self._checked_step(env.step(moves))
            # The tables are copied, since the environments may share one dict.
            tables = {"reward": reward, "terminated": terminated, "truncated": truncated}
            results.append({key: _numbers(self._id, key, table) for key, table in tables.items()})
            for agent in filter(self._slots.__contains__, infos):
                self.info_stats.record(index, infos[agent], self._slots[agent], agent in moves)
            ended = {agent for flags in (terminated, truncated) for agent in flags if flags[agent]}
            self._read(index, observations, infos, ended)
        outcome: Tree = {"done": torch.tensor([not live for live in self._live])}
        for name, team in self._teams.items():
            outcome[name] = {}
            for key, dtype in {"reward": "f4", "terminated": "?", "truncated": "?"}.items():
                table = [[own[key].get(agent, 0) for agent in team] for own in results]
                outcome[name][key] = torch.from_numpy(np.array(table, dtype))
        return outcome

    def reset_envs(self, which: Tensor) -> None:
        for index in which.nonzero()[:, 0].tolist():
            options = self.reset_options(index)
            self._read(index, *reset(self._id, self._envs[index], **options), ended=set())

    def reseed(self, seeds: Sequence[int]) -> None:
        for index, (env, seed) in enumerate(zip(self._envs, seeds, strict=True)):
            self._read(index, *reset(self._id, env, seed=seed), ended=set())

    def simulators(self) -> list[Any]:
        return [env.env if isinstance(env, OneAtATime) else env for env in self._envs]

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

    def _checked_step(self, step: Any) -> Any:
        if not isinstance(step, tuple | list) or len(step) != 5:
            raise broken_step(self._id, step)
        if not all(isinstance(x, Mapping) for x in step) or not all(
            isinstance(x, Mapping) for agent, x in step[4].items() if agent in self._slots
        ):
            raise SetupError(
                f"{self._id}'s step must give five dicts by agent, with a dict as each info."
            )
        return step

    def _read(self, index: int, observations: Mapping, infos: Mapping, ended: set[Any]) -> None:
        """Note who is to act in one environment, and copy the agents' observations and masks."""
        live = self._live[index] = set(self._envs[index].agents) - ended
        if strangers := live - self._group_of.keys():
            raise SetupError(f"{self._id} brought in {strangers.pop()}. Add it to possible_agents.")
        if not isinstance(observations, Mapping):
            raise SetupError(f"{self._id} must give its observations in a dict by agent.")
        for agent, seen in observations.items():
            if agent in self._copy and seen is not None:
                self._observations[index][agent] = self._copy[agent](seen)
        for agent in live | (ended & self._masks[index].keys()):
            group = self._group_of[agent]
            seen = observations.get(agent, self._observations[index][agent])
            given = seen.get("action_mask") if isinstance(seen, Mapping) else None
            given = infos.get(agent, {}).get("action_mask") if given is None else given
            if agent in ended:
                self._masks[index][agent] = last_mask(given, group.action)
                continue
            expected = group.masked and (given is not None or agent in self._masks[index])
            mask = checked_mask(self._id, given, group.action, expected)
            if mask is not None:
                self._masks[index][agent] = mask


def _make(settings: PettingZooSettings, seed: int) -> Any:
    """Make one environment with its wrappers. A turn-based game is made to look parallel."""
    if find_spec("pettingzoo") is None:
        raise missing_extra("env=pettingzoo", "pettingzoo")
    found = import_object(settings.id, "env.id=", lambda: _hint(settings.id))
    make = getattr(found, "parallel_env", None) or getattr(found, "env", found)
    if not callable(make):
        raise SetupError(
            f"env.id={settings.id} has no parallel_env or env. Name a module that has, or "
            "my_module:MyEnv for a class or function that makes an environment."
        )
    settings = for_one_copy(settings, make, seed)
    arguments = {**settings.kwargs, **({"render_mode": "rgb_array"} if settings.render else {})}
    try:
        with checking_kwargs(settings):
            env = call_maker(make, arguments)
    except ImportError as error:
        raise SetupError(f"env.id={settings.id}: {error}") from error
    for wrapper in factories("env.wrappers", settings.wrappers):
        env = wrapper(env)
    if not hasattr(env, "possible_agents"):
        raise SetupError(f"env.id={settings.id} has no possible_agents. List them all there.")
    refuse_running_statistics(env)
    if settings.max_episode_steps is not None:
        replace_time_limits(env, settings.max_episode_steps)
        _refuse_fewer_cycles(settings, env, settings.max_episode_steps)
    return OneAtATime(env) if hasattr(env, "agent_iter") else env


def _refuse_fewer_cycles(settings: PettingZooSettings, env: Any, limit: int) -> None:
    """Refuse a time limit beyond the game's own `max_cycles`, which no wrapper can raise."""
    steps_per_cycle = len(env.possible_agents) if hasattr(env, "agent_iter") else 1
    for layer in layers(env):
        cycles = getattr(layer, "__dict__", {}).get("max_cycles")
        if isinstance(cycles, int) and 0 < cycles * steps_per_cycle < limit:
            raise SetupError(
                f"{settings.id} ends its episodes at max_cycles={cycles}, before "
                f"env.max_episode_steps={limit}. Raise env.kwargs.max_cycles instead."
            )


def _spaces(settings: PettingZooSettings, env: Any, agent: Any) -> tuple[Space, Space]:
    try:
        seen, action = env.observation_space(agent), env.action_space(agent)
    except (AttributeError, KeyError, TypeError) as error:
        seen = action = error
    if not (isinstance(seen, Space) and isinstance(action, Space)):
        raise SetupError(
            f"{settings.id} has no spaces for {agent}. Give it the methods "
            "observation_space(agent) and action_space(agent), which return Gymnasium's."
        )
    spaces.check_action_space(action)
    return learnable(seen, settings.max_items), action


def _numbers(env_id: str, name: str, table: Mapping) -> dict[Any, float]:
    """A step's rewards or flags, as one float for each agent."""
    try:
        return {agent: float(np.asarray(number).item()) for agent, number in table.items()}
    except (TypeError, ValueError) as error:
        raise SetupError(
            f"{env_id} gave {table!r:.80} as {name}. Give each agent one number."
        ) from error


def _hint(name: str) -> str:
    """Advice for an id that cannot be imported. A release often retires a version in the name."""
    package = name.rpartition(".")[0]
    if not (folders := getattr(find_object(package), "__path__", None)):
        return "Check the spelling, and install what it needs."
    modules = pkgutil.iter_modules(folders)
    others = {f"{package}.{module.name}" for module in modules if not module.ispkg} - {name}
    return f"Install what it needs, or check the name. {suggest(name, others)}"


def _is_masked(observation: Space, action: Space, present: list[Any], infos: Mapping) -> bool:
    """Whether a group has action masks, judged by its agents that are `present` at the start."""
    if not present:
        # The group's agents join later, and a mask that allows everything does no harm.
        return bool(spaces.choice_counts(action))
    in_info = any(infos.get(agent, {}).get("action_mask") is not None for agent in present)
    return in_info or "action_mask" in (spaces.children(observation) or {})


def _state_space(env: Any) -> Space | None:
    """The space of `state()`, or None if the environment does not implement it."""
    try:
        space = env.state_space
        env.state()
    except (AttributeError, NotImplementedError):
        return None
    return space


def _any_member(space: Space) -> Any:
    """A fixed value of the space, sampled without touching the space's own generator."""
    space = deepcopy(space)
    space.seed(0)
    return space.sample()


class OneAtATime:
    """Makes a turn-based game look like a parallel one, whose `agents` are the one to move now."""

    def __init__(self, game: Any) -> None:
        self.env = game

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    @property
    def agents(self) -> list[Any]:
        return [self.env.agent_selection] if self.env.agents else []

    def reset(self, seed: int | None = None) -> tuple[dict, dict]:
        self.env.reset(seed=seed)
        if absent := [
            n for n in ("agents", "agent_selection", *_TABLES) if not hasattr(self.env, n)
        ]:
            raise SetupError(
                f"{type(self.unwrapped).__name__} has no {absent[0]}. Set it in reset."
            )
        return self._observations(), dict(self.env.infos)

    def step(self, moves: dict[Any, Any]) -> tuple[dict, ...]:
        game = self.env
        game.step(moves[game.agent_selection])
        rewards, terminated, truncated, infos = (dict(getattr(game, name)) for name in _TABLES)
        observations = self._observations()
        # An agent that has ended gets one more turn, only to be taken out.
        for _ in range(len(game.agents) + 1):
            if not any(
                game.terminations[agent] or game.truncations[agent] for agent in self.agents
            ):
                return observations, rewards, terminated, truncated, infos
            game.step(None)
        raise SetupError(
            f"{type(self.unwrapped).__name__} keeps an agent that has ended. Begin its step with: "
            "if that agent is terminated or truncated, return self._was_dead_step(action)."
        )

    def _observations(self) -> dict[Any, Any]:
        # Agents that wait are observed too, since a time limit may make this their last
        # observation. Each is copied at once, since `observe` may fill the same array for all.
        return {agent: deepcopy(self.env.observe(agent)) for agent in self.env.agents}
