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
from voltrl.acting.machine import one_torch_thread
from voltrl.acting.match import Match
from voltrl.acting.rivals import make_teacher
from voltrl.envs.contract import BatchedEnv, make_env
from voltrl.envs.seeds import seed_global_streams
from voltrl.policies.policy import Policy
from voltrl.settings import EnvSettings, SetupError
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
    )


class Sampler:
    """Collects rollouts with whatever weights `policy` has at the time.

    Args:
        env: what to make.
        seeds: one for each environment.
        steps: of each environment, per rollout.
        policy: shared with the caller.
        state: from `state_dict`, to go on exactly where that sampler was.
        teacher: makes every decision in the policy's place; see `make_teacher`.
    """

    def __init__(
        self,
        env: EnvSettings,
        seeds: Sequence[int],
        steps: int,
        policy: Policy,
        state: dict[str, Any] | None = None,
        teacher: str | None = None,
    ) -> None:
        self.policy = policy
        self._env = training_env(env, seeds, policy)
        guide = make_teacher(teacher, self._env, seeds[0])
        self._actor = Actor(policy, self._env, seeds[0], deterministic=False, teacher=guide)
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
        groups = {name: pack(steps, version) for name, pack in self._packers.items()}
        for sequences in groups.values():
            require_finite(sequences.rows.select("observation", "reward"), sequences.world)
        _, episodes = self._tally.add(steps)
        return Rollout(groups, episodes, steps.numel(), began_at, time.time())

    def state_dict(self) -> dict[str, Any] | None:
        """Everything but the weights, or None if the environment cannot save its state."""
        state = {key: part.state_dict() for key, part in self._stateful().items()}
        return None if state["env"] is None else state

    def close(self) -> None:
        self._collector.shutdown()

    def _stateful(self) -> dict[str, Any]:
        packers = {f"packer/{name}": packer for name, packer in self._packers.items()}
        return {"env": self._env, "actor": self._actor, "tally": self._tally, **packers}


def training_env(settings: EnvSettings, seeds: Sequence[int], policy: Policy) -> BatchedEnv:
    seed_global_streams(seeds[0])
    env = make_env(settings, seeds)
    if isinstance(settings, GameSettings) and settings.opponents != ["self"]:
        env = Match(env, settings.opponents, seeds[0], settings.pool_size, settings.pool_every)
    env.serve_critic(central=policy.layout.state is not None)
    return env


def require_finite(*given: TensorDict | None) -> None:
    for part in (part for part in given if part is not None):
        for key, numbers in part.items(include_nested=True, leaves_only=True):
            if numbers.is_floating_point() and not numbers.isfinite().all():
                name = key if isinstance(key, str) else ".".join(key)
                raise SetupError(
                    f"The environment gave NaN or infinity in its {name}, which would ruin the "
                    "weights. Make it give finite numbers; the same command then continues."
                )
