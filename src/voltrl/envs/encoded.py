"""Observations of no fixed size, as arrays that have one."""

import math
import re
import zlib
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict, Discrete, MultiDiscrete, Sequence, flatdim

from voltrl.envs.spaces import ArraySpace, Encoded, children, choice_counts, leaves, pick
from voltrl.settings import SetupError

_BINS = 256


class PaddedSequence(Encoded):
    """[max_items, 1 + numbers]: for each item a 1 and its numbers, and then rows of zeros."""

    def __init__(self, item: Space, stacked: bool, max_items: int) -> None:
        self._arrays = list(leaves(item))
        if not all(isinstance(array, ArraySpace) for _, array in self._arrays):
            raise SetupError(
                f"A Sequence of {item} is not supported. Give each item a fixed size: Box, "
                "Discrete, MultiDiscrete or MultiBinary, or Dicts and Tuples of them."
            )
        super().__init__(-np.inf, np.inf, (max_items, 1 + flatdim(item)), np.float32)
        self.item, self.stacked = item, stacked

    def __repr__(self) -> str:
        return f"Sequence({self.item})"

    def encode(self, items: Any) -> np.ndarray:
        parts = [
            _numbers(array, pick(items, path) if self.stacked else [pick(x, path) for x in items])
            for path, array in self._arrays
        ]
        if (count := len(parts[0])) > self.shape[0]:
            raise SetupError(
                f"A sequence has {count} items, and env.max_items={self.shape[0]}. Raise that."
            )
        padded = np.zeros(self.shape, np.float32)
        padded[:count, 0], padded[:count, 1:] = 1, np.hstack(parts)
        return padded


def _numbers(space: Space, values: Any) -> np.ndarray:
    """[items, numbers], with a discrete value as one-hot."""
    array = np.asarray(values)
    if array.shape[1:] != space.shape and array.shape != (0,):
        raise ValueError(f"its items have the shape {array.shape[1:]}")
    rows = array.reshape(len(array), math.prod(space.shape or ()))
    if not isinstance(space, Discrete | MultiDiscrete):
        return rows
    options = rows - np.ravel(space.start)
    each = zip(options.T, choice_counts(space), strict=True)
    return np.hstack([column[:, None] == np.arange(count) for column, count in each])


class BagOfWords(Encoded):
    """Flags for a text's words and pairs of neighbouring words, which are hashed into bins."""

    def __init__(self) -> None:
        super().__init__(0, 1, (_BINS,), np.uint8)

    def __repr__(self) -> str:
        return "Text"

    def encode(self, text: Any) -> np.ndarray:
        if not isinstance(text, str):
            raise ValueError(f"it is a {type(text).__name__}")
        return _flags(text)


@lru_cache(4096)
def _flags(text: str) -> np.ndarray:
    words, flags = re.findall(r"\w+|\S", text), np.zeros(_BINS, np.uint8)
    for token in (*words, *map(" ".join, pairwise(words))):
        # Two bins each, so that words which share one can still be told apart.
        flags[list(zlib.crc32(token.encode(errors="replace")).to_bytes(4)[:2])] = 1
    return flags


def learnable(space: Space, max_items: int) -> Space:
    """An observation space with its sequences and texts encoded, and without what is empty."""
    if (found := _learnable(space, max_items)) is None:
        raise SetupError(f"The observation space {space} is empty. Show at least one number.")
    return found


def _learnable(space: Space, max_items: int) -> Space | None:
    if isinstance(space, Sequence):
        return PaddedSequence(space.feature_space, space.stack, max_items)
    if (entries := children(space)) is None:
        # By its type of value, since MiniGrid's missions are not in a `Text`.
        if getattr(getattr(space, "dtype", None), "kind", "") == "U":
            return BagOfWords()
        return None if isinstance(space, ArraySpace) and 0 in (space.shape or ()) else space
    new = {key: _learnable(entry, max_items) for key, entry in entries.items()}
    if new and all(new[key] is entries[key] for key in new):
        return space
    kept = [(key, entry) for key, entry in new.items() if entry is not None]
    return Dict(kept) if kept else None
