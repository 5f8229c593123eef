"""The wrappers and copies that make up an environment, also those in other processes.

The processes of an `AsyncVectorEnv` import this module, so it must not import torch.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from itertools import cycle
from typing import Any

from gymnasium import Env
from gymnasium.vector import AsyncVectorEnv
from gymnasium.wrappers import TimeLimit

from voltrl.settings import SetupError

# Where the libraries' wrappers and batches keep what they hold.
_INNER = ("env", "aec_env", "par_env", "base_env", "_env", "envs", "_envs")
_KEEP_STATISTICS = ("NormalizeObservation", "NormalizeReward", "VecNorm", "VecNormV2")
_VISIT = "_voltrl_visit"


def layers(env: Any) -> list[Any]:
    """Those in this process, from the outermost inwards."""
    found, seen = [env], {id(env)}
    for layer in found:
        own = getattr(layer, "__dict__", {})
        own = {**own, **own.get("_modules", {})}
        for part in (own[key] for key in _INNER if key in own):
            for inner in part if isinstance(part, list | tuple) else [part]:
                if hasattr(type(inner), "step") and id(inner) not in seen:
                    found.append(inner)
                    seen.add(id(inner))
    return found


def in_subprocesses(vector: AsyncVectorEnv, function: Callable, values: Sequence[Any]) -> tuple:
    """`function(copy, value)` for each of its copies, in that copy's process."""
    vector.set_attr(_VISIT, [_Visit(function, value) for value in values])
    return vector.call(_VISIT)


class _Visit:
    """`AsyncVectorEnv.call` does not pass the copy, so this looks for whose attribute it is."""

    def __init__(self, function: Callable, value: Any) -> None:
        self._function, self._value = function, value

    def __call__(self) -> Any:
        holders = gc.get_referrers(self)
        holders += gc.get_referrers(*(each for each in holders if type(each) is dict))
        env = next(x for x in holders if isinstance(x, Env) and vars(x).get(_VISIT) is self)
        delattr(env, _VISIT)
        return self._function(env, self._value)


def refuse_running_statistics(*parts: Any) -> None:
    """In these environments or transforms, whoever put them there and however deep they lie."""
    for name in (name for part in parts for name in _normalizers(part)):
        raise SetupError(
            f"{name} would keep other statistics in each copy, and none in a checkpoint. "
            "Drop it: policy.normalize_vectors and policy.normalize_values do its job."
        )


def _normalizers(env: Any, _: None = None) -> list[str]:
    names = []
    for layer in layers(env):
        if any(kind.__name__ in _KEEP_STATISTICS for kind in type(layer).__mro__):
            names.append(type(layer).__name__)
        if isinstance(layer, AsyncVectorEnv):
            for found in in_subprocesses(layer, _normalizers, [None] * layer.num_envs):
                names += found
    return names


def replace_time_limits(env: Any, limit: int) -> None:
    """Give each `TimeLimit` in it this limit, which may be longer, as `gymnasium.make` does."""
    for layer in layers(env):
        if isinstance(layer, TimeLimit):
            undo_on_close(setattr, layer, "_max_episode_steps", layer._max_episode_steps)
            layer._max_episode_steps = limit
        elif isinstance(layer, AsyncVectorEnv):
            before = in_subprocesses(layer, _swap_limits, [[limit]] * layer.num_envs)
            undo_on_close(_restore_limits, layer, before)


def _swap_limits(env: Any, limits: list[int]) -> list[int]:
    """Takes one limit for all, or one for each. Returns those that they replace."""
    wrappers = [layer for layer in layers(env) if isinstance(layer, TimeLimit)]
    before = [wrapper._max_episode_steps for wrapper in wrappers]
    for wrapper, limit in zip(wrappers, cycle(limits)):
        wrapper._max_episode_steps = limit
    return before


def _restore_limits(vector: AsyncVectorEnv, limits: Sequence[list[int]]) -> None:
    # After a crash or an interruption, its processes may be gone or in the middle of a step.
    with suppress(Exception):
        in_subprocesses(vector, _swap_limits, limits)


# Not an argument, since users write adapters too, and theirs take only settings and seeds.
_CHANGES: ContextVar[ExitStack | None] = ContextVar("changes", default=None)


@contextmanager
def collecting_changes() -> Iterator[ExitStack]:
    """Closing the stack undoes them. That happens at once if there is an error."""
    token = _CHANGES.set(changes := ExitStack())
    try:
        yield changes
    except BaseException:
        changes.close()
        raise
    finally:
        _CHANGES.reset(token)


def undo_on_close(function: Callable[..., Any], *arguments: Any) -> bool:
    """Have this called when the environment that is being made is closed, if one is being made."""
    if (changes := _CHANGES.get()) is not None:
        changes.callback(function, *arguments)
    return changes is not None
