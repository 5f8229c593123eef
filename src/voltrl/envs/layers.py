"""Reaching into an outside environment: its wrappers and copies, also those in other processes.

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
from voltrl.utils.workarounds import swap_time_limit

# The attributes in which the libraries' wrappers and batches keep the environments within them.
_INNER = ("env", "aec_env", "par_env", "base_env", "_env", "envs", "_envs")
_RUNNING_NORMALIZERS = ("NormalizeObservation", "NormalizeReward", "VecNorm", "VecNormV2")
_VISIT = "_voltrl_visit"
# A context variable and no argument, since users' adapters take only settings and seeds.
_CHANGES: ContextVar[ExitStack | None] = ContextVar("changes", default=None)


def layers(env: Any, stop_at: Callable[[Any], bool] = lambda layer: False) -> list[Any]:
    """An environment and all that it wraps or batches in this process, outermost first.

    A layer for which `stop_at` is true is listed, but not entered.
    """
    found, seen = [env], {id(env)}
    for layer in found:
        own = {} if stop_at(layer) else getattr(layer, "__dict__", {})
        # A TorchRL environment is an `nn.Module`, which keeps its submodules apart.
        own = {**own, **own.get("_modules", {})}
        for part in (own[key] for key in _INNER if key in own):
            for inner in part if isinstance(part, list | tuple) else [part]:
                if hasattr(type(inner), "step") and id(inner) not in seen:
                    found.append(inner)
                    seen.add(id(inner))
    return found


def async_vectors(env: Any) -> list[AsyncVectorEnv]:
    """The layers of an environment whose copies are in other processes."""
    return [layer for layer in layers(env) if isinstance(layer, AsyncVectorEnv)]


def in_subprocesses(vector: AsyncVectorEnv, function: Callable, values: Sequence[Any]) -> tuple:
    """Call `function(copy, value)` for each of a vector's copies, in that copy's process."""
    vector.set_attr(_VISIT, [_Visit(function, value) for value in values])
    return vector.call(_VISIT)


class _Visit:
    """An attribute that, when it is called, passes the environment that has it to a function.

    `AsyncVectorEnv.call` does not pass the environment, so the garbage collector finds it.
    """

    def __init__(self, function: Callable, value: Any) -> None:
        self._function, self._value = function, value

    def __call__(self) -> Any:
        holders = gc.get_referrers(self)
        holders += gc.get_referrers(*(each for each in holders if type(each) is dict))
        env = next(x for x in holders if isinstance(x, Env) and vars(x).get(_VISIT) is self)
        delattr(env, _VISIT)
        return self._function(env, self._value)


@contextmanager
def collecting_changes() -> Iterator[ExitStack]:
    """Gather the calls of `undo_on_close`. Closing the stack makes them, and so does an error."""
    token = _CHANGES.set(changes := ExitStack())
    try:
        yield changes
    except BaseException:
        changes.close()
        raise
    finally:
        _CHANGES.reset(token)


def undo_on_close(function: Callable[..., Any], *arguments: Any) -> bool:
    """Have a change to the user's objects undone when the environment being made is closed.

    Returns False, and does nothing, if no environment is being made.
    """
    if (changes := _CHANGES.get()) is not None:
        changes.callback(function, *arguments)
    return changes is not None


def refuse_running_statistics(*parts: Any) -> None:
    """Refuse a running normaliser at any depth of these environments or transforms."""
    for name in (name for part in parts for name in _normalizers(part)):
        raise SetupError(
            f"{name} would keep other statistics in each copy, and none in a checkpoint. "
            "Drop it: policy.normalize_vectors and policy.normalize_values do its job."
        )


def _normalizers(env: Any, _: None = None) -> list[str]:
    """The class names of an environment's running normalisers."""
    names = [
        type(layer).__name__
        for layer in layers(env)
        if any(kind.__name__ in _RUNNING_NORMALIZERS for kind in type(layer).__mro__)
    ]
    for vector in async_vectors(env):
        for found in in_subprocesses(vector, _normalizers, [None] * vector.num_envs):
            names += found
    return names


def replace_time_limits(env: Any, limit: int) -> None:
    """Give this limit to each `TimeLimit` in an environment, even if it had a shorter one."""
    undo_on_close(_swap_limits, env, _swap_limits(env, [limit]))
    for vector in async_vectors(env):
        before = in_subprocesses(vector, _swap_limits, [[limit]] * vector.num_envs)
        undo_on_close(_restore_limits, vector, before)


def _swap_limits(env: Any, limits: list[int]) -> list[int]:
    """Give the `TimeLimit` wrappers one limit for all, or one each, and return their old ones."""
    wrappers = [layer for layer in layers(env) if isinstance(layer, TimeLimit)]
    return [swap_time_limit(wrapper, limit) for wrapper, limit in zip(wrappers, cycle(limits))]


def _restore_limits(vector: AsyncVectorEnv, limits: Sequence[list[int]]) -> None:
    # After a crash or an interruption, the processes may be gone or in the middle of a step.
    with suppress(Exception):
        in_subprocesses(vector, _swap_limits, limits)
