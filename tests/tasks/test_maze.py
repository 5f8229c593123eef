import numpy as np
import pytest
from harness import play

from voltrl.settings import MazeSettings
from voltrl.tasks.maze.env import MazeEnv

LEFT, DOWN, STAY, UP, RIGHT, UP_RIGHT = 1, 3, 4, 5, 7, 8


@pytest.mark.parametrize(
    ("moves", "score"),
    [
        ([RIGHT] * 200, 203),
        ([LEFT] * 200, -203),
        ([UP_RIGHT] * 200, 203),
        ([RIGHT] * 29 + [UP] * 70 + [RIGHT] * 101, 203),
        ([UP] * 58 + [RIGHT] * 142, 7 * 17),
        ([UP] * 59 + [RIGHT] * 141, 504),
        ([DOWN] * 99 + [RIGHT] * 31 + [STAY] * 70, 7 * 31),
    ],
)
def test_walks_by_hand(moves, score):
    steps = play(MazeEnv(MazeSettings(), [0]), np.reshape(moves, (-1, 1, 1)))[0]["next"]
    assert steps["agents", "reward"].sum() == score
    assert steps["done"].nonzero().tolist() == [[199]]
    assert steps["metrics", "escaped"][-1] == (score > 210)
