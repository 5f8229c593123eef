"""Simulators of which a process can have only one instance."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

from voltrl.settings import EnvSettings, SetupError
from voltrl.utils.memory import within_memory
from voltrl.utils.objects import innermost

Start = TypeVar("Start")


class OneInstanceOnly(SetupError):
    """A second copy could not be had while the first was open."""


def make_copies(
    settings: EnvSettings,
    seeds: Sequence[int],
    make: Callable[[int], Any],
    reset: Callable[[Any, int], Start],
) -> tuple[list[Any], list[Start]]:
    """One environment for each seed, and what its first reset gave."""
    envs: list[Any] = []
    starts: list[Start] = []
    fix = "If it allows only one instance, set env.num_envs=1."
    with ExitStack() as on_failure:
        for seed in within_memory(seeds, settings):
            try:
                envs.append(env := make(seed))
                if len(envs) == 2 and innermost(env) is innermost(envs[0]):
                    raise OneInstanceOnly(
                        f"{settings.id} gives the same object each time. Make new ones. {fix}"
                    )
                on_failure.callback(close, env)
                starts.append(reset(env, seed))
            except Exception as error:
                if len(starts) != 1 or isinstance(error, SetupError | MemoryError):
                    raise
                raise OneInstanceOnly(
                    f"A second copy of {settings.id} failed with {error!r}. {fix}"
                ) from error
        on_failure.pop_all()
    return envs, starts


def close(env: Any) -> None:
    """TorchRL's refuse to be closed before they have been started."""
    if not getattr(env, "is_closed", False):
        env.close()


class SingleInstance:
    """Until it is closed, whoever makes that environment in this process is lent this one."""

    def __init__(self, settings: EnvSettings, env: Any) -> None:
        self.loans = 0
        """Each one ends the episodes that the borrower before was playing."""
        self._env, self._key = env, _key(settings)
        self._spec, self._time_limit = env.env_spec, env.time_limit
        self._close, env.close = env.close, lambda **_: None
        _KEPT[self._key] = self

    def lend(self, seeds: Sequence[int]) -> Any:
        env, self.loans = self._env, self.loans + 1
        env.env_spec, env.time_limit = self._spec, self._time_limit
        env.resting[:], env.info_stats.counts = False, lambda env, agent: True
        env.applied_calls.undo_assignments()
        env.restart_all([seeds[0] + index for index in range(env.num_envs)])
        return env

    def close(self) -> None:
        if _KEPT.get(self._key) is self:
            del _KEPT[self._key]
            self._env.applied_calls.undo_assignments()
            self._close(raise_if_closed=False)


_KEPT: dict[str, SingleInstance] = {}


def kept_instance(settings: EnvSettings) -> SingleInstance | None:
    return _KEPT.get(_key(settings)) if _KEPT else None


def _key(settings: EnvSettings) -> str:
    return repr((settings.adapter, settings.id, getattr(settings, "kwargs", None)))
