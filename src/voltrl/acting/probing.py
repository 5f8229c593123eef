"""A population, its environments and its collector. Only a record of each episode leaves here."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict

from voltrl.acting.actor import make_collector
from voltrl.acting.episodes import EpisodeTally
from voltrl.acting.finite import require_finite
from voltrl.acting.machine import one_torch_thread
from voltrl.acting.match import Match
from voltrl.acting.population import EVALUATING, RESTING, Population, Time
from voltrl.acting.sampler import training_env
from voltrl.acting.states import deciding, pick_states
from voltrl.envs.saving import GlobalStreams
from voltrl.policies.policy import Policy
from voltrl.settings import EnvSettings, ESSettings

_STATES_PER_REPORT = 2


class Result(NamedTuple):
    """A `Member`, and how its episode went."""

    began: Time
    seed: int
    sign: int
    version: int
    reward: float
    length: float
    entropy: float


@dataclass
class Report:
    """What one rollout came to. It holds no tensors, which are slow to send between processes."""

    horizon: Time
    env_steps: int = 0
    seconds: float = 0.0
    results: list[Result] = field(default_factory=list)
    episodes: dict[str, np.ndarray] = field(default_factory=dict)
    """The figures of those results; see `EpisodeTally.add`."""
    moments: dict[str, dict[int, list[np.ndarray]]] = field(default_factory=dict)
    """Of each group's observations; see `ActorCritic.observation_moments`."""
    states: dict[str, dict[str, Any]] = field(default_factory=dict)
    """A few that each group met in evaluations, if novelty needs them."""


class Prober:
    """As `Sampler`, but for a `Population`, whose `settings`, `quota` and `clock` it takes."""

    def __init__(
        self,
        env: EnvSettings,
        seeds: Sequence[int],
        steps: int,
        policy: Policy,
        state: dict[str, Any] | None = None,
        pool: dict[str, Any] | None = None,
        *,
        settings: ESSettings,
        quota: int,
        clock: int,
    ) -> None:
        self.policy = policy
        self._steps, self._wants_states = steps, settings.archive_size > 0
        self._seeds = seeds
        self._env = training_env(env, seeds, policy, pool)
        self._population = Population(policy, self._env, settings, seeds[0], quota, clock)
        self._tally = EpisodeTally(self._env.layout)
        if state is not None:
            for key, part in self._stateful().items():
                part.load_state_dict(state[key])
        self._env.run_on(policy.device)
        self._collector = make_collector(self._env, self._population, steps)

    @one_torch_thread()
    def collect(self, version: int) -> Report:
        population = self._population
        if isinstance(self._env, Match):
            self._env.offer_to_pool(self.policy, version)
        if population.publish(version):
            # Resting environments may have gone on into episodes that nobody is playing.
            self._collector.shutdown(close_env=False)
            self._collector = make_collector(self._env, population, self._steps)
            self._tally = EpisodeTally(self._env.layout)
        if population.idle:
            return Report(population.horizon)
        began = time.perf_counter()
        steps = self._collector.rollout()
        population.retire()
        groups = self.policy.networks
        require_finite(steps, groups, self._seeds)
        playing = steps["role"] != RESTING
        return Report(
            population.horizon,
            int(playing.sum()),
            time.perf_counter() - began,
            *self._finished(steps),
            {name: self._moments(steps, name, playing) for name in groups},
            {name: self._states(steps, name) for name in groups if self._wants_states},
        )

    def state_dict(self) -> dict[str, Any] | None:
        state = {key: part.state_dict() for key, part in self._stateful().items()}
        return None if state["env"] is None else state

    def close(self) -> None:
        self._collector.shutdown()

    def _stateful(self) -> dict[str, Any]:
        parts = {"env": self._env, "population": self._population, "tally": self._tally}
        return parts | {"streams": GlobalStreams()}

    def _finished(self, steps: TensorDict) -> tuple[list[Result], dict[str, np.ndarray]]:
        slots, ended = self._tally.add(steps)
        figures, results, played = ended.cpu().numpy(), [], []
        for place, slot in enumerate(slots.tolist()):
            if self._population.ended[slot]:
                member, entropy = self._population.ended[slot].popleft()
                reward, length = (float(figures[name][place]) for name in ("return", "length"))
                results.append(Result._make((*member, reward, length, entropy)))
                played.append(place)
        return results, {name: column[played] for name, column in figures.items()}

    def _moments(
        self, steps: TensorDict, name: str, playing: torch.Tensor
    ) -> dict[int, list[np.ndarray]]:
        network, decided = self.policy.networks[name], deciding(steps, name, playing).flatten()
        seen = {
            "observation": steps[name, "observation"].flatten(0, 2),
            "moment": torch.arange(len(decided), device=decided.device) // network.agents,
            **steps.select("shared", strict=False).flatten(0, 1),
        }
        found = network.observation_moments(seen, decided.nonzero()[:, 0])
        return {place: [part.cpu().numpy() for part in each] for place, each in found.items()}

    def _states(self, steps: TensorDict, name: str) -> dict[str, Any]:
        random = np.random.default_rng(self._population.clock)
        evaluating = steps["role"] == EVALUATING
        return pick_states(steps, name, evaluating, _STATES_PER_REPORT, random).numpy()
