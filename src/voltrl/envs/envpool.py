"""EnvPool's single-agent tasks. TorchRL's own wrapper records each reset as a transition."""

from collections.abc import Sequence
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor

from voltrl.envs import single_agent, spaces
from voltrl.envs.contract import BatchedEnv, Tree
from voltrl.envs.layout import AGENTS, Group, Layout
from voltrl.settings import EnvPoolSettings, SetupError
from voltrl.settings.checks import missing_extra, suggest


class EnvPoolEnv(BatchedEnv):
    def __init__(self, settings: EnvPoolSettings, seeds: Sequence[int]) -> None:
        try:
            import envpool
        except ModuleNotFoundError as error:
            raise missing_extra("env=envpool", "envpool") from error
        tasks = envpool.list_all_envs()
        if settings.id not in tasks:
            hint = suggest(settings.id, tasks)
            raise SetupError(f"env.id={settings.id} is not an EnvPool task. {hint}")
        arguments = {"num_threads": min(len(seeds), torch.get_num_threads()), **settings.kwargs}
        if settings.max_episode_steps is not None:
            arguments["max_episode_steps"] = settings.max_episode_steps
        if settings.render:
            arguments["render_mode"] = "rgb_array"
        try:
            pool = envpool.make_gymnasium(
                settings.id, num_envs=len(seeds), seed=list(seeds), **arguments
            )
        except (ImportError, TypeError, ValueError) as error:
            raise SetupError(
                f"EnvPool cannot make env.id={settings.id}: {error}\n"
                "Check env.kwargs, and install any library that it names."
            ) from error
        if pool.config["max_num_players"] > 1:
            raise SetupError(f"env.id={settings.id} has several players. Choose a one-player task.")
        group = Group(pool.observation_space, pool.action_space)
        # Some tasks, such as Procgen's, take a time limit and ignore it.
        super().__init__(Layout({AGENTS: group}), len(seeds), settings.max_episode_steps)
        self._group = group
        self._pool = pool
        self._observations, _ = pool.reset()

    def observe(self) -> Tree:
        return single_agent.view(self._group.observation, self._observations, self.num_envs)

    def advance(self, actions: dict[str, Tensor]) -> Tree:
        batch = actions[AGENTS].numpy()[:, 0].astype(self._group.action.dtype)
        self._observations, *results, _ = self._pool.step(batch)
        return single_agent.outcome(*results)

    def restart(self, which: Tensor) -> None:
        fresh, info = self._pool.reset(np.flatnonzero(which.numpy()).astype(np.int32))
        # The last observations have been handed out, so the new ones go into a copy.
        self._observations = deepcopy(self._observations)
        for path, _ in spaces.leaves(self._group.observation):
            spaces.pick(self._observations, path)[info["env_id"]] = spaces.pick(fresh, path)

    def picture(self) -> np.ndarray:
        try:
            return self._pool.render()[0]
        except RuntimeError as error:
            raise SetupError(f"EnvPool cannot draw this task: {error}") from error

    def release(self) -> None:
        self._pool.close()
