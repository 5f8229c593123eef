"""Evaluating a policy on whole episodes, in this process or in the workers."""

import math
import random
import sys
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from tensordict import TensorDict

from voltrl.collectors.direct import DirectCollector
from voltrl.collectors.monitor import EpisodeStats, join_episodes, require_finite
from voltrl.collectors.opponents import OUTCOMES, OpponentWrapper, evaluation_opponents
from voltrl.collectors.workers.pool import RunningJob, WorkerPool
from voltrl.collectors.workers.shipping import Shipped
from voltrl.envs.contract import BatchedEnv
from voltrl.envs.curriculum import EnvCall
from voltrl.envs.env_spec import FLAG, INFO, rollout_bytes
from voltrl.envs.making import env_blame, follow_learner, kept_instance, make_env, sharing_if_needed
from voltrl.envs.saving import GlobalStreams
from voltrl.envs.seeds import (
    Purpose,
    env_seeds,
    purpose_of,
    seed_global_streams,
    shared_generators_apart,
)
from voltrl.evaluation.metrics import VERSUS, summarize
from voltrl.evaluation.players import seated
from voltrl.policies.policy import Policy
from voltrl.settings import EnvSettings, EvalSettings, GameSettings, SetupError
from voltrl.utils.devices import CPU, to_device
from voltrl.utils.machine import one_torch_thread
from voltrl.utils.memory import Need, require_memory
from voltrl.utils.players import digest_of, is_stored

_STEPS_BETWEEN_COUNTS = 16
# An episode's return and length, each stored twice while the results are joined.
_BYTES_PER_EPISODE = 32


class Place(NamedTuple):
    """Where a sample of episodes stands in an environment's fixed list, which wraps around."""

    start: int = 0
    played: int = 0
    """How many of the sample's episodes have been played already, which are not to be repeated."""


_BEGINNING = Place()


class _Match(NamedTuple):
    env: BatchedEnv
    label: str | None
    """The opponent's label, or None without an opponent."""
    deterministic: bool


