"""Looking for what would silently spoil training in an environment."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, MultiBinary
from tensordict import TensorDict
from torch import Tensor

from voltrl.collectors.monitor import EpisodeStats, require_finite
from voltrl.collectors.opponents import random_player
from voltrl.collectors.runner import make_collector
from voltrl.envs import spaces
from voltrl.envs.contract import BatchedEnv, make_env
from voltrl.envs.env_spec import EnvSpec
from voltrl.settings import EnvSettings, GymSettings, SetupError
from voltrl.settings.importing import class_path

_STEPS_AT_ONCE = 50
_SEEDS = (11, 12, 13, 14)
_WILD_OBSERVATION, _WILD_REWARD = 1e6, 1e3


class Finding(NamedTuple):
    certain: bool
    """Otherwise it may be as the environment's author meant it."""
    text: str


class WholeNumbers(gymnasium.ObservationWrapper):
    """Sees the raw values, before a space of integers has rounded or wrapped them."""

    def observation(self, observation: Any) -> Any:
        for path, space in spaces.leaves(self.observation_space):
            raw, dtype = np.asarray(spaces.pick(observation, path)), spaces.storage_dtype(space)
            if dtype.kind in "iu" and (changed := raw[raw.astype(dtype) != raw]).size:
                raise SetupError(
                    f"The {'.'.join(('observation', *path))} had the value {changed[0]:.6g}, which "
                    f"its space's {dtype} cannot hold. Change the space, or the value."
                )
        return observation


class EnvChecker:
    """Random play in a few copies of an environment, for so many `steps` of each or `seconds`."""

    def __init__(self, settings: EnvSettings, steps: int, seconds: float) -> None:
        if type(settings) is GymSettings:
            settings = replace(settings, wrappers=[*settings.wrappers, class_path(WholeNumbers)])
        self.steps = 0
        self._seconds, self._untimed_steps = 0.0, 0
        self.lengths: list[int] = []
        self._found: dict[Any, Finding] = {}
        self._terminated_at: Counter[int] = Counter()
        self._rewards: set[float] = set()
        try:
            self._play(settings, steps, seconds)
            self._add_findings(_seed_findings(settings))
        except SetupError as error:
            if not hasattr(self, "env_spec"):
                raise
            self._found["stopped"] = Finding(
                True, str(error).partition("; the same command")[0].rstrip(".") + "."
            )
        self._add_findings(self._ending_findings())

    @property
    def findings(self) -> list[Finding]:
        return sorted(self._found.values(), key=lambda finding: not finding.certain)

    @property
    def seconds_per_step(self) -> float | None:
        """In the environment and its adapter, if there were enough steps to tell."""
        timed = self.steps - self._untimed_steps
        return self._seconds / timed if timed else None

    def _play(self, settings: EnvSettings, steps: int, seconds: float) -> None:
        with closing(make_env(settings, _SEEDS)) as env:
            self.env_spec, stats = env.env_spec, EpisodeStats(env.env_spec)
            for name in ("step_envs", "reset_envs", "observe"):
                setattr(env, name, self._timed(getattr(env, name)))
            collector = make_collector(env, random_player(env, 0), _STEPS_AT_ONCE)
            # The first steps may compile the simulator.
            until = None
            while self.steps < steps * len(_SEEDS) and time.monotonic() < (until or np.inf):
                rollout = collector.rollout()
                self._add_findings(_value_findings(rollout, env.env_spec))
                self._count(rollout, stats)
                if until is None:
                    until = time.monotonic() + seconds
                    self._seconds, self._untimed_steps = 0.0, self.steps
                require_finite(rollout, env.env_spec.groups, _SEEDS, "random play")

    def _timed(self, method: Any) -> Any:
        def timed(*arguments: Any) -> Any:
            began = time.perf_counter()
            result = method(*arguments)
            self._seconds += time.perf_counter() - began
            return result

        return timed

    def _count(self, rollout: TensorDict, stats: EpisodeStats) -> None:
        self.steps += rollout.numel()
        lengths = stats.add(rollout)[1]["length"].long()
        self.lengths += lengths.tolist()
        terminated = rollout["next", "terminated"].T[rollout["next", "done"].T]
        self._terminated_at.update(lengths[terminated].tolist())
        for name in self.env_spec.groups:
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
                f"No episode ended in {self.steps // len(_SEEDS):,} steps, so no return would be "
                "logged. If they never end, set env.max_episode_steps."
            )
            yield "endless", Finding(False, text)
        if self._rewards == {0}:
            text = "Every reward was 0, so there is nothing to learn from until one is found."
            yield "unpaid", Finding(False, text)


