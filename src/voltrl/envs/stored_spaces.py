"""Spaces as lists and numbers, which a checkpoint can hold without pickled classes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from voltrl.envs.encoded import BagOfWords, PaddedSequence
from voltrl.envs.saving import require_tree
from voltrl.envs.spaces import children, tensor_keys
from voltrl.utils.memory import Need, require_memory

# At the least: two bounds, and a flag for each.
_BYTES_PER_BOX_NUMBER = 4


def space_to_plain(space: Space) -> dict[str, Any]:
    if isinstance(space, Dict | Tuple):
        entries = {key: space_to_plain(entry) for key, entry in (children(space) or {}).items()}
        if isinstance(space, Tuple):
            return {"kind": "Tuple", "entries": entries}
        own = {
            name: _plain_key(key) for key, name in tensor_keys(space.spaces).items() if name != key
        }
        return {"kind": "Dict", "entries": entries, **({"keys": own} if own else {})}
    if isinstance(space, Discrete):
        return {"kind": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, MultiBinary):
        return {"kind": "MultiBinary", "shape": [*map(int, space.shape)]}
    if isinstance(space, MultiDiscrete):
        counts = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"kind": "MultiDiscrete", "dtype": str(space.dtype), **counts}
    if isinstance(space, PaddedSequence):
        sizes = {"stacked": space.stacked, "max_items": space.shape[0]}
        return {"kind": "Sequence", "item": space_to_plain(space.item), **sizes}
    if isinstance(space, BagOfWords):
        return {"kind": "Text"}
    assert isinstance(space, Box)
    low, high = (
        (bound.flat[0] if bound.size and np.all(bound == bound.flat[0]) else bound).tolist()
        for bound in (space.low, space.high)
    )
    shape = list(space.shape)
    return {"kind": "Box", "dtype": str(space.dtype), "shape": shape, "low": low, "high": high}


def _plain_key(key: Any) -> Any:
    if type(key) is tuple:
        return tuple(map(_plain_key, key))
    if type(key) in (bool, float, type(None)):
        return key
    is_number = isinstance(key, int | np.integer) and str(key).lstrip("-").isdigit()
    return int(key) if is_number else str(key)


def space_from_plain(plain: Mapping[str, Any]) -> Space:
    require_tree(plain)
    return _from_plain(plain)


def _from_plain(plain: Mapping[str, Any]) -> Space:
    match plain["kind"]:
        case "Dict":
            keys, entries = plain.get("keys", {}), plain["entries"].items()
            return Dict([(keys.get(key, key), _from_plain(entry)) for key, entry in entries])
        case "Tuple":
            return Tuple(map(_from_plain, plain["entries"].values()))
        case "Discrete":
            return Discrete(plain["n"], start=plain["start"])
        case "MultiBinary":
            return MultiBinary(plain["shape"])
        case "MultiDiscrete":
            return MultiDiscrete(plain["nvec"], plain["dtype"], start=plain["start"])
        case "Sequence":
            item = _from_plain(plain["item"])
            return PaddedSequence(item, plain["stacked"], plain["max_items"])
        case "Text":
            return BagOfWords()
    size = math.prod(map(int, plain["shape"])) * _BYTES_PER_BOX_NUMBER
    require_memory(Need(size, {"The checkpoint's spaces": 1}))
    low, high = (np.full(plain["shape"], plain[key], plain["dtype"]) for key in ("low", "high"))
    return Box(low, high, dtype=plain["dtype"])
