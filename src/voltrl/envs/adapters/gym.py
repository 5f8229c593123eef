"""Gymnasium's single environments, and making any of its kinds from an id."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from importlib import import_module
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import Space
from gymnasium.envs import registration
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode
from torch import Tensor

from voltrl.envs import masks, saving, spaces
from voltrl.envs.adapters import common
from voltrl.envs.adapters.array_vector import GymVectorEnv
from voltrl.envs.adapters.common import device_argument, is_vector, space_of, takes, takes_num_envs
from voltrl.envs.adapters.tensor_vector import TensorVectorEnv
from voltrl.envs.adapters.vector import (
    declared_mode,
    seed_for,
    single_spaces,
    undeclared_mode,
)
from voltrl.envs.contract import BatchedEnv, Tree
from voltrl.envs.env_spec import AGENTS
from voltrl.envs.layers import refuse_running_statistics, replace_time_limits
from voltrl.envs.masks import MaskSource
from voltrl.settings import GymSettings, SetupError
from voltrl.utils.devices import CPU, device_of, tensors_in
from voltrl.utils.imports import GIVEN, factories, find_object, import_object, is_object

# Packages that register ids as they are imported, by how those ids begin.
_REGISTERING = {"MiniGrid-": "minigrid", "BabyAI-": "minigrid", "ALE/": "ale_py"}


class GymEnv(BatchedEnv):
    """Copies of a Gymnasium environment, stepped one after another.

    Gymnasium's `SyncVectorEnv` is slower, since it merges every step's `info` dicts.
    """

    can_rest = True

    @classmethod
    def from_settings(cls, settings: GymSettings, seeds: Sequence[int]) -> BatchedEnv:
        if cls is not GymEnv:
            return cls(settings, seeds)
        first = make_gym(settings, seeds[0], len(seeds))
        return (adapt_vector if is_vector(first) else cls)(settings, seeds, first)

    @staticmethod
    def makes_batches(settings: GymSettings) -> bool:
        maker = _maker(settings.id)
        return callable(maker) and takes_num_envs(maker) and "num_envs" not in settings.kwargs

    def __init__(self, settings: GymSettings, seeds: Sequence[int], first: Any = None) -> None:
        made, name = [] if first is None else [first], settings.id

        def start(env: Any, seed: int) -> tuple[Any, Mapping]:
            # A missing space is reported first, since it would explain any later error.
            for space in ("observation_space", "action_space"):
                space_of(name, env, space)
            observation, info = common.reset(name, env, seed=seed)
            # The copies may share an array, which the next reset writes to.
            return deepcopy(observation), {"action_mask": deepcopy(info.get("action_mask"))}

        envs, starts = common.make_copies(
            settings, seeds, lambda seed: made.pop() if made else make_gym(settings, seed), start
        )
        seen, action = envs[0].observation_space, envs[0].action_space
        spaces.check_action_space(action)
        has_method = envs[0].has_wrapper_attr("action_masks")
        method = (lambda env: env.get_wrapper_attr("action_masks")()) if has_method else None
        source = MaskSource(settings, seen, action, method, starts[0][1])
        whole, spec = common.describe(settings, seen, action, source.exists, _state_space(envs[0]))
        super().__init__(spec, len(seeds))
        self.steps_per_second = envs[0].metadata.get("render_fps") or 30
        self._id, self._envs, self._group = name, envs, spec.groups[AGENTS]
        self._copy, self._state_observed = spaces.copier(whole), bool(settings.critic_only)
        self._observations: list[Any] = [None] * len(envs)
        options = sum(spaces.choice_counts(action)) if source.exists else 0
        self._mask_source, self._masks = source, np.ones((len(envs), 1, options), bool)
        self._no_flags = np.zeros(len(envs), bool), np.zeros((len(envs), 1), bool)
        for index, each in enumerate(starts):
            self._begin(index, *each)

    def observe(self) -> Tree:
        batch = spaces.stack(self._group.observation, self._observations, (self.num_envs, 1))
        view: Tree = {AGENTS: {"observation": batch}}
        if self._group.masked:
            view[AGENTS]["action_mask"] = torch.from_numpy(self._masks.copy())
        if (space := self.env_spec.state) is not None:
            states, copied = self._observations, spaces.copier(space)
            if not self._state_observed:
                states = [copied(env.get_wrapper_attr("state")()) for env in self._envs]
            view["state"] = spaces.stack(space, states, (self.num_envs,))
        return view

    def step_envs(self, actions: dict[str, Tensor]) -> Tree:
        each = spaces.one_by_one(self._group.action, actions[AGENTS][:, 0])
        return common.single_agent_outcome(*self._step_copies(each))

    @property
    def takes_arrays(self) -> bool:  # type: ignore[override]
        # A subclass or a checker may have replaced the methods that the NumPy step goes without.
        group, used = self._group, (self.step_envs, self.observe)
        is_own = [getattr(x, "__func__", None) for x in used] == [GymEnv.step_envs, GymEnv.observe]
        is_plain = type(group.observation) is Box and isinstance(group.action, Box | Discrete)
        is_plain &= self.action_repeat == 1
        return is_own and is_plain and not group.masked and self.env_spec.state is None

    def step_and_restart(self, step: Any) -> tuple[Tree, Tree]:
        """Given a NumPy action, this stays in NumPy until an episode ends.

        The few torch calls of a step take as long as several steps of a classic simulator.
        """
        if type(action := step[AGENTS]["action"]) is not np.ndarray:
            return super().step_and_restart(step)
        results = self._step_copies(spaces.one_by_one(self._group.action, action[:, 0]))
        steps_taken = self.steps_taken.numpy()
        is_late = self.time_limit is not None and steps_taken.max() + 1 >= self.time_limit
        seen = spaces.stack_arrays(self._group.observation, self._observations)
        if is_late or any(results[1]) or any(results[2]) or seen is None:
            return self._restart_after(
                *self._completed(step, common.single_agent_outcome(*results))
            )
        steps_taken += 1
        nowhere, nobody = self._no_flags
        view = {"observation": seen[:, None], "reset_rnn": nobody}
        reward = np.array(results[0], np.float32)[:, None]
        outcome = {**view, "reward": reward, "terminated": nobody, "truncated": nobody}
        flags = {"done": nowhere, "terminated": nowhere}
        return {AGENTS: outcome, **flags}, {AGENTS: view, **flags}

    def _step_copies(self, each: Sequence[Any]) -> list[Sequence[Any]]:
        """Give each copy its action. Returns their rewards, terminations and truncations."""
        results, resting = [], self.resting.tolist()
        for index, (env, action) in enumerate(zip(self._envs, each, strict=True)):
            if resting[index]:
                results.append((0.0, False, False))
                continue
            step = env.step(action)
            try:
                observation, reward, terminated, truncated, info = step
                reward = reward if isinstance(reward, float) else float(np.asarray(reward).item())
                results.append((reward, bool(terminated), bool(truncated)))
                self.info_stats.record(index, info)
                masked = self._group.masked or "action_mask" in info
            except (TypeError, ValueError) as error:
                raise common.broken_step(self._id, step) from error
            # The observation after a termination is never used, and some environments give None.
            if not (terminated and observation is None):
                self._observations[index] = self._copy(observation)
            if masked and not (terminated or truncated):
                self._read_mask(index, observation, info)
            elif self._group.masked and not terminated:
                given = self._mask_source.read(observation, info, env)
                self._masks[index, 0] = masks.last_mask(given, self._group.action)
        return list(zip(*results, strict=True))

    def reset_envs(self, which: Tensor) -> None:
        for index in which.nonzero()[:, 0].tolist():
            options = self.reset_options(index)
            self._begin(index, *common.reset(self._id, self._envs[index], **options))

    def reseed(self, seeds: Sequence[int]) -> None:
        for index, (env, seed) in enumerate(zip(self._envs, seeds, strict=True)):
            self._begin(index, *common.reset(self._id, env, seed=seed))

    def simulators(self) -> list[Any]:
        return self._envs

    def save_simulation(self) -> Tree | None:
        if not saving.can_save_gym(self._envs[0]):
            return None
        states = [saving.save_gym(env) for env in self._envs]
        return saving.to_stored([states, self._observations, self._masks])

    def load_simulation(self, saved: Tree) -> None:
        states, self._observations, flags = saving.from_stored(saved)
        for index, (env, state) in enumerate(zip(self._envs, states, strict=True)):
            saving.load_gym(env, state)
            if flags.shape == self._masks.shape:
                self._masks[index] = flags[index]
            else:
                # A run may be continued with another value of `env.obey_observed_mask`.
                self._read_mask(index, self._observations[index], {})

    def render(self) -> np.ndarray:
        return common.checked_frame(self._id, self._envs[0].render)

    def close_envs(self) -> None:
        for env in self._envs:
            env.close()

    def _begin(self, index: int, observation: Any, info: Mapping) -> None:
        self._observations[index] = self._copy(observation)
        self._read_mask(index, observation, info)

    def _read_mask(self, index: int, observation: Any, info: Mapping) -> None:
        given = self._mask_source.read(observation, info, self._envs[index])
        mask = masks.checked_mask(self._id, given, self._group.action, self._group.masked)
        if mask is not None:
            self._masks[index, 0] = mask


def _state_space(env: Any) -> Space | None:
    """The space of `state()`, which as in PettingZoo gives what only a critic may see."""
    names = ("state_space", "state")
    space, state = (env.get_wrapper_attr(n) if env.has_wrapper_attr(n) else None for n in names)
    return space if isinstance(space, Space) and callable(state) else None


# Making an environment from its id


def make_gym(settings: GymSettings, seed: int, count: int = 1) -> Any:
    """Make one environment with its wrappers, or a vector, of `count` if it takes `num_envs`."""
    maker = _maker(settings.id)
    settings = common.for_one_copy(settings, maker, seed)
    arguments = {"max_episode_steps": settings.max_episode_steps, **settings.kwargs}
    if settings.render:
        arguments["render_mode"] = "rgb_array"
    try:
        with common.checking_kwargs(settings):
            if callable(maker):
                env = _call(settings, maker, dict(arguments), count)
            else:
                # Gymnasium's checker is off, since its assertions would come before our messages.
                env = gymnasium.make(maker, **{"disable_env_checker": True} | arguments)
    except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv) as error:
        raise SetupError(
            f"env.id={settings.id}: {error}\n"
            "For an environment of your own, name its class, or the module that registers it: "
            "env.id=my_module:MyEnv or env.id=my_module:MyEnv-v0."
        ) from error
    except (gymnasium.error.Error, ImportError) as error:
        raise SetupError(
            f"env.id={settings.id}: {error}\nCheck the spelling, and install what it needs."
        ) from error
    except TypeError as error:
        if "must inherit" in str(error) or "Gym is incompatible" in str(error):
            raise _not_gymnasiums(settings.id) from error
        raise
    if (limit := arguments["max_episode_steps"]) not in (None, -1):
        replace_time_limits(env, limit)
    for wrapper in factories("env.wrappers", settings.wrappers):
        env = wrapper(env)
    refuse_running_statistics(env)
    return env


def _maker(name: str) -> Any:
    """The class or function that an id names, or the id itself if it is for `gymnasium.make`."""
    if name in GIVEN or is_object(name):
        return import_object(name, "env.id=")
    for start, package in _REGISTERING.items():
        if name.startswith(start):
            with suppress(ImportError):
                import_module(package)
    maker = find_object(name) if ":" in name else None
    return maker if callable(maker) else name


def _call(settings: GymSettings, maker: Any, arguments: dict[str, Any], count: int) -> Any:
    """Make an environment from a class or function. `gymnasium.make` would refuse a vector."""
    limit = arguments.pop("max_episode_steps")
    if "max_episode_steps" in settings.kwargs and takes(maker, "max_episode_steps"):
        arguments["max_episode_steps"] = limit
    arguments.pop("disable_env_checker", None)
    size = {"num_envs": count} if takes_num_envs(maker) else {}
    arguments = size | device_argument(maker) | arguments
    env = common.call_maker(maker, arguments)
    if is_vector(env):
        return env
    if not isinstance(env, gymnasium.Env):
        raise _not_gymnasiums(settings.id)
    if env.unwrapped.spec is None:
        with suppress(gymnasium.error.Error):
            env.unwrapped.spec = registration.EnvSpec(settings.id.rpartition(":")[2], maker)
    return env if limit in (None, -1) else gymnasium.wrappers.TimeLimit(env, limit)


def _not_gymnasiums(env_id: str) -> SetupError:
    return SetupError(
        f"env.id={env_id} is not a gymnasium.Env. Derive it from that, and not from old Gym's; "
        "or try env=pettingzoo or env=torchrl."
    )


def adapt_vector(settings: Any, seeds: Sequence[int], vector: Any) -> BatchedEnv:
    """Reset a vector environment, and wrap it in the adapter that suits what it gives."""
    name, mode = settings.id, declared_mode(vector)
    single_spaces(name, vector)
    start = common.reset(name, vector, seed=seed_for(vector, seeds))
    if [*tensors_in(start[0])] and mode in (None, AutoresetMode.SAME_STEP):
        return TensorVectorEnv(settings, vector, start)
    if device_of(start[0]) != CPU:
        raise SetupError(
            f"{name} gives tensors on {device_of(start[0])}, and has {mode}. "
            "Make it reset within the step, with AutoresetMode.SAME_STEP."
        )
    if mode is None:
        raise undeclared_mode(name)
    return GymVectorEnv(settings, vector, start)
