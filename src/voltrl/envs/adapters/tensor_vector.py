"""Vector environments of tensors, as GPU simulators are.

One has `AutoresetMode.SAME_STEP` in its metadata, or `is_vector_env = True`, and the attributes
`num_envs`, `single_observation_space` and `single_action_space`.

- An episode's last observation is `info["final_obs"]` or `info["final_observation"]`, and its
  figures are in `info["final_info"]`. Without that observation, a step that ends at a time limit
  counts in the return but is not learned from. A task that pays only there must give it.
- A key `critic`, beside `policy` or `actor`, is shown only to the critic, unless `env.critic_only`
  gives another list of such keys. `predict` takes the rest, still as a dict.
- A wrapper's `ignore_terminations` is turned on, so ManiSkill's episodes go on after a success or
  a failure.
- Under `is_finite_horizon`, a time-out is a termination.
- Time limits must be the simulator's own, and below `eval.max_episode_steps`, since one environment
  cannot be reset by itself.
- In a single instance, each evaluation ends all training episodes.
"""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voltrl.envs import masks, spaces
from voltrl.envs.adapters import common
from voltrl.envs.adapters.vector import (
    VectorAdapter,
    cannot_cut,
    rows_where,
    single_spaces,
    undeclared_mode,
)
from voltrl.envs.contract import Tree
from voltrl.envs.env_spec import AGENTS
from voltrl.envs.layers import layers, undo_on_close
from voltrl.settings import SetupError
from voltrl.utils.devices import to_device

_FINAL_KEYS = ("final_obs", "final_observation")


class TensorVectorEnv(VectorAdapter):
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
        entries = spaces.children(single_spaces(settings.id, vector)[0]) or {}
        if "critic" in entries and {"policy", "actor"} & entries.keys():
            settings = copy(settings)
            settings.critic_only = getattr(settings, "critic_only", None) or ["critic"]
        super().__init__(settings, vector, start)
        self._sure_to_reset = self._mode is not None or hasattr(vector.unwrapped, "is_vector_env")
        self._gives_last = False
        self._is_finite = getattr(
            getattr(vector.unwrapped, "cfg", None), "is_finite_horizon", False
        )
        """Isaac Lab's and mjlab's flag for a task whose time limit is its true end."""
        for layer in layers(vector):
            # ManiSkill pays until success and then ends, so a policy would stop just short of it.
            if getattr(layer, "__dict__", {}).get("ignore_terminations") is False:
                layer.ignore_terminations = True
                undo_on_close(setattr, layer, "ignore_terminations", False)
        self._begin(*start)
        if self.time_limit is not None:
            raise cannot_cut(self._id)

    def step_envs(self, actions: dict[str, Tensor]) -> Tree:
        step = self._step_vector(spaces.as_tensors(self._group.action, actions[AGENTS][:, 0]))
        observations, *results, infos = step
        if any(np.prod(np.shape(part)) != self.num_envs for part in results):
            raise common.broken_step(self._id, step)
        reward, terminated, truncated = (
            to_device(torch.as_tensor(part), self.tensor_device).reshape(-1, 1).to(kind, copy=True)
            for part, kind in zip(results, (torch.float32, torch.bool, torch.bool), strict=True)
        )
        if self._is_finite:
            terminated, truncated = terminated | truncated, torch.zeros_like(truncated)
        self._ended = done = (terminated | truncated)[:, 0]
        before, self._latest = self._latest, self._read(observations, infos)
        last = self._read_last(infos)
        self._gives_last |= last is not None
        self._lacks_last = truncated & ~terminated if self._gives_last and not last else None
        self._shown = rows_where(done, last or before, self._latest)
        if isinstance(log := infos.get("log"), Mapping):
            # Isaac Lab's and mjlab's figures are means over the episodes that have just ended.
            infos = {**infos, "log": {key: self._for_each(x) for key, x in log.items()}}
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
            raise undeclared_mode(self._id)
        if self._lacks_last is not None and self._lacks_last.any():
            raise SetupError(
                f"{self._id} gives info['final_obs'] only at times. Give it at each time limit."
            )

    def reseed(self, seeds: Sequence[int]) -> None:
        self._begin(*common.reset(self._id, self._vector, seed=seeds[0]))

    def simulators(self) -> list[Any]:
        return [self._vector]

    def _for_each(self, figure: Any) -> Any:
        """A single number as one for each environment."""
        if isinstance(figure, Tensor):
            return (
                figure.reshape(1).clone().expand(self.num_envs) if figure.numel() == 1 else figure
            )
        return [figure] * self.num_envs if np.isscalar(figure) else figure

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
                found[key] = rows_where(
                    done, *(to_device(x, self.tensor_device) for x in (last, new))
                )
            else:
                found[key] = new if last is None else last
        return {key: x for key, x in found.items() if not str(key).startswith("_final_")}
