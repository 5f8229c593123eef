"""ManiSkill, mjlab and Isaac Lab."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from importlib import import_module
from typing import Any

import gymnasium
import torch
from torch import Tensor

from voltrl.envs import spaces
from voltrl.envs.adapters import common
from voltrl.envs.adapters.tensor_vector import TensorVectorEnv
from voltrl.envs.adapters.vector import single_spaces
from voltrl.envs.layers import refuse_running_statistics
from voltrl.settings import SetupError
from voltrl.settings.envs import RobotSettings
from voltrl.utils.devices import map_tensors
from voltrl.utils.errors import suggest
from voltrl.utils.exiting import CLOSED_LAST
from voltrl.utils.flat import leaves, scalars
from voltrl.utils.imports import factories


class _RobotEnv(TensorVectorEnv):
    def __init__(self, settings: RobotSettings, seeds: Sequence[int]) -> None:
        if module := settings.id_module():
            # It registers the task.
            _library(module, "Check its spelling.")
        device = common.wanted_device() or torch.device(
            "cuda" if torch.cuda.is_available() else "cpu"
        )
        vector = self._make(settings, settings.id.rpartition(":")[2], seeds, device)
        for wrapper in factories("env.wrappers", settings.wrappers):
            vector = wrapper(vector)
        refuse_running_statistics(vector)
        settings = replace(settings, critic_only=_hidden_groups(settings, vector))
        super().__init__(settings, vector, common.reset(settings.id, vector, seed=seeds[0]))

    def follow_training(self, steps: int) -> None:
        # The tasks' own curricula run on this counter.
        if hasattr(simulator := self._vector.unwrapped, "common_step_counter"):
            simulator.common_step_counter = steps

    @staticmethod
    def makes_batches(settings: Any) -> bool:
        return True

    @staticmethod
    def _own_limit(settings: Any) -> None:
        return None

    def _make(
        self, settings: RobotSettings, task: str, seeds: Sequence[int], device: torch.device
    ) -> Any:
        raise NotImplementedError


class ManiSkillEnv(_RobotEnv):
    def _make(
        self, settings: RobotSettings, task: str, seeds: Sequence[int], device: torch.device
    ) -> Any:
        _library("mani_skill.envs", "Run: pip install mani-skill")
        from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

        if device.type == "cpu" and len(seeds) > 1:
            raise SetupError("On a CPU, ManiSkill has only one environment. Set env.num_envs=1.")
        # Left to itself, it would take the CPU for one environment, and the first GPU for more.
        backend = "physx_cpu" if device.type == "cpu" else f"physx_cuda:{device.index or 0}"
        arguments: dict[str, Any] = {"obs_mode": "state", "sim_backend": backend}
        if settings.render:
            arguments["render_mode"] = "rgb_array"
        if not settings.render and settings.kwargs.get("obs_mode") in (None, "state", "state_dict"):
            arguments["render_backend"] = "none"
        else:
            arguments["render_backend"] = backend.replace("physx", "sapien")
        if settings.max_episode_steps is not None:
            arguments["max_episode_steps"] = settings.max_episode_steps
        _require_registered(task, gymnasium.registry)
        with common.checking_kwargs(settings):
            env = gymnasium.make(task, num_envs=len(seeds), **arguments | settings.kwargs)
        return ManiSkillVectorEnv(env, ignore_terminations=True, record_metrics=True)


class MjlabEnv(_RobotEnv):
    """It resets ended episodes itself, since mjlab would lose their last observations."""

    def _make(
        self, settings: RobotSettings, task: str, seeds: Sequence[int], device: torch.device
    ) -> Any:
        _library("mjlab.tasks", "Run: pip install mjlab")
        from mjlab.envs import ManagerBasedRlEnv
        from mjlab.tasks import registry

        _require_registered(task, registry.list_tasks())
        cfg = _configured(registry.load_env_cfg(task), settings, seeds)
        cfg.auto_reset = False
        return ManagerBasedRlEnv(cfg, _name_of(device), "rgb_array" if settings.render else None)

    def _step_vector(self, actions: Any) -> Sequence[Any]:
        seen, *results, infos = super()._step_vector(actions)
        # The reset writes to the tensors that the step has given.
        last, (reward, terminated, truncated) = map_tensors(Tensor.clone, (seen, results))
        log = dict(infos.get("log", {}))
        if len(ended := (terminated | truncated).nonzero()[:, 0]):
            seen, infos = self._vector.reset(env_ids=ended)
            log |= infos.get("log", {})
        return seen, reward, terminated, truncated, {**infos, "log": log, "final_obs": last}


class IsaacLabEnv(_RobotEnv):
    _is_launched = False
    """A second simulation is refused, since one that follows a closed one may hang."""

    def _make(
        self, settings: RobotSettings, task: str, seeds: Sequence[int], device: torch.device
    ) -> Any:
        _library("isaaclab_tasks", "Install Isaac Lab 3, which needs Python 3.12 and torch 2.11.")
        from isaaclab.app import launch_simulation
        from isaaclab_tasks.utils import parse_env_cfg

        _require_registered(task, gymnasium.registry)
        if IsaacLabEnv._is_launched:
            raise SetupError(
                "Isaac Lab can be made only once in a process, and this one has made it. "
                "Use another process, such as the command voltrl eval."
            )
        cfg = _configured(parse_env_cfg(task, device=_name_of(device)), settings, seeds)
        if "compute_final_obs" not in settings.kwargs:
            # A last observation costs one more look, which would repeat a frame in every stack.
            cfg.compute_final_obs = getattr(cfg, "frame_stack", 1) <= 1
        # Closing Isaac Sim ends the process, so it stays open until the run has been saved.
        CLOSED_LAST.enter_context(launch_simulation(cfg, {"device": _name_of(device)}))
        IsaacLabEnv._is_launched = True
        CLOSED_LAST.callback(setattr, IsaacLabEnv, "_is_launched", False)
        env = gymnasium.make(task, cfg=cfg, disable_env_checker=True)
        if not hasattr(env.unwrapped, "single_action_space"):
            raise SetupError(f"{task} has several agents. Choose a task of Isaac Lab's for one.")
        return env


def _library(module: str, fix: str) -> None:
    try:
        import_module(module)
    except ModuleNotFoundError as error:
        raise SetupError(f"{module} cannot be imported ({error}). {fix}") from error


def _require_registered(task: str, known: Any) -> None:
    if task not in known:
        raise SetupError(f"There is no task {task}. {suggest(task, known):.300}")


def _hidden_groups(settings: RobotSettings, vector: Any) -> list[str]:
    """The groups of observations that the actor must not see, of which `critic` is always one."""
    groups = (spaces.children(single_spaces(settings.id, vector)[0]) or {}).keys()
    named = settings.critic_only or []
    if not (own := groups & {"policy", "actor"}):
        return named
    # A further group may be the actor's camera as well as privileged knowledge.
    if settings.critic_only is None and (unclear := sorted(groups - own - {"critic"})):
        raise SetupError(
            f"{settings.id} also shows {', '.join(unclear)}. List those that the actor must not "
            f"see, as in env.critic_only=[{','.join(unclear)}], or give [] to show it all of them."
        )
    return list(dict.fromkeys([*named, *groups & {"critic"}]))


def _name_of(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else f"{device.type}:{device.index or 0}"


def _configured(cfg: Any, settings: RobotSettings, seeds: Sequence[int]) -> Any:
    """The task's configuration, with each of `env.kwargs` set at its dotted path."""

    def part(node: Any, name: str) -> Any:
        entries = node if isinstance(node, dict) else vars(node)
        if name.startswith("_") or name not in entries:
            raise SetupError(f"The task has no setting {name}. {suggest(name, entries)}")
        return entries[name]

    if settings.max_episode_steps is not None:
        raise SetupError("This simulator keeps its own time. Set env.kwargs.episode_length_s.")
    for key, value in leaves(settings.kwargs):
        # These libraries import what a text in a configuration names.
        if not all(isinstance(x, int | float | None) for x in scalars(value)):
            raise SetupError(f"env.kwargs.{key} takes only numbers. Register a task for the rest.")
        *parents, name = key.split(".")
        part(owner := reduce(part, parents, cfg), name)
        (owner if isinstance(owner, dict) else vars(owner))[name] = value
    cfg.scene.num_envs, cfg.seed = len(seeds), seeds[0]
    return cfg
