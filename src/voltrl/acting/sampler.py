"""One batch of environments and the collector that steps it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from tensordict import TensorDict

from voltrl.acting import packing
from voltrl.acting.actor import Actor, make_collector
from voltrl.acting.episodes import EpisodeTally
from voltrl.acting.finite import require_finite
from voltrl.acting.machine import one_torch_thread
from voltrl.acting.match import Match
from voltrl.acting.pool import pool_for
from voltrl.acting.rivals import make_teacher
from voltrl.envs.contract import BatchedEnv, make_env
from voltrl.envs.saving import GlobalStreams
from voltrl.envs.seeds import seed_global_streams
from voltrl.policies.policy import Policy
from voltrl.settings import EnvSettings
from voltrl.settings.games import GameSettings


@dataclass
class Rollout:
    """The experience for one update."""

    groups: dict[str, packing.Sequences]
    episodes: TensorDict
    """[episodes]: the figures of those that ended; see `EpisodeTally.add`."""
    env_steps: int
    began_at: float
    """When its first and last steps were taken, by the wall clock."""
    ended_at: float
    restarted: torch.Tensor
    """[envs]: those that are new, and so do not go on from the rollout before."""

    @property
    def seconds(self) -> float:
        return self.ended_at - self.began_at

    def to(self, device: torch.device) -> "Rollout":
        return replace(self, groups={name: part.to(device) for name, part in self.groups.items()})


def join(parts: list[Rollout]) -> Rollout:
    if len(parts) == 1:
        return parts[0]
    return Rollout(
        {name: packing.join([part.groups[name] for part in parts]) for name in parts[0].groups},
        torch.cat([part.episodes for part in parts]),
        sum(part.env_steps for part in parts),
        min(part.began_at for part in parts),
        max(part.ended_at for part in parts),
        torch.cat([part.restarted for part in parts]),
    )


class Sampler:
    """Collects rollouts with whatever weights `policy` has at the time.

    Args:
        env: what to make.
        seeds: one for each environment.
        steps: of each environment, per rollout.
        policy: shared with the caller.
        state: from `state_dict`, to go on exactly where that sampler was.
        pool: the state of a `RivalPool` to begin with.
        teacher: makes every decision in the policy's place; see `make_teacher`.
    """

    def __init__(
        self,
        env: EnvSettings,
        seeds: Sequence[int],
        steps: int,
        policy: Policy,
        state: dict[str, Any] | None = None,
        pool: dict[str, Any] | None = None,
        teacher: str | None = None,
    ) -> None:
        self.policy = policy
        self._seeds, self._new = seeds, state is None
        self._env = training_env(env, seeds, policy, pool)
        self._teacher = make_teacher(teacher, self._env, seeds[0])
        self._actor = Actor(policy, self._env, seeds[0], False, self._teacher)
        self._tally = EpisodeTally(self._env.layout)
        self._packers = {name: packing.Packer(self._env.layout, name) for name in policy.networks}
        if state is not None:
            for key, part in self._stateful().items():
                part.load_state_dict(state[key])
        self._env.run_on(policy.device)
        self._collector = make_collector(self._env, self._actor, steps)

    @one_torch_thread()
    def collect(self, version: int) -> Rollout:
        began_at = time.time()
        if isinstance(self._env, Match):
            self._env.offer_to_pool(self.policy, version)
        steps = self._collector.rollout()
        require_finite(steps, self._packers, self._seeds)
        groups = {name: pack(steps, version) for name, pack in self._packers.items()}
        _, episodes = self._tally.add(steps)
        restarted, self._new = torch.full([len(steps)], self._new), False
        return Rollout(groups, episodes, steps.numel(), began_at, time.time(), restarted)

    def state_dict(self) -> dict[str, Any] | None:
        """All but the weights and the pool, or None if the environment cannot save its state."""
        state = {key: part.state_dict() for key, part in self._stateful().items()}
        return None if state["env"] is None else state

    def close(self) -> None:
        self._collector.shutdown()

    def _stateful(self) -> dict[str, Any]:
        packers = {f"packer/{name}": packer for name, packer in self._packers.items()}
        parts = {"env": self._env, "actor": self._actor, "tally": self._tally, **packers}
        if isinstance(self._teacher, Actor):
            parts["teacher"] = self._teacher
        return parts | {"streams": GlobalStreams()}


def training_env(
    settings: EnvSettings, seeds: Sequence[int], policy: Policy, pool: dict[str, Any] | None
) -> BatchedEnv:
    seed_global_streams(seeds[0])
    env = make_env(settings, seeds)
    if isinstance(settings, GameSettings) and settings.opponents != ["self"]:
        if (selves := pool_for(settings)) and pool:
            selves.load_state_dict(pool)
        env = Match(env, settings.opponents, seeds[0], selves, policy)
    env.serve_critic(central=policy.layout.state is not None)
    return env
