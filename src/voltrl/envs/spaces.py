"""Gymnasium spaces: which are supported, how values become tensors, and how spaces are stored.

Graph and OneOf spaces are refused, and a Sequence's items must have a fixed size. In an action, a
number whose two bounds are equal always has that value, and counts in no density or entropy. A Box
of integers is a discrete choice if each number has at most 128 values, and otherwise a rounded
Gaussian.
"""

import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache
from itertools import pairwise
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import (
    Box,
    Dict,
    Discrete,
    MultiBinary,
    MultiDiscrete,
    Tuple,
    flatdim,
)

from voltrl.envs.saving import require_tree
from voltrl.settings import SetupError
from voltrl.utils.devices import to_device
from voltrl.utils.memory import Need, require_memory

ArraySpace = Box | Discrete | MultiDiscrete | MultiBinary
Path = tuple[str, ...]

REFUSES_ROUNDING = ContextVar("REFUSES_ROUNDING", default=False)
"""Whether to refuse a value that an integer space would round or wrap. `voltrl check` sets this."""
# With more values than this, an integer action is learned faster as a number than as a choice.
_MOST_OPTIONS = 128
_REFUSED_KEYS = ("shape", "device", "dtype", "space")
_FIX = "Make its observations, and its state, agree with their spaces."


class Encoded(Box):
    """A Box that stands for a space whose values are not arrays, such as Sequence or Text."""

    def encode(self, raw: Any) -> np.ndarray:
        """One value as an array. Raises ValueError if it does not belong to the space."""
        raise NotImplementedError


def tensor_keys(keys: Iterable[Any]) -> dict[Any, str]:
    """Map a Dict's keys to distinct strings that TorchRL accepts as keys."""
    names = {key: key for key in keys}
    taken = {*_REFUSED_KEYS, *(key for key in names if type(key) is str)}
    for key in (key for key in names if type(key) is not str or key in _REFUSED_KEYS):
        name = str(key)
        while name in taken:
            name += "_"
        names[key] = name
        taken.add(name)
    return names


def children(space: Space) -> dict[str, Space] | None:
    """The entries of a Dict or Tuple, by their keys in a TensorDict; None for other spaces."""
    if isinstance(space, Dict):
        return dict(zip(tensor_keys(space.spaces).values(), space.spaces.values(), strict=True))
    if isinstance(space, Tuple):
        return {str(index): entry for index, entry in enumerate(space.spaces)}
    return None


