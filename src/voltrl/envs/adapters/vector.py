"""What the adapters of vector environments share.

A vector environment must declare `metadata["autoreset_mode"]`. If its function takes `num_envs`, it
is given the size that is needed. Otherwise `env.num_envs` must be the size that it makes, times the
number of workers. In `SAME_STEP` mode, the last observation must be in `info["final_obs"]`.

In `NEXT_STEP` mode, each reset spends a step. That counts towards `total_steps`, but is not learned
from, and counts in no episode's length, sums or time limit. Unless its autoreset is disabled, a
native vector cannot reset one copy. So it needs a time limit of its own in place of
`env.max_episode_steps`, and `env.action_repeat` is refused.
"""

from collections.abc import Callable, Mapping, Sequence
from inspect import getattr_static
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from torch import Tensor

from voltrl.envs import spaces
from voltrl.envs.adapters import common
from voltrl.envs.adapters.common import space_of
from voltrl.envs.contract import BatchedEnv, Tree
from voltrl.envs.env_spec import AGENTS, EnvSpec
from voltrl.envs.layers import layers
from voltrl.envs.masks import MaskSource
from voltrl.envs.seeds import env_seeds, purpose_of
from voltrl.settings import SetupError
from voltrl.utils.devices import device_of, map_tensors

VECTORS_OF_COPIES = (SyncVectorEnv, AsyncVectorEnv)


class VectorAdapter(BatchedEnv):
    """The base of the vector adapters. The batch has the vector's size, whatever the seeds are.

    A vector environment may reset by itself, before `reset_envs` asks it to. So two views are kept,
    each with an `observation` [envs, 1, ...] and perhaps an `action_mask` [envs, 1, options].
    """

    _latest: Tree
    """The view that the vector environment last gave."""
    _shown: Tree
    """The view for `observe`, in which an episode that has just ended still has its last step."""

    def __init__(self, settings: Any, vector: Any, start: tuple[Any, Mapping]) -> None:
        seen, action = single_spaces(settings.id, vector)
        if bound := getattr(settings, "action_bound", None):
            action = _bounded(action, bound)
        source = MaskSource(settings, seen, action, _mask_method(vector), start[1])
        whole, spec = common.describe(settings, seen, action, source.exists)
        count, limit = vector.unwrapped.num_envs, self._own_limit(settings)
        super().__init__(self._adjusted(spec, vector), count, limit, device_of(start[0]))
        self.steps_per_second = vector.metadata.get("render_fps") or 30
        self._id, self._vector, self._mode = settings.id, vector, declared_mode(vector)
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
    def _own_limit(settings: Any) -> int | None:
        """The time limit that is left to this adapter."""
        return settings.max_episode_steps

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
            raise cannot_cut(self._id)


def single_spaces(env_id: str, vector: Any) -> tuple[Space, Space]:
    """The observation and action spaces of one environment in a vector."""
    # A `gymnasium.Wrapper` does not pass these attributes on.
    owner = vector if hasattr(vector, "single_action_space") else vector.unwrapped
    seen = space_of(env_id, owner, "single_observation_space")
    spaces.check_action_space(action := space_of(env_id, owner, "single_action_space"))
    return seen, action


def _bounded(action: Space, bound: float) -> Space:
    if not isinstance(action, Box):
        raise SetupError(
            f"env.action_bound is for a Box, and the action is {action}. Leave it out."
        )
    return Box(action.low.clip(min=-bound), action.high.clip(max=bound), dtype=action.dtype.type)


def _mask_method(vector: Any) -> Callable[[Any], Any] | None:
    """A function that calls `action_masks` on a vector or its copies, or None if they lack it."""

    def answers(layer: Any) -> bool:
        has_method = getattr_static(layer, "action_masks", None) is not None
        return has_method or isinstance(layer, VECTORS_OF_COPIES)

    def call(_: Any) -> Any:
        rows = owner.call("action_masks") if of_copies else owner.action_masks()
        # This tuple has a mask for each copy. It would be mistaken for one for each action part.
        return list(rows) if isinstance(rows, tuple) else rows

    owner: Any = next(filter(answers, layers(vector)), None)
    if of_copies := isinstance(owner, VECTORS_OF_COPIES):
        return call if owner.call("has_wrapper_attr", "action_masks")[0] else None
    return None if owner is None else call


def declared_mode(vector: Any) -> AutoresetMode | None:
    # The attribute comes first, since several vectors may share one dict of metadata.
    mode = getattr(vector.unwrapped, "autoreset_mode", vector.metadata.get("autoreset_mode"))
    return None if mode is None else AutoresetMode(mode)


def seed_for(vector: Any, seeds: Sequence[int]) -> int | list[int]:
    """The `seed` for a vector's reset.

    Copies get one each, since counting up from the first could reach another process's seeds.
    """
    if not isinstance(vector.unwrapped, VECTORS_OF_COPIES):
        return seeds[0]
    spare = env_seeds(seeds[0], purpose_of(seeds[0]), 1, vector.num_envs)
    return [*seeds, *spare][: vector.num_envs]


def undeclared_mode(env_id: str) -> SetupError:
    return SetupError(
        f"{env_id} does not say when it resets an episode that has ended. Set its "
        "metadata['autoreset_mode'] to AutoresetMode.NEXT_STEP, SAME_STEP or DISABLED."
    )


def cannot_cut(env_id: str) -> SetupError:
    return SetupError(
        f"{env_id} cannot reset one environment by itself, so its episodes cannot be cut "
        "short. Give it a time limit of its own that is below eval.max_episode_steps, and leave "
        "env.max_episode_steps unset."
    )


def rows_where(flags: Tensor, chosen: Any, others: Any) -> Any:
    """Of two trees of tensors, the first one's rows where `flags` [envs], else the second's."""
    return map_tensors(
        lambda x, other: x.where(flags.view(-1, *[1] * (x.ndim - 1)), other), chosen, others
    )
