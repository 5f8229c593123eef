"""Procgen, through EnvPool."""

from collections.abc import Sequence
from ctypes.util import find_library
from dataclasses import replace

import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from torch import Tensor

from voltrl.envs.contract import BatchedEnv, Tree
from voltrl.envs.envpool import EnvPoolEnv
from voltrl.envs.layout import AGENTS, Layout
from voltrl.settings import ProcgenSettings, SetupError


class ProcgenEnv(BatchedEnv):
    """Shows the `image`, and the `last_reward` clipped to between -1 and 1."""

    steps_per_second = 15

    def __init__(self, settings: ProcgenSettings, seeds: Sequence[int]) -> None:
        if not find_library("Qt5Gui"):
            raise SetupError(
                "Procgen needs Qt 5's libraries. On Debian or Ubuntu, run: "
                "apt-get install libqt5gui5 libqt5core5a"
            )
        arguments = {"num_levels": settings.num_levels, **settings.kwargs}
        game = EnvPoolEnv(replace(settings, kwargs=arguments), seeds)
        group = game.layout.groups[AGENTS]
        seen = Dict(image=group.observation, last_reward=Box(-1, 1, (1,)))
        layout = Layout({AGENTS: replace(group, observation=seen)})
        super().__init__(layout, len(seeds), settings.max_episode_steps)
        self._game = game
        self._last_reward = torch.zeros(len(seeds), 1, 1)

    def observe(self) -> Tree:
        image = self._game.observe()[AGENTS]["observation"]
        return {AGENTS: {"observation": {"image": image, "last_reward": self._last_reward}}}

    def advance(self, actions: dict[str, Tensor]) -> Tree:
        outcome = self._game.advance(actions)
        self._last_reward = outcome[AGENTS]["reward"].clamp(-1, 1)[..., None]
        return outcome

    def restart(self, which: Tensor) -> None:
        self._game.restart(which)
        self._last_reward = self._last_reward.masked_fill(which[:, None, None], 0)

    def picture(self) -> np.ndarray:
        return self.observe()[AGENTS]["observation"]["image"][0, 0].permute(1, 2, 0).numpy()

    def release(self) -> None:
        self._game.close()
