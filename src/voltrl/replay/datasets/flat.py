"""Flat arrays under D4RL's keys, with one row for each step."""

import logging
import math
from collections.abc import Iterator, Mapping
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from voltrl.envs.env_spec import AgentGroup
from voltrl.replay.datasets.recording import Block, Recording, arrays_in, map_arrays

_OF_ENDS = ("terminals", "timeouts", "episode_terminals")
_OTHER_NAMES = {"terminations": "terminals", "truncations": "timeouts"}
KEYS = (
    *("observations", "actions", "rewards", "next_observations"),
    *("action_masks", "next_action_masks", *_OF_ENDS, *_OTHER_NAMES),
)
"""The keys that are read. Any other is never opened."""
_LOOK_ALIKES = {
    **dict.fromkeys(("next_obs", "next_observation", "next_states"), "next_observations"),
    **dict.fromkeys(("done", "dones", "terminal", "terminated"), "terminals"),
    **dict.fromkeys(("timeout", "truncated"), "timeouts"),
    **dict.fromkeys(("mask", "masks", "action_mask"), "action_masks"),
}
_BYTES_PER_BLOCK = 2**24
# Whole numbers above this are more likely counts or ids than options.
_MOST_OPTIONS = 10_000
_STRETCHES = 100
_log = logging.getLogger(__name__)