class Evaluator:
    """Holds one environment per seed, for each of the settings' `evaluations` and opponents.

    Each call of `play` starts new episodes in them. If the evaluation is shared out, `total_envs`
    counts the environments of all processes, and `envs_before` counts those with earlier seeds.
    `learner` is the device that `env.device=learner` means. With `only_score`, it leaves out the
    environments and opponents that give other metrics.
    """

    def __init__(
        self,
        env: EnvSettings,
        seeds: Sequence[int],
        settings: EvalSettings,
        total_envs: int = 0,
        envs_before: int = 0,
        learner: torch.device = CPU,
        only_score: bool = False,
    ) -> None:
        self._env_settings, self._total_envs = env, total_envs or len(seeds)
        self._within_a_run = bool(total_envs)
        self._numbers = range(envs_before, envs_before + len(seeds))
        self._matches: list[_Match] = []
        self.rival: str | None = None
        """The opponent whose games give the score."""
        self.watch: Callable[[TensorDict], None] | None = None
        """If set, it is shown every rollout."""
        self._games: list[BatchedEnv] = []
        """The matches' environments, without their opponents."""
        if only_score and isinstance(env, GameSettings):
            env = replace(env, other_rivals=[])
        for each in env.evaluations()[: 1 if only_score else None]:
            self._add_matches(each, seeds, settings, learner)
        cap = settings.max_episode_steps
        for made, *_ in self._matches:
            made.use_global_state(central=False)
            made.time_limit = min(made.time_limit or cap, cap)
        self.env_spec = self._matches[0].env.env_spec
        # Within a run, memory that updates have freed would look taken, so it is not checked.
        if not self._within_a_run:
            rollout = rollout_bytes(self.env_spec, len(seeds), _STEPS_BETWEEN_COUNTS)
            require_memory(Need(rollout, env_blame(env, "num_envs")))
        self._settings = settings
        self._shares_instance = len(self._matches) > 1 and kept_instance(env) is not None
        """Whether all the opponents are played in one instance of the simulator."""
        self.seeds = list(seeds)
        self._random = random.Random(seeds[0])

    def seed_each_episode(self) -> None:
        """Make an episode's randomness independent of how the ones before it were played."""
        for game in self._games:
            first = self.seeds[0] + game.num_envs
            game.episode_seeds = [count(first + i, game.num_envs) for i in range(game.num_envs)]

    @one_torch_thread()
    def play(
        self,
        policy: Policy,
        episodes: int,
        calls: Sequence[EnvCall] = (),
        place: Place = _BEGINNING,
    ) -> TensorDict:
        """The metrics of this evaluator's share of that many episodes; see `EpisodeStats.add`.

        There are fewer if a fixed list runs out. New `calls` are made on the environments first.
        """
        playing = self.playing(policy, episodes, calls, place)
        *_, played = (each for each in playing if each is not None)
        return played

    def playing(
        self, policy: Policy, episodes: int, calls: Sequence[EnvCall], place: Place
    ) -> Generator[TensorDict | None, None, None]:
        """As `play`, but it yields None every few steps on the way."""
        passed, owed = self._shares(episodes, place)
        metrics = TensorDict(batch_size=sum(owed))
        for env, opponent, deterministic in self._matches:
            if env.applied_calls.apply(env, calls) or self._shares_instance:
                env.restart_all()
            if not any(owed):
                continue
            with evaluation_mode(policy):
                played = yield from self._play(env, policy, deterministic, passed, owed)
            if opponent is not None:
                score = env.env_spec.score
                for name in {"return", score, FLAG + score, *OUTCOMES} & {*played.keys()}:
                    metrics.setdefault(f"{name}{VERSUS}{opponent}", played[name])
            if opponent in (None, "rival"):
                metrics.update(played.exclude(*OUTCOMES, *metrics.keys()))
        if any(owed):
            metrics["cut_short"] = (metrics["length"] >= self._settings.max_episode_steps).double()
        yield metrics

    def state_dict(self) -> dict[str, Any] | None:
        """The state between two evaluations, or None if the environments cannot save theirs."""
        envs = [match.env.state_dict() for match in self._matches]
        if any(state is None for state in envs):
            return None
        return {"seeds": self.seeds, "envs": envs, "random": self._random.getstate()}

    def load_state_dict(self, state: dict[str, Any], calls: Sequence[EnvCall] = ()) -> None:
        self._random.setstate(state["random"])
        for (env, *_), own in zip(self._matches, state["envs"], strict=True):
            env.applied_calls.apply(env, calls)
            env.load_state_dict(own)
            # The first reset after loading keeps the loaded episodes. It is used up here, so that
            # the next evaluation's reset begins new ones.
            env.reset()

    def close(self) -> None:
        for match in self._matches:
            match.env.close()

    def _add_matches(
        self, env: EnvSettings, seeds: Sequence[int], settings: EvalSettings, learner: torch.device
    ) -> None:
        """Add a match for each opponent. The first match gives the score."""
        self._games.append(game := make_env(env, seeds, learner))
        if self._within_a_run:
            game.split_list(purpose_of(seeds[0]))
        opponents = evaluation_opponents(env, game) if isinstance(env, GameSettings) else {}
        self.rival = self.rival or opponents.get("rival")
        made = [] if "rival" in opponents else [_Match(game, None, bool(settings.deterministic))]
        for label, name in opponents.items():
            greedy = bool(settings.deterministic)
            if settings.deterministic == "auto" and is_stored(name):
                # Without chance, two greedy policies would repeat one game from each side.
                greedy = game.distinct_episodes is not None
            unused = make_env(env, seeds) if made else game
            self._games += [unused] * (unused is not game)
            wrapped = OpponentWrapper(unused, [name], seeds[0], deterministic=greedy)
            made.append(_Match(wrapped, label, greedy))
        self._matches += made

    def _shares(self, episodes: int, place: Place) -> tuple[list[int], list[int]]:
        """How many episodes of a fixed list each environment passes over, and how many it plays.

        The shares are fixed beforehand, since the first episodes to end would be the short ones.
        """
        lists = [x for env, *_ in self._matches if (x := env.distinct_episodes) is not None]
        begin, end = 0, episodes
        if lists:
            begin = place.start + place.played
            end = max(begin, min(begin + episodes, place.start + min(lists)))
        passed, reached = (
            [len(range(number, stop, self._total_envs)) for number in self._numbers]
            for stop in (begin, end)
        )
        return passed, [last - first for first, last in zip(passed, reached, strict=True)]

    def _play(
        self,
        env: BatchedEnv,
        policy: Policy,
        deterministic: bool,
        passed: list[int],
        shares: list[int],
    ) -> Generator[None, None, TensorDict]:
        owed = list(shares)
        if env.num_envs != len(owed):
            # The simulator has a fixed number of environments.
            owed = [len(range(index, sum(shares), env.num_envs)) for index in range(env.num_envs)]
        seed = self._random.getrandbits(63)
        follow_learner(self._env_settings, env, _device_of(policy))
        actor = seated(policy, env, seed, deterministic)
        if env.distinct_episodes is None:
            env.rewind(self._total_envs)
        else:
            self._go_to(env, passed)
        collector = DirectCollector(env, actor, _STEPS_BETWEEN_COUNTS)
        stats = EpisodeStats(env.env_spec, env.info_stats)
        kept, origins = [], []
        while any(owed):
            steps = collector.rollout()
            require_finite(steps, env.env_spec.groups, self.seeds, "evaluation")
            if self.watch:
                self.watch(steps)
            sources, ended = stats.add(steps)
            wanted = []
            for index in sources.tolist():
                wanted.append(owed[index] > 0)
                owed[index] -= wanted[-1]
            if any(wanted):
                kept.append(ended[torch.tensor(wanted)])
                origins.append(sources[torch.tensor(wanted)])
            yield
        collector.shutdown(close_env=False)
        # In this order, an episode has the same place whoever has played it.
        played = join_episodes(kept)[torch.cat(origins).argsort(stable=True)]
        # Drop the info keys that only surplus episodes had.
        return played.exclude(
            *(k for k, x in played.items() if k.startswith(INFO) and x.isnan().all())
        )

    def _go_to(self, env: BatchedEnv, passed: list[int]) -> None:
        """Move each environment past that many episodes of its fixed list."""
        # All the environments are about to be restarted, so `rewind` must count them as begun.
        env.steps_taken.fill_(1)
        env.rewind(self._total_envs)
        env.restart_all()
        counts = torch.tensor(np.resize(passed, env.num_envs))
        for done in range(max(passed)):
            env.reset_envs(to_device(counts > done, env.tensor_device))


