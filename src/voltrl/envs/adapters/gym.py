"""Gymnasium's environments: single ones, vectors of NumPy arrays, and vectors of tensors."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import replace
from importlib import import_module
from inspect import getattr_static
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import Space
from gymnasium.envs import registration
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from torch import Tensor

from voltrl.envs import masks, saving, spaces
from voltrl.envs.adapters import common
from voltrl.envs.adapters.common import device_argument, is_vector, takes, takes_num_envs
from voltrl.envs.contract import BatchedEnv, Tree
from voltrl.envs.env_spec import AGENTS, EnvSpec
from voltrl.envs.infos import row_of
from voltrl.envs.layers import layers, refuse_running_statistics, replace_time_limits
from voltrl.envs.seeds import env_seeds, purpose_of
from voltrl.settings import GymSettings, SetupError
from voltrl.utils.devices import CPU, device_of, map_tensors, tensors_in, to_device
from voltrl.utils.imports import GIVEN, factories, find_object, import_object, is_object

# Packages that register ids as they are imported, by how those ids begin.
_REGISTERING = {"MiniGrid-": "minigrid", "BabyAI-": "minigrid", "ALE/": "ale_py"}
_VECTORS_OF_COPIES = (SyncVectorEnv, AsyncVectorEnv)
_FINAL_KEYS = ("final_obs", "final_observation")


# Single environments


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
                _space_of(name, env, space)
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
        source = _MaskSource(settings, seen, action, method, starts[0][1])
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


class _MaskSource:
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
        self._observed = obeyed and not method and masks.shows_mask(seen, action)
        self.exists = bool(method or self._observed or first_info.get("action_mask") is not None)

    def read(self, observation: Any, info: Mapping, env: Any = None) -> Any:
        """The mask as the environment gives it, or None. Without `env`, no method is called."""
        if (given := info.get("action_mask")) is not None:
            return given
        if self._observed:
            return spaces.pick(observation, ("action_mask",))
        return self._method(env) if self._method and env is not None else None


def _state_space(env: Any) -> Space | None:
    """The space of `state()`, which as in PettingZoo gives what only a critic may see."""
    names = ("state_space", "state")
    space, state = (env.get_wrapper_attr(n) if env.has_wrapper_attr(n) else None for n in names)
    return space if isinstance(space, Space) and callable(state) else None


def _space_of(env_id: str, env: Any, name: str) -> Space:
    if not isinstance(space := getattr(env, name, None), Space):
        given = "none" if space is None else f"a {type(space).__module__}.{type(space).__name__}"
        raise SetupError(
            f"{env_id} needs an {name} from gymnasium.spaces, and has {given}. Set one."
        )
    return space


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
    env = maker(**size | device_argument(maker) | arguments)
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


# Vector environments


def adapt_vector(settings: Any, seeds: Sequence[int], vector: Any) -> BatchedEnv:
    """Reset a vector environment, and wrap it in the adapter that suits what it gives."""
    name, mode = settings.id, _declared_mode(vector)
    _single_spaces(name, vector)
    start = common.reset(name, vector, seed=_seed_for(vector, seeds))
    if [*tensors_in(start[0])] and mode in (None, AutoresetMode.SAME_STEP):
        return TensorVectorEnv(settings, vector, start)
    if device_of(start[0]) != CPU:
        raise SetupError(
            f"{name} gives tensors on {device_of(start[0])}, and has {mode}. "
            "Make it reset within the step, with AutoresetMode.SAME_STEP."
        )
    if mode is None:
        raise _undeclared_mode(name)
    return GymVectorEnv(settings, vector, start)


class _VectorAdapter(BatchedEnv):
    """The base of the vector adapters. The batch has the vector's size, whatever the seeds are.

    A vector environment may reset by itself, before `reset_envs` asks it to. So two views are kept,
    each with an `observation` [envs, 1, ...] and perhaps an `action_mask` [envs, 1, options].
    """

    _latest: Tree
    """The view that the vector environment last gave."""
    _shown: Tree
    """The view for `observe`, in which an episode that has just ended still has its last step."""

    def __init__(self, settings: Any, vector: Any, start: tuple[Any, Mapping]) -> None:
        seen, action = _single_spaces(settings.id, vector)
        source = _MaskSource(settings, seen, action, _mask_method(vector), start[1])
        whole, spec = common.describe(settings, seen, action, source.exists)
        count, limit = vector.unwrapped.num_envs, settings.max_episode_steps
        super().__init__(self._adjusted(spec, vector), count, limit, device_of(start[0]))
        self.steps_per_second = vector.metadata.get("render_fps") or 30
        self._id, self._vector, self._mode = settings.id, vector, _declared_mode(vector)
        self._group, self._mask_source = spec.groups[AGENTS], source
        self._whole = whole
        """The space of observations with any part that only the critic sees."""

    def observe(self) -> Tree:
        own, whole = dict(self._shown), self._shown["observation"]
        if self._group.observation is not self._whole:
            own["observation"] = spaces.mapped(self._group.observation, lambda _, x: x, whole)
        if (state := self.env_spec.state) is None:
            return {AGENTS: own}
        return {AGENTS: own, "state": spaces.mapped(state, lambda _, x: x[:, 0], whole)}

    def render(self) -> np.ndarray:
        def first() -> Any:
            frames = self._vector.render()
            is_batch = isinstance(frames, list | tuple) or np.ndim(frames) == 4
            frame = next(iter(frames), None) if is_batch else frames
            return frame.cpu() if isinstance(frame, Tensor) else frame

        return common.checked_frame(self._id, first)

    def close_envs(self) -> None:
        self._vector.close()

    @staticmethod
    def _adjusted(spec: EnvSpec, vector: Any) -> EnvSpec:
        """The spec, with anything that the subclass adds to it."""
        return spec

    def _step_vector(self, actions: Any) -> Sequence[Any]:
        """Step the vector environment, and check the form of the five things that it gives."""
        step = self._vector.step(actions)
        if not (isinstance(step, tuple | list) and len(step) == 5 and isinstance(step[4], Mapping)):
            raise common.broken_step(self._id, step)
        return step

    def _require_all_restart(self, asked: Tensor) -> None:
        """Before resetting the whole vector, refuse to end an episode that is to go on."""
        if not (asked | (self.steps_taken == 0)).all():
            raise _cannot_cut(self._id)


class GymVectorEnv(_VectorAdapter):
    """A vector environment of NumPy arrays, in any autoreset mode.

    In `NEXT_STEP` mode, a native or wrapped vector spends a step on each reset. The agent sits that
    step out as it would another player's turn, so it reaches no loss and no episode's length.
    """

    def __init__(self, settings: Any, vector: Any, start: tuple[Any, Mapping]) -> None:
        super().__init__(settings, vector, start)
        of_copies = isinstance(vector.unwrapped, _VECTORS_OF_COPIES)
        self._takes_reset_mask = of_copies or self._mode == AutoresetMode.DISABLED
        self.restarts_singly = self._takes_reset_mask
        self._spends_a_step = self.env_spec.groups[AGENTS].takes_turns
        self._ended = np.zeros(self.num_envs, bool)
        """Flags the episodes that the latest step ended, until `reset_envs` follows."""
        self._waiting = np.zeros(self.num_envs, bool)
        """Flags the environments whose next step is spent on their reset."""
        self._lengths = np.zeros(self.num_envs, np.float32)
        options = sum(spaces.choice_counts(self._group.action)) if self._group.masked else 0
        self._masks = np.ones((self.num_envs, 1, options), bool)
        self._shown = self._latest = self._read(~self._ended, *start)
        self.info_stats.reset_keys.update(start[1])
        if self.time_limit is not None and not self._takes_reset_mask:
            raise _cannot_cut(self._id)

    def observe(self) -> Tree:
        view = super().observe()
        if self._spends_a_step:
            view[AGENTS]["active_mask"] = torch.from_numpy(~self._waiting[:, None])
        return view

    def step_envs(self, actions: dict[str, Tensor]) -> Tree:
        step = self._step_vector(spaces.as_raw(self._group.action, actions[AGENTS][:, 0]))
        observations, reward, terminated, truncated, infos = step
        reward = np.where(self._waiting, 0, reward)
        outcome = common.single_agent_outcome(reward, terminated, truncated)
        self._lengths = self._lengths + ~self._waiting
        if self._spends_a_step:
            outcome["metrics"] = {"length": torch.from_numpy(self._lengths)}
        self.info_stats.record_batch(infos, stepped=~self._waiting)
        # A step that is spent on a reset does not count towards the time limit.
        self.steps_taken -= torch.from_numpy(self._waiting).long()
        self._ended, self._waiting = outcome["done"].numpy().copy(), np.zeros(self.num_envs, bool)

        has_reset = self._mode == AutoresetMode.SAME_STEP
        self._latest = self._read(~self._ended | has_reset, observations, infos)
        self._shown = shown = dict(self._latest)
        if has_reset and self._ended.any():
            shown["observation"] = self._with_last_observations(infos)
        if self._group.masked and (cut := np.flatnonzero(truncated).tolist()):
            if has_reset:
                given = self._mask_source.read(shown["observation"], infos.get("final_info", {}))
            else:
                given = self._mask_source.read(observations, infos, self._vector)
            flags = self._masks.copy()
            for index in cut:
                flags[index, 0] = masks.last_mask(_row(given, index), self._group.action)
            shown["action_mask"] = torch.from_numpy(flags)
        return outcome

    def reset_envs(self, which: Tensor) -> None:
        asked = which.numpy()
        self._shown, self._lengths = self._latest, self._lengths * ~asked
        if self._spends_a_step:
            self._waiting = self._waiting | asked & self._ended
        by_itself = self._ended & (self._spends_a_step or self._mode == AutoresetMode.SAME_STEP)
        self._ended = self._ended & ~asked
        if not (rest := asked & ~by_itself).any():
            return
        if self._takes_reset_mask:
            self._reset_vector(rest, options=_KeptOptions(reset_mask=rest.copy()))
        else:
            self._require_all_restart(which)
            self._reset_vector(np.ones_like(rest))

    def reseed(self, seeds: Sequence[int]) -> None:
        self._ended, self._lengths = np.zeros_like(self._ended), np.zeros_like(self._lengths)
        self._reset_vector(~self._ended, seed=_seed_for(self._vector, seeds))

    def simulators(self) -> list[Any]:
        return getattr(self._vector.unwrapped, "envs", [self._vector])

    @staticmethod
    def _adjusted(spec: EnvSpec, vector: Any) -> EnvSpec:
        # A bare vector of copies can be told to reset at once. A wrapper round one cannot, since it
        # keeps its own note of which copies are about to reset.
        resets_late = _declared_mode(vector) == AutoresetMode.NEXT_STEP
        if not resets_late or isinstance(vector, _VECTORS_OF_COPIES):
            return spec
        groups = {AGENTS: replace(spec.groups[AGENTS], takes_turns=True)}
        return replace(spec, groups=groups, metrics=("length",))

    def _reset_vector(self, which: np.ndarray, **options: Any) -> None:
        observations, infos = common.reset(self._id, self._vector, **options)
        self.info_stats.reset_keys.update(infos)
        fresh = self._read(which, observations, infos)
        self._shown = self._latest = _where(torch.from_numpy(which), fresh, self._latest)
        self._waiting = self._waiting & ~which

    def _read(self, acting: np.ndarray, observations: Any, infos: Mapping) -> Tree:
        """A view of the vector's output. Masks are read only where an agent is about to act."""
        batch = spaces.copy_batch(self._whole, observations)
        view = {"observation": spaces.to_tensors(self._whole, batch, (self.num_envs, 1))}
        given = self._mask_source.read(observations, infos, self._vector)
        if self._group.masked:
            for index in np.flatnonzero(acting).tolist():
                row = _row(given, index)
                self._masks[index, 0] = masks.checked_mask(self._id, row, self._group.action, True)
            view["action_mask"] = torch.from_numpy(self._masks.copy())
        elif given is not None:
            raise masks.given_only_at_times(self._id)
        return view

    def _with_last_observations(self, infos: Mapping) -> Any:
        """The latest observations, with each ended episode's last one in place of its reset's."""
        if (final := infos.get("final_obs")) is None:
            raise SetupError(
                f"{self._id} resets within a step, and does not give the last observation. "
                "Put it in info['final_obs'], or choose another autoreset mode."
            )
        copied, ended = spaces.copier(self._whole), torch.from_numpy(self._ended)
        rows = [copied(_row(final, index)) for index in np.flatnonzero(self._ended).tolist()]
        last, latest = spaces.stack(self._whole, rows, (len(rows), 1)), self._latest["observation"]
        return map_tensors(lambda all_, some: all_.index_put((ended,), some), latest, last)


