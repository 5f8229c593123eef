"""Watching a player briefly, for the random line of a run and the evidence of its diagnosis."""

import math
import time
from collections.abc import Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box
from tensordict import TensorDict
from torch import Tensor

from voltrl.collectors.monitor import join_episodes, steps_of
from voltrl.envs import spaces
from voltrl.envs.curriculum import EnvCall
from voltrl.envs.env_spec import EnvSpec
from voltrl.envs.seeds import Purpose, env_seeds
from voltrl.evaluation.episodes import Evaluator, Place, own_streams
from voltrl.evaluation.metrics import score_and_error, scores_of, without_nan
from voltrl.evaluation.survey import Survey
from voltrl.settings import EnvSettings, EvalSettings
from voltrl.utils.devices import on_host
from voltrl.utils.machine import one_torch_thread

_FEWEST_EPISODES, _MOST_EPISODES = 4, 200
# A simulator of a fixed size may have thousands of environments.
_MOST_WATCHED = 32
# A reward is large if it is this share of the furthest one's distance from the median.
_LARGE = 0.25
# In longer vectors, entries that never change are usual.
_SMALL_VECTOR = 16
# An action is at a bound within this share of the range, since a squashed one never gets there.
_NEAR = 0.01


class Effort(NamedTuple):
    """How much a survey may cost. It plays a few episodes, and then more if they are cheap."""

    steps: int
    most_steps: int
    """The steps after which even the first few episodes are given up."""
    seconds: float
    most_seconds: float


