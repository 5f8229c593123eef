"""What a run's folder says of how it learned, with the noise of each figure."""

import math
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from voltrl.evaluation.survey import Survey
from voltrl.runs.metric_reading import read_metric
from voltrl.runs.stored import read_run, surveys_in
from voltrl.utils.errors import SetupError
from voltrl.utils.flat import flatten

_WINDOW = 32
"""The fewest episodes that a logged training figure is the mean of, once there are so many."""


class Mean(NamedTuple):
    value: float
    error: float

    def is_above(self, other: "Mean", errors: float = 2) -> bool:
        """Whether it is higher by more than so many standard errors, and by more than rounding."""
        rounding = 1e-6 * max(abs(self.value), abs(other.value))
        noise = errors * math.hypot(self.error, other.error)
        return self.value - other.value > max(noise, rounding)


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray
    errors: np.ndarray

    def at(self, index: Any) -> Mean:
        return Mean(float(self.values[index]), float(self.errors[index]))

    def since(self, share: float) -> np.ndarray:
        """The values after that share of the steps."""
        return self.values[self.steps >= share * self.steps.max(initial=0)]


class Fall(NamedTuple):
    name: str
    peak: float
    steps: int
    now: float


_NO_CURVE = Curve(*np.zeros((3, 0)))


