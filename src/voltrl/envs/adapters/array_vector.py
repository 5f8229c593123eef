"""Gymnasium's vector environments of NumPy arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from voltrl.envs import masks, spaces
from voltrl.envs.adapters import common
from voltrl.envs.adapters.vector import (
    VECTORS_OF_COPIES,
    VectorAdapter,
    cannot_cut,
    declared_mode,
    rows_where,
    seed_for,
)
from voltrl.envs.contract import Tree
from voltrl.envs.env_spec import AGENTS, EnvSpec
from voltrl.envs.infos import row_of
from voltrl.settings import SetupError
from voltrl.utils.devices import map_tensors


class GymVectorEnv(VectorAdapter):
    """A vector environment of NumPy arrays, in any autoreset mode.

    In `NEXT_STEP` mode, a native or wrapped vector spends a step on each reset. The agent sits that
    step out as it would another player's turn, so it reaches no loss and no episode's length.
    """

    def __init__(self, settings: Any, vector: Any, start: tuple[Any, Mapping]) -> None:
        super().__init__(settings, vector, start)
        of_copies = isinstance(vector.unwrapped, VECTORS_OF_COPIES)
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
            raise cannot_cut(self._id)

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
        self._reset_vector(~self._ended, seed=seed_for(self._vector, seeds))

    def simulators(self) -> list[Any]:
        return getattr(self._vector.unwrapped, "envs", [self._vector])

    @staticmethod
    def _adjusted(spec: EnvSpec, vector: Any) -> EnvSpec:
        # A bare vector of copies can be told to reset at once. A wrapper round one cannot, since it
        # keeps its own note of which copies are about to reset.
        resets_late = declared_mode(vector) == AutoresetMode.NEXT_STEP
        if not resets_late or isinstance(vector, VECTORS_OF_COPIES):
            return spec
        groups = {AGENTS: replace(spec.groups[AGENTS], takes_turns=True)}
        return replace(spec, groups=groups, metrics=("length",))

    def _reset_vector(self, which: np.ndarray, **options: Any) -> None:
        observations, infos = common.reset(self._id, self._vector, **options)
        self.info_stats.reset_keys.update(infos)
        fresh = self._read(which, observations, infos)
        self._shown = self._latest = rows_where(torch.from_numpy(which), fresh, self._latest)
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


class _KeptOptions(dict):
    """Options for a vector's `reset`, from which `reset_mask` cannot be removed.

    Gymnasium's vectors pop that entry, and their wrappers then take a partial reset for a full one.
    """

    def pop(self, key: str, *default: Any) -> Any:
        return self.get(key, *default)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as an empty dict, since the copies in other processes must not get the mask."""
        return dict, ()


def _row(batch: Any, index: int) -> Any:
    """One environment's part of a batch of observations or masks."""
    if isinstance(batch, tuple):
        return tuple(_row(part, index) for part in batch)
    if isinstance(batch, Mapping):
        return row_of(batch, index)
    return None if batch is None else batch[index]