@contextmanager
def evaluation_mode(player: Any) -> Iterator[None]:
    """Put a policy in eval mode, and afterwards restore the mode of each of its modules."""
    modes = {}
    if isinstance(player, Policy):
        modes = {module: module.training for module in player.modules()}
        player.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _device_of(player: Any) -> torch.device:
    return player.device if isinstance(player, Policy) else CPU


def env_count(episodes: int, at_most: int) -> int:
    """The fewest environments that play the episodes in as few rounds as `at_most` would."""
    # Checked here, before the caller makes a list of seeds that may be too long.
    require_memory(Need(episodes * _BYTES_PER_EPISODE, {f"eval.episodes={episodes:,}": 1}))
    return math.ceil(episodes / math.ceil(episodes / at_most))


class WorkerEvaluator:
    """An `Evaluator` whose environments are shared out among workers, who also close them."""

    def __init__(
        self,
        workers: WorkerPool,
        env: EnvSettings,
        seeds: list[int],
        settings: EvalSettings,
        total_envs: int,
        envs_before: int,
    ) -> None:
        self._workers, count = workers, min(workers.count, len(seeds))
        # Each worker gets consecutive seeds, since some environments count up from their first.
        rows = [(int(x[0]), int(x[-1]) + 1) for x in np.array_split(range(len(seeds)), count)]
        self._arguments = {
            seeds[first]: Shipped(
                (env, seeds[first:end], settings, total_envs, envs_before + first)
            )
            for first, end in rows
        }
        self._plays = 0

    def play(
        self, policy: Policy, episodes: int, calls: Sequence[EnvCall], place: Place
    ) -> TensorDict:
        return join_episodes(self.begin(policy, episodes, calls, place, True).results())

    def begin(
        self, policy: Policy, episodes: int, calls: Sequence[EnvCall], place: Place, awaited: bool
    ) -> RunningJob:
        """Start to play with the policy's present weights. Each result is a worker's episodes."""
        self._plays += 1
        job = (self._plays, episodes, Shipped(calls), place)
        shares = [(*own, *job) for own in self._arguments.items()]
        return self._workers.begin(_play, policy, shares, awaited)


