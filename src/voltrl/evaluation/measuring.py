"""A trained policy's results on episodes whose seeds training never used."""

import sys
from collections.abc import Collection
from contextlib import closing
from typing import Any
from weakref import WeakKeyDictionary

from voltrl.envs.making import sharing_if_needed
from voltrl.envs.seeds import Purpose, env_seeds, seed_global_streams
from voltrl.evaluation.episodes import Evaluator, env_count
from voltrl.evaluation.metrics import summarize
from voltrl.policies.policy import Policy
from voltrl.settings import EnvSettings, EvalSettings, GameSettings, SetupError
from voltrl.settings.games import digest_of

TRAINED_ON: WeakKeyDictionary[Policy, EnvSettings] = WeakKeyDictionary()
"""For each policy that this program has trained. Its own settings need no trust, and keep the
objects that a checkpoint cannot hold.
"""


def require_same_rivals(policy: Policy, env: EnvSettings, given: Collection[str]) -> None:
    """Refuse a stored opponent that is no longer the run's, unless its setting has been `given`."""
    digests = policy.run_settings.get("env", {}).get("rivals", {})
    for key, names in env.players().items() if isinstance(env, GameSettings) else ():
        for name in names if key not in given else ():
            if name in digests and digest_of(name) != digests[name]:
                raise SetupError(
                    f"The opponent {name} has changed since this run played it. Restore it, or "
                    f"set {key} yourself, to this opponent as it is now or to another."
                )


def measure(policy: Policy, env: EnvSettings, seed: int, settings: EvalSettings) -> dict[str, Any]:
    return sharing_if_needed(env, lambda env: _measure(policy, env, seed, settings))


def _measure(policy: Policy, env: EnvSettings, seed: int, settings: EvalSettings) -> dict[str, Any]:
    seeds = env_seeds(seed, Purpose.TEST, 0, env_count(settings.episodes, env.num_envs))
    seed_global_streams(seeds[0])
    with closing(Evaluator(env, seeds, settings, learner=policy.device)) as evaluator:
        policy.env_spec.require_compatible(spec := evaluator.env_spec)
        if (trained := policy.env_spec.label) != spec.label:
            print(
                f"Note: it was trained on the {trained}, and this is the {spec.label}.",
                file=sys.stderr,
            )
        episodes = evaluator.play(policy, settings.episodes)
    if len(episodes) < settings.episodes:
        print(f"Note: there are only {len(episodes):,} episodes to play.", file=sys.stderr)
    metrics = summarize(episodes, spec.score)
    return {
        **({"label": spec.label} if spec.label else {}),
        **({"rival": str(evaluator.rival)} if evaluator.rival else {}),
        "episodes": len(episodes),
        "return_mean": metrics.pop("return"),
        "return_sem": metrics.pop("return_sem"),
        **metrics,
    }
