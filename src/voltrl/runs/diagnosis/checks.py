"""The checks of a run. Each is named for its finding, and gives its evidence and advice, or None.

They compare rewards only with other rewards, so that no finding depends on their units.
"""

import math
from typing import TypedDict

import numpy as np

from voltrl.runs.diagnosis.evidence import Evidence, Mean
from voltrl.utils.flat import typed

Found = tuple[str, str] | None
# The entropy of a Gaussian whose deviation is 2.5% of the way from the centre to a bound.
_NARROW_ENTROPY = -2.3
# The settings that decide how far an update moves the policy, and those that keep it exploring.
_OF_THE_STEP = ["algo.lr", "algo.lr_schedule", "algo.clip", "algo.epochs", "algo.max_grad_norm"]
_OF_THE_STEP += ["algo.normalize_advantages", "algo.min_relative_advantage_std", "algo.optimizer"]
_OF_EXPLORING = ["algo.entropy_weight", "algo.bounds_weight", "policy.initial_std"]
_OF_EXPLORING += ["algo.target_entropy", "algo.initial_temperature", "algo.temperature_lr"]
_OF_EXPLORING += ["algo.initial_epsilon", "algo.final_epsilon", "algo.epsilon_steps"]
_OF_THE_VALUES = ["algo.tau", "algo.double", "algo.target_every", "algo.pessimism", "algo.n_step"]
_OF_THE_VALUES += ["algo.normalize_rewards", "algo.reward_scale", "policy.normalize_values"]
_OF_THE_DATA = ["policy.normalize_vectors", "replay.capacity", "replay.warmup", "algo.reward_clip"]
_OF_THE_DATA += ["replay.updates_per_step"]


class Finding(TypedDict):
    kind: str
    evidence: str
    advice: str


def no_episode_ended(run: Evidence) -> Found:
    ended, cut = run.logged("episodes").values, run.logged("eval/cut_short").values
    if not len(ended) or ended[-1] or not len(cut) or cut[-1] < 1 or run.settings.get("dataset"):
        return None
    return (
        f"No episode ended in {run.steps:,} steps of training, and evaluation had to cut its own.",
        "Give the environment an ending, or set env.max_episode_steps=1000.",
    )


def no_reward(run: Evidence) -> Found:
    rewards = {x for each in run.surveys for x in (each.least_reward, each.most_reward)}
    returns = np.hstack([run.logged(name).values for name in ("train/return", "eval/return")])
    if run.random.score is not None and run.score_name == "return":
        returns = np.append(returns, run.random.score)
    if not len(returns) or np.ptp(returns) > 1e-6 * np.abs(returns).max() or len(rewards) > 1:
        return None
    # Without a survey, a return of 0 may be the sum of a win and a loss.
    if not rewards and (returns[0] or "env.opponents" in run.settings):
        return None
    what = f"Every step paid the same, and every episode {returns[0]:.4g},"
    return (
        f"{what if returns[0] else 'No reward was seen'} in {run.steps:,} steps, so there was "
        "nothing to learn from.",
        "Check that the environment's step returns its reward. If that is only rare, also pay for "
        "progress towards it, or start some episodes near it.",
    )


def constant_observation(run: Evidence) -> Found:
    steps = sum(each.steps for each in run.surveys)
    advice = "Check that the environment's step builds a new observation from its present state."
    if run.surveys and all(each.is_frozen for each in run.surveys) and not run.is_flawless:
        return f"The observation never changed within an episode, in {steps:,} steps.", advice
    both = run.random.constants.items() & run.final.constants.items()
    if not both or run.is_flawless or (steps < 500 and not run.is_no_better_than_random):
        return None
    entries = " and ".join(f"{name} was always {value:.4g}" for name, value in sorted(both)[:4])
    return f"In {steps:,} steps of random play and of the policy's, {entries}.", advice