def leaves(space: Space, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The keys to each array in a value of the space, with that array's space."""
    entries = children(space)
    if entries is None:
        yield path, space
    else:
        for key, entry in entries.items():
            yield from leaves(entry, (*path, key))


def pick(value: Any, path: Path) -> Any:
    """The array at `path`, in a TensorDict or in the dicts and tuples of a raw value."""
    for key in path:
        try:
            value = value[int(key) if isinstance(value, tuple | list | np.ndarray) else key]
        except (LookupError, TypeError, ValueError):
            names = tensor_keys(value if isinstance(value, dict) else ())
            by_text = {name: value[own] for own, name in names.items()}
            if key not in by_text:
                given = f"has {list(by_text)}" if by_text else f"is a {type(value).__name__}"
                raise SetupError(
                    f"An observation {given}, and its space has {key!r}. {_FIX}"
                ) from None
            value = by_text[key]
    return value


def mapped(space: Space, function: Callable[..., Any], *values: Any) -> Any:
    """Call `function(array_space, *arrays)` for each array, and nest the results like the space."""
    entries = children(space)
    if entries is None:
        return function(space, *values)
    return {
        key: mapped(entry, function, *(pick(value, (key,)) for value in values))
        for key, entry in entries.items()
    }


def storage_dtype(space: Space) -> np.dtype:
    """The type in which an array is stored. Frames and bits stay bytes, a quarter of a float."""
    if not isinstance(space, Box):
        return np.dtype(np.uint8 if isinstance(space, MultiBinary) else np.int64)
    # A clock or a map's coordinate may differ only in digits that float32 does not have.
    wide = len(space.shape) < 3 and not np.can_cast(space.dtype, np.float32)
    return np.dtype(np.uint8 if space.dtype == np.uint8 else np.float64 if wide else np.float32)


def continuous_size(action: Space) -> int:
    """How many of an action's numbers are no choices among options."""
    return sum(math.prod(array.shape) for _, array in leaves(action) if not choice_counts(array))


def choice_counts(space: Space) -> list[int]:
    """The number of options of each discrete choice that makes up a value of the space."""
    if (entries := children(space)) is not None:
        return [count for entry in entries.values() for count in choice_counts(entry)]
    if isinstance(space, Discrete):
        return [int(space.n)]
    if isinstance(space, MultiDiscrete):
        return space.nvec.ravel().tolist()
    if isinstance(space, MultiBinary):
        return [2] * int(np.prod(space.shape))
    assert isinstance(space, Box)
    if space.dtype.kind == "f":
        return []
    counts = np.ravel(space.high.astype(object) - space.low.astype(object) + 1).tolist()
    return counts if max(counts) <= _MOST_OPTIONS else []


def lowest(space: Space) -> np.ndarray:
    """Each number's first option, or its lower bound, in the space's shape."""
    first = space.low if isinstance(space, Box) else getattr(space, "start", 0)
    return np.broadcast_to(first, space.shape or ())


def check_observation_space(space: Space) -> None:
    if unsupported := _unsupported(space):
        raise SetupError(
            f"The observation space {unsupported[0]} is not supported. Use Box, Discrete, "
            "MultiDiscrete, MultiBinary, Sequence or Text, or Dicts and Tuples of them; "
            "gymnasium.wrappers.TransformObservation can convert it."
        )


def check_action_space(space: Space) -> None:
    if unsupported := _unsupported(space):
        raise SetupError(
            f"The action space {unsupported[0]} is not supported. Use Discrete, MultiDiscrete, "
            "MultiBinary or Box, or Dicts and Tuples of them, none of them empty; "
            "gymnasium.wrappers.TransformAction can convert it."
        )


def _unsupported(space: Space) -> list[Space]:
    if entries := children(space):
        return [found for entry in entries.values() for found in _unsupported(entry)]
    return [] if isinstance(space, ArraySpace) and 0 not in (space.shape or ()) else [space]


# Converting values between an environment's form and tensors


def copier(space: Space) -> Callable[[Any], Any]:
    """A function that copies one raw observation, so that the environment may reuse its arrays."""
    if children(space) is None and not isinstance(space, Encoded):
        return lambda raw: _copy(None, raw)
    return lambda raw: mapped(space, _copy, raw)


def _copy(space: Space | None, raw: Any) -> np.ndarray:
    if raw is None:
        raise SetupError(f"The environment gave None in place of an observation. {_FIX}")
    try:
        return space.encode(raw) if isinstance(space, Encoded) else np.asarray(raw).copy()
    except SetupError:
        raise
    except (TypeError, ValueError) as error:
        raise SetupError(
            f"An observation does not fit {space or 'its space'}: {error}. {_FIX}"
        ) from error


def copy_batch(space: Space, observations: Any) -> Any:
    """Copy a vector environment's observations into arrays of their storage types."""

    def copy(array: Space, batch: Any) -> np.ndarray:
        if isinstance(array, Encoded):
            return np.stack([_copy(array, raw) for raw in batch])
        return _as_stored(array, _copy(array, batch))

    return mapped(space, copy, observations)


def to_tensors(space: Space, observation: Any, batch_shape: tuple[int, ...]) -> Any:
    """A batch of observations as a tensor, or as nested dicts of tensors."""
    return mapped(space, lambda array, batch: _tensor(array, batch, batch_shape), observation)


def copy_tensors(space: Space, batch: Any, shape: tuple[int, ...], device: torch.device) -> Any:
    """Copy a simulator's tensors into this batch shape and device, so that it may reuse them."""

    def copy(array: Space, given: Any) -> torch.Tensor:
        rows, own = to_device(torch.as_tensor(given).detach(), device), array.shape or ()
        if not _ends_as(rows.shape, own) or rows.numel() != math.prod([*shape, *own]):
            raise _wrong_shape(array, tuple(rows.shape))
        dtype = getattr(torch, storage_dtype(array).name)
        return rows.to(dtype, copy=True, memory_format=torch.contiguous_format).view(*shape, *own)

    return mapped(space, copy, batch)


def stack_arrays(space: Space, observations: Sequence[Any]) -> np.ndarray | None:
    """The observations as one array, if they are floats that need no check or conversion."""
    if type(space) is Box and type(observations[0]) is np.ndarray:
        with suppress(ValueError):
            batch = np.array(observations)
            is_stored = batch.dtype == np.float32 or (batch.dtype == np.float64 and batch.ndim < 4)
            if is_stored and batch.dtype == space.dtype and batch.shape[1:] == space.shape:
                return batch
    return None


def stack(space: Space, observations: Sequence[Any], batch_shape: tuple[int, ...]) -> Any:
    """A flat list of single observations as a tensor, or as nested dicts of tensors."""
    if (batch := stack_arrays(space, observations)) is not None:
        return torch.from_numpy(batch.reshape(*batch_shape, *batch.shape[1:]))

    def stacked(array: Space, *each: Any) -> torch.Tensor:
        try:
            batch = np.array(each)
        except ValueError:
            batch = np.array([_tensor(array, np.array([one]), ()).numpy() for one in each])
        return _tensor(array, batch, batch_shape)

    return mapped(space, stacked, *observations)


def _tensor(space: Space, batch: Any, batch_shape: tuple[int, ...]) -> torch.Tensor:
    array, shape = _as_stored(space, batch), space.shape or ()
    if _ends_as(array.shape, shape):
        with suppress(ValueError):
            return torch.from_numpy(array.reshape((*batch_shape, *shape)))
    raise _wrong_shape(space, array.shape)


def _ends_as(batch: Sequence[int], one: Sequence[int]) -> bool:
    """Whether a batch's shape ends with one value's. If not, reshaping would scramble the axes."""
    given, wanted = ([size for size in each if size != 1] for each in (batch, one))
    return given[len(given) - len(wanted) :] == wanted


def _wrong_shape(space: Space, batch: tuple[int, ...]) -> SetupError:
    return SetupError(
        f"The environment gave arrays of shape {batch[1:]} for the space {space}. {_FIX}"
    )


def _as_stored(space: Space, raw: Any) -> np.ndarray:
    """An array in the space's storage type, which is copied only if it must be."""
    try:
        array = np.require(raw, storage_dtype(space), ["C_CONTIGUOUS", "WRITEABLE"])
    except (TypeError, ValueError) as error:
        raise SetupError(f"An observation does not fit {space}: {error}. {_FIX}") from error
    if REFUSES_ROUNDING.get() and array.dtype.kind in "iu" and (changed := array != raw).any():
        raise SetupError(
            f"An observation had the value {np.asarray(raw)[changed][0]:.6g}, which its space's "
            f"{array.dtype} cannot hold. Change the space, or the value."
        )
    return array


def as_raw(space: Space, tensors: Any) -> Any:
    """Tensors as a NumPy environment takes them: arrays, in dicts and tuples like the space."""
    entries = children(space)
    if entries is None:
        # `[()]` makes a single Discrete value a scalar, which can index a table or key a dict.
        return tensors.cpu().numpy().astype(space.dtype)[()]
    return _joined(space, [as_raw(entry, tensors[key]) for key, entry in entries.items()])


def as_tensors(space: Space, tensors: Any) -> Any:
    """Tensors as a tensor simulator takes them. They are copies, since some clip them in place."""
    entries = children(space)
    if entries is None:
        return tensors.clone(memory_format=torch.contiguous_format)
    return _joined(space, [as_tensors(entry, tensors[key]) for key, entry in entries.items()])


def one_by_one(space: Space, batch: Any) -> Any:
    """A batch of actions as a sequence of single ones, each as an environment takes it."""
    entries = children(space)
    if entries is None:
        if isinstance(space, Discrete):
            return batch.tolist()
        return (batch if isinstance(batch, np.ndarray) else batch.numpy()).astype(space.dtype)
    columns = [one_by_one(entry, batch[key]) for key, entry in entries.items()]
    return [_joined(space, parts) for parts in zip(*columns, strict=True)]


def _joined(space: Any, parts: Sequence[Any]) -> Any:
    return tuple(parts) if isinstance(space, Tuple) else dict(zip(space.spaces, parts, strict=True))


# Observations of no fixed size, encoded as arrays that have one

_WORD_BINS = 256


class PaddedSequence(Encoded):
    """A Sequence as an array [max_items, 1 + numbers]: a 1 before each item, then rows of zeros."""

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
            _item_numbers(
                array, pick(items, path) if self.stacked else [pick(x, path) for x in items]
            )
            for path, array in self._arrays
        ]
        if (count := len(parts[0])) > self.shape[0]:
            raise SetupError(
                f"A sequence has {count} items, and env.max_items={self.shape[0]}. Raise that."
            )
        padded = np.zeros(self.shape, np.float32)
        padded[:count, 0], padded[:count, 1:] = 1, np.hstack(parts)
        return padded


