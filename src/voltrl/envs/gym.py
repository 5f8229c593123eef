"""Any Gymnasium environment."""

from collections.abc import Sequence
from typing import Any, cast

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Discrete
from gymnasium.vector.utils import concatenate, create_empty_array
from torch import Tensor

from voltrl.envs import single_agent, spaces
from voltrl.envs.contract import BatchedEnv, Tree
from voltrl.envs.layout import AGENTS, Group, Layout
from voltrl.settings import GymSettings, SetupError


class GymEnv(BatchedEnv):
    """Steps its environments one after another.

    Gymnasium's own vector environment is slower, as it merges every step's `info` dicts.
    """

    def __init__(self, settings: GymSettings, seeds: Sequence[int]) -> None:
        envs = [_make(settings) for _ in seeds]
        starts = [env.reset(seed=seed) for env, seed in zip(envs, seeds, strict=True)]
        observations, infos = map(list, zip(*starts, strict=True))
        has_mask_method = envs[0].has_wrapper_attr("action_masks")
        masked = has_mask_method or infos[0].get("action_mask") is not None
        group = Group(envs[0].observation_space, envs[0].action_space, masked=masked)
        super().__init__(Layout({AGENTS: group}), len(seeds))
        self._has_mask_method = has_mask_method
        self._id = settings.id
        self._group = group
        self._envs = envs
        self._observations = observations
        if masked:
            counts = spaces.choice_counts(group.action)
            self._choice_starts = np.cumsum([0, *counts[:-1]])
            self._masks = np.ones((len(envs), 1, sum(counts)), bool)
        for index, info in enumerate(infos):
            self._read_mask(index, info)

    def observe(self) -> Tree:
        space = self._group.observation
        batch: Any
        if spaces.children(space) is None:
            batch = np.array(self._observations)
        else:
            batch = create_empty_array(space, self.num_envs)
            batch = concatenate(space, self._observations, cast(Any, batch))
        view = single_agent.view(space, batch, self.num_envs)
        if self._group.masked:
            view[AGENTS]["action_mask"] = torch.from_numpy(self._masks.copy())
        return view

    def advance(self, actions: dict[str, Tensor]) -> Tree:
        space = self._group.action
        batch = actions[AGENTS].numpy()[:, 0]
        each = batch.tolist() if isinstance(space, Discrete) else batch.astype(space.dtype)
        results = []
        for index, (env, action) in enumerate(zip(self._envs, each, strict=True)):
            self._observations[index], reward, terminated, truncated, info = env.step(action)
            results.append((np.asarray(reward).item(), bool(terminated), bool(truncated)))
            if not (terminated or truncated):
                self._read_mask(index, info)
        return single_agent.outcome(*zip(*results, strict=True))

    def restart(self, which: Tensor) -> None:
        for index in which.nonzero()[:, 0].tolist():
            self._observations[index], info = self._envs[index].reset()
            self._read_mask(index, info)

    def release(self) -> None:
        for env in self._envs:
            env.close()

    def _read_mask(self, index: int, info: dict[str, Any]) -> None:
        given = info.get("action_mask")
        if given is None and self._has_mask_method:
            given = self._envs[index].get_wrapper_attr("action_masks")()
        if (given is not None) != self._group.masked:
            raise SetupError(
                f"{self._id} gives info['action_mask'] only at times. "
                "Give it after every reset and every step."
            )
        if given is None:
            return
        mask = spaces.read_mask(given, 1, self._masks.shape[-1])[0]
        if not np.logical_or.reduceat(mask, self._choice_starts).all():
            raise SetupError(
                f"{self._id} gave an action mask that allows nothing. "
                "Allow at least one option of each choice until the episode ends."
            )
        self._masks[index, 0] = mask


def _make(settings: GymSettings) -> gymnasium.Env:
    arguments = {"max_episode_steps": settings.max_episode_steps, **settings.kwargs}
    try:
        return gymnasium.make(settings.id, **arguments)
    except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv) as error:
        raise SetupError(
            f"env.id={settings.id}: {error}\n"
            "For an environment of your own, name the module that registers it: "
            "env.id=my_module:MyEnv-v0."
        ) from error
    except (gymnasium.error.Error, ImportError) as error:
        raise SetupError(
            f"env.id={settings.id}: {error}\nCheck the spelling, and install what it needs."
        ) from error
    except TypeError as error:
        if "argument" not in str(error):
            raise
        cause = str(error).partition(" was raised from")[0]
        raise SetupError(
            f"env.id={settings.id}: {cause}. Set its arguments as +env.kwargs.NAME=VALUE."
        ) from error
