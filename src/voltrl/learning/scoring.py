"""A run's score: summing up evaluations over ranks, and confirming one that would stop the run.

A short evaluation can reach `stop_at_score` by luck. So `eval.confirm_episodes` new episodes follow
it, and end early if their mean falls below the score. The run stops only if that mean passes the
score by two standard errors, and by more with each further attempt, so that many tries do not add
up to a lucky stop. The final score comes from episodes that took no part in the decision: half of
`eval.confirm_episodes`, and at least `eval.episodes`.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from statistics import NormalDist

from tensordict import TensorDict

from voltrl.collectors.monitor import join_episodes
from voltrl.data.env import EnvDataModule
from voltrl.data.progress import Progress
from voltrl.evaluation.episodes import Place
from voltrl.evaluation.metrics import score_and_error, summarize
from voltrl.objectives.ranks import gather
from voltrl.settings import EvalSettings

_AUTO_EPISODES = 120
_FALSE_STOPS = 0.05
"""The highest chance that a run ever stops on a policy below the target, for normal means."""


@dataclass
class Scorer:
    """Turns evaluation episodes into metrics. Every rank must make the same calls."""

    data: EnvDataModule
    progress: Progress
    stop_at_score: float | None

    def summary(self, episodes: TensorDict) -> dict[str, float]:
        """The metrics of these episodes and the other ranks' together."""
        return self._summarize(_of_all_ranks(episodes))

    def in_training(self, episodes: TensorDict, is_last: bool) -> dict[str, float]:
        """The metrics of one of training's evaluations. This also sets `confirmed_score`."""
        played, progress = _of_all_ranks(episodes), self.progress
        metrics, progress.confirmed_score = self._summarize(played), None
        if self.stop_at_score is None:
            return metrics
        if metrics["score"] >= self.stop_at_score:
            progress.confirmed_score = self._confirm(self.stop_at_score, len(played))
        # Episodes that have decided whether to stop are biased by that decision.
        return self.afresh() if progress.confirmed_score is not None or is_last else metrics

    def afresh(self) -> dict[str, float]:
        """The metrics of new episodes, which take part in no decision."""
        settings = self.data.evaluation
        confirming = 0 if self.stop_at_score is None else confirming_episodes(settings)
        count = max(confirming // 2, settings.episodes)
        return self.summary(self.data.evaluate_afresh(count, Place(settings.episodes + confirming)))

    def _summarize(self, played: TensorDict) -> dict[str, float]:
        return summarize(played, self.data.env_spec.score, self.progress.flags)

    def _confirm(self, target: float, after: int) -> float | None:
        def play(played: int) -> TensorDict:
            return _of_all_ranks(self.data.evaluate_further(Place(after, played)))

        progress, score = self.progress, self.data.env_spec.score
        progress.confirmations += 1
        return confirmed_score(
            play, self.data.evaluation, target, progress.confirmations, score, progress.flags
        )


def _of_all_ranks(episodes: TensorDict) -> TensorDict:
    return join_episodes(gather(episodes.cpu()))


def confirming_episodes(settings: EvalSettings) -> int:
    if settings.confirm_episodes == "auto":
        return max(_AUTO_EPISODES, settings.episodes)
    return settings.confirm_episodes


def confirmed_score(
    play: Callable[[int], TensorDict],
    settings: EvalSettings,
    target: float,
    attempt: int,
    score: str,
    flags: Collection[str],
) -> float | None:
    """The score that new episodes vouch for, or None if that is below the target.

    Args:
        play: given how many new episodes have been played, plays some more, if any are left.
        settings: say how many episodes to play.
        target: the score that stops the run.
        attempt: 1 for a run's first confirmation, and so on.
        score, flags: as `summarize` takes them.
    """
    played, mean, error = TensorDict(batch_size=0), target, 0.0
    while len(played) < confirming_episodes(settings) and len(more := play(len(played))):
        played = join_episodes([played, more])
        mean, error = score_and_error(played, score, flags)
        if not mean >= target:
            return None
    # These chances add up to `_FALSE_STOPS`, however many attempts a run makes.
    mean += NormalDist().inv_cdf(_FALSE_STOPS / (attempt * (attempt + 1))) * error
    return mean if mean >= target else None
