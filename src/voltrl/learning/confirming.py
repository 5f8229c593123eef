"""Whether an evaluation that reached `stop_at_score` has been more than lucky."""

from collections.abc import Callable, Collection
from statistics import NormalDist

from tensordict import TensorDict

from voltrl.collectors.monitor import join_episodes
from voltrl.evaluation.metrics import score_and_error
from voltrl.settings import EvalSettings

_AUTO_EPISODES = 120
_FALSE_STOPS = 0.05
"""The chance of ever stopping on a policy below the target, at most, if means are about normal."""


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
        play: gives the episodes that follow so many new ones, or none if there are no more.
        settings: say how many to play.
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
