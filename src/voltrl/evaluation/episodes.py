"""Playing whole episodes, in this process or in the workers."""

import math
import random
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from voltrl.collectors.machine import one_torch_thread
from voltrl.collectors.monitor import EpisodeStats, join_episodes, require_finite
from voltrl.collectors.opponent_wrapper import OUTCOMES, OpponentWrapper
from voltrl.collectors.opponents import evaluation_opponents
from voltrl.collectors.runner import PolicyRunner
from voltrl.collectors.stepping import make_collector
from voltrl.collectors.workers.pool import WorkerPool
from voltrl.collectors.workers.shipping import Shipped
from voltrl.envs.calls import EnvCall
from voltrl.envs.contract import BatchedEnv
from voltrl.envs.env_spec import INFO, rollout_bytes
from voltrl.envs.instances import kept_instance
from voltrl.envs.making import env_blame, follow_learner, make_env
from voltrl.envs.transfer import CPU
from voltrl.evaluation.metrics import VERSUS, require_reported
from voltrl.policies.policy import Policy
from voltrl.settings import EnvSettings, EvalSettings, GameSettings
from voltrl.settings.memory import Need, require_memory

_STEPS_BETWEEN_COUNTS = 16
# Its return and its length, before and after they are joined with the others'.
_BYTES_PER_EPISODE = 32


class Evaluator:
    """Holds one environment per seed, for each of the settings' `evaluations` and opponents.

    Each call of `play` starts new episodes in them. `total_envs` counts those of other processes
    too, if the evaluation is shared out. `learner` is the device that `env.device=learner` means.
    """

    def __init__(
        self,
        env: EnvSettings,
        seeds: Sequence[int],
        settings: EvalSettings,
        total_envs: int = 0,
        learner: torch.device = CPU,
    ) -> None:
        self._env_settings, self._total_envs = env, total_envs or len(seeds)
        self._envs = [
            x for each in env.evaluations() for x in _with_opponents(each, seeds, learner)
        ]
        cap = settings.max_episode_steps
        for made, _ in self._envs:
            made.use_global_state(central=False)
            made.time_limit = min(made.time_limit or cap, cap)
        self.env_spec = self._envs[0][0].env_spec
        # Not within a run, where the memory that updates have freed would look taken.
        if not total_envs:
            rollout = rollout_bytes(self.env_spec, len(seeds), _STEPS_BETWEEN_COUNTS)
            require_memory(Need(rollout, env_blame(env, "num_envs")))
        self._settings = settings
        self._takes_turns = len(self._envs) > 1 and kept_instance(env) is not None
        """Whether all its opponents are played in one instance."""
        self.seeds = list(seeds)
        self._random = random.Random(seeds[0])

    @one_torch_thread()
    def play(self, policy: Policy, episodes: int, calls: Sequence[EnvCall] = ()) -> TensorDict:
        """The metrics of that many episodes; see `EpisodeStats.add`. Any new `calls` come first."""
        return next(each for each in self.playing(policy, episodes, calls) if each is not None)

    def playing(
        self, policy: Policy, episodes: int, calls: Sequence[EnvCall] = ()
    ) -> Iterator[TensorDict | None]:
        """As `play`, but it yields None every few steps on the way."""
        metrics = TensorDict(batch_size=episodes)
        for env, opponent in self._envs:
            if env.applied_calls.apply(env, calls) or self._takes_turns:
                env.restart_all()
            played = yield from self._play(env, policy, episodes)
            if opponent is not None:
                for name in ("return", env.env_spec.score, *OUTCOMES):
                    metrics[f"{name}{VERSUS}{opponent}"] = played[
                        require_reported(name, played.keys())
                    ]
                played = played.exclude(*OUTCOMES)
            metrics.update(played.exclude(*metrics.keys()))
        metrics["cut_short"] = (metrics["length"] >= self._settings.max_episode_steps).double()
        yield metrics

    def state_dict(self) -> dict[str, Any] | None:
        """Between two evaluations; or None if the environments cannot save their state."""
        envs = [env.state_dict() for env, _ in self._envs]
        if any(state is None for state in envs):
            return None
        return {"seeds": self.seeds, "envs": envs, "random": self._random.getstate()}

    def load_state_dict(self, state: dict[str, Any], calls: Sequence[EnvCall] = ()) -> None:
        self._random.setstate(state["random"])
        for (env, _), own in zip(self._envs, state["envs"], strict=True):
            env.applied_calls.apply(env, calls)
            env.load_state_dict(own)
            # This one only shows that state, and the next evaluation's then leaves it.
            env.reset()

    def close(self) -> None:
        for env, _ in self._envs:
            env.close()

    def _play(
        self, env: BatchedEnv, policy: Policy, episodes: int
    ) -> Generator[None, None, TensorDict]:
        owed = episodes_of_each(episodes, env.num_envs)
        seed = self._random.getrandbits(63)
        follow_learner(self._env_settings, env, policy.device)
        runner = PolicyRunner(policy, env, seed, self._settings.deterministic)
        env.rewind(self._total_envs)
        collector = make_collector(env, runner, _STEPS_BETWEEN_COUNTS)
        stats = EpisodeStats(env.env_spec, env.info_stats)
        kept = []
        while any(owed):
            steps = collector.rollout()
            require_finite(steps, env.env_spec.groups, self.seeds, "evaluation")
            sources, ended = stats.add(steps)
            wanted = []
            for index in sources.tolist():
                wanted.append(owed[index] > 0)
                owed[index] -= wanted[-1]
            if any(wanted):
                kept.append(ended[torch.tensor(wanted)])
            yield
        collector.shutdown(close_env=False)
        played = join_episodes(kept)
        # Keys that only the episodes beyond those owed have had.
        return played.exclude(
            *(k for k, x in played.items() if k.startswith(INFO) and x.isnan().all())
        )


