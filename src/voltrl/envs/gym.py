"""Any Gymnasium environment."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.envs import registration
from gymnasium.spaces import Discrete
from torch import Tensor

from voltrl.envs import adapting, saving, spaces
from voltrl.envs.contract import BatchedEnv, Tree
from voltrl.envs.env_spec import AGENTS, AgentGroup, EnvSpec
from voltrl.settings import GymSettings, SetupError
from voltrl.settings.importing import factories, find_object
from voltrl.settings.memory import within_memory


class GymEnv(BatchedEnv):
    """Steps its environments one after another.

    Gymnasium's own vector environment is slower, as it merges every step's `info` dicts.
    """

    def __init__(self, settings: GymSettings, seeds: Sequence[int]) -> None:
        envs = [_make(settings) for _ in within_memory(seeds, settings)]
        starts = [env.reset(seed=seed) for env, seed in zip(envs, seeds, strict=True)]
        observations, infos = map(list, zip(*starts, strict=True))
        has_mask_method = envs[0].has_wrapper_attr("action_masks")
        masked = has_mask_method or infos[0].get("action_mask") is not None
        group = AgentGroup(envs[0].observation_space, envs[0].action_space, masked=masked)
        super().__init__(EnvSpec({AGENTS: group}), len(seeds))
        self.steps_per_second = envs[0].metadata.get("render_fps") or 30
        self._has_mask_method = has_mask_method
        self._id = settings.id
        self._group = group
        self._envs = envs
        self._observations = observations
        options = sum(spaces.choice_counts(group.action)) if masked else 0
        self._masks = np.ones((len(envs), 1, options), bool)
        for index, info in enumerate(infos):
            self._read_mask(index, info)

    def observe(self) -> Tree:
        batch = spaces.stack(self._group.observation, self._observations, (self.num_envs, 1))
        view = {AGENTS: {"observation": batch}}
        if self._group.masked:
            view[AGENTS]["action_mask"] = torch.from_numpy(self._masks.copy())
        return view

    def step_envs(self, actions: dict[str, Tensor]) -> Tree:
        space = self._group.action
        batch = actions[AGENTS].numpy()[:, 0]
        each = batch.tolist() if isinstance(space, Discrete) else batch.astype(space.dtype)
        results = []
        for index, (env, action) in enumerate(zip(self._envs, each, strict=True)):
            if self.resting[index]:
                results.append((0.0, False, False))
                continue
            step = env.step(action)
            try:
                self._observations[index], reward, terminated, truncated, info = step
                results.append((np.asarray(reward).item(), bool(terminated), bool(truncated)))
            except (TypeError, ValueError) as error:
                raise _broken_step(self._id, step) from error
            if not (terminated or truncated):
                self._read_mask(index, info)
        return adapting.single_agent_outcome(*zip(*results, strict=True))

    def reset_envs(self, which: Tensor) -> None:
        for index in which.nonzero()[:, 0].tolist():
            self._observations[index], info = self._envs[index].reset()
            self._read_mask(index, info)

    def save_simulation(self) -> Tree | None:
        if not saving.can_save_gym(self._envs[0]):
            return None
        return saving.to_stored(
            [list(map(saving.save_gym, self._envs)), self._observations, self._masks]
        )

    def load_simulation(self, saved: Tree) -> None:
        states, self._observations, self._masks = saving.from_stored(saved)
        for env, state in zip(self._envs, states, strict=True):
            saving.load_gym(env, state)

    def render(self) -> np.ndarray:
        return adapting.checked_frame(self._id, self._envs[0].render)

    def close_envs(self) -> None:
        for env in self._envs:
            env.close()

    def _read_mask(self, index: int, info: dict[str, Any]) -> None:
        if not isinstance(info, Mapping):
            raise SetupError(f"{self._id} gave {info!r} as its info. Give a dict, if only {{}}.")
        given = info.get("action_mask")
        if given is None and self._has_mask_method:
            given = self._envs[index].get_wrapper_attr("action_masks")()
        mask = spaces.checked_mask(self._id, given, self._group.action, self._group.masked)
        if mask is not None:
            self._masks[index, 0] = mask


def _broken_step(env_id: str, step: Any) -> SetupError:
    if not isinstance(step, tuple | list) or len(step) != 5:
        given = f"{len(step)} values" if isinstance(step, tuple | list) else type(step).__name__
        return SetupError(
            f"{env_id}'s step gave {given}. Gymnasium's gives five: observation, reward, "
            "terminated, truncated and info. Split old Gym's done into those two flags."
        )
    shapes = ", ".join(str(np.shape(part)) for part in step[1:4])
    return SetupError(
        f"{env_id}'s step gave a reward and two flags of shapes {shapes}. Give one number and two "
        "booleans; sum a reward that has several parts."
    )


def _make(settings: GymSettings) -> gymnasium.Env:
    arguments = {"max_episode_steps": settings.max_episode_steps, **settings.kwargs}
    if settings.render:
        arguments["render_mode"] = "rgb_array"
    try:
        with adapting.checking_kwargs(settings):
            env = gymnasium.make(_spec(settings.id), **arguments)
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
        if "must inherit" in str(error):
            raise SetupError(
                f"env.id={settings.id} is not a gymnasium.Env. Try env=pettingzoo or env=torchrl."
            ) from error
        raise
    for wrapper in factories("env.wrappers", settings.wrappers):
        env = wrapper(env)
    layer = env
    while isinstance(layer, gymnasium.Wrapper):
        adapting.refuse_running_statistics(layer)
        layer = layer.env
    return env


def _spec(name: str) -> str | registration.EnvSpec:
    maker = find_object(name) if ":" in name else None
    return registration.EnvSpec(name.rpartition(":")[2], maker) if callable(maker) else name