def _play(
    policy: Policy,
    kept: dict[str, Any],
    seed: int,
    arguments: Shipped,
    number: int,
    episodes: int,
    calls: Shipped,
    place: Place,
) -> Iterator[Any]:
    with own_streams(seed, number):
        if (key := f"evaluator {seed}") not in kept:
            kept[key] = Evaluator(*arguments.open())
        for played in kept[key].playing(policy, episodes, calls.open(), place):
            if played is None:
                yield None
    # Yield outside the `with`, since a worker never resumes a job that has given its result.
    yield played


TRAINED_ON: WeakKeyDictionary[Policy, EnvSettings] = WeakKeyDictionary()
"""The environment of each policy that this program has trained. These settings need no trust, and
keep the objects that a checkpoint cannot hold.
"""


def require_same_rivals(policy: Policy, env: EnvSettings, given: Collection[str]) -> None:
    """Refuse a stored opponent that is no longer the run's, unless its setting has been `given`."""
    digests = (policy.run_settings.get("env") or {}).get("rivals", {})
    for key, names in env.players().items() if isinstance(env, GameSettings) else ():
        for name in names if key not in given else ():
            if name in digests and digest_of(name) != digests[name]:
                raise SetupError(
                    f"The opponent {name} has changed since this run played it. Restore it, or "
                    f"set {key} yourself, to this opponent as it is now or to another."
                )


class Measured(NamedTuple):
    metrics: dict[str, Any]
    episodes: TensorDict
    """The metrics of each episode."""
    score: str
    """The name of the metric that ranks players."""


def measure(player: Any, env: EnvSettings, seed: int, settings: EvalSettings) -> dict[str, Any]:
    """A player's results on episodes whose seeds training never used."""
    return measured(player, env, seed, settings).metrics


def measured(
    player: Any, env: EnvSettings, seed: int, settings: EvalSettings, paired: bool = False
) -> Measured:
    """As `measure`, with the episodes. If `paired`, each has a seed of its own."""
    return sharing_if_needed(env, lambda env: _measure(player, env, seed, settings, paired))


def _measure(
    player: Any, env: EnvSettings, seed: int, settings: EvalSettings, paired: bool
) -> Measured:
    seeds = env_seeds(seed, Purpose.TEST, 0, env_count(settings.episodes, env.num_envs))
    seed_global_streams(seeds[0])
    with closing(Evaluator(env, seeds, settings, learner=_device_of(player))) as evaluator:
        spec = evaluator.env_spec
        if isinstance(player, Policy) and (trained := player.env_spec.label) != spec.label:
            print(
                f"Note: it was trained on the {trained}, and this is the {spec.label}.",
                file=sys.stderr,
            )
        if paired:
            evaluator.seed_each_episode()
        episodes = evaluator.play(player, settings.episodes)
    if len(episodes) < settings.episodes:
        print(f"Note: there are only {len(episodes):,} episodes to play.", file=sys.stderr)
    metrics = summarize(episodes, spec.score)
    named = {
        **({"label": spec.label} if spec.label else {}),
        **({"rival": str(evaluator.rival)} if evaluator.rival else {}),
        "episodes": len(episodes),
        "return_mean": metrics.pop("return"),
        "return_sem": metrics.pop("return_sem"),
        **metrics,
    }
    return Measured(named, episodes, spec.score)


@contextmanager
def own_streams(*key: int) -> Iterator[None]:
    """Restore the global and shared random streams on exit. A `key` seeds them on entry."""
    before = GlobalStreams().state_dict()
    try:
        if key:
            seed_global_streams(int(np.random.SeedSequence(key).generate_state(1)[0]))
        with shared_generators_apart(*key):
            yield
    finally:
        GlobalStreams().load_state_dict(before)
