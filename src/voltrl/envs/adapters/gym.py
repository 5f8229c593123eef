"""Any Gymnasium environment."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from voltrl.envs import adapting, masks, saving, spaces
from voltrl.envs.adapters import gym_rules
from voltrl.envs.adapters.gym_vector import adapt_vector
from voltrl.envs.contract import BatchedEnv, Tree
from voltrl.envs.env_spec import AGENTS
from voltrl.envs.instances import make_copies
from voltrl.settings import GymSettings


class GymEnv(BatchedEnv):
    """Steps its environments one after another.

    Gymnasium's own vector environment is slower, as it merges every step's `info` dicts.
    """

    @classmethod
    def from_settings(cls, settings: GymSettings, seeds: Sequence[int]) -> BatchedEnv:
        if cls is not GymEnv:
            return cls(settings, seeds)
        first = gym_rules.make_gym(settings, seeds[0], len(seeds))
        return (adapt_vector if gym_rules.is_vector(first) else cls)(settings, seeds, first)

    @staticmethod
    def makes_batches(settings: GymSettings) -> bool:
        return gym_rules.makes_batches(settings)

    def __init__(self, settings: GymSettings, seeds: Sequence[int], first: Any = None) -> None:
        made, name = [] if first is None else [first], settings.id

        def start(env: Any, seed: int) -> tuple[Any, Mapping]:
            # The spaces first, since without one nothing else can be judged.
            for space in ("observation_space", "action_space"):
                gym_rules.space_of(name, env, space)
            observation, info = gym_rules.reset(name, env, seed=seed)
            # Copies may share an array, which the next one writes to.
            return deepcopy(observation), {"action_mask": deepcopy(info.get("action_mask"))}

        envs, starts = make_copies(
            settings,
            seeds,
            lambda seed: made.pop() if made else gym_rules.make_gym(settings, seed),
            start,
        )
        seen, action = envs[0].observation_space, envs[0].action_space
        spaces.check_action_space(action)
        by_method = envs[0].has_wrapper_attr("action_masks")
        observed = settings.obey_observed_mask and not by_method and masks.shows_mask(seen, action)
        masked = by_method or observed or starts[0][1].get("action_mask") is not None
        whole, spec = gym_rules.describe(settings, seen, action, masked, _state_space(envs[0]))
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
                raise gym_rules.broken_step(self._id, step) from error
            # Nothing is learned from what follows a termination, and some give None there.
            if not (terminated and observation is None):
                self._observations[index] = self._copy(observation)
            if masked and not (terminated or truncated):
                self._read_mask(index, observation, info)
            elif self._group.masked and not terminated:
                given = self._given_mask(index, observation, info)
                self._masks[index, 0] = masks.last_mask(given, self._group.action)
        return adapting.single_agent_outcome(*zip(*results, strict=True))

    def reset_envs(self, which: Tensor) -> None:
        for index in which.nonzero()[:, 0].tolist():
            self._begin(index, *gym_rules.reset(self._id, self._envs[index]))

    def reseed(self, seeds: Sequence[int]) -> None:
        for index, (env, seed) in enumerate(zip(self._envs, seeds, strict=True)):
            self._begin(index, *gym_rules.reset(self._id, env, seed=seed))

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
        return adapting.checked_frame(self._id, self._envs[0].render)

    def close_envs(self) -> None:
        for env in self._envs:
            env.close()

    def _begin(self, index: int, observation: Any, info: Mapping) -> None:
        self._observations[index] = self._copy(observation)
        self._read_mask(index, observation, info)

    def _given_mask(self, index: int, observation: Any, info: Mapping) -> Any:
        given = gym_rules.mask_of(observation, info, self._mask_observed)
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
