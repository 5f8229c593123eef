"""Make solved deals, or look at how a trained policy bids."""

import argparse
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from voltrl.cli.stored_run import make_parser, open_run
from voltrl.cli.typed import whole_number
from voltrl.collectors.opponents import evaluation_opponents, make_opponent
from voltrl.envs.env_spec import AGENTS
from voltrl.envs.seeds import Purpose, env_seeds
from voltrl.policies.actor import Actor, Player
from voltrl.runs.files import replacing
from voltrl.settings.ranges import Range
from voltrl.tasks.bridge.notation import (
    Deals,
    format_deal,
    pack,
)
from voltrl.tasks.bridge.settings import BridgeSettings
from voltrl.utils.errors import SetupError, missing_extra

try:
    from voltrl.tasks.bridge.env import BridgeEnv
    from voltrl.tasks.bridge.files import read_deals, write_deals
    from voltrl.tasks.bridge.text import auction_lines, deal_lines, side_by_side
except ModuleNotFoundError as error:
    raise missing_extra("voltrl bridge", "bridge") from error

_SOLVED_AT_ONCE = 32


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="voltrl bridge", description=__doc__)
    parser.add_argument("command", choices=("deal", "show"))
    command = parser.parse_args(arguments[:1]).command
    {"deal": _deal, "show": _show}[command](arguments[1:])


def _deal(arguments: list[str]) -> None:
    """Deal and solve boards into a Pgx .npy file. If it exists, add to it."""
    parser = argparse.ArgumentParser(prog="voltrl bridge deal", description=_deal.__doc__)
    parser.register("type", int, whole_number)
    parser.add_argument("output", type=Path, help="the .npy file")
    parser.add_argument("--count", type=int, required=True, help="deals that it is to hold in all")
    parser.add_argument(
        "--seed", type=int, help="files of one seed hold the same deals (default: a random one)"
    )
    options = parser.parse_args(arguments)
    Range(at_least=1).require("--count", options.count)
    Range(at_least=0).require("--seed", options.seed)
    path = options.output.expanduser()
    if path.suffix.lower() != ".npy":
        raise SetupError(f"{path} is to hold a NumPy array. End its name with .npy.")

    seed = np.random.default_rng().integers(2**62) if options.seed is None else options.seed
    packed = read_deals(path) if path.exists() else np.zeros((2, 0, 4), np.int32)
    with tqdm(total=options.count, initial=packed.shape[1], unit=" deals") as bar:
        try:
            while numbers := range(packed.shape[1], options.count)[:_SOLVED_AT_ONCE]:
                packed = np.concatenate([packed, pack(_new_deals(int(seed), numbers))], 1)
                with replacing(path, binary=True) as file:
                    write_deals(file, packed)
                bar.update(len(numbers))
        except KeyboardInterrupt:
            raise SystemExit("Stopped. The same command goes on from here.") from None
        except OSError as error:
            raise SetupError(f"Cannot write {path}: {error.strerror}. Name another.") from error
    print(f"{path} holds {packed.shape[1]:,} deals.")


def _new_deals(seed: int, numbers: range) -> Deals:
    """Solved random deals. Each depends only on the seed and its number, so the work can resume."""
    owners = np.array([np.random.default_rng([seed, n]).permutation(52) % 4 for n in numbers])
    return Deals(owners.astype(np.int8), solve(owners))


def solve(owners: np.ndarray) -> np.ndarray:
    """The double-dummy tricks [deals, 5, 4] of deals [deals, 52], by endplay's build of DDS."""
    try:
        from endplay.dds import calc_all_tables
        from endplay.types import Deal, Denom, Player
    except ModuleNotFoundError as error:
        raise missing_extra("Solving deals", "solver") from error
    strains = (Denom.clubs, Denom.diamonds, Denom.hearts, Denom.spades, Denom.nt)
    seats = (Player.north, Player.east, Player.south, Player.west)
    tables = calc_all_tables([Deal(format_deal(deal)) for deal in owners])
    tricks = [[[table[strain, seat] for seat in seats] for strain in strains] for table in tables]
    return np.array(tricks, np.int8)


@torch.no_grad()
def _show(arguments: list[str]) -> None:
    """Print boards that a policy and its opponent have bid at both tables."""
    parser = make_parser("bridge show", _show.__doc__)
    parser.add_argument("--boards", type=int, default=4, help="how many (default: %(default)s)")
    options = parser.parse_intermixed_args(arguments)
    Range(at_least=1).require("--boards", options.boards)
    policy, settings, seed, deterministic, _ = open_run(options)
    if not isinstance(settings, BridgeSettings):
        raise SetupError(f"{options.run} was not trained on env=bridge. Name a run that was.")
    with closing(BridgeEnv(settings.for_eval(), env_seeds(seed, Purpose.TEST, 0, 1))) as env:
        policy.env_spec.require_compatible(env.env_spec)
        env.use_global_state(central=False)
        opponent = evaluation_opponents(settings, env).get("rival")
        ours, theirs = (Actor(policy, env, seed, deterministic) for _ in range(2))
        teams = (ours, theirs if opponent is None else make_opponent(opponent, env, seed))
        for number in range(1, min(options.boards, env.distinct_episodes or options.boards) + 1):
            print(f"Board {number}. " + "\n".join(_bid_board(env, teams)), end="\n\n")


def _bid_board(env: BridgeEnv, teams: tuple[Player, Player]) -> list[str]:
    """Have two teams bid the next board at both tables, and return it as lines of text."""
    step = env.reset()
    tables: list[list[int]] = [[], []]
    while not step["done"]:
        player = int(step[AGENTS, "active_mask"][0].nonzero())
        # Both teams are asked, so that each sees when to clear its memory.
        chosen = [team(step.copy())[AGENTS, "action"] for team in teams][player % 2]
        tables[env.boards["table"][0]].append(int(chosen[0, player]))
        step = env.step(step.set((AGENTS, "action"), chosen))["next"]
    board, dealer = env.boards[0], env.auctions["dealer"][0]
    auctions = (
        auction_lines(f"The policy sits {seats}", board, dealer, calls)
        for seats, calls in zip(("North-South", "East-West"), tables, strict=True)
    )
    imps = f"IMPs to the policy: {float(step['metrics', 'imps']):+.0f}"
    return [*deal_lines(board, dealer), "", *side_by_side(*auctions), imps]
