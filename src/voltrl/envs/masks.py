"""Reading and checking action masks, in the forms in which environments give them."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, cast

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict

from voltrl.envs.spaces import children, choice_counts, leaves, pick, tensor_keys
from voltrl.settings import SetupError
from voltrl.utils.errors import suggest


def shows_mask(observation: Space, action: Space) -> bool:
    """Whether the observation has an `action_mask` with a flag for each option."""
    if (mask := (children(observation) or {}).get("action_mask")) is None:
        return False
    flags = sum(math.prod(array.shape or ()) for _, array in leaves(mask))
    part_by_part = children(mask) is not None and children(action) is not None
    return flags == sum(choice_counts(action)) or (part_by_part and bool(choice_counts(action)))


def read_mask(given: Any, rows: int, action: Space) -> np.ndarray:
    """Masks [rows, options], from one array, or from one for each choice or part of the action.

    A mask that is None allows everything.
    """
    options, parts = sum(choice_counts(action)), children(action)
    if given is None or (parts is None and not options):
        return np.ones((rows, options), bool)
    if isinstance(given, tuple) or (rows == 1 and isinstance(given, list)):
        if parts and len(given) == len(parts) and not any(map(np.isscalar, given)):
            given = dict(zip(parts, given, strict=True))
        else:
            given = _side_by_side(given, rows)
    if parts and isinstance(given, Mapping):
        names = tensor_keys(action.spaces if isinstance(action, Dict) else ())
        named = {names.get(key, str(key)): part for key, part in given.items()}
        if unknown := sorted(named.keys() - parts.keys()):
            raise SetupError(
                f"An action mask has the part {unknown[0]}. {suggest(unknown[0], parts)}"
            )
        return np.hstack([read_mask(named.get(key), rows, part) for key, part in parts.items()])
    mask = np.asarray(given, bool)
    if mask.size != rows * options:
        raise wrong_size(mask.size / rows, options)
    if rows > 1 and mask.ndim > 1 and rows not in np.cumprod(mask.shape):
        raise SetupError(
            f"The action masks of {rows} observations have the shape {mask.shape}. "
            f"Give one row of {options} flags for each."
        )
    return mask.reshape(rows, options)


def allows_nothing(mask: np.ndarray, action: Space) -> bool:
    """Whether a mask [..., options] leaves any choice without an option."""
    starts = np.cumsum([0, *choice_counts(action)[:-1]])
    return not np.logical_or.reduceat(mask, starts, axis=-1).all()


def wrong_size(flags: float, options: int) -> SetupError:
    return SetupError(f"An action mask has {flags:g} entries. Give {options}: one for each option.")


def given_only_at_times(env_id: str) -> SetupError:
    return SetupError(
        f"{env_id} gives info['action_mask'] only at times. "
        "Give it after every reset and every step."
    )


def _side_by_side(given: Any, rows: int) -> np.ndarray:
    """The masks of several choices, joined along their last axis."""
    if isinstance(given, tuple) or (rows == 1 and isinstance(given, list)):
        return np.hstack([_side_by_side(part, rows) for part in given] or [np.empty(0)])
    return np.atleast_1d(given).ravel() if rows == 1 else np.asarray(given)


def checked_mask(env_id: str, given: Any, action: Space, expected: bool) -> np.ndarray | None:
    """The mask [options] of an agent that is about to act, or None if none is `expected`."""
    if (given is not None) != expected:
        raise given_only_at_times(env_id)
    if given is None:
        return None
    mask = read_mask(given, 1, action)[0].copy()
    require_an_option(env_id, mask, action)
    return mask


def require_an_option(env_id: str, mask: Any, action: Space) -> None:
    """Refuse a mask that allows nothing, unless reading it would mean waiting for a device."""
    if getattr(mask, "is_cpu", True) and allows_nothing(np.asarray(mask), action):
        raise SetupError(
            f"{env_id} gave an action mask that allows nothing. "
            "Allow at least one option of each choice until the episode ends."
        )


def last_mask(given: Any, action: Space) -> np.ndarray:
    """The mask that comes with a truncated episode's last observation, for bootstrapping.

    No agent acts on it, so an environment may leave it out or empty. Everything is then allowed.
    """
    with suppress(SetupError):
        return cast(np.ndarray, checked_mask("", given, action, expected=True))
    return read_mask(None, 1, action)[0]


class MaskSource:
    """Finds an environment's action mask: in its `info`, else from a method or its observation.

    Args:
        settings: may say `obey_observed_mask`.
        seen: one environment's observation space.
        action: its action space.
        method: calls an environment's `action_masks`, if it has that method.
        first_info: the `info` of the first reset.
    """

    def __init__(
        self, settings: Any, seen: Space, action: Space, method: Any, first_info: Mapping
    ) -> None:
        obeyed = getattr(settings, "obey_observed_mask", False)
        self._method = method
        self._observed = obeyed and not method and shows_mask(seen, action)
        self.exists = bool(method or self._observed or first_info.get("action_mask") is not None)

    def read(self, observation: Any, info: Mapping, env: Any = None) -> Any:
        """The mask as the environment gives it, or None. Without `env`, no method is called."""
        if (given := info.get("action_mask")) is not None:
            return given
        if self._observed:
            return pick(observation, ("action_mask",))
        return self._method(env) if self._method and env is not None else None
