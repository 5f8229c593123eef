"""Looking for what would silently spoil training in an environment."""

import signal
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import wraps
from pathlib import Path
from threading import current_thread, main_thread
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box, MultiBinary
from tensordict import TensorDict
from torch import Tensor

from voltrl.collectors.direct import DirectCollector
from voltrl.collectors.monitor import EpisodeStats, require_finite, steps_of
from voltrl.collectors.opponents import random_player
from voltrl.envs import spaces
from voltrl.envs.contract import BatchedEnv
from voltrl.envs.env_spec import EnvSpec
from voltrl.envs.making import (
    OneInstanceOnly,
    allows_another,
    make_env,
    makes_batches,
    sharing_if_needed,
)
from voltrl.envs.saving import GlobalStreams
from voltrl.settings import EnvSettings, SetupError
from voltrl.utils.devices import on_host

_STEPS_AT_ONCE = 50
_SECONDS_TO_COMPILE = 40
_PACKAGE = str(Path(__file__).parents[1])
_SEEDS = (11, 12, 13, 14)
_WILD_OBSERVATION, _WILD_REWARD = 1e6, 1e3


class Finding(NamedTuple):
    certain: bool
    """False if the environment's author may have intended this."""
    text: str


class EnvChecker:
    """Plays randomly in a few copies of an environment, for `steps` of each or for `seconds`."""

    def __init__(self, settings: EnvSettings, steps: int, seconds: float) -> None:
        self.env_spec: EnvSpec | None = None
        self.single_instance = False
        self.steps = self._steps_each = 0
        self._seconds, self._untimed_steps = 0.0, 0
        self._patience = seconds + _SECONDS_TO_COMPILE
        self.lengths: list[int] = []
        self._found: dict[Any, Finding] = {}
        self._terminated_at: Counter[int] = Counter()
        self._rewards: set[float] = set()
        usual = spaces.REFUSES_ROUNDING.set(True)
        try:
            sharing_if_needed(settings, lambda settings: self._examine(settings, steps, seconds))
        except SetupError as error:
            # An environment that cannot be made is an error in the command, and not a finding.
            if self.env_spec is None:
                raise
            self._found["stopped"] = Finding(
                True, str(error).partition("; the same command")[0].rstrip(".") + "."
            )
        except Exception as error:
            self._found["stopped"] = Finding(True, _describe(error))
        finally:
            spaces.REFUSES_ROUNDING.reset(usual)
        found = self.single_instance and not settings.single_instance
        if found and settings.num_envs > 1 and not makes_batches(settings):
            text = "A second copy cannot be made, so only one was checked. Set env.num_envs=1."
            self._found["single"] = Finding(False, text)
        self._add_findings(self._ending_findings())

    @property
    def findings(self) -> list[Finding]:
        return sorted(self._found.values(), key=lambda finding: not finding.certain)

    @property
    def seconds_per_step(self) -> float | None:
        """The time of a step in the environment and its adapter, or None after too few steps."""
        timed = self.steps - self._untimed_steps
        return self._seconds / timed if timed else None

    def _examine(self, settings: EnvSettings, steps: int, seconds: float) -> None:
        self.single_instance = settings.single_instance
        self._play(settings, steps, seconds)
        self._add_findings(_seed_findings(settings))

    def _play(self, settings: EnvSettings, steps: int, seconds: float) -> None:
        with closing(make_env(settings, _SEEDS)) as env:
            self.env_spec, stats = env.env_spec, EpisodeStats(env.env_spec)
            for name in ("step_envs", "reset_envs", "observe"):
                setattr(env, name, self._timed(getattr(env, name)))
            collector = DirectCollector(env, random_player(env, 0), _STEPS_AT_ONCE)
            # The first steps may compile the simulator.
            until = None
            while self._steps_each < steps and time.monotonic() < (until or np.inf):
                rollout = on_host(collector.rollout())
                self._add_findings(_value_findings(rollout, env.env_spec))
                self._count(rollout, stats)
                if until is None:
                    until = time.monotonic() + seconds
                    self._seconds, self._untimed_steps = 0.0, self.steps
                require_finite(rollout, env.env_spec.groups, _SEEDS, "random play")

    def _timed(self, method: Any) -> Any:
        def timed(*arguments: Any) -> Any:
            began = time.perf_counter()
            with _time_limit(self._patience, method.__name__):
                result = method(*arguments)
            self._seconds += time.perf_counter() - began
            return result

        return wraps(method)(timed)

    def _count(self, rollout: TensorDict, stats: EpisodeStats) -> None:
        self.steps += int((taken := steps_of(rollout).sum(1)).sum())
        self._steps_each += int(taken.min())
        lengths = stats.add(rollout)[1]["length"].long()
        self.lengths += lengths.tolist()
        terminated = rollout["next", "terminated"].T[rollout["next", "done"].T]
        self._terminated_at.update(lengths[terminated].tolist())
        for name in self.env_spec.groups if self.env_spec else ():
            self._rewards.update(rollout["next", name, "reward"].unique()[:2].tolist())

    def _add_findings(self, findings: Iterator[tuple[Any, Finding]]) -> None:
        for key, finding in findings:
            self._found.setdefault(key, finding)

    def _ending_findings(self) -> Iterator[tuple[str, Finding]]:
        if "stopped" in self._found:
            return
        longest = max(self.lengths, default=0)
        at_the_limit = self._terminated_at[longest]
        # Chance endings thin out towards the longest, and a time limit piles them up there.
        if longest > 1 and at_the_limit >= max(4, 3 * self._terminated_at[longest - 1]):
            text = (
                f"{at_the_limit} of {len(self.lengths)} episodes were terminated after exactly "
                f"{longest} steps, and none was longer. If that is a time limit, report it as "
                "truncated, or show the time left in the observation."
            )
            yield "limit", Finding(False, text)
        if not self.lengths:
            text = (
                f"No episode ended in {self._steps_each:,} steps, so no return would be "
                "logged. If they never end, set env.max_episode_steps."
            )
            yield "endless", Finding(False, text)
        if self._rewards == {0}:
            text = "Every reward was 0, so there is nothing to learn from until one is found."
            yield "unpaid", Finding(False, text)


