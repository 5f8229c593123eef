"""A Gymnasium vector environment of tensors that resets within the step, as GPU simulators do."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from voltrl.envs import adapting, masks, spaces
from voltrl.envs.adapters import gym_rules
from voltrl.envs.contract import BatchedEnv, Tree
from voltrl.envs.env_spec import AGENTS
from voltrl.settings import SetupError
from voltrl.utils.devices import device_of, map_tensors, to_device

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
        seen, action = gym_rules.single_spaces(settings.id, vector)
        settings = _hiding_the_critics_part(settings, seen)
        obeyed = getattr(settings, "obey_observed_mask", False)
        self._mask_method = gym_rules.mask_method(vector)
        observed = obeyed and not self._mask_method and masks.shows_mask(seen, action)
        masked = bool(self._mask_method) or observed or start[1].get("action_mask") is not None
        whole, spec = gym_rules.describe(settings, seen, action, masked)
        super().__init__(spec, vector.unwrapped.num_envs, device=device_of(start[0]))
        self.steps_per_second = vector.metadata.get("render_fps") or 30
        self._id, self._vector, self._whole = settings.id, vector, whole
        self._group, self._mask_observed = spec.groups[AGENTS], observed
        self._sure_to_reset = declared or hasattr(vector.unwrapped, "is_vector_env")
        self._gives_last = False
        self._begin(*start)
        if settings.max_episode_steps is not None:
            raise gym_rules.cannot_cut(self._id)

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
            raise gym_rules.broken_step(self._id, step)
        observations, *results, infos = step
        if any(np.prod(np.shape(part)) != self.num_envs for part in results):
            raise gym_rules.broken_step(self._id, step)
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
                raise gym_rules.undeclared_mode(self._id)
            if self._lacks_last is not None and self._lacks_last.any():
                raise SetupError(
                    f"{self._id} gives info['final_obs'] only at times. Give it at each time limit."
                )
        elif (asked | (self.steps_taken == 0)).all():
            self._begin(*gym_rules.reset(self._id, self._vector))
        else:
            raise gym_rules.cannot_cut(self._id)

    def reseed(self, seeds: Sequence[int]) -> None:
        self._begin(*gym_rules.reset(self._id, self._vector, seed=seeds[0]))

    def simulators(self) -> list[Any]:
        return [self._vector]

    def render(self) -> np.ndarray:
        def first() -> Any:
            frames = self._vector.render()
            frame = frames if np.ndim(frames) in (0, 3) else frames[0]
            return frame.cpu() if isinstance(frame, Tensor) else frame

        return adapting.checked_frame(self._id, first)

    def close_envs(self) -> None:
        self._vector.close()

    def _begin(self, observations: Any, infos: Mapping) -> None:
        self._shown = self._latest = self._read(observations, infos)
        self._ended = None

    def _read(self, observations: Any, infos: Mapping) -> Tree:
        found = {"observation": self._copied(observations)}
        mask = gym_rules.mask_of(observations, infos, self._mask_observed)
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
            mask = gym_rules.mask_of(final, infos.get("final_info") or {}, self._mask_observed)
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
