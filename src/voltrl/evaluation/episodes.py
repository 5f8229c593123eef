"""Playing whole episodes."""

import math
import random
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import torch
from tensordict import TensorDict

from voltrl.acting.actor import Actor, make_collector
from voltrl.acting.episodes import EpisodeTally
from voltrl.acting.finite import require_finite
from voltrl.acting.machine import one_torch_thread
from voltrl.acting.match import OUTCOMES, Match
from voltrl.acting.rivals import evaluation_rivals
from voltrl.envs.contract import BatchedEnv, env_blame, make_env
from voltrl.envs.sizes import rollout_bytes
from voltrl.evaluation.figures import VERSUS
from voltrl.policies.policy import Policy
from voltrl.settings import EnvSettings, EvalSettings
from voltrl.settings.games import GameSettings
from voltrl.settings.memory import Need, require_memory

_STEPS_BETWEEN_COUNTS = 16
# Its return and its length, before and after they are joined with the others'.
_BYTES_PER_EPISODE = 32


class Evaluator:
    """Holds one environment per seed, for each of the settings' `evaluations` and rivals.

    Each call of `play` starts new episodes in them. `total_envs` counts those of other processes
    too, if the evaluation is shared out.
    """

    def __init__(
        self,
        env: EnvSettings,
        seeds: Sequence[int],
        settings: EvalSettings,
        total_envs: int | None = None,
    ) -> None:
        self._total_envs = total_envs or len(seeds)
        self._envs = [
            pair for variant in env.evaluations() for pair in _with_rivals(variant, seeds)
        ]
        cap = settings.max_episode_steps
        for made, _ in self._envs:
            made.serve_critic(central=False)
            made.time_limit = min(made.time_limit or cap, cap)
        self.layout = self._envs[0][0].layout
        # Not within a run, where the memory that updates have freed would look taken.
        if total_envs is None:
            rollout = rollout_bytes(self.layout, len(seeds), _STEPS_BETWEEN_COUNTS)
            require_memory(Need(rollout, env_blame(env, "num_envs")))
        self._settings = settings
        self.seeds = list(seeds)
        self._random = random.Random(seeds[0])

    @one_torch_thread()
    def play(self, policy: Policy, episodes: int) -> TensorDict:
        """The figures of that many episodes; see `EpisodeTally.add`."""
        return next(figures for figures in self.playing(policy, episodes) if figures is not None)

    def playing(self, policy: Policy, episodes: int) -> Iterator[TensorDict | None]:
        """As `play`, but it yields None every few steps on the way."""
        figures = TensorDict(batch_size=episodes)
        for env, rival in self._envs:
            played = yield from self._play(env, policy, episodes)
            if rival is not None:
                for name in ("return", env.layout.score, *OUTCOMES):
                    figures[f"{name}{VERSUS}{rival}"] = played[name]
                played = played.exclude(*OUTCOMES)
            figures.update(played.exclude(*figures.keys()))
        figures["cut_short"] = (figures["length"] >= self._settings.max_episode_steps).double()
        yield figures

    def state_dict(self) -> dict[str, Any] | None:
        """Between two evaluations; or None if the environments cannot save their state."""
        envs = [env.state_dict() for env, _ in self._envs]
        if any(state is None for state in envs):
            return None
        return {"seeds": self.seeds, "envs": envs, "random": self._random.getstate()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._random.setstate(state["random"])
        for (env, _), own in zip(self._envs, state["envs"], strict=True):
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
        actor = Actor(policy, env, self._random.getrandbits(63), self._settings.deterministic)
        env.rewind(self._total_envs)
        collector = make_collector(env, actor, _STEPS_BETWEEN_COUNTS)
        tally = EpisodeTally(env.layout)
        kept = []
        while any(owed):
            steps = collector.rollout()
            require_finite(steps, env.layout.groups, self.seeds, "evaluation")
            sources, ended = tally.add(steps)
            wanted = []
            for index in sources.tolist():
                wanted.append(owed[index] > 0)
                owed[index] -= wanted[-1]
            if any(wanted):
                kept.append(ended[torch.tensor(wanted)])
            yield
        collector.shutdown(close_env=False)
        return torch.cat(kept)


def _with_rivals(env: EnvSettings, seeds: Sequence[int]) -> list[tuple[BatchedEnv, str | None]]:
    """The environments to play, each with its rival's label. The first gives the score."""
    game = make_env(env, seeds)
    rivals = evaluation_rivals(env, game) if isinstance(env, GameSettings) else {}
    made: list[tuple[BatchedEnv, str | None]] = [] if "rival" in rivals else [(game, None)]
    for label, name in rivals.items():
        made.append((Match(make_env(env, seeds) if made else game, [name], seeds[0]), label))
    return made


def episodes_of_each(episodes: int, envs: int) -> list[int]:
    """Each environment's share is fixed beforehand. The first to end would be the short ones."""
    return [len(range(index, episodes, envs)) for index in range(envs)]


def env_count(episodes: int, at_most: int) -> int:
    """The fewest environments that play the episodes in as few rounds as `at_most` would."""
    # Here, since the caller goes on to list a seed for each.
    require_memory(Need(episodes * _BYTES_PER_EPISODE, {f"eval.episodes={episodes:,}": 1}))
    return math.ceil(episodes / math.ceil(episodes / at_most))
