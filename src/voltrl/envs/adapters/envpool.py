"""EnvPool's single-agent tasks and Procgen. TorchRL's wrapper records a reset as a transition.

A mask is read from the observation's `action_mask` or from `info["legal_action_mask"]`. Some of
Jumanji's tasks show one of another form, and need `env.obey_observed_mask=false`.

Procgen needs Qt 5, which on Debian is libqt5gui5 and libqt5core5a. Its observation has the `image`
and the clipped `last_reward`, and `policy=impala` uses both. Training plays `env.num_levels`
levels, and evaluation all those after them, unless `env.eval_levels=training`.
"""

import re
from collections.abc import Sequence
from copy import deepcopy
from ctypes.util import find_library
from dataclasses import replace
from functools import partial

import envpool
import numpy as np
import torch
from envpool.registration import registry
from gymnasium.spaces import Box, Dict, flatdim
from torch import Tensor

from voltrl.envs import spaces
from voltrl.envs.adapters.common import describe, single_agent_outcome, single_agent_view
from voltrl.envs.contract import BatchedEnv, Tree
from voltrl.envs.env_spec import AGENTS, EnvSpec
from voltrl.envs.masks import read_mask, shows_mask
from voltrl.settings import DMCSettings, EnvPoolSettings, ProcgenSettings, SetupError
from voltrl.utils.errors import suggest

# Procgen numbers its levels with signed 32-bit integers.
_LEVELS = 2**31 - 1


class EnvPoolEnv(BatchedEnv):
    """A pool of one of EnvPool's single-agent tasks."""

    def __init__(self, settings: EnvPoolSettings, seeds: Sequence[int]) -> None:
        tasks = envpool.list_all_envs()
        if settings.id not in tasks:
            hint = suggest(settings.id, tasks)
            raise SetupError(f"env.id={settings.id} is not an EnvPool task. {hint}")
        arguments = {"num_threads": min(len(seeds), torch.get_num_threads()), **settings.kwargs}
        if settings.levels == "unseen" and (count := arguments.get("num_levels", 0)) > 0:
            first = arguments.get("start_level", 0) + count
            arguments |= {"start_level": first, "num_levels": _LEVELS - first}
        if settings.max_episode_steps is not None:
            arguments["max_episode_steps"] = settings.max_episode_steps
        if settings.render:
            arguments["render_mode"] = "rgb_array"
        try:
            make_pool = partial(envpool.make_gymnasium, settings.id, num_envs=len(seeds))
            pool = make_pool(seed=list(seeds), **arguments)
        except (ImportError, TypeError, ValueError) as error:
            raise SetupError(
                f"EnvPool cannot make env.id={settings.id}: {error}\n"
                "Check env.kwargs, and install any library that it names."
            ) from error
        if pool.config["max_num_players"] > 1:
            raise SetupError(f"env.id={settings.id} has several players. Choose a one-player task.")
        seen, action, (observations, info) = pool.observation_space, pool.action_space, pool.reset()
        masked = settings.obey_observed_mask and (
            shows_mask(seen, action) or "legal_action_mask" in info
        )
        group = describe(settings, seen, action, masked)[1].groups[AGENTS]
        # Some tasks, such as Procgen's, take a time limit and ignore it.
        super().__init__(EnvSpec({AGENTS: group}), len(seeds), settings.max_episode_steps)
        self._group = group
        self._pool, self._make_pool = pool, partial(make_pool, **arguments)
        self._observations, self._legal = observations, info.get("legal_action_mask")

    def observe(self) -> Tree:
        view = single_agent_view(self._group.observation, self._observations, self.num_envs)
        if self._group.masked:
            given = self._observations["action_mask"] if self._legal is None else self._legal
            flags = read_mask(given, self.num_envs, self._group.action)
            view[AGENTS]["action_mask"] = torch.tensor(flags[:, None])
        return view

    def step_envs(self, actions: dict[str, Tensor]) -> Tree:
        batch = spaces.as_raw(self._group.action, actions[AGENTS][:, 0])
        self._observations, *results, info = self._pool.step(batch)
        self._legal = info.get("legal_action_mask")
        self.info_stats.record_batch({k: x for k, x in info.items() if k != "players"})
        return single_agent_outcome(*results)

    def reset_envs(self, which: Tensor) -> None:
        fresh, info = self._pool.reset(np.flatnonzero(which.numpy()).astype(np.int32))
        # The last observations have been handed out, so the new ones go into a copy.
        self._observations = deepcopy(self._observations)
        for path, _ in spaces.leaves(self._group.observation):
            spaces.pick(self._observations, path)[info["env_id"]] = spaces.pick(fresh, path)
        if self._legal is not None:
            self._legal[info["env_id"]] = info["legal_action_mask"]

    def reseed(self, seeds: Sequence[int]) -> None:
        # A pool takes seeds only when it is made.
        self._pool.close()
        self._pool = self._make_pool(seed=list(seeds))
        self.reset_envs(torch.ones(self.num_envs, dtype=torch.bool))

    def render(self) -> np.ndarray:
        try:
            return self._pool.render()[0]
        except RuntimeError as error:
            raise SetupError(f"EnvPool cannot draw this task: {error}") from error

    def close_envs(self) -> None:
        self._pool.close()


