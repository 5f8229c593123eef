"""Atari games on ale-py's native vector environment.

The id names one of ale-py's ROMs, and a new game's stack repeats its first frame. Reported returns
are the game's points over all its lives, whatever the learner is shown. A greedy policy can stall a
game, so the tuned settings evaluate with sampled actions, except on Pong. Pong's evaluate only once
the policy nearly wins, so plot its `train/return`.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from ale_py import roms
from ale_py.vector_env import AtariVectorEnv
from gymnasium.spaces import Box
from torch import Tensor

from voltrl.envs.adapters.common import single_agent_outcome, single_agent_view
from voltrl.envs.contract import BatchedEnv, Tree
from voltrl.envs.env_spec import AGENTS, AgentGroup, EnvSpec
from voltrl.settings import AtariSettings, SetupError
from voltrl.utils.errors import suggest

# ale-py ships these ROMs, but exits the process when it is given one.
_TWO_PLAYER_ONLY = {"combat", "joust", "maze_craze", "warlords"}
_LINES = 210
_WHOLE_SCREEN = {"grayscale": False, "stack_num": 1, "img_height": _LINES, "img_width": 160}


class AtariEnv(BatchedEnv):
    """A batch of one Atari game. Rewards are the game's points, and an episode is a whole game."""

    size_settings = ("frame_size", "frame_stack")
    reserved_per_env = 10**7
    _info: dict[str, np.ndarray]

    @staticmethod
    def bytes_per_env(settings: AtariSettings) -> int:
        # The emulator, its frames, and the four arrays in which a Box keeps their bounds.
        return 10**6 + 5 * settings.frame_stack * settings.frame_size**2

    def __init__(self, settings: AtariSettings, seeds: Sequence[int]) -> None:
        games = set(roms.get_all_rom_ids()) - _TWO_PLAYER_ONLY
        if settings.id not in games:
            hint = suggest(settings.id.lower(), games)
            raise SetupError(f"env.id={settings.id} is not the ROM of a one-player game. {hint}")
        # ale-py cannot crop, so it is asked for a height that leaves a square after cropping.
        size = settings.frame_size
        zoom = size / (_LINES - settings.crop_top - settings.crop_bottom)
        above, below = round(settings.crop_top * zoom), round(settings.crop_bottom * zoom)
        emulators = _emulators(settings, len(seeds), img_height=above + size + below)
        frames = Box(0, 255, (settings.frame_stack, size, size), np.uint8)
        group = AgentGroup(frames, emulators.single_action_space)
        super().__init__(EnvSpec({AGENTS: group}), len(seeds), settings.max_episode_steps)
        self._terminal_on_life_loss = settings.terminal_on_life_loss
        self._terminal_on_reward = settings.terminal_on_reward
        self._emulators, self._space, self._kept = emulators, frames, slice(above, above + size)
        self.steps_per_second = 60 / settings.frame_skip
        # The vector environment shows only what agents see, so pictures come from a twin in colour.
        self._twin = _emulators(settings, len(seeds), **_WHOLE_SCREEN) if settings.render else None
        self.reseed(seeds)

    def observe(self) -> Tree:
        # ale-py pads a new game's stack with black frames. Such outliers would swamp the pixel
        # statistics, so the first frame stands in for them.
        padding = self._frames.shape[1] - 1 - self.episode_steps.numpy()
        for index in np.flatnonzero(padding > 0):
            self._frames[index, : padding[index]] = self._frames[index, padding[index]]
        return single_agent_view(self._space, self._frames[:, :, self._kept], self.num_envs)

    def step_envs(self, actions: dict[str, Tensor]) -> Tree:
        lives = self._info["lives"]
        moves = actions[AGENTS].numpy()[:, 0]
        self._frames, *results, self._info = self._emulators.step(moves)
        if self._twin is not None:
            self._screens, *_ = self._twin.step(moves)
        outcome = single_agent_outcome(*results)
        self.info_stats.record_batch(self._info)
        if self._terminal_on_life_loss:
            outcome[AGENTS]["terminated"] |= torch.from_numpy(self._info["lives"] < lives)[:, None]
        if self._terminal_on_reward:
            outcome[AGENTS]["terminated"] |= outcome[AGENTS]["reward"] != 0
        return outcome

    def reset_envs(self, which: Tensor) -> None:
        self._reset_emulators(options={"reset_mask": which.numpy()})

    def reseed(self, seeds: Sequence[int]) -> None:
        self._reset_emulators(seed=np.array(seeds))

    def render(self) -> np.ndarray:
        return self._screens[0, -1]

    def close_envs(self) -> None:
        self._emulators.close()
        if self._twin is not None:
            self._twin.close()

    def _reset_emulators(self, **arguments: Any) -> None:
        self._frames, self._info = self._emulators.reset(**arguments)
        if self._twin is not None:
            self._screens, _ = self._twin.reset(**arguments)


class _Emulators(AtariVectorEnv):
    # ale-py would write its autoreset mode into the dict that all vector environments inherit.
    metadata: ClassVar[dict[str, Any]] = {}


def _emulators(settings: AtariSettings, count: int, **changes: Any) -> AtariVectorEnv:
    arguments: dict[str, Any] = {
        "num_threads": min(count, torch.get_num_threads()),
        "frameskip": settings.frame_skip,
        "stack_num": settings.frame_stack,
        "img_width": settings.frame_size,
        "maxpool": settings.frame_skip > 1,
        "noop_max": settings.noop_max,
        "repeat_action_probability": settings.sticky_actions,
        "use_fire_reset": settings.fire_on_reset,
        "full_action_space": settings.full_action_space,
        "reward_clipping": False,
    }
    # In its default autoreset mode, ale-py shows a game's last frame and waits for `reset_envs`.
    return _Emulators(settings.id, count, **arguments | changes)
