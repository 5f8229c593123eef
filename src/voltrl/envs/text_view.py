"""A turn-based game as text, for a person who plays it in a terminal."""

from typing import Any

import numpy as np

from voltrl.envs import spaces
from voltrl.envs.contract import BatchedEnv

_PIECES = "XOABCDEF"


class TextView:
    """Shows the game's own `ansi` rendering if it has one, and else the person's observation.

    A task's settings may name a subclass as their `text_view`.

    Args:
        env: a batch of one game.
        group, agent: the person's place in it.
    """

    def __init__(self, env: BatchedEnv, group: str, agent: int) -> None:
        self.env, self.agent, self._group = env, agent, env.env_spec.groups[group]
        game = getattr(outer := env.simulators()[0], "unwrapped", outer)
        self._renders = "ansi" in getattr(game, "metadata", {}).get("render_modes", ())
        if self._renders:
            game.render_mode = "ansi"

    @property
    def asks(self) -> bool:
        """Whether the person now decides for the agent. If not, the policy does."""
        return True

    def name(self, option: int) -> str:
        return str(option + int(spaces.lowest(self._group.action)))

    def option(self, typed: str) -> int | None:
        """The option that a person means by this text, whether or not it is legal."""
        options = range(spaces.choice_counts(self._group.action)[0])
        return next((x for x in options if self.name(x).lower() == typed.lower()), None)

    def position(self, observation: Any, legal: np.ndarray) -> str:
        if self._renders:
            return str(self.env.simulators()[0].render())
        arrays = {
            ".".join(path): np.asarray(spaces.pick(observation, path))
            for path, _ in spaces.leaves(self._group.observation)
            if path != ("action_mask",)
        }
        named = ((f"{name}:\n" * (len(arrays) > 1), array) for name, array in arrays.items())
        return "\n".join(heading + self._drawn(array, legal) for heading, array in named)

    def note_move(self, option: int) -> str | None:
        """Called before each move is made. The person is told the answer, unless it was theirs."""
        return f"The policy plays {self.name(option)}."

    def ending(self, observation: Any, own: float, others: float) -> str:
        """`own` is the person's return, and `others` the mean of the opponents'."""
        # Equal returns other than 0 may be a shared success as well as a draw.
        level = "The game is over" if own else "It is a draw"
        verdict = "You win" if own > others else "You lose" if own < others else level
        last = self.position(observation, np.zeros(0, bool))
        return f"{last}\n{verdict}: your return is {own:g}, and the policy's {others:g}."

    def _drawn(self, array: np.ndarray, legal: np.ndarray) -> str:
        """A board of planes as a grid, with a letter for each plane. Anything else as numbers."""
        has_planes = array.ndim == 3 and array.shape[2] <= len(_PIECES)
        if not (has_planes and np.isin(array, (0, 1)).all() and array.sum(2).max() <= 1):
            return np.array2string(array, 100, precision=3)
        cells = np.where(array.any(2), np.array([*_PIECES])[array.argmax(2)], ".").astype(object)
        if np.array_equal(legal, (cells == ".").ravel()):
            # The moves are the empty cells.
            cells.ravel()[legal] = [self.name(option) for option in np.flatnonzero(legal).tolist()]
        width = max(map(len, cells.ravel()))
        return "\n".join(" ".join(cell.rjust(width) for cell in row) for row in cells)