def discount_too_short(run: Evidence) -> Found:
    gamma, stuck = run.gamma, run.is_no_better_than_random
    if gamma is None or not 0 <= gamma < 1 or (run.is_flawless and not stuck):
        return None
    if delays := [each.delay for each in run.surveys if each.delay]:
        # A policy that does well may have found a quicker way to the rewards.
        misses_some = stuck or run.is_outdone
        delay = max(delays) if misses_some else min(delays)
        if (weight := gamma ** (delay - 1)) < (0.1 if misses_some else 0.02):
            return (
                f"What decides the return comes about {delay:.0f} decisions after the first that "
                f"leads to it, and a discount of {gamma:g} weighs it by {weight:.1g}.",
                f"Set algo.gamma={_discount_for(delay)}, or hold actions with env.action_repeat.",
            )
    discounted = [
        Mean(x.discounted, (x.discounted_std or 0) / math.sqrt(x.episodes))
        for x in run.surveys
        if x.discounted is not None and x.episodes
    ]
    length = run.random.length or 1
    if not (stuck and len(discounted) == 2 and gamma**length < 0.3):
        return None
    if not discounted[1].is_above(discounted[0], 3):
        return None
    return (
        f"The policy beats random play under a discount of {gamma:g}, by "
        f"{discounted[1].value:.4g} to {discounted[0].value:.4g}, but not over whole episodes. It "
        "takes early rewards at the cost of later ones.",
        f"Set algo.gamma={_discount_for(length)}.",
    )


def values_diverged(run: Evidence) -> Found:
    advice = _undo(run, *_OF_THE_STEP, *_OF_THE_VALUES, *_OF_THE_DATA, "algo.gamma") or _slow(run)
    if run.summary.get("diverged"):
        return f"The weights or a loss became NaN or infinite after {run.steps:,} steps.", advice
    values, gamma = run.logged("learn/q").since(0.5), run.gamma or 1
    rewards = [abs(x or 0) for each in run.surveys for x in (each.least_reward, each.most_reward)]
    returns = np.abs([*run.logged("train/return").values, *run.logged("eval/return").values])
    horizon = 1 / (1 - gamma) if gamma < 1 else run.logged("train/length").values.max(initial=1)
    most = max(returns.max(initial=0), max(rewards, default=0) * horizon)
    largest = max(values, key=abs, default=0)
    # An extension's rewards are in the values too, but in no return.
    if any(rewards) and abs(largest) > 3 * most and not run.settings.get("algo.extensions"):
        return (
            f"The critic's mean value reached {largest:.4g}, and the rewards that were seen allow "
            f"no more than {most:.4g} either way.",
            advice,
        )
    explained = run.logged("learn/explained_variance").since(0.5)
    if len(explained) > 2 and _has_failed(run) and (usual := np.median(explained)) < -3:
        return f"The critic's errors vary {1 - usual:.3g} times as much as the returns.", advice
    return None


def entropy_collapsed(run: Evidence) -> Found:
    entropy, seen = run.logged("learn/entropy"), run.random
    if len(entropy.steps) < 3 or bool(seen.even_entropy) == bool(seen.action_numbers):
        return None
    least = 0.05 * (seen.even_entropy or 0) or _NARROW_ENTROPY * seen.action_numbers
    if np.median(late := entropy.since(0.5)) > least:
        return None
    # A policy that is sure of the right actions has no entropy either.
    undone = _undo(run, *_OF_EXPLORING, *_OF_THE_STEP)
    since = int(entropy.steps[(entropy.values <= least).argmax()])
    was_hasty = undone and since < run.steps / 3 and not run.is_flawless
    if not (_has_failed(run) or was_hasty or run.is_outdone):
        return None
    bonus = run.number("algo.entropy_weight")
    more = f" Also set algo.entropy_weight={max(0.02, 3 * bonus):.2g}." if bonus is not None else ""
    beside = f", where random play's is {seen.even_entropy:.2g}" if seen.even_entropy else ""
    return (
        f"The policy had stopped trying other actions by {since:,} steps. Its entropy stayed near "
        f"{np.median(late):.2g}{beside}.",
        undone or _slow(run) + more,
    )


def actions_saturated(run: Evidence) -> Found:
    if (share := run.final.at_bounds or 0) < 0.9 or (run.is_flawless and not _has_failed(run)):
        return None
    undone = _undo(run, *_OF_THE_STEP, *_OF_EXPLORING)
    return (
        f"{share:.0%} of the policy's actions are at a bound of the action space.",
        f"{undone} If the task needs larger actions, widen the space's bounds. If it needs finer "
        "ones, scale them so that the useful range fills the space.".lstrip(),
    )


def got_worse(run: Evidence) -> Found:
    if not (fall := run.fall):
        return None
    advice = _undo(run, *_OF_THE_STEP, *_OF_THE_VALUES, *_OF_THE_DATA, *_OF_EXPLORING) or _slow(run)
    worn = "Check that reset undoes all that an episode changes in the environment."
    if run.score and run.score.value > (fall.peak + fall.now) / 2:
        advice = (
            f"In new copies of the environment, the policy scores {run.score.value:.4g}. {worn}"
        )
    return (
        f"The {fall.name} was {fall.peak:.4g} at {fall.steps:,} steps, and is {fall.now:.4g} at "
        f"{run.steps:,}.",
        advice,
    )