def survey(
    player: Any,
    env: EnvSettings,
    seed: int,
    settings: EvalSettings,
    learner: torch.device,
    calls: Sequence[EnvCall],
    effort: Effort,
    gamma: float | None,
) -> Survey:
    """Watch the player in the environment and against the rival that give the run's score."""
    few = min(_FEWEST_EPISODES, settings.episodes)
    envs = min(env.num_envs, max(few, env.num_envs // 16))
    # These count down, since evaluations count up.
    seeds = env_seeds(seed, Purpose.VALIDATION, -envs, envs)
    with (
        own_streams(seeds[0]),
        one_torch_thread(),
        closing(Evaluator(env, seeds, settings, envs, 0, learner, only_score=True)) as games,
    ):
        watcher = _Watcher(games.env_spec)
        games.watch, began = watcher.add, time.monotonic()

        def play(episodes: int, place: Place, calls: Sequence[EnvCall]) -> TensorDict:
            watcher.begin_anew()
            with closing(games.playing(player, episodes, calls, place)) as playing:
                for played in playing:
                    if played is not None:
                        return played
                    is_late = time.monotonic() - began > effort.most_seconds
                    if is_late or watcher.steps > effort.most_steps:
                        break
            return TensorDict(batch_size=0)

        played = play(max(envs, few), Place(), calls)
        if count := len(played):
            by_steps = effort.steps / played["length"].mean().item()
            by_time = count * effort.seconds / (time.monotonic() - began + 1e-9)
            if (more := int(min(by_steps, by_time, _MOST_EPISODES) - count) // envs * envs) > 0:
                played = join_episodes([played, play(more, Place(0, count), ())])
    return Survey(**without_nan(_of_episodes(played, games) | watcher.seen(gamma, games.rival)))


def _of_episodes(played: TensorDict, games: Evaluator) -> dict[str, Any]:
    name, count = games.env_spec.score, len(played)
    if not count:
        return {"score_name": name}
    score, error = score_and_error(played, name)
    return {
        "score_name": name,
        "episodes": count,
        "score": score,
        "score_std": error * math.sqrt(count),
        "best_score": float(best := np.fmax.reduce(scores := scores_of(played, name))),
        "best_share": float(np.isclose(scores, best, rtol=1e-6, atol=0).mean()),
        "length": played["length"].mean().item(),
    }


class _Stretch(NamedTuple):
    """The first agent's part in one episode, which may be unfinished."""

    reward: np.ndarray
    decisions: np.ndarray
    """How many decisions it had made by each step."""
    is_whole: bool
    terminated: bool
    sides: np.ndarray
    """[2]: what each side of a game has earned."""


class _Watcher:
    """Keeps little of each rollout, since observations may be images."""

    def __init__(self, spec: EnvSpec) -> None:
        self._spec, self.steps = spec, 0
        self._name, self._group = next(iter(spec.groups.items()))
        self._rounds: list[list[Tensor]] = []
        """For each rollout, [6, envs, steps]: reward, acted, done, terminated, and the mean
        reward of each side of a game.
        """
        self._rewards: list[float] = []
        self._at_bounds: list[Tensor] = []
        self._options: list[Tensor] = []
        self._vectors: dict[str, list[Tensor]] = {}
        self._followed = self._changed = 0

    def begin_anew(self) -> None:
        self._rounds.append([])

    def add(self, rollout: TensorDict) -> None:
        rollout = on_host(rollout[:_MOST_WATCHED])
        self.steps += int(steps_of(rollout).sum())
        own, after = rollout[self._name], rollout["next", self._name]
        active = own.get("active_mask", torch.ones(own.shape, dtype=torch.bool))
        ends = (rollout["next", "done"], rollout["next", "terminated"])
        rewards = torch.cat([rollout["next", x, "reward"] for x in self._spec.groups], -1)
        self._rewards += [rewards.min().item(), rewards.max().item()]
        shares = torch.zeros(rewards.shape[-1], 2)
        if all(group.sides for group in self._spec.groups.values()):
            shares = torch.eye(2)[[x for group in self._spec.groups.values() for x in group.sides]]
        sides = (rewards @ (shares / shares.sum(0).clamp(min=1))).unbind(-1)
        first = (after["reward"][..., 0], active[..., 0])
        self._rounds[-1].append(torch.stack([*first, *ends, *sides]))
        self._add_actions(own[active])
        going_on = active & ~ends[0][..., None]
        self._followed += int(going_on.sum())
        for path, space in self._spec.actor_arrays(self._group):
            is_own = path[0] == "observation"
            now, then = (own, after) if is_own else (rollout, rollout["next"])
            now, then = spaces.pick(now, path), spaces.pick(then, path)
            rows = going_on if is_own else going_on.any(-1)
            self._changed = self._changed or not torch.equal(now[rows], then[rows])
            if is_own and _is_small_vector(space):
                self._vectors.setdefault(".".join(path), []).extend([now[active], then[going_on]])

    def seen(self, gamma: float | None, rival: str | None) -> dict[str, Any]:
        stretches = self._stretches()
        returns = [
            float(x.reward @ (gamma or 1) ** np.maximum(x.decisions - 1, 0))
            for x in stretches
            if x.is_whole and gamma is not None
        ]
        return {
            "steps": self.steps,
            "gamma": gamma,
            "discounted": float(np.mean(returns)) if returns else None,
            "discounted_std": float(np.std(returns)) if returns else None,
            "least_reward": min(self._rewards, default=None),
            "most_reward": max(self._rewards, default=None),
            "delay": _delay(stretches),
            "at_bounds": _mean(self._at_bounds),
            "even_entropy": _mean(self._options),
            "action_numbers": spaces.continuous_size(self._group.action),
            "is_frozen": bool(self._followed and not self._changed),
            "constants": self._constants(),
            "has_rival": rival is not None,
            "is_opposed": rival is None and _are_opposed(stretches),
        }

    def _add_actions(self, decisions: TensorDict) -> None:
        for path, space in spaces.leaves(self._group.action, ("action",)):
            if not spaces.choice_counts(space):
                action = spaces.pick(decisions, path).numpy()
                width = space.high.astype(float) / 2 - space.low.astype(float) / 2
                room = np.minimum(action - space.low, space.high - action)
                is_near = np.isfinite(width) & (room <= 2 * _NEAR * width)
                self._at_bounds.append(torch.from_numpy(is_near[..., width > 0]))
        if counts := spaces.choice_counts(self._group.action):
            mask = decisions.get("action_mask", torch.ones(1, sum(counts)))
            allowed = torch.stack([each.sum(-1) for each in mask.split(counts, -1)], -1)
            self._options.append(allowed.clamp(min=1).log().sum(-1))

    def _constants(self) -> dict[str, float]:
        found: dict[str, float] = {}
        for name, parts in self._vectors.items():
            # Flags and one-hot codes of rare states may well stay 0.
            if len(rows := torch.cat(parts)) and not ((rows == 0) | (rows == 1)).all():
                constant = (rows == rows[0]).all(0).nonzero()[:, 0].tolist()
                found |= {f"{name}[{entry}]": rows[0, entry].item() for entry in constant}
        return found

    def _stretches(self) -> list[_Stretch]:
        found = []
        for rollouts in filter(None, self._rounds):
            for steps in torch.cat(rollouts, 2).double().transpose(0, 1).numpy():
                for part in np.split(steps, np.flatnonzero(steps[2, :-1]) + 1, 1):
                    ends = bool(part[2, -1]), bool(part[3, -1])
                    found.append(_Stretch(part[0], part[1].cumsum(), *ends, part[4:].sum(1)))
        return [each for each in found if each.decisions[-1]]


def _is_small_vector(space: Any) -> bool:
    is_vector = type(space) is Box and space.dtype.kind == "f" and len(space.shape) == 1
    return is_vector and space.shape[0] <= _SMALL_VECTOR


def _mean(parts: list[Tensor]) -> float | None:
    return torch.cat([x.flatten() for x in parts]).double().mean().item() if parts else None


def _are_opposed(stretches: list[_Stretch]) -> bool:
    """Whether the two sides' returns nearly cancel, or nearly always add up to one number."""
    sides = np.reshape([each.sides for each in stretches], (-1, 2))
    whole = sides[[each.is_whole for each in stretches]]
    # Among a few episodes, unrelated returns could well seem to add up to one number.
    tried = [sides, whole - whole.mean(0)] if len(whole) >= 12 else [sides]
    return any(np.linalg.norm(x.sum(1)) < 0.3 * np.linalg.norm(np.diff(x)) for x in tried)


def _delay(stretches: list[_Stretch]) -> float | None:
    if not stretches:
        return None
    rewards = np.concatenate([each.reward for each in stretches])
    usual = np.median(rewards)
    if not (distances := np.abs(rewards - usual)).any():
        # Where every step pays alike, a return depends only on when its episode ends.
        lengths = [x.decisions[-1] for x in stretches if x.terminated and usual]
        return float(np.median(lengths)) if lengths else None
    distances, least = distances / distances.max(), _LARGE * distances.max()
    if np.square(distances[distances >= _LARGE]).sum() < np.square(distances).sum() / 2:
        # The small rewards of every step matter more.
        return 1.0
    gaps = [np.diff(x.decisions[np.abs(x.reward - usual) >= least], prepend=0) for x in stretches]
    return float(np.median(np.concatenate(gaps)))
