"""Any Gymnasium environment."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial
from importlib import import_module
from inspect import getattr_static
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import Space
from gymnasium.envs import registration
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from torch import Tensor

from voltrl.envs import masks, saving, spaces
from voltrl.envs.adapters import common
from voltrl.envs.adapters.common import (
    device_argument,
    is_vector,
    make_copies,
    takes,
    takes_num_envs,
)
from voltrl.envs.contract import BatchedEnv, Tree
from voltrl.envs.env_spec import AGENTS
from voltrl.envs.infos import row_of
from voltrl.envs.layers import layers, refuse_running_statistics, replace_time_limits
from voltrl.envs.seeds import env_seeds, purpose_of
from voltrl.settings import GymSettings, SetupError
from voltrl.utils.devices import CPU, device_of, map_tensors, tensors_in, to_device
from voltrl.utils.imports import GIVEN, factories, find_object, import_object, is_object


class GymEnv(BatchedEnv):
    """Steps its environments one after another.

    Gymnasium's own vector environment is slower, as it merges every step's `info` dicts.
    """

    @classmethod
    def from_settings(cls, settings: GymSettings, seeds: Sequence[int]) -> BatchedEnv:
        if cls is not GymEnv:
            return cls(settings, seeds)
        first = make_gym(settings, seeds[0], len(seeds))
        return (adapt_vector if is_vector(first) else cls)(settings, seeds, first)

    @staticmethod
    def makes_batches(settings: GymSettings) -> bool:
        return makes_batches(settings)

    def __init__(self, settings: GymSettings, seeds: Sequence[int], first: Any = None) -> None:
        made, name = [] if first is None else [first], settings.id

        def start(env: Any, seed: int) -> tuple[Any, Mapping]:
            # The spaces first, since without one nothing else can be judged.
            for space in ("observation_space", "action_space"):
                space_of(name, env, space)
            observation, info = common.reset(name, env, seed=seed)
            # Copies may share an array, which the next one writes to.
            return deepcopy(observation), {"action_mask": deepcopy(info.get("action_mask"))}

        envs, starts = make_copies(
            settings,
            seeds,
            lambda seed: made.pop() if made else make_gym(settings, seed),
            start,
        )
        seen, action = envs[0].observation_space, envs[0].action_space
        spaces.check_action_space(action)
        by_method = envs[0].has_wrapper_attr("action_masks")
        observed = settings.obey_observed_mask and not by_method and masks.shows_mask(seen, action)
        masked = by_method or observed or starts[0][1].get("action_mask") is not None
        whole, spec = common.describe(settings, seen, action, masked, _state_space(envs[0]))
        super().__init__(spec, len(seeds))
        self.steps_per_second = envs[0].metadata.get("render_fps") or 30
        self._mask_by_method, self._mask_observed = by_method, observed
        self._id, self._envs, self._group = name, envs, spec.groups[AGENTS]
        self._copy, self._state_observed = spaces.copier(whole), bool(settings.critic_only)
        self._observations: list[Any] = [None] * len(envs)
        options = sum(spaces.choice_counts(action)) if masked else 0
        self._masks = np.ones((len(envs), 1, options), bool)
        for index, each in enumerate(starts):
            self._begin(index, *each)

    def observe(self) -> Tree:
        batch = spaces.stack(self._group.observation, self._observations, (self.num_envs, 1))
        view: Tree = {AGENTS: {"observation": batch}}
        if self._group.masked:
            view[AGENTS]["action_mask"] = torch.from_numpy(self._masks.copy())
        if (space := self.env_spec.state) is not None:
            states, copy = self._observations, spaces.copier(space)
            if not self._state_observed:
                states = [copy(env.get_wrapper_attr("state")()) for env in self._envs]
            view["state"] = spaces.stack(space, states, (self.num_envs,))
        return view

    def step_envs(self, actions: dict[str, Tensor]) -> Tree:
        each, results = spaces.one_by_one(self._group.action, actions[AGENTS][:, 0]), []
        for index, (env, action) in enumerate(zip(self._envs, each, strict=True)):
            if self.resting[index]:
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
            # Nothing is learned from what follows a termination, and some give None there.
            if not (terminated and observation is None):
                self._observations[index] = self._copy(observation)
            if masked and not (terminated or truncated):
                self._read_mask(index, observation, info)
            elif self._group.masked and not terminated:
                given = self._given_mask(index, observation, info)
                self._masks[index, 0] = masks.last_mask(given, self._group.action)
        return common.single_agent_outcome(*zip(*results, strict=True))

    def reset_envs(self, which: Tensor) -> None:
        for index in which.nonzero()[:, 0].tolist():
            self._begin(index, *common.reset(self._id, self._envs[index]))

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
                # The state was saved under `obey_observed_mask=false`, and has no such flags.
                self._read_mask(index, self._observations[index], {})

    def render(self) -> np.ndarray:
        return common.checked_frame(self._id, self._envs[0].render)

    def close_envs(self) -> None:
        for env in self._envs:
            env.close()

    def _begin(self, index: int, observation: Any, info: Mapping) -> None:
        self._observations[index] = self._copy(observation)
        self._read_mask(index, observation, info)

    def _given_mask(self, index: int, observation: Any, info: Mapping) -> Any:
        given = mask_of(observation, info, self._mask_observed)
        if given is None and self._mask_by_method:
            return self._envs[index].get_wrapper_attr("action_masks")()
        return given

    def _read_mask(self, index: int, observation: Any, info: Mapping) -> None:
        given = self._given_mask(index, observation, info)
        mask = masks.checked_mask(self._id, given, self._group.action, self._group.masked)
        if mask is not None:
            self._masks[index, 0] = mask


def _state_space(env: Any) -> Space | None:
    """As in PettingZoo, `state()` gives what only a critic may see."""
    names = ("state_space", "state")
    space, state = (env.get_wrapper_attr(n) if env.has_wrapper_attr(n) else None for n in names)
    return space if isinstance(space, Space) and callable(state) else None


# Packages that register ids as they are imported, by how those ids begin.
_REGISTERING = {"MiniGrid-": "minigrid", "BabyAI-": "minigrid", "ALE/": "ale_py"}


def make_gym(settings: GymSettings, seed: int, count: int = 1) -> Any:
    """One environment; or a vector environment, of `count` if it can be told how many."""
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
                # Its checker's assertions would come before our own messages.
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


def makes_batches(settings: GymSettings) -> bool:
    maker = _maker(settings.id)
    return callable(maker) and takes_num_envs(maker) and "num_envs" not in settings.kwargs


def _maker(name: str) -> Any:
    if name in GIVEN or is_object(name):
        return import_object(name, "env.id=")
    for start, package in _REGISTERING.items():
        if name.startswith(start):
            with suppress(ImportError):
                import_module(package)
    maker = find_object(name) if ":" in name else None
    return maker if callable(maker) else name


def _call(settings: GymSettings, maker: Any, arguments: dict[str, Any], count: int) -> Any:
    """`gymnasium.make` would refuse a vector environment."""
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


def space_of(env_id: str, env: Any, name: str) -> Space:
    if not isinstance(space := getattr(env, name, None), Space):
        given = "none" if space is None else f"a {type(space).__module__}.{type(space).__name__}"
        raise SetupError(
            f"{env_id} needs an {name} from gymnasium.spaces, and has {given}. Set one."
        )
    return space


def single_spaces(env_id: str, vector: Any) -> tuple[Space, Space]:
    """Of the observation and the action of one of a vector environment's environments."""
    # A `gymnasium.Wrapper` does not pass these on.
    owner = vector if hasattr(vector, "single_action_space") else vector.unwrapped
    seen = space_of(env_id, owner, "single_observation_space")
    spaces.check_action_space(action := space_of(env_id, owner, "single_action_space"))
    return seen, action


