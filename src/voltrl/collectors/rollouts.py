"""The collectors of training: each makes its environments, and turns their steps into results."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from tensordict import TensorDict
from torchrl.collectors import BaseCollector

from voltrl.collectors import trajectories
from voltrl.collectors.direct import DirectCollector
from voltrl.collectors.monitor import EpisodeStats, join_episodes, require_finite, steps_of
from voltrl.collectors.opponents import OpponentWrapper, make_teacher, pool_for, training_opponents
from voltrl.collectors.supplied import CollectorMaker, SuppliedCollector
from voltrl.envs.curriculum import EnvCall
from voltrl.envs.making import follow_learner, make_env
from voltrl.envs.saving import GlobalStreams
from voltrl.envs.seeds import seed_global_streams
from voltrl.policies.actor import Actor, NoiseCorrelation, Player
from voltrl.policies.policy import Policy
from voltrl.settings import EnvSettings, GameSettings, SetupError
from voltrl.utils.machine import one_torch_thread


@dataclass
class Rollout:
    """The experience for one update."""

    groups: dict[str, trajectories.Trajectories]
    episodes: TensorDict
    """[episodes]: the metrics of the episodes that ended; see `EpisodeStats.add`."""
    env_steps: int
    began_at: float
    """The wall-clock time of the first step. `ended_at` is that of the last."""
    ended_at: float
    restarted: torch.Tensor
    """[envs]: true where the steps do not continue those of the previous rollout."""

    @property
    def seconds(self) -> float:
        return self.ended_at - self.began_at

    @property
    def has_flat_rewards(self) -> bool:
        """Whether no group's rewards differ, so that nothing tells good actions from bad."""
        rewards = (x.steps["reward"][x.steps["valid"]] for x in self.groups.values())
        return all(bool((each == each[:1]).all()) for each in rewards)


