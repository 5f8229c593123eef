"""The maze as a `BatchedEnv`."""

from collections.abc import Sequence

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from voltrl.envs.contract import BatchedEnv, Tree
from voltrl.envs.env_spec import AGENTS, AgentGroup, EnvSpec
from voltrl.tasks.maze.settings import MazeSettings

# Distances in cells from the centre.
_EDGE, _WALL, _WALL_ENDS = 72, 30, 58
_LIP_LENGTH = 12
_REWARD_PER_CELL = 7.0
_MOVES = torch.cartesian_prod(torch.arange(-1, 2), torch.arange(-1, 2))
_PIXELS_PER_CELL = 3


def _blocked() -> Tensor:
    """Flags the blocked cells [x, y]: a border, and on each side a wall whose ends curl in."""
    y = torch.arange(-_EDGE - 1, _EDGE + 2).abs()
    x = y[:, None]
    wall = (x == _WALL) & (y <= _WALL_ENDS)
    lips = (y == _WALL_ENDS) & (x <= _WALL) & (x >= _WALL - _LIP_LENGTH)
    return wall | lips | (x > _EDGE) | (y > _EDGE)


class MazeEnv(BatchedEnv):
    """A walker that is paid for moving right. Action 3·(dx + 1) + (dy + 1) moves it by a cell."""

    def __init__(self, settings: MazeSettings, seeds: Sequence[int]) -> None:
        walker = AgentGroup(Box(-1, 1, (2,)), Discrete(len(_MOVES)))
        spec = EnvSpec({AGENTS: walker}, metrics=("escaped",))
        super().__init__(spec, len(seeds), settings.max_episode_steps)
        self._blocked = _blocked()
        self._places = torch.zeros(len(seeds), 1, 2, dtype=torch.int64)

    def observe(self) -> Tree:
        return {AGENTS: {"observation": self._places / _EDGE}}

    def step_envs(self, actions: dict[str, Tensor]) -> Tree:
        moves = _MOVES[actions[AGENTS]]
        moves[self._blocked[(self._places + moves + _EDGE + 1).unbind(2)]] = 0
        self._places = self._places + moves
        return {
            "done": torch.zeros(self.num_envs, dtype=torch.bool),
            "metrics": {"escaped": (self._places[:, 0, 0] > _WALL).float()},
            AGENTS: {"reward": _REWARD_PER_CELL * moves[..., 0]},
        }

    def reset_envs(self, which: Tensor) -> None:
        self._places = self._places.masked_fill(which[:, None, None], 0)

    def reseed(self, seeds: Sequence[int]) -> None:
        """Restart. The maze draws no random numbers, so every seed is obeyed."""
        super().reseed(seeds)

    def save_simulation(self) -> Tree:
        return {"places": self._places}

    def load_simulation(self, saved: Tree) -> None:
        self._places = saved["places"]

    def render(self) -> np.ndarray:
        cells = np.where(self._blocked.numpy()[..., None], 40, [245, 245, 245]).astype(np.uint8)
        x, y = (self._places[0, 0] + _EDGE + 1).tolist()
        cells[x - 1 : x + 2, y - 1 : y + 2] = (214, 39, 40)
        return np.rot90(cells).repeat(_PIXELS_PER_CELL, 0).repeat(_PIXELS_PER_CELL, 1)
