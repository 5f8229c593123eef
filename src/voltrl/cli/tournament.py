"""Rate the checkpoints of one run, or several runs, by games between all pairs of them."""

import argparse
import json
import math
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from voltrl.cli.stored_run import as_play, make_parser, runs_and_changes
from voltrl.evaluation import ratings
from voltrl.evaluation.episodes import measure
from voltrl.policies.stored import read_checkpoint
from voltrl.runs.matching import host_of
from voltrl.runs.playing import Play
from voltrl.settings import GameSettings, Range, SetupError
from voltrl.utils.players import PinnedPlayer
from voltrl.utils.printing import aligned, printable, wrapped

_MOST_CIRCLES = 3


def main(arguments: list[str]) -> None:
    parser = make_parser("tournament", __doc__, several=True)
    parser.add_argument("--games", type=int, default=100, help="of each pair (default: 100)")
    parser.add_argument("--most", type=int, default=8, help="checkpoints of one run (default: 8)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_intermixed_args(arguments)
    Range(at_least=2).require("--games", options.games)
    Range(at_least=2).require("--most", options.most)
    runs, changes = runs_and_changes(options)
    entrants = _checkpoints(runs[0], options.most) if len(runs) == 1 else {x: x for x in runs}

    with redirect_stdout(sys.stderr):
        games = options.games + options.games % 2
        plays = {name: as_play(options, run, changes, games) for name, run in entrants.items()}
        wins, draws = _play_all_pairs(plays, entrants, options)
    result = _result(list(entrants), wins, draws)
    print(json.dumps(result) if options.json else "\n".join(_lines(result, len(runs) == 1)))


def _checkpoints(run: str, most: int) -> dict[str, str]:
    """Up to `most` of a run's checkpoints, evenly spread from its first to its last."""
    folder = Path(run).expanduser() / "checkpoints"
    files = (x for kind in ("step-*", "best-*", "last") for x in folder.glob(f"{kind}.ckpt"))
    found = {read_checkpoint(x)["voltrl"]["progress"]["env_steps"]: str(x) for x in files}
    if len(steps := sorted(found)) < 2:
        raise SetupError(
            f"{run} has no checkpoints from two points of training. Name several runs, or train "
            "with checkpoint.numbered_every_steps."
        )
    places = np.linspace(0, len(steps) - 1, min(most, len(steps))).round().astype(int)
    return {f"{steps[place]:,} steps": found[steps[place]] for place in places}


def _play_all_pairs(
    plays: dict[str, Play], paths: dict[str, str], options: argparse.Namespace
) -> tuple[np.ndarray, np.ndarray]:
    """How often each player has beaten each other, and how often they have drawn."""
    host, names = plays[host_of(plays)], list(plays)
    if not isinstance(game := host.env.for_eval(), GameSettings):
        raise SetupError("A tournament needs a game of two sides. Use voltrl compare instead.")
    # Two greedy policies may repeat one game, which the run's own evaluations need not mind.
    sampling: Any = "auto" if options.sample is None else not options.sample
    settings = replace(host.settings, deterministic=sampling)
    # Each environment changes sides after each game, so it must play an even number of them.
    pairs_of_games = settings.episodes // 2
    envs = max(
        n for n in range(1, min(game.num_envs, pairs_of_games) + 1) if not pairs_of_games % n
    )
    wins, draws = np.zeros((2, len(names), len(names)), int)
    pairs = list(combinations(range(len(names)), 2))
    for number, (one, other) in enumerate(tqdm(pairs, unit=" pairs", disable=None)):
        rival = PinnedPlayer.of(paths[names[other]], plays[names[other]].player)
        env = replace(game, rival=rival, other_rivals=[], num_envs=envs)
        # Each pair gets other seeds, so that the pairs' results are independent.
        found = measure(plays[names[one]].player, env, host.seed + number, settings)
        won, lost = (
            round(found[f"{x}_rate_vs_rival"] * found["episodes"]) for x in ("win", "loss")
        )
        wins[one, other], wins[other, one] = won, lost
        draws[one, other] = draws[other, one] = found["episodes"] - won - lost
    return wins, draws


def _result(names: list[str], wins: np.ndarray, draws: np.ndarray) -> dict[str, Any]:
    each = zip(names, ratings.ratings(wins, draws), *ratings.intervals(wins, draws), strict=True)
    beaten = ratings.beats(wins)
    return {
        "players": [dict(zip(("name", "rating", "low", "high"), x, strict=True)) for x in each],
        "wins": wins.tolist(),
        "draws": draws.tolist(),
        "beats": sorted(beaten),
        "circles": ratings.circles(beaten),
    }


def _lines(result: dict[str, Any], in_order_of_age: bool) -> Iterator[str]:
    players, beaten = result["players"], set(result["beats"])
    wins, draws, count = np.array(result["wins"]), np.array(result["draws"]), len(players)

    def cell(one: int, other: int) -> str | None:
        games = wins[one, other] + wins[other, one] + draws[one, other]
        is_clear = bool({(one, other), (other, one)} & beaten)
        points = wins[one, other] + draws[one, other] / 2
        return f"{points / games:.0%}{'*' * is_clear}" if games else None

    rows = [
        [one + 1, x["name"], *(round(x[key]) for key in ("rating", "low", "high"))]
        + [cell(one, other) for other in range(count)]
        for one, x in enumerate(players)
    ]
    against = (f"vs {number + 1}" for number in range(count))
    yield aligned([["", "player", "rating", "low", "high", *against], *rows])
    yield wrapped(
        "Ratings are on Elo's scale, with 95% intervals. A share counts the row's wins and half "
        "its draws, from both sides, and * marks one that differs from 50% beyond noise."
    )
    if in_order_of_age:
        later = sum(one > other for one, other in beaten)
        yield wrapped(
            f"The later checkpoint is better in {later} of {math.comb(count, 2)} pairings, and "
            f"the earlier in {len(beaten) - later}. {_trend(count - 1, beaten)}"
        )
    for trio in result["circles"][:_MOST_CIRCLES]:
        names = [players[each]["name"] for each in (*trio, trio[0])]
        yield wrapped(printable(f"A circle: {names[0]} beats {', which beats '.join(names[1:])}."))


def _trend(last: int, beaten: set[tuple[int, int]]) -> str:
    if any(loser == last for _, loser in beaten):
        return (
            "The last loses to an earlier one. Train against earlier selves too, with "
            "env.opponents=[self,pool]."
        )
    if (last, last - 1) in beaten:
        return "The last beats the one before it, so the run was still improving."
    return "The last is within noise of the one before it."
