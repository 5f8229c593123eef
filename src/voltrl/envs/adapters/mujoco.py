"""Gymnasium's MuJoCo tasks.

For Hopper, Walker2d, Swimmer and HalfCheetah, rewards and observations are computed for the whole
batch at once, and nothing is logged from `info`. Setting `env.kwargs`, `env.wrappers`,
`env.info_sums` or `env.score`, or using `set_attr` or `call`, runs Gymnasium's own step instead,
whose state is not saved. To record without a display, install libosmesa6 and set
`MUJOCO_GL=osmesa`.
"""

from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from voltrl.envs.adapters.common import single_agent_outcome
from voltrl.envs.adapters.gym import GymEnv
from voltrl.envs.contract import Tree
from voltrl.envs.env_spec import AGENTS
from voltrl.envs.saving import from_stored, to_stored
from voltrl.settings import MujocoSettings
from voltrl.utils.errors import missing_extra


class _Rules(NamedTuple):
    """Gymnasium's constants for a locomotion task's reward, observation and ending."""

    control_cost: float
    hidden_positions: int = 1
    """How many of the first coordinates the observation leaves out."""
    fastest_shown: float = np.inf
    """The speed to which observed velocities are clipped."""
    heights: tuple[float, float] | None = None
    """The range of heights at which the body is healthy, or None if it cannot fall."""
    tilt: float = np.inf
    largest_state: float = np.inf


_LOCOMOTION = {
    "Hopper-v5": _Rules(1e-3, 1, 10, (0.7, np.inf), 0.2, 100),
    "Walker2d-v5": _Rules(1e-3, 1, 10, (0.8, 2), 1),
    "HalfCheetah-v5": _Rules(0.1),
    "Swimmer-v5": _Rules(1e-4, 2),
}
_SAVED = ("qpos", "qvel", "qacc_warmstart")


class MujocoEnv(GymEnv):
    """A MuJoCo task, which Gymnasium makes, restarts and draws.

    For the four planar tasks, rewards and observations are worked out for the whole batch at once,
    since Gymnasium's Python for them costs a third as much as the physics.
    """

    def __init__(self, settings: MujocoSettings, seeds: Sequence[int]) -> None:
        if not (find_spec("mujoco") and find_spec("imageio")):
            raise missing_extra(settings.id, "mujoco")
        super().__init__(settings, seeds)
        if settings.render and not {"camera_id", "camera_name"} & settings.kwargs.keys():
            # Gymnasium 1.4 leaves the camera standing, and the body soon runs out of the picture.
            body: Any = self._envs[0].unwrapped
            with suppress(AttributeError, KeyError):
                body.mujoco_renderer.camera_id = body.model.camera("track").id
        plain = not (settings.kwargs or settings.wrappers or settings.info_sums or settings.score)
        self._rules = _LOCOMOTION.get(settings.id) if plain else None
        if self._rules is not None:
            from mujoco import mj_step

            self._step_physics = mj_step
            self._bodies: list[Any] = [env.unwrapped for env in self._envs]
            self._views = [(x.data.ctrl, x.data.qpos, x.data.qvel) for x in self._bodies]
            self.time_limit = getattr(self._envs[0].spec, "max_episode_steps", None)

    def step_envs(self, actions: dict[str, Tensor]) -> Tree:
        # A curriculum may have changed the rules or a model, so Gymnasium's own step takes over.
        self._rules = None if self.applied_calls else self._rules
        if (rules := self._rules) is None:
            return super().step_envs(actions)
        batch, first = actions[AGENTS].numpy()[:, 0], self._bodies[0]
        controls, positions, speeds = zip(*self._views, strict=True)
        began_at = np.array([position[0] for position in positions])
        for index in np.flatnonzero(~self.resting).tolist():
            controls[index][:] = batch[index]
            # One model for all, so that it stays in the processor's cache.
            self._step_physics(first.model, self._bodies[index].data, first.frame_skip)
        place, speed = np.array(positions), np.array(speeds)

        shown_speed = speed.clip(-rules.fastest_shown, rules.fastest_shown)
        self._observations = list(np.hstack([place[:, rules.hidden_positions :], shown_speed]))
        reward = (place[:, 0] - began_at) / first.dt - rules.control_cost * (batch**2).sum(1)
        fallen = np.zeros(self.num_envs, bool)
        if rules.heights is not None:
            healthy = (rules.heights[0] < place[:, 1]) & (place[:, 1] < rules.heights[1])
            healthy &= abs(place[:, 2]) < rules.tilt
            healthy &= abs(np.hstack([place[:, 2:], speed])).max(1) < rules.largest_state
            reward, fallen = reward + healthy, ~healthy & ~self.resting
        return single_agent_outcome(reward, fallen, np.zeros_like(fallen))

    def save_simulation(self) -> Tree | None:
        if self._rules is None or self.applied_calls:
            return super().save_simulation()
        physics = [[getattr(body.data, name) for name in _SAVED] for body in self._bodies]
        random = [body.np_random.bit_generator.state for body in self._bodies]
        return to_stored([physics, random, self._observations])

    def load_simulation(self, saved: Tree) -> None:
        if self._rules is None:
            return super().load_simulation(saved)
        physics, random, self._observations = from_stored(saved)
        for body, arrays, state in zip(self._bodies, physics, random, strict=True):
            body.np_random.bit_generator.state = state
            for name, array in zip(_SAVED, arrays, strict=True):
                getattr(body.data, name)[:] = array