def undeclared_mode(env_id: str) -> SetupError:
    return SetupError(
        f"{env_id} does not say when it resets an episode that has ended. Set its "
        "metadata['autoreset_mode'] to AutoresetMode.NEXT_STEP, SAME_STEP or DISABLED."
    )


def mask_method(vector: Any) -> Callable[[], Any] | None:
    """What gives the masks of a whole vector environment, if it or its copies have a method."""
    for layer in layers(vector):
        if isinstance(layer, SyncVectorEnv | AsyncVectorEnv):
            has_one = layer.call("has_wrapper_attr", "action_masks")[0]
            return partial(layer.call, "action_masks") if has_one else None
        if getattr_static(layer, "action_masks", None):
            return layer.action_masks
    return None


def cannot_cut(env_id: str) -> SetupError:
    return SetupError(
        f"{env_id} cannot reset one environment by itself, so its episodes cannot be cut "
        "short. Give it a time limit of its own that is below eval.max_episode_steps, and leave "
        "env.max_episode_steps unset."
    )


def mask_of(observation: Any, info: Mapping, observed: bool) -> Any:
    """From the info, or else from the observation if that is known to have one."""
    given = info.get("action_mask")
    return spaces.pick(observation, ("action_mask",)) if given is None and observed else given


_OF_COPIES = (SyncVectorEnv, AsyncVectorEnv)