class TensorVectorEnv(_VectorAdapter):
    """A vector environment of tensors that resets within the step, as GPU simulators do.

    The tensors stay on the simulator's device. Until the simulator has given an episode's last
    observation, its steps are `blind`: a truncated one has nothing to bootstrap from.
    """

    may_be_blind, restarts_singly = True, False
    _ended: Tensor | None
    """Flags the environments that reset in the latest step, until `reset_envs` follows."""
    _lacks_last: Tensor | None
    """The latest step's truncations, if it gave no last observation although earlier steps did."""

    def __init__(self, settings: Any, vector: Any, start: tuple[Any, Mapping]) -> None:
        # Isaac Lab and mjlab show privileged numbers as `critic`, beside the policy's own.
        entries = spaces.children(_single_spaces(settings.id, vector)[0]) or {}
        if "critic" in entries and {"policy", "actor"} & entries.keys():
            settings = copy(settings)
            settings.critic_only = getattr(settings, "critic_only", None) or ["critic"]
        super().__init__(settings, vector, start)
        self._sure_to_reset = self._mode is not None or hasattr(vector.unwrapped, "is_vector_env")
        self._gives_last = False
        self._begin(*start)
        if self.time_limit is not None:
            raise _cannot_cut(self._id)

    def step_envs(self, actions: dict[str, Tensor]) -> Tree:
        step = self._step_vector(spaces.as_tensors(self._group.action, actions[AGENTS][:, 0]))
        observations, *results, infos = step
        if any(np.prod(np.shape(part)) != self.num_envs for part in results):
            raise common.broken_step(self._id, step)
        reward, terminated, truncated = (
            to_device(torch.as_tensor(part), self.tensor_device).reshape(-1, 1).to(kind, copy=True)
            for part, kind in zip(results, (torch.float32, torch.bool, torch.bool), strict=True)
        )
        self._ended = done = (terminated | truncated)[:, 0]
        before, self._latest = self._latest, self._read(observations, infos)
        last = self._read_last(infos)
        self._gives_last |= last is not None
        self._lacks_last = truncated & ~terminated if self._gives_last and not last else None
        self._shown = _where(done, last or before, self._latest)
        self.info_stats.record_batch(self._step_info(done, infos, infos.get("final_info")))
        own = {"reward": reward, "terminated": terminated, "truncated": truncated}
        own["blind"] = torch.full_like(truncated, not self._gives_last)
        return {"done": done, AGENTS: own}

    def reset_envs(self, which: Tensor) -> None:
        asked = self.on_host(which)
        if self._ended is None or (asked & ~self.on_host(self._ended)).any():
            self._require_all_restart(asked)
            self._begin(*common.reset(self._id, self._vector))
            return
        # The simulator has reset these environments already.
        self._shown, self._ended = self._latest, None
        if not (self._sure_to_reset or self._gives_last):
            raise _undeclared_mode(self._id)
        if self._lacks_last is not None and self._lacks_last.any():
            raise SetupError(
                f"{self._id} gives info['final_obs'] only at times. Give it at each time limit."
            )

    def reseed(self, seeds: Sequence[int]) -> None:
        self._begin(*common.reset(self._id, self._vector, seed=seeds[0]))

    def simulators(self) -> list[Any]:
        return [self._vector]

    def _begin(self, observations: Any, infos: Mapping) -> None:
        self._shown = self._latest = self._read(observations, infos)
        self._ended = None

    def _read(self, observations: Any, infos: Mapping) -> Tree:
        """A view of the vector's output."""
        view = {"observation": self._copy_observations(observations)}
        mask = self._mask_source.read(observations, infos, self._vector)
        if (mask is not None) != self._group.masked:
            raise masks.given_only_at_times(self._id)
        if mask is not None:
            view["action_mask"] = self._copy_mask(mask)
            masks.require_an_option(self._id, view["action_mask"], self._group.action)
        return view

    def _read_last(self, infos: Mapping) -> Tree | None:
        """A view with the ended episodes' last observations, or None if `infos` has none."""
        final = next((infos[key] for key in _FINAL_KEYS if infos.get(key) is not None), None)
        if final is None:
            return None
        if isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object):
            # Gymnasium's own vectors give a list, with None for each episode that goes on.
            some = next((each for each in final if each is not None), None)
            if some is None:
                return None
            rows = (some if each is None else each for each in final)
            final = spaces.mapped(self._whole, lambda _, *each: torch.stack(each), *rows)
        view = {"observation": self._copy_observations(final)}
        if self._group.masked:
            mask = self._mask_source.read(final, infos.get("final_info") or {})
            flags = self._latest["action_mask"]
            flags = torch.ones_like(flags) if mask is None else self._copy_mask(mask)
            view["action_mask"] = flags | ~flags.any(-1, keepdim=True)
        return view

    def _copy_observations(self, batch: Any) -> Any:
        return spaces.copy_tensors(self._whole, batch, (self.num_envs, 1), self.tensor_device)

    def _copy_mask(self, mask: Any) -> Tensor:
        flags, options = torch.as_tensor(mask), sum(spaces.choice_counts(self._group.action))
        if flags.numel() != self.num_envs * options:
            raise masks.wrong_size(flags.numel() / self.num_envs, options)
        flags = to_device(flags, self.tensor_device)
        return flags.reshape(-1, 1, options).to(torch.bool, copy=True)

    def _step_info(self, done: Tensor, infos: Mapping, final: Any) -> dict[str, Any]:
        """The `info` of the step itself, which for an ended episode is in `final_info`."""
        final, found = final if isinstance(final, Mapping) else {}, dict[str, Any]()
        for key in dict.fromkeys([*infos, *final]).keys() - {*_FINAL_KEYS, "final_info"}:
            new: Any = infos.get(key)
            last: Any = final.get(key)
            if isinstance(new, Mapping) or isinstance(last, Mapping):
                found[key] = self._step_info(done, new or {}, last)
            elif all(isinstance(x, Tensor) and x.shape[:1] == done.shape for x in (new, last)):
                found[key] = _where(done, *(to_device(x, self.tensor_device) for x in (last, new)))
            else:
                found[key] = new if last is None else last
        return {key: x for key, x in found.items() if not str(key).startswith("_final_")}