class Evidence:
    def __init__(self, folder: Path) -> None:
        record, self._folder = read_run(folder), folder
        if not (record.summary and record.config):
            raise SetupError(f"{folder} holds no run. Name a folder that has a summary.json.")
        self.summary, self.settings = record.summary, flatten(record.config)
        parts = (record.defaults.get(name) for name in ("plain", "tuned"))
        self._usual = {k: v for part in parts if isinstance(part, dict) for k, v in part.items()}
        if self.settings.get("replay_buffer"):
            # A buffer of the user's allows no other.
            self._usual["algo.n_step"] = 1
        surveys = surveys_in(record.summary, folder)
        self.random, self.final = (surveys.get(name, Survey()) for name in ("random", "final"))
        self.surveys = [each for each in (self.random, self.final) if each.steps]
        self._curves: dict[str, Curve] = {}
        self.steps = int(self.logged("env_steps").values.max(initial=0))

    def number(self, key: str) -> float | None:
        """A setting's value, if the run has that setting and it is a number."""
        return value if isinstance(value := self.settings.get(key), int | float) else None

    def changed(self, *keys: str) -> dict[str, Any]:
        """The defaults of those of these settings that the run has changed."""
        known = (key for key in keys if key in self._usual and key in self.settings)
        return {key: self._usual[key] for key in known if self._usual[key] != self.settings[key]}

    def logged(self, name: str) -> Curve:
        if name not in self._curves:
            finished = self.summary.get("status") == "finished"
            found = read_metric(self._folder / "metrics.csv", name, finished).values
            values = found["metric"]
            self._curves[name] = Curve(found["env_steps"], values, np.zeros_like(values))
        return self._curves[name]

    @cached_property
    def score_name(self) -> str:
        return self.surveys[0].score_name if self.surveys else "return"

    @cached_property
    def gamma(self) -> float | None:
        """The discount. If the run has chosen it, only the surveys say what it was."""
        given = self.number("algo.gamma")
        return self.random.gamma if given is None else given

    @cached_property
    def is_opposed(self) -> bool:
        """Whether the score is of the policy against itself, and so says nothing of its skill."""
        return any(each.is_opposed for each in self.surveys)

    @cached_property
    def spread(self) -> float:
        """The deviation of one episode's score."""
        if known := [each.score_std for each in self.surveys if each.score_std is not None]:
            return max(known)
        errors = self.logged("eval/return_sem").values
        return float(errors.max(initial=0)) * math.sqrt(self._evaluated_episodes)

    @cached_property
    def evaluations(self) -> Curve:
        scores = _NO_CURVE if self.is_opposed else self.logged("eval/score")
        own, errors = self.logged("eval/return_sem"), np.zeros_like(scores.values)
        if self.score_name == "return" and len(own.steps):
            errors = np.interp(scores.steps, own.steps, own.values)
        least = self.spread / math.sqrt(self._evaluated_episodes)
        return scores._replace(errors=np.maximum(errors, least))

    @cached_property
    def training(self) -> Curve:
        """The score of training's episodes. Each value stands where its middle episode ended."""
        scores, ended = self.logged(f"train/{self.score_name}"), self.logged("episodes")
        # Under a curriculum, or against opponents of its own, training plays another task.
        is_other_task = any(x.is_opposed or x.has_rival or x.has_curriculum for x in self.surveys)
        is_other_task |= "env.opponents" in self.settings and not self.surveys
        if is_other_task or not (len(scores.steps) and len(ended.steps)):
            return _NO_CURVE
        counts = np.interp(scores.steps, ended.steps, ended.values).clip(min=1)
        sizes = np.maximum(np.diff(counts, prepend=0), counts.clip(max=_WINDOW))
        middles = np.interp(counts - sizes / 2, [0, *ended.values], [0, *ended.steps])
        return Curve(middles, scores.values, self.spread / np.sqrt(sizes))

    def trained_between(self, begin: float, end: float) -> Mean | None:
        """The mean of `training` between two shares of the way to its last value."""
        curve = self.training
        last = curve.steps.max(initial=0)
        if not len(curve.steps):
            return None
        places, episodes = np.linspace(begin * last, end * last, 200), self.logged("episodes")
        values, errors = (np.interp(places, curve.steps, each) for each in curve[1:])
        ended = np.ptp(np.interp(places, episodes.steps, episodes.values))
        error = min(errors.min(), self.spread / math.sqrt(max(ended, 1)))
        return Mean(float(values.mean()), float(error))

    @cached_property
    def chance(self) -> Mean | None:
        """The score of random play."""
        return None if self.is_opposed else _mean_of(self.random)

    @cached_property
    def score(self) -> Mean | None:
        """The latest policy's score, over its last evaluation and its survey."""
        last = self.evaluations.at(-1) if len(self.evaluations.steps) else None
        if not (last and (surveyed := _mean_of(self.final))):
            return last
        counts = (self._evaluated_episodes, self.final.episodes)
        value = float(np.average([last.value, surveyed.value], weights=counts))
        return Mean(value, last.error * math.sqrt(counts[0] / sum(counts)))

    @cached_property
    def is_no_better_than_random(self) -> bool:
        if not (self.score and self.chance):
            return False
        early, late = self.trained_between(0, 0.1), self.trained_between(0.7, 1)
        if self.score.is_above(self.chance):
            # An untrained network's likeliest actions may happen to do a little better.
            is_slight = self.score.value - self.chance.value < (self.random.score_std or 0)
            has_many = self.logged("episodes").values.max(initial=0) >= 200
            is_flat = early and late and not (late.is_above(early) or late.is_above(self.chance))
            return bool(is_slight and has_many and is_flat)
        # A few episodes may be too noisy to show a gain that training's many episodes show.
        if early and late and late.is_above(early, 3) and late.value > self.chance.value:
            return late.is_above(self.score) and self.score.value <= self.chance.value
        return True

    @cached_property
    def is_outdone(self) -> bool:
        """Whether an episode of random play has scored far more than the policy's do."""
        if self.random.best_score is None or not self.score:
            return False
        own = Mean(self.score.value, self.final.score_std or self.score.error)
        return Mean(self.random.best_score, 0).is_above(own, 4)

    @cached_property
    def fall(self) -> Fall | None:
        """The highest score, if the run has since lost much of what it had gained."""
        if not self.score or any(each.has_curriculum for each in self.surveys):
            return None
        for name, curve in {"score": self.evaluations, "training score": self.training}.items():
            if len(curve.steps) < 2:
                continue
            # The highest of many values is partly luck.
            peak = curve.at(index := (curve.values - 3 * curve.errors).argmax())
            start = self.chance or curve.at(0)
            now = max(self.score, curve.at(-1)) if curve is self.evaluations else curve.at(-1)
            has_lost_much = peak.value - now.value > 0.4 * (peak.value - start.value)
            if peak.is_above(start, 4) and peak.is_above(now, 3) and has_lost_much:
                return Fall(name, peak.value, int(curve.steps[index]), now.value)
        return None

    @cached_property
    def is_flawless(self) -> bool:
        """Whether the policy's episodes all end on nearly one score, which nothing has passed."""
        if not self.score:
            return False
        errors = self.logged("eval/return_sem").values
        spread = self.final.score_std if self.final.episodes > 1 else errors[-1:].sum()
        gain = self.score.value - self.chance.value if self.chance else 0
        slack = max(gain / 100, 1e-6 * abs(self.score.value))
        seen = [*self.training.values, *self.evaluations.values, self.random.best_score]
        best = max(each for each in seen if each is not None)
        return bool((spread or 0) <= slack and best <= self.score.value + slack)

    @property
    def _evaluated_episodes(self) -> int:
        return int(max(self.number("eval.episodes") or 1, 1))


def _mean_of(survey: Survey) -> Mean | None:
    if survey.score is None or survey.episodes < 1:
        return None
    return Mean(survey.score, (survey.score_std or 0) / math.sqrt(survey.episodes))