class DMCEnv(EnvPoolEnv):
    """A task of DeepMind Control. Its observation's entries are joined into one vector."""

    def __init__(self, settings: DMCSettings, seeds: Sequence[int]) -> None:
        name = re.sub("[-_]", "", settings.id)
        tasks = {task.lower(): task for task in envpool.list_all_envs() if _is_dmc(task)}
        if (task := tasks.get(f"{name}-v1".lower())) is None:
            raise SetupError(
                f"env.id={settings.id} is not a task of DeepMind Control. Check its spelling, and "
                "write it as DOMAIN-TASK, as in cheetah-run or ball_in_cup-catch."
            )
        limit, render = settings.max_episode_steps, settings.render
        super().__init__(EnvPoolSettings(task, max_episode_steps=limit, render=render), seeds)
        seen = Box(-np.inf, np.inf, (flatdim(self._group.observation),), np.float32)
        self.env_spec = EnvSpec({AGENTS: replace(self._group, observation=seen)})
        self.use_global_state(central=False)

    def observe(self) -> Tree:
        entries = sorted(self._observations.items())
        rows = [x.reshape(self.num_envs, 1, -1) for _, x in entries]
        return {AGENTS: {"observation": torch.from_numpy(np.concatenate(rows, 2, dtype="f4"))}}


def _is_dmc(task: str) -> bool:
    return registry.specs[task][0].endswith(".dmc")


class ProcgenEnv(EnvPoolEnv):
    """A Procgen game, which shows its `image` and the `last_reward` clipped to between -1 and 1."""

    steps_per_second = 15

    def __init__(self, settings: ProcgenSettings, seeds: Sequence[int]) -> None:
        if not find_library("Qt5Gui"):
            raise SetupError(
                "Procgen needs Qt 5's libraries. On Debian or Ubuntu, run: "
                "apt-get install libqt5gui5 libqt5core5a"
            )
        arguments = {"num_levels": settings.num_levels, **settings.kwargs}
        super().__init__(replace(settings, kwargs=arguments), seeds)
        seen = Dict(image=self._group.observation, last_reward=Box(-1, 1, (1,)))
        self.env_spec = EnvSpec({AGENTS: replace(self._group, observation=seen)})
        self.use_global_state(central=False)
        self._last_reward = torch.zeros(len(seeds), 1, 1)

    def observe(self) -> Tree:
        image = super().observe()[AGENTS]["observation"]
        return {AGENTS: {"observation": {"image": image, "last_reward": self._last_reward}}}

    def step_envs(self, actions: dict[str, Tensor]) -> Tree:
        outcome = super().step_envs(actions)
        self._last_reward = outcome[AGENTS]["reward"].clamp(-1, 1)[..., None]
        return outcome

    def reset_envs(self, which: Tensor) -> None:
        super().reset_envs(which)
        self._last_reward = self._last_reward.masked_fill(which[:, None, None], 0)

    def render(self) -> np.ndarray:
        return self.observe()[AGENTS]["observation"]["image"][0, 0].permute(1, 2, 0).numpy()