def adapt_vector(settings: Any, seeds: Sequence[int], vector: Any) -> BatchedEnv:
    """The adapter that suits what its first reset gives."""
    name, mode = settings.id, _declared_mode(vector)
    single_spaces(name, vector)
    start = common.reset(name, vector, seed=_seed_for(vector, seeds))
    if [*tensors_in(start[0])] and mode in (None, AutoresetMode.SAME_STEP):
        return TensorVectorEnv(settings, vector, start, declared=mode is not None)
    if device_of(start[0]) != CPU:
        raise SetupError(
            f"{name} gives tensors on {device_of(start[0])}, and has {mode}. "
            "Make it reset within the step, with AutoresetMode.SAME_STEP."
        )
    if mode is None:
        raise undeclared_mode(name)
    return GymVectorEnv(settings, vector, start)


class GymVectorEnv(BatchedEnv):
    """It has as many environments as the vector environment has, whatever the number of seeds.

    One that spends a step on each reset, and cannot be told to reset sooner, is given that step as
    a turn in which the agent does not act. The step then reaches no loss and no episode's length.
    """

    def __init__(self, settings: Any, vector: Any, start: tuple[Any, Mapping]) -> None:
        name, count, inner = settings.id, vector.num_envs, vector.unwrapped
        mode = _declared_mode(vector)
        seen, action = single_spaces(name, vector)
        by_method = mask_method(vector)
        observed = (
            getattr(settings, "obey_observed_mask", False)
            and not by_method
            and masks.shows_mask(seen, action)
        )
        masked = bool(by_method) or observed or start[1].get("action_mask") is not None
        whole, spec = common.describe(settings, seen, action, masked)
        # A wrapper keeps its own count of who is about to be reset.
        waits = mode == AutoresetMode.NEXT_STEP and not isinstance(vector, _OF_COPIES)
        if waits:
            groups = {AGENTS: replace(spec.groups[AGENTS], takes_turns=True)}
            spec = replace(spec, groups=groups, metrics=("length",))
        super().__init__(spec, count, settings.max_episode_steps)
        self.steps_per_second = vector.metadata.get("render_fps") or 30
        self._id, self._vector, self._mode, self._whole = name, vector, mode, whole
        self._group, self._waits = spec.groups[AGENTS], waits
        self._resets_some = mode == AutoresetMode.DISABLED or isinstance(inner, _OF_COPIES)
        self._mask_by_method, self._mask_observed = by_method, observed
        self._masks = np.ones((count, 1, sum(spaces.choice_counts(action)) * masked), bool)
        self._ended = np.zeros(count, bool)
        """Whose episode ended with the latest step, and has not been followed by `reset_envs`."""
        self._waiting = np.zeros(count, bool)
        """Whose next step is only its reset, in a vector environment that `_waits` for that."""
        self._lengths = np.zeros(count, np.float32)
        self._latest = spaces.copy_batch(whole, start[0])
        """The observations as the vector environment last gave them."""
        self._shown = self._latest
        """Those, but with an episode's last one in place of the next episode's first."""
        self._last_masks: dict[int, np.ndarray] = {}
        """Of the episodes that a time limit has just ended."""
        self._read_masks(~self._ended, *start)
        self.info_stats.reset_keys.update(start[1])
        if settings.max_episode_steps is not None and not self._resets_some:
            raise cannot_cut(self._id)

    def observe(self) -> Tree:
        view = common.single_agent_view(self._group.observation, self._shown, self.num_envs)
        if self._group.masked:
            flags = self._masks.copy()
            for index, last in self._last_masks.items():
                flags[index, 0] = last
            view[AGENTS]["action_mask"] = torch.from_numpy(flags)
        if self._waits:
            view[AGENTS]["active_mask"] = torch.from_numpy(~self._waiting[:, None])
        if self.env_spec.state is not None:
            view["state"] = spaces.to_tensors(self.env_spec.state, self._shown, (self.num_envs,))
        return view

    def step_envs(self, actions: dict[str, Tensor]) -> Tree:
        step = self._vector.step(spaces.as_raw(self._group.action, actions[AGENTS][:, 0]))
        if not (isinstance(step, tuple | list) and len(step) == 5 and isinstance(step[4], Mapping)):
            raise common.broken_step(self._id, step)
        observations, reward, terminated, truncated, infos = step
        outcome = common.single_agent_outcome(
            np.where(self._waiting, 0, reward), terminated, truncated
        )
        self._lengths = self._lengths + ~self._waiting
        self.info_stats.record_batch(infos, stepped=~self._waiting)
        # A step that is spent on a reset does not count towards the time limit.
        self.steps_taken -= torch.from_numpy(self._waiting).long()
        self._ended, self._waiting = outcome["done"].numpy().copy(), np.zeros(self.num_envs, bool)
        self._shown = self._latest = spaces.copy_batch(self._whole, observations)
        resets_itself = self._mode == AutoresetMode.SAME_STEP
        self._read_masks(~self._ended | resets_itself, observations, infos)
        if resets_itself and self._ended.any():
            self._show_last_observations(infos)
        self._last_masks = {}
        if self._group.masked and (cut := np.flatnonzero(truncated).tolist()):
            if resets_itself:
                given = mask_of(self._shown, infos.get("final_info", {}), self._mask_observed)
            else:
                given = self._given_masks(observations, infos)
            self._last_masks = {n: masks.last_mask(_row(given, n), self._group.action) for n in cut}
        lengths = {"metrics": {"length": torch.from_numpy(self._lengths)}} if self._waits else {}
        return outcome | lengths

    def reset_envs(self, which: Tensor) -> None:
        asked, self._last_masks = which.numpy(), {}
        self._shown, self._lengths = self._latest, self._lengths * ~asked
        if self._waits:
            self._waiting = self._waiting | asked & self._ended
        by_itself = self._ended & (self._waits or self._mode == AutoresetMode.SAME_STEP)
        self._ended = self._ended & ~asked
        if not (rest := asked & ~by_itself).any():
            return
        if self._resets_some:
            self._reset_vector(rest, options=_KeptOptions(reset_mask=rest.copy()))
        elif (asked | (self.episode_steps.numpy() == 0)).all():
            self._reset_vector(np.ones_like(rest))
        else:
            raise cannot_cut(self._id)

    def reseed(self, seeds: Sequence[int]) -> None:
        self._ended, self._lengths = np.zeros_like(self._ended), np.zeros_like(self._lengths)
        self._reset_vector(~self._ended, seed=_seed_for(self._vector, seeds))

    def simulators(self) -> list[Any]:
        return getattr(self._vector.unwrapped, "envs", [self._vector])

    def render(self) -> np.ndarray:
        return common.checked_frame(self._id, lambda: (self._vector.render() or [None])[0])

    def close_envs(self) -> None:
        self._vector.close()

    def _reset_vector(self, which: np.ndarray, **options: Any) -> None:
        observations, infos = common.reset(self._id, self._vector, **options)
        fresh = spaces.copy_batch(self._whole, observations)
        self.info_stats.reset_keys.update(infos)

        def merged(_: Any, new: np.ndarray, old: np.ndarray) -> np.ndarray:
            new[~which] = old[~which]
            return new

        self._shown = self._latest = spaces.mapped(self._whole, merged, fresh, self._latest)
        self._waiting, self._last_masks = self._waiting & ~which, {}
        self._read_masks(which, observations, infos)

    def _show_last_observations(self, infos: Mapping) -> None:
        if (final := infos.get("final_obs")) is None:
            raise SetupError(
                f"{self._id} resets within a step, and does not give the last observation. "
                "Put it in info['final_obs'], or choose another autoreset mode."
            )
        self._shown, copy = deepcopy(self._latest), spaces.copier(self._whole)
        for index in np.flatnonzero(self._ended).tolist():
            last = copy(_row(final, index))
            for path, _ in spaces.leaves(self._whole):
                spaces.pick(self._shown, path)[index] = spaces.pick(last, path)

    def _read_masks(self, which: np.ndarray, observations: Any, infos: Mapping) -> None:
        if not self._group.masked:
            masks.checked_mask(self._id, infos.get("action_mask"), self._group.action, False)
            return
        given = self._given_masks(observations, infos)
        for index in np.flatnonzero(which).tolist():
            own = _row(given, index)
            self._masks[index, 0] = masks.checked_mask(self._id, own, self._group.action, True)

    def _given_masks(self, observations: Any, infos: Mapping) -> Any:
        given = mask_of(observations, infos, self._mask_observed)
        if given is None and self._mask_by_method:
            return list(self._mask_by_method())
        return given


