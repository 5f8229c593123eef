"""VMAS's batched scenarios. TorchRL's own wrapper reports their time-outs as terminations."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
import vmas
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from torch import Tensor
from vmas.simulator.scenario import BaseScenario

from voltrl.envs.adapters.common import device_argument, group_by_spaces
from voltrl.envs.contract import BatchedEnv, Tree
from voltrl.envs.env_spec import AgentGroup, EnvSpec
from voltrl.envs.seeds import own_arguments, reseed_makers
from voltrl.settings import SetupError, VmasSettings
from voltrl.utils.errors import suggest
from voltrl.utils.imports import import_class
from voltrl.utils.workarounds import vmas_random_stream


class VmasEnv(BatchedEnv):
    """A batch of one VMAS scenario, with a single random stream that its first seed starts."""

    steps_per_second = 10

    def __init__(self, settings: VmasSettings, seeds: Sequence[int]) -> None:
        options = device_argument(vmas.make_env) | own_arguments(settings.kwargs)
        reseed_makers(scenario := _scenario(settings.id), options, seeds[0])
        with _keeping_the_gpus_stream(torch.device(options.get("device", "cpu"))):
            world = vmas.make_env(
                scenario,
                len(seeds),
                continuous_actions=settings.continuous_actions,
                seed=seeds[0],
                dict_spaces=True,
                **options,
            )
        own = {
            name: (
                _to_gymnasium(world.observation_space[name]),
                _to_gymnasium(world.action_space[name]),
            )
            for name in (agent.name for agent in world.agents)
        }
        teams = group_by_spaces(own)
        groups = {name: AgentGroup(*own[team[0]], len(team)) for name, team in teams.items()}
        device = torch.empty(0, device=world.device).device
        super().__init__(EnvSpec(groups), len(seeds), settings.max_episode_steps, device)
        self._world = world
        self._teams = teams
        self._random: list[Any] = []
        with vmas_random_stream(self._random):
            self._look()

    def observe(self) -> Tree:
        return {name: {"observation": self._stack(self._seen, name)} for name in self._teams}

    def step_envs(self, actions: dict[str, Tensor]) -> Tree:
        moves = {
            agent: action.clone()
            for name, team in self._teams.items()
            for agent, action in zip(team, actions[name].unbind(1), strict=True)
        }
        with vmas_random_stream(self._random):
            self._seen, rewards, done, infos = self._world.step(moves)
        for name, team in self._teams.items():
            for slot, agent in enumerate(team):
                self.info_stats.record_batch(infos[agent], (name, slot))
        paid = {name: self._stack(rewards, name).view(self.num_envs, -1) for name in self._teams}
        return {"done": done} | {name: {"reward": reward} for name, reward in paid.items()}

    def reset_envs(self, which: Tensor) -> None:
        which = self.on_host(which)
        with vmas_random_stream(self._random):
            if which.all():
                self._world.reset(return_observations=False)
            else:
                for index in which.nonzero()[:, 0].tolist():
                    self._world.reset_at(index, return_observations=False)
            self._look()

    def reseed(self, seeds: Sequence[int]) -> None:
        with vmas_random_stream(self._random), _keeping_the_gpus_stream(self.tensor_device):
            self._world.reset(seed=seeds[0], return_observations=False)
            self._look()

    def simulators(self) -> list[Any]:
        return [self._world.scenario]

    def render(self) -> np.ndarray:
        try:
            return self._world.render(mode="rgb_array")
        except Exception as error:  # pyglet has an error of its own for each thing that it lacks.
            raise SetupError(
                f"VMAS cannot draw here ({type(error).__name__}: {error}). It needs OpenGL, GLU "
                "and a display; on a server, put xvfb-run before the command."
            ) from error

    def _look(self) -> None:
        """Read the observations without taking a step."""
        (self._seen,) = self._world.get_from_scenario(True, False, False, False)

    def _stack(self, by_agent: dict[str, Any], name: str) -> Any:
        """One group's values from a dict by agent, as [envs, agents, ...]."""
        return _side_by_side([by_agent[agent] for agent in self._teams[name]])


def _keeping_the_gpus_stream(device: torch.device) -> AbstractContextManager[None]:
    """Restore CUDA's generator afterwards. Seeding VMAS seeds it too, and all batches share it."""
    return torch.random.fork_rng([device], enabled=device.type == "cuda")


def _scenario(name: str) -> Any:
    if ":" in name:
        return import_class(name, BaseScenario)()
    known = [*vmas.scenarios, *vmas.mpe_scenarios, *vmas.debug_scenarios]
    if name not in known:
        raise SetupError(f"env.id={name} is not a VMAS scenario. {suggest(name, known)}")
    return name


def _side_by_side(parts: list[Any]) -> Any:
    if isinstance(parts[0], Tensor):
        return torch.stack(parts, 1).float()
    return {key: _side_by_side([part[key] for part in parts]) for key in parts[0]}


def _to_gymnasium(space: Any) -> Space:
    """Convert a space of the old `gym`, with which VMAS describes itself."""
    match type(space).__name__:
        case "Dict":
            return Dict({key: _to_gymnasium(entry) for key, entry in space.spaces.items()})
        case "Discrete":
            return Discrete(space.n)
        case "MultiDiscrete":
            return MultiDiscrete(space.nvec)
    return Box(space.low, space.high)