def _with_opponents(
    env: EnvSettings, seeds: Sequence[int], learner: torch.device
) -> list[tuple[BatchedEnv, str | None]]:
    """The environments to play, each with its opponent's label. The first gives the score."""
    game = make_env(env, seeds, learner)
    opponents = evaluation_opponents(env, game) if isinstance(env, GameSettings) else {}
    made: list[tuple[BatchedEnv, str | None]] = [] if "rival" in opponents else [(game, None)]
    for label, name in opponents.items():
        unused = make_env(env, seeds) if made else game
        made.append((OpponentWrapper(unused, [name], seeds[0]), label))
    return made


def episodes_of_each(episodes: int, envs: int) -> list[int]:
    """Each environment's share is fixed beforehand. The first to end would be the short ones."""
    return [len(range(index, episodes, envs)) for index in range(envs)]


def env_count(episodes: int, at_most: int) -> int:
    """The fewest environments that play the episodes in as few rounds as `at_most` would."""
    # Here, since the caller goes on to list a seed for each.
    require_memory(Need(episodes * _BYTES_PER_EPISODE, {f"eval.episodes={episodes:,}": 1}))
    return math.ceil(episodes / math.ceil(episodes / at_most))


class WorkerEvaluator:
    """An `Evaluator` whose environments are shared out among workers, who also close them."""

    def __init__(self, workers: WorkerPool, env: EnvSettings, seeds: list[int], *more: Any) -> None:
        self._workers, self._envs, count = workers, len(seeds), min(workers.count, len(seeds))
        # In rows, since some environments count up from their first seed.
        self._rows = [slice(x[0], x[-1] + 1) for x in np.array_split(range(len(seeds)), count)]
        self._arguments = [Shipped((env, seeds[row], *more)) for row in self._rows]

    def play(self, policy: Policy, episodes: int, calls: Sequence[EnvCall] = ()) -> TensorDict:
        owed, each = (
            episodes_of_each(episodes, self._envs),
            zip(self._arguments, self._rows, strict=True),
        )
        shares = [(arguments, sum(owed[row]), Shipped(calls)) for arguments, row in each]
        return join_episodes(self._workers.map(_play, policy, shares))


def _play(
    policy: Policy, kept: dict[str, Any], arguments: Shipped, episodes: int, calls: Shipped
) -> Iterator[Any]:
    if "evaluator" not in kept:
        kept["evaluator"] = Evaluator(*arguments.open())
    return kept["evaluator"].playing(policy, episodes, calls.open())