class _KeptOptions(dict):
    """Gymnasium pops `reset_mask`, and its wrappers then take a partial reset for a whole one."""

    def pop(self, key: str, *default: Any) -> Any:
        return self.get(key, *default)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy in another process gets no options, as it would otherwise."""
        return dict, ()


def _declared_mode(vector: Any) -> AutoresetMode | None:
    # Several may share one dict of metadata, so the attribute comes first.
    mode = getattr(vector.unwrapped, "autoreset_mode", vector.metadata.get("autoreset_mode"))
    return None if mode is None else AutoresetMode(mode)


def _seed_for(vector: Any, seeds: Sequence[int]) -> int | list[int]:
    """Counting up from the first could run into another process's seeds."""
    if not isinstance(vector.unwrapped, _OF_COPIES):
        return seeds[0]
    spare = env_seeds(seeds[0], purpose_of(seeds[0]), 1, vector.num_envs)
    return [*seeds, *spare][: vector.num_envs]


def _row(batch: Any, index: int) -> Any:
    if isinstance(batch, tuple):
        return tuple(_row(part, index) for part in batch)
    if isinstance(batch, Mapping):
        return row_of(batch, index)
    return None if batch is None else batch[index]


_FINAL = ("final_obs", "final_observation")


class TensorVectorEnv(BatchedEnv):
    """Its tensors stay on the device on which the vector environment gives them.

    Until it has given the last observation of an episode, its steps are `blind`. One that ends at a
    time limit is then not learned from, since there is nothing to bootstrap from.
    """

    _latest: Tree
    """What the vector environment last gave."""
    _shown: Tree
    """That, but with the last of an ended episode in place of the first of the next."""
    _ended: Tensor | None
    """Where it has reset by itself in the latest step, until `reset_envs` is told so."""
    _lacks_last: Tensor | None
    """The time limits of the latest step, if that gave no last observation and earlier ones did."""

    def __init__(
        self, settings: Any, vector: Any, start: tuple[Any, Mapping], declared: bool
    ) -> None:
        seen, action = single_spaces(settings.id, vector)
        settings = _hiding_the_critics_part(settings, seen)
        obeyed = getattr(settings, "obey_observed_mask", False)
        self._mask_method = mask_method(vector)
        observed = obeyed and not self._mask_method and masks.shows_mask(seen, action)
        masked = bool(self._mask_method) or observed or start[1].get("action_mask") is not None
        whole, spec = common.describe(settings, seen, action, masked)
        super().__init__(spec, vector.unwrapped.num_envs, device=device_of(start[0]))
        self.steps_per_second = vector.metadata.get("render_fps") or 30
        self._id, self._vector, self._whole = settings.id, vector, whole
        self._group, self._mask_observed = spec.groups[AGENTS], observed
        self._sure_to_reset = declared or hasattr(vector.unwrapped, "is_vector_env")
        self._gives_last = False
        self._begin(*start)
        if settings.max_episode_steps is not None:
            raise cannot_cut(self._id)

    def observe(self) -> Tree:
        def pick(space: Space, part: Any, batch: tuple[int, ...]) -> Any:
            return spaces.mapped(space, lambda array, x: x.view(*batch, *array.shape), part)

        whole = self._shown["observation"]
        own = {"observation": pick(self._group.observation, whole, (self.num_envs, 1))}
        if self._group.masked:
            own["action_mask"] = self._shown["action_mask"]
        if self.env_spec.state is None:
            return {AGENTS: own}
        return {AGENTS: own, "state": pick(self.env_spec.state, whole, (self.num_envs,))}

    def step_envs(self, actions: dict[str, Tensor]) -> Tree:
        step = self._vector.step(spaces.as_tensors(self._group.action, actions[AGENTS][:, 0]))
        if not (isinstance(step, tuple | list) and len(step) == 5 and isinstance(step[4], Mapping)):
            raise common.broken_step(self._id, step)
        observations, *results, infos = step
        if any(np.prod(np.shape(part)) != self.num_envs for part in results):
            raise common.broken_step(self._id, step)
        reward, terminated, truncated = (
            to_device(torch.as_tensor(part), self.tensor_device).reshape(-1, 1).to(kind, copy=True)
            for part, kind in zip(results, (torch.float32, torch.bool, torch.bool), strict=True)
        )
        self._ended = done = (terminated | truncated)[:, 0]
        before, self._latest = self._latest, self._read(observations, infos)
        last = self._last(infos)
        self._gives_last |= last is not None
        self._lacks_last = truncated & ~terminated if self._gives_last and not last else None
        self._shown = map_tensors(self._where_ended, last or before, self._latest)
        self.info_stats.record_batch(self._figures(infos, infos.get("final_info")))
        own = {"reward": reward, "terminated": terminated, "truncated": truncated}
        own["blind"] = torch.full_like(truncated, not self._gives_last)
        return {"done": done, AGENTS: own}

    def reset_envs(self, which: Tensor) -> None:
        asked = self.on_host(which)
        self._shown = self._latest
        if self._ended is not None and not (asked & ~self.on_host(self._ended)).any():
            self._ended = None
            if not (self._sure_to_reset or self._gives_last):
                raise undeclared_mode(self._id)
            if self._lacks_last is not None and self._lacks_last.any():
                raise SetupError(
                    f"{self._id} gives info['final_obs'] only at times. Give it at each time limit."
                )
        elif (asked | (self.steps_taken == 0)).all():
            self._begin(*common.reset(self._id, self._vector))
        else:
            raise cannot_cut(self._id)

    def reseed(self, seeds: Sequence[int]) -> None:
        self._begin(*common.reset(self._id, self._vector, seed=seeds[0]))

    def simulators(self) -> list[Any]:
        return [self._vector]

    def render(self) -> np.ndarray:
        def first() -> Any:
            frames = self._vector.render()
            frame = frames if np.ndim(frames) in (0, 3) else frames[0]
            return frame.cpu() if isinstance(frame, Tensor) else frame

        return common.checked_frame(self._id, first)

    def close_envs(self) -> None:
        self._vector.close()

    def _begin(self, observations: Any, infos: Mapping) -> None:
        self._shown = self._latest = self._read(observations, infos)
        self._ended = None

    def _read(self, observations: Any, infos: Mapping) -> Tree:
        found = {"observation": self._copied(observations)}
        mask = mask_of(observations, infos, self._mask_observed)
        if mask is None and self._mask_method:
            mask = self._mask_method()
        if (mask is not None) != self._group.masked:
            raise masks.given_only_at_times(self._id)
        if mask is not None:
            found["action_mask"] = self._flags(mask)
            masks.require_an_option(self._id, found["action_mask"], self._group.action)
        return found

    def _last(self, infos: Mapping) -> Tree | None:
        """What the episodes that have ended showed last, if that is given."""
        final = next((infos[key] for key in _FINAL if infos.get(key) is not None), None)
        if final is None:
            return None
        if isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object):
            # As Gymnasium's own give it: one by one, with None for those that go on.
            some = next((each for each in final if each is not None), None)
            if some is None:
                return None
            rows = (some if each is None else each for each in final)
            final = spaces.mapped(self._whole, lambda _, *each: torch.stack(each), *rows)
        found = {"observation": self._copied(final)}
        if self._group.masked:
            mask = mask_of(final, infos.get("final_info") or {}, self._mask_observed)
            flags = self._latest["action_mask"]
            flags = torch.ones_like(flags) if mask is None else self._flags(mask)
            found["action_mask"] = flags | ~flags.any(-1, keepdim=True)
        return found

    def _copied(self, observations: Any) -> Any:
        return spaces.copy_tensors(self._whole, observations, (self.num_envs,), self.tensor_device)

    def _flags(self, mask: Any) -> Tensor:
        flags, options = torch.as_tensor(mask), sum(spaces.choice_counts(self._group.action))
        if flags.numel() != self.num_envs * options:
            raise masks.wrong_size(flags.numel() / self.num_envs, options)
        return (
            to_device(flags, self.tensor_device).reshape(-1, 1, options).to(torch.bool, copy=True)
        )

    def _where_ended(self, last: Tensor, latest: Tensor) -> Tensor:
        assert self._ended is not None
        return last.where(self._ended.view(-1, *[1] * (last.ndim - 1)), latest)

    def _figures(self, infos: Mapping, final: Any) -> dict[str, Any]:
        """The step's own, which for an episode that has ended are in `final_info`."""
        final, found = final if isinstance(final, Mapping) else {}, dict[str, Any]()
        for key in dict.fromkeys([*infos, *final]).keys() - {*_FINAL, "final_info"}:
            new: Any = infos.get(key)
            last: Any = final.get(key)
            if isinstance(new, Mapping) or isinstance(last, Mapping):
                found[key] = self._figures(new or {}, last)
            elif all(
                isinstance(x, Tensor) and x.shape[:1] == (self.num_envs,) for x in (new, last)
            ):
                both = (to_device(x, self.tensor_device) for x in (last, new))
                found[key] = self._where_ended(*both)
            else:
                found[key] = new if last is None else last
        return {key: x for key, x in found.items() if not str(key).startswith("_final_")}


def _hiding_the_critics_part(settings: Any, observation: Space) -> Any:
    """Isaac Lab and mjlab show privileged numbers as `critic`, beside the policy's own."""
    groups = spaces.children(observation) or {}
    if "critic" in groups and {"policy", "actor"} & groups.keys():
        settings = copy(settings)
        settings.critic_only = getattr(settings, "critic_only", None) or ["critic"]
    return settings
