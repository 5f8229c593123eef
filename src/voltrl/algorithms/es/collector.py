"""The collector of a population, which sends the learner only a record of each episode."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.algorithms.es.population import EVALUATING, RESTING, Population, Time
from voltrl.algorithms.es.settings import ESSettings
from voltrl.collectors.direct import DirectCollector
from voltrl.collectors.monitor import steps_of
from voltrl.collectors.opponents import random_player
from voltrl.collectors.rollouts import Collector
from voltrl.envs.making import make_env
from voltrl.policies.actor import Player
from voltrl.settings import EnvSettings
from voltrl.utils.devices import CPU, map_tensors, move, on_host
from voltrl.utils.machine import one_torch_thread

_STEPS_PER_STATE = 4
_STATES_PER_REPORT = 2


class EpisodeResult(NamedTuple):
    """A `Member`, and how its episode went."""

    began: Time
    seed: int
    sign: int
    version: int
    reward: float
    length: float
    entropy: float


@dataclass
class PopulationRollout:
    """The results of one rollout. It holds no tensors, which are slow to send between processes."""

    horizon: Time
    env_steps: int = 0
    seconds: float = 0.0
    results: list[EpisodeResult] = field(default_factory=list)
    episodes: dict[str, np.ndarray] = field(default_factory=dict)
    """The metrics of the results' episodes; see `EpisodeStats.add`."""
    moments: dict[str, dict[int, list[np.ndarray]]] = field(default_factory=dict)
    """The moments of each group's observations; see `Network.observation_moments`."""
    states: dict[str, dict[str, Any]] = field(default_factory=dict)
    """A few states that each group met in evaluation episodes, if novelty needs them."""


class PopulationCollector(Collector):
    def make_player(self, settings: ESSettings, **options: int) -> tuple[Player, dict[str, Any]]:
        self._wants_states = settings.archive_size > 0
        self._population = Population(self.policy, self.env, settings, self.seeds[0], **options)
        return self._population, {"population": self._population}

    @one_torch_thread()
    def collect(self, version: int) -> PopulationRollout:
        population, groups = self._population, self.policy.networks
        self.offer_to_pool(version)
        if population.publish(version):
            # Resting environments may have gone on into episodes that nobody is playing.
            self.reset()
        if population.idle:
            return PopulationRollout(population.horizon)
        began, steps = time.perf_counter(), self.rollout()
        population.retire()
        playing = steps["role"] != RESTING
        moments = {name: self._moments(steps, name, playing) for name in groups}
        entropies = [[entropy for _, entropy in members] for members in population.ended]
        moments, entropies = move((moments, entropies), CPU)
        return PopulationRollout(
            population.horizon,
            int((playing * steps_of(steps)).sum()),
            time.perf_counter() - began,
            *self._finished(steps, entropies),
            map_tensors(Tensor.numpy, moments),
            {name: self._states(steps, name) for name in groups if self._wants_states},
        )

    def _finished(
        self, steps: TensorDict, entropies: list[list[Tensor]]
    ) -> tuple[list[EpisodeResult], dict[str, np.ndarray]]:
        slots, ended = self.stats.add(steps)
        metrics, results, played = ended.numpy(), [], []
        for place, slot in enumerate(slots.tolist()):
            if self._population.ended[slot]:
                member, _ = self._population.ended[slot].popleft()
                total, decisions = entropies[slot].pop(0).tolist()
                reward, length = (float(metrics[name][place]) for name in ("return", "length"))
                entropy = total / max(decisions, 1)
                results.append(EpisodeResult._make((*member, reward, length, entropy)))
                played.append(place)
        return results, {name: column[played] for name, column in metrics.items()}

    def _moments(
        self, steps: TensorDict, name: str, playing: torch.Tensor
    ) -> dict[int, list[Tensor]]:
        network, decided = self.policy.networks[name], deciding(steps, name, playing).flatten()
        seen = {
            "observation": steps[name, "observation"].flatten(0, 2),
            "state_index": torch.arange(len(decided), device=decided.device)
            // network.group.agents,
            **steps.select("shared", strict=False).flatten(0, 1),
        }
        found = network.observation_moments(seen, decided.nonzero()[:, 0])
        return {place: [*each] for place, each in found.items()}

    def _states(self, steps: TensorDict, name: str) -> dict[str, Any]:
        random = np.random.default_rng(self._population.clock)
        evaluating = steps["role"] == EVALUATING
        return pick_states(steps, name, evaluating, _STATES_PER_REPORT, random).numpy()


def deciding(steps: TensorDict, group: str, among: Tensor) -> Tensor:
    """[envs, steps, agents]: which agents decided, in the steps that `among` flags."""
    among = among.to(steps["done"].device)[..., None].expand(steps[group].shape)
    return among & steps.get((group, "active_mask"), True)


def pick_states(
    steps: TensorDict, group: str, among: Tensor, count: int, random: np.random.Generator
) -> TensorDict:
    """[at most count], on the CPU: all that an actor was shown at some of a group's decisions."""
    places = deciding(steps, group, among).nonzero()
    env, step, agent = places[random.permutation(len(places))[:count]].T
    states = steps[group].select("observation", "action_mask", strict=False)[env, step, agent]
    return on_host(states.update(steps.select("shared", strict=False)[env, step]))


def states_of_random_play(
    settings: EnvSettings, seeds: Sequence[int], count: int
) -> dict[str, TensorDict]:
    """Up to `count` states for each group, from play with random actions."""
    env = make_env(settings, seeds)
    env.use_global_state(central=False)
    length = math.ceil(_STEPS_PER_STATE * count / len(seeds))
    collector = DirectCollector(env, random_player(env, seeds[0]), length)
    steps, random = collector.rollout(), np.random.default_rng(seeds[0])
    collector.shutdown()
    among = torch.ones(steps.shape, dtype=torch.bool)
    return {name: pick_states(steps, name, among, count, random) for name in env.env_spec.groups}