def join(parts: list[Rollout]) -> Rollout:
    """The rollouts of several workers as one."""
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
    """Owns a batch of training environments, their player, and the TorchRL collector of the two.

    Args:
        env, seeds: the environments to make, and a seed for each.
        steps: of each environment, in one rollout.
        policy: each rollout uses the weights that it has at the time.
        state: a `state_dict` from which to continue exactly.
        pool: the state of an `OpponentPool` to begin with.
        calls: the calls that the run has made on its environments so far.
        options: keywords for `make_player`.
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
        self.policy, self.seeds = policy, seeds
        self.is_new = state is None
        """Whether the next rollout does not continue an earlier one."""
        seed_global_streams(seeds[0])
        self.env = make_env(env, seeds, policy.device)
        if (made := self.env.num_envs) != len(seeds):
            self.env.close()
            raise SetupError(
                f"{env.id} makes {made} environments at once, not {len(seeds)}. "
                f"Set env.num_envs={made} workers=0, or env.num_envs to {made} for each worker."
            )
        # The calls come before any saved state, which already includes their effects.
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
        player, stateful = self.make_player(**options)
        self._parts = {
            "env": self.env,
            "episode_stats": self.stats,
            **stateful,
            "streams": GlobalStreams(),
        }
        for key in list(self._parts)[1:] if state is not None else ():
            self._parts[key].load_state_dict(cast(dict, state)[key])
        try:
            self._loop = self.make_loop(player, steps)
        except BaseException:
            self.env.close()
            raise
        self._left_at = self._position()

    @abstractmethod
    def make_player(self, *arguments: Any, **options: Any) -> tuple[Player, dict[str, Any]]:
        """The player, and the objects with a `state_dict` by their keys in a checkpoint."""

    @abstractmethod
    def collect(self, version: int) -> Any:
        """The result of one rollout, for the learner. It must have an attribute `seconds`."""

    def make_loop(self, player: Player, steps: int) -> DirectCollector | SuppliedCollector:
        return DirectCollector(self.env, player, steps, self.policy)

    @property
    def torchrl_collector(self) -> BaseCollector:
        """The collector that steps the environments: voltrl's own, or the user's."""
        return self._loop.collector if isinstance(self._loop, SuppliedCollector) else self._loop

    @property
    def steps(self) -> int:
        """The steps of each environment in one rollout."""
        return self._loop.steps

    def apply(self, calls: Sequence[EnvCall]) -> None:
        """Make these calls on the environments. Before the first step, they also restart them."""
        if self.env.applied_calls.apply(self.env, calls) and not self._has_begun:
            self.env.restart_all()
            self.reset()

    def offer_to_pool(self, version: int) -> None:
        if isinstance(self.env, OpponentWrapper):
            self.env.offer_to_pool(self.policy, version)

    def rollout(self) -> TensorDict:
        """The next steps, [envs, steps]."""
        if self._position() != self._left_at:
            self.recover()
        steps, self._has_begun = self._loop.rollout(), True
        self._left_at = self._position()
        require_finite(steps, self.policy.networks, self.seeds)
        return steps

    def reset(self) -> None:
        """Abandon the episodes that are under way, and begin new ones."""
        self._loop.reset()
        self.stats.load_state_dict({})
        self._left_at = self._position()

    def recover(self) -> None:
        """Called if someone else has stepped or reset the `torchrl_collector` since a rollout."""
        raise SetupError(
            f"The collector was used outside training, so {type(self).__name__} has lost track of "
            "its episodes. Use datamodule.collector only after training."
        )

    def state_dict(self) -> dict[str, Any] | None:
        """All but the weights and the pool, or None if training could not continue from it."""
        state = {key: part.state_dict() for key, part in self._parts.items()}
        return None if state["env"] is None or self._position() != self._left_at else state

    def close(self) -> None:
        self._loop.shutdown()

    def _position(self) -> tuple[int, list[int]]:
        return self._loop.frames, self.env.steps_taken.tolist()


class RolloutCollector(Collector):
    """Packs each rollout into the agents' trajectories."""

    def make_player(
        self,
        teacher: str | None = None,
        noise_correlation: NoiseCorrelation | None = None,
        collector: CollectorMaker | None = None,
    ) -> tuple[Player, dict[str, Any]]:
        """A `teacher` decides in the policy's place. A `collector` replaces voltrl's own loop."""
        spec, seed = self.env.env_spec, self.seeds[0]
        teaching = make_teacher(teacher, self.env, seed)
        self._actor = Actor(self.policy, self.env, seed, False, teaching)
        self._correlation, self._supplied = noise_correlation or NoiseCorrelation(), collector
        self._builders = {name: trajectories.TrajectoryBuilder(spec, name) for name in spec.groups}
        stateful: dict[str, Any] = {f"trajectories/{k}": x for k, x in self._builders.items()}
        if isinstance(teaching, Actor):
            stateful["teacher"] = teaching
        return self._actor, stateful | {"actor": self._actor}

    def make_loop(self, player: Player, steps: int) -> DirectCollector | SuppliedCollector:
        if self._supplied is None:
            return super().make_loop(player, steps)
        return SuppliedCollector(self._supplied, self.env, self._actor)

    @one_torch_thread()
    def collect(self, version: int) -> Rollout:
        self.offer_to_pool(version)
        actor, correlation = self._actor, self._correlation
        actor.noise_correlation = correlation.after(version, actor.rewards_were_flat)
        began_at, steps = time.time(), self.rollout()
        groups = {name: build(steps, version) for name, build in self._builders.items()}
        _, episodes = self.stats.add(steps)
        restarted, self.is_new = torch.full([len(steps)], self.is_new), False
        count = int(steps_of(steps).sum())
        rollout = Rollout(groups, episodes, count, began_at, time.time(), restarted)
        actor.rewards_were_flat = correlation.only_while_flat and rollout.has_flat_rewards
        return rollout

    def recover(self) -> None:
        self.reset()
        self.is_new = True
        for builder in self._builders.values():
            builder.load_state_dict({})
