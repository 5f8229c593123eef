"""Making a `BatchedEnv` from its settings, or lending it if a process can have only one.

`env.num_envs=1` is enough for a simulator whose second copy raises an exception. One whose second
copy would hang, crash or share the first one's state needs `env.single_instance=true`. If the limit
is one for each process, `workers` and `env.num_envs` can be the same number, and the learner
evaluates in an instance of its own.

A single instance is refused if no episode could end between two evaluations that each cut it off. A
continued run starts a new episode in it. Evaluation has the original values of what `set_attr`
changed, but a `call` cannot be undone, and so needs `evaluation=True`. No clips can be recorded
during such a run.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, TypeVar

from torch import device

from voltrl.envs.adapters.common import OneInstanceOnly, placing
from voltrl.envs.contract import BatchedEnv
from voltrl.envs.copying import Borrowed
from voltrl.envs.env_spec import INFO
from voltrl.envs.layers import collecting_changes
from voltrl.envs.seeds import Purpose, env_seeds
from voltrl.settings import EnvSettings, SetupError
from voltrl.utils.devices import CPU
from voltrl.utils.errors import missing_extra
from voltrl.utils.imports import GIVEN, import_class
from voltrl.utils.memory import Blame, Need, Place, blame, require_memory
from voltrl.utils.objects import innermost

Result = TypeVar("Result")


def make_env(settings: EnvSettings, seeds: Sequence[int], learner: device = CPU) -> BatchedEnv:
    """The environments that `settings` describe: one per seed, unless their number is fixed.

    `learner` is the device that `env.device=learner` means.
    """
    if kept := kept_instance(settings):
        return kept.lend(seeds)
    require_memory(*env_needs(settings, len(seeds)))
    with placing(settings, learner), collecting_changes() as changes:
        env = _adapter(settings).from_settings(settings, seeds)
    env.changes, env.is_borrowed = changes, isinstance(GIVEN.get(settings.id), Borrowed)
    if settings.score is not None:
        env.env_spec = replace(env.env_spec, score=settings.score)
    if settings.action_repeat > 1:
        try:
            env.repeat_actions(settings.action_repeat)
        except SetupError:
            env.close()
            raise
    env.info_stats.summed = {key.removeprefix(INFO) for key in settings.info_sums}
    env.info_stats.keep([*env.info_stats.summed, env.env_spec.score.removeprefix(INFO)])
    return env


def follow_learner(settings: EnvSettings, env: BatchedEnv, learner: device) -> None:
    """Move the simulation to the learner's device if it can move. Load any saved state first."""
    if settings.device != "cpu":
        env.run_on(learner)


def allows_another(settings: EnvSettings, env: BatchedEnv) -> bool:
    """Whether a second environment can be made from these settings while `env` is open."""
    try:
        another = make_env(settings, trial_seeds(settings, 0), env.tensor_device)
    except Exception:  # Each simulator has an error of its own for this.
        return False
    if innermost(another.simulators()[0]) is innermost(env.simulators()[0]):
        return False
    another.close()
    return True


def trial_seeds(settings: EnvSettings, seed: int, first: int = 0) -> list[int]:
    """The seeds of a trial environment. A batched simulator may take the CPU for a batch of one."""
    count = min(2, settings.num_envs) if makes_batches(settings) else 1
    return env_seeds(seed, Purpose.PROBE, first, count)


def makes_batches(settings: EnvSettings) -> bool:
    """Whether the settings name an outside simulator that takes `num_envs` itself."""
    return _adapter(settings).makes_batches(settings)


def make_only_instance(settings: EnvSettings, seed: int, learner: device = CPU) -> BatchedEnv:
    """Make a simulator that cannot be made again, at its full size if it takes `num_envs`."""
    count = settings.num_envs if makes_batches(settings) else 1
    return make_env(settings, env_seeds(seed, Purpose.PROBE, 0, count), learner)


def sharing_if_needed(settings: EnvSettings, work: Callable[[EnvSettings], Result]) -> Result:
    """Call `work(settings)`, and again with one shared instance if a second cannot be made."""
    if not settings.single_instance:
        try:
            return work(settings)
        except OneInstanceOnly:
            count = settings.num_envs if makes_batches(settings) else 1
            settings = replace(settings, single_instance=True, num_envs=count)
    if kept_instance(settings):
        return work(settings)
    # There is no learner to follow here, and the CPU may mean other physics than training had.
    placed = replace(settings, device="auto") if settings.device == "learner" else settings
    with closing(SingleInstance(settings, make_only_instance(placed, 0))):
        return work(settings)


def env_needs(settings: EnvSettings, count: int, place: Place = "learner") -> list[Need]:
    """The memory that `count` environments need, for the check before they are made."""
    kind = _adapter(settings)
    suspects = env_blame(settings, "num_envs") if count > 1 else env_blame(settings)
    # Reserved address space is checked only for this process, whose limit is known.
    reserved = count * kind.reserved_per_env * (place == "learner")
    size = count * kind.bytes_per_env(settings)
    return [Need(size, suspects, place), Need(reserved, suspects, "reserved")]


def env_blame(settings: EnvSettings, *others: str) -> Blame:
    """The settings to suggest lowering when the environments need too much memory."""
    return blame("env.", settings, *_adapter(settings).size_settings, *others)


def _adapter(settings: EnvSettings) -> Any:
    try:
        return import_class(settings.adapter, BatchedEnv)
    except SetupError as error:
        if settings.extra and isinstance(error.__cause__, ModuleNotFoundError):
            raise missing_extra(f"env={settings.family}", settings.extra) from error
        raise


class SingleInstance:
    """Keeps a simulator open, and has `make_env` lend it out instead of making another."""

    def __init__(self, settings: EnvSettings, env: BatchedEnv) -> None:
        self.loans = 0
        """How often it has been lent. Each loan ends the previous borrower's episodes."""
        self._env, self._key = env, _key(settings)
        self._spec, self._time_limit = env.env_spec, env.time_limit
        env.is_kept = True
        _KEPT[self._key] = self

    def lend(self, seeds: Sequence[int]) -> BatchedEnv:
        """The environment, restarted and without the previous borrower's changes."""
        env, self.loans = self._env, self.loans + 1
        env.env_spec, env.time_limit = self._spec, self._time_limit
        env.resting[:], env.info_stats.counts = False, lambda env, agent: True
        env.episode_seeds = None
        env.applied_calls.undo_assignments()
        env.restart_all([seeds[0] + index for index in range(env.num_envs)])
        return env

    def follow_training(self, env_steps: int) -> None:
        self._env.follow_training(env_steps // self._env.num_envs)

    def close(self) -> None:
        if _KEPT.get(self._key) is self:
            del _KEPT[self._key]
            self._env.applied_calls.undo_assignments()
            self._env.is_kept = False
            self._env.close(raise_if_closed=False)


_KEPT: dict[str, SingleInstance] = {}


def kept_instance(settings: EnvSettings) -> SingleInstance | None:
    """The `SingleInstance` that this process has for these settings, or None."""
    return _KEPT.get(_key(settings)) if _KEPT else None


def _key(settings: EnvSettings) -> str:
    return repr((settings.adapter, settings.id, getattr(settings, "kwargs", None)))