class FlatRecording(Recording):
    """An array may be anything that has a `shape` and a `dtype`, and gives slices of its rows."""

    def __init__(self, name: str, arrays: Mapping[Any, Any]) -> None:
        self.name = name
        self.lacks: dict[str, str] = {}
        self._arrays = self._known(arrays)
        for key in (key for key in ("observations", "actions") if key not in self._arrays):
            raise self.error(f"it has no {key}, only {[*arrays]}. Store them under that key.")
        named = dict(x for key, tree in self._arrays.items() for x in arrays_in(tree, key))
        self.steps = self._common_length(named)
        row = sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in named.values())
        size = max(1, _BYTES_PER_BLOCK // max(row, 1))
        self._slices = [slice(n, min(n + size, self.steps)) for n in range(0, self.steps, size)]
        self._terminated, self._ends = self._endings()
        self.cut_offs = int((self._ends & ~self._terminated).sum())
        for part, key in {"rewards": "rewards", "last observations": "next_observations"}.items():
            if key not in self._arrays:
                self.lacks[part] = f"it has no {key}. Add them, with a row for each step."
        for key in (key for key in arrays if str(key).lower() in _LOOK_ALIKES):
            if (meant := _LOOK_ALIKES[str(key).lower()]) not in self._arrays:
                _log.warning("Warning: the data's %s is not read. Is it their %s?", key, meant)

    def group(self) -> AgentGroup:
        seen, masks = self._arrays["observations"], self._arrays.get("action_masks")
        if masks is None and isinstance(seen, Mapping):
            masks = seen.get("action_mask")
        action = self._space(self._action_space, self._arrays["actions"])
        if masks is not None and isinstance(action, Discrete):
            action = Discrete(math.prod(masks.shape[1:]))
        later = self._arrays.get("next_observations", seen)
        observation = self._space(self._observation_space, seen, later)
        return AgentGroup(observation, action, masked=masks is not None, inferred=True)

    def blocks(self) -> Iterator[Block]:
        for rows in self._slices:
            read, ends = map_arrays(itemgetter(rows), self._arrays), self._ends[rows]
            last = {key: read[key] for key in read if key.startswith("next_")}
            last = map_arrays(itemgetter(ends), last)
            yield Block(
                read["observations"],
                read["actions"],
                read.get("rewards", np.zeros(len(ends))),
                self._terminated[rows],
                ends,
                read.get("action_masks"),
                last.get("next_observations"),
                last.get("next_action_masks"),
                partial(_row, rows.start),
            )

    def _known(self, arrays: Mapping[Any, Any]) -> dict[str, Any]:
        """The arrays to read, with keys such as `observations/image` made into nested dicts."""
        found: dict[str, Any] = {}
        for key in arrays:
            top, *below = str(key).split("/")
            if top in KEYS:
                *parents, name = [_OTHER_NAMES.get(top, top), *below]
                owner = found
                for parent in parents:
                    owner = owner.setdefault(parent, {})
                owner[name] = self._as_arrays(str(key), arrays[key])
        return found

    def _as_arrays(self, key: str, given: Any) -> Any:
        if isinstance(given, Mapping):
            if not given:
                raise self.error(f"{key} is empty. Give it an array.")
            return {name: self._as_arrays(f"{key}/{name}", x) for name, x in given.items()}
        try:
            array = given if isinstance(getattr(given, "dtype", 0), np.dtype) else np.asarray(given)
        except (ValueError, TypeError, RuntimeError) as error:
            raise self.error(f"{key} is not one array. Give its rows one shape.") from error
        if array.dtype.kind not in "biuf" or not array.shape:
            raise self.error(
                f"{key} holds {array.dtype} of shape {array.shape}. Give an array of numbers with "
                f"a row for each step, or for a Dict one under each {key}/NAME."
            )
        return array

    def _common_length(self, named: dict[str, Any]) -> int:
        steps = next(x.shape[0] for key, x in named.items() if key.startswith("actions"))
        for key, array in named.items():
            if array.shape[0] != steps:
                raise self.error(
                    f"{key} has {array.shape[0]:,} rows, and actions has {steps:,}. Give one row "
                    "for each step, and what each step led to as next_observations."
                )
        if not steps:
            raise self.error("it has no steps. Name another.")
        return steps

    def _endings(self) -> tuple[np.ndarray, np.ndarray]:
        """Which steps terminate, and which end their episode in any way."""
        given, nowhere = self._arrays, np.zeros(self.steps, bool)
        terminated, timeouts, last = (
            self._flags(key) if key in given else nowhere for key in _OF_ENDS
        )
        if "terminals" not in given or given.keys().isdisjoint(
            [*_OF_ENDS[1:], "next_observations"]
        ):
            # Without both kinds of ending, the steps serve only for cloning without memory.
            self.lacks["episode ends"] = (
                "it has terminals, but no timeouts. Add them, all false if no episode was cut off."
                if "terminals" in given
                else "it has no terminals. Add them and timeouts, even if some are all false."
            )
            if not (ends := terminated | timeouts | last).any():
                # Stretches stand in for episodes, so that neighbours are held out together.
                ends[:: -max(1, self.steps // _STRETCHES)] = True
            ends[-1] = True
            return ends, ends
        # d3rlpy's files may also flag the step before a termination.
        ends = (last if "episode_terminals" in given else terminated) | timeouts
        if "next_observations" in given:
            jumps, cut = self._jumps(), (ends & ~terminated)[:-1]
            if cut.any() and not jumps[:-1][cut].any():
                # An environment that resets itself has shown the next episode's first observation.
                self._arrays = {k: x for k, x in given.items() if not k.startswith("next_")}
            ends |= jumps
        ends[-1] = True
        return terminated & ends, ends

    def _flags(self, key: str) -> np.ndarray:
        if isinstance(array := self._arrays[key], Mapping) or math.prod(array.shape[1:]) != 1:
            raise self.error(f"{key} needs one flag for each step. Give it the shape (steps,).")
        values = array[:].ravel()
        for row in np.flatnonzero((values != 0) & (values != 1))[:1]:
            raise self.error(f"{key} has {values[row]} at {_row(0, row)}. Give only 0 and 1.")
        return values != 0

    def _jumps(self) -> np.ndarray:
        """Flags each step that did not lead to the next row, as in shuffled or joined data."""
        pairs = (self._arrays[key] for key in ("observations", "next_observations"))
        now, after = (dict(arrays_in(tree, "")) for tree in pairs)
        if {k: x.shape for k, x in now.items()} != {k: x.shape for k, x in after.items()}:
            raise self.error("next_observations differs from observations. Give both one shape.")
        jumps = np.zeros(self.steps, bool)
        for key, array in now.items():
            for rows in self._slices:
                later = array[rows.start + 1 : rows.stop + 1]
                reached = after[key][rows][: len(later)].astype(later.dtype)
                differs = (later != reached).any(tuple(range(1, later.ndim)))
                jumps[rows.start : rows.start + len(later)] |= differs
        return jumps

    def _space(self, of_arrays: Any, *trees: Any) -> Space:
        if isinstance(trees[0], Mapping):
            return Dict({k: self._space(of_arrays, *(x[k] for x in trees)) for k in trees[0]})
        return of_arrays(*trees)

    def _observation_space(self, array: Any, later: Any) -> Space:
        shape = array.shape[1:]
        if array.dtype.kind in "iu" and not shape:
            extremes = [*self._range(array), *self._range(later)]
            if min(extremes) >= 0 and max(extremes) < _MOST_OPTIONS:
                return Discrete(int(max(extremes)) + 1)
        if array.dtype == np.uint8:
            return Box(0, 255, shape or (1,), np.uint8)
        dtype = np.float32 if np.can_cast(array.dtype, np.float32) else np.float64
        return Box(-np.inf, np.inf, shape or (1,), dtype)

    def _action_space(self, array: Any) -> Space:
        shape, (low, high) = array.shape[1:], self._range(array)
        if array.dtype.kind == "f":
            if all((array[rows] % 1 == 0).all() for rows in self._slices):
                raise self.error(
                    "actions has only whole numbers, stored as floats. Store options as integers, "
                    "or give the environment, whose spaces say what they are."
                )
            low, high = (np.asarray(x, np.float32).reshape(shape or (1,)) for x in (low, high))
            return Box(low, high)
        if array.dtype == bool and shape:
            return MultiBinary(shape)
        start = np.minimum(low.astype(np.int64), 0)
        if (counts := high.astype(np.int64) - start + 1).max() > _MOST_OPTIONS:
            raise self.error(f"actions has {counts.max():,} options. Store amounts as floats.")
        if counts.size == 1:
            return Discrete(counts.item(), start=start.item())
        return MultiDiscrete(counts, start=start)

    def _range(self, array: Any) -> tuple[np.ndarray, np.ndarray]:
        """Each number's lowest and highest value. NaN is left for the check that names its row."""
        parts = (np.nan_to_num(array[rows], posinf=0, neginf=0) for rows in self._slices)
        lows, highs = zip(*((part.min(0), part.max(0)) for part in parts), strict=True)
        return np.min(lows, 0), np.max(highs, 0)


def _row(first: int, row: int) -> str:
    return f"row {first + row:,}"
