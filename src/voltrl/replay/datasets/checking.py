"""Holding recorded steps to their spaces. An error names the key and the row."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from voltrl.envs import spaces
from voltrl.envs.env_spec import AgentGroup
from voltrl.replay.datasets.recording import Block, Recording, map_arrays

# An action may pass its bounds by this share of their width, as after rounding.
_TOLERANCE = 1e-5


def checked(block: Block, group: AgentGroup, recording: Recording) -> Block:
    """The block in the shapes and types that voltrl stores, with masks if the group has any."""
    rows, ended = np.arange(len(block.ends)), np.flatnonzero(block.ends)
    steps, lasts = (_Check(recording, block.place, each) for each in (rows, ended))
    last, masks, last_masks = block.last_observations, None, None
    if last is not None:
        # Nothing is learned from what follows a termination, so it may be NaN.
        unused = block.terminated[ended]
        last = map_arrays(lambda array: _blanked(array, unused), last)
        last = lasts.tree("next_observations", group.observation, last)
    observations = steps.tree("observations", group.observation, block.observations)
    actions = steps.tree("actions", group.action, block.actions, bounded=True)
    if group.masked:
        options = Box(0, 1, (sum(spaces.choice_counts(group.action)),), np.uint8)
        if (given := _masks(block.masks, block.observations)) is None:
            raise recording.error("the environment masks its actions. Add action_masks.")
        masks = steps.array("action_masks", options, given) != 0
        steps.require_allowed(group.action, actions, masks)
        last_masks = np.ones((len(ended), *options.shape), bool)
        if (given := _masks(block.last_masks, block.last_observations)) is not None:
            last_masks = lasts.array("next_action_masks", options, given) != 0
    rewards = steps.array("rewards", Box(-np.inf, np.inf, ()), block.rewards)
    return Block(
        observations,
        actions,
        rewards,
        block.terminated,
        block.ends,
        masks,
        last,
        last_masks,
        block.place,
    )


def _masks(masks: Any, observations: Any) -> Any:
    is_shown = masks is None and isinstance(observations, Mapping)
    return observations.get("action_mask") if is_shown else masks


def _blanked(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    if array.dtype.kind != "f":
        return array
    return np.where(rows.reshape(-1, *[1] * (array.ndim - 1)) & ~np.isfinite(array), 0, array)


class _Check:
    """Checks arrays that have these `rows` of a block."""

    def __init__(self, recording: Recording, place: Callable[[int], str], rows: np.ndarray) -> None:
        self._error, self._place, self._rows = recording.error, place, rows

    def tree(self, key: str, space: Space, given: Any, bounded: bool = False) -> Any:
        if (entries := spaces.children(space)) is None:
            return self.array(key, space, given, bounded)
        given = dict(enumerate(given)) if isinstance(given, tuple) else given
        names = spaces.tensor_keys(given) if isinstance(given, Mapping) else {}
        parts = {name: given[own] for own, name in names.items()}
        for name in entries.keys() - parts.keys():
            raise self._error(f"it has no {key}/{name}, which {space} has. Add it.")
        return {k: self.tree(f"{key}/{k}", x, parts[k], bounded) for k, x in entries.items()}

    def array(self, key: str, space: Any, given: Any, bounded: bool = False) -> np.ndarray:
        if isinstance(given, Mapping | tuple):
            raise self._error(f"{key} has several parts, and its space is {space}. Give one array.")
        array, count = np.asarray(given), len(self._rows)
        if isinstance(space, spaces.Encoded) and array.dtype.kind == "U":
            array = np.array([space.encode(str(each)) for each in array]).reshape(-1, *space.shape)
        sizes = [[n for n in shape if n != 1] for shape in (array.shape[1:], space.shape)]
        if array.dtype.kind not in "biuf" or len(array) != count or sizes[0] != sizes[1]:
            raise self._error(
                f"{key} has {array.dtype} rows of shape {array.shape[1:]}, and its space is "
                f"{space}. Give {count:,} rows of shape {space.shape}, or another environment."
            )
        array, dtype = array.reshape(count, *space.shape), spaces.storage_dtype(space)
        with np.errstate(all="ignore"):
            stored = array.astype(dtype)
        self._refuse(key, array, ~np.isfinite(array) | ~np.isfinite(stored), "Give finite numbers.")
        is_whole = dtype.kind != "f" or (bounded and space.dtype.kind != "f")
        if is_whole or bounded:
            low = spaces.lowest(space).astype(float)
            if isinstance(space, Box):
                high = space.high.astype(float)
            else:
                high = low + np.reshape(spaces.choice_counts(space), space.shape) - 1
            slack = 0 if is_whole else _TOLERANCE * np.clip(high - low, 1, 1e3)
            outside = (array < low - slack) | (array > high + slack)
            outside |= (array != np.floor(array.astype(float))) if is_whole else False
            self._refuse(key, array, outside, f"Give only values of {space}.")
        return stored

    def require_allowed(self, space: Space, actions: Any, masks: np.ndarray) -> None:
        chosen = [(path, x) for path, x in spaces.leaves(space) if spaces.choice_counts(x)]
        each = [spaces.pick(actions, path) - spaces.lowest(x) for path, x in chosen]
        options = np.hstack([x.reshape(len(masks), -1) for x in each]).astype(np.int64)
        starts = np.cumsum([0, *spaces.choice_counts(space)[:-1]])
        forbidden = ~np.take_along_axis(masks, options + starts, 1)
        self._refuse("actions", options, forbidden, "Its mask forbids that. Correct either.")

    def _refuse(self, key: str, array: np.ndarray, wrong: np.ndarray, fix: str) -> None:
        if wrong.any():
            at = np.unravel_index(wrong.argmax(), wrong.shape)
            place = self._place(int(self._rows[at[0]]))
            raise self._error(f"{key} has {array[at]:.6g} at {place}. {fix}")
