"""One batch of environments and the collector that steps it."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from tensordict import TensorDict

from voltrl.collectors import trajectories
from voltrl.collectors.monitor import EpisodeStats, join_episodes, require_finite
from voltrl.collectors.noise import NoiseCorrelation
from voltrl.collectors.opponent_wrapper import OpponentWrapper
from voltrl.collectors.opponents import make_teacher, pool_for, training_opponents
from voltrl.collectors.runner import Player, PolicyRunner
from voltrl.collectors.stepping import make_collector
from voltrl.envs.calls import EnvCall
from voltrl.envs.making import follow_learner, make_env
from voltrl.envs.saving import GlobalStreams
from voltrl.envs.seeds import seed_global_streams
from voltrl.policies.policy import Policy
from voltrl.settings import EnvSettings, GameSettings, SetupError
from voltrl.utils.machine import one_torch_thread


@dataclass
class Rollout:
    """The experience for one update."""

    groups: dict[str, trajectories.Trajectories]
    episodes: TensorDict
    """[episodes]: the metrics of those that ended; see `EpisodeStats.add`."""
    env_steps: int
    began_at: float
    """When its first and last steps were taken, by the wall clock."""
    ended_at: float
    restarted: torch.Tensor
    """[envs]: those that are new, and so do not go on from the rollout before."""

    @property
    def seconds(self) -> float:
        return self.ended_at - self.began_at


def join(parts: list[Rollout]) -> Rollout:
    if len(parts) == 1:
        return parts[0]
    return Rollout(
        {
            name: trajectories.join([part.groups[name] for part in parts])
            for name in parts[0].groups
        },
        join_episodes([part.episodes for part in parts]),
        sum(part.env_steps for part in parts),
        min(part.began_at for part in parts),
        max(part.ended_at for part in parts),
        torch.cat([part.restarted for part in parts]),
    )


class Collector(ABC):
    """A batch of environments and what acts in them, with whatever weights `policy` has then.

    Args:
        env, seeds: what to make, and a seed for each.
        steps: of each environment, per rollout.
        state: from `state_dict`, to go on exactly where that collector was.
        pool: the state of an `OpponentPool` to begin with.
        calls: those that the run has made on its environments so far.
        options: for `make_player`.
    """

    def __init__(
        self,
        env: EnvSettings,
        seeds: Sequence[int],
        steps: int,
        policy: Policy,
        state: dict[str, Any] | None = None,
        pool: dict[str, Any] | None = None,
        calls: Sequence[EnvCall] = (),
        **options: Any,
    ) -> None:
        self.policy, self.seeds, self._steps, self.is_new = policy, seeds, steps, state is None
        seed_global_streams(seeds[0])
        self.env = make_env(env, seeds, policy.device)
        if (made := self.env.num_envs) != len(seeds):
            self.env.close()
            raise SetupError(
                f"{env.id} makes {made} environments at once, not {len(seeds)}. "
                f"Set env.num_envs={made} workers=0, or env.num_envs to {made} for each worker."
            )
        # Before any saved state is loaded, which has what they did already.
        if self.env.applied_calls.apply(self.env, calls) and state is None:
            self.env.restart_all()
        self._has_begun = state is not None
        if isinstance(env, GameSettings):
            if (selves := pool_for(env)) and pool:
                selves.load_state_dict(pool)
            if (opponents := training_opponents(env, selves)) != ["self"]:
                self.env = OpponentWrapper(self.env, opponents, seeds[0], selves, policy)
        self.env.use_global_state(central=policy.env_spec.state is not None)
        self.stats = EpisodeStats(self.env.env_spec, self.env.info_stats)
        if state is not None:
            self.env.load_state_dict(state["env"])
        follow_learner(env, self.env, policy.device)
        self._player, own = self.make_player(**options)
        self._parts = {
            "env": self.env,
            "episode_stats": self.stats,
            **own,
            "streams": GlobalStreams(),
        }
        for key in list(self._parts)[1:] if state is not None else ():
            self._parts[key].load_state_dict(cast(dict, state)[key])
        self._collector = make_collector(self.env, self._player, steps)

    @abstractmethod
    def make_player(self, *arguments: Any, **options: Any) -> tuple[Player, dict[str, Any]]:
        """What acts; and the parts that have a `state_dict`, by their keys in a checkpoint."""

    @abstractmethod
    def collect(self, version: int) -> Any:
        """What the learner is sent of one rollout. It has the `seconds` that this took."""

    def apply(self, calls: Sequence[EnvCall]) -> None:
        if self.env.applied_calls.apply(self.env, calls) and not self._has_begun:
            self.env.restart_all()
            self.reset()

    def offer_to_pool(self, version: int) -> None:
        if isinstance(self.env, OpponentWrapper):
            self.env.offer_to_pool(self.policy, version)

    def rollout(self) -> TensorDict:
        """The next steps, [envs, steps]."""
        steps, self._has_begun = self._collector.rollout(), True
        require_finite(steps, self.policy.networks, self.seeds)
        return steps

    def reset(self) -> None:
        self._collector.shutdown(close_env=False)
        self._collector = make_collector(self.env, self._player, self._steps)
        self.stats.load_state_dict({})

    def state_dict(self) -> dict[str, Any] | None:
        """All but the weights and the pool, or None if the environment cannot save its state."""
        state = {key: part.state_dict() for key, part in self._parts.items()}
        return None if state["env"] is None else state

    def close(self) -> None:
        self._collector.shutdown()


class RolloutCollector(Collector):
    """Gives trajectories. A `teacher` makes every decision in the policy's place."""

    def make_player(
        self,
        teacher: str | None = None,
        noise_correlation: NoiseCorrelation | None = None,
        compile: bool = False,
    ) -> tuple[Player, dict[str, Any]]:
        spec, overruling = self.env.env_spec, make_teacher(teacher, self.env, self.seeds[0])
        self._runner = PolicyRunner(
            self.policy, self.env, self.seeds[0], False, overruling, compile
        )
        self._correlation = noise_correlation or NoiseCorrelation()
        self._builders = {name: trajectories.TrajectoryBuilder(spec, name) for name in spec.groups}
        parts: dict[str, Any] = {
            f"trajectories/{name}": each for name, each in self._builders.items()
        }
        parts |= {"teacher": overruling} if isinstance(overruling, PolicyRunner) else {}
        return self._runner, parts | {"actor": self._runner}

    @one_torch_thread()
    def collect(self, version: int) -> Rollout:
        self.offer_to_pool(version)
        self._runner.noise_correlation = self._correlation.after(version)
        began_at, steps = time.time(), self.rollout()
        groups = {name: build(steps, version) for name, build in self._builders.items()}
        _, episodes = self.stats.add(steps)
        restarted, self.is_new = torch.full([len(steps)], self.is_new), False
        return Rollout(groups, episodes, steps.numel(), began_at, time.time(), restarted)
