"""Playing several players on the same episodes of one environment."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

from voltrl.envs.making import sharing_if_needed
from voltrl.evaluation.differences import paired_difference
from voltrl.evaluation.episodes import measured
from voltrl.evaluation.metrics import scores_of, without_nan
from voltrl.evaluation.players import RANDOM
from voltrl.evaluation.surveying import Effort, survey
from voltrl.policies.policy import Policy
from voltrl.runs.playing import Play
from voltrl.settings import EnvSettings, GameSettings, SetupError
from voltrl.utils.devices import CPU
from voltrl.utils.objects import as_plain
from voltrl.utils.printing import aligned, printable, wrapped

_NO_DIFFERENCE = {"num_envs", "device", "single_instance", "render", "pool_size", "pool_every"}
# A policy that was trained under another value of these would misread what it sees, or act wrongly.
_OF_THE_POLICY = {"wrappers", "action_repeat"}


def compare(plays: Mapping[str, Play]) -> dict[str, dict[str, Any]]:
    """Each player's results, in the environment and on the seed of the first policy among them."""
    host = host_of(plays)
    env, seed = plays[host].env.for_eval(), plays[host].seed
    _require_a_rival(env, plays[host])
    # All play within one loan, since some simulators cannot be made again after they are closed.
    found = sharing_if_needed(
        env,
        lambda env: [
            measured(play.player, env, seed, play.settings, paired=True) for play in plays.values()
        ],
    )
    results, first = {}, found[0]
    for name, own in zip(plays, found, strict=True):
        scores = (scores_of(each.episodes, own.score) for each in (own, first))
        # A score may weigh its episodes, so the means are not taken from the pairs.
        gap = paired_difference(*scores)._replace(
            mean=own.metrics["score"] - first.metrics["score"]
        )
        versus = {"difference": gap.mean, "difference_sem": 0.0 if own is first else gap.sem}
        results[name] = without_nan(own.metrics | versus | {"verdict": gap.verdict})
    return results


def _require_a_rival(env: EnvSettings, host: Play) -> None:
    if isinstance(env, GameSettings) and env.rival in (None, "auto"):
        place, effort = (host.seed, host.settings, CPU, ()), Effort(1000, 5000, 5, 10)
        if sharing_if_needed(env, lambda x: survey(RANDOM, x, *place, effort, None)).is_opposed:
            raise SetupError(
                "In this game each player would only meet itself. Give them a common opponent, as "
                "in env.rival=random, or let them meet with voltrl tournament."
            )


def host_of(plays: Mapping[str, Play]) -> str:
    """The player in whose environment all will play. Say how another's own differs from it."""
    if len(plays) < 2:
        raise SetupError("It takes at least two players. Add another, such as random.")
    policies = [name for name, play in plays.items() if isinstance(play.player, Policy)]
    host, *others = policies or [next(iter(plays))]
    for name in others:
        ours, theirs = (plays[each].env.for_eval() for each in (host, name))
        differing = _differing(ours, theirs)
        if unfit := sorted({*_OF_THE_POLICY, *ours.space_settings}.intersection(differing)):
            raise SetupError(
                f"{host} and {name} were trained with another env.{unfit[0]}, so one environment "
                "cannot suit both. Evaluate each by itself, or give that setting yourself."
            )
        if differing:
            keys = ", ".join(f"env.{each}" for each in differing)
            note = f"Note: {name} was trained with another {keys}. All play with that of {host}."
            print(printable(note), file=sys.stderr)
    return host


def _differing(one: EnvSettings, other: EnvSettings) -> list[str]:
    names = [each.name for each in fields(one) if each.name not in _NO_DIFFERENCE]
    values = ((name, (as_plain(getattr(x, name, None)) for x in (one, other))) for name in names)
    return [name for name, (ours, theirs) in values if ours != theirs]


def in_words(results: Mapping[str, Mapping[str, Any]]) -> str:
    """A table of what `compare` gave, and a sentence for each difference."""
    columns = ("score", "difference", "difference_sem")
    rows = [[name, *(each[x] for x in columns)] for name, each in results.items()]
    rows[0][2:] = None, None
    return "\n".join([aligned([["player", *columns], *rows]), *_verdicts(results)])


def _verdicts(results: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    (first, _), *others = results.items()
    for name, own in others:
        said = f"{name} is {own['verdict']} than {first}"
        if own["verdict"] == "within noise":
            said = f"The difference between {name} and {first} is within noise"
        yield wrapped(printable(f"{said}, over {own['episodes']:,} episodes on the same seeds."))