def _value_findings(rollout: TensorDict, spec: EnvSpec) -> Iterator[tuple[Any, Finding]]:
    for name, group in spec.groups.items():
        own, whose = rollout[name], f"{name}'s " if len(spec.groups) > 1 else "The "
        active = own.get("active_mask", torch.ones(own.shape, dtype=torch.bool))
        after = rollout["next", name]
        seen = torch.cat([own["observation"][active], after["observation"][after["truncated"]]])
        for path, space in spaces.leaves(group.observation):
            rows, label = spaces.pick(seen, path), ".".join(("observation", *path))
            if (stray := _outside(space, rows)) is not None:
                text = f"{whose}{label} had the value {stray:.6g}, outside its space {space}."
                yield (name, path), Finding(True, f"{text} Widen the space, or clip the value.")
            if (size := _largest(rows)) > _WILD_OBSERVATION:
                text = f"{whose}{label} reached {size:.3g}, where float32 keeps no fractions."
                yield (name, path, "scale"), Finding(False, f"{text} Scale it, or take its log.")
        if (size := _largest(rollout["next", name, "reward"])) > _WILD_REWARD:
            text = f"{whose}reward reached {size:.3g} in one step. A few such would swamp the rest."
            yield (name, "reward"), Finding(False, f"{text} Scale it, or set algo.reward_clip.")
        if group.masked:
            choices = own["action_mask"][active].split(spaces.choice_counts(group.action), -1)
            if not all(options.any(-1).all() for options in choices):
                text = f"{whose}action mask allowed nothing. Always allow at least one option."
                yield (name, "mask"), Finding(True, text)


def _largest(numbers: Tensor) -> float:
    return float(np.abs(numbers.float().nan_to_num(0, 0, 0).numpy()).max(initial=0))


def _outside(space: Any, rows: Tensor) -> float | None:
    values = rows.numpy()
    if isinstance(space, Box):
        low, high = (bound.astype(values.dtype) for bound in (space.low, space.high))
    elif isinstance(space, MultiBinary):
        low, high = np.array(0), np.array(1)
    else:
        low = np.asarray(space.start)
        high = low + np.reshape(spaces.choice_counts(space), space.shape) - 1
    stray = values[(values < low) | (values > high)]
    return float(stray[0]) if len(stray) else None


def _seed_findings(settings: EnvSettings) -> Iterator[tuple[str, Finding]]:
    def begin_episodes(env: BatchedEnv) -> list[Tensor]:
        steps = make_collector(env, random_player(env, 0), _STEPS_AT_ONCE).rollout()
        parts = (steps["next", n].select("observation", "reward") for n in env.env_spec.groups)
        return [x.nan_to_num() for part in parts for x in part.values(True, True)]

    def play(seeds: list[int]) -> list[list[Tensor]]:
        # Twice, since only the first reset is given the seed.
        with closing(make_env(settings, seeds)) as env:
            return [begin_episodes(env), begin_episodes(env)]

    def same(one: list[Tensor], another: list[Tensor]) -> bool:
        return all(map(torch.equal, one, another))

    first, again, other = play([1, 2]), play([1, 2]), play([3, 4])
    if not all(map(same, first, again)):
        text = (
            "The same seed and actions gave other episodes, so it ignores its seed. Draw from the "
            "generator that reset(seed=...) seeds, such as Gymnasium's self.np_random."
        )
        yield "seed", Finding(True, text)
    elif any(map(same, first, other)):
        text = (
            "Other seeds gave the same episodes. If it is meant to be random, it ignores its seed, "
            "and evaluation would repeat training's episodes."
        )
        yield "seed", Finding(False, text)