@contextmanager
def _time_limit(seconds: float, what: str) -> Iterator[None]:
    def give_up(*_: Any) -> None:
        raise TimeoutError(
            f"{'a reset' if 'reset' in what else 'a step'} took over {seconds:g} seconds"
        )

    if not hasattr(signal, "setitimer") or current_thread() is not main_thread():
        yield
        return
    before = signal.signal(signal.SIGALRM, give_up)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, before)
        signal.setitimer(signal.ITIMER_REAL, *timer)


def _describe(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    theirs = (frame for frame in reversed(frames) if not frame.filename.startswith(_PACKAGE))
    place = next(theirs, frames[-1])
    return (
        f"It raised {type(error).__name__}: {error}, in {place.name} at {place.filename}, line "
        f"{place.lineno}. That would end training too."
    )


def _value_findings(rollout: TensorDict, spec: EnvSpec) -> Iterator[tuple[Any, Finding]]:
    for key, whole in spec.global_spaces.items():
        for path, space in spaces.leaves(whole, (key,)):
            yield from _array_findings(f"The {'.'.join(path)}", space, spaces.pick(rollout, path))
    for name, group in spec.groups.items():
        own, whose = rollout[name], f"{name}'s " if len(spec.groups) > 1 else "The "
        active = own.get("active_mask", torch.ones(own.shape, dtype=torch.bool))
        after = rollout["next", name]
        seen = torch.cat([own["observation"][active], after["observation"][after["truncated"]]])
        for path, space in spaces.leaves(group.observation):
            label = whose + ".".join(("observation", *path))
            yield from _array_findings(label, space, spaces.pick(seen, path))
        if (size := _largest(rollout["next", name, "reward"])) > _WILD_REWARD:
            text = f"{whose}reward reached {size:.3g} in one step. A few such would swamp the rest."
            yield (name, "reward"), Finding(False, f"{text} Scale it, or set algo.reward_clip.")
        if group.masked:
            choices = own["action_mask"][active].split(spaces.choice_counts(group.action), -1)
            if not all(options.any(-1).all() for options in choices):
                text = f"{whose}action mask allowed nothing. Always allow at least one option."
                yield (name, "mask"), Finding(True, text)


def _array_findings(label: str, space: Any, rows: Tensor) -> Iterator[tuple[Any, Finding]]:
    if (stray := _outside(space, rows)) is not None:
        text = f"{label} had the value {stray:.6g}, outside its space {space}."
        yield label, Finding(True, f"{text} Widen the space, or clip the value.")
    if rows.dtype == torch.float32 and (size := _largest(rows)) > _WILD_OBSERVATION:
        text = f"{label} reached {size:.3g}, where float32 keeps no fractions."
        yield (label, "scale"), Finding(False, f"{text} Scale it, or make its space float64.")


def _largest(numbers: Tensor) -> float:
    return float(np.abs(numbers.float().nan_to_num(0, 0, 0).numpy()).max(initial=0))


def _outside(space: Any, rows: Tensor) -> float | None:
    values = rows.numpy()
    if isinstance(space, Box):
        # Round the values to the space's type, as its bounds were rounded.
        values = values.astype(space.dtype) if space.dtype.kind == "f" else values
        low, high = space.low, space.high
    elif isinstance(space, MultiBinary):
        low, high = np.array(0), np.array(1)
    else:
        low = np.asarray(space.start)
        high = low + np.reshape(spaces.choice_counts(space), space.shape) - 1
    stray = values[(values < low) | (values > high)]
    return float(stray[0]) if len(stray) else None


def _seed_findings(settings: EnvSettings) -> Iterator[tuple[str, Finding]]:
    def play(seeds: list[int]) -> list[list[Tensor]]:
        # Twice, since only the first reset is given the seed.
        with closing(make_env(settings, seeds)) as env:
            return [_begin_episodes(env) for _ in range(2)]

    def same(one: list[Tensor], another: list[Tensor]) -> bool:
        return all(map(torch.equal, one, another))

    first, again, other = play([1, 2]), play([1, 2]), play([3, 4])
    if not all(map(same, first, again)):
        text = (
            "The same seed and actions gave other episodes, so it ignores its seed. Draw from the "
            "generator that reset(seed=...) seeds, such as Gymnasium's self.np_random."
        )
        yield "seed", Finding(True, text)
        return
    if not settings.single_instance and not same(
        first[0], _beside_another(settings, [1, 2], [3, 4])
    ):
        text = (
            "A copy's episodes changed when another copy was stepped, so they share state: a "
            "global, an attribute of the class, or a simulator's default client. Give each its "
            "own, or set env.num_envs=1 env.single_instance=true."
        )
        yield "shared", Finding(True, text)
    if any(map(same, first, other)):
        text = (
            "Other seeds gave the same episodes. If it is meant to be random, it ignores its seed, "
            "and evaluation would repeat training's episodes."
        )
        yield "seed", Finding(False, text)


def _begin_episodes(
    env: BatchedEnv, before_step: Callable[[], None] = lambda: None
) -> list[Tensor]:
    act = random_player(env, 0)

    def player(step: TensorDict) -> TensorDict:
        before_step()
        return act(step)

    steps = on_host(DirectCollector(env, player, _STEPS_AT_ONCE).rollout())
    parts = (steps["next", name].select("observation", "reward") for name in env.env_spec.groups)
    return [x.nan_to_num() for part in parts for x in part.values(True, True)]


def _beside_another(settings: EnvSettings, seeds: list[int], others: list[int]) -> list[Tensor]:
    """As `_begin_episodes`, while a second batch takes a step before each of this one's."""
    # Drawing on the global random streams does no harm, so they are put back each time.
    streams = GlobalStreams()
    with closing(make_env(settings, seeds)) as env:
        before = streams.state_dict()
        if makes_batches(settings) and not allows_another(settings, env):
            raise OneInstanceOnly(settings.id)
        with closing(make_env(settings, others)) as other:
            collector = DirectCollector(other, random_player(other, 1), 1)
            streams.load_state_dict(before)

            def step_the_other() -> None:
                before = streams.state_dict()
                collector.rollout()
                streams.load_state_dict(before)

            return _begin_episodes(env, step_the_other)
