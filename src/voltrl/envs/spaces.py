"""Gymnasium spaces: which are supported, how their values become tensors, and how to store them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from voltrl.settings import SetupError

ArraySpace = Box | Discrete | MultiDiscrete | MultiBinary
Path = tuple[str, ...]


def children(space: Space) -> dict[str, Space] | None:
    """The entries of a Dict or Tuple under the keys they have in a TensorDict; else None."""
    if isinstance(space, Dict):
        return dict(space.spaces)
    if isinstance(space, Tuple):
        return {str(index): entry for index, entry in enumerate(space.spaces)}
    return None


def leaves(space: Space, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each array in an observation, with the keys that lead to it."""
    entries = children(space)
    if entries is None:
        yield path, space
    else:
        for key, entry in entries.items():
            yield from leaves(entry, (*path, key))


def pick(observation: Any, path: Path) -> Any:
    """The array at `path`, in a TensorDict or in the dicts and tuples of a raw observation."""
    for key in path:
        observation = observation[int(key) if isinstance(observation, Sequence) else key]
    return observation


def storage_dtype(space: Space) -> np.dtype:
    """Frames and bits are bytes, which makes them four times cheaper to move than floats."""
    if isinstance(space, Box):
        return np.dtype(np.uint8 if space.dtype == np.uint8 else np.float32)
    return np.dtype(np.uint8 if isinstance(space, MultiBinary) else np.int64)


def to_tensors(space: Space, observation: Any, batch_shape: tuple[int, ...]) -> Any:
    """A batch of raw observations as a tensor, or as nested dicts of tensors."""
    entries = children(space)
    if entries is not None:
        return {
            key: to_tensors(entry, pick(observation, (key,)), batch_shape)
            for key, entry in entries.items()
        }
    array = np.require(observation, storage_dtype(space), ["C_CONTIGUOUS", "WRITEABLE"])
    shape = space.shape or ()
    # Reshaping alone would scramble an array whose axes are in another order.
    given, wanted = ([size for size in each if size != 1] for each in (array.shape, shape))
    if given[len(given) - len(wanted) :] == wanted:
        with suppress(ValueError):
            return torch.from_numpy(array.reshape(*batch_shape, *shape))
    raise SetupError(
        f"The environment gave arrays of shape {array.shape[1:]} for the space {space}. "
        "Make its observations, and its state, agree with their spaces."
    )


def stack(space: Space, observations: Sequence[Any], batch_shape: tuple[int, ...]) -> Any:
    """As `to_tensors`, from a flat list of single observations."""
    entries = children(space)
    if entries is None:
        return to_tensors(space, np.array(observations), batch_shape)
    return {
        key: stack(entry, [pick(each, (key,)) for each in observations], batch_shape)
        for key, entry in entries.items()
    }


def choice_counts(space: Space) -> list[int]:
    """The number of options of each discrete choice that makes up a value of the space."""
    if isinstance(space, Discrete):
        return [int(space.n)]
    if isinstance(space, MultiDiscrete):
        return space.nvec.ravel().tolist()
    assert isinstance(space, MultiBinary)
    return [2] * int(np.prod(space.shape))


def read_mask(given: Any, rows: int, options: int) -> np.ndarray:
    """Flags [rows, options], from one array or from one array per choice."""
    if isinstance(given, tuple) or (rows == 1 and isinstance(given, list)):
        given = np.hstack(given)
    mask = np.asarray(given, bool)
    if mask.size != rows * options:
        raise SetupError(
            f"An action mask has {mask.size / rows:g} entries. Give {options}: one for each option."
        )
    return mask.reshape(rows, options)


def checked_mask(env_id: str, given: Any, action: Space, expected: bool) -> np.ndarray | None:
    """The flags that an environment gave for one agent that is about to act."""
    if (given is not None) != expected:
        raise SetupError(
            f"{env_id} gives info['action_mask'] only at times. "
            "Give it after every reset and every step."
        )
    if given is None:
        return None
    counts = choice_counts(action)
    mask = read_mask(given, 1, sum(counts))[0].copy()
    if not np.logical_or.reduceat(mask, np.cumsum([0, *counts[:-1]])).all():
        raise SetupError(
            f"{env_id} gave an action mask that allows nothing. "
            "Allow at least one option of each choice until the episode ends."
        )
    return mask


def check_observation_space(space: Space) -> None:
    entries = children(space)
    if entries and all(isinstance(key, str) for key in entries):
        for entry in entries.values():
            check_observation_space(entry)
    elif not isinstance(space, ArraySpace):
        raise SetupError(
            f"The observation space {space} is not supported. Use Box, Discrete, MultiDiscrete "
            "or MultiBinary, or Tuples and string-keyed Dicts of them; "
            "gymnasium.wrappers.TransformObservation can convert it."
        )


def check_action_space(space: Space) -> None:
    if isinstance(space, Box) and not np.issubdtype(space.dtype, np.floating):
        raise SetupError(f"The action space {space} holds integers. Declare it as MultiDiscrete.")
    if not isinstance(space, ArraySpace):
        raise SetupError(
            f"The action space {space} is not supported. Use Discrete, MultiDiscrete, "
            "MultiBinary or Box; gymnasium.wrappers.TransformAction can convert it."
        )


def space_to_plain(space: Space) -> dict[str, Any]:
    """The space as lists and numbers, which a checkpoint can hold without pickled classes."""
    if isinstance(space, Dict | Tuple):
        entries = {key: space_to_plain(entry) for key, entry in (children(space) or {}).items()}
        return {"kind": "Dict" if isinstance(space, Dict) else "Tuple", "entries": entries}
    if isinstance(space, Discrete):
        return {"kind": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, MultiBinary):
        return {"kind": "MultiBinary", "shape": list(space.shape)}
    if isinstance(space, MultiDiscrete):
        counts = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"kind": "MultiDiscrete", "dtype": str(space.dtype), **counts}
    assert isinstance(space, Box)
    low, high = (
        (bound.flat[0] if np.all(bound == bound.flat[0]) else bound).tolist()
        for bound in (space.low, space.high)
    )
    shape = list(space.shape)
    return {"kind": "Box", "dtype": str(space.dtype), "shape": shape, "low": low, "high": high}


def space_from_plain(plain: Mapping[str, Any]) -> Space:
    match plain["kind"]:
        case "Dict":
            return Dict([(key, space_from_plain(entry)) for key, entry in plain["entries"].items()])
        case "Tuple":
            return Tuple(map(space_from_plain, plain["entries"].values()))
        case "Discrete":
            return Discrete(plain["n"], start=plain["start"])
        case "MultiBinary":
            return MultiBinary(plain["shape"])
        case "MultiDiscrete":
            return MultiDiscrete(plain["nvec"], plain["dtype"], start=plain["start"])
    low, high = (np.full(plain["shape"], plain[key], plain["dtype"]) for key in ("low", "high"))
    return Box(low, high, dtype=plain["dtype"])