class _KeptOptions(dict):
    """Options for a vector's `reset`, from which `reset_mask` cannot be removed.

    Gymnasium's vectors pop that entry, and their wrappers then take a partial reset for a full one.
    """

    def pop(self, key: str, *default: Any) -> Any:
        return self.get(key, *default)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as an empty dict, since the copies in other processes must not get the mask."""
        return dict, ()


def _single_spaces(env_id: str, vector: Any) -> tuple[Space, Space]:
    """The observation and action spaces of one environment in a vector."""
    # A `gymnasium.Wrapper` does not pass these attributes on.
    owner = vector if hasattr(vector, "single_action_space") else vector.unwrapped
    seen = _space_of(env_id, owner, "single_observation_space")
    spaces.check_action_space(action := _space_of(env_id, owner, "single_action_space"))
    return seen, action


def _mask_method(vector: Any) -> Callable[[Any], Any] | None:
    """A function that calls `action_masks` on a vector or its copies, or None if they lack it."""

    def answers(layer: Any) -> bool:
        has_method = getattr_static(layer, "action_masks", None) is not None
        return has_method or isinstance(layer, _VECTORS_OF_COPIES)

    def call(_: Any) -> Any:
        rows = owner.call("action_masks") if of_copies else owner.action_masks()
        # This tuple has a mask for each copy. It would be mistaken for one for each action part.
        return list(rows) if isinstance(rows, tuple) else rows

    owner: Any = next(filter(answers, layers(vector)), None)
    if of_copies := isinstance(owner, _VECTORS_OF_COPIES):
        return call if owner.call("has_wrapper_attr", "action_masks")[0] else None
    return None if owner is None else call


def _declared_mode(vector: Any) -> AutoresetMode | None:
    # The attribute comes first, since several vectors may share one dict of metadata.
    mode = getattr(vector.unwrapped, "autoreset_mode", vector.metadata.get("autoreset_mode"))
    return None if mode is None else AutoresetMode(mode)


def _seed_for(vector: Any, seeds: Sequence[int]) -> int | list[int]:
    """The `seed` for a vector's reset.

    Copies get one each, since counting up from the first could reach another process's seeds.
    """
    if not isinstance(vector.unwrapped, _VECTORS_OF_COPIES):
        return seeds[0]
    spare = env_seeds(seeds[0], purpose_of(seeds[0]), 1, vector.num_envs)
    return [*seeds, *spare][: vector.num_envs]


def _row(batch: Any, index: int) -> Any:
    """One environment's part of a batch of observations or masks."""
    if isinstance(batch, tuple):
        return tuple(_row(part, index) for part in batch)
    if isinstance(batch, Mapping):
        return row_of(batch, index)
    return None if batch is None else batch[index]


def _where(flags: Tensor, chosen: Any, others: Any) -> Any:
    """Of two trees of tensors, the first one's rows where `flags` [envs], else the second's."""
    return map_tensors(
        lambda x, other: x.where(flags.view(-1, *[1] * (x.ndim - 1)), other), chosen, others
    )


def _undeclared_mode(env_id: str) -> SetupError:
    return SetupError(
        f"{env_id} does not say when it resets an episode that has ended. Set its "
        "metadata['autoreset_mode'] to AutoresetMode.NEXT_STEP, SAME_STEP or DISABLED."
    )


def _cannot_cut(env_id: str) -> SetupError:
    return SetupError(
        f"{env_id} cannot reset one environment by itself, so its episodes cannot be cut "
        "short. Give it a time limit of its own that is below eval.max_episode_steps, and leave "
        "env.max_episode_steps unset."
    )