def greedy_is_worse(run: Evidence) -> Found:
    late = run.trained_between(0.9, 1)
    if not (late and run.score and run.chance) or run.settings.get("eval.deterministic") is False:
        return None
    lost, gained = late.value - run.score.value, late.value - run.chance.value
    if run.fall or not (late.is_above(run.score, 4) and lost > 0.5 * gained > 0):
        return None
    return (
        f"Training's sampled actions score {late.value:.4g}, and evaluation's likeliest ones "
        f"{run.score.value:.4g}.",
        "Set eval.deterministic=false. If the observation hides something that matters, show it, "
        "or give the policy a memory with policy=gru.",
    )


def no_better_than_random(run: Evidence) -> Found:
    if not (run.is_no_better_than_random and run.score and run.chance) or no_reward(run):
        return None
    suspects = (*_OF_THE_STEP, *_OF_EXPLORING, *_OF_THE_VALUES, *_OF_THE_DATA, "algo.gamma")
    return (
        f"The policy scores {run.score.value:.4g} ± {run.score.error:.2g}, and random play "
        f"{run.chance.value:.4g} ± {run.chance.error:.2g}.",
        _undo(run, *suspects)
        or "Check that the actions reach the simulation, and that the observation shows what the "
        f"reward depends on. If so, train for longer, with {_longer(run)}.",
    )


def still_improving(run: Evidence) -> Found:
    stopped_by = run.summary.get("stopped_by")
    if stopped_by == "stop_at_score" or run.is_flawless or _has_failed(run) or not run.score:
        return None
    if run.final.episodes > 3 and (run.final.best_share or 0) >= 0.75 and run.final.score_std:
        # Most episodes get the most that there seems to be.
        return None
    start, before, now = (run.trained_between(*x) for x in [(0, 0.1), (0.6, 0.75), (0.9, 1)])
    if start and now and run.training.steps.max() < 0.8 * run.steps:
        # With so few episodes, training's mean lags. The policy's own score shows what came after.
        since = run.score.value - run.training.values[-1]
        if since < (run.score.value - start.value) / 5:
            return None
    scores = run.evaluations
    earlier = np.flatnonzero(scores.steps[:-1] <= 0.8 * run.steps)
    if len(earlier) and scores.steps[earlier[-1]] >= 0.4 * run.steps:
        # Training's score also rises when a policy only explores less.
        least = run.chance or scores.at(0)
        if run.score.value - scores.values[earlier].max() < (run.score.value - least.value) / 10:
            return None
        if not now:
            start, before, now = least, scores.at(earlier[-1]), run.score
    if not (start and before and now and now.is_above(before, 2.5) and now.is_above(start, 4)):
        return None
    if (share := (now.value - before.value) / (now.value - start.value)) < 0.2:
        return None
    return (
        f"The score rose from {before.value:.4g} to {now.value:.4g} in about the last quarter of "
        f"the run, which is {min(share, 1):.0%} of all its gain.",
        f"Train for longer, with {_longer(run)}.",
    )


CHECKS = (
    *(no_episode_ended, no_reward, constant_observation, discount_too_short, values_diverged),
    *(entropy_collapsed, actions_saturated, got_worse, greedy_is_worse, no_better_than_random),
    still_improving,
)


def _has_failed(run: Evidence) -> bool:
    return run.is_no_better_than_random or run.fall is not None


def _undo(run: Evidence, *keys: str) -> str:
    """The advice to take back the run's changes to these settings, if it has made any."""
    if not (usual := run.changed(*keys)):
        return ""
    return f"Go back to the default{'s' * (len(usual) > 1)} {typed(usual)}."


def _slow(run: Evidence) -> str:
    rate = run.number("algo.lr")
    return f"Take smaller steps, with algo.lr={rate / 3:.2g}." if rate else "Take smaller steps."


def _longer(run: Evidence) -> str:
    counts_updates = run.number("total_updates") and not run.number("total_steps")
    steps = run.logged("updates").values.max(initial=1) if counts_updates else run.steps
    return f"total_{'updates' if counts_updates else 'steps'}={3 * steps:.0f}"


def _discount_for(delay: float) -> str:
    """A round discount whose horizon is at least twice the delay."""
    scale = 10 ** math.floor(math.log10(rest := 1 / max(2 * delay, 100)))
    return f"{1 - max(x * scale for x in (1, 2, 5) if x * scale <= rest * 1.001):.10g}"
