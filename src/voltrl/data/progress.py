"""How far a run has come."""

import math
from dataclasses import dataclass, field
from typing import Any

from voltrl.envs.env_spec import FLAG, INFO
from voltrl.evaluation.metrics import flags_in, means

_RECENT_EPISODES = 32


@dataclass
class Progress:
    """Counts over all ranks, which all ranks agree on.

    The counts are kept here because Lightning counts optimiser steps, and logs only in float32.
    """

    env_steps: int = 0
    env_steps_before: int = 0
    """The steps before the latest rollout."""
    episodes: int = 0
    updates: int = 0
    """Batches of experience learned from. This is also the version of the weights."""
    eval_score: float | None = None
    eval_env_steps: int | None = None
    """The steps at which `eval_score` was measured."""
    confirmed_score: float | None = None
    """The score that new episodes vouched for, if the latest evaluation reached `stop_at_score`."""
    confirmations: int = 0
    """How many evaluations have reached `stop_at_score`."""
    recent: dict[str, list[float]] = field(default_factory=dict)
    """The metrics of the latest training episodes."""

    @property
    def evaluated(self) -> bool:
        return self.eval_env_steps == self.env_steps

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the counts in place, since the algorithm and its DataModule share this object."""
        vars(self).update(vars(Progress(**state)))

    def add(self, env_steps: int, episodes: dict[str, list[float]]) -> None:
        self.env_steps_before = self.env_steps
        self.env_steps += env_steps
        ended = len(episodes["return"])
        self.episodes += ended
        before = len(self.recent.get("return", ()))
        for name in sorted({*self.recent, *episodes}):
            new = episodes.get(name, [])
            if name.startswith(INFO) or not new:
                # A worker or a rank gives no column for a figure that none of its episodes had.
                new = new + [math.nan] * (ended - len(new))
            window = self.recent.get(name, [math.nan] * before) + new
            self.recent[name] = window[-max(ended, _RECENT_EPISODES) :]
        # A flag must stay a flag after the last episode that had it has left the window.
        for name in self.flags if ended else ():
            if any(map(math.isnan, self.recent.get(name, ()))):
                self.recent.setdefault(FLAG + name, [1.0])

    @property
    def flags(self) -> list[str]:
        """The figures of `info` that training has shown to be flags."""
        return flags_in(self.recent)

    def just_passed(self, interval: int | None) -> bool:
        """Whether the latest rollout took the steps to or past a multiple of the interval."""
        return bool(interval and self.env_steps // interval > self.env_steps_before // interval)

    def recent_means(self) -> dict[str, float]:
        return means({name: window for name, window in self.recent.items() if window})
