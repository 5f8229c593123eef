"""Hindsight replay (arXiv:1707.01495): learning from goals that were reached by accident.

- A target stops where the new goal is reached, and bootstraps past a step that ended only because
  the old one was. A crash still ends the episode.
- `compute_terminated` says whether a goal ends an episode. Without it, reaching a goal does so if
  every real step with the highest reward so far has ended its episode.
- Both functions are given an empty `info`, and are much faster if they also take batches.
- Steps after which the achieved goal never moves, as when a robot misses its object, are kept to
  two fifths of a batch where others can be found. Priorities turn this off.
- The default discount is 1 - 2.5 / T for first episodes of length T, kept between 0.95 and 0.99,
  since at 0.99 the many unreached goals swamp the others.
- No step is valued above what the best reward so far could add up to, and the lower of two critics
  is taken.
"""

import logging
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad

from voltrl.collectors.trajectories import Trajectories
from voltrl.envs.env_spec import ACHIEVED, DESIRED
from voltrl.replay.storage import DECISION, OUTCOME, TransitionStorage
from voltrl.replay.windows import overwrite
from voltrl.settings import SetupError
from voltrl.utils.devices import to_device

# A new goal was reached within so many decisions. Each of them costs a pass over the batch.
_HORIZON = 1000
# The share of a batch that may be idle, and the items that are tried for each one too many.
_MOST_IDLE, _OFFERS = 0.4, 12
_log = logging.getLogger(__name__)

GoalFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From rows of achieved and of desired goals to one number for each."""


class GoalRules(NamedTuple):
    reward: GoalFunction
    terminated: GoalFunction | None
    """None if the environment does not say whether reaching the goal ends an episode."""


class Hindsight:
    """Gives a `share` of the windows a goal that their episode reached from their first step on.

    Every reward in such a window is computed anew, and so is its end: it stops where the new goal
    is reached, and goes on from a step that ended only because the old one was.
    """

    def __init__(self, rules: GoalRules, share: float, is_optional: bool = False) -> None:
        """If it `is_optional`, rewards that contradict the rules turn it off, and are no error."""
        self._rules, self._share, self._is_optional = rules, share, is_optional
        self._best = {"ending": -math.inf, "going on": -math.inf}
        """The best reward so far of a step that terminated, and of one that did not."""
        self._best_relabelled = -math.inf

    def observe(self, reward: np.ndarray, terminated: np.ndarray) -> None:
        """Note real steps, which show whether a reward of some size always ends the episode."""
        for kind, flags in {"ending": terminated, "going on": ~terminated}.items():
            self._best[kind] = float(reward[flags].max(initial=self._best[kind]))

    @property
    def best_reward(self) -> float:
        """The most that a step has earned, for its real goal or for another."""
        return max(*self._best.values(), self._best_relabelled)

    def with_progress(
        self, storage: TransitionStorage, index: np.ndarray, draw: Callable[[int], np.ndarray]
    ) -> np.ndarray:
        """These items, with some of the idle ones exchanged for others that `draw` offers.

        An item is idle if its episode ends at a goal that it already meets, as when a robot never
        touches its object. Early on nearly all are, and they teach only to keep still.
        """
        idle = np.flatnonzero(self._is_idle(storage, index))
        if not self._share or (excess := len(idle) - math.ceil(_MOST_IDLE * len(index))) <= 0:
            return index
        offered = draw(_OFFERS * excess)
        better, index = offered[~self._is_idle(storage, offered)][:excess], index.copy()
        # Evenly spread, since the items may be several batches end to end.
        index[idle[np.linspace(0, len(idle) - 1, len(better)).astype(int)]] = better
        return index

    def windows(
        self, storage: TransitionStorage, index: np.ndarray, length: int, generator: torch.Generator
    ) -> tuple[Trajectories, np.ndarray]:
        """The windows [items, length + 1] from these items on, and their rows in the ring."""
        path, valid = storage.follow(index, length)
        steps = storage.ring.get(path.ravel(), (*DECISION, *OUTCOME))
        reward, ended, truncated = (
            np.where(valid, x, np.zeros((), x.dtype))
            for x in (steps[key].numpy().reshape(path.shape)[:, :-1] for key in OUTCOME[:3])
        )
        luck, shares = torch.rand(2, len(index), generator=generator, dtype=torch.float64).numpy()
        if len(chosen := np.flatnonzero(luck < self._share)):
            places = chosen[:, None] * path.shape[1] + np.arange(path.shape[1])
            # After a termination, a path repeats its last decision in place of what that led to.
            past = np.pad(ended[chosen].cumsum(1) > 0, ((0, 0), (1, 0)))
            if past.any():
                rows = torch.from_numpy(places[past])
                overwrite(steps, rows, _outcomes(storage, path[chosen][past]))
                if "action_mask" in steps:
                    steps["action_mask"][rows] = True
            later = storage.later_item(index[chosen], shares[chosen], _HORIZON)
            goals = _reached(storage, later).repeat_interleave(path.shape[1], 0)
            seen = steps.select(ACHIEVED, DESIRED).cpu().numpy()["observation"]
            achieved = seen[ACHIEVED[1]][places[:, 1:].ravel()]
            old = seen[DESIRED[1]][places[:, :-1].ravel()]
            new = goals.cpu().numpy().reshape(*places.shape, *old.shape[1:])[:, :-1]
            before, after, was_reached, is_reached = (
                x.reshape(len(chosen), length)
                for x in self._judged(achieved, old, new.reshape(old.shape))
            )
            real, counted = reward[chosen].ravel(), valid[chosen].ravel()
            if not self._agrees(achieved[counted], before.ravel()[counted], real[counted]):
                return self.windows(storage, index, length, generator)
            self._best_relabelled = float(after.max(initial=self._best_relabelled))
            # A step that ended for another reason, such as a crash, still ends.
            ends = valid[chosen] & (is_reached | ended[chosen] & ~was_reached)
            lifted = ended[chosen] & ~ends
            valid[chosen] &= ends.cumsum(1) - ends == 0
            # The difference keeps any part of the reward that no goal affects.
            reward[chosen] = np.where(valid[chosen], reward[chosen] + (after - before), 0)
            ended[chosen] = ends & valid[chosen]
            truncated[chosen] = (truncated[chosen] | lifted) & valid[chosen] & ~ends
            steps[DESIRED][to_device(torch.from_numpy(places.ravel()), goals.device)] = goals
        outcome = dict(zip(OUTCOME, (reward, ended, truncated, valid), strict=True))
        steps = steps.view(path.shape)
        steps.update({key: pad(torch.from_numpy(x), (0, 1)) for key, x in outcome.items()})
        return Trajectories(steps), path

    def state_dict(self) -> dict[str, float]:
        return self._best | {"share": self._share, "relabelled": self._best_relabelled}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self._best_relabelled = max(self._best_relabelled, state.get("relabelled", -math.inf))
        self._share = min(self._share, state.get("share", 1))
        self._best = {kind: max(x, state.get(kind, x)) for kind, x in self._best.items()}

    def _is_idle(self, storage: TransitionStorage, index: np.ndarray) -> np.ndarray:
        last = storage.later_item(index, np.full(len(index), 1 - 1 / _HORIZON / 2), _HORIZON)
        now = storage.ring.get(storage.rows_of(index), ACHIEVED[:1])[ACHIEVED].cpu().numpy()
        end = _reached(storage, last).cpu().numpy()
        return self._rules.reward(now, end) >= self._rules.reward(end, end)

    def _agrees(self, achieved: np.ndarray, computed: np.ndarray, real: np.ndarray) -> bool:
        """Whether real successes earn what the rule says. Random steps could not show that."""
        if not len(rows := np.flatnonzero(~np.isclose(real, computed, rtol=1e-3, atol=1e-5))):
            return True
        at_the_goal = self._rules.reward(achieved[rows], achieved[rows]).astype(np.float32)
        # A crash may come at the goal, but its penalty is not the best that any step has earned.
        wrong = (computed[rows] >= at_the_goal) & (real[rows] >= max(self._best.values()))
        for row in rows[wrong][:1]:
            reason = f"compute_reward gives {computed[row]:.4g} for a success"
            reason += f" that earned {real[row]:.4g}"
            if not self._is_optional:
                raise SetupError(f"{reason}. Give one that agrees, as replay.compute_reward.")
            _log.warning("Hindsight is off from now on, since %s.", reason)
            self._share = 0
        return bool(self._share)

    def _judged(self, achieved: np.ndarray, old: np.ndarray, new: np.ndarray) -> list[np.ndarray]:
        """What each step earns under the old goal and the new, and whether each of them ends it."""
        rewards = [self._rules.reward(achieved, goal).astype(np.float32) for goal in (old, new)]
        if (terminated := self._rules.terminated) is not None:
            ends = [terminated(achieved, goal).astype(bool) for goal in (old, new)]
        else:
            # The goal is taken to end an episode once the best rewards have always done so.
            known = self._best["ending"] > self._best["going on"]
            ends = [known & (reward > self._best["going on"]) for reward in rewards]
        return [*rewards, *ends]


def _outcomes(storage: TransitionStorage, rows: np.ndarray) -> Any:
    """What these terminating rows led to. An environment may have given NaN there."""
    distinct, places = np.unique(rows, return_inverse=True)
    return storage.terminal_obs(distinct).apply(torch.nan_to_num)[torch.from_numpy(places)]


def _reached(storage: TransitionStorage, index: np.ndarray) -> torch.Tensor:
    """The goal that each of these items achieved."""
    rows, after = storage.follow(index, 1)[0].T
    goals = storage.ring.get(after, ACHIEVED[:1])[ACHIEVED]
    if (ended := rows == after).any():
        goals[torch.from_numpy(ended)] = _outcomes(storage, rows[ended])[ACHIEVED]
    return goals
