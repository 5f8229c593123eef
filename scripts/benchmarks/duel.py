"""Self-play in two-player Pong."""

import argparse
import json
import math
from collections.abc import Iterator
from pathlib import Path

import torch

import voltrl
from benchmarks import page
from benchmarks.measuring import Result, at_least, at_most, note, output, runs, spread
from voltrl.envs.env_spec import AGENTS
from voltrl.envs.making import make_env
from voltrl.envs.spaces import choice_counts
from voltrl.policies.stored import read_checkpoint
from voltrl.settings import PongDuelSettings
from voltrl.utils.machine import one_torch_thread

_GAMES_A_SIDE, _STEPS = 8, 1500
_KEEPING = "checkpoint.numbered_every_steps=200000"
_ENTRANTS, _GAMES_A_PAIR = 4, 16


def pong_duel(options: argparse.Namespace) -> Iterator[Result]:
    trained = list(runs(options.seeds, "algo=appo", "env=pong_duel", _KEEPING))
    shares = zip(*(points_against_random(run.folder) for run in trained), strict=True)
    for side, each in zip(("right", "left"), shares, strict=True):
        yield at_least(f"Duel: points won from random play, on the {side}", each, ".1%", 0.9)
    first, last = ([run.logged("eval/score")[at] for run in trained] for at in (0, -1))
    yield Result("Duel: steps of a self-play game at the start", spread(first, ",.0f"))
    yield Result("Duel: at the end", spread(last, ",.0f"))
    ratios = [end / start for start, end in zip(first, last, strict=True)]
    yield at_least("Duel: times as long", ratios, ".1f", 3)
    later, earlier = zip(*(_pairs_won(run.folder) for run in trained), strict=True)
    pairs = f"of {math.comb(_ENTRANTS, 2)} pairs of checkpoints"
    yield at_least(f"Duel: {pairs}, the later is better in", later, ".0f", 4)
    yield at_most(f"Duel: {pairs}, the earlier is better in", earlier, ".0f", 0)
    yield at_most("Duel: seconds", [run.seconds for run in trained], ",.0f", 1800 * options.slower)
    if options.write:
        clip = ("--max-steps", 500, "--output", page.PAGE.with_name("pong_duel.gif"))
        output("-m", "voltrl", "record", trained[0].folder, *clip)


def _pairs_won(folder: Path) -> tuple[int, int]:
    """In how many of a tournament's pairs the later is better beyond noise, and the earlier."""
    size = ("--most", _ENTRANTS, "--games", _GAMES_A_PAIR)
    printed = output("-m", "voltrl", "tournament", folder, *size, "--json")
    note(printed.strip())
    beats = json.loads(printed)["beats"]
    later = sum(winner > loser for winner, loser in beats)
    return later, len(beats) - later


@one_torch_thread()
def points_against_random(folder: Path) -> list[float]:
    """The share that each side wins. Its own fines count as lost points."""
    stored, policy = read_checkpoint(folder)["voltrl"]["env"]["init_args"], voltrl.load(folder)
    env = make_env(PongDuelSettings(**stored), range(2 * _GAMES_A_SIDE))
    games, sides = torch.arange(env.num_envs), torch.arange(env.num_envs) % 2
    won, lost = torch.zeros(2, env.num_envs)
    (options,) = choice_counts(env.env_spec.groups[AGENTS].action)
    torch.manual_seed(0)
    step = env.reset()
    for _ in range(_STEPS):
        moves = torch.randint(options, (env.num_envs, 2))
        seen = step[AGENTS, "observation"][games, sides].numpy()
        moves[games, sides] = torch.as_tensor(policy.predict(seen, deterministic=False)[0])
        taken, step = env.step_and_maybe_reset(step.set((AGENTS, "action"), moves))
        reward = taken["next", AGENTS, "reward"][games, sides]
        won, lost = won + (reward > 0), lost + (reward < 0)
    env.close()
    return [float(won[side::2].sum() / (won + lost)[side::2].sum()) for side in range(2)]
