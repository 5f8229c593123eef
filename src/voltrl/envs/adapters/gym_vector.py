"""A Gymnasium vector environment, in any autoreset mode."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from torch import Tensor

from voltrl.envs import adapting, masks, spaces
from voltrl.envs.adapters import gym_rules
from voltrl.envs.adapters.tensor_vector import TensorVectorEnv
from voltrl.envs.contract import BatchedEnv, Tree
from voltrl.envs.env_spec import AGENTS
from voltrl.envs.infos import row_of
from voltrl.envs.seeds import env_seeds, purpose_of
from voltrl.settings import SetupError
from voltrl.utils.devices import CPU, device_of, tensors_in

_OF_COPIES = (SyncVectorEnv, AsyncVectorEnv)


def adapt_vector(settings: Any, seeds: Sequence[int], vector: Any) -> BatchedEnv:
    """The adapter that suits what its first reset gives."""
    name, mode = settings.id, _declared_mode(vector)
    gym_rules.single_spaces(name, vector)
    start = gym_rules.reset(name, vector, seed=_seed_for(vector, seeds))
    if [*tensors_in(start[0])] and mode in (None, AutoresetMode.SAME_STEP):
        return TensorVectorEnv(settings, vector, start, declared=mode is not None)
    if device_of(start[0]) != CPU:
        raise SetupError(
            f"{name} gives tensors on {device_of(start[0])}, and has {mode}. "
            "Make it reset within the step, with AutoresetMode.SAME_STEP."
        )
    if mode is None:
        raise gym_rules.undeclared_mode(name)
    return GymVectorEnv(settings, vector, start)


class GymVectorEnv(BatchedEnv):
    """It has as many environments as the vector environment has, whatever the number of seeds.

    One that spends a step on each reset, and cannot be told to reset sooner, is given that step as
    a turn in which the agent does not act. The step then reaches no loss and no episode's length.
    """

    def __init__(self, settings: Any, vector: Any, start: tuple[Any, Mapping]) -> None:
        name, count, inner = settings.id, vector.num_envs, vector.unwrapped
        mode = _declared_mode(vector)
        seen, action = gym_rules.single_spaces(name, vector)
        by_method = gym_rules.mask_method(vector)
        observed = (
            getattr(settings, "obey_observed_mask", False)
            and not by_method
            and masks.shows_mask(seen, action)
        )
        masked = bool(by_method) or observed or start[1].get("action_mask") is not None
        whole, spec = gym_rules.describe(settings, seen, action, masked)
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
            raise gym_rules.cannot_cut(self._id)

    def observe(self) -> Tree:
        view = adapting.single_agent_view(self._group.observation, self._shown, self.num_envs)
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
            raise gym_rules.broken_step(self._id, step)
        observations, reward, terminated, truncated, infos = step
        outcome = adapting.single_agent_outcome(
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
                given = gym_rules.mask_of(
                    self._shown, infos.get("final_info", {}), self._mask_observed
                )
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
            raise gym_rules.cannot_cut(self._id)

    def reseed(self, seeds: Sequence[int]) -> None:
        self._ended, self._lengths = np.zeros_like(self._ended), np.zeros_like(self._lengths)
        self._reset_vector(~self._ended, seed=_seed_for(self._vector, seeds))

    def simulators(self) -> list[Any]:
        return getattr(self._vector.unwrapped, "envs", [self._vector])

    def render(self) -> np.ndarray:
        return adapting.checked_frame(self._id, lambda: (self._vector.render() or [None])[0])

    def close_envs(self) -> None:
        self._vector.close()

    def _reset_vector(self, which: np.ndarray, **options: Any) -> None:
        observations, infos = gym_rules.reset(self._id, self._vector, **options)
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
        given = gym_rules.mask_of(observations, infos, self._mask_observed)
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