def _item_numbers(space: Space, values: Any) -> np.ndarray:
    """One array of each item, as [items, numbers]. A discrete value becomes one-hot."""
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
    """A Text as flags for its words and pairs of neighbouring words, which are hashed into bins."""

    def __init__(self) -> None:
        super().__init__(0, 1, (_WORD_BINS,), np.uint8)

    def __repr__(self) -> str:
        return "Text"

    def encode(self, text: Any) -> np.ndarray:
        if not isinstance(text, str):
            raise ValueError(f"it is a {type(text).__name__}")
        return _word_flags(text)


@lru_cache(4096)
def _word_flags(text: str) -> np.ndarray:
    words, flags = re.findall(r"\w+|\S", text), np.zeros(_WORD_BINS, np.uint8)
    for token in (*words, *map(" ".join, pairwise(words))):
        # Two bins each, so that words which share one can still be told apart.
        flags[list(zlib.crc32(token.encode(errors="replace")).to_bytes(4)[:2])] = 1
    return flags


def learnable(space: Space, max_items: int) -> Space:
    """An observation space with its sequences and texts encoded, and its empty parts dropped."""
    if (found := _learnable(space, max_items)) is None:
        raise SetupError(f"The observation space {space} is empty. Show at least one number.")
    return found


def _learnable(space: Space, max_items: int) -> Space | None:
    if isinstance(space, gymnasium.spaces.Sequence):
        return PaddedSequence(space.feature_space, space.stack, max_items)
    if (entries := children(space)) is None:
        # Text is known by its dtype, since MiniGrid's missions have a space of their own.
        if getattr(getattr(space, "dtype", None), "kind", "") == "U":
            return BagOfWords()
        return None if isinstance(space, ArraySpace) and 0 in (space.shape or ()) else space
    new = {key: _learnable(entry, max_items) for key, entry in entries.items()}
    if new and all(new[key] is entries[key] for key in new):
        return space
    kept = [(key, entry) for key, entry in new.items() if entry is not None]
    return Dict(kept) if kept else None


# Spaces as plain data, which a checkpoint can hold without pickled classes

# A Box keeps two bounds for each number, and a flag for each bound.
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
    """A Dict's key in a type that a checkpoint can hold."""
    if type(key) is tuple:
        return tuple(map(_plain_key, key))
    if type(key) in (bool, float, type(None)):
        return key
    is_number = isinstance(key, int | np.integer) and str(key).lstrip("-").isdigit()
    return int(key) if is_number else str(key)


def space_from_plain(plain: Mapping[str, Any]) -> Space:
    """The inverse of `space_to_plain`, for data that may come from an untrusted file."""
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
